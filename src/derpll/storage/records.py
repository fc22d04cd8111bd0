"""A JSON file and its tensors, replaced together or not at all."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from derpll.errors import InputError

FORMAT_VERSION = 2

_RESTORE = "Restore it from a copy, or start again in a new directory."

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Stored:
    """A part that is on disk already, by its entry in a record's listing."""

    entry: Mapping[str, Any]


@dataclass(frozen=True)
class Record:
    """NAME.json lists its parts, each a file NAME.PART.HASH.safetensors.

    A part's file is named by its content, so writing it disturbs nothing. Renaming the JSON file
    into place is the one moment at which the record changes. Parts named PART-1, PART-2
    and so on are all of the kind PART, so one can take another's place without being copied.
    """

    path: Path

    def exists(self) -> bool:
        return self.path.exists()

    def write(self, fields: Mapping[str, Any], **parts: Tensors | Stored) -> None:
        try:
            listing = {part: self._write_part(part, tensors) for part, tensors in parts.items()}
            manifest = {"format_version": FORMAT_VERSION, **fields, "parts": listing}
            replace_file(self.path, json.dumps(manifest, indent=2).encode() + b"\n")
        finally:
            # After a failure, too: a full disk gets its space back.
            self.tidy()

    def read(self, *parts: str, optional: str = "") -> tuple[dict[str, Any], list[Tensors]]:
        """The fields, and the tensors of `parts`, all as of one moment."""
        fields = read_json(self.path)
        while True:
            try:
                listing = fields["parts"]
                return fields, [
                    self.read_part(part, listing[part])
                    if part in listing or part != optional
                    else {}
                    for part in parts
                ]
            except (KeyError, TypeError) as error:
                raise damaged(self.path, f"was not written by derpll ({error})") from error
            except InputError:
                # A writer may have replaced the record, and deleted its old parts.
                if fields == (fields := read_json(self.path)):
                    raise

    def read_part(self, part: str, entry: Mapping[str, Any]) -> Tensors:
        path = self._part_path(part, entry)
        try:
            content = path.read_bytes()
        except FileNotFoundError:
            raise damaged(path, "is missing") from None
        if hashlib.sha256(content).hexdigest() != entry["sha256"]:
            raise damaged(
                path,
                f"is cut short, damaged or from another model: its {len(content):,} bytes do not "
                f"match the checksum in {self.path.name}, which is for {entry['bytes']:,} bytes",
            )
        return safetensors.torch.load(content)

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
        self.tidy()

    def leftovers(self) -> list[Path]:
        """The files of parts that the record does not list."""
        listing = self.read()[0]["parts"] if self.exists() else {}
        keep = {self._part_path(part, entry) for part, entry in listing.items()}
        ours = re.compile(
            rf"{self.path.stem}\.(json\.partial|\w+\.[0-9a-f]{{12}}\.safetensors(\.partial)?)"
        )
        return [p for p in self.path.parent.iterdir() if ours.fullmatch(p.name) and p not in keep]

    def tidy(self) -> None:
        for path in self.leftovers():
            path.unlink()

    def _part_path(self, part: str, entry: Mapping[str, Any]) -> Path:
        kind = part.partition("-")[0]
        return self.path.parent / f"{self.path.stem}.{kind}.{entry['sha256'][:12]}.safetensors"

    def _write_part(self, part: str, tensors: Tensors | Stored) -> Mapping[str, Any]:
        if isinstance(tensors, Stored):
            return tensors.entry
        # Copied, since safetensors refuses tensors that share memory, as tied weights do.
        plain = {
            name: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
            for name, tensor in tensors.items()
        }
        content = safetensors.torch.save(plain)
        entry = {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
        replace_file(self._part_path(part, entry), content)
        return entry


def read_json(path: Path, remedy: str = _RESTORE) -> dict[str, Any]:
    """A file that derpll wrote, in a format that this release knows."""
    try:
        fields = json.loads(path.read_bytes())
        is_newer = (version := fields["format_version"]) > FORMAT_VERSION
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        cause = f"is cut short or was not written by derpll ({error})"
        raise damaged(path, cause, remedy) from error
    if is_newer:
        raise InputError(
            f"{path} has format version {version}, and this derpll reads up to {FORMAT_VERSION}. "
            "Upgrade derpll."
        )
    return fields


def damaged(path: Path, cause: str, remedy: str = _RESTORE) -> InputError:
    return InputError(f"{path} {cause}. {remedy}")


def replace_file(path: Path, content: bytes) -> None:
    """Leave at `path` its old content or the new, even if the power or the disk gives out."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from error
    if os.name == "posix":
        # The rename lives in the folder, and must be on disk before an old file is deleted.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
