"""A run's losses and accuracies, as a TensorBoard log."""

import re
from collections.abc import Callable
from pathlib import Path

from derpll.errors import InputError
from derpll.reporting.wording import FIGURE_NAMES, PROTOCOL_NAMES, Figures


def tensorboard_log() -> Callable[[Path, str, Figures], None]:
    """A function that logs one run under a folder, in place of any earlier log of that name."""
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise InputError(
            "TensorBoard logs need the `tensorboard` extra: pip install tensorboard"
        ) from error

    def log(folder: Path, name: str, results: Figures) -> None:
        place = folder / re.sub(r"[^\w.+-]+", "_", name)
        for earlier in place.glob("events.out.tfevents.*"):
            earlier.unlink()
        with SummaryWriter(str(place)) as writer:
            for epoch in results["epochs"]:
                step = (epoch["task"] - 1) * results["config"]["epochs"] + epoch["epoch"]
                for term, loss in epoch["losses"].items():
                    writer.add_scalar(f"loss/{term}", loss, step)
            for stage in results["stages"]:
                for protocol in PROTOCOL_NAMES:
                    for figure in FIGURE_NAMES:
                        accuracy = stage[protocol]["all"][figure]
                        writer.add_scalar(f"{protocol}/{figure}", accuracy, stage["tasks_learned"])

    return log
