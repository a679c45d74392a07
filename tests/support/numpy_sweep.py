"""Typical calls of each of NumPy's public functions, and what becomes of them when traced.

A call takes the function as `f`. Its other parameters name their arrays in `inputs`.
"""

import inspect
import io
import warnings
from collections import defaultdict
from functools import cache, partial
from operator import attrgetter

import numpy as np

import modelkit as mk
from modelkit.protos.elements import element_code
from modelkit.protos.types import TensorType
from tests.support.runtimes import runners

OUTCOMES = ["Traces with free sizes", "Needs fixed sizes", "Some calls are refused", "Refused"]
FREE, FIXED, PARTLY, REFUSED = OUTCOMES

LENGTH, OTHER_LENGTH = 7, 10
"""The first axis. No other axis is as long."""


def inputs(n):
    random = np.random.default_rng(n)
    square = random.normal(size=(n, n))
    holes = random.normal(size=(n, 4))
    holes[[0, 2, 2, 5], [1, 0, 3, 1]] = np.nan
    return {
        "x": 2 * random.normal(size=n),
        "y": random.uniform(0.1, 0.9, n).astype(np.float32),
        "rising": np.cumsum(random.uniform(0.2, 1, n)),
        "i": random.integers(0, 5, n),
        "j": random.integers(1, 30, n).astype(np.int32),
        "mask": np.arange(n) % 3 != 1,
        "m": random.normal(size=(n, 4)).astype(np.float32),
        "holes": holes,
        "cube": random.normal(size=(n, 2, 4)),
        "square": square @ square.T + np.eye(n),
        "few": np.array([0.5, -1.25, 2]),
        "k": np.array(2),
    }


@cache
def public_functions():
    """By name. The classes and objects that are called or indexed like functions are there too."""
    found = {
        f"{prefix}{name}": function
        for prefix, module in (("", np), ("linalg.", np.linalg), ("fft.", np.fft))
        for name in module.__all__
        if callable(function := getattr(module, name))
        and not isinstance(function, type)
        and not name.startswith("_")
    }
    return found | {name: attrgetter(name)(np) for name in _OTHERS.split()}


_OTHERS = """
    r_ c_ mgrid ogrid vectorize ndindex ndenumerate broadcast nditer poly1d
    add.reduce add.accumulate add.outer add.at add.reduceat maximum.reduceat logaddexp.reduce
"""

TAKE_NO_ARRAY = {
    "it is about NumPy's own settings": """
        get_include get_printoptions getbufsize geterr geterrcall info printoptions set_printoptions
        setbufsize seterr seterrcall show_config show_runtime test
    """,
    "it reads a file, text or bytes": "fromfile fromregex fromstring genfromtxt load loadtxt",
    "it takes element types": "datetime_data isdtype issubdtype mintypecode promote_types typename",
    "it takes dates, which ONNX lacks": """
        busday_count busday_offset datetime_as_string is_busday isnat
    """,
}

CALLS = defaultdict(list)


def each(names, *calls):
    for name in names.split():
        CALLS[name] += calls


def written(f, array, *args, **kwargs):
    array = array.copy()
    f(array, *args, **kwargs)
    return array


def in_memory(f, *arrays):
    f(file := io.BytesIO(), *arrays)
    return len(file.getvalue())


# Elements.
each(
    """
    abs absolute arcsinh arctan asinh atan cbrt ceil conj conjugate cos cosh deg2rad degrees exp
    exp2 expm1 fabs floor frexp isfinite isinf isnan logical_not modf negative positive rad2deg
    radians reciprocal rint sign signbit sin sinh spacing square tan tanh trunc angle fix i0 imag
    iscomplex isneginf isposinf isreal real real_if_close sinc
    """,
    lambda f, x: f(x),
    lambda f, m: f(m),
)
each("acos arccos arcsin arctanh asin atanh log log10 log1p log2 sqrt", lambda f, y: f(y))
each("acosh arccosh", lambda f, y: f(y + 1))
each(
    """
    add arctan2 atan2 copysign divide divmod equal floor_divide fmax fmin fmod greater greater_equal
    heaviside hypot less less_equal logaddexp logaddexp2 logical_and logical_or logical_xor maximum
    minimum mod multiply nextafter not_equal remainder subtract true_divide isclose allclose
    array_equal array_equiv
    """,
    lambda f, x, y: f(x, y),
    lambda f, i, j: f(i, j),
)
each("float_power pow power", lambda f, x, y: f(y, x), lambda f, i, j: f(j, i))
each("bitwise_count bitwise_invert bitwise_not invert", lambda f, j: f(j - 9))
each(
    """
    bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor left_shift right_shift
    gcd lcm
    """,
    lambda f, i, j: f(j - 9, i),
)
each("ldexp", lambda f, y, j: f(y, j - 9))
each("around round", lambda f, x: f(x, 1))
each("clip", lambda f, x: f(x, -1, 1))
each("nan_to_num", lambda f, holes: f(holes))
each("where", lambda f, mask, x: f(mask, x, 0), lambda f, mask: f(mask))
each("select", lambda f, x, y: f([x < -1, x > 1], [x, y], 3))
each("choose", lambda f, i, x, y: f(i % 3, [x, y, 0]), lambda f, i, few: f(i, few, mode="clip"))
each("piecewise", lambda f, x: f(x, [x < 0, x > 1], [lambda v: -v, 5, np.sqrt]))
each("interp", lambda f, x, rising, y: f(x, rising, y))
each("unwrap", lambda f, x: f(3 * x))
each("packbits", lambda f, mask: f(mask), lambda f, m: f(m > 0, axis=1, bitorder="little"))
each("unpackbits", lambda f, j: f(j.astype(np.uint8)))

# Reductions and statistics.
each(
    """
    amax amin argmax argmin average cumprod cumsum max mean median min prod ptp std sum var
    linalg.norm linalg.vector_norm
    """,
    lambda f, x: f(x),
    lambda f, m: f(m, axis=0),
)
each("all any count_nonzero", lambda f, m: f(m > 0, axis=0))
each("cumulative_prod cumulative_sum", lambda f, m: f(m, axis=0, include_initial=True))
each(
    """
    nanargmax nanargmin nancumprod nancumsum nanmax nanmean nanmedian nanmin nanprod nanstd nansum
    nanvar
    """,
    lambda f, holes: f(holes),
    lambda f, holes: f(holes, axis=0),
)
each("percentile quantile", lambda f, x: f(x, 0.3), lambda f, m: f(m, [0.2, 0.9], axis=0))
each(
    "nanpercentile nanquantile",
    lambda f, holes: f(holes, 0.3),
    lambda f, holes: f(holes, [0.2, 0.9], axis=0),
)
each("cov corrcoef", lambda f, x, y: f(x, y), lambda f, m: f(m, rowvar=False))
each("bincount", lambda f, i: f(i), lambda f, i, x: f(i, x, minlength=8))
each("digitize", lambda f, x, rising: f(x, rising))
each(
    "histogram histogram_bin_edges",
    lambda f, x: f(x),
    lambda f, x, y: f(x, 4, (-2, 2), weights=y),
    lambda f, x: f(x, [-3, 0, 1, 4]),
)
each("histogram2d", lambda f, x, y: f(x, y, 3))
each("histogramdd", lambda f, m: f(m[:, :3], (2, 3, 2), density=True))
each("diff ediff1d", lambda f, x: f(x), lambda f, m: f(m))
each("gradient", lambda f, m: f(m), lambda f, x, rising: f(x, rising, edge_order=2))
each("trapezoid trapz", lambda f, x, rising: f(x, rising), lambda f, m: f(m, dx=0.5, axis=0))
each("add.reduce add.accumulate logaddexp.reduce", lambda f, m: f(m))
each("add.outer", lambda f, x, few: f(x, few))
each("add.at", lambda f, x, i, y: written(f, x, i, y))
each("add.reduceat maximum.reduceat", lambda f, x: f(x, [0, 2, 5]), lambda f, m, i: f(m, i))

# Order and sets.
each("sort", lambda f, x: f(x), lambda f, m: f(m, axis=0))
each("argsort", lambda f, i: f(i, kind="stable"))
each("sort_complex", lambda f, x: f(x).real)
each("partition argpartition", lambda f, x: f(x, 2)[2])
each("lexsort", lambda f, x, i: f((x, i)))
each("searchsorted", lambda f, rising, x: f(rising, x))
each("argwhere flatnonzero nonzero", lambda f, m: f(m > 0))
each("unique", lambda f, i: f(i, return_index=True, return_inverse=True, return_counts=True))
each("unique_all unique_counts unique_inverse", lambda f, i: tuple(f(i)))
each("unique_values", lambda f, i: np.sort(f(i)))
each("isin in1d intersect1d setdiff1d setxor1d union1d", lambda f, i, j: f(i, j % 7))
each("trim_zeros", lambda f, i: f(np.pad(i, 2)))

# Shapes.
each(
    """
    array asanyarray asarray asarray_chkfinite ascontiguousarray asfortranarray asmatrix atleast_1d
    atleast_2d atleast_3d copy diag diagflat diagonal flip fliplr flipud from_dlpack
    matrix_transpose ndim ones_like permute_dims ravel require rot90 shape size trace transpose tril
    triu zeros_like linalg.diagonal linalg.matrix_transpose linalg.trace
    """,
    lambda f, m: f(m),
)
each("astype", lambda f, x: f(x, np.int32))
each("frombuffer", lambda f, x: f(x))
each("reshape", lambda f, m: f(m, (-1, 2)))
each("resize", lambda f, x: f(x, (3, 4)), lambda f, few, x: f(few, len(x)))
each("squeeze", lambda f, m: f(m[:, :1], 1))
each("expand_dims rollaxis", lambda f, m: f(m, 1))
each("moveaxis swapaxes", lambda f, cube: f(cube, 0, 2))
each("broadcast_to", lambda f, x: f(x, (2, len(x))))
each("broadcast_arrays", lambda f, m, x: f(m, x[:, None]))
each("broadcast_shapes", lambda f, m: f(m.shape, (2, 1, 1)))
each("broadcast", lambda f, m, x: f(m, x[:, None]).shape)
each(
    "column_stack concat concatenate dstack hstack row_stack stack vstack",
    lambda f, x, y: f([x, y]),
)
each("block", lambda f, x, y: f([x, y, 1]), lambda f, m: f([[m, m], [m[:1], -m[:1]]]))
each("bmat", lambda f, m: f([[m, m]]))
each("r_", lambda f, x, y: f[0, x, y[:2]], lambda f, x: f[: len(x), 5])
each("c_", lambda f, x, m: f[np.ones(len(x)), x, m])
each("append", lambda f, x, few: f(x, few))
each(
    "insert",
    lambda f, x: f(x, 0, 1),
    lambda f, m, k: f(m, k, 0, axis=0),
    lambda f, x, i, y: f(x, i, y),
)
each("delete", lambda f, x: f(x, 0), lambda f, m, k: f(m, k, axis=0), lambda f, x, i: f(x, i))
each("array_split split vsplit", lambda f, m: f(m, [2, 5]))
each("dsplit hsplit", lambda f, cube: f(cube, 2))
each("unstack", lambda f, m: f(m, axis=1))
each("repeat", lambda f, m: f(m, 2, axis=0), lambda f, x, i: f(x, i))
each("roll tile", lambda f, m: f(m, 2))
each("pad", lambda f, m: f(m, 1), lambda f, x: f(x, (1, 2), mode="reflect"))

# Indices and writes.
each("take", lambda f, m, i: f(m, i, axis=0))
each("take_along_axis", lambda f, m, i: f(m, i[:, None] % 4, 1))
each("compress extract", lambda f, mask, x: f(mask, x))
each("put", lambda f, m, i: written(f, m, i, 9), lambda f, x, few: written(f, x, [0, -1, 3], few))
each("put_along_axis", lambda f, m, i: written(f, m, i[:, None] % 4, 0, 1))
each("place putmask", lambda f, x, mask, few: written(f, x, mask, few))
each("copyto", lambda f, x, y, mask: written(f, x, y, where=mask))
each("fill_diagonal", lambda f, square: written(f, square, 0), lambda f, m, x: written(f, m, x))
each("diag_indices tril_indices triu_indices", lambda f, x: f(len(x)))
each("diag_indices_from tril_indices_from triu_indices_from", lambda f, square: f(square))
each("mask_indices", lambda f, x: f(len(x), np.triu, 1))
each("indices", lambda f, m: f(m.shape))
each("ix_", lambda f, m, i, mask: m[f(i, [0, 2])], lambda f, i, mask: f(mask, i))
each("ravel_multi_index", lambda f, i, m: f((i, i % 4), m.shape))
each("unravel_index", lambda f, m: f(m.argmax(), m.shape))
each("ndindex", lambda f, m: sum(m[row, column] * row for row, column in f(m.shape)))
each("ndenumerate", lambda f, m: sum(item * index[0] for index, item in f(m)))
each("nditer", lambda f, x: sum(item for item in f(x)))
each("nested_iters", lambda f, m: len(f(m, [[0], [1]])))

# New arrays.
each("arange bartlett blackman eye hamming hanning identity ones tri zeros", lambda f, x: f(len(x)))
each("fft.fftfreq fft.rfftfreq", lambda f, x: f(len(x), 0.1))
each("kaiser full", lambda f, x: f(len(x), 5.0))
each("full_like", lambda f, m, x: f(m, x[0]))
each("empty", lambda f, m: f(m.shape).shape)
each("empty_like", lambda f, m: f(m).shape)
each("geomspace linspace logspace", lambda f, rising: f(rising[0], rising[1], len(rising)))
each("meshgrid", lambda f, x, few: f(x, few))
each("mgrid ogrid", lambda f, x: f[: len(x), 1:4], lambda f, x: f[x[0] : x[1] : 5j])
each("vander", lambda f, x: f(x, 3))

# Functions of functions.
each(
    "apply_along_axis",
    lambda f, m: f(lambda row: row[:2] / row.max(), 1, m),
    lambda f, m: f(np.ptp, 0, m),
)
each("apply_over_axes", lambda f, cube: f(np.sum, cube, [0, 2]))
each("vectorize", lambda f, m, x: f(lambda a, b: a if a > b else b * 2)(m, m[:1]))
each("frompyfunc", lambda f, x: f(abs, 1, 1)(x).astype(float))
each("fromfunction", lambda f, m: f(lambda row, column: row * 2 + column, m.shape))
each("fromiter", lambda f, x: np.fromiter((item * 2 for item in x), np.float32))

# Products, polynomials and signals.
each("dot matmul linalg.matmul", lambda f, m, x: f(m.T, x))
each("inner kron outer vdot vecdot linalg.outer linalg.vecdot", lambda f, x, y: f(x, y))
each("matvec", lambda f, square, x: f(square, x))
each("vecmat", lambda f, x, m: f(x, m))
each("cross linalg.cross", lambda f, m, few: f(m[:, :3], few))
each("tensordot linalg.tensordot", lambda f, cube, m: f(cube, m.T, axes=1))
each("einsum", lambda f, cube, m: f("nij,nj->ni", cube, m))
each("einsum_path", lambda f, m: len(f("ij,kj->ik", m, m)[0]))
each("linalg.multi_dot", lambda f, m, square: f([m.T, square, m]))
each("convolve correlate", lambda f, x, few: f(x, few, "same"))
each("polyval", lambda f, few, x: f(few, x), lambda f, few, x: f(x, few))
each("polyfit", lambda f, rising, x: f(rising, x, 2))
each("polyadd polydiv polymul polysub", lambda f, x, few: f(x, few))
each("poly polyder polyint", lambda f, x: f(x))
each("poly1d", lambda f, x: f([1, -2, 3])(x))
each("roots", lambda f, few: np.sort(abs(f(few))))
each("fft.fftshift fft.ifftshift fft.hfft fft.irfft", lambda f, x: f(x))
each("fft.fft fft.ifft fft.ihfft fft.rfft", lambda f, x: (f(x).real, f(x).imag))
each(
    "fft.fft2 fft.fftn fft.ifft2 fft.ifftn fft.rfft2 fft.rfftn",
    lambda f, m: (f(m).real, f(m).imag),
)
each("fft.irfft2 fft.irfftn", lambda f, m: f(m))

# Matrices. The signs of the vectors in a decomposition are arbitrary.
each(
    "linalg.cholesky linalg.cond linalg.det linalg.eigvalsh linalg.inv",
    lambda f, square: f(square),
)
each("linalg.matrix_norm linalg.matrix_rank linalg.pinv linalg.svdvals", lambda f, m: f(m))
each("linalg.slogdet", lambda f, square: tuple(f(square)))
each("linalg.eig linalg.eigh linalg.qr", lambda f, square: [abs(part) for part in f(square)])
each("linalg.eigvals", lambda f, square: np.sort(abs(f(square))))
each("linalg.svd", lambda f, m: [abs(part) for part in f(m, full_matrices=False)])
each("linalg.lstsq", lambda f, m, x: f(m, x)[0])
each("linalg.solve linalg.tensorsolve", lambda f, square, x: f(square, x))
each("linalg.tensorinv", lambda f, square: f(square, 1))
each("linalg.matrix_power", lambda f, square: f(square, 3))

# Questions, text and files.
each("iscomplexobj isfortran isrealobj isscalar iterable", lambda f, m: f(m))
each("may_share_memory shares_memory", lambda f, x, y: (f(x, y), f(x, x), f(x, x + 1)))
each("common_type result_type", lambda f, y, j: y.astype(f(y, j)))
each("can_cast", lambda f, j: f(j, np.float32))
each("min_scalar_type", lambda f, k: k.astype(f(k)))
each("array2string array_repr array_str", lambda f, x: len(f(x)))
each("base_repr binary_repr", lambda f, k: len(f(k)))
each("format_float_positional format_float_scientific", lambda f, x: len(f(x[0])))
each("save savetxt savez savez_compressed", lambda f, x: in_memory(f, x))


def swept():
    return sorted(public_functions().keys() & CALLS.keys())


@cache
def outcome(name):
    """With which sizes the calls of a function trace. A model that differs from NumPy fails."""
    function = public_functions()[name]
    fixed, free = (
        [_traces(partial(call, function), is_free) for call in CALLS[name]]
        for is_free in (False, True)
    )
    return FREE if all(fixed + free) else FIXED if all(fixed) else PARTLY if any(fixed) else REFUSED


def traced(call, is_free):
    """The model of a call that has its function."""
    types = []
    for array in _arguments(call, LENGTH):
        shape = ["N" if is_free and size == LENGTH else size for size in array.shape]
        types.append(TensorType(element_code(array.dtype))[shape])
    return mk.trace(call, *types)


def assert_agrees(model, function, *examples, tolerance=None):
    """Compare a model with its function on each list of arrays, on both runtimes."""
    runs = runners(model)
    for arrays in examples:
        expected = list(_leaves(function(*(array.copy() for array in arrays))))
        feeds = dict(zip(model.inputs, arrays, strict=True))
        is_single = any(array.dtype == np.float32 for array in (*arrays, *expected))
        rtol = (2e-5 if is_single else 1e-9) if tolerance is None else tolerance
        for results in (run(feeds) for run in runs):
            for result, wanted in zip(results, expected, strict=True):
                if wanted.dtype.kind == "f":
                    np.testing.assert_allclose(result, wanted, rtol, rtol / 10, strict=True)
                else:
                    np.testing.assert_array_equal(result, wanted, strict=True)


def _traces(call, is_free):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.simplefilter("ignore", PendingDeprecationWarning)
        call(*_arguments(call, LENGTH))  # A call that NumPy refuses would prove nothing.
        try:
            model = traced(call, is_free)
        except mk.ModelkitError:
            return False
        lengths = (LENGTH, OTHER_LENGTH) if is_free else (LENGTH,)
        assert_agrees(model, call, *(_arguments(call, n) for n in lengths))
    return True


def _arguments(call, n):
    arrays = inputs(n)
    return [arrays[name] for name in inspect.signature(call).parameters]


def _leaves(result):
    if isinstance(result, list | tuple):
        for part in result:
            yield from _leaves(part)
    else:
        yield np.asarray(result)
