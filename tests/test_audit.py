import json

import pytest
import torch
from conftest import Wrapped, labelled, linear_model
from torch.nn import functional as F

import derpll
from derpll.cli import main
from derpll.runtime import derive_generator


@pytest.fixture(scope="module")
def problem():
    """A linear model of three smooth patterns, most of whose images an attack can turn."""
    noise = derive_generator(0)
    patterns = F.interpolate(torch.randn(3, 1, 4, 4, generator=noise), 8)
    labels = torch.arange(120) % 3
    images = 0.5 + 0.03 * (patterns[labels] + torch.randn(120, 1, 8, 8, generator=noise))
    weights = patterns.flatten(1)
    model = linear_model(weights, -0.5 * weights.sum(1))
    return model, images.mul(255).round().div(255), labels


def misleading(images):
    """The same images, with the gradient reversed."""
    return 2 * images.detach() - images


def misleading_off_the_grid(images):
    is_clean = ((255 * images - (255 * images).round()).abs() < 1e-3).all((1, 2, 3), keepdim=True)
    return torch.where(is_clean, images, misleading(images))


def findings(problem, **faults):
    model, images, labels = problem
    return derpll.evaluate(Wrapped(model, **faults), images, labels, audit=True).findings


def test_a_sound_model_has_no_finding(problem, trained, unseen):
    assert findings(problem) == []
    assert (
        derpll.evaluate(trained.model, *(each[:32] for each in unseen), audit=True).findings == []
    )


def test_random_outputs_are_found(problem):
    assert "random_outputs" in findings(problem, before=lambda x: x + 0.01 * torch.randn_like(x))


def test_saturated_logits_have_zero_gradients_and_fool_only_pgd(problem):
    found = findings(problem, after=lambda logits: 1000 * logits)
    assert found == ["zero_gradients", "accuracy_at_huge_eps"]


def test_rounding_hides_the_gradient_but_not_from_a_black_box(problem):
    found = findings(problem, before=lambda images: images.mul(255).round().div(255))
    assert {"zero_gradients", "black_box_beats_white_box"} <= set(found)


def test_a_misleading_gradient_loses_to_every_attack_that_ignores_it(problem):
    assert set(findings(problem, before=misleading)) == {
        "accuracy_at_huge_eps",
        "transfer_beats_white_box",
        "black_box_beats_white_box",
    }


def test_a_gradient_that_is_true_only_at_clean_images_loses_to_one_step(problem):
    assert "one_step_beats_many" in findings(problem, before=misleading_off_the_grid)


def test_the_command_names_what_it_finds_and_exits_with_1(tmp_path, capsys, monkeypatch):
    derpll.learn(tmp_path / "model", *labelled(ant=30, bee=30), epochs=10, quiet=True)
    command = ["evaluate", str(tmp_path / "model"), "--audit"]
    main([*command, "--json"])
    assert json.loads(capsys.readouterr().out)["audit"]["findings"] == []
    forward = derpll.models.Classifier.forward
    monkeypatch.setattr(derpll.models.Classifier, "forward", lambda *given: 1e4 * forward(*given))
    with pytest.raises(SystemExit, match="1"):
        main(command)
    out, err = capsys.readouterr()
    assert "FOUND" in next(line for line in out.splitlines() if line.startswith("Zero gradients"))
    assert "masked gradients, so the figures may be too high: zero gradients" in err
