"""Parquet files, as Hugging Face's image sets keep them."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from derpll.data.files import damaged
from derpll.data.imageset import ClassName
from derpll.data.sources.listing import SPLITS, Entry, Listing, Splits, class_name
from derpll.errors import InputError, some

_LABEL_COLUMNS = ("label", "fine_label", "labels", "class", "category")
_ROWS_AT_ONCE = 64


def parquet_files(path: Path) -> list[Path]:
    """The shards at `path`: itself, or those in it, in its `data`, or in a split's folder."""
    if not path.is_dir():
        return [path] if path.suffix.lower() == ".parquet" else []
    places = (".", "data", "plain_text", *SPLITS)
    shards = (shard for place in places for shard in (path / place).glob("*.parquet"))
    return sorted(shard for shard in shards if not shard.name.startswith("."))


def list_parquet(root: Path, shards: Sequence[Path]) -> Splits:
    by_split = defaultdict(list)
    for shard in shards:
        words = [*re.split(r"[-_.]", shard.name.lower()), shard.parent.name.lower()]
        by_split[next((SPLITS[word] for word in words if word in SPLITS), "train")].append(shard)
    listings = {split: _listing(root, members) for split, members in by_split.items()}
    if not (labelled := {split: each for split, each in listings.items() if each.count}):
        raise InputError(f"{root} has no labelled images. Give a split that has labels.")
    return labelled


def _listing(root: Path, shards: Sequence[Path]) -> Listing:
    labels = {shard: _labels(shard) for shard in shards}
    named = [label for column in labels.values() for label in column if label is not None]

    def entries() -> Iterator[Entry]:
        for shard, column in labels.items():
            for row, (picture, label) in enumerate(zip(_pictures(shard), column, strict=True)):
                if label is not None:
                    yield Entry(f"{shard}, row {row}", picture, label)

    return Listing(str(root), entries, len(named), frozenset(named))


def _labels(shard: Path) -> list[ClassName | None]:
    """None marks an image without a label, which Hugging Face writes as -1."""
    with _opened(shard) as file:
        schema = file.schema_arrow
        _image_column(shard, schema)
        about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        features = about.get("info", {}).get("features", {})
        with_names = [name for name, feature in features.items() if "names" in feature]
        columns = [name for name in _LABEL_COLUMNS if name in schema.names][:1] or with_names
        if len(columns) != 1:
            raise InputError(
                f"{shard} has the columns {some(schema.names)}. Name that of the classes `label`."
            )
        values = file.read(columns).column(0).to_pylist()
        names = features[columns[0]]["names"] if columns[0] in with_names else None
        if not all(isinstance(value, str | int | None) for value in values):
            raise InputError(f"{shard}: give each image one label, as text or a whole number.")
        labels = (None if v in (None, -1) else names[v] if names else v for v in values)
        return [class_name(label) if isinstance(label, str) else label for label in labels]


def _pictures(shard: Path) -> Iterator[bytes | Path]:
    with _opened(shard) as file:
        column = _image_column(shard, file.schema_arrow)
        for batch in file.iter_batches(_ROWS_AT_ONCE, columns=[column], use_threads=False):
            for cell in batch.column(0).to_pylist():
                image = cell if isinstance(cell, dict) else {"bytes": cell}
                linked = shard.parent / image["path"] if image.get("path") else b""
                yield image["bytes"] or linked


def _image_column(shard: Path, schema: Any) -> str:
    columns = [field.name for field in schema if re.search("bytes: |^binary", str(field.type))]
    columns = [name for name in columns if name in ("image", "img")] or columns
    if len(columns) != 1:
        raise InputError(
            f"{shard} has the columns {some(schema.names)}. It needs one of encoded images, "
            "named `image`."
        )
    return columns[0]


@contextmanager
def _opened(shard: Path) -> Iterator[Any]:
    # Loaded here, as it would slow the start of every other command.
    from pyarrow import ArrowException, parquet

    try:
        with parquet.ParquetFile(shard, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except (ArrowException, OSError, json.JSONDecodeError, IndexError) as error:
        raise damaged(shard, error) from error
