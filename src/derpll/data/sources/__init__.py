"""A user's labelled images, listed but not yet decoded, from whatever form they are in."""

from pathlib import Path

from derpll.data.sources.arrays import list_npz, list_objects
from derpll.data.sources.folders import image_files, list_folder
from derpll.data.sources.listing import Entry, Listing, Splits
from derpll.data.sources.parquet import list_parquet, parquet_files
from derpll.data.sources.sheets import SHEET_SUFFIXES, list_sheet
from derpll.errors import InputError
from derpll.events import Listener

__all__ = ["Entry", "Listing", "Splits", "image_files", "list_objects", "list_path"]

_FORMS = "a folder with a subfolder for each class, a CSV, an .npz or Parquet files"


def list_path(path: Path, known: frozenset[str], listen: Listener) -> Splits:
    """The names of the classes that a model knows help to tell how a folder is laid out."""
    if not path.exists():
        raise InputError(f"There is no {path}. Give {_FORMS}.")
    if shards := parquet_files(path):
        return list_parquet(path, shards)
    if path.is_dir():
        return list_folder(path, known, listen)
    if path.suffix.lower() in SHEET_SUFFIXES:
        return list_sheet(path)
    if path.suffix.lower() == ".npz":
        return list_npz(path)
    raise InputError(f"{path} is not in a form that derpll reads. Give {_FORMS}.")
