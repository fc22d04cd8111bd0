"""Plots, each drawn once and saved as SVG for the page and as PDF for papers."""

import io
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from derpll.config.settings import IMAGES
from derpll.errors import printable
from derpll.reporting.evaluations import protocols_of
from derpll.reporting.runs import final_measurement
from derpll.reporting.updates import scored_updates
from derpll.reporting.wording import (
    PROTOCOL_NAMES,
    Figures,
    attack_text,
    conditions,
    eps_text,
    figure_names,
    final_attack,
    label,
    strongest,
    threat_text,
    value_text,
)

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
_AXIS_NAMES = {"memory": "Images remembered for each class", "memory_bytes": "Bytes for each class"}
_MOST_CURVES = 10
_LOG_SCALE_RATIO = 10


@dataclass(frozen=True)
class Plot:
    name: str
    title: str
    svg: bytes
    pdf: bytes


class Curve(NamedTuple):
    """The accuracy in each panel, and the ends of its band at each point."""

    name: str
    x: Sequence[float]
    y: dict[str, list[float]]
    band: dict[str, list[list[float]]] | None = None


def run_plots(results: Figures) -> list[Plot]:
    stages, count = results["stages"], len(results["tasks"])
    curves = []
    for task in range(0, count, -(-count // _MOST_CURVES)):
        since = [stage for stage in stages if stage["tasks_learned"] > task]
        scores = {p: [stage[p]["tasks"][task]["pgd20"] for stage in since] for p in PROTOCOL_NAMES}
        curves.append(Curve(f"task {task + 1}", [s["tasks_learned"] for s in since], scores))
    measured = conditions(final_measurement(results)) + _OWN_SHARE
    title = "Forgetting: each task's robust accuracy as later ones are learned"
    return [_plot("forgetting", title, measured, "Tasks learned", curves)]


def evaluation_plots(figures: Figures) -> list[Plot]:
    if len(points := figures["curve"]) < 2:
        return []
    protocols, radii = protocols_of(figures), [point["eps"] for point in points]
    curves = [
        Curve(
            name,
            radii,
            {p: [point[p][key] for point in points] for p in protocols},
            {p: [point[p][f"{key}_interval"] for point in points] for p in protocols},
        )
        for key, name in figure_names(figures["attack"]).items()
        if key != "clean"
    ]
    panels = {p: (PROTOCOL_NAMES[p].capitalize(), "Accuracy, %") for p in protocols}
    measured = f"On {figures[protocols[0]]['images']:,} {figures['split']} images"
    x_label = threat_text(figures).partition(" =")[0]
    ticks = {eps: eps_text(eps) for eps in radii} if len(radii) <= _MOST_CURVES else {}
    return [
        _plot(
            "against-eps",
            "Accuracy against ε, with 95% intervals",
            measured,
            x_label,
            curves,
            ticks,
            panels,
        )
    ]


def history_plots(info: Figures, measured: str) -> list[Plot]:
    if not (updates := scored_updates(info)):
        return []
    attack = final_attack(*({"robust_attack": update["attack"]} for update in updates))
    names = {key: figure_names(attack)[key] for key in ("clean", strongest(attack))}
    scores: dict[str, dict[int, Figures]] = defaultdict(dict)
    for update in updates:
        for row in (row for row in update["classes"] if row["after"]):
            scores[str(row["class"])][update["version"]] = row["after"]
    weakest = sorted(scores, key=lambda name: [*scores[name].values()][-1][strongest(attack)])[
        :_MOST_CURVES
    ]
    shown = [("all classes", {update["version"]: update["all"] for update in updates})]
    shown += [(name, each) for name, each in scores.items() if name in weakest]
    curves = [
        Curve(name, list(each), {key: [s[key] for s in each.values()] for key in names})
        for name, each in shown
    ]
    which = "each class" if len(scores) == len(weakest) else f"the {len(weakest)} weakest classes"
    title = f"Class-incremental accuracy of {which}, version by version"
    panels = {key: (name, "Class-incremental accuracy, %") for key, name in names.items()}
    return [_plot("history", title, measured, "Version", curves, panels=panels)]


def comparison_plots(summary: Figures, measured: str) -> list[Plot]:
    rows = summary["rows"]
    plots = [
        _against(setting, rows, measured)
        for setting, values in summary["axes"].items()
        if all(isinstance(value, int | float) for value in values)
        or all(re.fullmatch(rf"\d+{IMAGES}", str(value)) for value in values)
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
                name,
                f"{title}, mean over seeds",
                conditions(*rows) + _OWN_SHARE,
                "Tasks learned",
                curves,
            )
        )
    return plots


def _robust(scores: Figures, task: int | None) -> float:
    return (scores["all"] if task is None else scores["tasks"][task])["pgd20"]


def _against(setting: str, rows: Sequence[Figures], measured: str) -> Plot:
    groups, attack = defaultdict(list), final_attack(*rows)
    for row in sorted(rows, key=lambda row: _amount(row["settings"][setting])):
        others = {name: value for name, value in row["settings"].items() if name != setting}
        groups[label(others) or "mean"].append(row)
    curves = []
    for name, group in groups.items():
        spreads = {p: [row[p][strongest(attack)] for row in group] for p in PROTOCOL_NAMES}
        means = {p: [each["mean"] for each in spreads[p]] for p in spreads}
        bands = {p: list(map(_within_a_deviation, spreads[p])) for p in spreads}
        amounts = [_amount(row["settings"][setting]) for row in group]
        curves.append(Curve(name, amounts, means, bands))
    title = f"Final robust accuracy against {setting}: the mean ± one standard deviation over seeds"
    x_label = _AXIS_NAMES.get(setting, setting)
    ticks = {_amount(x): value_text(setting, x) for x in (r["settings"][setting] for r in rows)}
    name = f"against-{setting.replace('_', '-')}"
    return _plot(name, title, measured, x_label, curves, ticks, _protocol_panels(attack))


def _amount(value: float | str) -> float:
    return int(value.removesuffix(IMAGES)) if isinstance(value, str) else value


def _within_a_deviation(spread: Figures) -> list[float]:
    return [spread["mean"] + side * (spread["sd"] or 0.0) for side in (-1, 1)]


def _protocol_panels(attack: str) -> dict[str, tuple[str, str]]:
    y_label = f"Accuracy under {attack_text(attack)}, %"
    return {protocol: (name.capitalize(), y_label) for protocol, name in PROTOCOL_NAMES.items()}


def _plot(
    name: str,
    title: str,
    measured: str,
    x_label: str,
    curves: Sequence[Curve],
    ticks: dict[float, str] | None = None,
    panels: dict[str, tuple[str, str]] | None = None,
) -> Plot:
    """`panels` has each one's title and y label, under its key in the curves."""
    panels = panels or _protocol_panels("pgd20")
    with _figure(legend_rows=-(-len(curves) // 3)) as figure:
        for axes, panel in zip(
            figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True
        ):
            for index, curve in enumerate(curves):
                _draw(axes, curve, panel, index)
            axes.set(title=panels[panel][0], xlabel=x_label, ylabel=panels[panel][1])
            _mark(axes, ticks)
        names = [printable(curve.name) for curve in curves]
        figure.legend(axes.lines, names, loc="outside lower center", ncols=3, frameon=False)
        figure.suptitle(measured, fontsize="small")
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
        low, high = zip(*curve.band[panel], strict=True)
        axes.fill_between(curve.x, low, high, color=colour, alpha=0.18, linewidth=0)


def _mark(axes: Axes, ticks: dict[float, str] | None) -> None:
    if not ticks:
        axes.xaxis.set_major_locator(MaxNLocator(integer=ticks is None, min_n_ticks=1))
        return
    if 0 < min(ticks) * _LOG_SCALE_RATIO <= max(ticks):
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xticks(list(ticks), list(ticks.values()))
