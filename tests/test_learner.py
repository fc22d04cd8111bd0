import gc
import weakref
from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from conftest import PLAIN, RECIPE, TUNED, same_tensors

import derpll
from derpll.config.plugins import Plugin
from derpll.events import EpochEnded
from derpll.learner import Learner
from derpll.objectives import METHODS, adversarial, calibrated

FIRST, SECOND = ["Trouser", "Sneaker"], ["Pullover", "Bag"]
SHAPE = (1, 14, 14)


@pytest.fixture(scope="module")
def after_first(coarse):
    learner = Learner.create(SHAPE, RECIPE, PLAIN)
    learner.learn(coarse.train.only(FIRST))
    return learner


@pytest.fixture
def go_on(coarse, after_first):
    def go_on(task=None, listen=lambda event: None, runtime=PLAIN, **changes):
        learner = replace(after_first, recipe=replace(RECIPE, **changes), runtime=runtime)
        learner.learn(task or coarse.train.only(SECOND), listen)
        return learner

    return go_on


@pytest.mark.parametrize(
    ("method", "keeps"),
    [
        ("calibrated", True),
        ("replay", True),
        ("derpll", True),
        ("finetune", False),
        ("derpll-literal", False),
    ],
)
def test_old_classes_survive_exactly_when_the_memory_is_labelled(method, keeps, coarse, go_on):
    learner = go_on(method=method, epochs=4)
    test = coarse.test.only(FIRST + SECOND)
    right = (learner.model(test.images / 255).argmax(1) == test.labels).float()
    assert right[test.labels >= 2].mean() > 0.8
    assert right[test.labels < 2].mean() > 0.7 if keeps else right[test.labels < 2].mean() < 0.3


@pytest.mark.parametrize("attack_steps", [1, 3])
def test_adversarial_training_is_what_makes_the_model_robust(attack_steps, coarse):
    test, scores = coarse.test.only(["T-shirt/top", "Coat"]), {}
    for eps in (0, 0.1):
        recipe = replace(RECIPE, eps=eps, epochs=5, attack_steps=attack_steps)
        learner = Learner.create(SHAPE, recipe, PLAIN)
        learner.learn(coarse.train.only(test.classes))
        scores[eps] = derpll.evaluate(learner.model, test.images, test.labels, eps=0.1).robust
    assert scores[0.1] > scores[0] + 0.1


@pytest.mark.parametrize("method", ["calibrated", "derpll", "derpll-literal"])
def test_distillation_holds_the_model_to_its_teacher(method, go_on):
    def final_drift(gamma):
        events = []
        go_on(listen=events.append, method=method, gamma=gamma)
        return [e for e in events if isinstance(e, EpochEnded)][-1].losses["distillation"]

    assert 0 < final_drift(1.0) < 0.7 * final_drift(0.0)


@pytest.mark.parametrize("runtime", [PLAIN, TUNED], ids=["fp32", "bf16"])
def test_the_teacher_is_the_old_model_and_never_changes(
    runtime, coarse, go_on, after_first, monkeypatch
):
    probe, answers = after_first.memory.images / 255, []

    def spy(batch, student, teacher):
        answers.append(teacher(probe))
        return calibrated(batch, student, teacher)

    monkeypatch.setitem(METHODS, "calibrated", replace(METHODS["calibrated"], objective=spy))
    before = deepcopy(after_first.model.state_dict())
    go_on(coarse.train.only(SECOND).take(torch.arange(96)), runtime=runtime, epochs=1)
    assert all(torch.equal(answer, answers[0]) for answer in answers)
    torch.testing.assert_close(answers[0], after_first.model(probe), atol=0.1, rtol=0.02)
    assert same_tensors(after_first.model.state_dict(), before)


@pytest.mark.parametrize("count", [1, 33])
@pytest.mark.parametrize("method", ["calibrated", "derpll", "finetune"])
def test_a_later_task_may_have_one_class_and_a_last_batch_of_one_image(
    count, method, coarse, go_on
):
    learner = go_on(coarse.train.only(["Bag"]).take(torch.arange(count)), method=method)
    assert learner.model.classes == [*FIRST, "Bag"]
    assert learner.model.head_weight[2].abs().sum() > 0


def test_a_lone_first_class_is_refused_with_the_reason(coarse):
    with pytest.raises(derpll.InputError, match="at least two classes"):
        Learner.create(SHAPE, RECIPE, PLAIN).learn(coarse.train.only(["Bag"]))


def test_a_known_class_stays_in_the_task_that_first_brought_it(coarse, go_on):
    learner = go_on(coarse.train.only(["Bag", "Trouser"]), epochs=1)
    assert learner.model.named_tasks() == [FIRST, ["Bag"]]
    assert learner.memory.sizes(3).tolist() == [10] * 3


def test_the_memory_holds_copies_and_the_task_is_freed(coarse, go_on, after_first):
    task = coarse.train.only(SECOND)
    originals = {
        (bytes(i.numpy()), 2 + int(c)) for i, c in zip(task.images, task.labels, strict=True)
    }
    storage = weakref.ref(task.images.untyped_storage())
    memory = go_on(task, epochs=1).memory
    del task
    gc.collect()
    assert storage() is None
    assert memory.labels.bincount().tolist() == [10] * 4
    assert torch.equal(memory.images[:20], after_first.memory.images)
    kept = zip(memory.images[20:], memory.labels[20:], strict=True)
    assert {(bytes(image.numpy()), int(label)) for image, label in kept} <= originals


def test_divergence_names_its_cause_and_leaves_the_learner_as_it_was(coarse, after_first):
    learner = replace(after_first, recipe=replace(RECIPE, lr=1e20))
    with pytest.raises(derpll.TrainingDiverged, match=r"epoch 1 of task 2: the label loss is nan"):
        learner.learn(coarse.train.only(SECOND))
    assert (learner.model.classes, len(learner.memory)) == (FIRST, 20)
    assert learner.model(learner.memory.images / 255).isfinite().all()


def test_eps_ramps_up_only_while_the_memory_is_empty(coarse):
    radii = []

    def spy(batch, student, teacher):
        radii.append(student.pgd.threat.eps)
        return adversarial(batch, student, teacher)

    recipe = replace(RECIPE, method=Plugin.of("method", spy), eps=0.2, ramp=0.8, epochs=5)
    learner, few = (
        Learner.create(SHAPE, recipe, PLAIN),
        coarse.train.take(torch.arange(3500) % 100 == 0),
    )
    learner.learn(few.only(["Bag", "Coat"]))
    assert radii[:5] == pytest.approx([0.05, 0.1, 0.15, 0.2, 0.2])
    radii.clear()
    learner.learn(few.only(["Dress"]))
    assert set(radii) == {0.2}
