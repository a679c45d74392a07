"""ImageDecoder, which needs pillow."""

from __future__ import annotations

import io

import numpy as np

from modelkit.engine.registry import Run, kernel_factory
from modelkit.protos.elements import Array

_FORMATS = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")
"""Those of the specification. Some others of pillow's would start an outside program."""

_MODES = {"RGB": "RGB", "BGR": "RGB", "Grayscale": "L"}


@kernel_factory("ImageDecoder", since=20)
def prepare_image_decoder(*, pixel_format: str) -> Run:
    try:
        from PIL import Image
    except ImportError:
        raise ValueError(
            'decoding images needs pillow; run `pip install ".[pillow]"` in the clone of '
            "modelkit, or `pip install pillow`"
        ) from None
    mode = _MODES[pixel_format]

    def decode(data: Array) -> Array:
        try:
            image: Image.Image = Image.open(io.BytesIO(data.tobytes()), formats=_FORMATS)
            if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip at 255.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            pixels = np.atleast_3d(np.array(image.convert(mode)))
        except (OSError, ValueError, SyntaxError, EOFError):  # As the specification asks.
            return np.zeros((0, 0, len(mode)), np.uint8)
        return pixels[..., ::-1] if pixel_format == "BGR" else pixels

    return decode
