import shutil
import zlib
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import settings
from PIL import Image
from torch import nn

import derpll
from derpll.config import Recipe
from derpll.data import open_dataset
from derpll.learner import Learner
from derpll.models.backbones import BACKBONES, small
from derpll.runtime import Runtime, derive_generator

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

SHARED = Path(__file__).resolve().parents[2] / "shared"
PLAIN = Runtime(torch.device("cpu"))
TUNED = Runtime(torch.device("cpu"), "bf16")
TUNED_32 = Runtime.select("cpu", "tuned32")
# Emulated bf16 is twelve times slower, which only short tests can afford.
NATIVE = Runtime.select("cpu")
RECIPE = Recipe(epochs=2, batch_size=32, replay_size=8, memory=10, lr=0.05, augment=("crop",))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("bf16") and NATIVE != TUNED:
        pytest.skip("needs a CPU with AVX-512 bf16")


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


@pytest.fixture
def slim(monkeypatch):
    """A third of the layers, for tests of bookkeeping that make many runs in this process."""
    monkeypatch.setitem(BACKBONES, "small", partial(small, widths=[16]))


@pytest.fixture(scope="session")
def sample():
    return open_dataset("fashion-sample")


@pytest.fixture(scope="session")
def coarse_file(sample, tmp_path_factory):
    """The sample at 14 x 14 pixels, for a quarter of the work."""
    path, arrays = tmp_path_factory.mktemp("coarse") / "coarse.npz", {}
    for name, split in (("train", sample.train), ("test", sample.test)):
        arrays[f"x_{name}"] = nn.AvgPool2d(2)(split.images.float())[:, 0].byte().numpy()
        arrays[f"y_{name}"] = np.array(split.classes)[split.labels]
    np.savez(path, **arrays)
    return str(path)


@pytest.fixture(scope="session")
def coarse(coarse_file):
    return open_dataset(coarse_file)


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


def linear_model(weights, bias=None):
    layer = nn.Linear(weights.shape[1], len(weights))
    layer.load_state_dict({"weight": weights, "bias": bias if bias is not None else 0 * layer.bias})
    return nn.Sequential(nn.Flatten(), layer)


@pytest.fixture
def linear():
    """Four-class weights, and images far enough from 0 and 1 for the ball to be whole."""
    random = derive_generator(0)
    weights = torch.randn(4, 36, generator=random)
    images = 0.2 + 0.6 * torch.rand(600, 1, 6, 6, generator=random)
    return weights - weights.mean(1, keepdim=True), images


class Wrapped(nn.Module):
    def __init__(self, inner, before=lambda images: images, after=lambda logits: logits):
        super().__init__()
        self.inner, self.before, self.after = inner, before, after

    def forward(self, images):
        return self.after(self.inner(self.before(images)))


def photos(name, count, start=0, size=8):
    """uint8, N x H x W x 3: noisy copies of a pattern that follows from the class's name."""
    seed = zlib.crc32(str(name).encode())
    pattern = np.random.default_rng(seed).integers(0, 2, (size, size, 3)) * 160
    noise = np.random.default_rng(seed + 1).integers(0, 96, (start + count, size, size, 3))
    return (pattern + noise[start:]).astype(np.uint8)


def labelled(start=0, **counts):
    images = np.concatenate([photos(name, count, start) for name, count in counts.items()])
    return images, [name for name, count in counts.items() for _ in range(count)]


def folder(root, start=0, **counts):
    for name, count in counts.items():
        (root / name).mkdir(parents=True, exist_ok=True)
        for index, photo in enumerate(photos(name, count, start), start):
            Image.fromarray(photo).save(root / name / f"{index}.png")
    return root


def teach(directory, images, labels=None, **flags):
    usual = {"epochs": 4, "batch_size": 16, "replay_size": 8, "augment": "none"}
    return derpll.learn(directory, images, labels, quiet=True, **usual | flags)


def images_in(directory):
    """Every image in any file of a model directory, whether or not its manifest lists it."""
    tensors = [
        tensor
        for path in directory.rglob("*.safetensors*")
        for tensor in safetensors.torch.load_file(path).values()
    ]
    return [image.numpy().tobytes() for t in tensors if t.dtype == torch.uint8 for image in t]


def as_stored(images):
    return {image.transpose(2, 0, 1).tobytes() for image in images}


def shared(path):
    if not (SHARED / path).exists():
        pytest.skip(f"needs the outside test data {path}")
    return SHARED / path


@pytest.fixture(scope="session")
def _two_versions(tmp_path_factory):
    directory = tmp_path_factory.mktemp("two-versions") / "model"
    teach(directory, *labelled(ant=40, bee=40, cat=40), memory=20)
    teach(directory, *labelled(dog=40, eel=40), epochs=12)
    return directory


@pytest.fixture
def model(_two_versions, tmp_path):
    """A directory whose version 1 knows ant, bee and cat, and version 2 dog and eel too."""
    return Path(shutil.copytree(_two_versions, tmp_path / "model"))
