"""A table of text, and the forms in which it is written. In each, a user's text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from derpll.errors import printable

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": "$<$", ">": "$>$", "|": "$|$", "[": "{[}", "]": "{]}", "*": "{*}"},
    **{"ε": r"$\varepsilon$", "∞": r"$_\infty$", "±": r"$\pm$", "−": "$-$"},
}
_NUMBER = re.compile(r"-|[+-]?[\d.]+( to -?[\d.]+)?")


@dataclass(frozen=True)
class Table:
    """`name` names its files. The first row is the header, and the first `labels` columns text."""

    name: str
    title: str
    rows: Sequence[Sequence[str]]
    labels: int = 1

    def text(self) -> str:
        rows = self._one_line_cells()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        aligns = self._aligned(str.ljust, str.rjust)
        lines = (
            "  ".join(
                pad(cell, width) for pad, cell, width in zip(aligns, row, widths, strict=True)
            )
            for row in rows
        )
        return "\n".join([one_line(self.title), *lines])

    def csv(self) -> str:
        return csv_text([[self.title], *self.rows])

    def markdown(self) -> str:
        header, *body = (map(_markdown, row) for row in self._one_line_cells())
        lines = (f"| {' | '.join(row)} |" for row in (header, self._aligned("---", "---:"), *body))
        return "\n".join([_markdown(one_line(self.title)), "", *lines, ""])

    def latex(self) -> str:
        """A float that needs the booktabs package."""
        header, *body = (" & ".join(map(_latex, row)) + r" \\" for row in self._one_line_cells())
        return "\n".join(
            [
                r"\begin{table}\centering",
                rf"\caption{{{_latex(one_line(self.title))}}}",
                rf"\begin{{tabular}}{{{''.join(self._aligned('l', 'r'))}}}",
                *(r"\toprule", header, r"\midrule", *body, r"\bottomrule"),
                *(r"\end{tabular}", r"\end{table}", ""),
            ]
        )

    def _aligned(self, left: Any, right: Any) -> list[Any]:
        return [left if column < self.labels else right for column in range(len(self.rows[0]))]

    def _one_line_cells(self) -> list[list[str]]:
        return [list(map(one_line, row)) for row in self.rows]


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(_inert, row) for row in rows)
    return text.getvalue()


def _inert(cell: Any) -> Any:
    """Keep a spreadsheet from running a user's text as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula and not _NUMBER.fullmatch(cell) else cell


def one_line(text: str) -> str:
    return printable(text).replace("\n", r"\n")


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", text)


def _latex(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in text)
