"""The array API's Fourier transforms."""

import numpy as _np

from modelkit.xp import _functions
from modelkit.xp._functions import fftfreq, rfftfreq  # noqa: F401

_functions.complete(
    globals(),
    _np.fft,
    """
    fft fftn fftshift hfft ifft ifftn ifftshift ihfft irfft irfftn rfft rfftn
    """,
)
