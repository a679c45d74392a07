import math

import numpy as np
import pytest

import modelkit as mk
from modelkit import op
from tests.support.building import op_types, refused, run_both
from tests.support.engine import sample


@pytest.fixture
def x():
    return mk.Graph("g").input("x", mk.float32["B", "S", 8])


def test_attention_keeps_its_shape():
    x = mk.Graph("g").input("x", mk.float16["B", "S", 8])
    B, S, _ = x.shape
    q = x.reshape(B, S, 2, 4).transpose(0, 2, 1, 3)
    assert str((q @ q.mT * 0.5).Softmax().type) == "float16[B,2,S,S]"


def test_sizes_are_measured_only_when_needed_and_once(x):
    B, S, _ = x.shape
    assert x.graph.nodes() == []
    first = x.Reshape([B, S, 2, 4])
    again = first.Neg().shape
    branch = mk.cond(S > 1, lambda: x.Reshape([again[0], again[1], 2, 4]), lambda: first)
    types = op_types(x.graph.output("y", branch).build())
    assert (types.count("Shape"), types.count("Gather"), types.count("Concat")) == (1, 2, 1)


@pytest.mark.parametrize(
    "formula",
    [
        lambda b, s: b * s + 1,
        lambda b, s: (b - s) // 2,
        lambda b, s: -s // b,
        lambda b, s: 7 % s,
        lambda b, s: s**2,
        lambda b, s: s**-0.5,
        lambda b, s: b / s,
        lambda b, s: np.sqrt(s),
        lambda b, s: np.minimum(s, 3),
        lambda b, s: math.prod((b, s, 8)),
        lambda b, s: np.prod((b, s, 8)),
    ],
)
def test_symbols_compute_as_python_numbers_do(x, formula):
    model = x.graph.output("y", x * formula(*x.shape[:2])).build()
    data = sample((2, 5, 8))
    np.testing.assert_allclose(run_both(model, x=data), data * formula(2, 5), rtol=1e-6)


def test_symbols_in_types_and_comparisons(x):
    B, S, _ = x.shape
    assert x.shape == (B, S, 8) == ("B", "S", 8)
    assert (str(2 * S + 1), S - S, str(x.size)) == ("2*S + 1", 0, "8*B*S")
    assert op.Range(0, S, 1).type == mk.int64[S] == mk.int64["S"]
    with refused("the size S", "mk.script"):
        range(S)
    with refused("S == 1", "assume="):
        bool(S == 1)


def test_a_symbol_is_a_key_in_its_own_graph_alone():
    x = mk.Graph("g").input("x", mk.float32["N"])
    table = {x.shape[0]: 3}
    x.__array_namespace__()
    assert table[(x * 2).shape[0]] == 3
    assert mk.Graph("h").input("y", mk.float32["N"]).shape[0] not in table
