"""Plots, each drawn once and saved as SVG for the page and as PDF for papers."""

import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from derpll.errors import printable
from derpll.reporting.updates import scored_updates
from derpll.reporting.wording import FIGURE_NAMES, PROTOCOL_NAMES, Figures, label, value_text

_STYLE = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "font.size": 9,
    "lines.marker": "o",
    "lines.markersize": 4,
    # Journals refuse matplotlib's usual Type 3 fonts.
    "pdf.fonttype": 42,
    "svg.hashsalt": "derpll",
    "text.parse_math": False,
}
_OWN_SHARE = " in all; each point uses those of the tasks that it covers"
_PROTOCOL_PANELS = {
    protocol: (name.capitalize(), "Accuracy under PGD-20, %")
    for protocol, name in PROTOCOL_NAMES.items()
}
_MOST_CURVES = 10
_LOG_SCALE_RATIO = 10


@dataclass(frozen=True)
class Plot:
    name: str
    title: str
    svg: bytes
    pdf: bytes


class Curve(NamedTuple):
    """The accuracy in each panel, and how far its band reaches either way."""

    name: str
    x: Sequence[float]
    y: dict[str, list[float]]
    band: dict[str, list[float]] | None = None


def run_plots(results: Figures, conditions: str) -> list[Plot]:
    stages, count = results["stages"], len(results["tasks"])
    curves = []
    for task in range(0, count, -(-count // _MOST_CURVES)):
        since = [stage for stage in stages if stage["tasks_learned"] > task]
        scores = {p: [stage[p]["tasks"][task]["pgd20"] for stage in since] for p in PROTOCOL_NAMES}
        curves.append(Curve(f"task {task + 1}", [s["tasks_learned"] for s in since], scores))
    title = "Forgetting: each task's robust accuracy as later ones are learned"
    return [_plot("forgetting", title, conditions + _OWN_SHARE, "Tasks learned", curves)]


def history_plots(info: Figures, conditions: str) -> list[Plot]:
    if not (updates := scored_updates(info)):
        return []
    scores: dict[str, dict[int, Figures]] = defaultdict(dict)
    for update in updates:
        for row in (row for row in update["classes"] if row["after"]):
            scores[str(row["class"])][update["version"]] = row["after"]
    weakest = sorted(scores, key=lambda name: [*scores[name].values()][-1]["pgd20"])[:_MOST_CURVES]
    shown = [("all classes", {update["version"]: update["all"] for update in updates})]
    shown += [(name, each) for name, each in scores.items() if name in weakest]
    curves = [
        Curve(name, list(each), {key: [s[key] for s in each.values()] for key in FIGURE_NAMES})
        for name, each in shown
    ]
    which = "each class" if len(scores) == len(weakest) else f"the {len(weakest)} weakest classes"
    title = f"Class-incremental accuracy of {which}, version by version"
    panels = {key: (name, "Class-incremental accuracy, %") for key, name in FIGURE_NAMES.items()}
    return [_plot("history", title, conditions, "Version", curves, panels=panels)]


def comparison_plots(summary: Figures, conditions: str) -> list[Plot]:
    rows = summary["rows"]
    plots = [
        _against(setting, rows, conditions)
        for setting, values in summary["axes"].items()
        if all(isinstance(value, int | float) for value in values)
    ]
    for name, title, task in (
        ("forgetting", "Forgetting: the first task's robust accuracy", 0),
        ("stream", "Robust accuracy on all tasks so far", None),
    ):
        curves = [
            Curve(
                label(row["settings"]) or "mean",
                [stage["tasks_learned"] for stage in row["stages"]],
                {p: [_robust(stage[p], task) for stage in row["stages"]] for p in PROTOCOL_NAMES},
            )
            for row in rows
        ]
        plots.append(
            _plot(
                name, f"{title}, mean over seeds", conditions + _OWN_SHARE, "Tasks learned", curves
            )
        )
    return plots


def _robust(scores: Figures, task: int | None) -> float:
    return (scores["all"] if task is None else scores["tasks"][task])["pgd20"]


def _against(setting: str, rows: Sequence[Figures], conditions: str) -> Plot:
    groups = defaultdict(list)
    for row in sorted(rows, key=lambda row: row["settings"][setting]):
        others = {name: value for name, value in row["settings"].items() if name != setting}
        groups[label(others) or "mean"].append(row)
    curves = [
        Curve(
            name,
            [row["settings"][setting] for row in group],
            *(
                {p: [row[p]["pgd20"][part] or 0.0 for row in group] for p in PROTOCOL_NAMES}
                for part in ("mean", "sd")
            ),
        )
        for name, group in groups.items()
    ]
    title = f"Final robust accuracy against {setting}: the mean ± one standard deviation over seeds"
    x_label = "Images remembered for each class" if setting == "memory" else setting
    ticks = {x: value_text(setting, x) for curve in curves for x in curve.x}
    return _plot(f"against-{setting.replace('_', '-')}", title, conditions, x_label, curves, ticks)


def _plot(
    name: str,
    title: str,
    conditions: str,
    x_label: str,
    curves: Sequence[Curve],
    ticks: dict[float, str] | None = None,
    panels: dict[str, tuple[str, str]] = _PROTOCOL_PANELS,
) -> Plot:
    """`panels` has each one's title and y label, under its key in the curves."""
    with _figure(legend_rows=-(-len(curves) // 3)) as figure:
        for axes, panel in zip(figure.subplots(1, 2), panels, strict=True):
            for index, curve in enumerate(curves):
                _draw(axes, curve, panel, index)
            axes.set(title=panels[panel][0], xlabel=x_label, ylabel=panels[panel][1])
            _mark(axes, ticks)
        names = [printable(curve.name) for curve in curves]
        figure.legend(axes.lines, names, loc="outside lower center", ncols=3, frameon=False)
        figure.suptitle(conditions, fontsize="small")
        svg, pdf = io.BytesIO(), io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None})
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return Plot(name, title, svg.getvalue(), pdf.getvalue())


@contextmanager
def _figure(legend_rows: int) -> Iterator[Figure]:
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        yield Figure(figsize=(9, 3.4 + 0.2 * legend_rows), layout="constrained")


def _draw(axes: Axes, curve: Curve, panel: str, index: int) -> None:
    # Ten colours, so the dashes change when they come round again.
    colour, dashes = f"C{index % 10}", ("-", "--", ":", "-.")[index // 10 % 4]
    axes.plot(curve.x, curve.y[panel], color=colour, linestyle=dashes)
    if curve.band:
        points = list(zip(curve.y[panel], curve.band[panel], strict=True))
        low, high = ([y + side * reach for y, reach in points] for side in (-1, 1))
        axes.fill_between(curve.x, low, high, color=colour, alpha=0.18, linewidth=0)


def _mark(axes: Axes, ticks: dict[float, str] | None) -> None:
    if not ticks:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        return
    if 0 < min(ticks) * _LOG_SCALE_RATIO <= max(ticks):
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xticks(list(ticks), list(ticks.values()))
