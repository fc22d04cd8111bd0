import io
import json

import numpy as np
import pytest
import torch
from conftest import photos, shared
from PIL import Image

from derpll.data import pictures
from derpll.data.pictures import Unreadable, decode


def encoded(image, format, **options):
    stream = io.BytesIO()
    image.save(stream, format, **options)
    return stream.getvalue()


def test_every_form_of_one_photo_decodes_to_its_pixels():
    root = shared("data/image-forms")
    for case in json.loads((root / "manifest.json").read_text(encoding="utf-8"))["cases"]:
        path = root / case["file"]
        assert path.name.lower().endswith(pictures.SUFFIXES)
        if "unreadable" in case:
            with pytest.raises(Unreadable, match=case["unreadable"]):
                decode(path)
            continue
        expected = Image.open(root / case["expected"]).convert("RGB")
        small = expected.resize((24, 16), Image.Resampling.BICUBIC)
        for image, shape, slack in ((expected, None, 0), (small, (3, 16, 24), 2)):
            error = np.abs(decode(path, shape).transpose(1, 2, 0).astype(int) - np.array(image))
            assert error.mean() <= case["mean_abs_tolerance"] + slack * bool(error.any()), path


@pytest.mark.parametrize("format", ["jpeg", "tiff", "webp", "avif", "png"])
def test_a_rotated_photo_is_upright_before_it_is_stretched(format):
    upright = Image.fromarray(photos("a", 1, size=16)[0]).resize((640, 320))
    exif = Image.Exif()
    exif[0x0112] = 6
    sideways = encoded(
        upright.rotate(90, expand=True),
        format,
        exif=exif,
        **{} if format == "tiff" else {"quality": 95},
    )
    assert (
        np.abs(decode(sideways, (3, 16, 16)).astype(int) - decode(upright, (3, 16, 16))).mean() < 3
    )


def test_sixteen_bits_are_scaled_and_transparency_is_white():
    deep = Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16))
    assert decode(encoded(deep, "png"), (1, 1, 3)).tolist() == [[[0, 100, 255]]]
    clear = Image.fromarray(np.array([[[9, 9, 9, 0], [9, 9, 9, 255]]], np.uint8))
    assert decode(encoded(clear, "png"))[0].tolist() == [[255, 9]]


def test_tensors_arrays_and_pillow_images_give_the_same_pixels():
    photo = photos("a", 1, size=12)[0]
    tensor = torch.from_numpy(photo).permute(2, 0, 1)
    forms = (photo, photo / 255, tensor, tensor / 255, Image.fromarray(photo))
    for shape in ((3, 12, 12), (3, 8, 8), (1, 8, 8)):
        assert len({decode(form, shape).tobytes() for form in forms}) == 1


@pytest.mark.parametrize(
    ("picture", "message"),
    [
        (b"", "is empty"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "is not an image"),
        (encoded(Image.fromarray(photos("a", 1, size=64)[0]), "jpeg")[:-900], "cut short"),
        (encoded(Image.fromarray(np.full((2, 2), 7.5, np.float32)), "tiff"), "outside 0 to 1"),
        (torch.full((3, 8, 8), -0.5), "not normalised"),
        (np.zeros((8, 8, 8), np.uint8), "1 to 4 channels"),
        (None, "is a NoneType"),
    ],
    ids=range(7),
)
def test_what_cannot_be_read_says_why(picture, message):
    with pytest.raises(Unreadable, match=message):
        decode(picture, (3, 8, 8))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    with pytest.raises(Unreadable, match="more than 150,000,000 pixels"):
        decode(f"P5 {side} {side} 255 ".encode())
