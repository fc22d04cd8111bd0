"""`derpll.export`: the model in use as one ONNX file, checked against onnxruntime."""

import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from derpll import __version__
from derpll.errors import InputError, import_extra
from derpll.models import Classifier
from derpll.runtime import Runtime, derive_generator
from derpll.storage import Backbone, ModelDirectory, given_backbone, replace_file

_OPSET = 18
_CHECKED_BATCHES = (1, 3)
# As a share of the largest logit.
_TOLERANCE = 1e-3


def export(
    directory: str | os.PathLike[str], file: str | os.PathLike[str], *, backbone: Backbone = None
) -> dict[str, Any]:
    """Write ONNX that takes float N x C x H x W images in [0, 1], and gives logits.

    Returns the file's metadata, and its `largest_difference` from PyTorch's logits.
    """
    path, stored = Path(file).expanduser(), ModelDirectory(directory)
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise InputError(f"Cannot export to {path}. Give a file name that ends in .onnx.")
    if not path.parent.is_dir():
        raise InputError(f"There is no folder {path.parent}. Create it, or export elsewhere.")
    onnx, _, onnxruntime = (import_extra(n, "onnx") for n in ("onnx", "onnxscript", "onnxruntime"))
    stored.require_model()
    about, (weights,) = stored.model.read("weights")
    with Runtime.select("cpu", "fp32").isolated(), torch.no_grad():
        model = stored.assemble(about, weights, given_backbone(backbone))
        metadata = _metadata(model, about)
        graph = _traced(model, directory)
        onnx.helper.set_model_props(graph, {k: json.dumps(v) for k, v in metadata.items()})
        content = graph.SerializeToString()
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        difference = max(_difference(model, session, count) for count in _CHECKED_BATCHES)
    replace_file(path, content)
    return {"file": str(path), **metadata, "largest_difference": difference}


def _metadata(model: Classifier, about: dict[str, Any]) -> dict[str, Any]:
    channels, height, width = model.image_shape
    return {
        "classes": model.classes,
        "preprocessing": {
            "orientation": "upright, by EXIF",
            "transparency": "on white",
            "colour": {1: "grey", 3: "RGB"}.get(channels, f"{channels} channels"),
            "height": height,
            "width": width,
            "resize": "stretch the whole image, bicubic with antialiasing, as Pillow does",
            "layout": "NCHW",
            "range": [0, 1],
            "normalisation": "inside the model",
        },
        "threat": {"norm": about["recipe"]["norm"].capitalize(), "eps": about["recipe"]["eps"]},
        "model_version": about.get("in_use", 1),
        "derpll": __version__,
    }


def _traced(model: Classifier, directory: object) -> Any:
    try:
        with _hushed():
            program = torch.onnx.export(
                model,
                (torch.zeros(2, *model.image_shape),),
                input_names=["images"],
                output_names=["logits"],
                dynamic_shapes=({0: torch.export.Dim("N", min=1)},),
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(
            f"PyTorch cannot export the backbone of {directory}: {cause} Its forward pass must not "
            "branch on its input's values or on the size of the batch."
        ) from error
    assert program is not None
    # The exporter notes a stack trace on every node, with this machine's paths in it.
    import_extra("onnx_ir.passes.common", "onnx").ClearMetadataAndDocStringPass()(program.model)
    return program.model_proto


def _difference(model: Classifier, session: Any, count: int) -> float:
    images = torch.rand(count, *model.image_shape, generator=derive_generator("export"))
    expected = model(images)
    actual = torch.from_numpy(session.run(None, {"images": images.numpy()})[0])
    difference = float((actual - expected).abs().max())
    if not difference <= _TOLERANCE * max(float(expected.abs().max()), 1):
        raise InputError(
            f"onnxruntime's logits differ from PyTorch's by {difference:.3g}, so nothing was "
            "written. Check that the backbone does nothing random or untraceable in eval mode."
        )
    return difference


@contextmanager
def _hushed() -> Iterator[None]:
    """The exporter warns of packages that it does not need, and of its own future."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
