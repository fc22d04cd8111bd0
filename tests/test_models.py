import pytest
import torch

from derpll.models import BACKBONES, Classifier
from derpll.runtime import derive_generator


def test_resnet18_computes_what_torchvisions_does_with_the_cifar_stem():
    peer = pytest.importorskip("torchvision").models.resnet18().eval()
    peer.conv1, peer.maxpool = torch.nn.Conv2d(3, 64, 3, padding=1, bias=False), torch.nn.Identity()
    peer.fc = torch.nn.Identity()
    ours = BACKBONES["resnet18"](3).eval()
    ours.load_state_dict(dict(zip(ours.state_dict(), peer.state_dict().values(), strict=True)))
    images = torch.randn(2, 3, 32, 32, generator=derive_generator(0))
    torch.testing.assert_close(ours(images).mean((2, 3)), peer(images))


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 5, 9), (4, 1, 1)])
def test_the_head_has_a_logit_for_each_class_learned_and_keeps_the_old_ones(shape):
    model = Classifier(BACKBONES["small"](shape[0]), shape)
    images = torch.rand(3, *shape, generator=derive_generator(0))
    model.add_task(["a", "b"])
    torch.nn.init.normal_(model.head_weight, generator=derive_generator(1))
    before = model(images)
    model.add_task([17])
    assert (before.shape, model(images).shape) == ((3, 2), (3, 3))
    torch.testing.assert_close(model(images)[:, :2], before)
    torch.testing.assert_close(model.describe(images)[0], model(images))
    assert (model.classes, model.tasks) == (["a", "b", 17], [[0, 1], [2]])


@pytest.mark.parametrize("images", [torch.zeros(2, 3, 8, 8).byte(), torch.zeros(2, 1, 8, 8)])
def test_images_that_would_be_misread_are_refused(images):
    with pytest.raises(ValueError, match=r"floats in \[0, 1\], N x 3"):
        Classifier(BACKBONES["small"](3), (3, 8, 8))(images)


def test_the_model_can_be_exported(trained, unseen):
    images = unseen[0][:2]
    exported = torch.export.export(trained.model, (images,)).module()
    torch.testing.assert_close(exported(images), trained.model(images))
