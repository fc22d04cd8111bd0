import math
from dataclasses import replace

import pytest
import torch
from conftest import PLAIN, RECIPE
from torch import nn

from derpll.events import EpochEnded
from derpll.learner import Learner
from derpll.training.averaging import WeightAverage


def test_an_old_value_fades_by_e_in_each_span():
    norm = nn.BatchNorm2d(1)
    average = WeightAverage(norm, span=5)
    for tensor in norm.state_dict().values():
        tensor.fill_(3)
    for _ in range(10):
        average.update()
    average.apply()
    assert norm.weight.item() == pytest.approx(3 - 2 / math.e**2)
    assert norm.running_mean.item() == pytest.approx(3 - 3 / math.e**2)
    assert norm.num_batches_tracked == 3


@pytest.mark.parametrize(("averaging", "kept"), [(0.0, [True, True]), (0.5, [True, False])])
def test_only_later_tasks_end_on_an_average(averaging, kept, sample):
    learner = Learner.create((1, 28, 28), replace(RECIPE, epochs=1, averaging=averaging), PLAIN)
    last_step = {}

    def remember(event):
        if isinstance(event, EpochEnded):
            last_step.update({k: torch.clone(v) for k, v in event.checkpoint.weights.items()})

    for classes, is_last_step in zip((["Bag", "Coat"], ["Dress"]), kept, strict=True):
        learner.learn(sample.train.only(classes), remember)
        assert torch.equal(learner.model.head_weight, last_step["head_weight"]) == is_last_step
