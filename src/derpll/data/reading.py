"""Decode a listing: on every core, in bounded memory, and to one result whatever its order."""

import hashlib
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from derpll.data.disk import BYTES_IN_MEMORY, DiskImages
from derpll.data.imageset import ClassName, ImageSet
from derpll.data.pictures import Pixels, Unreadable, decode, footprint
from derpll.data.sources.listing import ENTRIES_SAMPLED, Entry, Listing, check_count
from derpll.errors import InputError, lines, some
from derpll.events import Listener, Notice, Progressed

_ENTRIES_AT_ONCE = 256
_SMALLEST_SIDE = 8


@dataclass(frozen=True)
class Keyed:
    """Distinct images in order of their `keys`, which follow from the pixels and look random."""

    images: ImageSet
    keys: Tensor
    places: Sequence[str]


def key_of(pixels: Pixels) -> int:
    """A number from 0 to 2⁶³."""
    return int.from_bytes(hashlib.sha256(pixels.data).digest()[:8]) >> 1


def keys_of(images: Tensor) -> Tensor:
    return torch.tensor([key_of(image) for image in images.contiguous().numpy()], dtype=torch.long)


def suited_shape(listing: Listing, size: int | None, usual: int) -> tuple[int, ...]:
    """A square of `size`. Without one, the images' own size where it is smaller than `usual`."""
    shapes = []
    for entry in islice(listing.entries(), ENTRIES_SAMPLED):
        with suppress(Unreadable), warnings.catch_warnings(action="ignore"):
            shapes.append(decode(entry.picture).shape)
            if max(shapes[-1][1:]) > usual:
                break
    channels = max((shape[0] for shape in shapes), default=3)
    if size or not shapes:
        return channels, size or usual, size or usual
    if len(set(shapes)) == 1 and max(shapes[0][1:]) <= usual:
        return shapes[0]
    side = min(usual, max(_SMALLEST_SIDE, *(max(shape[1:]) for shape in shapes)))
    return channels, side, side


def decoded(
    entries: Iterable[Entry], shape: tuple[int, ...]
) -> Iterator[tuple[Entry, Pixels | Unreadable]]:
    def attempt(share: Sequence[Entry]) -> list[Pixels | Unreadable]:
        return [_attempt(entry, shape) for entry in share]

    entries, workers = iter(entries), torch.get_num_threads()
    with ThreadPoolExecutor(workers) as pool:
        while chunk := _next_chunk(entries):
            step = -(-len(chunk) // (4 * workers))
            shares = [chunk[start : start + step] for start in range(0, len(chunk), step)]
            # Pillow warns of odd metadata, and of sizes that are within our own limit.
            with warnings.catch_warnings(action="ignore"):
                results = [result for share in pool.map(attempt, shares) for result in share]
            yield from zip(chunk, results, strict=True)


def read(
    listings: Sequence[Listing],
    shape: tuple[int, ...],
    known: Sequence[ClassName],
    skip_unreadable: bool,
    listen: Listener,
) -> list[Keyed]:
    """A label that reads as one of the `known` classes becomes that class."""
    name = listings[0].name
    check_case(name, {label for listing in listings for label in listing.classes}, known)
    spellings = {str(label): label for label in known}
    decodings = [_Decoding(listing, shape, spellings, listen) for listing in listings]
    settle_faults([fault for each in decodings for fault in each.faults], skip_unreadable, listen)
    check_case(name, spellings.values(), known)
    return [decoding.result(listen) for decoding in decodings]


class _Decoding:
    """One listing's distinct images in a temporary file, and all that was wrong with the rest."""

    def __init__(
        self,
        listing: Listing,
        shape: tuple[int, ...],
        spellings: dict[str, ClassName],
        listen: Listener,
    ) -> None:
        self._listing, self._shape = listing, shape
        # It has no name on disk, so it goes with the process, however that ends.
        self._file = tempfile.SpooledTemporaryFile(BYTES_IN_MEMORY)  # noqa: SIM115
        self._firsts: dict[int, tuple[int, str, ClassName]] = {}
        self._clashes: dict[int, str] = {}
        self._repeats = 0
        self.faults: list[str] = []
        for done, (entry, pixels) in enumerate(decoded(listing.entries(), shape), start=1):
            check_count(listing.name, done)
            if listing.count and (done % _ENTRIES_AT_ONCE == 0 or done == listing.count):
                listen(Progressed("reading", done, listing.count))
            if isinstance(pixels, Unreadable):
                self.faults.append(f"{entry.place} {pixels}")
            else:
                self._add(entry.place, pixels, spellings.setdefault(str(entry.label), entry.label))

    def _add(self, place: str, pixels: Pixels, label: ClassName) -> None:
        if (key := key_of(pixels)) not in self._firsts:
            self._firsts[key] = len(self._firsts), place, label
            self._file.write(pixels.data)
        elif (first := self._firsts[key])[2] == label:
            self._repeats += 1
        else:
            self._clashes[key] = f"{first[1]} is {first[2]!r}, and {place} is {label!r}"

    def result(self, listen: Listener) -> Keyed:
        settle_clashes(self._listing, list(self._clashes.values()), listen)
        if not (keys := sorted(self._firsts.keys() - self._clashes.keys())):
            raise InputError(f"{self._listing.name} has no image that can be used. Give some.")
        if self._repeats:
            listen(Notice(f"{self._repeats:,} of the images repeat another. Each is used once."))
        records, places, names = zip(*(self._firsts[key] for key in keys), strict=True)
        classes = tuple(sorted(set(names), key=lambda name: (isinstance(name, str), name)))
        positions = {name: position for position, name in enumerate(classes)}
        labels = torch.tensor([positions[name] for name in names])
        images = DiskImages(self._file, torch.tensor(records), self._shape)
        everything = images.take(torch.arange(len(keys)))
        return Keyed(ImageSet(everything, labels, classes), torch.tensor(keys), places)


def check_case(source: str, names: Collection[ClassName], known: Collection[ClassName]) -> None:
    spellings = defaultdict(set)
    for name in map(str, (*names, *known)):
        spellings[name.casefold().removesuffix(".0")].add(name)
    old = set(map(str, known))
    for group in spellings.values():
        if len(group) > 1 and group - old:
            first, second = sorted(group, key=lambda name: (name not in old, name))[:2]
            how = "case" if first.casefold() == second.casefold() else "a final .0"
            if first in old:
                raise InputError(
                    f"{source} has the class {some(map(repr, group - old))}, which differs only in "
                    f"{how} from the model's {first!r}. Spell it as the model does, or rename it."
                )
            raise InputError(
                f"{source} has the classes {first!r} and {second!r}, which differ only in {how}. "
                "Spell them alike if they are one class, or rename one."
            )


def settle_faults(faults: Sequence[str], skip: bool, listen: Listener) -> None:
    count = "1 image" if len(faults) == 1 else f"{len(faults):,} images"
    if faults and not skip:
        raise InputError(
            f"{count} cannot be read:{lines(faults)}\n"
            "Mend or remove each, or give --skip-unreadable to go on without them."
        )
    if faults:
        listen(Notice(f"Skipping {count} that cannot be read:{lines(faults)}"))


def settle_clashes(listing: Listing, clashes: Sequence[str], listen: Listener) -> None:
    """Published sets have a few such images, and nobody can mend a shard by hand."""
    if clashes and listing.is_editable:
        raise InputError(
            f"The same image is under two labels:{lines(clashes)}\nRemove the wrong one of each."
        )
    if clashes:
        listen(Notice(f"Leaving out each image that is under two labels:{lines(clashes)}"))


def _next_chunk(entries: Iterator[Entry]) -> list[Entry]:
    """Files cost nothing until they are decoded. Pictures that are in memory come fewer at once."""
    chunk, size = [], 0
    for entry in islice(entries, _ENTRIES_AT_ONCE):
        chunk.append(entry)
        size += footprint(entry.picture)
        if size > BYTES_IN_MEMORY // 4:
            break
    return chunk


def _attempt(entry: Entry, shape: tuple[int, ...]) -> Pixels | Unreadable:
    try:
        return decode(entry.picture, shape)
    except Unreadable as fault:
        # The fault of an array is the program's, and would be the same for all the others.
        if hasattr(entry.picture, "dtype"):
            raise InputError(f"{entry.place} {fault}.") from None
        # A fresh one, as the first's traceback holds the half-decoded image.
        return Unreadable(str(fault))
