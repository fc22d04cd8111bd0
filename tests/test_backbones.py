import pytest
import safetensors.torch
import timm
import torch
from conftest import labelled, teach
from torch import nn

import derpll
from derpll.models import build

PROBES = torch.rand(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))


class Shipped(nn.Module):
    def __init__(self, classes=2):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
        self.fc = nn.Linear(8 * 36, classes)

    def forward(self, images):
        return self.fc(self.features(images).view(len(images), -1))


@pytest.fixture
def shipped(tmp_path):
    torch.manual_seed(0)
    network = Shipped().eval()
    safetensors.torch.save_model(network, tmp_path / "shipped.safetensors")
    flags = {"weights": tmp_path / "shipped.safetensors", "classes": "bee,ant", "image_size": 8}
    return network, flags | {"backbone": Shipped}


def test_an_adopted_classifier_is_version_1_and_keeps_its_classes(shipped, tmp_path):
    (network, flags), directory = shipped, tmp_path / "model"
    update = teach(
        directory, *labelled(ant=30, bee=30, cat=30), **flags, mean=[0.4], std="1,2,3", epochs=12
    )
    assert (update["version"], update["all"]["clean"]) == (2, 100)
    assert [row["before"] is None for row in update["classes"]] == [False, False, True]
    with pytest.raises(derpll.InputError, match="custom backbone"):
        teach(directory, *labelled(dog=30))
    teach(directory, *labelled(dog=30), backbone=Shipped)
    assert derpll.load(directory, backbone=Shipped).classes == ["bee", "ant", "cat", "dog"]
    assert b"shipped.safetensors" not in (directory / "model.json").read_bytes()
    derpll.rollback(directory, to=1)
    normalised = (PROBES - 0.4) / torch.tensor([1, 2, 3]).view(3, 1, 1)
    torch.testing.assert_close(
        derpll.load(directory, backbone=Shipped)(PROBES), network(normalised)
    )


def test_its_features_alone_can_be_kept(shipped, tmp_path):
    teach(tmp_path / "model", *labelled(cat=9, dog=9), **shipped[1] | {"classes": "none"}, lr=1e-9)
    model = derpll.load(tmp_path / "model", backbone=Shipped)
    assert model.classes == ["cat", "dog"]
    torch.testing.assert_close(model.backbone[0].features[0].weight, shipped[0].features[0].weight)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, "no images of the adopted classes 'bee'"),
        ({"classes": "a,b,c"}, "has 2 outputs, and classes has 3"),
        ({"classes": None}, "names of the classifier's outputs"),
        ({"image_size": None}, "give --image-size"),
        ({"image_size": 12}, "fails on images of 12 pixels"),
        ({"backbone": lambda: Shipped(5)}, "does not fit the network"),
        ({"weights": __file__}, "not a safetensors file"),
        ({"weights": None}, "Give its weights too"),
    ],
)
def test_an_adoption_that_cannot_work_says_why(change, message, shipped, tmp_path):
    with pytest.raises(derpll.InputError, match=message):
        teach(tmp_path / "model", *labelled(ant=9, cat=9), **shipped[1] | change)
    assert not (tmp_path / "model").exists()


def test_a_timm_model_starts_from_its_pretrained_weights_and_opens_without_them(
    tmp_path, monkeypatch
):
    try:
        original = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    except OSError:
        pytest.skip("needs Hugging Face")
    images = torch.rand(2, 3, 32, 32)
    mean, std = (torch.tensor(original.pretrained_cfg[k]).view(3, 1, 1) for k in ("mean", "std"))
    torch.testing.assert_close(
        build("timm/resnet18.a1_in1k", (3, 32, 32), pretrained=True).trunk(images),
        original.forward_head(original.forward_features((images - mean) / std), pre_logits=True),
    )
    teach(
        tmp_path, *labelled(ant=9, bee=9), backbone="timm/resnet18.a1_in1k", image_size=32, epochs=1
    )
    monkeypatch.setattr("timm.models._builder.load_pretrained", None)
    assert derpll.load(tmp_path)(images).shape == (2, 2)
    assert derpll.info(tmp_path)["recipe"]["optimizer"] == "adamw"


def test_a_transformer_takes_another_image_size():
    assert build("timm/vit_tiny_patch16_224", (1, 32, 48)).trunk(
        torch.rand(2, 1, 32, 48)
    ).shape == (2, 192)


@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1", "timm/resnt18.a1_in1k"])
def test_a_misspelt_timm_name_gets_the_nearest(name):
    with pytest.raises(derpll.InputError, match=r"Did you mean 'timm/resnet18\.a1_in1k'"):
        build(name, (3, 32, 32))
