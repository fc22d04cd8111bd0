from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings

import derpll
from derpll.config import Recipe
from derpll.data import open_dataset
from derpll.learner import Learner
from derpll.runtime import Runtime

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

SHARED = Path(__file__).resolve().parents[2] / "shared"
PLAIN = Runtime(torch.device("cpu"), torch.float32)
TUNED = Runtime(torch.device("cpu"), torch.bfloat16)
RECIPE = Recipe(epochs=2, batch_size=32, replay_size=8, memory=10, lr=0.05, augment=("crop",))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def blobs(labels=(0, 1, 2, 3), train=24, test=8, shape=(8, 8, 3)):
    """Keras-style arrays in which each class is a noisy copy of its own pattern."""
    random = np.random.default_rng(0)
    patterns = random.integers(0, 2, (len(labels), *shape)) * 160
    arrays = {}
    for split, count in (("train", train), ("test", test)):
        classes = np.arange(count * len(labels)) % len(labels)
        noise = random.integers(0, 96, (len(classes), *shape))
        arrays[f"x_{split}"] = (patterns[classes] + noise).astype(np.uint8)
        arrays[f"y_{split}"] = np.array(labels)[classes]
    return arrays


def flags_of(settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def same_tensors(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


@pytest.fixture
def tiny(tmp_path):
    """The settings of a two-task run that takes a fraction of a second."""
    np.savez(tmp_path / "blobs.npz", **blobs())
    return {
        "dataset": str(tmp_path / "blobs.npz"),
        "out": str(tmp_path / "run"),
        "epochs": 3,
        "batch_size": 16,
        "replay_size": 4,
        "memory": 5,
        "lr": 0.05,
        "device": "cpu",
    }


@pytest.fixture
def run_tiny(tiny):
    return lambda **changes: derpll.run(quiet=True, **tiny | changes)


@pytest.fixture(scope="session")
def sample():
    return open_dataset("fashion-sample")


@pytest.fixture(scope="session")
def trained(sample):
    """A learner that knows four kinds of clothing that are easily confused, in two tasks."""
    learner = Learner.create((1, 28, 28), replace(RECIPE, epochs=4, memory=30), PLAIN)
    for classes in (["T-shirt/top", "Pullover"], ["Dress", "Coat"]):
        learner.learn(sample.train.only(classes))
    return learner


@pytest.fixture(scope="session")
def unseen(sample, trained):
    """Test images in [0, 1] of the classes that `trained` knows, and their labels."""
    known = sample.test.only(trained.model.classes)
    return known.images / 255, known.labels
