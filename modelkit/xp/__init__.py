"""The Python array API standard, for values: what `value.__array_namespace__()` gives.

Each function is NumPy's function of the same meaning, and promotes as that does. It adds nodes to
the graph of its arguments or, if they have none, to the graph that is being traced. Outside any
graph, NumPy computes it.

Example:
    >>> def softmax(x):
    ...     xp = x.__array_namespace__()
    ...     e = xp.exp(x - xp.max(x, axis=-1, keepdims=True))
    ...     return e / xp.sum(e, axis=-1, keepdims=True)
    >>> mk.trace(softmax, mk.float32["N", 10]).outputs
    {'output': float[N,10]}
"""

# ruff: noqa: F401
from math import e, inf, nan, pi

import numpy as _np

from modelkit.builder.value import API_VERSIONS as _API_VERSIONS
from modelkit.xp import _functions, fft, linalg, special
from modelkit.xp._functions import STANDARD as _STANDARD
from modelkit.xp._functions import Info as __array_namespace_info__
from modelkit.xp._functions import (
    argsort,
    asarray,
    can_cast,
    clip,
    diff,
    expand_dims,
    finfo,
    from_dlpack,
    iinfo,
    isdtype,
    reshape,
    sort,
    take_along_axis,
    unique_values,
)

__array_api_version__ = _API_VERSIONS[-1]

newaxis = None

globals().update({name: _np.dtype(name) for name in (*_STANDARD, "float16")})

_functions.complete(
    globals(),
    _np,
    """
    abs acos acosh add all any arange argmax argmin asin asinh astype atan atan2 atanh bitwise_and
    bitwise_invert bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor broadcast_arrays
    broadcast_shapes broadcast_to ceil concat conj copysign cos cosh count_nonzero cumulative_prod
    cumulative_sum divide empty empty_like equal exp expm1 eye flip floor floor_divide
    full full_like greater greater_equal hypot imag isfinite isin isinf isnan less less_equal
    linspace log log1p log2 log10 logaddexp logical_and logical_not logical_or logical_xor matmul
    matrix_transpose max maximum mean meshgrid min minimum moveaxis multiply negative nextafter
    nonzero not_equal ones ones_like permute_dims positive pow prod real reciprocal remainder repeat
    result_type roll round searchsorted sign signbit sin sinh sqrt square squeeze stack std subtract
    sum take tan tanh tensordot tile tril triu trunc unique_all unique_counts unique_inverse unstack
    var vecdot where zeros zeros_like
    """,
)
