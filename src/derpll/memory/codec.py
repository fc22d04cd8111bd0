"""An image as bytes: WebP, or its own pixels where that would be no shorter."""

import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

LOSSLESS = 101
"""As a quality, beside WebP's own from 0 to 100."""

_MODES = {1: "L", 3: "RGB"}
# The start of a WebP file says only how long it is.
_RIFF_BYTES = 12
# There, quality means effort, and more of it saves few bytes.
_LOSSLESSLY: dict[str, Any] = {"lossless": True, "quality": 10, "method": 1}


def encode(image: Tensor, quality: int) -> bytes:
    pixels = image.numpy().tobytes()
    if len(image) not in _MODES:
        return pixels
    picture = Image.fromarray(image.permute(1, 2, 0).squeeze(2).contiguous().numpy())
    stream = io.BytesIO()
    options = _LOSSLESSLY if quality == LOSSLESS else {"quality": quality}
    picture.save(stream, "webp", **options)
    return min(pixels, stream.getvalue()[_RIFF_BYTES:], key=len)


def decode(codes: Sequence[bytes], image_shape: Sequence[int]) -> Tensor:
    images = torch.empty(len(codes), *image_shape, dtype=torch.uint8)
    for code, image in zip(codes, images.numpy(), strict=True):
        if len(code) == math.prod(image_shape):
            image[:] = np.frombuffer(code, np.uint8).reshape(image_shape)
        else:
            file = io.BytesIO(b"RIFF" + (len(code) + 4).to_bytes(4, "little") + b"WEBP" + code)
            picture = Image.open(file, formats=["WEBP"]).convert(_MODES[image_shape[0]])
            image[:] = np.atleast_3d(np.asarray(picture)).transpose(2, 0, 1)
    return images
