"""The array API's Fourier transforms."""

import numpy as _np

from modelkit.xp import _calling
from modelkit.xp._differing import fftfreq, rfftfreq  # noqa: F401

_calling.complete(
    globals(),
    _np.fft,
    """
    fft fftn fftshift hfft ifft ifftn ifftshift ihfft irfft irfftn rfft rfftn
    """,
)
