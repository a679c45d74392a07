import operator

import numpy as np
import pytest

import modelkit as mk
from modelkit.errors import UnsupportedError

MISTAKES = [
    (lambda x, i: x[0, 0, 8], IndexError, "index 8 is out of range for axis 2 of x"),
    (lambda x, i: x[..., [1, -9]], IndexError, "index -9 is out of range"),
    (lambda x, i: operator.setitem(x, (..., 8), 0), IndexError, "index 8 is out of range"),
    (lambda x, i: x[0, 0, 0, 0], IndexError, "too many indices"),
    (lambda x, i: x[..., ...], IndexError, "only one ellipsis"),
    (lambda x, i: x[1.5], IndexError, "not 1.5"),
    (lambda x, i: x[x], IndexError, "integers or bools, not x"),
    (lambda x, i: x[[0, 1], [0, 1, 2]], IndexError, r"\[2\] and \[3\] cannot be broadcast"),
    (lambda x, i: x[..., [True, False]], IndexError, r"mask of shape \[2\] does not match"),
    (lambda x, i: x[::0], ValueError, "step cannot be zero"),
    (lambda x, i: x[0.5:], TypeError, "bound must be an integer"),
    (lambda x, i: operator.setitem(x, 0, i), TypeError, "cannot assign int64.*astype"),
    (lambda x, i: operator.setitem(i, 0, 0.5), TypeError, "0.5 cannot be used as int64"),
    (lambda x, i: operator.setitem(x, 0, [1, 2]), ValueError, "cannot be broadcast"),
    (lambda x, i: x + i, mk.BuildError, "astype"),
    (lambda x, i: x @ np.ones((8, 2)), mk.BuildError, "astype"),
    (lambda x, i: i * 0.5, TypeError, "astype"),
    (lambda x, i: x * (x > 0), mk.BuildError, "astype.*, or pass promote=True"),
    (lambda x, i: np.where(x > 0, x, i), TypeError, "astype, or pass promote=True"),
    (lambda x, i: x**i, TypeError, "np.power: .*float32 and int64.*astype"),
    (lambda x, i: (x > 0) + 1, TypeError, "cannot be used as bool.*astype"),
    (lambda x, i: -(x > 0), TypeError, "use ~"),
    (lambda x, i: i**-1, ValueError, "cannot be negative"),
    (lambda x, i: x & x, TypeError, "bools and integers"),
    (lambda x, i: np.hypot(x, i), TypeError, "^np.hypot: the operands"),
    (lambda x, i: np.add.at(np.ones(3), i, 1), TypeError, "np.add.at: .*mk.script"),
    (lambda x, i: np.array([x[0, 0, 0], x[0, 0, 1]]), TypeError, "mk.script"),
    (lambda x, i: np.float32(x), TypeError, "mk.script"),
    (lambda x, i: np.quantile(x, 1.5), ValueError, "between 0 and 1"),
    (lambda x, i: np.digitize(x, [1, 3, 2]), ValueError, "rise or fall"),
    (lambda x, i: np.partition(x[:1, :1].sum((0, 1)), 8), ValueError, "kth=8 is out of range"),
    (lambda x, i: np.sin(x * 1j), TypeError, "np.sin is not supported on complex values"),
    (lambda x, i: (x * 1j).Relu(), TypeError, "held as two real ones"),
    (lambda x, i: (x * 1j).astype(float), TypeError, "lose the imaginary part"),
    (lambda x, i: operator.setitem(x, 0, 1j), TypeError, "lose the imaginary part"),
    (lambda x, i: np.fft.rfft(x * 1j), TypeError, "np.fft.rfft: it takes real values"),
    (lambda x, i: np.fft.fft(x, 0), ValueError, "at least 1 point"),
    (lambda x, i: x.std(3), IndexError, "^np.std: axis 3 is out of range for x"),
    (lambda x, i: x.sum((0, -3)), ValueError, "repeated"),
    (lambda x, i: x.sum(i[0]), TypeError, "axis must be known now"),
    (lambda x, i: x[..., :0].max(-1), ValueError, "no elements"),
    (lambda x, i: x.reshape(-1, -1), ValueError, "only one size may be negative"),
    (lambda x, i: x[0, 0].reshape(3, -1), ValueError, "it has 8 elements"),
    (lambda x, i: x.squeeze(), ValueError, "pass axis"),
    (lambda x, i: x.transpose(1, 0), ValueError, "must list all 3"),
    (lambda x, i: i.mT, ValueError, "np.matrix_transpose: the rank of i"),
    (lambda x, i: np.broadcast_to(x, (2, 2, 1)), ValueError, "cannot be broadcast"),
    (lambda x, i: np.split(x, 3, -1), ValueError, "3 equal parts"),
    (lambda x, i: np.pad(x, 1, "mean"), ValueError, "np.pad: mode='mean' is not supported"),
    (lambda x, i: np.full_like(i, "a"), ValueError, "np.full_like: "),
    (lambda x, i: np.zeros(x.shape, like=x), TypeError, "mk.script"),
    (lambda x, i: x.max(where=x > 0), ValueError, "where= needs initial="),
    (lambda x, i: x.astype(int, casting="safe"), TypeError, "casting='safe' cannot convert x"),
    (lambda x, i: np.add(x, 1, dtype=int), TypeError, "cannot convert each operand to int64"),
    (lambda x, i: np.add(x, i, casting="no"), TypeError, "casting='no' cannot convert"),
    (lambda x, i: x.astype(str), UnsupportedError, "as NumPy does; x.Cast"),
    (lambda x, i: i.astype(object), UnsupportedError, "as NumPy does; x.Cast"),
    (lambda x, i: i.astype(str).astype(int), UnsupportedError, "as NumPy does; x.Cast"),
    (lambda x, i: i.astype(str).astype("U4"), UnsupportedError, "length of U4"),
    (lambda x, i: 2 in x, TypeError, "np.isin"),
]


@pytest.mark.parametrize(("mistake", "kind", "message"), MISTAKES)
def test_a_mistake_is_explained(mistake, kind, message):
    graph = mk.Graph("g")
    x, i = graph.input("x", mk.float32["B", "S", 8]), graph.input("i", mk.int64["K"])
    with pytest.raises(kind, match=message) as caught:
        mistake(x, i)
    assert isinstance(caught.value, mk.BuildError)


def test_a_failed_call_leaves_no_nodes():
    graph = mk.Graph("g")
    x = graph.input("x", mk.float32["N", 8])
    with pytest.raises(mk.BuildError):
        x[1:, 2:] = np.ones(5, np.float32)
    assert graph.nodes() == []


def test_keywords_at_their_defaults_are_accepted():
    x = mk.Graph("g").input("x", mk.float32["N", 8])
    assert np.sum(x.reshape(-1, order="C"), out=None, dtype=None).type == mk.float32
