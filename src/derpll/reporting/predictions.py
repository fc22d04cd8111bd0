"""Predictions as a table, CSV or JSON, each written as it comes."""

import json
from collections.abc import Iterable, Iterator, Sequence

from derpll.reporting.tables import csv_text, one_line
from derpll.reporting.wording import Figures

_COLUMNS = ("file", "class", "probability")


def table_lines(answers: Iterable[Figures], classes: Sequence[object]) -> Iterator[str]:
    """The file comes last, since its column's width is not known in advance."""
    width = max(len(one_line(str(name))) for name in ("Class", *classes))
    yield f"{'Class':{width}}  Probability  File\n"
    for answer in answers:
        name, file = one_line(str(answer["class"])), one_line(answer["file"])
        yield f"{name:{width}}  {answer['probability']:11.3f}  {file}\n"


def csv_lines(answers: Iterable[Figures]) -> Iterator[str]:
    yield ",".join(_COLUMNS) + "\n"
    for answer in answers:
        yield csv_text([[answer[column] for column in _COLUMNS]]).removesuffix("\r\n") + "\n"


def json_lines(answers: Iterable[Figures]) -> Iterator[str]:
    """The list is closed even if the answers end in an error."""
    yield "["
    try:
        for index, answer in enumerate(answers):
            yield f"{',' if index else ''}\n  {json.dumps(answer)}"
    except Exception:
        yield "\n]\n"
        raise
    yield "\n]\n"
