"""Catastrophic overfitting is noticed, and training recovers from it."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from conftest import PLAIN, RECIPE, same_tensors
from torch import nn

from derpll.attacks import PGD, Threat
from derpll.events import EpochEnded, Notice
from derpll.learner import Learner
from derpll.training import loop
from derpll.training.vigilance import collapse

EPS = 0.1


class Dodging(nn.Module):
    """Wrong only in a dip inside the ball, which one long step jumps over."""

    image_shape = (1, 16, 16)

    def forward(self, images):
        reach = (images.mean((1, 2, 3)) - 0.5) / EPS
        lead = 1 - 3 * (-((reach - 0.4) ** 2) / 0.08).exp()
        return torch.stack([lead, 0 * lead], dim=1)


def test_a_model_that_dodges_one_step_has_collapsed_and_a_robust_one_has_not(trained, unseen):
    images, labels = torch.full((8, 1, 16, 16), 0.5), torch.zeros(8, dtype=torch.long)
    single = PGD.with_steps(Threat(EPS), 1)
    assert collapse(Dodging(), single, PLAIN, images, labels) == (1, 0)
    usual = PGD.with_steps(Threat(trained.recipe.eps), 1)
    assert collapse(trained.model, usual, PLAIN, *(each[::4] for each in unseen)) is None


@pytest.mark.parametrize("start", ["random", "previous"])
def test_a_collapsed_epoch_is_undone_and_done_again_under_pgd_10(start, sample, monkeypatch):
    task = sample.train.only(["Dress", "Coat"]).take(torch.arange(64))
    recipe = replace(RECIPE, epochs=3, attack_start=start, first_averaging=0.5, selector="random")
    verdicts = iter([None, (0.9, 0.1)])
    monkeypatch.setattr(loop, "STEPS_BETWEEN_LOOKS", 1)
    monkeypatch.setattr(loop, "collapse", lambda *_: next(verdicts))

    def learn(checkpoint=None):
        learner, events = Learner.create((1, 28, 28), recipe, PLAIN), []
        learner.learn(task, lambda event: events.append(deepcopy(event)), checkpoint)
        return learner.model.state_dict(), events

    weights, events = learn()
    first, second, third = (each.checkpoint for each in events if isinstance(each, EpochEnded))
    assert [each.attack_steps for each in (first, second, third)] == [1, 10, 10]
    (notice,) = (each.text for each in events if isinstance(each, Notice))
    assert "In epoch 2" in notice
    # As if the collapse had never been, and as after an interruption.
    for checkpoint in (replace(first, attack_steps=10), second):
        assert same_tensors(learn(checkpoint)[0], weights)
