"""The builder reaches every operator: onnx's node cases, opened and rebuilt."""

import re

import onnx

import modelkit as mk
from modelkit.infer.facts import merge
from modelkit.protos.types import UNKNOWN, from_proto
from tests.support.building import look_at_everything
from tests.support.engine import case_data, is_invalid_case
from tests.support.node_cases import node_cases

NAMESPACES = {
    "ai.onnx.ml": "ml",
    "ai.onnx.preview": "preview",
    "ai.onnx.preview.training": "training",
}


def rebuild(model):
    """The values of a model's outputs, made again through `op.*` with nothing declared."""
    g = mk.Graph("again", opset={entry.domain: entry.version for entry in model.opset_import})
    values = {"": None} | {v.name: g.input(v.name, v.type) for v in model.graph.input}
    values |= {t.name: g.initializer(t.name, t) for t in model.graph.initializer}
    for node in model.graph.node:
        operators = getattr(g.op, NAMESPACES[node.domain]) if node.domain in NAMESPACES else g.op
        results = getattr(operators, node.op_type)(
            *(values[name] for name in node.input),
            outputs=len(node.output),
            **{a.name: onnx.helper.get_attribute_value(a) for a in node.attribute},
        )
        results = results if isinstance(results, tuple) else [results]
        values |= {n: v.named(n) for n, v in zip(node.output, results, strict=True) if n}
    return g, [values[value.name] for value in model.graph.output]


def failures(check, excluded=()):
    found = {}
    for name, case in node_cases().items():
        if any(re.match(pattern, f"{name}_cpu") for pattern in excluded):
            continue
        try:
            check(*case_data(case)[:2])
        except Exception as error:
            found[name] = repr(error)[:300]
    return found


def test_every_case_is_rebuilt_with_the_right_output_types():
    def check(model, _):
        g, outputs = rebuild(model)
        for value, declared in zip(outputs, model.graph.output, strict=True):
            assert value.type is not UNKNOWN
            assert merge(value.type, from_proto(declared.type)), (value.type, declared.type)
            g.output(declared.name, value)
        g.build().check()

    assert set(failures(check)) == set(filter(is_invalid_case, node_cases()))


def test_every_case_is_kept_exactly_by_from_model():
    def check(model, _):
        g = mk.Graph.from_model(model)
        look_at_everything(g)
        built = g.build()
        assert mk.diff(model, built) == []
        assert built.proto.SerializeToString() == model.SerializeToString()

    assert failures(check) == {}
