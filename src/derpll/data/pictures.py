"""From one picture, in whatever form, to pixels of a model's size."""

import io
import os
from pathlib import Path
from typing import Any

import numpy as np
import pi_heif
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError
from torch import Tensor

Pixels = NDArray[np.uint8]
"""C x H x W."""

Picture = Path | bytes | Image.Image | Tensor | NDArray[Any]

PIXEL_LIMIT = 150_000_000
# Pillow knows more, but hands some of them to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "HEIF", "AVIF", "TIFF", "BMP", "GIF", "PPM", "JPEG2000")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

pi_heif.register_heif_opener()
SUFFIXES = tuple(
    suffix for suffix, name in Image.registered_extensions().items() if name in (*_FORMATS, "MPO")
)


class Unreadable(ValueError):
    """The message completes a sentence about the picture: "is empty"."""


def decode(picture: Picture, shape: tuple[int, ...] | None = None) -> Pixels:
    """The upright picture, stretched to `shape`. Without one, files come out in colour."""
    if isinstance(picture, Tensor | np.ndarray):
        pixels = _from_array(picture)
        if shape is None or pixels.shape == shape:
            return pixels
        if len(pixels) == shape[0]:
            return np.concatenate([_fitted(Image.fromarray(p), (1, *shape[1:])) for p in pixels])
        picture = Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))
    if not isinstance(picture, Path | bytes | Image.Image):
        raise Unreadable(f"is a {type(picture).__name__}, not an image, an array or a path")
    if isinstance(picture, Path) and not os.path.isfile(picture):  # noqa: PTH113
        raise Unreadable("is not a file" if os.path.exists(picture) else "does not exist")  # noqa: PTH110
    try:
        if isinstance(picture, Image.Image):
            return _fitted(_plain(picture), shape)
        return _from_file(picture, shape)
    except Unreadable:
        raise
    except UnidentifiedImageError:
        size = picture.stat().st_size if isinstance(picture, Path) else footprint(picture)
        raise Unreadable("is not an image" if size else "is empty") from None
    except Image.DecompressionBombError:
        raise _too_large() from None
    except PermissionError:
        raise Unreadable("may not be read: check its permissions") from None
    # Each of Pillow's decoders has its own errors for damage.
    except Exception as error:
        raise Unreadable(f"is cut short or damaged ({str(error).strip()})") from error


def footprint(picture: Picture) -> int:
    """About how many bytes it holds in memory."""
    if isinstance(picture, Image.Image):
        return 4 * picture.width * picture.height
    return len(picture) if isinstance(picture, bytes) else getattr(picture, "nbytes", 0)


def _from_file(picture: Path | bytes, shape: tuple[int, ...] | None) -> Pixels:
    stream = io.BytesIO(picture) if isinstance(picture, bytes) else picture
    with Image.open(stream, formats=_FORMATS) as image:
        if image.width * image.height > PIXEL_LIMIT:
            raise _too_large()
        if shape:
            # A JPEG decodes much faster at an eighth of its size. Twice the target loses nothing.
            image.draft(None, (2 * max(shape[1:]),) * 2)
        return _fitted(_plain(image), shape)


def _too_large() -> Unreadable:
    return Unreadable(f"has more than {PIXEL_LIMIT:,} pixels: save it smaller")


def _plain(image: Image.Image) -> Image.Image:
    """Upright, with 8 bits for each colour, on white."""
    # Some formats turn themselves as they load. `exif_transpose` would write the EXIF data anew,
    # which fails on the damaged tags that some cameras leave.
    image.load()
    if (turn := _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))) is not None:
        image = image.transpose(turn)
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.asarray(image)
        white = 1 if image.mode == "F" else 2**16 - 1
        if not 0 <= values.min() <= values.max() <= white:
            raise Unreadable(f"has values outside 0 to {white:,}: scale them to that range")
        return Image.fromarray((values * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        white_page = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(white_page, image.convert("RGBA")).convert("RGB")
    return image if image.mode in ("RGB", "L") else image.convert("RGB")


def _fitted(image: Image.Image, shape: tuple[int, ...] | None) -> Pixels:
    channels, height, width = shape or (3, image.height, image.width)
    if channels not in (1, 3):
        raise Unreadable(f"does not have the model's {channels} channels")
    resized = image.resize((width, height), Image.Resampling.BICUBIC)
    pixels = np.asarray(resized.convert("RGB" if channels == 3 else "L"))
    return np.ascontiguousarray(np.atleast_3d(pixels).transpose(2, 0, 1))


def _from_array(given: Tensor | NDArray[Any]) -> Pixels:
    if isinstance(given, Tensor):
        given = (given.float() if given.is_floating_point() else given).numpy(force=True)
    array = given[None] if given.ndim == 2 else given
    if array.ndim != 3 or min(array.shape[0], array.shape[2]) > 4 or array.size == 0:
        raise Unreadable(f"has the shape {given.shape}: give C x H x W, with 1 to 4 channels")
    if array.dtype != np.uint8:
        if array.dtype.kind != "f" or not 0 <= array.min() <= array.max() <= 1:
            raise Unreadable(
                f"is {array.dtype} from {array.min():.3g} to {array.max():.3g}: give uint8, or "
                "floats in [0, 1] that are not normalised"
            )
        array = (array * 255.0).round().astype(np.uint8)
    return np.ascontiguousarray(array if array.shape[0] <= 4 else array.transpose(2, 0, 1))
