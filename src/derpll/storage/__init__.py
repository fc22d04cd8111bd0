"""The model directory. docs/model-directory.md describes its format."""

from derpll.storage.directory import Backbone, BackboneNeeded, ModelDirectory, given_backbone, load
from derpll.storage.history import History, Limits, Version
from derpll.storage.records import FORMAT_VERSION, Record, damaged, read_json, replace_file

__all__ = [
    "FORMAT_VERSION",
    "Backbone",
    "BackboneNeeded",
    "History",
    "Limits",
    "ModelDirectory",
    "Record",
    "Version",
    "damaged",
    "given_backbone",
    "load",
    "read_json",
    "replace_file",
]
