"""Where NumPy raises on some data or size, the run fails on each runtime, and nowhere else."""

import operator

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import modelkit as mk
from modelkit.errors import UnsupportedError
from tests.support.numpy_face import assert_fails_like_numpy, assert_like_numpy, build

NONE, ONE, TWO, THREE = (np.arange(1.0, n + 1) for n in range(4))
MASK = np.array([True, False, True])


def assigned(x, index, update):
    x = x.copy()
    x[index] = update
    return x


# A function, arguments that it takes, and others of the same ranks and types that it refuses.
CASES = [
    (operator.getitem, (THREE, MASK), (THREE, MASK[:2])),
    (lambda x, m: x[:, m], (THREE[None], MASK), (THREE[None], MASK[:1])),
    (lambda x, m: assigned(x, m, 0), (THREE, MASK), (THREE, MASK[:1])),
    (lambda x, m: assigned(x, m, 0), (THREE, MASK), (ONE, MASK)),
    (lambda x, y: assigned(x, ..., y), (THREE, ONE), (ONE, THREE)),
    (lambda x, y: assigned(x, MASK, y), (THREE[:, None], ONE), (THREE[:, None], TWO)),
    (lambda x, y: operator.iadd(x.copy(), y), (THREE, ONE), (ONE, THREE)),
    (lambda x, y: np.broadcast_to(x, y.shape), (ONE, THREE), (THREE, ONE)),
    (lambda x, shape: np.broadcast_to(x, shape).ravel(), (ONE, [3]), (THREE, [1])),
    (lambda x, m: x.sum(where=m), (THREE, MASK[:1]), (ONE, MASK)),
    (np.compress, ([True, False], ONE), (MASK, TWO)),
    *((f, (ONE,), (NONE,)) for f in (np.max, np.min, np.argmax, np.ptp, np.nanmax)),
    (lambda x: np.fft.ifft(x).real, (ONE,), (NONE,)),
    (lambda x: x.max(1), (np.ones((0, 2)),), (np.ones((2, 0)),)),
    (np.quantile, (THREE, 1.0), (THREE, 1.5)),
    (np.percentile, (THREE, [50]), (THREE, [-1])),
    (lambda x: np.quantile(x, 0.5), (ONE,), (NONE,)),
    (np.repeat, (TWO, [0, 2]), (TWO, [-1, 2])),
    (np.repeat, (TWO, [1, 2]), (ONE, [1, 2])),
    (lambda x: np.repeat(x, [1, 2]), (TWO,), (THREE,)),
    *((f, (THREE, 0), (THREE, -1)) for f in (np.repeat, np.tile, np.pad)),
    (lambda x, n: np.pad(x, n, "wrap"), (NONE, 0), (NONE, 1)),
    (lambda x: np.ones(x.size - 1, like=x), (ONE,), (NONE,)),
    (lambda n: np.eye(n, like=n), (0,), (-1,)),
    (lambda n: np.linspace(0, n, n), (0,), (-1,)),
    (lambda n: np.arange(0, 3, n, like=n), (1,), (0,)),
    (operator.pow, ([2], [0]), ([2], [-1])),
    (operator.pow, ([2], 3), ([2], -1)),
    (lambda x: sliding_window_view(x, 3), (THREE,), (TWO,)),
    (np.convolve, (ONE, ONE), (NONE, TWO)),
    (lambda i: np.unravel_index(i, (2, 3)), ([5],), ([6],)),
    (lambda i: np.ravel_multi_index((i, i), (2, 3)), ([1],), ([2],)),
    (np.bincount, ([0],), ([-1],)),
    (np.bincount, ([0, 1], TWO), ([0, 1], ONE)),
    (lambda x: np.split(x, 2), (TWO,), (THREE,)),
    (lambda x: x.squeeze(0)[None], (ONE,), (TWO,)),
    (lambda x, n: x[::n], (THREE, -1), (THREE, 0)),
    (lambda x: x.reshape(x.shape[0], -1), (ONE,), (NONE,)),
    (lambda x, n: x.reshape(n, -1), (TWO, 2), (TWO, 0)),
    (np.digitize, (ONE, THREE[::-1]), (ONE, [1.0, 3.0, 2.0])),
    (np.interp, (ONE, TWO, TWO), (ONE, TWO, THREE)),
    (np.partition, (THREE, -3), (THREE, 3)),
    (lambda x, w: np.average(x, weights=w), (TWO, TWO), (TWO, [1.0, -1.0])),
    (lambda x, w: np.average(x, 0, w), (TWO, TWO), (TWO, ONE)),
    (lambda x, y: np.stack([x, y]), (TWO, TWO), (NONE, TWO)),
    (lambda x, y: np.array([x, y], like=x), (TWO, TWO), (TWO, NONE)),
    (lambda x, i: np.searchsorted(x, 1, sorter=i), (TWO, [0, 1]), (THREE, [0, 1])),
    (np.vecdot, (TWO, TWO), (TWO, ONE)),
    (np.tensordot, (np.ones((2, 3)),) * 2, (np.ones((2, 3)), np.ones((3, 2)))),
    (np.cross, (THREE, THREE), (THREE, np.ones(4))),
]


@pytest.mark.parametrize(("function", "good", "bad"), CASES)
def test_a_run_fails_where_numpy_raises(function, good, bad):
    assert_like_numpy(function, *map(np.array, good), style="named by axis", promote=True)
    assert_fails_like_numpy(function, *map(np.array, bad))


@pytest.mark.parametrize(
    ("style", "function"),
    [
        ("fixed", lambda x: (x.max(1), x.reshape(2, -1), *np.split(x, 2), np.pad(x, 1, "edge"))),
        ("fixed", lambda x: (assigned(x, 0, x[1]), x[:1].squeeze(0), np.quantile(x, [0.5]))),
        ("named by axis", lambda x: (x[x > 0], assigned(x, x > 0, 1), np.zeros_like(x) + x)),
        ("named by axis", lambda x: (assigned(x, np.s_[1:], x[:-1]), np.tile(x, x.shape[0]))),
        ("named by axis", lambda x: (*np.split(np.vstack([x, x]), 2), x.astype(int) ** 2)),
    ],
)
def test_what_inference_proves_costs_no_guard(style, function):
    assert "guard" not in str(build(function, [np.ones((4, 3))], style=style)[0])


@pytest.mark.parametrize(
    ("risk", "error"), [(lambda x: x[2], IndexError), (lambda x: x.reshape(2, -1), ValueError)]
)
def test_a_try_around_an_operator_that_may_fail_is_refused(risk, error):
    def function(x):
        try:
            return risk(x).sum()
        except error:
            return x.sum()

    assert mk.trace(function, mk.float32[4]).outputs == {"output": mk.float32}
    with pytest.raises(UnsupportedError, match="cannot catch"):
        mk.trace(function, mk.float32["N"])
