"""The signatures of onnxruntime's own ("contrib") operators that the engine runs.

onnx has no schemas for them. They are `Operator`s all the same, so one check serves every call.
"""

from __future__ import annotations

import re
from functools import cache
from typing import Any, NamedTuple

from onnx import AttributeProto, helper

from modelkit.errors import did_you_mean
from modelkit.ops.schemas import AttributeSpec, Operator, Parameter, find_operator
from modelkit.protos.versions import canonical_domain

MICROSOFT = "com.microsoft"

FUSED_ACTIVATIONS = {
    **dict.fromkeys(["HardSwish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"], 0),
    **dict.fromkeys(["Elu", "LeakyRelu", "ThresholdedRelu"], 1),
    **dict.fromkeys(["Clip", "HardSigmoid", "Selu"], 2),
}
"""What FusedConv and FusedGemm can apply, each with the number of its parameters."""

_KINDS = {
    int: AttributeProto.INT,
    float: AttributeProto.FLOAT,
    str: AttributeProto.STRING,
    list[int]: AttributeProto.INTS,
    list[float]: AttributeProto.FLOATS,
    list[str]: AttributeProto.STRINGS,
}


class _Signature(NamedTuple):
    inputs: str
    """Each is a name, then `?` if optional or `*` if variadic, then `:` and its type if not `T`."""
    outputs: str
    types: dict[str, str]
    """The element types that each type variable may be."""
    attributes: dict[str, Any]
    """For each its default, or its Python type if it has none. `!` marks a required one."""
    last_opset: int | None = None


_HALVES = "float float16 bfloat16"
_FLOATS = f"{_HALVES} double"
_BYTES = "uint8 int8"

_WINDOW = {"auto_pad": "NOTSET", "pads": list[int], "strides": list[int]}
_CONV = {**_WINDOW, "dilations": list[int], "group": 1, "kernel_shape": list[int]}
_POOL = {**_WINDOW, "ceil_mode": 0, "kernel_shape!": list[int]}
_GEMM = {"alpha": 1.0, "transA": 0, "transB": 0}
_NORM = {"axis": -1, "epsilon": 1e-5, "stash_type": 1}
_HEADS = {"mask_filter_value": -10000.0, "num_heads!": int, "scale": float, "unidirectional": 0}
_SELF_ATTENTION = {**_HEADS, "do_rotary": 0, "past_present_share_buffer": 0}

_SKIP_OUTPUTS = "output mean?:float inv_std_var?:float input_skip_bias_sum?"
_UNARY = "X X_scale:float X_zero_point? Y_scale:float Y_zero_point?"
_BINARY = _Signature(
    "A A_scale:float A_zero_point? B B_scale:float B_zero_point? C_scale:float C_zero_point?",
    "C",
    {"T": _BYTES},
    {},
)

# fmt: off
_DEFAULT_DOMAIN = {
    "ImageScaler": _Signature(
        "input", "output", {"T": "float float16 double"}, {"bias": list[float], "scale": 1.0},
        last_opset=9,
    ),
    "LayerNormalization": _Signature(
        "X Scale:V B?:V", "Y:V Mean?:U InvStdDev?:U",
        {"T": _FLOATS, "U": "float double", "V": _FLOATS}, _NORM, last_opset=16,
    ),
    "SimplifiedLayerNormalization": _Signature(
        "X scale:V", "Y:V inv_std_var?:U", {"T": _FLOATS, "U": "float double", "V": _FLOATS}, _NORM
    ),
}

_FUSED = {
    "BiasGelu": _Signature("A B", "C", {"T": _FLOATS}, {}),
    "EmbedLayerNormalization": _Signature(
        "input_ids:int32 segment_ids?:int32 word_embedding position_embedding segment_embedding? "
        "gamma beta mask?:int32 position_ids?:int32",
        "output mask_index?:int32 embedding_sum?",
        {"T": "float float16"}, {"epsilon": 1e-12, "mask_index_type": int},
    ),
    "FastGelu": _Signature("X bias?", "Y", {"T": _FLOATS}, {}),
    "FusedConv": _Signature(
        "X W B? Z?", "Y", {"T": "float float16 double"},
        {**_CONV, "activation": str, "activation_params": list[float]},
    ),
    "FusedGemm": _Signature(
        "A B C?", "Y", {"T": "float float16 double"},
        {**_GEMM, "beta": 1.0, "activation": str, "activation_alpha": float,
         "activation_beta": float, "activation_gamma": float},
    ),
    "FusedMatMul": _Signature(
        "A B", "Y", {"T": _FLOATS}, {**_GEMM, "transBatchA": 0, "transBatchB": 0}
    ),
    "Gelu": _Signature("X", "Y", {"T": _FLOATS}, {}),
    "QuickGelu": _Signature("X", "Y", {"T": _FLOATS}, {"alpha": 1.702}),
    "SkipLayerNormalization": _Signature(
        "input skip gamma beta? bias?", _SKIP_OUTPUTS, {"T": _HALVES}, {"epsilon": 1e-12}
    ),
    "SkipSimplifiedLayerNormalization": _Signature(
        "input skip gamma bias?", _SKIP_OUTPUTS, {"T": _HALVES}, {"epsilon": 1e-12}
    ),
    "Tokenizer": _Signature(
        "X", "Y", {"T": "string"},
        {"mark!": int, "mincharnum!": int, "pad_value!": str, "separators": list[str],
         "tokenexp": str},
    ),
}

_ATTENTION = {
    "Attention": _Signature(
        "input weights bias? mask_index?:int32 past? attention_bias? past_sequence_length?:int32",
        "output present?", {"T": _HALVES},
        {**_SELF_ATTENTION, "qkv_hidden_sizes": list[int], "rotary_embedding_dim": 0},
    ),
    "GroupQueryAttention": _Signature(
        "query key? value? past_key?:C past_value?:C seqlens_k:int32 total_sequence_length:int32 "
        "cos_cache? sin_cache? position_ids?:int64 attention_bias? head_sink? k_scale?:float "
        "v_scale?:float q_norm_weight? k_norm_weight? query_seqlens?:int32",
        "output present_key?:C present_value?:C output_qk?",
        {"T": _HALVES, "C": f"{_HALVES} {_BYTES} float8e4m3fn"},
        {"causal": 1, "do_rotary": 0, "k_norm_epsilon": float, "k_quant_type": "NONE",
         "kv_cache_bit_width": 0, "kv_num_heads!": int, "local_window_size": -1, "num_heads!": int,
         "q_norm_epsilon": float, "qk_norm_epsilon": 1e-6, "qk_output": 0, "rotary_interleaved": 0,
         "scale": float, "sliding_window_cache": 0, "smooth_softmax": -1, "softcap": 0.0,
         "v_quant_type": "NONE"},
    ),
    "MultiHeadAttention": _Signature(
        "query key? value? bias? key_padding_mask?:int32 attention_bias? past_key? past_value? "
        "past_sequence_length?:int32 cache_indirection?:int32",
        "output present_key? present_value? qk?:QK", {"T": _HALVES, "QK": _HALVES}, _HEADS,
    ),
    "QAttention": _Signature(
        "input:A weight:B bias input_scale weight_scale mask_index?:int32 input_zero_point?:A "
        "weight_zero_point?:B past?",
        "output present?", {"T": "float float16", "A": _BYTES, "B": _BYTES}, _SELF_ATTENTION,
    ),
    "RotaryEmbedding": _Signature(
        "input position_ids:int64 cos_cache sin_cache", "output", {"T": _HALVES},
        {"interleaved": 0, "is_packed_batching": 0, "num_heads": 0, "rotary_embedding_dim": 0,
         "scale": 1.0},
    ),
}

_QUANTIZED = {
    "DequantizeLinear": _Signature(
        "x:Q x_scale x_zero_point?:Q", "y",
        {"T": "float float16", "Q": f"{_BYTES} uint16 int16 int32 uint4 int4"}, {"axis": 1},
    ),
    "NhwcMaxPool": _Signature("x", "y", {"T": _BYTES}, {**_POOL, "dilations": list[int]}),
    "QGemm": _Signature(
        "A:A a_scale:float a_zero_point:A B:B b_scale:float b_zero_point:B C?:int32 "
        "y_scale?:float y_zero_point?:Z",
        "Y", {"A": _BYTES, "B": _BYTES, "Z": _BYTES, "T": f"float {_BYTES}"}, _GEMM,
    ),
    "QLinearAdd": _BINARY,
    "QLinearAveragePool": _Signature(
        "X x_scale:float x_zero_point? y_scale:float y_zero_point?", "Y", {"T": _BYTES},
        {**_POOL, "channels_last": 0, "count_include_pad": 0},
    ),
    "QLinearConcat": _Signature(
        "Y_scale:float Y_zero_point inputs*:V", "Y", {"T": _BYTES, "V": f"float {_BYTES}"},
        {"axis!": int},
    ),
    "QLinearConv": _Signature(
        "x:X x_scale:float x_zero_point:X w:W w_scale:float w_zero_point:W y_scale:float "
        "y_zero_point B?:int32",
        "y", {"T": _BYTES, "X": _BYTES, "W": _BYTES}, {**_CONV, "channels_last": 0},
    ),
    "QLinearGlobalAveragePool": _Signature(
        "X x_scale:float x_zero_point y_scale:float y_zero_point", "Y", {"T": _BYTES},
        {"channels_last": 0},
    ),
    "QLinearLeakyRelu": _Signature(_UNARY, "Y", {"T": _BYTES}, {"alpha": 0.01}),
    "QLinearMul": _BINARY,
    "QLinearReduceMean": _Signature(
        "data data_scale:float data_zero_point? reduced_scale:float reduced_zero_point?",
        "reduced", {"T": _BYTES}, {"axes!": list[int], "keepdims!": int},
    ),
    "QLinearSigmoid": _Signature(_UNARY, "Y", {"T": _BYTES}, {}),
    "QLinearSoftmax": _Signature(
        "X X_scale:float x_zero_point? y_scale:float y_zero_point", "Y", {"T": _BYTES},
        {"axis": -1, "opset!": int},
    ),
    "QLinearWhere": _Signature(
        "condition:bool X x_scale:float x_zero_point Y y_scale:float y_zero_point z_scale:float "
        "z_zero_point",
        "Z", {"T": _BYTES}, {},
    ),
    "QuantizeLinear": _Signature(
        "x y_scale y_zero_point?:Q", "y:Q",
        {"T": "float float16", "Q": f"{_BYTES} uint16 int16 uint4 int4"}, {"axis": 1},
    ),
}

_QUANTIZED_WEIGHTS = {
    "DynamicQuantizeLSTM": _Signature(
        "X W:Q R:Q B? sequence_lens?:int32 initial_h? initial_c? P? W_scale W_zero_point:Q "
        "R_scale R_zero_point:Q",
        "Y? Y_h? Y_c?", {"T": "float", "Q": _BYTES},
        {"activation_alpha": list[float], "activation_beta": list[float], "activations": list[str],
         "clip": float, "direction": "forward", "hidden_size": int, "input_forget": 0},
    ),
    "DynamicQuantizeMatMul": _Signature(
        "A B:Q b_scale b_zero_point?:Q bias?", "Y", {"T": "float", "Q": _BYTES}, {}
    ),
    "GatherBlockQuantized": _Signature(
        "data:Q indices:I scales zero_points?:Q", "output",
        {"T": _HALVES, "I": "int32 int64", "Q": "uint8 uint4 int4 float8e4m3fn float8e4m3fnuz "
         "float8e5m2 float8e5m2fnuz float4e2m1"},
        {"bits": 4, "block_size": 128, "gather_axis": 0, "quantize_axis": 1},
    ),
    "MatMulIntegerToFloat": _Signature(
        "A:A B:B a_scale b_scale a_zero_point?:A b_zero_point?:B bias?", "Y",
        {"T": "float float16", "A": _BYTES, "B": _BYTES}, {},
    ),
    "MatMulNBits": _Signature(
        "A B:uint8 scales zero_points?:Z g_idx?:int32 bias?", "Y",
        {"T": _HALVES, "Z": f"uint8 {_HALVES}"},
        {"K!": int, "N!": int, "accuracy_level": 0, "bits": 4, "block_size!": int,
         "weight_prepacked": 0},
    ),
    "QEmbedLayerNormalization": _Signature(
        "input_ids:int32 segment_ids?:int32 word_embedding_quant:Q position_embedding_quant:Q "
        "segment_embedding?:Q gamma_quant:Q beta_quant:Q mask?:int32 word_embedding_scale "
        "position_embedding_scale segment_embedding_scale? gamma_scale beta_scale "
        "word_embedding_zero_point:Q position_embedding_zero_point:Q "
        "segment_embedding_zero_point?:Q gamma_zero_point:Q beta_zero_point:Q",
        "layernorm_out mask_index_out:int32", {"T": "float", "Q": _BYTES}, {"epsilon": 1e-12},
    ),
}
# fmt: on

_SIGNATURES = {
    "": _DEFAULT_DOMAIN,
    MICROSOFT: _FUSED | _ATTENTION | _QUANTIZED | _QUANTIZED_WEIGHTS,
}


def known_operator(domain: str, name: str, opset: int) -> Operator | None:
    """The standard operator that is in force at an opset, or else onnxruntime's."""
    return find_operator(domain, name, opset) or find_contrib(domain, name, opset)


def find_contrib(domain: str, name: str, opset: int) -> Operator | None:
    """One of onnxruntime's operators, if it has a signature here and exists at an opset."""
    domain = canonical_domain(domain)
    signature = _SIGNATURES.get(domain, {}).get(name)
    if signature is None or not 1 <= opset <= (signature.last_opset or opset):
        return None
    return _operator(domain, name)


def contrib_names(domain: str) -> list[str]:
    """The operators of a domain that have signatures here."""
    return sorted(_SIGNATURES.get(domain, ()))


def contrib_hint(domain: str, name: str) -> str:
    """For an operator that was not found: which of these may be meant, if any."""
    if (signature := _SIGNATURES.get(domain, {}).get(name)) and signature.last_opset:
        return f"onnxruntime has it up to opset {signature.last_opset}"
    if domain in _SIGNATURES:
        for other, signatures in _SIGNATURES.items():
            if name in signatures:
                return f'did you mean domain="{other}"?'
    return did_you_mean(name, contrib_names(domain)).removeprefix("; ")


@cache
def _operator(domain: str, name: str) -> Operator:
    inputs, outputs, types, attributes, _ = _SIGNATURES[domain][name]
    return Operator(
        domain,
        name,
        1,
        [_parameter(word, types) for word in inputs.split()],
        [_parameter(word, types) for word in outputs.split()],
        {key.rstrip("!"): _attribute(key, value) for key, value in attributes.items()},
    )


def _parameter(word: str, types: dict[str, str]) -> Parameter:
    ((name, mark, variable),) = re.findall(r"^(\w+)([?*]?):?(\w*)$", word)
    variable = variable or "T"
    allowed = frozenset(f"tensor({element})" for element in types.get(variable, variable).split())
    variable = variable if variable in types else f"tensor({variable})"
    return Parameter(name, variable, allowed, mark == "?", mark == "*", homogeneous=mark != "*")


def _attribute(key: str, value: Any) -> AttributeSpec:
    if value in _KINDS:
        return AttributeSpec(_KINDS[value], required=key.endswith("!"))
    return AttributeSpec(_KINDS[type(value)], default=helper.make_attribute(key, value))
