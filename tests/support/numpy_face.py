"""Run one Python function on arrays and, as a model, on the engine and onnxruntime."""

import os
import warnings
from functools import cache

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import reject, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import modelkit as mk
from modelkit.ops import dims
from modelkit.protos.elements import element_code
from modelkit.protos.types import TensorType
from modelkit.protos.versions import NEWEST_OPSETS

OPSETS = [13, 21, NEWEST_OPSETS[""]]

FLOATS = ["float32", "float64", "float16"]
INTEGERS = ["int64", "int32", "int16", "int8", "uint8", "uint16", "uint32", "uint64"]
NUMBERS = [*FLOATS, *INTEGERS]
ALL = [*NUMBERS, "bool"]

_TOLERANCES = {"float16": 4e-3, "float32": 1e-5, "float64": 1e-12}

_SIZES = {
    "fixed": lambda name, axis, size: size,
    "named by size": lambda name, axis, size: f"n{size}",
    "named by axis": lambda name, axis, size: f"{name}_{axis}",
    "unknown": lambda name, axis, size: None,
    "partly fixed": lambda name, axis, size: size if axis % 2 else f"n{size}",
}

dimension_styles = st.sampled_from(list(_SIZES))


def examples(count):
    """Set MODELKIT_EXAMPLES to a factor for a longer search."""
    return settings(max_examples=count * int(os.environ.get("MODELKIT_EXAMPLES", "1")))


def shapes(min_dims=0, max_dims=3):
    sides = st.sampled_from([3, 2, 4, 1, 3, 2, 5, 1, 0])
    return st.lists(sides, min_size=min_dims, max_size=max_dims).map(tuple)


@st.composite
def arrays(draw, dtypes, shape, extreme=True):
    """Mostly small numbers with ties. `extreme` adds the limits of the type, and NaN."""
    dtype = np.dtype(draw(st.sampled_from(dtypes)) if isinstance(dtypes, list) else dtypes)
    shape = shape if isinstance(shape, tuple) else draw(shape)
    random = np.random.default_rng(draw(st.integers(0, 2**16)))
    if dtype.kind == "b":
        return np.asarray(random.random(shape) < 0.5)
    pool = [*range(0 if dtype.kind == "u" else -4, 8)]
    if dtype.kind == "f":
        pool += [0.5, -0.5, 1.5, 2.5, -0.25, 0.75]
    if extreme and dtype.kind == "f":
        pool += [np.nan, np.inf, -np.inf, 0.1, -0.9, 1e-3, -1e-6, 40.3, 1000]
    elif extreme:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        pool += [low, low + 1, high, high - 1, high // 3, 31, 64, 100]
    return np.asarray(random.choice(np.array(pool, dtype), shape))


def broadcastable(count):
    return hnp.mutually_broadcastable_shapes(num_shapes=count, max_dims=3, min_side=0, max_side=4)


def expected_of(function, inputs):
    """NumPy's answer. An example that NumPy refuses is dropped."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        try:
            return function(*(array.copy() for array in inputs))
        except (ValueError, TypeError, IndexError, OverflowError, ZeroDivisionError):
            reject()


def build(function, inputs, opset=21, style="fixed", promote=False):
    """A model of the function, the sizes of its named dimensions, and its results."""
    graph, named, values = mk.Graph("test", opset=opset, promote=promote), {}, []
    for i, array in enumerate(inputs):
        shape = [_SIZES[style](f"x{i}", *pair) for pair in enumerate(array.shape)]
        named |= dict(zip(shape, array.shape, strict=True))
        values.append(graph.input(f"x{i}", TensorType(element_code(array.dtype))[shape]))
    results = _listed(function(*values))
    for i, result in enumerate(results):
        graph.output(f"y{i}", result)
    return graph.build(), named, results


def assert_like_numpy(
    function, *inputs, opset=21, style="fixed", on_onnxruntime=True, promote=False
):
    expected = [np.asarray(x) for x in _listed(expected_of(function, inputs))]
    if not expected:
        reject()
    assert_model_gives(expected, function, inputs, opset, style, on_onnxruntime, promote)


def assert_model_gives(
    expected, function, inputs, opset=21, style="fixed", on_onnxruntime=True, promote=False, scale=1
):
    feeds = {f"x{i}": array for i, array in enumerate(inputs)}
    model, named, results = build(function, inputs, opset, style, promote)
    for result, wanted in zip(results, expected, strict=True):
        _assert_inferred(result, wanted, named)
    _assert_equal(list(model.run(feeds).values()), expected, "the engine", model, scale)
    if on_onnxruntime:
        if opset > _newest_of_onnxruntime():
            model = build(function, inputs, _newest_of_onnxruntime(), style, promote)[0]
        _assert_equal(_session(model.proto).run(None, feeds), expected, "onnxruntime", model, scale)


def run_everywhere(function, *inputs, opset=21, threads=1):
    """The results on the engine, and those on onnxruntime."""
    feeds = {f"x{i}": array for i, array in enumerate(inputs)}
    model = build(function, inputs, opset, promote=True)[0]
    return list(model.run(feeds).values()), _session(model.proto, threads).run(None, feeds)


def assert_fails_like_numpy(function, *inputs):
    """NumPy raises, and each runtime fails at a guard that is named for the same class."""
    with pytest.raises((ValueError, IndexError, ZeroDivisionError)) as caught:
        function(*(array.copy() for array in inputs))
    feeds = {f"x{i}": array for i, array in enumerate(inputs)}
    model = build(function, inputs, style="named by axis", promote=True)[0]
    quiet = onnxruntime.RunOptions()
    quiet.log_severity_level = 4
    for run in (model.run, lambda feeds: _session(model.proto).run(None, feeds, quiet)):
        with pytest.raises(Exception, match=caught.type.__name__):
            run(feeds)


def operators_of(value):
    """The operators that a value is computed with, in order."""
    model = value.graph.output("result", value).build()
    return [node.op_type for node in model.proto.graph.node]


def _listed(results):
    return list(results) if isinstance(results, list | tuple) else [results]


def _assert_inferred(result, wanted, named):
    assert result.dtype == wanted.dtype
    assert result.ndim == wanted.ndim
    for size, real in zip(result.type.shape, wanted.shape, strict=True):
        assert size is None or dims.substitute(size, named) == real, (result.type, wanted.shape)


def _assert_equal(results, expected, runtime, model, scale):
    for result, wanted in zip(results, expected, strict=True):
        message = f"on {runtime}:\n{model}"
        if wanted.dtype.kind == "f":
            tolerance = _TOLERANCES[wanted.dtype.name]
            np.testing.assert_allclose(
                result, wanted, tolerance, scale * tolerance / 10, err_msg=message, strict=True
            )
        else:
            np.testing.assert_array_equal(result, wanted, message, strict=True)


def _session(proto, threads=1):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, threads
    return onnxruntime.InferenceSession(proto.SerializeToString(), options)


@cache
def _newest_of_onnxruntime():
    for opset in range(NEWEST_OPSETS[""], 21, -1):
        proto = onnx.parser.parse_model(
            f'<ir_version: {mk.min_ir_version({"": opset})}, opset_import: ["": {opset}]>'
            "g (float x) => (float y) { y = Neg(x) }"
        )
        try:
            _session(proto)
        except Exception:  # Its errors have no common base.
            continue
        return opset
    return 21
