"""The report: one self-contained page, and its tables and plots as files of their own."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from derpll import __version__
from derpll.reporting.comparisons import (
    comparison_heading,
    comparison_tables,
    failures,
    mean_matrices,
)
from derpll.reporting.evaluations import (
    detail_tables,
    evaluation_conditions,
    evaluation_heading,
    evaluation_notes,
    evaluation_tables,
)
from derpll.reporting.galleries import Gallery
from derpll.reporting.plots import comparison_plots, evaluation_plots, history_plots, run_plots
from derpll.reporting.runs import run_conditions, run_heading, run_tables, task_lines
from derpll.reporting.updates import (
    history_conditions,
    history_notes,
    history_tables,
    model_heading,
)
from derpll.reporting.wording import Figures, all_conditions, value_text

MARK = ".derpll-report"

# A page is made to be passed on, and these would show where its maker keeps things.
_PRIVATE = ("data_dir", "out")


@dataclass(frozen=True)
class Section:
    """A comparison's `summary` and its runs by name, a run, a `history` or an `evaluation`."""

    title: str
    summary: Figures | None = None
    runs: dict[str, dict[str, Any]] = field(default_factory=dict)
    galleries: list[Gallery] = field(default_factory=list)
    history: Figures | None = None
    evaluation: Figures | None = None


def report_files(sections: Sequence[Section]) -> dict[str, bytes]:
    """The content of each file, by its path within the report's folder."""
    parts = [_contents(section) for section in sections]
    files = {}
    for number, part in enumerate(parts, start=1):
        prefix = f"{number}-" if len(parts) > 1 else ""
        for plot in part["plots"]:
            files[f"plots/{prefix}{plot.name}.pdf"] = plot.pdf
        for table in (*part["tables"], *part["matrices"]):
            # Away from the page, a table must carry its own conditions.
            alone = replace(table, title=f"{table.title.rstrip('.')}. {part['conditions']}")
            forms = {"csv": alone.csv(), "md": alone.markdown(), "tex": alone.latex()}
            for suffix, text in forms.items():
                files[f"tables/{prefix}{table.name}.{suffix}"] = text.encode(errors="replace")
    environment = Environment(
        loader=PackageLoader("derpll.reporting", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    page = environment.get_template("page.html").render(parts=parts, version=__version__)
    return files | {"report.html": page.encode(errors="replace")}


def _contents(section: Section) -> dict[str, Any]:
    summary, matrices = section.summary, []
    if history := section.history:
        measured, config = history_conditions(history), history["recipe"] | history["limits"]
        heading, notes, tables = (
            model_heading(history),
            history_notes(history),
            history_tables(history),
        )
        plots = history_plots(history, measured)
    elif figures := section.evaluation:
        measured, config = evaluation_conditions(figures), {}
        heading, notes = evaluation_heading(figures), evaluation_notes(figures)
        tables, plots = evaluation_tables(figures), evaluation_plots(figures)
    elif summary is None:
        results = _without_paths(*section.runs.values())
        measured, config = run_conditions(results), results["config"]
        heading, notes, tables = run_heading(results), task_lines(results), run_tables(results)
        if final := results.get("evaluation"):
            notes, tables = notes + evaluation_notes(final), tables + detail_tables(final)
        plots = run_plots(results)
    else:
        summary = _without_paths(summary)
        measured, config = all_conditions(*summary["rows"]), summary["config"]
        heading, notes = comparison_heading(summary), failures(summary)
        tables, matrices = comparison_tables(summary), mean_matrices(summary)
        plots = comparison_plots(summary, measured)
    return {
        "title": section.title,
        "heading": heading,
        "conditions": f"Accuracy in percent, clean and under {measured}.",
        "notes": notes,
        "tables": tables,
        "plots": plots,
        "matrices": matrices,
        "galleries": section.galleries,
        "is_comparison": summary is not None,
        "config": {
            name: value_text(name, value) for name, value in config.items() if value is not None
        },
    }


def _without_paths(figures: Figures) -> Figures:
    config = {name: value for name, value in figures["config"].items() if name not in _PRIVATE}
    if "dataset" in config:
        config["dataset"] = PurePath(config["dataset"]).name
    return {**figures, "config": config}
