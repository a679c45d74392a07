"""Shapes inferred from named sizes, against NumPy and onnxruntime on real ones."""

import itertools

import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

from modelkit.infer.check import infer_node_facts
from modelkit.infer.facts import Conflict, Fact
from modelkit.ops import dims
from modelkit.protos.types import SCALAR_TYPES
from tests.support.inference import describes

FLOAT, INT = SCALAR_TYPES["float32"], SCALAR_TYPES["int64"]
GRID = [{"B": b, "S": s} for b, s in itertools.product((0, 1, 2, 3), (0, 1, 2, 6))]

sizes = st.sampled_from(
    [0, 1, 2, 3, "B", "S", dims.add("S", 1), dims.multiply("B", "S"), dims.minimum("S", 2)]
)
bounds = (
    sizes
    | st.integers(-4, 4)
    | st.sampled_from(
        [
            2**63 - 1,
            -(2**63),
            *(dims.subtract(*p) for p in [("S", 1), (0, "B"), (-1, "B"), ("S", "B")]),
        ]
    )
)


def vector(*items):
    return Fact(INT[len(items)], items)


def infer(op_type, *facts, opset=21, **attributes):
    named = {f"x{i}": fact for i, fact in enumerate(facts)}
    node = helper.make_node(op_type, list(named), ["y"], **attributes)
    try:
        return infer_node_facts(node, named, {"": opset}, {})[0].type
    except Conflict:
        return None


def real(items, values):
    return [dims.substitute(item, values) for item in items]


@given(sizes, bounds, bounds, st.sampled_from([1, 2, 3, -1, -2, 2**63 - 1, -(2**63)]))
@settings(max_examples=600)
def test_slice(size, start, end, step):
    type = infer("Slice", Fact(FLOAT[size]), vector(start), vector(end), vector(0), vector(step))
    for values in GRID:
        n, first, last = real([size, start, end], values)
        first, last = (index + n if index < 0 else index for index in (first, last))
        top = n if step > 0 else n - 1
        count = len(range(min(max(first, 0), top), min(max(last, -(step < 0)), top), step))
        assert describes(type, np.zeros(count, np.float32), values)


@given(
    st.lists(sizes, max_size=3),
    st.lists(sizes | st.sampled_from([-1, 6, dims.subtract("S", 1)]), max_size=3),
    st.booleans(),
)
@settings(max_examples=600)
def test_reshape(shape, target, allowzero):
    type = infer("Reshape", Fact(FLOAT[shape]), vector(*target), allowzero=allowzero)
    for values in GRID:
        x, wanted = np.zeros(real(shape, values), np.float32), real(target, values)
        try:
            y = x.reshape([n if n or allowzero else x.shape[i] for i, n in enumerate(wanted)])
        except (ValueError, IndexError):
            continue
        is_computed_zero = any(n == 0 != size for n, size in zip(wanted, target, strict=True))
        if not x.size and (type is None or (is_computed_zero and not allowzero)):
            continue  # The two limits that the manual states for empty tensors.
        assert type is not None
        assert describes(type, y, values)


@given(st.lists(sizes | st.none(), max_size=3), st.lists(sizes, max_size=3), st.integers(0, 2))
@settings(max_examples=300)
def test_broadcasting(left, right, unknown):
    added = infer("Add", Fact(FLOAT[left]), Fact(FLOAT[right]))
    expanded = infer("Expand", Fact(FLOAT[left]), vector(*right))
    for values in GRID:
        a = [unknown if size is None else size for size in real(left, values)]
        try:
            y = np.zeros(np.broadcast_shapes(a, real(right, values)), np.float32)
        except ValueError:
            continue
        assert describes(added, y, values)
        assert describes(expanded, y, values)


@given(
    bounds.filter(lambda n: n not in (2**63 - 1, -(2**63))), sizes, st.sampled_from([1, 2, -1, -3])
)
def test_range(start, limit, delta):
    type = infer("Range", *(Fact(INT, (item,)) for item in (start, limit, delta)))
    for values in GRID:
        assert describes(type, np.arange(*real([start, limit, delta], values)), values)


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool"])
@given(data=st.data())
@settings(max_examples=80)
def test_windows(op_type, data):
    def draw(low, high):
        return data.draw(st.integers(low, high))

    kernel, opset = draw(1, 3), data.draw(st.sampled_from([19, 22]))
    attributes = {"kernel_shape": [kernel], "strides": [draw(1, 3)]}
    if mode := data.draw(st.sampled_from(["", "", "VALID", "SAME_UPPER"])):
        attributes["auto_pad"] = mode
    else:
        attributes |= {
            "pads": [draw(0, kernel - 1), draw(0, kernel - 1)],
            "dilations": [draw(1, 2)],
        }
    weights = [np.ones((1, 1, kernel), np.float32)] * ("Conv" in op_type)
    if not weights:
        attributes["ceil_mode"] = draw(0, 1)
    graph = helper.make_graph(
        [helper.make_node(op_type, ["x", *["w"] * len(weights)], ["y"], **attributes)],
        "windows",
        [helper.make_value_info("x", FLOAT[1, 1, "L"].proto)],
        [helper.make_value_info("y", FLOAT[...].proto)],
        [numpy_helper.from_array(w, "w") for w in weights],
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])
    session = onnxruntime.InferenceSession(model.SerializeToString())
    others = [Fact(FLOAT[w.shape]) for w in weights]
    for length in range(5, 9):
        try:
            [y] = session.run(None, {"x": np.ones((1, 1, length), np.float32)})
        except (ort_errors.Fail, ort_errors.RuntimeException):
            continue  # It refuses SAME where the stride is longer than the kernel.
        for size in (length, "L"):
            type = infer(op_type, Fact(FLOAT[1, 1, size]), *others, opset=opset, **attributes)
            assert describes(type, y, {"L": length})
