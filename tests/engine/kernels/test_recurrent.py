import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelkit.errors import RunError
from tests.support.engine import assert_matches_onnxruntime, assert_same, floats, run_op, sample
from tests.support.windows import lists_of, quick

# The number of gates, of activations and of outputs.
KINDS = {"RNN": (1, 1, 2), "GRU": (3, 2, 2), "LSTM": (4, 3, 3)}
WITH_BOTH = ["Affine", "ScaledTanh", "HardSigmoid"]
WITH_ALPHA = [*WITH_BOTH, "LeakyRelu", "ThresholdedRelu", "Elu"]
ACTIVATIONS = st.sampled_from(["Tanh", "Sigmoid", "Relu", "Softsign", "Softplus", *WITH_ALPHA])


def all_inputs(op_type, steps=3, batch=2, hidden=2, directions=2, dtype=np.float32):
    width, state = KINDS[op_type][0] * hidden, (directions, batch, hidden)
    shapes = [(steps, batch, 3), (directions, width, 3), (directions, width, hidden)]
    shapes += [(directions, 2 * width), None, state]
    shapes += [state, (directions, 3 * hidden)] * (op_type == "LSTM")
    return [shape and (sample(shape, seed=i) / 8).astype(dtype) for i, shape in enumerate(shapes)]


def run(op_type, opset, inputs, **options):
    options = {"direction": "bidirectional", "outputs": KINDS[op_type][2], **options}
    return run_op(op_type, opset, inputs, **options)


@pytest.mark.parametrize("op_type", KINDS)
@quick
@given(st.sampled_from([7, 14, 22]), lists_of(3, 1, 3), st.data())
def test_matches_onnxruntime(op_type, opset, sizes, data):
    steps, batch, hidden = sizes
    direction = data.draw(st.sampled_from(["forward", "reverse", "bidirectional"]))
    directions = 1 + (direction == "bidirectional")
    inputs = all_inputs(op_type, steps, batch, hidden, directions)
    inputs[4] = np.array(data.draw(lists_of(batch, 0, steps)), np.int32)
    inputs[3:] = [value if data.draw(st.booleans()) else None for value in inputs[3:]]
    options = {"direction": direction, "hidden_size": hidden, "outputs": KINDS[op_type][2]}
    options["clip"] = data.draw(st.sampled_from([None, 0.25]))
    if op_type != "RNN":
        flag = "input_forget" if op_type == "LSTM" else "linear_before_reset"
        options[flag] = data.draw(st.integers(0, 1))
    if data.draw(st.booleans()):
        names = [data.draw(ACTIVATIONS) for _ in range(KINDS[op_type][1] * directions)]
        # onnxruntime's RNN takes one alpha and one beta for each direction, needed or not.
        alphas = [0.1 * i for i, name in enumerate(names, 1) if name in WITH_ALPHA]
        betas = [0.2 * i for i, name in enumerate(names, 1) if name in WITH_BOTH]
        if op_type == "RNN":
            alphas, betas = [0.3] * directions, [0.6] * directions
        options |= {"activation_alpha": alphas or None, "activation_beta": betas or None}
        options["activations"] = names
    assert_matches_onnxruntime(op_type, opset, inputs, rtol=1e-4, atol=1e-5, **options)


@pytest.mark.parametrize("op_type", KINDS)
def test_layout_1_puts_the_batch_first(op_type):
    inputs = all_inputs(op_type, batch=4)
    inputs[4] = np.array([3, 1, 2, 0], np.int32)
    y, *states = run(op_type, 14, inputs)
    swapped = [x.swapaxes(0, 1) if i in (0, 5, 6) else x for i, x in enumerate(inputs)]
    expected = [y.transpose(2, 0, 1, 3), *[state.swapaxes(0, 1) for state in states]]
    assert_same(run(op_type, 14, swapped, layout=1), expected)


@pytest.mark.parametrize("op_type", KINDS)
def test_opset_1_gives_the_same(op_type):
    inputs = all_inputs(op_type, directions=1)
    expected = run(op_type, 22, inputs, direction=None)
    assert_same(run(op_type, 1, inputs, direction=None, output_sequence=1), expected)


@pytest.mark.parametrize("op_type", KINDS)
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_types_are_kept(op_type, dtype):
    inputs = all_inputs(op_type, dtype=dtype)
    singles = run(op_type, 22, [x if x is None else x.astype(np.float32) for x in inputs])
    assert_same(run(op_type, 22, inputs), [y.astype(dtype) for y in singles])


@pytest.mark.parametrize("op_type", KINDS)
def test_padding_steps_may_hold_nan(op_type):
    inputs = all_inputs(op_type)
    inputs[4] = np.array([3, 1], np.int32)
    expected = run(op_type, 14, inputs)
    inputs[0][1:, 1] = np.nan
    assert_same(run(op_type, 14, inputs), expected)


@pytest.mark.parametrize("op_type", KINDS)
@pytest.mark.parametrize(("steps", "batch"), [(0, 2), (3, 0)])
def test_empty_tensors(op_type, steps, batch):
    y, state, *_ = run(op_type, 14, all_inputs(op_type, steps, batch))
    assert (y.shape, state.shape) == ((steps, 2, batch, 2), (2, batch, 2))


@pytest.mark.parametrize(
    ("name", "expected"),
    [("LeakyRelu", [-0.01, 0.5]), ("HardSigmoid", [0.3, 0.6]), ("ThresholdedRelu", [0, 0])],
)
def test_alpha_and_beta_default_as_in_the_operators(name, expected):
    one = np.ones((1, 1, 1), np.float32)
    (y,) = run_op("RNN", 14, [floats(-1, 0.5).reshape(1, 2, 1), one, one], activations=[name])
    assert_same(y.ravel(), floats(*expected))


@pytest.mark.parametrize(
    ("lengths", "attributes", "message"),
    [
        ([4, 1], {}, "sequence_lens must be from 0 to 3"),
        ([1], {}, r"sequence_lens must have shape \[2\]"),
        ([1, 1], {"hidden_size": 5}, r"W must have shape \[2, 20, 3\]"),
        ([1, 1], {"direction": "both"}, "direction cannot be"),
        ([1, 1], {"activations": ["Tanh"]}, "must have 6 names"),
        ([1, 1], {"activations": ["Gelu"] * 6}, "no activation 'Gelu'"),
        ([1, 1], {"clip": -1.0}, "clip must be positive"),
    ],
)
def test_bad_input_is_refused(lengths, attributes, message):
    inputs = [*all_inputs("LSTM")[:4], np.array(lengths, np.int32)]
    with pytest.raises(RunError, match=message):
        run("LSTM", 14, inputs, **attributes)
