"""Sample calls of each function in the table. `x` is a 3 x 3 x 3 array, or a value like it."""

import math
import pkgutil
import warnings
from collections import namedtuple

import numpy as np

import modelkit as mk
import modelkit.tracing.library  # It fills the table.
from modelkit.builder.array_functions import IMPLEMENTATIONS, ON_COMPLEX, numpy_name

Entry = namedtuple("Entry", "function calls how takes_complex")

_GENERIC = [
    lambda f, x: f(x),
    lambda f, x: f(x, x),
    lambda f, x: f(x[0]),
    lambda f, x: f(x[0], x[1]),
    lambda f, x: f(x, 1),
    lambda f, x: f(x, axis=1),
    lambda f, x: f(x[0, 0], x[0, 1]),
]
"""Tried on a function that has no calls of its own, with those that NumPy refuses left out."""

_OWN = {
    "reshape": [
        lambda f, x: f(x, (9, 3)),
        lambda f, x: f(x, x.shape),
        lambda f, x: f(x, -1, "F"),
        lambda f, x: f(x[0, 0], (3, 1)),
    ],
    "ravel": [lambda f, x: f(x), lambda f, x: f(x[0, 0]), lambda f, x: f(x, "F")],
    "astype": [
        lambda f, x: x.astype(np.float32),
        lambda f, x: x.astype(x.dtype),
        lambda f, x: x.astype(x.dtype, copy=False),
        lambda f, x: x.astype(x.dtype, "C", copy=False),
        lambda f, x: x.astype(complex),
    ],
    "asarray asanyarray array": [
        lambda f, x: f(x, like=x),
        lambda f, x: f(x, np.float32, like=x),
        lambda f, x: f(x, order="C", like=x),
        lambda f, x: f(x, order="F", like=x),
        lambda f, x: f([x, x], like=x),
    ],
    "ascontiguousarray asfortranarray": [
        lambda f, x: f(x, like=x),
        lambda f, x: f(x[0, 0], like=x),
    ],
    "copy zeros_like ones_like empty_like": [lambda f, x: f(x), lambda f, x: f(x, order="F")],
    "zeros ones empty": [
        lambda f, x: f(x.shape, like=x),
        lambda f, x: f((2, 2), order="F", like=x),
    ],
    "full": [lambda f, x: f(x.shape, x, like=x)],
    "arange eye identity tri": [lambda f, x: f(3, like=x)],
    "fft.fftfreq fft.rfftfreq": [lambda f, x: f((x > 0).sum())],
    "linalg.cho_solve": [lambda f, x: f((x[0], True), x[1])],
    "linalg.tensorsolve": [lambda f, x: f(x[0], x[1, 0])],
    "linalg.lstsq": [lambda f, x: f(x[0], x[1])],
    "signal.lfilter": [lambda f, x: f([1, 2], [1, 0.5], x)],
    "signal.sosfilt": [lambda f, x: f([[1, 2, 1, 1, 0.5, 0.25]], x)],
    "tensordot linalg.tensordot": [lambda f, x: f(x, x, axes=1), lambda f, x: f(x, x, axes=3)],
    "linspace": [lambda f, x: f(x, x, 2), lambda f, x: f(x, 9, 2, axis=1)],
    "getitem": [
        lambda f, x: x[...],
        lambda f, x: x[1],
        lambda f, x: x[1, 2, 0],
        lambda f, x: x[1, 2, 0, ...],
        lambda f, x: x[1:, None],
        lambda f, x: x[:, 1],
        lambda f, x: x[::-1, :, 1:],
        lambda f, x: x[[0, 2]],
        lambda f, x: x[:, [0, 2]],
        lambda f, x: x[[0, 2], :, [1, 1]],
        lambda f, x: x[np.array(1)],
        lambda f, x: x[x[:, 0, 0] != 0],
    ],
    "flatiter": [lambda f, x: x.flat[2:5]],
    "swapaxes moveaxis": [lambda f, x: f(x, 0, 2), lambda f, x: f(x, 1, 1)],
    "squeeze": [lambda f, x: f(x), lambda f, x: f(x[:1], 0), lambda f, x: f(x[:1, :1, :1])],
    "broadcast_to": [lambda f, x: f(x, (2, *x.shape)), lambda f, x: f(x, x.shape)],
    "broadcast_arrays": [lambda f, x: f(x[0], x), lambda f, x: f(x, 1.0)],
    "split array_split hsplit vsplit dsplit": [lambda f, x: f(x, 3), lambda f, x: f(x, [1, -1])],
    "concatenate stack hstack vstack dstack column_stack block": [
        lambda f, x: f([x]),
        lambda f, x: f([x, x]),
    ],
    "meshgrid": [
        lambda f, x: f(x[0, 0], x[0, 1]),
        lambda f, x: f(x[0, 0], x[0, 1], copy=False),
        lambda f, x: f(x[0, 0], x[0, 1], copy=False, sparse=True),
    ],
    "diff": [lambda f, x: f(x), lambda f, x: f(x, 0), lambda f, x: f(x, 2, 0, prepend=0)],
    "round around": [lambda f, x: f(x), lambda f, x: f(x, 1), lambda f, x: f(x, -1)],
    "nan_to_num": [lambda f, x: f(x), lambda f, x: f(x, copy=False)],
    "einsum": [
        lambda f, x: f("ijk->kij", x),
        lambda f, x: f("ijk", x),
        lambda f, x: f("iij->ij", x),
        lambda f, x: f("...->...", x),
        lambda f, x: f("ijk->ki", x),
        lambda f, x: f("ijk,ikl->ijl", x, x),
    ],
    "diag": [lambda f, x: f(x[0]), lambda f, x: f(x[0, 0])],
    "rot90 tile roll repeat pad": [lambda f, x: f(x, 0), lambda f, x: f(x, 1)],
    "lib.stride_tricks.sliding_window_view": [
        lambda f, x: f(x, 2, 1),
        lambda f, x: f(x, 2, 1, writeable=True),
    ],
    "clip": [lambda f, x: f(x, 1, 5), lambda f, x: f(x, None, x), lambda f, x: f(7, x, None)],
    "where": [lambda f, x: f(x), lambda f, x: f(x > 4, x, 0)],
    "select": [lambda f, x: f([x > 4], [x])],
    "choose": [lambda f, x: f(x > 4, [x, x])],
    "take": [lambda f, x: f(x, 1), lambda f, x: f(x, [0, 1], 1)],
    "take_along_axis": [lambda f, x: f(x, np.zeros((3, 1, 3), int), 1)],
    "compress": [lambda f, x: f([True, True], x, 1)],
    "delete": [lambda f, x: f(x, 1, 1), lambda f, x: f(x, [], 1)],
    "insert": [lambda f, x: f(x, 1, 0, 1)],
    "trim_zeros bincount": [lambda f, x: f(x[0, 0])],
    "unravel_index": [lambda f, x: f(x, (40, 40))],
    "ravel_multi_index": [lambda f, x: f([x, x], (40, 40))],
    "searchsorted": [lambda f, x: f([1, 5], x)],
    "digitize": [lambda f, x: f(x, [1, 5])],
    "interp": [lambda f, x: f(x, [1, 5], [2, 3])],
    "quantile percentile nanquantile nanpercentile": [lambda f, x: f(x, 0.5, 1)],
    "apply_along_axis": [lambda f, x: f(lambda row: row, 1, x)],
    "fromiter": [lambda f, x: f(x[0, 0], float, like=x)],
    "reduceat": [lambda f, x: f(x, [0, 2])],
    "ndimage.correlate1d": [lambda f, x: f(x, [1, 2])],
}

_GIVE_NO_ARRAY = """
    shape ndim size result_type can_cast iscomplexobj isrealobj shares_memory may_share_memory
    broadcast broadcast_shapes ndindex ndenumerate ufunc setitem copyto put putmask place
    put_along_axis fill_diagonal at
"""
_ALWAYS_REFUSED = "linalg.eig linalg.eigvals sparse.csr_array sparse.csr_matrix"


def _resolved(key):
    if isinstance(key, str):
        return pkgutil.resolve_name(key)
    return getattr(*key) if isinstance(key, tuple) else key


def _is_among(name, names):
    return any(name in (f"np.{x}", f"operator.{x}", f"scipy.{x}") for x in names.split())


def functions():
    """By name, each public function of NumPy's and SciPy's that gives arrays, with its calls."""
    found = {}
    for key in IMPLEMENTATIONS:
        name = numpy_name(key)
        short = f"np.{key[1]}" if isinstance(key, tuple) and key[1] in ("at", "reduceat") else name
        is_public = name.startswith(("np.", "operator.", "scipy.")) and "._" not in name
        if is_public and not _is_among(short, _GIVE_NO_ARRAY + _ALWAYS_REFUSED):
            own = [calls for names, calls in _OWN.items() if _is_among(short, names)]
            try:
                found[name] = Entry(
                    _resolved(key),
                    own[0] if own else _GENERIC,
                    IMPLEMENTATIONS[key],
                    key in ON_COMPLEX,
                )
            except AttributeError:  # It came with a later version.
                continue
    return found


def sample(shape, dtype):
    """Small positive numbers, in matrices that are positive definite."""
    x = np.array(np.arange(math.prod(shape)).reshape(shape) % 3 + 1, dtype)
    if shape:
        x += (20 * np.eye(*shape[1:])).astype(dtype)
    return x


def on_arrays(call, function, x):
    """NumPy's results in a list, or None if it refuses the call."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        try:
            return _listed(call(function, x))
        except (TypeError, ValueError, IndexError, RuntimeError, AttributeError, OverflowError):
            return None


def on_values(call, function, x):
    return _listed(mk.script(call)(function, x))


def _listed(results):
    return list(results) if isinstance(results, list | tuple) else [results]
