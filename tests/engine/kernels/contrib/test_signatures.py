"""Each operator has a signature, a kernel and a rule, and the signature is onnxruntime's."""

import numpy as np
import pytest
from onnx import AttributeProto, defs
from onnxruntime.capi._pybind_state import get_all_operator_schema

import modelkit as mk
from modelkit.engine.registry import all_kernels
from modelkit.infer.call import RULES
from modelkit.ops.contrib import MICROSOFT, contrib_names, find_contrib
from modelkit.protos.nodes import attribute_value

KEYS = [(domain, name) for domain in ("", MICROSOFT) for name in contrib_names(domain)]
HEADER = '<ir_version: 8, opset_import: ["" : 14, "com.microsoft" : 1]>'


@pytest.fixture(scope="module")
def schemas():
    return {(s.domain, s.name): s for s in get_all_operator_schema() if s.since_version == 1}


def test_signatures_kernels_and_rules_go_together():
    mk.parse(f"{HEADER} g (float x) => (float y) {{ y = Neg(x) }}").check()
    unknown_to_onnx = {key for key in all_kernels() if not defs.has(key[1], key[0])}
    assert {key for key in unknown_to_onnx if key[0] == MICROSOFT} <= set(KEYS)
    assert set(KEYS) <= all_kernels().keys() & RULES.keys()


@pytest.mark.parametrize(("domain", "name"), KEYS)
def test_the_signature_is_that_of_onnxruntime(schemas, domain, name):
    """A later onnxruntime may add to it."""
    ours, theirs = find_contrib(domain, name, 1), schemas[domain, name]
    for parameters, formals in ((ours.inputs, theirs.inputs), (ours.outputs, theirs.outputs)):
        for parameter, formal in zip(parameters, formals[: len(parameters)], strict=True):
            assert parameter.name == formal.name
            assert parameter.optional == (formal.option.name == "Optional")
            assert parameter.allowed <= set(formal.types)
    for key, spec in ours.attributes.items():
        formal = theirs.attributes[key]
        assert (spec.kind, spec.required) == (formal.type.value, formal.required)
        if (default := AttributeProto.FromString(formal._default_value)).type:
            assert attribute_value(spec.default) == attribute_value(default)


def test_named_sizes_go_through_a_layer():
    model = mk.parse(f"""{HEADER}
    layer (float[B,S,64] x, float[B,2,P,8] k, float[B,2,P,8] v, int64[B,T] mask, int32[B] last,
           float[64] gain, float[64,96] w) => (y, total, keys) <int64 one = {{1}}> {{
        sizes = Shape(mask)  length = Gather(sizes, one)  narrow = Cast<to = 6>(length)
        h = SimplifiedLayerNormalization(x, gain)
        qkv = com.microsoft.FusedMatMul(h, w)
        a, keys, values = com.microsoft.GroupQueryAttention<num_heads = 8, kv_num_heads = 2>(
            qkv, "", "", k, v, last, narrow)
        y, "", "", total = com.microsoft.SkipSimplifiedLayerNormalization(a, x, gain)
    }}""").infer_types()
    model.check()
    assert model.outputs["y"] == model.outputs["total"] == mk.float32["B", "S", 64]
    assert model.outputs["keys"] == mk.float32["B", 2, "max(P, T)", 8]


@pytest.mark.parametrize("name", ["LayerNormalization", "SimplifiedLayerNormalization"])
def test_check_still_finds_other_faults_beside_the_default_domain(name):
    text = f"""<ir_version: 8, opset_import: ["" : 14]>
    g (float[2] x) => (float[2] y) {{ y = my.F(x) }}
    <domain: "my", opset_import: ["" : 14]> F (p) => (q) {{ q = {name}(p, p) }}"""
    with pytest.raises(mk.CheckError, match="no opset import"):
        mk.parse(text).check()
    model = mk.parse(text.replace("14]>", '14, "my" : 1]>', 1))
    model.check()
    assert model.run({"x": [1, -1]})["y"] == pytest.approx([1, 1], abs=1e-4)


def test_a_kernel_of_the_user_is_not_held_to_the_signature():
    model = mk.parse(
        f"{HEADER} g (int64 x) => (int64 y) {{ y = com.microsoft.QuickGelu<n = 2>(x) }}"
    )
    kernels = {(MICROSOFT, "QuickGelu"): lambda x, **attributes: x * np.sum([*attributes.values()])}
    assert mk.Session(model, kernels=kernels).run(None, {"x": 3}) == [6]
