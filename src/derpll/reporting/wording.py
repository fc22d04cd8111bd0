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

_ATTACK_NAMES = {"pgd20": "PGD-20", "strong": "Strong", "autoattack": "AutoAttack"}
_NORM_NAMES = {"linf": "L∞", "l2": "L2"}


def figure_names(attack: str) -> dict[str, str]:
    """The figures that an evaluation by `attack` has to show, the strongest last."""
    return FIGURE_NAMES | ({} if attack == "pgd20" else {"robust": _ATTACK_NAMES[attack]})


def strongest(attack: str) -> str:
    return [*figure_names(attack)][-1]


def attack_text(attack: str) -> str:
    return "the strong attack" if attack == "strong" else _ATTACK_NAMES[attack]


def threat_text(*measurements: Figures) -> str:
    """From the `eps` of each, and its `norm` where that is not L∞."""
    threats = (
        f"{_NORM_NAMES[each.get('norm', 'linf')]} ε = {eps_text(each['eps'])}"
        for each in measurements
    )
    return " or ".join(dict.fromkeys(threats))


def conditions(*measurements: Figures) -> str:
    """What PGD-20 figures were measured under, from the threat, `images` and `split` of each."""
    images = dict.fromkeys(f"{each['images']:,} {each['split']}" for each in measurements)
    return f"PGD-20 at {threat_text(*measurements)}, on {' or '.join(images)} images"


def final_attack(*measurements: Figures) -> str:
    """The `robust_attack` that they all share, or else the one that they are sure to."""
    attacks = {each.get("robust_attack", "pgd20") for each in measurements}
    return attacks.pop() if len(attacks) == 1 else "pgd20"


def all_conditions(*measurements: Figures) -> str:
    """`conditions`, and those of the final attack."""
    if (attack := final_attack(*measurements)) == "pgd20":
        return conditions(*measurements)
    counts = dict.fromkeys(f"{each['robust_images']:,}" for each in measurements)
    return f"{conditions(*measurements)}; {attack_text(attack)} on {' or '.join(counts)} of them"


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
    # 0.2 is 51/255, and nobody writes that.
    return f"{levels:g}/255" if levels.is_integer() and levels % 51 else f"{eps:g}"


def pair(score: Figures) -> str:
    return f"{score['clean']:.1f}/{score['pgd20']:.1f}"


def estimate_text(score: Figures | None, key: str) -> str:
    if score is None:
        return "-"
    low, high = score[f"{key}_interval"]
    return f"{score[key]:.1f} ({low:.0f}–{high:.0f})"


def count_text(score: Figures | None) -> str:
    return f"{score['images'] if score else 0:,}"


def interval_text(interval: list[float] | None) -> str:
    return f"{interval[0]:z.1f} to {interval[1]:z.1f}" if interval else "-"
