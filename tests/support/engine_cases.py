"""Tiny ONNX models that pin down operator semantics which are easy to get wrong.

``CASES`` maps a name to a function returning ``(model, feeds, expected_outputs)``.
Expected outputs are literal values or the operator specification worked out in plain
NumPy; none was recorded from a runtime. Compare shape and dtype exactly, integers
exactly, and floats with ``rtol=1e-5, atol=1e-6``.

onnxruntime 1.32 (CPU) runs every case and gives the same outputs. Where the wording of
the specification leaves room, the docstring of the case says so.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

Case = tuple[onnx.ModelProto, dict[str, np.ndarray], list[np.ndarray]]

CASES: dict[str, Callable[[], Case]] = {}

IR_VERSION = 10
FLOAT, INT64, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL


def _case(function: Callable[[], Case]) -> Callable[[], Case]:
    CASES[function.__name__] = function
    return function


def _f32(values) -> np.ndarray:
    return np.array(values, dtype=np.float32)


def _i64(values) -> np.ndarray:
    return np.array(values, dtype=np.int64)


def _wave(*shape: int, phase: float = 0.0) -> np.ndarray:
    """Repeatable values of both signs in [-1, 1]."""
    steps = np.arange(np.prod(shape), dtype=np.float64)
    return _f32(np.sin(1.7 * steps + phase)).reshape(shape)


def _info(name: str, elem_type: int, shape: Sequence[int] = ()) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, elem_type, shape)


def _graph_case(
    nodes: Sequence[onnx.NodeProto],
    opset: int,
    feeds: dict[str, np.ndarray],
    expected: dict[str, np.ndarray],
    **graph_fields,
) -> Case:
    """Wrap nodes in a model whose signature is read off the feeds and expected values."""

    def describe(arrays: dict[str, np.ndarray]) -> list[onnx.ValueInfoProto]:
        return [
            _info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        ]

    graph = helper.make_graph(nodes, "case", describe(feeds), describe(expected), **graph_fields)
    model = helper.make_model(
        graph, ir_version=IR_VERSION, opset_imports=[helper.make_opsetid("", opset)]
    )
    return model, feeds, list(expected.values())


def _node_case(
    op_type: str,
    opset: int,
    inputs: Sequence[np.ndarray | None],
    outputs: Sequence[np.ndarray],
    **attributes,
) -> Case:
    """A one-node model. ``None`` stands for an omitted optional input."""
    names = ["" if value is None else f"in{i}" for i, value in enumerate(inputs)]
    feeds = {name: value for name, value in zip(names, inputs, strict=True) if value is not None}
    expected = {f"out{i}": value for i, value in enumerate(outputs)}
    node = helper.make_node(op_type, names, list(expected), **attributes)
    return _graph_case([node], opset, feeds, expected)


# Older opsets


@_case
def softmax_11_rank3() -> Case:
    """Before opset 13, axis defaults to 1 and all axes from it onwards sum to one."""
    x = _wave(2, 3, 4)
    e = np.exp(x.astype(np.float64))
    return _node_case("Softmax", 11, [x], [_f32(e / e.sum(axis=(1, 2), keepdims=True))])


@_case
def batchnorm_9_inference() -> Case:
    """With one output the given statistics are used as they are; momentum plays no part."""
    x = _f32([[[1, 3], [10, 16]], [[5, 7], [4, 22]]])
    scale, bias, mean, var = _f32([2, 1]), _f32([0, 5]), _f32([1, 10]), _f32([4, 9])
    y = _f32([[[0, 2], [5, 7]], [[4, 6], [3, 9]]])
    return _node_case("BatchNormalization", 9, [x, scale, bias, mean, var], [y], epsilon=0.0)


@_case
def dequantize_13_per_axis() -> Case:
    """One scale and zero point per row; the subtraction must not wrap in uint8."""
    x = np.array([[0, 10, 255], [1, 128, 130]], dtype=np.uint8)
    scale, zero = _f32([0.5, 2]), np.array([10, 128], dtype=np.uint8)
    y = _f32([[-5, 0, 122.5], [-254, 0, 4]])
    return _node_case("DequantizeLinear", 13, [x, scale, zero], [y], axis=0)


# Recurrent operators


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _unroll(step, x, lengths, hidden, directions, state_count) -> list[np.ndarray]:
    """Run ``step(direction_index, x_t, *state) -> state`` over each batch entry.

    Returns Y followed by the final states. Y is zero past an entry's length, and a
    reverse pass starts from that entry's last valid step.
    """
    y = np.zeros((x.shape[0], len(directions), x.shape[1], hidden))
    final = np.zeros((state_count, *y.shape[1:]))
    for d, direction in enumerate(directions):
        for b, length in enumerate(lengths):
            state = np.zeros((state_count, hidden))
            for t in range(length) if direction == "forward" else reversed(range(length)):
                state = step(d, x[t, b].astype(np.float64), *state)
                y[t, d, b] = state[0]
            final[:, d, b] = state
    return [_f32(y), *_f32(final)]


def _lstm_case(direction: str, lengths: list[int] | None, clip: float | None = None) -> Case:
    directions = ["forward", "reverse"] if direction == "bidirectional" else [direction]
    n, hidden, limit = len(directions), 2, clip or np.inf
    x = _wave(4, 2, 3)
    w, r = _wave(n, 4 * hidden, 3, phase=1), _wave(n, 4 * hidden, hidden, phase=2)
    bias = _wave(n, 8 * hidden, phase=3)

    def step(d, x_t, h, c):
        gates = w[d] @ x_t + r[d] @ h + bias[d].reshape(2, -1).sum(axis=0)
        i, o, f, candidate = np.split(np.clip(gates, -limit, limit), 4)
        c = _sigmoid(f) * c + _sigmoid(i) * np.tanh(candidate)
        return _sigmoid(o) * np.tanh(c), c

    inputs = [x, w, r, bias] + ([np.array(lengths, dtype=np.int32)] if lengths else [])
    outputs = _unroll(step, x, lengths or [4, 4], hidden, directions, state_count=2)
    return _node_case(
        "LSTM", 14, inputs, outputs, hidden_size=hidden, direction=direction, clip=clip
    )


@_case
def lstm_bidirectional_sequence_lens() -> Case:
    """Padding steps touch neither Y, Y_h nor Y_c, in either direction."""
    return _lstm_case("bidirectional", [4, 2])


# Pooling and convolution


@_case
def averagepool_ceil_mode_overhang() -> Case:
    """count_include_pad counts declared padding, but not the overhang from ceil_mode.

    The specification only says "number of elements"; this is onnxruntime's reading.
    """
    x = _f32([[[3, 6, 9, 12, 15, 18]]])
    y = _f32([[[3, 9, 15, 9]]])  # (0+3+6)/3, (6+9+12)/3, (12+15+18)/3, (18+0)/2
    return _node_case(
        "AveragePool",
        22,
        [x],
        [y],
        kernel_shape=[3],
        strides=[2],
        pads=[1, 1],
        ceil_mode=1,
        count_include_pad=1,
    )


@_case
def maxpool_ceil_mode_drops_padding_window() -> Case:
    """A window that would start inside the trailing padding is left out."""
    x = _f32([[[-1, -2, -3, -4, -5]]])
    y = _f32([[[-1, -2, -4]]])
    return _node_case(
        "MaxPool", 22, [x], [y], kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1
    )


@_case
def maxpool_same_lower_strided() -> Case:
    """SAME_LOWER gives ceil(5 / 2) outputs and puts the odd padding element first."""
    x = _f32([[[[1, 5, 2, 3, 4]]]])
    y = _f32([[[[1, 5, 4]]]])
    return _node_case(
        "MaxPool", 12, [x], [y], kernel_shape=[1, 2], strides=[1, 2], auto_pad="SAME_LOWER"
    )


@_case
def convtranspose_grouped_with_bias() -> Case:
    """Two groups, each taking two input channels to three output channels."""
    x, w, bias = _wave(1, 4, 2, 3), _wave(4, 3, 2, 2, phase=1), _wave(6, phase=2)
    y = np.zeros((1, 6, 4, 4)) + bias[:, None, None]
    for channel, row, column in np.ndindex(4, 2, 3):
        first = channel // 2 * 3
        patch = x[0, channel, row, column] * w[channel]
        y[0, first : first + 3, 2 * row : 2 * row + 2, column : column + 2] += patch
    return _node_case("ConvTranspose", 11, [x, w, bias], [_f32(y)], group=2, strides=[2, 1])


# Resize and Pad


@_case
def resize_cubic_pytorch_half_pixel_to_one() -> Case:
    """An output of length one samples coordinate 0 exactly."""
    x = _f32([[[[2, 10, 20, 40]]]])
    return _node_case(
        "Resize",
        19,
        [x, None, None, _i64([1, 1, 1, 1])],
        [_f32([[[[2]]]])],
        mode="cubic",
        coordinate_transformation_mode="pytorch_half_pixel",
    )


@_case
def resize_nearest_ties_round_up() -> Case:
    """Halving puts every sample on a tie (0.5, 2.5, 4.5), which nearest_mode settles."""
    x = _f32([[[[0, 1, 2, 3, 4, 5]]]])
    return _node_case(
        "Resize",
        19,
        [x, None, _f32([1, 1, 1, 0.5])],
        [_f32([[[[1, 3, 5]]]])],
        mode="nearest",
        nearest_mode="round_prefer_ceil",
    )


@_case
def pad_negative_and_positive() -> Case:
    """Negative amounts crop, and may be mixed with padding on the same axis."""
    x = _f32([[1, 2, 3], [4, 5, 6], [7, 8, 9]])
    y = _f32([[-1, 4, 5], [-1, 7, 8], [-1, -1, -1]])
    return _node_case("Pad", 18, [x, _i64([-1, 1, 1, -1]), _f32(-1)], [y])


# Arithmetic, indexing and empty tensors


@_case
def div_int64_truncates() -> Case:
    """Integer quotients round towards zero and must not pass through float64."""
    a, b = _i64([9, -9, 9, -9, 2**62 + 3]), _i64([4, 4, -4, -4, 2])
    return _node_case("Div", 14, [a, b], [_i64([2, -2, -2, 2, 2**61 + 1])])


@_case
def logsoftmax_wide_range() -> Case:
    """The result stays finite where the softmax itself underflows to zero."""
    return _node_case("LogSoftmax", 13, [_f32([[0, -200, -500]])], [_f32([[0, -200, -500]])])


@_case
def reduce_over_empty_axis() -> Case:
    """Reducing nothing yields the identity element of the reduction."""
    nodes = [
        helper.make_node(f"Reduce{kind}", ["x", "axes"], [kind], keepdims=0)
        for kind in ("Sum", "Prod", "Max")
    ]
    feeds = {"x": np.zeros((2, 0), dtype=np.float32), "axes": _i64([1])}
    expected = {"Sum": _f32([0, 0]), "Prod": _f32([1, 1]), "Max": _f32([-np.inf, -np.inf])}
    return _graph_case(nodes, 20, feeds, expected)


@_case
def sparse_initializer() -> Case:
    """A sparse initializer acts as the dense tensor that it describes.

    Strict shape inference in onnx 1.24 types it as sparse and so rejects this model;
    the basic checker accepts it.
    """
    weights = helper.make_sparse_tensor(
        numpy_helper.from_array(_f32([10, 20]), "w"),
        numpy_helper.from_array(_i64([1, 5]), "w_indices"),
        [2, 3],
    )
    return _graph_case(
        [helper.make_node("Add", ["x", "w"], ["y"])],
        18,
        {"x": np.ones((2, 3), dtype=np.float32)},
        {"y": _f32([[1, 11, 1], [1, 1, 21]])},
        sparse_initializer=[weights],
    )


# Control flow


def _doubling_loop(inputs: list[str], shape: Sequence[int]) -> onnx.NodeProto:
    """A Loop that doubles its state and also stacks each doubled value."""
    body = helper.make_graph(
        [
            helper.make_node("Identity", ["go"], ["go_next"]),
            helper.make_node("Add", ["state", "state"], ["doubled"]),
            helper.make_node("Identity", ["doubled"], ["item"]),
        ],
        "body",
        [_info("trip", INT64), _info("go", BOOL), _info("state", FLOAT, shape)],
        [_info("go_next", BOOL), _info("doubled", FLOAT, shape), _info("item", FLOAT, shape)],
    )
    return helper.make_node("Loop", inputs, ["last", "stacked"], body=body)


@_case
def loop_without_condition() -> Case:
    """With the condition omitted, the body runs for the full trip count."""
    feeds = {"trips": _i64(3), "x": _f32([1, 3])}
    expected = {"last": _f32([8, 24]), "stacked": _f32([[2, 6], [4, 12], [8, 24]])}
    return _graph_case([_doubling_loop(["trips", "", "x"], [2])], 16, feeds, expected)


@_case
def loop_zero_trips() -> Case:
    """The state passes through, and the scan output is empty.

    Its trailing dimensions follow the body's declared item shape, as in onnxruntime.
    """
    feeds = {"trips": _i64(0), "start": np.array(True), "x": _f32([1, 3])}
    expected = {"last": _f32([1, 3]), "stacked": np.zeros((0, 2), dtype=np.float32)}
    return _graph_case([_doubling_loop(["trips", "start", "x"], [2])], 16, feeds, expected)


@_case
def loop_stacks_matrices() -> Case:
    """Scan outputs gain a new leading axis whatever the rank of the items."""
    x = _f32([[1, 2], [3, 4]])
    feeds = {"trips": _i64(3), "start": np.array(True), "x": x}
    expected = {"last": 8 * x, "stacked": np.stack([2 * x, 4 * x, 8 * x])}
    return _graph_case([_doubling_loop(["trips", "start", "x"], [2, 2])], 16, feeds, expected)
