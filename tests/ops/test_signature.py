import numpy as np
import pytest
from onnx import AttributeProto

import modelkit as mk
from modelkit.ops.schemas import AttributeSpec, Operator, Parameter, has_body
from modelkit.ops.signature import bind_types, check_inputs, check_required


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Relu(x, x)", "Relu takes 1 input (X), not 2"),
        ("y = Add(x)", "Add is missing the required input B; its inputs are A, B"),
        ("y, z = Relu(x)", "Relu has 1 output, not 2"),
        ("y = Concat(x)", "Concat is missing the required attribute axis (INT)"),
        ("y = Softmax<axs = 0>(x)", "Softmax has no attribute axs; did you mean axis?"),
        ("y = Softmax<axis = 0.5>(x)", "Softmax: attribute axis must be INT, not FLOAT"),
        ("y = Not(x)", "Not does not take float[2]: it takes bool"),
    ],
)
def test_check_and_the_engine_have_one_wording(nodes, message):
    model = mk.parse(f'<opset_import: ["" : 21]> g (float[2] x) => (float[2] y) {{ {nodes} }}')
    for attempt in (model.check, lambda: model.run({"x": np.ones(2, np.float32)})):
        with pytest.raises(mk.ModelkitError) as raised:
            attempt()
        assert message in str(raised.value)


def test_an_operator_needs_no_schema():
    x = Parameter("X", "T", frozenset({"tensor(float)", "tensor(double)"}))
    inputs = [x, x._replace(name="bias", optional=True)]
    attributes = {"heads": AttributeSpec(AttributeProto.INT, required=True)}
    operator = Operator("mine", "Fused", 1, inputs, [x._replace(name="Y")], attributes)
    assert not has_body(operator)
    assert bind_types(operator, [mk.float64[2], None], 1)[1][0].element == mk.float64.element
    with pytest.raises(mk.BuildError, match="missing the required input X"):
        check_inputs(operator, [])
    with pytest.raises(mk.BuildError, match="missing the required attribute heads"):
        check_required(operator, [])
