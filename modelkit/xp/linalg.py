"""The array API's linear algebra."""

import numpy as _np

from modelkit.xp import _functions
from modelkit.xp._functions import pinv  # noqa: F401

_functions.complete(
    globals(),
    _np.linalg,
    """
    cholesky cross det diagonal eigh eigvalsh inv matmul matrix_norm matrix_power matrix_rank
    matrix_transpose outer qr slogdet solve svd svdvals tensordot trace vecdot vector_norm
    """,
)
