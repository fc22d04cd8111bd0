"""The processes that torchrun starts. The first runs the program, and the others help it.

So only the first reads data, decides anything, and writes. With one process, all here is a plain
call.
"""

import atexit
import io
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from itertools import batched
from typing import Any, NamedTuple, Self

import cloudpickle
import torch
from torch import Tensor
from torch import distributed as dist

# Helpers wait through all that the first process does alone, such as decoding photos.
_PATIENCE = timedelta(days=7)


@dataclass
class _Team:
    orders: Any = None
    is_led: bool = False
    is_free: bool = False


class _Outcome(NamedTuple):
    result: Any
    error: BaseException | None

    @classmethod
    def of(cls, work: Callable[..., Any], *arguments: Any) -> Self:
        try:
            return cls(work(*arguments), None)
        except (Exception, SystemExit) as error:
            return cls(None, error)

    def deliver(self) -> Any:
        if self.error:
            raise self.error
        return self.result


_team = _Team()


def as_one[Result](work: Callable[[], Result]) -> Result:
    """The first process does `work`, and every process returns or raises what it does."""
    if _team.is_led or not _join():
        return work()
    if dist.get_rank():
        return _help()
    _team.is_led = _team.is_free = True
    try:
        outcome = _Outcome.of(work)
        # Helpers that were left in the middle of a job end with this process.
        if _team.is_free:
            _order("end", [outcome] * dist.get_world_size())
        return outcome.deliver()
    finally:
        _team.is_led = _team.is_free = False


def headcount() -> int:
    """How many processes would share a job that began now."""
    return dist.get_world_size() if _team.is_free else 1


def spread[Item, Result](work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map`, with an item for each process in turn."""
    if (count := headcount()) == 1:
        yield from map(work, items)
        return
    _order("keep", [work] * count)
    for turn in batched(items, count):
        with _occupied():
            _order("call", [turn[rank : rank + 1] for rank in range(count)])
            own = _Outcome.of(work, turn[0])
            reports: list[Any] = [None] * count
            dist.gather_object(None, reports, group=_team.orders)
        yield from (each.deliver() for each in (own, *map(_unpacked, reports[1 : len(turn)])))


@contextmanager
def alongside(work: Callable[[], None]) -> Iterator[None]:
    """The helpers do `work`, which must meet each `broadcast`, `average` and `gather` within."""
    with _occupied():
        _order("do", [work] * dist.get_world_size())
        yield


def broadcast(tensors: Sequence[Tensor]) -> None:
    """Give `tensors` the values that they have in the first process."""
    _collectively(tensors, lambda flat: dist.broadcast(flat, 0))


def average(tensors: Sequence[Tensor]) -> None:
    _collectively(tensors, lambda flat: dist.all_reduce(flat.div_(dist.get_world_size())))


def gather(rows: Tensor) -> Tensor:
    parts = [torch.empty_like(rows := rows.contiguous()) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, rows)
    return torch.cat(parts)


@torch.no_grad()
def _collectively(tensors: Sequence[Tensor], exchange: Callable[[Tensor], Any]) -> None:
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        alike = [tensor for tensor in tensors if tensor.dtype == dtype]
        exchange(flat := torch.cat([tensor.flatten() for tensor in alike]))
        for tensor, values in zip(alike, flat.split([t.numel() for t in alike]), strict=True):
            tensor.copy_(values.view(tensor.shape))


def _join() -> bool:
    """Not where the caller has a process group: that is a distributed program of their own."""
    if _team.orders is None and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        if not dist.is_torchelastic_launched() or dist.is_initialized():
            return False
        if gpus := torch.cuda.device_count():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
        has_nccl = gpus and dist.is_nccl_available()
        dist.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo", timeout=_PATIENCE)
        atexit.register(_leave)
        _team.orders = dist.new_group(backend="gloo", timeout=_PATIENCE)
    return _team.orders is not None


def _leave() -> None:
    # Gloo's threads end with the last reference. If they outlive Python, the process aborts.
    _team.orders = None
    dist.destroy_process_group()


def _help() -> Any:
    kept: Any = None
    while True:
        received: list[Any] = [None]
        dist.scatter_object_list(received, None, 0, _team.orders)
        kind, content = _unpacked(received[0])
        match kind:
            case "keep":
                kept = content
            case "call":
                report = _packed(_Outcome.of(kept, *content)) if content else None
                dist.gather_object(report, group=_team.orders)
            case "do":
                content()
            case "end":
                return content.deliver()


@contextmanager
def _occupied() -> Iterator[None]:
    _team.is_free = False
    yield
    _team.is_free = True


def _order(kind: str, contents: Sequence[Any]) -> None:
    packed = [None, *(_packed((kind, content)) for content in contents[1:])]
    dist.scatter_object_list([None], packed, 0, _team.orders)


def _packed(value: Any) -> bytes:
    torch.save(value, stream := io.BytesIO(), pickle_module=cloudpickle)
    return stream.getvalue()


def _unpacked(content: bytes) -> Any:
    def to_own_gpu(storage: Any, home: str) -> Any:
        return storage.cuda() if home.startswith("cuda") else storage

    # From a process of the same job, never from a file.
    return torch.load(io.BytesIO(content), to_own_gpu, weights_only=False)
