import hashlib
import json
import shutil
from dataclasses import replace
from itertools import pairwise

import pytest
import safetensors.torch
import torch
from conftest import PLAIN, same_tensors
from torch.nn import functional as F

import derpll
from derpll.storage import ModelDirectory


@pytest.fixture
def stored(trained, tmp_path):
    directory = ModelDirectory(tmp_path / "model")
    with directory.writing():
        directory.save(trained)
    return directory


def edit_manifest(stored, change):
    manifest = json.loads(stored.model.path.read_text())
    change(manifest)
    stored.model.path.write_text(json.dumps(manifest))


def test_a_reloaded_learner_is_the_same_and_teaches_the_same(stored, trained, sample, unseen):
    recipe = replace(trained.recipe, epochs=1)
    original, reloaded = replace(trained, recipe=recipe), stored.open_learner(recipe, PLAIN)
    assert torch.equal(reloaded.model(unseen[0]), original.model(unseen[0]))
    assert (reloaded.model.classes, reloaded.model.tasks) == (
        trained.model.classes,
        [[0, 1], [2, 3]],
    )
    assert same_tensors(reloaded.memory.tensors(), original.memory.tensors())
    for learner in (original, reloaded):
        learner.learn(sample.train.only(["Bag"]))
    assert same_tensors(reloaded.model.state_dict(), original.model.state_dict())


def test_a_loaded_model_is_plain_and_can_be_attacked(stored, unseen):
    random_state = torch.get_rng_state()
    with torch.inference_mode():
        model = derpll.load(stored.path)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not any(module.training for module in model.modules())
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
    images = unseen[0][:2].clone().requires_grad_()
    assert torch.autograd.grad(model(images)[:, 0].sum(), images)[0].abs().sum() > 0


@pytest.mark.parametrize("harm", ["cut short", "one bit", "missing", "a pickle"])
@pytest.mark.parametrize("part", ["weights", "memory"])
def test_a_damaged_file_is_named(part, harm, stored, trained):
    (path,) = stored.path.glob(f"model.{part}.*")
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content[:1000] if harm == "cut short" else content)
    if harm == "missing":
        path.unlink()
    elif harm == "a pickle":
        torch.save(trained.model, path)
    with pytest.raises(derpll.InputError, match=f"{path.name} is (cut short|missing)"):
        stored.open_learner(trained.recipe, PLAIN)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest.update(format_version=99), "format version 99.*Upgrade"),
        (lambda manifest: manifest["recipe"].update(backbone="resnet18"), "another network"),
        (lambda manifest: manifest["recipe"].update(backbone="os:getcwd"), "never imports code"),
        (lambda manifest: manifest["recipe"].update(backbone="large"), "no model that derpll"),
        (lambda manifest: manifest["tasks"].pop(), "another network"),
        (lambda manifest: manifest.pop("parts"), "not written by derpll"),
    ],
)
def test_a_manifest_that_does_not_fit_is_named(change, message, stored):
    edit_manifest(stored, change)
    with pytest.raises(derpll.InputError, match=rf"model\.json.*{message}"):
        derpll.load(stored.path)


def test_a_manifest_cut_short_is_named(stored):
    stored.model.path.write_bytes(stored.model.path.read_bytes()[:100])
    with pytest.raises(derpll.InputError, match=r"model\.json is cut short"):
        derpll.load(stored.path)


def test_the_manifest_and_the_weights_are_enough_to_load(stored, trained, tmp_path):
    shutil.copytree(stored.path, tmp_path / "copy", ignore=shutil.ignore_patterns("*memory*", ".*"))
    assert same_tensors(derpll.load(tmp_path / "copy").state_dict(), trained.model.state_dict())


def test_a_run_that_lost_its_model_is_not_continued(run_tiny, tiny):
    run_tiny()
    ModelDirectory(tiny["out"]).model.remove()
    with pytest.raises(derpll.InputError, match=r"model\.json is missing"):
        run_tiny()


def test_a_directory_of_format_1_opens(tmp_path):
    """Written here from the format's description, so that a change to the writer cannot hide."""
    random = torch.Generator().manual_seed(0)
    images = torch.rand(2, 3, 8, 8, generator=random)
    weights = {"mean": torch.full((3, 1, 1), 0.5), "std": torch.full((3, 1, 1), 0.25)}
    features = (images - 0.5) / 0.25
    for index, (inputs, width) in enumerate(pairwise((3, 32, 32, 64, 64, 128, 128))):
        block = f"backbone.{index // 2}.{index % 2 * 2}"
        kernel = torch.randn(width, inputs, 3, 3, generator=random) / inputs**0.5
        names = ("running_mean", "running_var", "weight", "bias")
        norm = {name: 0.5 + torch.rand(width, generator=random) for name in names}
        weights |= {f"{block}.1.{name}": tensor for name, tensor in norm.items()}
        weights |= {f"{block}.0.weight": kernel, f"{block}.1.num_batches_tracked": torch.tensor(1)}
        features = F.silu(F.batch_norm(F.conv2d(features, kernel, None, 2 - index % 2, 1), **norm))
    weights |= {"head_weight": torch.randn(3, 128, generator=random), "head_bias": torch.ones(3)}
    memory = {"images": (images * 255).byte(), "labels": torch.tensor([0, 2])}
    manifest = {"format_version": 1, "image_shape": [3, 8, 8], "tasks": [["b", "a"], [7]]}
    manifest |= {"recipe": {"backbone": "small"}, "parts": {}}
    for part, tensors in (("weights", weights), ("memory", memory)):
        content = safetensors.torch.save(tensors)
        digest = hashlib.sha256(content).hexdigest()
        (tmp_path / f"model.{part}.{digest[:12]}.safetensors").write_bytes(content)
        manifest["parts"][part] = {"bytes": len(content), "sha256": digest}
    (tmp_path / "model.json").write_text(json.dumps(manifest))
    model = derpll.load(tmp_path)
    assert (model.classes, model.tasks) == (["b", "a", 7], [[0, 1], [2]])
    torch.testing.assert_close(model(images), features.mean((2, 3)) @ weights["head_weight"].T + 1)
    assert same_tensors(ModelDirectory(tmp_path).open_memory().tensors(), memory)
