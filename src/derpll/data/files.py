"""Find a data set's files where a user keeps them: loose, gzipped, or in an archive."""

import gzip
import tarfile
import zipfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath

from derpll.errors import InputError

_ARCHIVE_SUFFIXES = (".tar.gz", ".tgz", ".tar", ".zip")
_UNPACKING_ERRORS = (EOFError, gzip.BadGzipFile, tarfile.TarError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class File:
    path: Path
    content: bytes


def damaged(path: Path, cause: object) -> InputError:
    return InputError(f"{path} is damaged: {cause}. Replace it with a fresh copy.")


def find_files(
    root: Path, places: Sequence[str], layouts: Sequence[Collection[str]]
) -> dict[str, File]:
    """The files of the first complete layout in `root`, or in one of the `places` under it.

    A place is the name of a folder, or of an archive without its suffix.
    """
    if not root.exists():
        raise InputError(
            f"--data-dir {root} does not exist. Correct it, or leave it out to download the data."
        )
    folders = [root, *(root / place for place in places)]
    archives = [root / (place + suffix) for place in places for suffix in _ARCHIVE_SUFFIXES]
    wanted = {name for layout in layouts for name in layout}
    problem = f"{root} does not hold this data set ({', '.join(layouts[0])})"
    for place in filter(Path.exists, folders + archives):
        files = _read_folder(place, wanted) if place.is_dir() else _read_archive(place, wanted)
        missing = min(
            ([name for name in layout if name not in files] for layout in layouts), key=len
        )
        if not missing:
            whole = next(layout for layout in layouts if files.keys() >= set(layout))
            return {name: _gunzip(files[name]) for name in whole}
        if files:
            problem = f"{place} lacks {', '.join(missing)}"
    raise InputError(
        f"{problem}. Point --data-dir at the folder or archive that holds the whole data set, "
        "or leave it out to download a copy."
    )


def _published_name(path: str | Path) -> str:
    """Some unpackers and mirrors turn `images-idx3-ubyte.gz` into `images.idx3-ubyte`."""
    return PurePath(path).name.removesuffix(".gz").replace(".idx", "-idx")


def _read_folder(folder: Path, wanted: set[str]) -> dict[str, File]:
    return {
        _published_name(path): File(path, path.read_bytes())
        for path in sorted(folder.iterdir())
        if _published_name(path) in wanted and path.is_file()
    }


def _read_archive(path: Path, wanted: set[str]) -> dict[str, File]:
    if not path.name.endswith(_ARCHIVE_SUFFIXES):
        raise InputError(f"{path} is neither a folder nor a tar or zip archive. Give its folder.")
    with _blaming(path):
        members = _zip_members if path.suffix == ".zip" else _tar_members
        return {
            _published_name(name): File(path / name, content)
            for name, content in members(path, wanted)
        }


def _zip_members(path: Path, wanted: set[str]) -> Iterator[tuple[str, bytes]]:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if _published_name(member.filename) in wanted and not member.is_dir():
                yield member.filename, archive.read(member)


def _tar_members(path: Path, wanted: set[str]) -> Iterator[tuple[str, bytes]]:
    with tarfile.open(path) as archive:
        for member in archive:
            is_wanted = member.isfile() and _published_name(member.name) in wanted
            if is_wanted and (stream := archive.extractfile(member)):
                yield member.name, stream.read()
        # gzip compares its checksum only at the very end of the stream.
        archive.fileobj.read(tarfile.RECORDSIZE + 1)


def _gunzip(file: File) -> File:
    if file.path.suffix != ".gz":
        return file
    with _blaming(file.path):
        return File(file.path, gzip.decompress(file.content))


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except _UNPACKING_ERRORS as error:
        raise damaged(path, f"it cannot be unpacked ({str(error).splitlines()[0]})") from error
