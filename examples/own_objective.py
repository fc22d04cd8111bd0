"""TRADES (Zhang et al., 2019), on new and remembered images.

derpll run --method examples.own_objective:trades
"""

import torch
from torch.nn import functional as F

from derpll.objectives import Batch, Losses, Network, Student, divergence


def trades(batch: Batch, student: Student, teacher: Network | None) -> Losses:
    images, labels = batch.joined()
    answers = student.frozen(images)
    attacked = student.attack(images, lambda x: divergence(answers, student.frozen(x)))
    clean, perturbed = student(torch.cat([images, attacked])).chunk(2)
    return {
        "label": F.cross_entropy(clean + batch.log_shares, labels),
        "smoothness": 6 * divergence(clean, perturbed).mean(),
    }
