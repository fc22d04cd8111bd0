"""The standard AutoAttack suite (Croce and Hein, 2020), from pyautoattack."""

import logging
import sys
from typing import Any

import torch

from derpll.attacks import Threat
from derpll.errors import import_extra
from derpll.evaluation.siege import Siege

_MOST_TARGETS = 9
_NORMS = {"linf": "Linf", "l2": "L2"}


def library() -> Any:
    return import_extra("pyautoattack", "autoattack")


def members(class_count: int) -> list[str]:
    """The DLR loss needs three logits, and its targeted form four."""
    dlr = ["apgd-t"] if class_count >= 4 else ["apgd-dlr"] if class_count == 3 else []
    return ["apgd-ce", *dlr, "fab-t", "square"]


def autoattack(siege: Siege, threat: Threat) -> None:
    subject, rows = siege.subject, siege.standing_rows()
    if not len(rows):
        return
    seed = int(torch.randint(2**31, (), generator=siege.generator, device=rows.device))
    suite = library().AutoAttack(
        subject.decide, eps=threat.eps, norm=_NORMS[threat.norm], seed=seed, device=rows.device
    )
    suite.attacks_to_run = members(subject.class_count)
    targets = min(_MOST_TARGETS, subject.class_count - 1)
    suite.apgd_targeted.n_target_classes = suite.fab.n_target_classes = targets
    # It would warn again for every batch, of what the audit finds.
    suite.logger = suite.apgd.logger = suite.apgd_targeted.logger = logging.Logger(
        "", logging.ERROR
    )
    images, tracer = siege.images[rows].clone(memory_format=torch.contiguous_format), sys.gettrace()
    accelerator = torch.accelerator.current_accelerator() or torch.device("cuda")
    # It reseeds the generator of every device, and switches off a debugger's tracing.
    try:
        with torch.random.fork_rng(
            range(torch.accelerator.device_count()), device_type=accelerator.type
        ):
            points, _ = suite.run_standard_evaluation(
                images, siege.labels[rows], batch_size=len(rows)
            )
    finally:
        sys.settrace(tracer)
    siege.offer(rows, threat.project(points, images))
