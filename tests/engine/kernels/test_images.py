import io
import sys

import numpy as np
import pytest
from PIL import Image

from modelkit.errors import RunError
from tests.support.engine import assert_same, run_op

PIXELS = np.random.default_rng(0).integers(0, 256, (3, 4, 4), np.uint8)
GREY = PIXELS[..., 0]


def encoded(pixels, file_format="PNG"):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, file_format)
    return np.frombuffer(file.getvalue(), np.uint8)


@pytest.mark.parametrize(
    ("pixels", "pixel_format", "expected"),
    [
        (PIXELS, "RGB", PIXELS[..., :3]),
        (PIXELS, "BGR", PIXELS[..., 2::-1]),
        (GREY, "RGB", np.dstack([GREY] * 3)),
        (GREY, "Grayscale", GREY[..., None]),
        (GREY.astype(np.uint16) * 257, "Grayscale", GREY[..., None]),
    ],
)
def test_any_mode_becomes_the_pixel_format(pixels, pixel_format, expected):
    assert_same(
        run_op("ImageDecoder", 20, [encoded(pixels)], pixel_format=pixel_format), [expected]
    )


@pytest.mark.parametrize("data", [GREY[0, :0], encoded(PIXELS)[:60], encoded(GREY, "GIF")])
def test_what_cannot_be_decoded_is_empty(data):
    assert run_op("ImageDecoder", 20, [data])[0].shape == (0, 0, 3)


def test_without_pillow_the_message_says_how_to_get_it(monkeypatch):
    data = encoded(GREY)
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(RunError, match=r'pip install "\.\[pillow\]"'):
        run_op("ImageDecoder", 20, [data])
