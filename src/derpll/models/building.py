"""From a backbone's name to a `Classifier` that knows no class yet."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch
from torch import nn

from derpll.config import TIMM
from derpll.config.plugins import Plugin, find
from derpll.errors import InputError, import_extra, unknown
from derpll.models.adoption import adopt, call_for_classifier, copy_of, trying_size
from derpll.models.backbones import BACKBONES
from derpll.models.classifier import Classifier


def check_backbone(name: str) -> None:
    if isinstance(name, Plugin) or name in BACKBONES:
        return
    if not name.startswith(TIMM):
        if "." in name or "_" in name:
            raise InputError(f"Unknown backbone {name!r}. If it is timm's, write {TIMM}{name}.")
        raise unknown("backbone", name, [*BACKBONES, f"{TIMM}NAME", "module:function"])
    timm = import_extra("timm", "timm")
    architecture, _, tag = (bare := name.removeprefix(TIMM)).partition(".")
    # Only timm's own list is consulted: other forms of name would fetch or read a configuration.
    if not timm.is_model(architecture) or (tag and bare not in timm.list_pretrained(architecture)):
        raise unknown("backbone", name, [TIMM + each for each in timm.list_pretrained()])


def build(
    name: str, image_shape: Sequence[int], *, pretrained: bool = False, is_adopted: bool = False
) -> Classifier:
    """`pretrained` fetches timm's weights. An adopted backbone is a whole classifier's function."""
    check_backbone(name)
    if name.startswith(TIMM) and not isinstance(name, Plugin):
        return _from_timm(name, image_shape, pretrained)
    create, channels = find("backbone", name, BACKBONES), image_shape[0]
    network = call_for_classifier(create, channels) if is_adopted else create(channels)
    if not isinstance(network, nn.Module):
        raise InputError(f"The backbone {name} must return an nn.Module.")
    if not is_adopted:
        return Classifier(network, image_shape)
    model = adopt(network, torch.rand(2, *image_shape))
    model.drop_classes()
    return model.requires_grad_()


def build_for_training(name: str, image_shape: Sequence[int]) -> Classifier:
    """With any pretrained weights. A user's backbone that training could not copy is refused."""
    model = build(name, image_shape, pretrained=True)
    if isinstance(name, Plugin):
        # What a pass with gradients leaves in a network may stop the copy after an epoch.
        model.trunk(torch.zeros(1, *image_shape))
        copy_of(model)
    return model


def _from_timm(name: str, image_shape: Sequence[int], pretrained: bool) -> Classifier:
    timm, bare = import_extra("timm", "timm"), name.removeprefix(TIMM)
    channels, *size = image_shape
    about = timm.get_pretrained_cfg(bare)
    if pretrained and not timm.is_model_pretrained(bare):
        raise InputError(f"timm has no pretrained weights for {bare}. Choose a model that has.")
    options: dict[str, Any] = {"img_size": tuple(size)} if about.fixed_input_size else {}
    with trying_size(name, " x ".join(map(str, size))):
        try:
            network = timm.create_model(
                bare, pretrained, num_classes=0, in_chans=channels, **options
            )
        except OSError as error:
            raise InputError(
                f"Cannot fetch the weights of {name} from Hugging Face: {error} Check the "
                "connection, or fill HF_HOME on a machine that has one."
            ) from error
        model = Classifier(network, image_shape)
    mean, std = (
        each if len(each) == channels else [fmean(each)] for each in (about.mean, about.std)
    )
    model.normalise_by(mean, std)
    return model
