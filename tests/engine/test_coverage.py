import inspect
import re

import numpy as np
import onnx
import pytest
from onnx import defs, helper

from modelkit.engine.registry import find_kernel
from modelkit.errors import RunError
from modelkit.protos.versions import NEWEST_OPSETS
from tests.support.engine import OUTDATED_CASES, case_data, session
from tests.support.node_cases import node_cases
from tools import operator_coverage

SCHEMAS = [s for s in defs.get_all_schemas_with_history() if s.domain in NEWEST_OPSETS]


def kernel_of(schema):
    return find_kernel(schema.domain, schema.name, schema.since_version)


def test_every_schema_has_a_kernel_or_a_body():
    uncovered = [
        schema.name
        for schema in SCHEMAS
        if not (kernel_of(schema) or schema.has_function or schema.has_context_dependent_function)
    ]
    assert uncovered == ["Gradient"]


def test_gradient_is_refused_by_name():
    domain = "ai.onnx.preview.training"
    node = helper.make_node("Gradient", ["x"], ["dx"], domain=domain, xs=["x"], y="x")
    graph = helper.make_graph([node], "g", [onnx.ValueInfoProto(name="x")], [])
    with pytest.raises(RunError, match="Gradient: it has no kernel"):
        session(helper.make_model(graph, opset_imports=[helper.make_opsetid(domain, 1)]))


def test_kernels_take_every_attribute_and_input_of_every_version():
    for schema in filter(kernel_of, SCHEMAS):
        kernel, label = kernel_of(schema), f"{schema.name}-{schema.since_version}"
        attributes = set(schema.attributes) - {"consumed_inputs"}
        if isinstance(kernel.function, np.ufunc):
            assert (kernel.function.nin, attributes) == (len(schema.inputs), set()), label
            continue
        parameters = inspect.signature(kernel.function).parameters.values()
        assert attributes <= {p.name for p in parameters if p.kind == p.KEYWORD_ONLY}, label
        if not kernel.is_factory:
            by_position = inspect.Signature([p for p in parameters if p.kind != p.KEYWORD_ONLY])
            by_position.bind(*schema.inputs)
            by_position.bind(*[None] * schema.min_input)


def test_fresh_kernels_share_no_memory_with_their_inputs():
    """A plan overwrites such results, so a wrong mark would corrupt other values."""
    seen = set()

    def watch(event):
        node = event.node
        kernel = find_kernel(node.domain, node.op_type, event.opsets[node.domain])
        if kernel and kernel.fresh:
            seen.add(node.op_type)
            arrays = [value for value in event.inputs if isinstance(value, np.ndarray)]
            for result in filter(lambda value: isinstance(value, np.ndarray), event.outputs):
                assert not any(np.may_share_memory(result, x) for x in arrays), node.op_type
                arrays.append(result)

    for name, case in node_cases().items():
        if "expanded" not in name and not any(re.match(old, name) for old in OUTDATED_CASES):
            model, feeds, _ = case_data(case)
            session(model).run(None, feeds, watch=watch)
    assert {"Add", "Conv", "Gather"} <= seen


def test_the_coverage_page_is_fresh():
    text = operator_coverage.PATH.read_text()
    written_for = re.search(r"for onnx (\S+)\.", text)[1]
    if written_for != onnx.__version__:
        pytest.skip(f"the page lists the operators of onnx {written_for}")
    assert text == operator_coverage.page(), "run python tools/operator_coverage.py"
