"""Verdicts as the figures that files hold: percentages, each with its 95% interval."""

from typing import Any

from derpll.evaluation.judge import ATTACK, Verdicts
from derpll.evaluation.metrics import Estimate, accuracy


def score(verdicts: Verdicts) -> dict[str, Any] | None:
    if not len(verdicts.clean):
        return None
    clean, robust = map(accuracy, verdicts)
    return named("clean", clean) | named(ATTACK, robust) | {"images": len(verdicts.clean)}


def percent(clean: Estimate | None, robust: Estimate | None) -> dict[str, Any] | None:
    return named("clean", clean) | named(ATTACK, robust) if clean and robust else None


def named(name: str, estimate: Estimate) -> dict[str, Any]:
    value, *interval = (round(100 * part, 4) for part in estimate)
    return {name: value, f"{name}_interval": interval}
