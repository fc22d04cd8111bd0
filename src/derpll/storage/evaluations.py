"""An evaluation on disk: how far it has got, its adversarial images, and its result."""

import hashlib
import json
import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from derpll.attacks import Threat
from derpll.data import ImageSet
from derpll.errors import InputError
from derpll.evaluation import Ledger
from derpll.events import Listener, Notice
from derpll.storage.directory import ModelDirectory
from derpll.storage.records import FORMAT_VERSION, Record, read_json, replace_file

RESULT = "evaluation.json"

_SECONDS_BETWEEN_WRITES = 5
_ANOTHER = "Give another --out."


class Folder(Ledger):
    """The work of the evaluation named `key`. A short one never touches the disk."""

    def __init__(self, path: Path, key: str, listen: Listener) -> None:
        self.path, self._key, self._listen = path, key, listen
        self._record = Record(path / "progress.json")
        self._batches: dict[str, Tensor] = {}
        self._due = time.monotonic() + _SECONDS_BETWEEN_WRITES

    @contextmanager
    def claiming(self) -> Iterator[None]:
        """Make the folder this evaluation's alone, unless it holds anything else."""
        marks = [path for path in (self._record.path, self.path / RESULT) if path.exists()]
        if any(read_json(mark, _ANOTHER).get("key") != self._key for mark in marks):
            raise InputError(
                f"{self.path} holds another evaluation: its model, images or settings differ. "
                "Give the same command to continue it, or another --out."
            )
        ours = (".", "progress.")
        if not marks and any(not path.name.startswith(ours) for path in self.path.glob("*")):
            raise InputError(f"{self.path} is not empty. {_ANOTHER}")
        with ModelDirectory(self.path).writing():
            if not self._record.exists():
                self._write()
            yield

    @contextmanager
    def continuing(self) -> Iterator[None]:
        """Take up what an earlier attempt left, and leave the same if this one is cut short."""
        if self._record.exists():
            # Work that is damaged is only done again.
            with suppress(InputError):
                _, (self._batches,) = self._record.read("verdicts")
        if self._batches:
            self._listen(Notice("Continuing an evaluation that was cut short."))
        try:
            yield
        except BaseException:
            if self._batches:
                self._try_to_write()
            raise

    def recall(self, batch: str) -> Tensor | None:
        return self._batches.get(batch)

    def note(self, batch: str, verdicts: Tensor) -> None:
        self._batches[batch] = verdicts
        if time.monotonic() >= self._due:
            self._try_to_write()

    def save(self, result: Mapping[str, Any]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        content = {"format_version": FORMAT_VERSION, "key": self._key, **result}
        if not result["audit"] and (self.path / RESULT).exists():
            content["audit"] = read_json(self.path / RESULT, "Delete it.")["audit"]
        replace_file(self.path / RESULT, json.dumps(content, indent=2).encode() + b"\n")

    def tidy(self) -> None:
        """Remove the progress, and the folders too if that is all that they held."""
        with suppress(OSError):
            self._record.remove()
            self.path.rmdir()
            self.path.parent.rmdir()

    def _try_to_write(self) -> None:
        try:
            self._write()
            self._due = time.monotonic() + _SECONDS_BETWEEN_WRITES
        except OSError as error:
            self._listen(Notice(f"Progress is not being saved. {self.path}: {error.strerror}."))
            self._due = math.inf

    def _write(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        self._record.write({"key": self._key}, verdicts=self._batches)


class Archive(Folder):
    """Also keeps the images, as `.npy` files that are filled in place, so memory does not grow."""

    wants_points = True

    def begin(
        self, scored: ImageSet, rows: Tensor, protocols: Sequence[str], threats: Sequence[Threat]
    ) -> None:
        self._shape = tuple(scored.images.shape)
        names = [file_name(protocol, threat) for protocol in protocols for threat in threats]
        if not all((self.path / name).exists() for name in names):
            self._batches = {}
        if self._batches:
            return
        self._write()
        for name in ("clean.npy", *names):
            np.lib.format.open_memmap(self.path / name, "w+", np.float32, self._shape)
        np.save(self.path / "labels.npy", scored.labels.numpy())
        np.save(self.path / "rows.npy", rows.numpy())
        start = 0
        for piece in scored.pieces():
            pixels = piece / 255 if piece.dtype == torch.uint8 else piece.float()
            self._fill("clean.npy", range(start, start := start + len(piece)), pixels)

    def keep(self, protocol: str, threat: Threat, rows: Tensor, points: Tensor) -> None:
        self._fill(file_name(protocol, threat), rows.tolist(), points)

    def _fill(self, name: str, rows: Sequence[int], images: Tensor) -> None:
        with (self.path / name).open("r+b") as stream:
            for row, image in zip(rows, images.cpu().contiguous().numpy(), strict=True):
                stream.seek((row - self._shape[0]) * image.nbytes, os.SEEK_END)
                stream.write(image.data)
            stream.flush()
            os.fsync(stream.fileno())


def file_name(protocol: str, threat: Threat) -> str:
    return f"{protocol}-{threat.norm}-{threat.eps:.6g}.npy"


def weights_digest(weights: Mapping[str, Any]) -> str:
    digest = hashlib.sha256()
    for _, tensor in sorted(weights.items()):
        if isinstance(tensor, Tensor):
            digest.update(bytes_of(tensor))
    return digest.hexdigest()[:16]


def bytes_of(tensor: Tensor) -> memoryview:
    plain = tensor.int_repr() if tensor.is_quantized else tensor
    return plain.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data
