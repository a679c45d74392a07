"""Structures, Python numbers as state, and writes that would be lost."""

import dataclasses
from typing import NamedTuple

import numpy as np
import pytest

import modelkit as mk
from tests.support.building import run_both
from tests.support.engine import floats


@dataclasses.dataclass(frozen=True)
class Weights:
    gain: object
    bias: object
    note: str = "a setting"


class Pair(NamedTuple):
    key: object
    value: object


def test_keys_and_fields_name_inputs_and_outputs_at_any_depth():
    def layer(x, state):
        w = state["weights"]
        return {"logits": x * w.gain + w.bias, "present": [Pair(x, -x)], "rest": (x + 1, x + 2)}

    model = mk.trace(layer, mk.float32, {"weights": Weights(mk.float32, floats(1))})
    assert list(model.inputs) == ["x", "weights_gain", "weights_bias"]
    assert list(model.outputs) == ["logits", "present_0_key", "present_0_value", "rest_0", "rest_1"]


def test_a_dataclass_is_an_argument_a_state_and_a_result():
    @mk.function
    def Step(w):
        assert w.note == "a setting"
        return Weights(w.gain * 2, w.bias + w.gain)

    def run(w):
        return mk.loop(lambda i, state: (Step(state), None), w, trips=2)[0]

    model = mk.trace(run, Weights(mk.float32[1], mk.float32[1]))
    assert list(model.proto.functions[0].input) == ["w_gain", "w_bias"]
    results = run_both(model, gain=floats(1), bias=floats(0))
    assert [r.tolist() for r in results] == [[4], [3]]
    assert run(Weights(floats(1), floats(0))).bias.tolist() == [3]


@pytest.mark.parametrize("start", [0, 0.0])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    "total",
    [
        lambda x, start: mk.loop(lambda i, s: (s + x[i], None), start, trips=3)[0],
        lambda x, start: mk.scan(lambda s, e: (s + e, None), start, x)[0],
        lambda x, start: mk.while_loop(lambda s: s < 0.5, lambda s: s + x.sum(), start),
    ],
)
def test_a_python_number_as_state_takes_the_type_that_it_meets(total, dtype, start):
    x = np.array([0.1, 0.2, 0.3], dtype)
    for result in (total(x, start), run_both(mk.trace(lambda x: total(x, start), x), x=x)):
        assert result.dtype == dtype
        np.testing.assert_allclose(result, x.sum(), rtol=1e-6)
