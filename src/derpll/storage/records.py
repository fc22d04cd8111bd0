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

FORMAT_VERSION = 1

_RESTORE = "Restore it from a copy, or start again in a new directory."

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Record:
    """NAME.json lists its parts, each a file NAME.PART.HASH.safetensors.

    A part's file is named by its content, so writing it disturbs nothing. Renaming the JSON file
    into place is the one moment at which the record changes.
    """

    path: Path

    def exists(self) -> bool:
        return self.path.exists()

    def write(self, fields: Mapping[str, Any], **parts: Tensors) -> None:
        listing = {}
        for part, tensors in parts.items():
            # Copied, since safetensors refuses tensors that share memory, as tied weights do.
            plain = {
                name: tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
                for name, tensor in tensors.items()
            }
            content = safetensors.torch.save(plain)
            listing[part] = {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
            replace_file(self._part_path(part, listing[part]), content)
        manifest = {"format_version": FORMAT_VERSION, **fields, "parts": listing}
        replace_file(self.path, json.dumps(manifest, indent=2).encode() + b"\n")
        self.tidy()

    def read(self, *parts: str) -> tuple[dict[str, Any], list[Tensors]]:
        """The fields, and the tensors of `parts`."""
        fields = read_json(self.path)
        try:
            return fields, [self._read_part(part, fields["parts"][part]) for part in parts]
        except (KeyError, TypeError) as error:
            raise damaged(self.path, f"was not written by derpll ({error})") from error

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
        self.tidy()

    def tidy(self) -> None:
        """Delete the parts that the record no longer lists."""
        listing = self.read()[0]["parts"] if self.exists() else {}
        keep = {self._part_path(part, entry) for part, entry in listing.items()}
        ours = re.compile(rf"{self.path.stem}\.\w+\.[0-9a-f]{{12}}\.safetensors(\.partial)?")
        for path in self.path.parent.iterdir():
            if ours.fullmatch(path.name) and path not in keep:
                path.unlink()

    def _part_path(self, part: str, entry: Mapping[str, Any]) -> Path:
        return self.path.parent / f"{self.path.stem}.{part}.{entry['sha256'][:12]}.safetensors"

    def _read_part(self, part: str, entry: Mapping[str, Any]) -> Tensors:
        path = self._part_path(part, entry)
        if not path.is_file():
            raise damaged(path, "is missing")
        content = path.read_bytes()
        if hashlib.sha256(content).hexdigest() != entry["sha256"]:
            raise damaged(
                path,
                f"is cut short, damaged or from another model: its {len(content):,} bytes do not "
                f"match the checksum in {self.path.name}, which is for {entry['bytes']:,} bytes",
            )
        return safetensors.torch.load(content)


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
