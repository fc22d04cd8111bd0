"""The model directory. docs/model-directory.md describes its format."""

from derpll.storage.directory import ModelDirectory, load
from derpll.storage.records import FORMAT_VERSION, Record, damaged, replace_file

__all__ = ["FORMAT_VERSION", "ModelDirectory", "Record", "damaged", "load", "replace_file"]
