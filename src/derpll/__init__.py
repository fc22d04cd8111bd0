"""Teach an image classifier new classes over time while it stays robust to attack."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from derpll.errors import InputError, TrainingDiverged, UpdateRefused

if TYPE_CHECKING:
    from derpll.assessment import Score, evaluate
    from derpll.experiments.comparison import compare
    from derpll.experiments.paper import reproduce
    from derpll.experiments.report import report
    from derpll.experiments.runner import run
    from derpll.lifecycle.exporting import export
    from derpll.lifecycle.learning import learn
    from derpll.lifecycle.predicting import predict
    from derpll.lifecycle.versions import forget, info, rollback
    from derpll.selection import select
    from derpll.storage import load

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "Score",
    "TrainingDiverged",
    "UpdateRefused",
    "compare",
    "evaluate",
    "export",
    "forget",
    "info",
    "learn",
    "load",
    "predict",
    "report",
    "reproduce",
    "rollback",
    "run",
    "select",
]

# Imported on first use: torch takes seconds to load, and `derpll --help` does not need it.
_HOMES = {
    "Score": "assessment",
    "compare": "experiments.comparison",
    "evaluate": "assessment",
    "export": "lifecycle.exporting",
    "forget": "lifecycle.versions",
    "info": "lifecycle.versions",
    "learn": "lifecycle.learning",
    "load": "storage",
    "predict": "lifecycle.predicting",
    "report": "experiments.report",
    "reproduce": "experiments.paper",
    "rollback": "lifecycle.versions",
    "run": "experiments.runner",
    "select": "selection",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'derpll' has no attribute {name!r}")
    return getattr(import_module(f"derpll.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
