"""The names and number formats that tables, plots and pages share."""

from collections.abc import Mapping
from typing import Any

Figures = Mapping[str, Any]

PROTOCOL_NAMES = {"class_incremental": "class-incremental", "task_aware": "task-aware"}
FIGURE_NAMES = {"clean": "Clean", "pgd20": "PGD-20"}
METRIC_NAMES = {
    "task_average": "Average over tasks",
    "incremental_average": "Average over stages",
    "forgetting": "Forgetting",
    "backward_transfer": "Backward transfer",
}


def conditions(*measurements: Figures) -> str:
    """What figures were measured under, from the `eps`, `images` and `split` of each."""
    radii = dict.fromkeys(eps_text(each["eps"]) for each in measurements)
    images = dict.fromkeys(f"{each['images']:,} {each['split']}" for each in measurements)
    return f"PGD-20 at L∞ ε = {' or '.join(radii)}, on {' or '.join(images)} images"


def label(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {value_text(name, value)}" for name, value in settings.items())


def value_text(name: str, value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    if isinstance(value, float):
        return eps_text(value) if name == "eps" else f"{value:.10g}"
    return str(value)


def eps_text(eps: float) -> str:
    levels = round(eps * 255, 6)
    return f"{levels:g}/255" if levels.is_integer() and levels else f"{eps:g}"


def pair(score: Figures) -> str:
    return f"{score['clean']:.1f}/{score['pgd20']:.1f}"


def interval_text(interval: list[float] | None) -> str:
    return f"{interval[0]:z.1f} to {interval[1]:z.1f}" if interval else "-"
