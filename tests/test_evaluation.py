import contextlib
import threading
from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
from conftest import TUNED, Wrapped, linear_model, same_tensors
from torch import nn
from torch.nn import functional as F

import derpll
from derpll.evaluation import Subject
from derpll.runtime import seeded


def count_robust(weights, images, labels, rivals, eps):
    gaps = weights[labels] - weights[rivals]
    return int(((gaps * images.flatten(1)).sum(1) > eps * gaps.abs().sum(1)).sum())


def test_a_two_class_linear_model_scores_its_closed_form(linear):
    weights, images = linear[0][:2], linear[1]
    model = linear_model(weights)
    labels = model(images).argmax(1)
    labels[:60] = 1 - labels[:60]
    score = derpll.evaluate(model, images, labels, eps=0.02, attack="pgd")
    assert score.clean == 0.9
    assert 0.2 < score.robust == count_robust(weights, images, labels, 1 - labels, 0.02) / 600 < 0.8
    assert (score.protocol, score.attack, score.images) == ("class_incremental", "pgd20", 600)


def test_the_task_aware_attack_sees_only_the_logits_of_the_task(linear):
    weights, images = linear
    model, labels = linear_model(weights), torch.arange(600) % 4
    score = derpll.evaluate(model, images, labels, eps=0.02, tasks=[[3, 0], [1, 2]])
    assert score.protocol == "task_aware"
    assert score.clean == count_robust(weights, images, labels, 3 - labels, 0) / 600
    assert score.robust == count_robust(weights, images, labels, 3 - labels, 0.02) / 600


def test_without_a_perturbation_robust_equals_clean(trained, unseen):
    score = derpll.evaluate(trained.model, *unseen, eps=0)
    assert score.robust == score.clean
    assert score.clean == int((trained.model(unseen[0]).argmax(1) == unseen[1]).sum()) / 400


class Band(nn.Module):
    """Says class 1 while the mean pixel is in a band. The attack is drawn upwards, through it."""

    def __init__(self, low, high):
        super().__init__()
        self.low, self.high = low, high

    def forward(self, images):
        mean = images.flatten(1).mean(1)
        inside = (self.low < mean) & (mean < self.high)
        return torch.stack([torch.full_like(mean, 2), mean + 5 * inside], 1)


@pytest.mark.parametrize(
    ("band", "expected"),
    [
        ((0.53, 0.57), (1, 0)),
        ((0.4999, 0.5001), (0, 0)),
        ((0.599, 0.7), (1, 0)),
        ((0.7, 1), (1, 1)),
    ],
    ids=["on the way", "when clean", "at the end", "never"],
)
def test_an_image_that_is_ever_misclassified_is_not_robust(band, expected):
    score = derpll.evaluate(Band(*band), torch.full((4, 1, 16, 16), 0.5), [0] * 4, eps=0.1)
    assert (score.clean, score.robust) == expected


@pytest.mark.parametrize("bias", [[0.0, 1.0], [torch.nan, 0.0]], ids=["wrong", "nan"])
def test_a_model_that_is_never_right_scores_zero(bias):
    model = linear_model(torch.zeros(2, 4), torch.tensor(bias))
    score = derpll.evaluate(model, torch.zeros(5, 1, 2, 2), [0] * 5)
    assert (score.clean, score.robust) == (0, 0)


@pytest.mark.parametrize("foreign", [False, True], ids=["ours", "foreign"])
def test_the_model_and_the_random_state_are_left_as_they_were(foreign, trained, unseen):
    images, labels = unseen[0][:40], unseen[1][:40]
    ours = deepcopy(trained.model)
    model = nn.Sequential(nn.Dropout(), ours) if foreign else ours
    expected = derpll.evaluate(model.eval(), images, labels)
    model.train()
    ours.backbone[0].eval()
    ours.head_bias.requires_grad_(False)
    ours.head_weight.grad = torch.ones_like(ours.head_weight)

    def flags():
        parameters = [(p.requires_grad, p.grad is None, p.stride()) for p in model.parameters()]
        return [module.training for module in model.modules()], parameters

    before, state, random_state = flags(), deepcopy(model.state_dict()), torch.get_rng_state()
    assert derpll.evaluate(model, images, labels) == expected
    assert flags() == before
    assert same_tensors(model.state_dict(), state)
    assert (ours.head_weight.grad == 1).all()
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("foreign", [False, True], ids=["ours", "foreign"])
@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_context_changes_nothing(context, foreign, trained, unseen):
    scores = []
    for enter in (contextlib.nullcontext, context):
        with enter():
            model = deepcopy(nn.Sequential(trained.model) if foreign else trained.model)
            scores.append(derpll.evaluate(model, unseen[0][:40].clone(), unseen[1][:40].clone()))
    assert scores[0] == scores[1]
    assert scores[0].robust < scores[0].clean


def test_arrays_bytes_and_class_names_score_like_tensors(trained, unseen):
    images, labels = unseen[0][:60], unseen[1][:60]
    classes = trained.model.classes
    named = derpll.evaluate(
        trained.model,
        (images * 255).round().byte().numpy(),
        [classes[label] for label in labels],
        eps="8/255",
        tasks=[classes[:2], classes[2:]],
    )
    assert named == derpll.evaluate(trained.model, images, labels, tasks=trained.model.tasks)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": torch.full((2, 1, 28, 28), 255.0)}, r"floats in \[0, 1\]"),
        ({"images": torch.full((2, 1, 28, 28), torch.nan)}, r"floats in \[0, 1\]"),
        ({"images": torch.zeros(2, 28, 28, 1)}, "channels first"),
        ({"images": torch.zeros(0, 1, 28, 28)}, "N > 0"),
        ({"labels": [0, 7]}, "numbered 0 to 3"),
        ({"labels": [0]}, "2 images and 1 labels"),
        ({"labels": ["Coat", "Dres"]}, "Did you mean 'Dress'"),
        ({"tasks": [[0, 1], [1, 2]]}, "twice"),
        ({"tasks": [[0, 2]]}, "leaves out the label 1"),
        ({"eps": 8}, "8/255"),
        ({"eps": [0.01, 8]}, "8/255"),
        ({"eps": "1/255,1/255"}, "twice"),
        ({"eps": []}, "0 values"),
        ({"norm": "l2", "eps": 128}, "Did you mean 128/255"),
        ({"norm": "l1"}, "'linf' or 'l2'"),
        ({"attack": "fgsm"}, "'pgd', 'strong' or 'autoattack'"),
        ({"subset": 0}, "subset cannot be 0"),
        ({"subest": 5}, "Did you mean 'subset'"),
        ({"save_adversarial": True}, "--out"),
        ({"audit": True, "eps": 0}, "Raise eps"),
    ],
)
def test_bad_arguments_are_named(change, message, trained):
    arguments = {"images": torch.zeros(2, 1, 28, 28), "labels": [0, 1]} | change
    with pytest.raises(derpll.InputError, match=message):
        derpll.evaluate(trained.model, **arguments)


@pytest.mark.parametrize(("norm", "eps", "peer"), [("linf", 8 / 255, "PGD"), ("l2", 0.5, "PGDL2")])
def test_pgd_is_at_least_as_strong_as_torchattacks(norm, eps, peer, trained, unseen):
    torchattacks = pytest.importorskip("torchattacks")
    images, labels = unseen
    model = deepcopy(trained.model)
    torch.manual_seed(0)
    attacked = getattr(torchattacks, peer)(model, eps=eps, alpha=eps / 4, steps=20)(images, labels)
    theirs = (model(attacked).argmax(1) == labels).float().mean().item()
    ours = derpll.evaluate(model, images, labels, attack="pgd", norm=norm)
    assert theirs < ours.clean - 0.05
    assert theirs - 0.02 <= ours.robust <= theirs + 0.003


def uncopyable(model):
    wrapped = Wrapped(model)
    wrapped.lock = threading.Lock()
    return wrapped


def exported(model):
    example, batch = torch.rand(2, 1, 6, 6), {0: torch.export.Dim("batch")}
    return torch.export.export(model, (example,), dynamic_shapes=[batch]).module()


@pytest.mark.parametrize(
    "dress",
    [
        exported,
        nn.DataParallel,
        uncopyable,
        lambda model: model.double(),
        lambda model: torch.compile(model, backend="eager"),
        lambda model: Wrapped(model, before=lambda x: x.view(len(x), -1).view(x.shape)),
        lambda model: Wrapped(model, before=lambda x: x.mul_(2).div(2)),
        lambda model: Wrapped(model, after=lambda logits: SimpleNamespace(logits=logits)),
    ],
    ids=["export", "parallel", "lock", "double", "compile", "view", "inplace", "object"],
)
def test_any_module_scores_as_the_network_within_it(dress, linear):
    weights, images = linear[0], linear[1][:64]
    identity = nn.Conv2d(1, 1, 1, bias=False)
    nn.init.ones_(identity.weight)
    model = nn.Sequential(identity, linear_model(weights))
    labels, untouched = model(images).argmax(1), images.clone()
    expected = derpll.evaluate(model, images, labels, eps=0.02, precision="fp32")
    score = derpll.evaluate(dress(model), images, labels, eps=0.02, precision="bf16")
    assert (score.clean, score.robust) == (1, expected.robust)
    assert 0 < expected.robust < 1
    assert torch.equal(images, untouched)


@pytest.mark.parametrize(
    ("after", "message"),
    [
        (lambda logits: (logits, None), "returns a tuple"),
        (lambda logits: logits[:, 0], "one row of logits"),
        (lambda logits: logits[:, :1], "one output"),
    ],
)
def test_a_model_that_gives_no_logits_is_told_what_to_return(after, message, linear):
    with pytest.raises(derpll.InputError, match=message):
        derpll.evaluate(Wrapped(linear_model(linear[0]), after=after), linear[1], [0] * 600)


class Block(nn.Module):
    """If it `leaks`, the convolution's output is also used beside its norm's."""

    def __init__(self, leaks):
        super().__init__()
        self.norm, self.conv, self.leaks = nn.BatchNorm2d(4), nn.Conv2d(1, 4, 3), leaks
        nn.init.uniform_(self.norm.weight, 2, 4)

    def forward(self, images):
        made = self.conv(images)
        return (self.norm(made) - (3 * made if self.leaks else 0)).mean((2, 3))


@pytest.mark.parametrize("leaks", [False, True])
def test_a_users_norms_are_folded_only_where_that_changes_nothing(leaks, linear, monkeypatch):
    with seeded(0):
        model, images = Block(leaks).eval(), linear[1][:16]
    subject, calls = Subject.of(model, TUNED, images), []
    batch_norm = F.batch_norm
    monkeypatch.setattr(F, "batch_norm", lambda *given: calls.append(1) or batch_norm(*given))
    logits = subject.search(images)
    assert bool(calls) == leaks
    torch.testing.assert_close(logits, model(images), atol=0.03, rtol=0.03)
