"""The options, edges and failures of NumPy's functions, which the sweep's typical calls miss."""

import warnings

import numpy as np
import pytest

import modelkit as mk
from tests.support.numpy_sweep import assert_agrees

NAN, INF = np.nan, np.inf
VECTORS = [np.array(x, float) for x in ([3, 0, -1.5, 2, 0], [0, 0, 4, 0], [0, 0], [7], [])]
MATRICES = [
    np.array([[1, NAN, 3], [NAN, NAN, 2], [5, NAN, INF], [2, NAN, 0.5]], np.float32),
    np.array([[4, 2, -1], [0.5, 8, NAN]], np.float32),
    np.zeros((0, 3), np.float32),
]


def assert_like_numpy(function, examples):
    """With a free first axis. Where NumPy raises, the run must fail."""
    first = examples[0]
    model = mk.trace(function, getattr(mk, first.dtype.name)[("N", *first.shape[1:])])
    agreeing = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        for array in examples:
            try:
                function(array.copy())
            except (ValueError, IndexError):
                with pytest.raises(mk.RunError):
                    model.run(dict.fromkeys(model.inputs, array))
            else:
                agreeing.append([array])
        assert agreeing
        assert_agrees(model, function, *agreeing)


def written(function, array, *args, **kwargs):
    function(array, *args, **kwargs)
    return array


def through_a_view(x):
    np.put(x[::2], [0, -1], [8, 9])
    return x


def into_an_array(x):
    counts = np.zeros((2, 2), int)
    np.put(counts, x.astype(int), 1, mode="wrap")
    return counts


def written_while_enumerated(x):
    for (i,), item in np.ndenumerate(x):
        x[(i + 1) % len(x)] += item
    return x


ON_VECTORS = {
    "histogram": lambda x: np.histogram(x, 3),
    "histogram with density": lambda x: np.histogram(x, [-2, 0, 3, 9], density=True),
    "histogram of integers": lambda x: np.histogram(x.astype(int), 4, (0, 4)),
    "histogram with computed bins": lambda x: np.histogram(x, np.sort(x)),
    "histogram with a free count": lambda x: np.histogram(x, len(x)),
    "insert at the end": lambda x: np.insert(x, len(x), 5),
    "insert from the end": lambda x: np.insert(x, -2, [5, 6]),
    "insert at several places": lambda x: np.insert(x, [2, 0, 2], [5, 6, 7]),
    "insert into an array": lambda x: np.insert(np.arange(3), 1, x),
    "insert in order": lambda x: np.insert(np.sort(x), np.searchsorted(np.sort(x), 1), 1),
    "delete the last": lambda x: np.delete(x, -1),
    "delete the greatest": lambda x: np.delete(x, x.argmax()),
    "delete a list": lambda x: np.delete(x, [0, 3]),
    "delete a slice": lambda x: np.delete(x, slice(1, None, 2)),
    "delete by a mask": lambda x: np.delete(x, x == 0),
    "delete by where": lambda x: np.delete(x, np.where(x == 0)),
    "ediff1d": lambda x: np.ediff1d(x, to_begin=0, to_end=[1, 2]),
    "resize": lambda x: np.resize(x, (2, 3)),
    "trim_zeros": lambda x: [np.trim_zeros(x, trim) for trim in ("fb", "f", "B")],
    "choose": lambda x: np.choose(x.astype(int), [x, 1, 2, 3, -x]),
    "choose and wrap": lambda x: np.choose(x.astype(int), [np.float32(1), 2], mode="wrap"),
    "choose as a method": lambda x: (x > 0).choose([x, 1]),
    "put": lambda x: written(np.put, x, [3, 0, 3], [1, 2]),
    "put and clip": lambda x: written(np.put, x, [-3, 9], x[:1], mode="clip"),
    "put through a view": through_a_view,
    "put into an array": into_an_array,
    "putmask": lambda x: written(np.putmask, x, x == 0, [1, 2, 3]),
    "place": lambda x: written(np.place, x, x == 0, x[x > 0]),
    "broadcast_shapes": lambda x: np.broadcast_shapes(x[x > 0].shape, (2, 1), x[x < 1].shape),
    "broadcast_shapes with a fixed size": lambda x: np.broadcast_shapes(x.shape, 4),
    "lexsort": lambda x: np.lexsort([-np.arange(len(x)), x, x > 0]),
    "ndenumerate": written_while_enumerated,
    "fromiter": lambda x: np.fromiter(map(abs, x), int, 2),
    "vectorize": lambda x: np.vectorize(lambda v: v**2 if v > 0 else -v)(x),
    "vectorize with types": lambda x: np.vectorize(divmod, otypes=[int, np.float32])(x, 2),
    "vectorize with keywords": lambda x: np.vectorize(lambda v, p: v * p[1], excluded="p")(
        x, p=[1, 2]
    ),
    "reduce": lambda x: [np.logaddexp.reduce(x), np.bitwise_and.reduce(x.astype(np.int8) - 1)],
    "accumulate": lambda x: [np.subtract.accumulate(x), np.hypot.accumulate(x.astype(int))],
    "gcd of a size": lambda x: np.gcd(len(x), 6),
    "insert nothing": lambda x: np.insert(x, [], []),
    "apply along the only axis": lambda x: np.apply_along_axis(np.sum, 0, x),
    "fill_diagonal of an array": lambda x: written(np.fill_diagonal, np.ones((3, 3, 3)), x),
    "reduceat": lambda x: np.multiply.reduceat(x, [1, 1, 0, 3]),
    "gradient": lambda x: np.gradient(x, np.cumsum(abs(x) + 1)),
    "gradient of integers": lambda x: np.gradient(
        x.astype(int), np.arange(len(x)) ** 2, edge_order=2
    ),
    "unpackbits": lambda x: [np.unpackbits(abs(x).astype(np.uint8), count=n) for n in (-3, 12)],
}

ON_MATRICES = {
    "nanmedian": lambda m: [np.nanmedian(m, axis, keepdims=True) for axis in (None, 0, (0, 1))],
    "nanmedian of integers": lambda m: np.nanmedian((m > 1).astype(np.int8), axis=-1),
    "nanquantile": lambda m: [
        np.nanquantile(m.clip(max=9), 0.4, 0, method=method)
        for method in ("linear", "lower", "higher", "nearest", "midpoint")
    ],
    "apply_along_axis": lambda m: np.apply_along_axis(lambda v, k: np.outer(v, v)[k:], -1, m, 1),
    "apply along a free axis": lambda m: np.apply_along_axis(np.cumsum, 0, m[:, None]),
    "insert a column": lambda m: np.insert(m, 0, 1, axis=1),
    "delete a column": lambda m: np.delete(m, 1, axis=1),
    "fill_diagonal": lambda m: written(np.fill_diagonal, np.tile(m, (2, 1)), [7, 8], wrap=True),
    "reduce": lambda m: [np.gcd.reduce((m > 1) * 4 + 6, k, keepdims=True) for k in (None, 0, -1)],
    "block": lambda m: np.block([[[m]], [[-m]]]),
    "gradient": lambda m: np.gradient(m.clip(max=9), 2, [0, 1, 2]),
    "packbits": lambda m: np.unpackbits(np.packbits(m > 1, 0), 0, bitorder="little"),
    "reduceat": lambda m: np.add.reduceat(m > 1, [0, 2], axis=1),
}


@pytest.mark.parametrize("name", ON_VECTORS)
def test_on_vectors(name):
    assert_like_numpy(ON_VECTORS[name], VECTORS)


@pytest.mark.parametrize("name", ON_MATRICES)
def test_on_matrices(name):
    assert_like_numpy(ON_MATRICES[name], MATRICES)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64, np.uint64])
def test_divisors_and_bits_at_the_limits(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    numbers = np.array([0, 1, 6, 35, low, low + 1, low // 2, high, high - 1, high // 3], dtype)
    assert_like_numpy(
        lambda x: (np.gcd(x[:, None], x), np.lcm(x[:, None], x), np.gcd(x, 6), np.bitwise_count(x)),
        [numbers],
    )


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_exponents_are_exact(dtype):
    info = np.finfo(dtype)
    powers = np.ldexp(dtype(1), np.arange(info.minexp - info.nmant, info.maxexp))
    below = np.nextafter(powers, dtype(0))
    numbers = np.concatenate([powers, below, -below, [info.max, INF, NAN]], dtype=dtype)
    shifts = np.array([[-5000], [-2090], [-1030], [-140], [-20], [3], [1030], [2090]])

    def function(x):
        return (*np.frexp(x), np.ldexp(x, shifts))

    with np.errstate(over="ignore"):
        assert_agrees(mk.trace(function, numbers), function, [numbers], tolerance=0)


def test_an_overlap_that_is_not_known_is_refused():
    with pytest.raises(mk.BuildError, match="overlap"):
        mk.trace(lambda x: np.shares_memory(x[:2], x[2:]), mk.float32[4])


def test_a_result_whose_type_the_first_element_would_choose_is_refused():
    with pytest.raises(mk.BuildError, match="one type on every path"):
        mk.trace(np.vectorize(lambda v: max(0, v)), mk.float64["N"])
