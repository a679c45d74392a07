"""Folding, fusion, freeing and reuse. A watched run does none of them, so it is the naive one."""

import gc
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

from modelkit.engine import binding, optimize, registry
from modelkit.engine.resolver import HOT_TRIP
from modelkit.errors import RunError
from modelkit.protos.nodes import node
from modelkit.protos.tensors import from_array, sparse_tensor
from tests.support.engine import assert_same, floats, ints, run_op, sample, session, text_model


def graph_model(nodes, inputs, outputs, constants=None):
    model = text_model(f"g ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ }}")
    model.graph.node.extend(nodes)
    model.graph.initializer.extend(from_array(v, name) for name, v in (constants or {}).items())
    return model


def assert_same_as_naive(model, feeds, **tolerances):
    ready = session(model)
    expected = ready.run(None, feeds, watch=lambda _: None)
    for _ in range(2):
        assert_same(ready.run(None, feeds), expected, **tolerances)


def count_calls(monkeypatch, op_type):
    calls = []
    kernel, *_ = registry.all_kernels()["", op_type]

    def counted(*inputs, **attributes):
        calls.append(inputs)
        return kernel.function(*inputs, **attributes)

    counted.__wrapped__ = kernel.function
    monkeypatch.setitem(registry.all_kernels(), ("", op_type), [kernel._replace(function=counted)])
    return calls


def peak_bytes(action):
    registry.all_kernels()
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


FOLDABLE = "g (x) => (y) <float[2] w = {-1, 2}> { r = Relu(w)  y = Add(x, r) }"


@pytest.mark.parametrize(("room", "calls"), [(8, 1), (7, 4)])
def test_constants_are_folded_once_if_they_fit(monkeypatch, room, calls):
    monkeypatch.setattr(optimize, "FOLDED_BYTES", room)
    made = count_calls(monkeypatch, "Relu")
    ready = session(text_model(FOLDABLE))
    assert not made
    for _ in range(3):
        assert_same(ready.run(None, {"x": floats(1, 1)}), [floats(1, 3)])
    assert len(made) == calls


def test_random_numbers_are_not_folded():
    ready = session(text_model("g () => (y) { y = RandomUniform<shape = [8]>() }"))
    assert (ready.run(None, {})[0] != ready.run(None, {})[0]).any()


@pytest.mark.parametrize("is_constant", [False, True])
def test_memory_follows_the_live_values(is_constant):
    x = np.ones(2**18, np.float32)
    nodes = [node("Softsign", [f"v{i}"], [f"v{i + 1}"]) for i in range(60)]
    inputs, constants = ([], {"v0": x}) if is_constant else (["v0"], {})
    ready = session(graph_model(nodes, inputs, ["v60"], constants))
    for _ in range(2):
        assert peak_bytes(lambda: ready.run(None, dict.fromkeys(inputs, x))) < 6 * x.nbytes


def test_a_chain_works_in_one_buffer():
    x = np.ones(2**18, np.float32)
    nodes = [node("Neg", [f"v{i}"], [f"v{i + 1}"]) for i in range(10)]
    ready = session(graph_model(nodes, ["v0"], ["v10"]))
    assert peak_bytes(lambda: ready.run(None, {"v0": x})) < 1.5 * x.nbytes


def test_a_long_chain_in_reverse_order():
    nodes = [helper.make_node("Neg", [f"v{i}"], [f"v{i + 1}"]) for i in range(100_000)]
    ready = session(graph_model(nodes[::-1], ["v0"], ["v100000"]))
    assert_same(ready.run(None, {"v0": floats(3)}), [floats(3)])


ARITIES = {"Add": 2, "Mul": 2, "Div": 2, "Sum": 2, "Relu": 1, "Neg": 1, "Sigmoid": 1}
ARITIES |= {"Identity": 1, "Transpose": 1, "ReduceMax": 1}


@settings(max_examples=100)
@given(st.data())
def test_reusing_buffers_changes_nothing(data):
    feeds = {"x": sample((70, 70)), "big": sample((70, 70, 70), seed=1)[:1], "row": sample((70,))}
    names, nodes = [*feeds, "w"], []
    for op_type in data.draw(st.lists(st.sampled_from(list(ARITIES)), min_size=1, max_size=10)):
        inputs = [data.draw(st.sampled_from(names[-4:])) for _ in range(ARITIES[op_type])]
        names.append(f"v{len(names)}")
        nodes.append(node(op_type, inputs, names[-1:]))
    outputs = [names[-1], data.draw(st.sampled_from(names))]
    model = graph_model(nodes, feeds, outputs, {"w": sample((70, 70), seed=2)})
    assert_same_as_naive(model, feeds, rtol=0, atol=0)


def conv_and_norm(outputs, *, bias=True, fed=(), variance=1.0, **attributes):
    values = {name: sample((4,), seed=i) for i, name in enumerate(["b", "scale", "shift", "mean"])}
    values |= {"x": sample((2, 4, 5)), "w": sample((4, 2, 3)), "var": floats(1, 2, 3, variance)}
    nodes = [
        node("Conv", ["x", "w", "b"][: 2 + bias], ["c"], group=2, pads=[1, 0]),
        node("BatchNormalization", ["c", "scale", "shift", "mean", "var"], ["y"], **attributes),
        node("Neg", ["w"], ["shared"]),
    ]
    feeds = {name: values.pop(name) for name in ("x", *fed)}
    return graph_model(nodes, feeds, outputs, values), feeds


@pytest.mark.parametrize(
    ("outputs", "options", "is_fused"),
    [
        (["y"], {}, True),
        (["y"], {"bias": False, "epsilon": 0.5}, True),
        (["y", "w", "shared"], {}, True),
        (["y", "c"], {}, False),
        (["y"], {"fed": ["mean"]}, False),
        (["y"], {"fed": ["w"]}, False),
        (["y"], {"training_mode": 1}, False),
        (["y"], {"variance": 0, "epsilon": 0.0}, False),
    ],
)
def test_batch_normalization_is_folded_into_conv(monkeypatch, outputs, options, is_fused):
    model, feeds = conv_and_norm(outputs, **options)
    assert_same_as_naive(model, feeds, atol=1e-4)
    calls = count_calls(monkeypatch, "BatchNormalization")
    session(model).run(None, feeds)
    assert bool(calls) != is_fused


@pytest.mark.parametrize(("weight", "scale", "x"), [(1e30, 1e10, 1e-30), (1e-30, 1e-20, 1e30)])
def test_folding_into_conv_does_not_leave_the_range_of_floats(weight, scale, x):
    nodes = [
        node("Conv", ["x", "w"], ["c"]),
        node("BatchNormalization", ["c", "scale", "zero", "zero", "one"], ["y"], epsilon=0.0),
    ]
    values = {"w": floats([[weight]]), "scale": floats(scale), "zero": floats(0), "one": floats(1)}
    results = session(graph_model(nodes, ["x"], ["y"], values)).run(None, {"x": floats([[x, 0]])})
    assert_same(results, [floats([[scale, 0]])], atol=0)


def test_a_value_does_not_depend_on_its_readers():
    ready = session(text_model("g (x, w) => (c, y) { c = Conv(x, w)  y = Softmax<axis = 1>(c) }"))
    feeds = {"x": sample((1, 256, 8, 8)), "w": sample((16, 256, 3, 3), seed=1)}
    assert_same(ready.run(None, feeds)[:1], ready.run(["c"], feeds), rtol=0, atol=0)


VAST = ints(10**6, 10**6)


@pytest.mark.parametrize("constant", [(), (0, 1, 2)])
@pytest.mark.parametrize(
    ("op_type", "inputs"),
    [
        ("ConstantOfShape", [VAST]),
        ("Expand", [floats(1), VAST]),
        ("Tile", [floats([1]), VAST]),
        ("Range", [np.array(0), np.array(10**12), np.array(1)]),
    ],
)
def test_vast_tensors_are_refused(op_type, inputs, constant):
    with pytest.raises(RunError, match=f"{op_type} node .* too large for memory"):
        run_op(op_type, 21, inputs, constant=constant)


def test_a_vast_sparse_tensor_loads_and_is_refused_when_needed():
    model = text_model("g (x) => (y) { a = Neg(x)  y = Add(a, w) }")
    model.graph.sparse_initializer.append(sparse_tensor([1.0], [5], VAST, name="w"))
    ready = session(model)
    assert ready.run(["a"], {"x": floats(1)}) == [-1]
    with pytest.raises(RunError, match=r"initializer 'w' .* too large for memory"):
        ready.run(None, {"x": floats(1)})


@pytest.mark.parametrize(
    "cut",
    [
        "u = Slice(t, zero, one)",
        "u, rest = Split(t, sizes)",
        "parts = SplitToSequence(t, sizes)  u = SequenceAt(parts, zero)",
    ],
)
def test_a_small_part_does_not_keep_the_whole_alive(cut):
    ready = session(
        text_model(
            f"""g (n, x, zero, one, sizes) => (y, us) {{
                y, us = Loop(n, "", x) <body = b (i, go, s) => (go, t, u) {{ t = Neg(s)  {cut} }}>
            }}"""
        )
    )
    x = sample(100_000)
    feeds = {"n": 50, "x": x, "zero": [0], "one": [1], "sizes": [1, x.size - 1]}
    assert peak_bytes(lambda: ready.run(None, feeds)) < 5 * x.nbytes


@pytest.mark.parametrize("size", [1, 5000])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_long_loop_gives_what_a_watched_one_does(size, dtype):
    ready = session(
        text_model(
            """g (n, x) => (y, peaks, places) <int64[1] k = {1}, bool yes = {1}> {
                y, peaks, places = Loop("", yes, x) <body = b (i, go, s) => (more, t, peak, place) {
                    a = Mul(s, x)  b = Cos(a)  c = Sigmoid(b)  t = Identity(c)
                    top = ReduceMax<keepdims = 0>(t)  peak = Clip(top, "", top)
                    unread, place = TopK(t, k)
                    more = Less(i, n)
                }>
            }"""
        )
    )
    feeds = {"n": HOT_TRIP + 5, "x": sample(size, dtype)}
    assert_same(ready.run(None, feeds), ready.run(None, feeds, watch=id), rtol=0, atol=0)


def test_a_failure_late_in_a_loop_names_its_node_and_trip():
    body = "b (i, go) => (go, u) { [pick] u = Gather(x, i) }"
    ready = session(text_model(f'g (x) => (us) {{ us = Loop("", "") <body = {body}> }}'))
    with pytest.raises(RunError, match=rf"(?s)Gather node 'pick' failed.*trip {2 * HOT_TRIP}"):
        ready.run(None, {"x": sample(2 * HOT_TRIP)})


def test_the_garbage_collector_is_left_alone(monkeypatch):
    calls = []
    monkeypatch.setattr(gc, "disable", lambda: calls.append("disable"))
    session(text_model(FOLDABLE)).run(None, {"x": floats(1, 1)})
    assert not calls


@pytest.mark.parametrize(("room", "is_kept"), [(2**20, True), (2**20 - 1, False)])
def test_half_weights_are_widened_once_if_they_fit(monkeypatch, room, is_kept):
    monkeypatch.setattr(binding, "WIDENED_BYTES", room)
    w, feeds = sample((512, 512), np.float16), {"x": sample((1, 512), np.float16)}
    ready = session(graph_model([node("MatMul", ["x", "w"], ["y"])], ["x"], ["y"], {"w": w}))
    assert_same(ready.run(None, feeds), ready.run(None, feeds), rtol=0, atol=0)
    assert (peak_bytes(lambda: ready.run(None, feeds)) < w.nbytes) == is_kept
