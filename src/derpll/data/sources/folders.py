"""Image folders, `root/class/file` or `root/split/class/file`, with their usual litter."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from derpll.data.pictures import SUFFIXES
from derpll.data.sources.listing import SPLITS, Entry, Listing, Splits, check_count, class_name
from derpll.errors import InputError, some
from derpll.events import Listener, Notice

_LITTER = re.compile(
    r"\..*|__macosx|__pycache__|@eadir|@__thumb|#recycle|\$recycle\.bin|system volume information"
    r"|lost\+found|thumbs\.db|desktop\.ini",
    re.IGNORECASE,
)
_DATE = re.compile(r"(19|20)\d\d([-_. ]?[01]\d\b|[-_. ]?[01]\d[-_. ]?[0-3]\d).*")
# A subfolder that says when or in which lot its photos were taken, and not what they show.
_OCCASION = re.compile(
    r"\d{4}.*|.*\D\d+.*|\d+\D.*|images?|photos?|jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may"
    r"|june?|july?|aug(ust)?|sep(tember)?|oct(ober)?|nov(ember)?|dec(ember)?",
    re.IGNORECASE,
)
_OTHERWISE = "If the layout is as you meant it, list the images in a CSV of paths and labels."


def image_files(
    folder: Path,
    pass_over: Callable[[Path], object] = lambda path: None,
    above: frozenset[str] = frozenset(),
) -> Iterator[Path]:
    """The images at any depth, in order of name. Links are followed, but not in circles."""
    if (real := os.path.realpath(folder)) in above:
        return
    for name, is_folder in _contents(folder):
        if is_folder:
            yield from image_files(folder / name, pass_over, above | {real})
        elif name.lower().endswith(SUFFIXES):
            yield folder / name
        else:
            pass_over(folder / name)


def list_folder(root: Path, known: frozenset[str], listen: Listener) -> Splits:
    others: Counter[str] = Counter()
    files = []
    for file in image_files(root, lambda path: others.update([path.suffix.lower() or "no suffix"])):
        files.append(file)
        check_count(str(root), len(files))
    kinds = some(f"{kind} ({count:,})" for kind, count in others.most_common())
    if not files:
        found = f"only other files: {kinds}" if others else "and no other files either"
        raise InputError(f"{root} holds no images, {found}. Give the folder of class folders.")
    if others:
        listen(Notice(f"Passing over files in {root} that are not named as images: {kinds}."))
    groups = _grouped(root, files)
    if empty := [name for name, is_folder in _contents(root) if is_folder and name not in groups]:
        listen(Notice(f"Passing over folders in {root} that hold no images: {some(empty)}."))
    if not groups.keys().isdisjoint(known) or not _are_splits(root, groups):
        return {"train": _classes(root, groups, known)}
    splits = {}
    for name, members in groups.items():
        split, folder = SPLITS[name.lower()], root / name
        if split != "train" and len(groups) > 1 and all(file.parent == folder for file in members):
            listen(Notice(f"Passing over {folder}, whose images have no class folders."))
        else:
            splits[split] = _classes(folder, _grouped(folder, members), known)
    if not splits:
        raise InputError(f"{root} has no class folders in any split. Give images with labels.")
    return splits


def _contents(folder: Path) -> list[tuple[str, bool]]:
    with os.scandir(folder) as items:
        return sorted((i.name, os.path.isdir(i)) for i in items if not _LITTER.fullmatch(i.name))  # noqa: PTH112


def _grouped(root: Path, files: list[Path]) -> dict[str, list[Path]]:
    """By the subfolder of `root` that holds them."""
    depth, groups = len(root.parts), dict[str, list[Path]]()
    loose = [file.name for file in files if len(file.parts) == depth + 1]
    if len(loose) == len(files):
        raise InputError(
            f"{root} holds images but no class folders, so it may be one level too low. Give the "
            f"folder above it, or move the images into a subfolder named after their class."
        )
    if loose:
        raise InputError(
            f"{root} holds images that are in no class folder: {some(loose)}. Move them into one. "
            "If it is itself a class, it is one level too low: give the folder above it."
        )
    for file in files:
        groups.setdefault(file.parts[depth], []).append(file)
    return groups


def _are_splits(root: Path, groups: dict[str, list[Path]]) -> bool:
    """A folder named `train` is a class if it holds its images directly."""
    splits = [
        name
        for name, files in groups.items()
        if name.lower() in SPLITS and any(file.parent != root / name for file in files)
    ]
    if all(name.lower() in SPLITS for name in groups) and len(groups) > 1:
        splits = list(groups)
    if splits and len({SPLITS[name.lower()] for name in splits}) < len(groups):
        raise InputError(
            f"{root} has the folders {some(groups)}, which are neither one each of train, val "
            f"and test, nor all classes. Give one of them, such as {root / splits[0]}."
        )
    return bool(splits)


def _classes(root: Path, groups: dict[str, list[Path]], known: frozenset[str]) -> Listing:
    if known.isdisjoint(map(class_name, groups)):
        if class_name(root.resolve().name) in known or all(map(_DATE.fullmatch, groups)):
            raise InputError(
                f"{root} looks like one class with the subfolders {some(groups)}, so it is one "
                f"level too low. Give the folder above it. {_OTHERWISE}"
            )
        _refuse_too_high(root, groups, known)
    labels = {name: class_name(name) for name in groups}
    entries = [Entry(str(f), f, labels[name]) for name, files in groups.items() for f in files]
    return Listing.of_files(str(root), entries)


def _refuse_too_high(root: Path, groups: dict[str, list[Path]], known: frozenset[str]) -> None:
    depth = len(root.parts) + 1
    if any(len(file.parts) == depth + 1 for files in groups.values() for file in files):
        return
    below = [{class_name(file.parts[depth]) for file in files} for files in groups.values()]
    names = set.union(*below)
    # Classes are divided alike or by occasion. Folders of classes have neither habit.
    is_habit = any(map(_OCCASION.fullmatch, names)) or (len(below) > 1 and set.intersection(*below))
    has_classes = any(name in known or name.lower() in SPLITS for name in names)
    if has_classes or (len(names) > 1 and not is_habit):
        raise InputError(
            f"{root} looks one level too high: its folders hold no images of their own, only the "
            f"folders {some(sorted(names))}. Give the one that holds the class folders, such as "
            f"{root / next(iter(groups))}. {_OTHERWISE}"
        )
