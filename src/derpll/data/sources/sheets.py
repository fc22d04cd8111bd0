"""A CSV of paths and labels, as spreadsheets save it."""

import csv
import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

import charset_normalizer

from derpll.data.pictures import SUFFIXES
from derpll.data.sources.listing import SPLITS, Entry, Listing, Splits, class_name
from derpll.errors import InputError, some

SHEET_SUFFIXES = (".csv", ".tsv", ".txt")

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_DELIMITERS = ",;\t|"
_LINES_SAMPLED = 100
_PATH_HEADERS = ("path", "filepath", "imagepath", "file", "filename", "image", "img", "photo")
_LABEL_HEADERS = ("label", "class", "classname", "labelname", "category", "labels")
_BLANKS = ("", "#N/A", "#NV", "#REF!", "#VALUE!", "#NAME?", "NaN", "nan", "NULL")
_LAYOUT = "Give it a header with the columns path and label, and one image on each line."

Row = tuple[int, list[str]]
"""A line's number and its cells."""


def list_sheet(path: Path) -> Splits:
    header, rows = _table(path)
    files = _column(path, header, _PATH_HEADERS)
    if files is None:
        files = next(index for index, cell in enumerate(rows[0][1]) if _is_image(cell))
    split = _column(path, header, ("split", "set", "subset"))
    labels = _column(path, header, _LABEL_HEADERS)
    if labels is None:
        filled = {index for _, cells in rows for index, cell in enumerate(cells) if cell}
        if len(others := filled - {files, split}) != 1:
            raise InputError(f"It is not clear which column of {path} holds the labels. {_LAYOUT}")
        (labels,) = others
    entries = defaultdict(list)
    for line, cells in rows:
        file, label, part = (
            cells[index] if index is not None and index < len(cells) else ""
            for index in (files, labels, split)
        )
        where = f"{path}, line {line}"
        if header and any(cells[len(header) :]):
            raise InputError(f"{where} has more cells than the header. Quote names with commas.")
        if not file or label in _BLANKS:
            raise InputError(
                f"{where} has no {'label' if file else 'path'}. Add it, or remove the line."
            )
        if split is not None and part.lower() not in SPLITS:
            raise InputError(f"{where} has the split {part!r}. Write train, val or test.")
        found = _locate(path.parent, file)
        entry = Entry(f"{found} ({path.name}, line {line})", found, class_name(label))
        entries[SPLITS.get(part.lower(), "train")].append(entry)
    return {name: Listing.of_files(str(path), members) for name, members in entries.items()}


def _table(path: Path) -> tuple[list[str], list[Row]]:
    """The header, if there is one, and the rows under it. Titles above it are passed over."""
    text = charset_normalizer.from_bytes(path.read_bytes(), 1, cp_isolation=_ENCODINGS).best()
    if text is None:
        raise InputError(f"{path} is not text in a usual encoding. Save it as CSV in UTF-8.")
    lines = list(io.StringIO(str(text).replace("\0", ""), newline=""))

    def fit(delimiter: str) -> int:
        sample = _rows(path, lines[:_LINES_SAMPLED], delimiter)
        return sum(len(cells) > 1 and any(map(_is_path, cells)) for _, cells in sample)

    rows = _rows(path, lines, max(_DELIMITERS, key=fit))
    for start, (_, cells) in enumerate(rows):
        if any(map(_is_image, cells)):
            header = rows[start - 1][1] if start and sum(map(bool, rows[start - 1][1])) > 1 else []
        elif len(cells) > 1 and any(map(_is_path, cells)):
            header = cells
        else:
            continue
        if body := [row for row in rows[start:] if row[1] != header]:
            return header, body
    raise InputError(f"{path} lists no images. {_LAYOUT}")


def _rows(path: Path, lines: Sequence[str], delimiter: str) -> list[Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}. {_LAYOUT}") from error
    return [row for row in rows if any(row[1])]


def _column(path: Path, header: Sequence[str], names: Collection[str]) -> int | None:
    """The column with the first of `names` that the header has."""
    for name in names:
        matches = [index for index, cell in enumerate(header) if _word(cell) == name]
        if len(matches) > 1:
            raise InputError(
                f"{path} has the columns {some(header[i] for i in matches)}. Keep one."
            )
        if matches:
            return matches[0]
    return None


def _word(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell).lower()


def _is_image(cell: str) -> bool:
    return cell.lower().endswith(SUFFIXES)


def _is_path(cell: str) -> bool:
    return _is_image(cell) or _word(cell) in _PATH_HEADERS


def _locate(folder: Path, text: str) -> Path:
    """A sheet may have been made on another system than the one that holds the files."""
    portable = text.replace("\\", "/")
    spellings = (text, *(unicodedata.normalize(form, portable) for form in ("NFC", "NFD")))
    paths = (folder / spelling for spelling in dict.fromkeys(spellings))
    return folder / portable if text.isascii() else next(filter(Path.exists, paths), folder / text)
