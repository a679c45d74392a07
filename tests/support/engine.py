"""One-node models, run on the engine and on onnxruntime.

In each helper, `inputs` are arrays (None omits one), `outputs` is how many the node has, and
`constant` lists the positions of the inputs that are initializers, not feeds. An attribute that
is None is left out.
"""

import re
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import Message
from onnx import helper

from modelkit.engine.session import Session
from modelkit.protos.containers import to_value
from modelkit.protos.elements import kind_of
from modelkit.protos.nodes import node
from modelkit.protos.tensors import from_array
from modelkit.protos.types import type_of
from modelkit.protos.walk import all_nodes, copy_of
from modelkit.protos.weights import to_bundle

# Their caches have `head_size / 2` columns, where the schema asks for `rotary_embedding_dim / 2`.
_WIDE_CACHES = r"test_rotary_embedding_.*rotary_dim(?!.*expanded)"

# onnx 1.19 ships these with a model or data that differ from those of 1.24, where they pass.
_CORRECTED = [
    r"test_adam_multiple",
    r"test_attention_[34]d_gqa(?!.*expanded)",
    r"test_attention_[34]d_.*qk_matmul_(bias|softcap)(?!.*expanded)",
    r"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    r"test_cast(like)?_FLOAT(16)?_to_U?INT[24]",
    r"test_l2normalization_axis_0",
    r"test_maxunpool_export_with_output_shape",
    r"test_qlinearmatmul_[23]D_int8",
    r"test_resize_downsample_scales_(cubic|linear)_align_corners",
    _WIDE_CACHES,
]
OUTDATED_CASES = _CORRECTED if tuple(map(int, onnx.__version__.split(".")[:2])) < (1, 24) else []


def is_invalid_case(name):
    """Whether the installed onnx ships a node case with a model that breaks its own schema."""
    return bool(OUTDATED_CASES and re.match(_WIDE_CACHES, name))


def node_model(op_type, opset, inputs, *, outputs=1, domain="", constant=(), **attributes):
    """A model of one node, and its feeds. `opset` is that of `domain`."""
    names = ["" if value is None else f"in{i}" for i, value in enumerate(inputs)]
    given = {i: value for i, value in enumerate(inputs) if value is not None}
    feeds = {names[i]: value for i, value in given.items() if i not in constant}
    results = [f"out{i}" for i in range(outputs)]
    graph = helper.make_graph(
        [node(op_type, names, results, domain=domain, **attributes)],
        op_type,
        [helper.make_value_info(name, type_of(value).proto) for name, value in feeds.items()],
        [onnx.ValueInfoProto(name=name) for name in results],
        [from_array(value, names[i]) for i, value in given.items() if i in constant],
    )
    imports = [helper.make_opsetid(*entry) for entry in {"": 21, domain: opset}.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=10), feeds


def session(model, **options):
    """A session for a proto, or for a model in ONNX text."""
    proto = onnx.parser.parse_model(model) if isinstance(model, str) else copy_of(model)
    return Session(to_bundle(proto), **options)


def run_ours(model, feeds):
    """The outputs of a second run. The first takes a more careful path, and must agree."""
    prepared = session(model)
    first, second = prepared.run(None, feeds), prepared.run(None, feeds)
    assert list(map(type_of, first)) == list(map(type_of, second))
    if not any(map(_draws_anew, all_nodes(model.graph))):
        assert_same(first, second, rtol=0, atol=0)
    return second


def _draws_anew(node):
    is_random = re.match("Random|Bernoulli|Multinomial|Dropout", node.op_type)
    return is_random and all(attribute.name != "seed" for attribute in node.attribute)


def run_onnxruntime(model, feeds):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def run_op(op_type, opset, inputs, **options):
    """The list of outputs of one node on the engine."""
    return run_ours(*node_model(op_type, opset, inputs, **options))


def assert_same(actual, expected, *, rtol=1e-5, atol=1e-6):
    """Equal in shape, dtype and values (floats to a tolerance), through lists and dicts."""
    if isinstance(expected, list | tuple):
        assert len(actual) == len(expected)
        for ours, theirs in zip(actual, expected, strict=True):
            assert_same(ours, theirs, rtol=rtol, atol=atol)
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        ours, theirs = [actual[key] for key in expected], list(expected.values())
        np.testing.assert_allclose(ours, theirs, rtol=float(rtol), atol=atol)
    elif expected is None:
        assert actual is None
    else:
        assert isinstance(actual, np.ndarray)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if kind_of(expected.dtype) == "f":
            ours, theirs = actual.astype(np.float64), expected.astype(np.float64)
            np.testing.assert_allclose(ours, theirs, rtol=float(rtol), atol=atol)
        else:
            np.testing.assert_array_equal(actual, expected)


def assert_matches_onnxruntime(op_type, opset, inputs, *, rtol=1e-5, atol=1e-6, **options):
    """Run one node on both and compare. Returns our outputs."""
    model, feeds = node_model(op_type, opset, inputs, **options)
    ours = run_ours(model, feeds)
    assert_same(ours, run_onnxruntime(model, feeds), rtol=rtol, atol=atol)
    return ours


def text_model(graph, opset=21):
    """A model from the ONNX text of a graph and its functions, which are in the domain `my`."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "my" : 1]>'
    return onnx.parser.parse_model(f"{header} {graph}")


def sample(shape, dtype=np.float32, seed=0):
    """Repeatable values of both signs where the type has them. Integers are small, and so tie."""
    values = np.random.default_rng(seed).normal(0, 3, shape)
    if dtype is object:
        return np.array([f"{value:.1f}" for value in values.flat], object).reshape(shape)
    if dtype is bool:
        return np.asarray(values > 0)
    return np.asarray(abs(values) if np.dtype(dtype).kind == "u" else values).astype(dtype)


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


def case_data(case):
    """The model, feeds and expected outputs of a node case. Older onnx ships them as files."""
    model = case.model or onnx.load(Path(case.model_dir, "model.onnx"))

    def read(kind, position, value):
        field = value.type.WhichOneof("value").removesuffix("_type")
        data = Path(case.model_dir, "test_data_set_0", f"{kind}_{position}.pb").read_bytes()
        return getattr(onnx, f"{field.title()}Proto").FromString(data)

    if case.data_sets:
        inputs, outputs = case.data_sets[0]
    else:
        inputs = [read("input", *entry) for entry in enumerate(model.graph.input)]
        outputs = [read("output", *entry) for entry in enumerate(model.graph.output)]
    inputs, outputs = (
        [to_value(v) if isinstance(v, Message) else v for v in values]
        for values in (inputs, outputs)
    )
    return model, {info.name: v for info, v in zip(model.graph.input, inputs, strict=True)}, outputs
