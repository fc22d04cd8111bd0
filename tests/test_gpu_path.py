"""What the GPU's path needs of the code, which a CPU can check; and the path itself, on a GPU."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from conftest import NATIVE, PLAIN, RECIPE, TUNED, same_tensors
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import derpll
from derpll.events import Progressed
from derpll.learner import Learner
from derpll.models import BACKBONES, Classifier
from derpll.objectives import METHODS
from derpll.runtime import Runtime
from derpll.runtime.graphs import compiled_trunks

HALF = Runtime(torch.device("cpu"), "fp16")
AUGMENT = ("crop", "flip", "paste")


class Operations(TorchDispatchMode):
    """Those of each training step, with the shapes that they are given."""

    def __init__(self):
        super().__init__()
        self.steps = [[]]

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        shapes = [each.shape for each in arguments if isinstance(each, torch.Tensor)]
        self.steps[-1].append((operation, shapes))
        return operation(*arguments, **keywords or {})

    def listen(self, event):
        if isinstance(event, Progressed) and event.activity == "training":
            self.steps.append([])


@pytest.mark.parametrize(
    "changes",
    [{"method": name} for name in METHODS]
    + [{"attack_start": "previous", "augment": ("zoom", "mix"), "norm": "l2", "attack_steps": 2}],
    ids=str,
)
def test_every_step_of_an_epoch_is_the_same_and_reads_nothing_back(changes, sample, trained):
    recipe = replace(RECIPE, epochs=1, selector="random", augment=AUGMENT)
    learner = Learner(trained.model, trained.memory, replace(recipe, **changes), NATIVE)
    task = sample.train.only(["Bag", "Sandal"]).take(torch.arange(140))
    with Operations() as seen:
        learner.learn(task, seen.listen)
    # The first holds the set-up, and the last what follows the epoch.
    second, *rest = seen.steps[1:-1]
    assert len(rest) >= 3
    assert all(step == second for step in rest)
    reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    # Indexing has such a tag for the sake of masks, whose shapes would differ between steps.
    found = {str(operation) for operation, _ in second if reads & set(operation.tags)}
    assert found <= {"aten.index.Tensor"}


@pytest.mark.parametrize("backbone", BACKBONES.values())
def test_a_backbone_compiles_whole_and_only_once_as_the_head_grows(backbone):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    model, images = Classifier(backbone(3), (3, 8, 8)), torch.rand(4, 3, 8, 8)
    for task in ("ab", "cd"):
        model = deepcopy(model).train()
        model.add_task(task)
        frozen = TUNED.freeze(model)
        with compiled_trunks(model, frozen.module, backend=backend, fullgraph=True):
            TUNED.forward(model, images), frozen(images.clone().requires_grad_())
    assert len(graphs) == 2
    assert "trunk" not in vars(model)


def test_training_in_fp16_follows_training_in_fp32(sample):
    task, recipe = sample.train.only(["Bag", "Sandal"]).take(torch.arange(96)), RECIPE
    half, plain = (Learner.create((1, 28, 28), recipe, runtime) for runtime in (HALF, PLAIN))
    for learner in (half, plain):
        learner.learn(task)
    error = (half.model.head_weight - plain.model.head_weight).norm()
    assert error < 0.05 * plain.model.head_weight.norm()


class Cramped(nn.Module):
    def __init__(self, inner, room):
        super().__init__()
        self.inner, self.room = inner, room

    def forward(self, images):
        if len(images) > self.room and images.requires_grad:
            raise torch.OutOfMemoryError
        return self.inner(images)


def test_an_attack_splits_a_batch_that_does_not_fit(trained, unseen):
    images, labels = (each[::2] for each in unseen)
    whole, split = (
        derpll.evaluate(Cramped(trained.model, room), images, labels, attack="pgd")
        for room in (10**6, 40)
    )
    assert len(images) > 80
    assert split.clean == whole.clean
    assert split.robust == pytest.approx(whole.robust, abs=0.011)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["auto", "fp16", "fp32"])
@pytest.mark.parametrize(
    "changes",
    [{}, {"attack_start": "previous"}, {"method": "derpll", "attack_steps": 3}],
    ids=str,
)
def test_a_gpu_repeats_itself_and_scores_like_the_cpu(changes, precision, sample, trained, unseen):
    recipe = replace(RECIPE, epochs=4, augment=AUGMENT, **changes)
    runtime = Runtime.select("cuda", precision)
    learners = [Learner.create((1, 28, 28), recipe, runtime) for _ in range(2)]
    for learner in learners:
        for classes in trained.model.named_tasks():
            learner.learn(sample.train.only(classes))
    first, second = (learner.model for learner in learners)
    assert same_tensors(first.state_dict(), second.state_dict())
    on_gpu = derpll.evaluate(first, *unseen, tasks=first.tasks)
    on_cpu = derpll.evaluate(deepcopy(first).cpu(), *unseen, tasks=first.tasks, precision="fp32")
    assert on_gpu.robust > 0.7
    assert on_gpu.robust == pytest.approx(on_cpu.robust, abs=0.01)
