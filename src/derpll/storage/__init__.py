"""The model directory. docs/model-directory.md describes its format."""

from derpll.storage.directory import BackboneNeeded, ModelDirectory, load
from derpll.storage.records import FORMAT_VERSION, Record, damaged, read_json, replace_file

__all__ = [
    "FORMAT_VERSION",
    "BackboneNeeded",
    "ModelDirectory",
    "Record",
    "damaged",
    "load",
    "read_json",
    "replace_file",
]
