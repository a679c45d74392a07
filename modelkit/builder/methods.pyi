# Generated from onnx 1.24.0 by tools/operator_stub.py. Do not edit.
# ruff: noqa: E501
# fmt: off
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias, overload

from numpy.typing import NDArray

from modelkit.builder.value import Value

_In: TypeAlias = Any
_Ints: TypeAlias = Sequence[Any] | int | Value | NDArray[Any]
_Floats: TypeAlias = Sequence[float] | Any
_Strings: TypeAlias = Sequence[str] | Any
_Metadata: TypeAlias = Mapping[str, str]
_Values: TypeAlias = tuple[Value, ...]

def _Abs(X: _In, *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Abs.html"""
def _Acos(input: _In, *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Acos.html"""
def _Acosh(input: _In, *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Acosh.html"""
def _Add(A: _In, B: _In = ..., *, axis: int = ..., broadcast: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Add.html"""
def _AffineGrid(theta: _In, size: _In = ..., *, align_corners: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__AffineGrid.html"""
def _And(A: _In, B: _In = ..., *, axis: int = ..., broadcast: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__And.html"""
def _ArgMax(data: _In, *, axis: int = ..., keepdims: int = ..., select_last_index: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__ArgMax.html"""
def _ArgMin(data: _In, *, axis: int = ..., keepdims: int = ..., select_last_index: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__ArgMin.html"""
def _Asin(input: _In, *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Asin.html"""
def _Asinh(input: _In, *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Asinh.html"""
def _Atan(input: _In, *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Atan.html"""
def _Atanh(input: _In, *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Atanh.html"""
@overload
def _Attention(Q: _In, K: _In = ..., V: _In = ..., attn_mask: _In = ..., past_key: _In = ..., past_value: _In = ..., nonpad_kv_seqlen: _In = ..., *, is_causal: int = ..., kv_num_heads: int = ..., left_window_size: int = ..., q_num_heads: int = ..., qk_matmul_output_mode: int = ..., right_window_size: int = ..., scale: float = ..., softcap: float = ..., softmax_precision: Any = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Attention.html"""
@overload
def _Attention(Q: _In, K: _In = ..., V: _In = ..., attn_mask: _In = ..., past_key: _In = ..., past_value: _In = ..., nonpad_kv_seqlen: _In = ..., *, is_causal: int = ..., kv_num_heads: int = ..., left_window_size: int = ..., q_num_heads: int = ..., qk_matmul_output_mode: int = ..., right_window_size: int = ..., scale: float = ..., softcap: float = ..., softmax_precision: Any = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[2, 3, 4]) -> _Values:
    """https://onnx.ai/onnx/operators/onnx__Attention.html"""
@overload
def _Attention(Q: _In, K: _In = ..., V: _In = ..., attn_mask: _In = ..., past_key: _In = ..., past_value: _In = ..., nonpad_kv_seqlen: _In = ..., *, is_causal: int = ..., kv_num_heads: int = ..., left_window_size: int = ..., q_num_heads: int = ..., qk_matmul_output_mode: int = ..., right_window_size: int = ..., scale: float = ..., softcap: float = ..., softmax_precision: Any = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: list[str]) -> Any:
    """https://onnx.ai/onnx/operators/onnx__Attention.html"""
def _AveragePool(X: _In, *, auto_pad: str = ..., ceil_mode: int = ..., count_include_pad: int = ..., dilations: _Ints = ..., kernel_shape: _Ints = ..., pads: _Ints = ..., strides: _Ints = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__AveragePool.html"""
def _BatchNormalization(X: _In, scale: _In = ..., B: _In = ..., input_mean: _In = ..., input_var: _In = ..., *, epsilon: float = ..., is_test: int = ..., mean: _In = ..., momentum: float = ..., spatial: int = ..., training_mode: int = ..., var: _In = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: int | list[str] = ...) -> Any:
    """https://onnx.ai/onnx/operators/onnx__BatchNormalization.html"""
def _Bernoulli(input: _In, *, dtype: Any = ..., seed: float = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Bernoulli.html"""
def _BitCast(input: _In, *, to: Any = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__BitCast.html"""
def _BitShift(X: _In, Y: _In = ..., *, direction: str = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__BitShift.html"""
def _BitwiseAnd(A: _In, B: _In = ..., *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__BitwiseAnd.html"""
def _BitwiseNot(X: _In, *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__BitwiseNot.html"""
def _BitwiseOr(A: _In, B: _In = ..., *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__BitwiseOr.html"""
def _BitwiseXor(A: _In, B: _In = ..., *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__BitwiseXor.html"""
def _BlackmanWindow(size: _In, *, output_datatype: Any = ..., periodic: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__BlackmanWindow.html"""
def _Cast(input: _In, *, round_mode: str = ..., saturate: int = ..., to: Any = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Cast.html"""
def _CastLike(input: _In, target_type: _In = ..., *, round_mode: str = ..., saturate: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__CastLike.html"""
def _CausalConvWithState(input: _In, weight: _In = ..., bias: _In = ..., past_state: _In = ..., *, activation: str = ..., dilation: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: int = ...) -> _Values:
    """https://onnx.ai/onnx/operators/onnx__CausalConvWithState.html"""
def _Ceil(X: _In, *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Ceil.html"""
def _Celu(X: _In, *, alpha: float = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Celu.html"""
def _CenterCropPad(input_data: _In, shape: _In = ..., *, axes: _Ints = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__CenterCropPad.html"""
def _Clip(input: _In, min: _In = ..., max: _In = ..., *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Clip.html"""
def _Col2Im(input: _In, image_shape: _In = ..., block_shape: _In = ..., *, dilations: _Ints = ..., pads: _Ints = ..., strides: _Ints = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Col2Im.html"""
def _Compress(input: _In, condition: _In = ..., *, axis: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Compress.html"""
def _Concat(*inputs: _In, axis: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Concat.html"""
def _ConcatFromSequence(input_sequence: _In, *, axis: int = ..., new_axis: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__ConcatFromSequence.html"""
def _Constant(*, sparse_value: Any = ..., value: Any = ..., value_float: float = ..., value_floats: _Floats = ..., value_int: int = ..., value_ints: _Ints = ..., value_string: str = ..., value_strings: _Strings = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Constant.html"""
def _ConstantOfShape(input: _In, *, value: Any = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__ConstantOfShape.html"""
def _Conv(X: _In, W: _In = ..., B: _In = ..., *, auto_pad: str = ..., dilations: _Ints = ..., group: int = ..., kernel_shape: _Ints = ..., pads: _Ints = ..., strides: _Ints = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Conv.html"""
def _ConvInteger(x: _In, w: _In = ..., x_zero_point: _In = ..., w_zero_point: _In = ..., *, auto_pad: str = ..., dilations: _Ints = ..., group: int = ..., kernel_shape: _Ints = ..., pads: _Ints = ..., strides: _Ints = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__ConvInteger.html"""
def _ConvTranspose(X: _In, W: _In = ..., B: _In = ..., *, auto_pad: str = ..., dilations: _Ints = ..., group: int = ..., kernel_shape: _Ints = ..., output_padding: _Ints = ..., output_shape: _Ints = ..., pads: _Ints = ..., strides: _Ints = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__ConvTranspose.html"""
def _Cos(input: _In, *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Cos.html"""
def _Cosh(input: _In, *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Cosh.html"""
def _CumProd(x: _In, axis: _In = ..., *, exclusive: int = ..., reverse: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__CumProd.html"""
def _CumSum(x: _In, axis: _In = ..., *, exclusive: int = ..., reverse: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__CumSum.html"""
def _DFT(input: _In, dft_length: _In = ..., axis: _In = ..., *, inverse: int = ..., onesided: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__DFT.html"""
def _DeformConv(X: _In, W: _In = ..., offset: _In = ..., B: _In = ..., mask: _In = ..., *, dilations: _Ints = ..., group: int = ..., kernel_shape: _Ints = ..., offset_group: int = ..., pads: _Ints = ..., strides: _Ints = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__DeformConv.html"""
def _DepthToSpace(input: _In, *, blocksize: int = ..., mode: str = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__DepthToSpace.html"""
def _DequantizeLinear(x: _In, x_scale: _In = ..., x_zero_point: _In = ..., *, axis: int = ..., block_size: int = ..., output_dtype: Any = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__DequantizeLinear.html"""
def _DequantizePacked(x: _In, *, format: str = ..., output_dtype: Any = ..., shape: _Ints = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__DequantizePacked.html"""
def _Det(X: _In, *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Det.html"""
def _Div(A: _In, B: _In = ..., *, axis: int = ..., broadcast: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Div.html"""
@overload
def _Dropout(data: _In, ratio: _In = ..., training_mode: _In = ..., *, is_test: int = ..., seed: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Dropout.html"""
@overload
def _Dropout(data: _In, ratio: _In = ..., training_mode: _In = ..., *, is_test: int = ..., seed: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[2]) -> _Values:
    """https://onnx.ai/onnx/operators/onnx__Dropout.html"""
@overload
def _Dropout(data: _In, ratio: _In = ..., training_mode: _In = ..., *, is_test: int = ..., seed: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: list[str]) -> Any:
    """https://onnx.ai/onnx/operators/onnx__Dropout.html"""
def _DynamicQuantizeLinear(x: _In, *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: int = ...) -> _Values:
    """https://onnx.ai/onnx/operators/onnx__DynamicQuantizeLinear.html"""
def _Einsum(*Inputs: _In, equation: str = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Einsum.html"""
def _Elu(X: _In, *, alpha: float = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Elu.html"""
def _Equal(A: _In, B: _In = ..., *, axis: int = ..., broadcast: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Equal.html"""
def _Erf(input: _In, *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Erf.html"""
def _Exp(input: _In, *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Exp.html"""
def _Expand(input: _In, shape: _In = ..., *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Expand.html"""
def _Expm1(input: _In, *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Expm1.html"""
def _EyeLike(input: _In, *, dtype: Any = ..., k: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__EyeLike.html"""
def _Flatten(input: _In, *, axis: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Flatten.html"""
def _Floor(X: _In, *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Floor.html"""
@overload
def _GRU(X: _In, W: _In = ..., R: _In = ..., B: _In = ..., sequence_lens: _In = ..., initial_h: _In = ..., *, activation_alpha: _Floats = ..., activation_beta: _Floats = ..., activations: _Strings = ..., clip: float = ..., direction: str = ..., hidden_size: int = ..., layout: int = ..., linear_before_reset: int = ..., output_sequence: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__GRU.html"""
@overload
def _GRU(X: _In, W: _In = ..., R: _In = ..., B: _In = ..., sequence_lens: _In = ..., initial_h: _In = ..., *, activation_alpha: _Floats = ..., activation_beta: _Floats = ..., activations: _Strings = ..., clip: float = ..., direction: str = ..., hidden_size: int = ..., layout: int = ..., linear_before_reset: int = ..., output_sequence: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[2]) -> _Values:
    """https://onnx.ai/onnx/operators/onnx__GRU.html"""
@overload
def _GRU(X: _In, W: _In = ..., R: _In = ..., B: _In = ..., sequence_lens: _In = ..., initial_h: _In = ..., *, activation_alpha: _Floats = ..., activation_beta: _Floats = ..., activations: _Strings = ..., clip: float = ..., direction: str = ..., hidden_size: int = ..., layout: int = ..., linear_before_reset: int = ..., output_sequence: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: list[str]) -> Any:
    """https://onnx.ai/onnx/operators/onnx__GRU.html"""
def _Gather(data: _In, indices: _In = ..., *, axis: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Gather.html"""
def _GatherElements(data: _In, indices: _In = ..., *, axis: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__GatherElements.html"""
def _GatherND(data: _In, indices: _In = ..., *, batch_dims: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__GatherND.html"""
def _GeGLU(A: _In, B: _In = ..., *, approximate: str = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__GeGLU.html"""
def _Gelu(X: _In, *, approximate: str = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Gelu.html"""
def _Gemm(A: _In, B: _In = ..., C: _In = ..., *, alpha: float = ..., beta: float = ..., broadcast: int = ..., transA: int = ..., transB: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Gemm.html"""
def _GlobalAveragePool(X: _In, *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__GlobalAveragePool.html"""
def _GlobalLpPool(X: _In, *, p: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__GlobalLpPool.html"""
def _GlobalMaxPool(X: _In, *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__GlobalMaxPool.html"""
def _Greater(A: _In, B: _In = ..., *, axis: int = ..., broadcast: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Greater.html"""
def _GreaterOrEqual(A: _In, B: _In = ..., *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__GreaterOrEqual.html"""
def _GridSample(X: _In, grid: _In = ..., *, align_corners: int = ..., mode: str = ..., padding_mode: str = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__GridSample.html"""
def _GroupNormalization(X: _In, scale: _In = ..., bias: _In = ..., *, epsilon: float = ..., num_groups: int = ..., stash_type: Any = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__GroupNormalization.html"""
def _GroupedMatMul(input: _In, weights: _In = ..., group_indices: _In = ..., bias: _In = ..., *, transB: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__GroupedMatMul.html"""
def _HammingWindow(size: _In, *, alpha: float = ..., beta: float = ..., output_datatype: Any = ..., periodic: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__HammingWindow.html"""
def _HannWindow(size: _In, *, output_datatype: Any = ..., periodic: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__HannWindow.html"""
def _HardSigmoid(X: _In, *, alpha: float = ..., beta: float = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__HardSigmoid.html"""
def _HardSwish(X: _In, *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__HardSwish.html"""
def _Hardmax(input: _In, *, axis: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Hardmax.html"""
def _Identity(input: _In, *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Identity.html"""
def _If(cond: _In, *, else_branch: Any = ..., then_branch: Any = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: int | list[str] = ...) -> Any:
    """https://onnx.ai/onnx/operators/onnx__If.html"""
def _ImageDecoder(encoded_stream: _In, *, pixel_format: str = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__ImageDecoder.html"""
def _InstanceNormalization(input: _In, scale: _In = ..., B: _In = ..., *, epsilon: float = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__InstanceNormalization.html"""
def _IsInf(X: _In, *, detect_negative: int = ..., detect_positive: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__IsInf.html"""
def _IsNaN(X: _In, *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__IsNaN.html"""
def _LRN(X: _In, *, alpha: float = ..., beta: float = ..., bias: float = ..., size: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__LRN.html"""
@overload
def _LSTM(X: _In, W: _In = ..., R: _In = ..., B: _In = ..., sequence_lens: _In = ..., initial_h: _In = ..., initial_c: _In = ..., P: _In = ..., *, activation_alpha: _Floats = ..., activation_beta: _Floats = ..., activations: _Strings = ..., clip: float = ..., direction: str = ..., hidden_size: int = ..., input_forget: int = ..., layout: int = ..., output_sequence: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__LSTM.html"""
@overload
def _LSTM(X: _In, W: _In = ..., R: _In = ..., B: _In = ..., sequence_lens: _In = ..., initial_h: _In = ..., initial_c: _In = ..., P: _In = ..., *, activation_alpha: _Floats = ..., activation_beta: _Floats = ..., activations: _Strings = ..., clip: float = ..., direction: str = ..., hidden_size: int = ..., input_forget: int = ..., layout: int = ..., output_sequence: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[2, 3]) -> _Values:
    """https://onnx.ai/onnx/operators/onnx__LSTM.html"""
@overload
def _LSTM(X: _In, W: _In = ..., R: _In = ..., B: _In = ..., sequence_lens: _In = ..., initial_h: _In = ..., initial_c: _In = ..., P: _In = ..., *, activation_alpha: _Floats = ..., activation_beta: _Floats = ..., activations: _Strings = ..., clip: float = ..., direction: str = ..., hidden_size: int = ..., input_forget: int = ..., layout: int = ..., output_sequence: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: list[str]) -> Any:
    """https://onnx.ai/onnx/operators/onnx__LSTM.html"""
@overload
def _LayerNormalization(X: _In, Scale: _In = ..., B: _In = ..., *, axis: int = ..., epsilon: float = ..., stash_type: Any = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__LayerNormalization.html"""
@overload
def _LayerNormalization(X: _In, Scale: _In = ..., B: _In = ..., *, axis: int = ..., epsilon: float = ..., stash_type: Any = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[2, 3]) -> _Values:
    """https://onnx.ai/onnx/operators/onnx__LayerNormalization.html"""
@overload
def _LayerNormalization(X: _In, Scale: _In = ..., B: _In = ..., *, axis: int = ..., epsilon: float = ..., stash_type: Any = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: list[str]) -> Any:
    """https://onnx.ai/onnx/operators/onnx__LayerNormalization.html"""
def _LeakyRelu(X: _In, *, alpha: float = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__LeakyRelu.html"""
def _Less(A: _In, B: _In = ..., *, axis: int = ..., broadcast: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Less.html"""
def _LessOrEqual(A: _In, B: _In = ..., *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__LessOrEqual.html"""
def _LinearAttention(query: _In, key: _In = ..., value: _In = ..., past_state: _In = ..., decay: _In = ..., beta: _In = ..., *, chunk_size: int = ..., kv_num_heads: int = ..., q_num_heads: int = ..., scale: float = ..., update_rule: str = ..., v_num_heads: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: int = ...) -> _Values:
    """https://onnx.ai/onnx/operators/onnx__LinearAttention.html"""
def _Log(input: _In, *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Log.html"""
def _Log1p(input: _In, *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Log1p.html"""
def _LogCumSumExp(X: _In, *, axis: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__LogCumSumExp.html"""
def _LogSoftmax(input: _In, *, axis: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__LogSoftmax.html"""
def _Loop(M: _In = ..., cond: _In = ..., *v_initial: _In, body: Any = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: int | list[str] = ...) -> Any:
    """https://onnx.ai/onnx/operators/onnx__Loop.html"""
def _LpNormalization(input: _In, *, axis: int = ..., p: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__LpNormalization.html"""
def _LpPool(X: _In, *, auto_pad: str = ..., ceil_mode: int = ..., dilations: _Ints = ..., kernel_shape: _Ints = ..., p: int = ..., pads: _Ints = ..., strides: _Ints = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__LpPool.html"""
def _MatMul(A: _In, B: _In = ..., *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__MatMul.html"""
def _MatMulInteger(A: _In, B: _In = ..., a_zero_point: _In = ..., b_zero_point: _In = ..., *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__MatMulInteger.html"""
def _Max(*data_0: _In, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Max.html"""
@overload
def _MaxPool(X: _In, *, auto_pad: str = ..., ceil_mode: int = ..., dilations: _Ints = ..., kernel_shape: _Ints = ..., pads: _Ints = ..., storage_order: int = ..., strides: _Ints = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__MaxPool.html"""
@overload
def _MaxPool(X: _In, *, auto_pad: str = ..., ceil_mode: int = ..., dilations: _Ints = ..., kernel_shape: _Ints = ..., pads: _Ints = ..., storage_order: int = ..., strides: _Ints = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[2]) -> _Values:
    """https://onnx.ai/onnx/operators/onnx__MaxPool.html"""
@overload
def _MaxPool(X: _In, *, auto_pad: str = ..., ceil_mode: int = ..., dilations: _Ints = ..., kernel_shape: _Ints = ..., pads: _Ints = ..., storage_order: int = ..., strides: _Ints = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: list[str]) -> Any:
    """https://onnx.ai/onnx/operators/onnx__MaxPool.html"""
def _MaxRoiPool(X: _In, rois: _In = ..., *, pooled_shape: _Ints = ..., spatial_scale: float = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__MaxRoiPool.html"""
def _MaxUnpool(X: _In, I: _In = ..., output_shape: _In = ..., *, kernel_shape: _Ints = ..., pads: _Ints = ..., strides: _Ints = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__MaxUnpool.html"""
def _Mean(*data_0: _In, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Mean.html"""
def _MeanVarianceNormalization(X: _In, *, axes: _Ints = ..., epsilon: float = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__MeanVarianceNormalization.html"""
def _MelWeightMatrix(num_mel_bins: _In, dft_length: _In = ..., sample_rate: _In = ..., lower_edge_hertz: _In = ..., upper_edge_hertz: _In = ..., *, output_datatype: Any = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__MelWeightMatrix.html"""
def _Min(*data_0: _In, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Min.html"""
def _Mish(X: _In, *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Mish.html"""
def _Mod(A: _In, B: _In = ..., *, fmod: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Mod.html"""
def _Mul(A: _In, B: _In = ..., *, axis: int = ..., broadcast: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Mul.html"""
def _Multinomial(input: _In, *, dtype: Any = ..., sample_size: int = ..., seed: float = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Multinomial.html"""
def _Neg(X: _In, *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Neg.html"""
def _NegativeLogLikelihoodLoss(input: _In, target: _In = ..., weight: _In = ..., *, ignore_index: int = ..., reduction: str = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__NegativeLogLikelihoodLoss.html"""
def _NonMaxSuppression(boxes: _In, scores: _In = ..., max_output_boxes_per_class: _In = ..., iou_threshold: _In = ..., score_threshold: _In = ..., *, center_point_box: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__NonMaxSuppression.html"""
def _NonZero(X: _In, *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__NonZero.html"""
def _Not(X: _In, *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Not.html"""
def _OneHot(indices: _In, depth: _In = ..., values: _In = ..., *, axis: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__OneHot.html"""
def _Optional(input: _In = ..., *, type: Any = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Optional.html"""
def _OptionalGetElement(input: _In, *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__OptionalGetElement.html"""
def _OptionalHasElement(input: _In = ..., *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__OptionalHasElement.html"""
def _Or(A: _In, B: _In = ..., *, axis: int = ..., broadcast: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Or.html"""
def _PRelu(X: _In, slope: _In = ..., *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__PRelu.html"""
def _Pack(X: _In, *, axis: int = ..., bits: int = ..., group_size: int = ..., output_type: int = ..., radix: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Pack.html"""
def _Pad(data: _In, pads: _In = ..., constant_value: _In = ..., axes: _In = ..., *, mode: str = ..., paddings: _Ints = ..., value: float = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Pad.html"""
def _Pow(X: _In, Y: _In = ..., *, axis: int = ..., broadcast: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Pow.html"""
def _QLinearConv(x: _In, x_scale: _In = ..., x_zero_point: _In = ..., w: _In = ..., w_scale: _In = ..., w_zero_point: _In = ..., y_scale: _In = ..., y_zero_point: _In = ..., B: _In = ..., *, auto_pad: str = ..., dilations: _Ints = ..., group: int = ..., kernel_shape: _Ints = ..., pads: _Ints = ..., strides: _Ints = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__QLinearConv.html"""
def _QLinearMatMul(a: _In, a_scale: _In = ..., a_zero_point: _In = ..., b: _In = ..., b_scale: _In = ..., b_zero_point: _In = ..., y_scale: _In = ..., y_zero_point: _In = ..., *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__QLinearMatMul.html"""
def _QuantizeLinear(x: _In, y_scale: _In = ..., y_zero_point: _In = ..., *, axis: int = ..., block_size: int = ..., output_dtype: Any = ..., precision: Any = ..., saturate: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__QuantizeLinear.html"""
def _RMSNormalization(X: _In, scale: _In = ..., *, axis: int = ..., epsilon: float = ..., stash_type: Any = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__RMSNormalization.html"""
@overload
def _RNN(X: _In, W: _In = ..., R: _In = ..., B: _In = ..., sequence_lens: _In = ..., initial_h: _In = ..., *, activation_alpha: _Floats = ..., activation_beta: _Floats = ..., activations: _Strings = ..., clip: float = ..., direction: str = ..., hidden_size: int = ..., layout: int = ..., output_sequence: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__RNN.html"""
@overload
def _RNN(X: _In, W: _In = ..., R: _In = ..., B: _In = ..., sequence_lens: _In = ..., initial_h: _In = ..., *, activation_alpha: _Floats = ..., activation_beta: _Floats = ..., activations: _Strings = ..., clip: float = ..., direction: str = ..., hidden_size: int = ..., layout: int = ..., output_sequence: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[2]) -> _Values:
    """https://onnx.ai/onnx/operators/onnx__RNN.html"""
@overload
def _RNN(X: _In, W: _In = ..., R: _In = ..., B: _In = ..., sequence_lens: _In = ..., initial_h: _In = ..., *, activation_alpha: _Floats = ..., activation_beta: _Floats = ..., activations: _Strings = ..., clip: float = ..., direction: str = ..., hidden_size: int = ..., layout: int = ..., output_sequence: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: list[str]) -> Any:
    """https://onnx.ai/onnx/operators/onnx__RNN.html"""
def _RandomNormal(*, dtype: Any = ..., mean: float = ..., scale: float = ..., seed: float = ..., shape: _Ints = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__RandomNormal.html"""
def _RandomNormalLike(input: _In, *, dtype: Any = ..., mean: float = ..., scale: float = ..., seed: float = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__RandomNormalLike.html"""
def _RandomUniform(*, dtype: Any = ..., high: float = ..., low: float = ..., seed: float = ..., shape: _Ints = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__RandomUniform.html"""
def _RandomUniformLike(input: _In, *, dtype: Any = ..., high: float = ..., low: float = ..., seed: float = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__RandomUniformLike.html"""
def _Range(start: _In, limit: _In = ..., delta: _In = ..., *, stash_type: Any = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Range.html"""
def _Reciprocal(X: _In, *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Reciprocal.html"""
def _ReduceL1(data: _In, axes: _In = ..., *, keepdims: int = ..., noop_with_empty_axes: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__ReduceL1.html"""
def _ReduceL2(data: _In, axes: _In = ..., *, keepdims: int = ..., noop_with_empty_axes: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__ReduceL2.html"""
def _ReduceLogSum(data: _In, axes: _In = ..., *, keepdims: int = ..., noop_with_empty_axes: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__ReduceLogSum.html"""
def _ReduceLogSumExp(data: _In, axes: _In = ..., *, keepdims: int = ..., noop_with_empty_axes: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__ReduceLogSumExp.html"""
def _ReduceMax(data: _In, axes: _In = ..., *, keepdims: int = ..., noop_with_empty_axes: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__ReduceMax.html"""
def _ReduceMean(data: _In, axes: _In = ..., *, keepdims: int = ..., noop_with_empty_axes: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__ReduceMean.html"""
def _ReduceMin(data: _In, axes: _In = ..., *, keepdims: int = ..., noop_with_empty_axes: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__ReduceMin.html"""
def _ReduceProd(data: _In, axes: _In = ..., *, keepdims: int = ..., noop_with_empty_axes: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__ReduceProd.html"""
def _ReduceSum(data: _In, axes: _In = ..., *, keepdims: int = ..., noop_with_empty_axes: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__ReduceSum.html"""
def _ReduceSumSquare(data: _In, axes: _In = ..., *, keepdims: int = ..., noop_with_empty_axes: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__ReduceSumSquare.html"""
def _RegexFullMatch(X: _In, *, pattern: str = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__RegexFullMatch.html"""
def _Relu(X: _In, *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Relu.html"""
def _Reshape(data: _In, shape: _In = ..., *, allowzero: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Reshape.html"""
def _Resize(X: _In, roi: _In = ..., scales: _In = ..., sizes: _In = ..., *, antialias: int = ..., axes: _Ints = ..., coordinate_transformation_mode: str = ..., cubic_coeff_a: float = ..., exclude_outside: int = ..., extrapolation_value: float = ..., keep_aspect_ratio_policy: str = ..., mode: str = ..., nearest_mode: str = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Resize.html"""
def _ReverseSequence(input: _In, sequence_lens: _In = ..., *, batch_axis: int = ..., time_axis: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__ReverseSequence.html"""
def _RoiAlign(X: _In, rois: _In = ..., batch_indices: _In = ..., *, coordinate_transformation_mode: str = ..., mode: str = ..., output_height: int = ..., output_width: int = ..., sampling_ratio: int = ..., spatial_scale: float = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__RoiAlign.html"""
def _RotaryEmbedding(X: _In, cos_cache: _In = ..., sin_cache: _In = ..., position_ids: _In = ..., *, interleaved: int = ..., num_heads: int = ..., rotary_embedding_dim: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__RotaryEmbedding.html"""
def _Round(X: _In, *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Round.html"""
def _STFT(signal: _In, frame_step: _In = ..., window: _In = ..., frame_length: _In = ..., *, onesided: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__STFT.html"""
def _Scan(*initial_state_and_scan_inputs: _In, body: Any = ..., directions: _Ints = ..., num_scan_inputs: int = ..., scan_input_axes: _Ints = ..., scan_input_directions: _Ints = ..., scan_output_axes: _Ints = ..., scan_output_directions: _Ints = ..., sequence_lens: _In = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: int | list[str] = ...) -> Any:
    """https://onnx.ai/onnx/operators/onnx__Scan.html"""
def _Scatter(data: _In, indices: _In = ..., updates: _In = ..., *, axis: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Scatter.html"""
def _ScatterElements(data: _In, indices: _In = ..., updates: _In = ..., *, axis: int = ..., reduction: str = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__ScatterElements.html"""
def _ScatterND(data: _In, indices: _In = ..., updates: _In = ..., *, reduction: str = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__ScatterND.html"""
def _Selu(X: _In, *, alpha: float = ..., gamma: float = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Selu.html"""
def _SequenceAt(input_sequence: _In, position: _In = ..., *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__SequenceAt.html"""
def _SequenceConstruct(*inputs: _In, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__SequenceConstruct.html"""
def _SequenceEmpty(*, dtype: Any = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__SequenceEmpty.html"""
def _SequenceErase(input_sequence: _In, position: _In = ..., *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__SequenceErase.html"""
def _SequenceInsert(input_sequence: _In, tensor: _In = ..., position: _In = ..., *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__SequenceInsert.html"""
def _SequenceLength(input_sequence: _In, *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__SequenceLength.html"""
def _SequenceMap(input_sequence: _In, *additional_inputs: _In, body: Any = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: int | list[str] = ...) -> Any:
    """https://onnx.ai/onnx/operators/onnx__SequenceMap.html"""
def _Shape(data: _In, *, end: int = ..., start: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Shape.html"""
def _Shrink(input: _In, *, bias: float = ..., lambd: float = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Shrink.html"""
def _Sigmoid(X: _In, *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Sigmoid.html"""
def _Sign(input: _In, *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Sign.html"""
def _Sin(input: _In, *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Sin.html"""
def _Sinh(input: _In, *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Sinh.html"""
def _Size(data: _In, *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Size.html"""
def _Slice(data: _In, starts: _In = ..., ends: _In = ..., axes: _In = ..., steps: _In = ..., *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Slice.html"""
def _Softmax(input: _In, *, axis: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Softmax.html"""
@overload
def _SoftmaxCrossEntropyLoss(scores: _In, labels: _In = ..., weights: _In = ..., *, ignore_index: int = ..., reduction: str = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__SoftmaxCrossEntropyLoss.html"""
@overload
def _SoftmaxCrossEntropyLoss(scores: _In, labels: _In = ..., weights: _In = ..., *, ignore_index: int = ..., reduction: str = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[2]) -> _Values:
    """https://onnx.ai/onnx/operators/onnx__SoftmaxCrossEntropyLoss.html"""
@overload
def _SoftmaxCrossEntropyLoss(scores: _In, labels: _In = ..., weights: _In = ..., *, ignore_index: int = ..., reduction: str = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: list[str]) -> Any:
    """https://onnx.ai/onnx/operators/onnx__SoftmaxCrossEntropyLoss.html"""
def _Softplus(X: _In, *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Softplus.html"""
def _Softsign(input: _In, *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Softsign.html"""
def _SpaceToDepth(input: _In, *, blocksize: int = ..., mode: str = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__SpaceToDepth.html"""
def _Split(input: _In, split: _In = ..., *, axis: int = ..., num_outputs: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: int = ...) -> _Values:
    """https://onnx.ai/onnx/operators/onnx__Split.html"""
def _SplitToSequence(input: _In, split: _In = ..., *, axis: int = ..., keepdims: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__SplitToSequence.html"""
def _Sqrt(X: _In, *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Sqrt.html"""
def _Squeeze(data: _In, axes: _In = ..., *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Squeeze.html"""
def _StringConcat(X: _In, Y: _In = ..., *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__StringConcat.html"""
def _StringNormalizer(X: _In, *, case_change_action: str = ..., is_case_sensitive: int = ..., locale: str = ..., stopwords: _Strings = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__StringNormalizer.html"""
def _StringSplit(X: _In, *, delimiter: str = ..., maxsplit: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: int = ...) -> _Values:
    """https://onnx.ai/onnx/operators/onnx__StringSplit.html"""
def _Sub(A: _In, B: _In = ..., *, axis: int = ..., broadcast: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Sub.html"""
def _Sum(*data_0: _In, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Sum.html"""
def _SwiGLU(A: _In, B: _In = ..., *, alpha: float = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__SwiGLU.html"""
def _Swish(X: _In, *, alpha: float = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Swish.html"""
def _Tan(input: _In, *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Tan.html"""
def _Tanh(input: _In, *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Tanh.html"""
def _TensorScatter(past_cache: _In, update: _In = ..., write_indices: _In = ..., *, axis: int = ..., mode: str = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__TensorScatter.html"""
def _TfIdfVectorizer(X: _In, *, max_gram_length: int = ..., max_skip_count: int = ..., min_gram_length: int = ..., mode: str = ..., ngram_counts: _Ints = ..., ngram_indexes: _Ints = ..., pool_int64s: _Ints = ..., pool_strings: _Strings = ..., weights: _Floats = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__TfIdfVectorizer.html"""
def _ThresholdedRelu(X: _In, *, alpha: float = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__ThresholdedRelu.html"""
def _Tile(input: _In, repeats: _In = ..., *, axis: _In = ..., tiles: _In = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Tile.html"""
def _TopK(X: _In, K: _In = ..., *, axis: int = ..., k: int = ..., largest: int = ..., sorted: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: int = ...) -> _Values:
    """https://onnx.ai/onnx/operators/onnx__TopK.html"""
def _Transpose(data: _In, *, perm: _Ints = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Transpose.html"""
def _Trilu(input: _In, k: _In = ..., *, upper: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Trilu.html"""
@overload
def _Unique(X: _In, *, axis: int = ..., sorted: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Unique.html"""
@overload
def _Unique(X: _In, *, axis: int = ..., sorted: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[2, 3, 4]) -> _Values:
    """https://onnx.ai/onnx/operators/onnx__Unique.html"""
@overload
def _Unique(X: _In, *, axis: int = ..., sorted: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: list[str]) -> Any:
    """https://onnx.ai/onnx/operators/onnx__Unique.html"""
def _Unpack(X: _In, count: _In = ..., *, axis: int = ..., bits: int = ..., group_size: int = ..., radix: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Unpack.html"""
def _Unsqueeze(data: _In, axes: _In = ..., *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Unsqueeze.html"""
def _Upsample(X: _In, scales: _In = ..., *, height_scale: float = ..., mode: str = ..., width_scale: float = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Upsample.html"""
def _Where(condition: _In, X: _In = ..., Y: _In = ..., *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Where.html"""
def _Xor(A: _In, B: _In = ..., *, axis: int = ..., broadcast: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx__Xor.html"""
def _ArrayFeatureExtractor(X: _In, Y: _In = ..., *, name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx_aionnxml_ArrayFeatureExtractor.html"""
def _Binarizer(X: _In, *, threshold: float = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx_aionnxml_Binarizer.html"""
def _CastMap(X: _In, *, cast_to: str = ..., map_form: str = ..., max_map: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx_aionnxml_CastMap.html"""
def _CategoryMapper(X: _In, *, cats_int64s: _Ints = ..., cats_strings: _Strings = ..., default_int64: int = ..., default_string: str = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx_aionnxml_CategoryMapper.html"""
def _DictVectorizer(X: _In, *, int64_vocabulary: _Ints = ..., string_vocabulary: _Strings = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx_aionnxml_DictVectorizer.html"""
def _FeatureVectorizer(*X: _In, inputdimensions: _Ints = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx_aionnxml_FeatureVectorizer.html"""
def _Imputer(X: _In, *, imputed_value_floats: _Floats = ..., imputed_value_int64s: _Ints = ..., replaced_value_float: float = ..., replaced_value_int64: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx_aionnxml_Imputer.html"""
def _LabelEncoder(X: _In, *, classes_strings: _Strings = ..., default_float: float = ..., default_int64: int = ..., default_string: str = ..., default_tensor: Any = ..., keys_floats: _Floats = ..., keys_int64s: _Ints = ..., keys_strings: _Strings = ..., keys_tensor: Any = ..., values_floats: _Floats = ..., values_int64s: _Ints = ..., values_strings: _Strings = ..., values_tensor: Any = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx_aionnxml_LabelEncoder.html"""
def _LinearClassifier(X: _In, *, classlabels_ints: _Ints = ..., classlabels_strings: _Strings = ..., coefficients: _Floats = ..., intercepts: _Floats = ..., multi_class: int = ..., post_transform: str = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: int = ...) -> _Values:
    """https://onnx.ai/onnx/operators/onnx_aionnxml_LinearClassifier.html"""
def _LinearRegressor(X: _In, *, coefficients: _Floats = ..., intercepts: _Floats = ..., post_transform: str = ..., targets: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx_aionnxml_LinearRegressor.html"""
def _Normalizer(X: _In, *, norm: str = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx_aionnxml_Normalizer.html"""
def _OneHotEncoder(X: _In, *, cats_int64s: _Ints = ..., cats_strings: _Strings = ..., zeros: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx_aionnxml_OneHotEncoder.html"""
def _SVMClassifier(X: _In, *, classlabels_ints: _Ints = ..., classlabels_strings: _Strings = ..., coefficients: _Floats = ..., kernel_params: _Floats = ..., kernel_type: str = ..., post_transform: str = ..., prob_a: _Floats = ..., prob_b: _Floats = ..., rho: _Floats = ..., support_vectors: _Floats = ..., vectors_per_class: _Ints = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: int = ...) -> _Values:
    """https://onnx.ai/onnx/operators/onnx_aionnxml_SVMClassifier.html"""
def _SVMRegressor(X: _In, *, coefficients: _Floats = ..., kernel_params: _Floats = ..., kernel_type: str = ..., n_supports: int = ..., one_class: int = ..., post_transform: str = ..., rho: _Floats = ..., support_vectors: _Floats = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx_aionnxml_SVMRegressor.html"""
def _Scaler(X: _In, *, offset: _Floats = ..., scale: _Floats = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx_aionnxml_Scaler.html"""
def _TreeEnsemble(X: _In, *, aggregate_function: int = ..., leaf_targetids: _Ints = ..., leaf_weights: Any = ..., membership_values: Any = ..., n_targets: int = ..., nodes_falseleafs: _Ints = ..., nodes_falsenodeids: _Ints = ..., nodes_featureids: _Ints = ..., nodes_hitrates: Any = ..., nodes_missing_value_tracks_true: _Ints = ..., nodes_modes: Any = ..., nodes_splits: Any = ..., nodes_trueleafs: _Ints = ..., nodes_truenodeids: _Ints = ..., post_transform: int = ..., tree_roots: _Ints = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx_aionnxml_TreeEnsemble.html"""
def _TreeEnsembleClassifier(X: _In, *, base_values: _Floats = ..., base_values_as_tensor: Any = ..., class_ids: _Ints = ..., class_nodeids: _Ints = ..., class_treeids: _Ints = ..., class_weights: _Floats = ..., class_weights_as_tensor: Any = ..., classlabels_int64s: _Ints = ..., classlabels_strings: _Strings = ..., nodes_falsenodeids: _Ints = ..., nodes_featureids: _Ints = ..., nodes_hitrates: _Floats = ..., nodes_hitrates_as_tensor: Any = ..., nodes_missing_value_tracks_true: _Ints = ..., nodes_modes: _Strings = ..., nodes_nodeids: _Ints = ..., nodes_treeids: _Ints = ..., nodes_truenodeids: _Ints = ..., nodes_values: _Floats = ..., nodes_values_as_tensor: Any = ..., post_transform: str = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: int = ...) -> _Values:
    """https://onnx.ai/onnx/operators/onnx_aionnxml_TreeEnsembleClassifier.html"""
def _TreeEnsembleRegressor(X: _In, *, aggregate_function: str = ..., base_values: _Floats = ..., base_values_as_tensor: Any = ..., n_targets: int = ..., nodes_falsenodeids: _Ints = ..., nodes_featureids: _Ints = ..., nodes_hitrates: _Floats = ..., nodes_hitrates_as_tensor: Any = ..., nodes_missing_value_tracks_true: _Ints = ..., nodes_modes: _Strings = ..., nodes_nodeids: _Ints = ..., nodes_treeids: _Ints = ..., nodes_truenodeids: _Ints = ..., nodes_values: _Floats = ..., nodes_values_as_tensor: Any = ..., post_transform: str = ..., target_ids: _Ints = ..., target_nodeids: _Ints = ..., target_treeids: _Ints = ..., target_weights: _Floats = ..., target_weights_as_tensor: Any = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx_aionnxml_TreeEnsembleRegressor.html"""
def _ZipMap(X: _In, *, classlabels_int64s: _Ints = ..., classlabels_strings: _Strings = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx_aionnxml_ZipMap.html"""
def _FlexAttention(Q: _In, K: _In = ..., V: _In = ..., *, prob_mod: Any = ..., scale: float = ..., score_mod: Any = ..., softmax_precision: Any = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
    """https://onnx.ai/onnx/operators/onnx_aionnxpreview_FlexAttention.html"""
def _Adagrad(R: _In, T: _In = ..., *inputs: _In, decay_factor: float = ..., epsilon: float = ..., norm_coefficient: float = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: int = ...) -> _Values:
    """https://onnx.ai/onnx/operators/onnx_aionnxpreviewtraining_Adagrad.html"""
def _Adam(R: _In, T: _In = ..., *inputs: _In, alpha: float = ..., beta: float = ..., epsilon: float = ..., norm_coefficient: float = ..., norm_coefficient_post: float = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: int = ...) -> _Values:
    """https://onnx.ai/onnx/operators/onnx_aionnxpreviewtraining_Adam.html"""
def _Gradient(*Inputs: _In, xs: _Strings = ..., y: str = ..., zs: _Strings = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: int | list[str] = ...) -> Any:
    """https://onnx.ai/onnx/operators/onnx_aionnxpreviewtraining_Gradient.html"""
def _Momentum(R: _In, T: _In = ..., *inputs: _In, alpha: float = ..., beta: float = ..., mode: str = ..., norm_coefficient: float = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: int = ...) -> _Values:
    """https://onnx.ai/onnx/operators/onnx_aionnxpreviewtraining_Momentum.html"""

class Chained:
    def _operate(self, domain: str, name: str, args: Any, keywords: Any) -> Any: ...
    Abs = _Abs
    Acos = _Acos
    Acosh = _Acosh
    Add = _Add
    AffineGrid = _AffineGrid
    And = _And
    ArgMax = _ArgMax
    ArgMin = _ArgMin
    Asin = _Asin
    Asinh = _Asinh
    Atan = _Atan
    Atanh = _Atanh
    Attention = _Attention
    AveragePool = _AveragePool
    BatchNormalization = _BatchNormalization
    Bernoulli = _Bernoulli
    BitCast = _BitCast
    BitShift = _BitShift
    BitwiseAnd = _BitwiseAnd
    BitwiseNot = _BitwiseNot
    BitwiseOr = _BitwiseOr
    BitwiseXor = _BitwiseXor
    BlackmanWindow = _BlackmanWindow
    Cast = _Cast
    CastLike = _CastLike
    CausalConvWithState = _CausalConvWithState
    Ceil = _Ceil
    Celu = _Celu
    CenterCropPad = _CenterCropPad
    Clip = _Clip
    Col2Im = _Col2Im
    Compress = _Compress
    Concat = _Concat
    ConcatFromSequence = _ConcatFromSequence
    ConstantOfShape = _ConstantOfShape
    Conv = _Conv
    ConvInteger = _ConvInteger
    ConvTranspose = _ConvTranspose
    Cos = _Cos
    Cosh = _Cosh
    CumProd = _CumProd
    CumSum = _CumSum
    DFT = _DFT
    DeformConv = _DeformConv
    DepthToSpace = _DepthToSpace
    DequantizeLinear = _DequantizeLinear
    DequantizePacked = _DequantizePacked
    Det = _Det
    Div = _Div
    Dropout = _Dropout
    DynamicQuantizeLinear = _DynamicQuantizeLinear
    Einsum = _Einsum
    Elu = _Elu
    Equal = _Equal
    Erf = _Erf
    Exp = _Exp
    Expand = _Expand
    Expm1 = _Expm1
    EyeLike = _EyeLike
    Flatten = _Flatten
    Floor = _Floor
    GRU = _GRU
    Gather = _Gather
    GatherElements = _GatherElements
    GatherND = _GatherND
    GeGLU = _GeGLU
    Gelu = _Gelu
    Gemm = _Gemm
    GlobalAveragePool = _GlobalAveragePool
    GlobalLpPool = _GlobalLpPool
    GlobalMaxPool = _GlobalMaxPool
    Greater = _Greater
    GreaterOrEqual = _GreaterOrEqual
    GridSample = _GridSample
    GroupNormalization = _GroupNormalization
    GroupedMatMul = _GroupedMatMul
    HammingWindow = _HammingWindow
    HannWindow = _HannWindow
    HardSigmoid = _HardSigmoid
    HardSwish = _HardSwish
    Hardmax = _Hardmax
    Identity = _Identity
    If = _If
    ImageDecoder = _ImageDecoder
    InstanceNormalization = _InstanceNormalization
    IsInf = _IsInf
    IsNaN = _IsNaN
    LRN = _LRN
    LSTM = _LSTM
    LayerNormalization = _LayerNormalization
    LeakyRelu = _LeakyRelu
    Less = _Less
    LessOrEqual = _LessOrEqual
    LinearAttention = _LinearAttention
    Log = _Log
    Log1p = _Log1p
    LogCumSumExp = _LogCumSumExp
    LogSoftmax = _LogSoftmax
    Loop = _Loop
    LpNormalization = _LpNormalization
    LpPool = _LpPool
    MatMul = _MatMul
    MatMulInteger = _MatMulInteger
    Max = _Max
    MaxPool = _MaxPool
    MaxRoiPool = _MaxRoiPool
    MaxUnpool = _MaxUnpool
    Mean = _Mean
    MeanVarianceNormalization = _MeanVarianceNormalization
    MelWeightMatrix = _MelWeightMatrix
    Min = _Min
    Mish = _Mish
    Mod = _Mod
    Mul = _Mul
    Multinomial = _Multinomial
    Neg = _Neg
    NegativeLogLikelihoodLoss = _NegativeLogLikelihoodLoss
    NonMaxSuppression = _NonMaxSuppression
    NonZero = _NonZero
    Not = _Not
    OneHot = _OneHot
    Optional = _Optional
    OptionalGetElement = _OptionalGetElement
    OptionalHasElement = _OptionalHasElement
    Or = _Or
    PRelu = _PRelu
    Pack = _Pack
    Pad = _Pad
    Pow = _Pow
    QLinearConv = _QLinearConv
    QLinearMatMul = _QLinearMatMul
    QuantizeLinear = _QuantizeLinear
    RMSNormalization = _RMSNormalization
    RNN = _RNN
    RandomNormalLike = _RandomNormalLike
    RandomUniformLike = _RandomUniformLike
    Range = _Range
    Reciprocal = _Reciprocal
    ReduceL1 = _ReduceL1
    ReduceL2 = _ReduceL2
    ReduceLogSum = _ReduceLogSum
    ReduceLogSumExp = _ReduceLogSumExp
    ReduceMax = _ReduceMax
    ReduceMean = _ReduceMean
    ReduceMin = _ReduceMin
    ReduceProd = _ReduceProd
    ReduceSum = _ReduceSum
    ReduceSumSquare = _ReduceSumSquare
    RegexFullMatch = _RegexFullMatch
    Relu = _Relu
    Reshape = _Reshape
    Resize = _Resize
    ReverseSequence = _ReverseSequence
    RoiAlign = _RoiAlign
    RotaryEmbedding = _RotaryEmbedding
    Round = _Round
    STFT = _STFT
    Scan = _Scan
    Scatter = _Scatter
    ScatterElements = _ScatterElements
    ScatterND = _ScatterND
    Selu = _Selu
    SequenceAt = _SequenceAt
    SequenceConstruct = _SequenceConstruct
    SequenceErase = _SequenceErase
    SequenceInsert = _SequenceInsert
    SequenceLength = _SequenceLength
    SequenceMap = _SequenceMap
    Shape = _Shape
    Shrink = _Shrink
    Sigmoid = _Sigmoid
    Sign = _Sign
    Sin = _Sin
    Sinh = _Sinh
    Size = _Size
    Slice = _Slice
    Softmax = _Softmax
    SoftmaxCrossEntropyLoss = _SoftmaxCrossEntropyLoss
    Softplus = _Softplus
    Softsign = _Softsign
    SpaceToDepth = _SpaceToDepth
    Split = _Split
    SplitToSequence = _SplitToSequence
    Sqrt = _Sqrt
    Squeeze = _Squeeze
    StringConcat = _StringConcat
    StringNormalizer = _StringNormalizer
    StringSplit = _StringSplit
    Sub = _Sub
    Sum = _Sum
    SwiGLU = _SwiGLU
    Swish = _Swish
    Tan = _Tan
    Tanh = _Tanh
    TensorScatter = _TensorScatter
    TfIdfVectorizer = _TfIdfVectorizer
    ThresholdedRelu = _ThresholdedRelu
    Tile = _Tile
    TopK = _TopK
    Transpose = _Transpose
    Trilu = _Trilu
    Unique = _Unique
    Unpack = _Unpack
    Unsqueeze = _Unsqueeze
    Upsample = _Upsample
    Where = _Where
    Xor = _Xor

class Namespace:
    _domain: str
    def _operate(self, domain: str, name: str, args: Any, keywords: Any) -> Any: ...

class DefaultOperators(Namespace):
    Abs = staticmethod(_Abs)
    Acos = staticmethod(_Acos)
    Acosh = staticmethod(_Acosh)
    Add = staticmethod(_Add)
    AffineGrid = staticmethod(_AffineGrid)
    And = staticmethod(_And)
    ArgMax = staticmethod(_ArgMax)
    ArgMin = staticmethod(_ArgMin)
    Asin = staticmethod(_Asin)
    Asinh = staticmethod(_Asinh)
    Atan = staticmethod(_Atan)
    Atanh = staticmethod(_Atanh)
    @overload
    @staticmethod
    def Attention(Q: _In, K: _In = ..., V: _In = ..., attn_mask: _In = ..., past_key: _In = ..., past_value: _In = ..., nonpad_kv_seqlen: _In = ..., *, is_causal: int = ..., kv_num_heads: int = ..., left_window_size: int = ..., q_num_heads: int = ..., qk_matmul_output_mode: int = ..., right_window_size: int = ..., scale: float = ..., softcap: float = ..., softmax_precision: Any = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
        """https://onnx.ai/onnx/operators/onnx__Attention.html"""
    @overload
    @staticmethod
    def Attention(Q: _In, K: _In = ..., V: _In = ..., attn_mask: _In = ..., past_key: _In = ..., past_value: _In = ..., nonpad_kv_seqlen: _In = ..., *, is_causal: int = ..., kv_num_heads: int = ..., left_window_size: int = ..., q_num_heads: int = ..., qk_matmul_output_mode: int = ..., right_window_size: int = ..., scale: float = ..., softcap: float = ..., softmax_precision: Any = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[2, 3, 4]) -> _Values:
        """https://onnx.ai/onnx/operators/onnx__Attention.html"""
    @overload
    @staticmethod
    def Attention(Q: _In, K: _In = ..., V: _In = ..., attn_mask: _In = ..., past_key: _In = ..., past_value: _In = ..., nonpad_kv_seqlen: _In = ..., *, is_causal: int = ..., kv_num_heads: int = ..., left_window_size: int = ..., q_num_heads: int = ..., qk_matmul_output_mode: int = ..., right_window_size: int = ..., scale: float = ..., softcap: float = ..., softmax_precision: Any = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: list[str]) -> Any:
        """https://onnx.ai/onnx/operators/onnx__Attention.html"""
    AveragePool = staticmethod(_AveragePool)
    BatchNormalization = staticmethod(_BatchNormalization)
    Bernoulli = staticmethod(_Bernoulli)
    BitCast = staticmethod(_BitCast)
    BitShift = staticmethod(_BitShift)
    BitwiseAnd = staticmethod(_BitwiseAnd)
    BitwiseNot = staticmethod(_BitwiseNot)
    BitwiseOr = staticmethod(_BitwiseOr)
    BitwiseXor = staticmethod(_BitwiseXor)
    BlackmanWindow = staticmethod(_BlackmanWindow)
    Cast = staticmethod(_Cast)
    CastLike = staticmethod(_CastLike)
    CausalConvWithState = staticmethod(_CausalConvWithState)
    Ceil = staticmethod(_Ceil)
    Celu = staticmethod(_Celu)
    CenterCropPad = staticmethod(_CenterCropPad)
    Clip = staticmethod(_Clip)
    Col2Im = staticmethod(_Col2Im)
    Compress = staticmethod(_Compress)
    Concat = staticmethod(_Concat)
    ConcatFromSequence = staticmethod(_ConcatFromSequence)
    Constant = staticmethod(_Constant)
    ConstantOfShape = staticmethod(_ConstantOfShape)
    Conv = staticmethod(_Conv)
    ConvInteger = staticmethod(_ConvInteger)
    ConvTranspose = staticmethod(_ConvTranspose)
    Cos = staticmethod(_Cos)
    Cosh = staticmethod(_Cosh)
    CumProd = staticmethod(_CumProd)
    CumSum = staticmethod(_CumSum)
    DFT = staticmethod(_DFT)
    DeformConv = staticmethod(_DeformConv)
    DepthToSpace = staticmethod(_DepthToSpace)
    DequantizeLinear = staticmethod(_DequantizeLinear)
    DequantizePacked = staticmethod(_DequantizePacked)
    Det = staticmethod(_Det)
    Div = staticmethod(_Div)
    @overload
    @staticmethod
    def Dropout(data: _In, ratio: _In = ..., training_mode: _In = ..., *, is_test: int = ..., seed: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
        """https://onnx.ai/onnx/operators/onnx__Dropout.html"""
    @overload
    @staticmethod
    def Dropout(data: _In, ratio: _In = ..., training_mode: _In = ..., *, is_test: int = ..., seed: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[2]) -> _Values:
        """https://onnx.ai/onnx/operators/onnx__Dropout.html"""
    @overload
    @staticmethod
    def Dropout(data: _In, ratio: _In = ..., training_mode: _In = ..., *, is_test: int = ..., seed: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: list[str]) -> Any:
        """https://onnx.ai/onnx/operators/onnx__Dropout.html"""
    DynamicQuantizeLinear = staticmethod(_DynamicQuantizeLinear)
    Einsum = staticmethod(_Einsum)
    Elu = staticmethod(_Elu)
    Equal = staticmethod(_Equal)
    Erf = staticmethod(_Erf)
    Exp = staticmethod(_Exp)
    Expand = staticmethod(_Expand)
    Expm1 = staticmethod(_Expm1)
    EyeLike = staticmethod(_EyeLike)
    Flatten = staticmethod(_Flatten)
    Floor = staticmethod(_Floor)
    @overload
    @staticmethod
    def GRU(X: _In, W: _In = ..., R: _In = ..., B: _In = ..., sequence_lens: _In = ..., initial_h: _In = ..., *, activation_alpha: _Floats = ..., activation_beta: _Floats = ..., activations: _Strings = ..., clip: float = ..., direction: str = ..., hidden_size: int = ..., layout: int = ..., linear_before_reset: int = ..., output_sequence: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
        """https://onnx.ai/onnx/operators/onnx__GRU.html"""
    @overload
    @staticmethod
    def GRU(X: _In, W: _In = ..., R: _In = ..., B: _In = ..., sequence_lens: _In = ..., initial_h: _In = ..., *, activation_alpha: _Floats = ..., activation_beta: _Floats = ..., activations: _Strings = ..., clip: float = ..., direction: str = ..., hidden_size: int = ..., layout: int = ..., linear_before_reset: int = ..., output_sequence: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[2]) -> _Values:
        """https://onnx.ai/onnx/operators/onnx__GRU.html"""
    @overload
    @staticmethod
    def GRU(X: _In, W: _In = ..., R: _In = ..., B: _In = ..., sequence_lens: _In = ..., initial_h: _In = ..., *, activation_alpha: _Floats = ..., activation_beta: _Floats = ..., activations: _Strings = ..., clip: float = ..., direction: str = ..., hidden_size: int = ..., layout: int = ..., linear_before_reset: int = ..., output_sequence: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: list[str]) -> Any:
        """https://onnx.ai/onnx/operators/onnx__GRU.html"""
    Gather = staticmethod(_Gather)
    GatherElements = staticmethod(_GatherElements)
    GatherND = staticmethod(_GatherND)
    GeGLU = staticmethod(_GeGLU)
    Gelu = staticmethod(_Gelu)
    Gemm = staticmethod(_Gemm)
    GlobalAveragePool = staticmethod(_GlobalAveragePool)
    GlobalLpPool = staticmethod(_GlobalLpPool)
    GlobalMaxPool = staticmethod(_GlobalMaxPool)
    Greater = staticmethod(_Greater)
    GreaterOrEqual = staticmethod(_GreaterOrEqual)
    GridSample = staticmethod(_GridSample)
    GroupNormalization = staticmethod(_GroupNormalization)
    GroupedMatMul = staticmethod(_GroupedMatMul)
    HammingWindow = staticmethod(_HammingWindow)
    HannWindow = staticmethod(_HannWindow)
    HardSigmoid = staticmethod(_HardSigmoid)
    HardSwish = staticmethod(_HardSwish)
    Hardmax = staticmethod(_Hardmax)
    Identity = staticmethod(_Identity)
    If = staticmethod(_If)
    ImageDecoder = staticmethod(_ImageDecoder)
    InstanceNormalization = staticmethod(_InstanceNormalization)
    IsInf = staticmethod(_IsInf)
    IsNaN = staticmethod(_IsNaN)
    LRN = staticmethod(_LRN)
    @overload
    @staticmethod
    def LSTM(X: _In, W: _In = ..., R: _In = ..., B: _In = ..., sequence_lens: _In = ..., initial_h: _In = ..., initial_c: _In = ..., P: _In = ..., *, activation_alpha: _Floats = ..., activation_beta: _Floats = ..., activations: _Strings = ..., clip: float = ..., direction: str = ..., hidden_size: int = ..., input_forget: int = ..., layout: int = ..., output_sequence: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
        """https://onnx.ai/onnx/operators/onnx__LSTM.html"""
    @overload
    @staticmethod
    def LSTM(X: _In, W: _In = ..., R: _In = ..., B: _In = ..., sequence_lens: _In = ..., initial_h: _In = ..., initial_c: _In = ..., P: _In = ..., *, activation_alpha: _Floats = ..., activation_beta: _Floats = ..., activations: _Strings = ..., clip: float = ..., direction: str = ..., hidden_size: int = ..., input_forget: int = ..., layout: int = ..., output_sequence: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[2, 3]) -> _Values:
        """https://onnx.ai/onnx/operators/onnx__LSTM.html"""
    @overload
    @staticmethod
    def LSTM(X: _In, W: _In = ..., R: _In = ..., B: _In = ..., sequence_lens: _In = ..., initial_h: _In = ..., initial_c: _In = ..., P: _In = ..., *, activation_alpha: _Floats = ..., activation_beta: _Floats = ..., activations: _Strings = ..., clip: float = ..., direction: str = ..., hidden_size: int = ..., input_forget: int = ..., layout: int = ..., output_sequence: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: list[str]) -> Any:
        """https://onnx.ai/onnx/operators/onnx__LSTM.html"""
    @overload
    @staticmethod
    def LayerNormalization(X: _In, Scale: _In = ..., B: _In = ..., *, axis: int = ..., epsilon: float = ..., stash_type: Any = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
        """https://onnx.ai/onnx/operators/onnx__LayerNormalization.html"""
    @overload
    @staticmethod
    def LayerNormalization(X: _In, Scale: _In = ..., B: _In = ..., *, axis: int = ..., epsilon: float = ..., stash_type: Any = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[2, 3]) -> _Values:
        """https://onnx.ai/onnx/operators/onnx__LayerNormalization.html"""
    @overload
    @staticmethod
    def LayerNormalization(X: _In, Scale: _In = ..., B: _In = ..., *, axis: int = ..., epsilon: float = ..., stash_type: Any = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: list[str]) -> Any:
        """https://onnx.ai/onnx/operators/onnx__LayerNormalization.html"""
    LeakyRelu = staticmethod(_LeakyRelu)
    Less = staticmethod(_Less)
    LessOrEqual = staticmethod(_LessOrEqual)
    LinearAttention = staticmethod(_LinearAttention)
    Log = staticmethod(_Log)
    Log1p = staticmethod(_Log1p)
    LogCumSumExp = staticmethod(_LogCumSumExp)
    LogSoftmax = staticmethod(_LogSoftmax)
    Loop = staticmethod(_Loop)
    LpNormalization = staticmethod(_LpNormalization)
    LpPool = staticmethod(_LpPool)
    MatMul = staticmethod(_MatMul)
    MatMulInteger = staticmethod(_MatMulInteger)
    Max = staticmethod(_Max)
    @overload
    @staticmethod
    def MaxPool(X: _In, *, auto_pad: str = ..., ceil_mode: int = ..., dilations: _Ints = ..., kernel_shape: _Ints = ..., pads: _Ints = ..., storage_order: int = ..., strides: _Ints = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
        """https://onnx.ai/onnx/operators/onnx__MaxPool.html"""
    @overload
    @staticmethod
    def MaxPool(X: _In, *, auto_pad: str = ..., ceil_mode: int = ..., dilations: _Ints = ..., kernel_shape: _Ints = ..., pads: _Ints = ..., storage_order: int = ..., strides: _Ints = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[2]) -> _Values:
        """https://onnx.ai/onnx/operators/onnx__MaxPool.html"""
    @overload
    @staticmethod
    def MaxPool(X: _In, *, auto_pad: str = ..., ceil_mode: int = ..., dilations: _Ints = ..., kernel_shape: _Ints = ..., pads: _Ints = ..., storage_order: int = ..., strides: _Ints = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: list[str]) -> Any:
        """https://onnx.ai/onnx/operators/onnx__MaxPool.html"""
    MaxRoiPool = staticmethod(_MaxRoiPool)
    MaxUnpool = staticmethod(_MaxUnpool)
    Mean = staticmethod(_Mean)
    MeanVarianceNormalization = staticmethod(_MeanVarianceNormalization)
    MelWeightMatrix = staticmethod(_MelWeightMatrix)
    Min = staticmethod(_Min)
    Mish = staticmethod(_Mish)
    Mod = staticmethod(_Mod)
    Mul = staticmethod(_Mul)
    Multinomial = staticmethod(_Multinomial)
    Neg = staticmethod(_Neg)
    NegativeLogLikelihoodLoss = staticmethod(_NegativeLogLikelihoodLoss)
    NonMaxSuppression = staticmethod(_NonMaxSuppression)
    NonZero = staticmethod(_NonZero)
    Not = staticmethod(_Not)
    OneHot = staticmethod(_OneHot)
    Optional = staticmethod(_Optional)
    OptionalGetElement = staticmethod(_OptionalGetElement)
    OptionalHasElement = staticmethod(_OptionalHasElement)
    Or = staticmethod(_Or)
    PRelu = staticmethod(_PRelu)
    Pack = staticmethod(_Pack)
    Pad = staticmethod(_Pad)
    Pow = staticmethod(_Pow)
    QLinearConv = staticmethod(_QLinearConv)
    QLinearMatMul = staticmethod(_QLinearMatMul)
    QuantizeLinear = staticmethod(_QuantizeLinear)
    RMSNormalization = staticmethod(_RMSNormalization)
    @overload
    @staticmethod
    def RNN(X: _In, W: _In = ..., R: _In = ..., B: _In = ..., sequence_lens: _In = ..., initial_h: _In = ..., *, activation_alpha: _Floats = ..., activation_beta: _Floats = ..., activations: _Strings = ..., clip: float = ..., direction: str = ..., hidden_size: int = ..., layout: int = ..., output_sequence: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
        """https://onnx.ai/onnx/operators/onnx__RNN.html"""
    @overload
    @staticmethod
    def RNN(X: _In, W: _In = ..., R: _In = ..., B: _In = ..., sequence_lens: _In = ..., initial_h: _In = ..., *, activation_alpha: _Floats = ..., activation_beta: _Floats = ..., activations: _Strings = ..., clip: float = ..., direction: str = ..., hidden_size: int = ..., layout: int = ..., output_sequence: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[2]) -> _Values:
        """https://onnx.ai/onnx/operators/onnx__RNN.html"""
    @overload
    @staticmethod
    def RNN(X: _In, W: _In = ..., R: _In = ..., B: _In = ..., sequence_lens: _In = ..., initial_h: _In = ..., *, activation_alpha: _Floats = ..., activation_beta: _Floats = ..., activations: _Strings = ..., clip: float = ..., direction: str = ..., hidden_size: int = ..., layout: int = ..., output_sequence: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: list[str]) -> Any:
        """https://onnx.ai/onnx/operators/onnx__RNN.html"""
    RandomNormal = staticmethod(_RandomNormal)
    RandomNormalLike = staticmethod(_RandomNormalLike)
    RandomUniform = staticmethod(_RandomUniform)
    RandomUniformLike = staticmethod(_RandomUniformLike)
    Range = staticmethod(_Range)
    Reciprocal = staticmethod(_Reciprocal)
    ReduceL1 = staticmethod(_ReduceL1)
    ReduceL2 = staticmethod(_ReduceL2)
    ReduceLogSum = staticmethod(_ReduceLogSum)
    ReduceLogSumExp = staticmethod(_ReduceLogSumExp)
    ReduceMax = staticmethod(_ReduceMax)
    ReduceMean = staticmethod(_ReduceMean)
    ReduceMin = staticmethod(_ReduceMin)
    ReduceProd = staticmethod(_ReduceProd)
    ReduceSum = staticmethod(_ReduceSum)
    ReduceSumSquare = staticmethod(_ReduceSumSquare)
    RegexFullMatch = staticmethod(_RegexFullMatch)
    Relu = staticmethod(_Relu)
    Reshape = staticmethod(_Reshape)
    Resize = staticmethod(_Resize)
    ReverseSequence = staticmethod(_ReverseSequence)
    RoiAlign = staticmethod(_RoiAlign)
    RotaryEmbedding = staticmethod(_RotaryEmbedding)
    Round = staticmethod(_Round)
    STFT = staticmethod(_STFT)
    Scan = staticmethod(_Scan)
    Scatter = staticmethod(_Scatter)
    ScatterElements = staticmethod(_ScatterElements)
    ScatterND = staticmethod(_ScatterND)
    Selu = staticmethod(_Selu)
    SequenceAt = staticmethod(_SequenceAt)
    SequenceConstruct = staticmethod(_SequenceConstruct)
    SequenceEmpty = staticmethod(_SequenceEmpty)
    SequenceErase = staticmethod(_SequenceErase)
    SequenceInsert = staticmethod(_SequenceInsert)
    SequenceLength = staticmethod(_SequenceLength)
    SequenceMap = staticmethod(_SequenceMap)
    Shape = staticmethod(_Shape)
    Shrink = staticmethod(_Shrink)
    Sigmoid = staticmethod(_Sigmoid)
    Sign = staticmethod(_Sign)
    Sin = staticmethod(_Sin)
    Sinh = staticmethod(_Sinh)
    Size = staticmethod(_Size)
    Slice = staticmethod(_Slice)
    Softmax = staticmethod(_Softmax)
    @overload
    @staticmethod
    def SoftmaxCrossEntropyLoss(scores: _In, labels: _In = ..., weights: _In = ..., *, ignore_index: int = ..., reduction: str = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
        """https://onnx.ai/onnx/operators/onnx__SoftmaxCrossEntropyLoss.html"""
    @overload
    @staticmethod
    def SoftmaxCrossEntropyLoss(scores: _In, labels: _In = ..., weights: _In = ..., *, ignore_index: int = ..., reduction: str = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[2]) -> _Values:
        """https://onnx.ai/onnx/operators/onnx__SoftmaxCrossEntropyLoss.html"""
    @overload
    @staticmethod
    def SoftmaxCrossEntropyLoss(scores: _In, labels: _In = ..., weights: _In = ..., *, ignore_index: int = ..., reduction: str = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: list[str]) -> Any:
        """https://onnx.ai/onnx/operators/onnx__SoftmaxCrossEntropyLoss.html"""
    Softplus = staticmethod(_Softplus)
    Softsign = staticmethod(_Softsign)
    SpaceToDepth = staticmethod(_SpaceToDepth)
    Split = staticmethod(_Split)
    SplitToSequence = staticmethod(_SplitToSequence)
    Sqrt = staticmethod(_Sqrt)
    Squeeze = staticmethod(_Squeeze)
    StringConcat = staticmethod(_StringConcat)
    StringNormalizer = staticmethod(_StringNormalizer)
    StringSplit = staticmethod(_StringSplit)
    Sub = staticmethod(_Sub)
    Sum = staticmethod(_Sum)
    SwiGLU = staticmethod(_SwiGLU)
    Swish = staticmethod(_Swish)
    Tan = staticmethod(_Tan)
    Tanh = staticmethod(_Tanh)
    TensorScatter = staticmethod(_TensorScatter)
    TfIdfVectorizer = staticmethod(_TfIdfVectorizer)
    ThresholdedRelu = staticmethod(_ThresholdedRelu)
    Tile = staticmethod(_Tile)
    TopK = staticmethod(_TopK)
    Transpose = staticmethod(_Transpose)
    Trilu = staticmethod(_Trilu)
    @overload
    @staticmethod
    def Unique(X: _In, *, axis: int = ..., sorted: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[1] = ...) -> Value:
        """https://onnx.ai/onnx/operators/onnx__Unique.html"""
    @overload
    @staticmethod
    def Unique(X: _In, *, axis: int = ..., sorted: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: Literal[2, 3, 4]) -> _Values:
        """https://onnx.ai/onnx/operators/onnx__Unique.html"""
    @overload
    @staticmethod
    def Unique(X: _In, *, axis: int = ..., sorted: int = ..., name: str = ..., doc: str = ..., metadata: _Metadata = ..., outputs: list[str]) -> Any:
        """https://onnx.ai/onnx/operators/onnx__Unique.html"""
    Unpack = staticmethod(_Unpack)
    Unsqueeze = staticmethod(_Unsqueeze)
    Upsample = staticmethod(_Upsample)
    Where = staticmethod(_Where)
    Xor = staticmethod(_Xor)

class MlOperators(Namespace):
    ArrayFeatureExtractor = staticmethod(_ArrayFeatureExtractor)
    Binarizer = staticmethod(_Binarizer)
    CastMap = staticmethod(_CastMap)
    CategoryMapper = staticmethod(_CategoryMapper)
    DictVectorizer = staticmethod(_DictVectorizer)
    FeatureVectorizer = staticmethod(_FeatureVectorizer)
    Imputer = staticmethod(_Imputer)
    LabelEncoder = staticmethod(_LabelEncoder)
    LinearClassifier = staticmethod(_LinearClassifier)
    LinearRegressor = staticmethod(_LinearRegressor)
    Normalizer = staticmethod(_Normalizer)
    OneHotEncoder = staticmethod(_OneHotEncoder)
    SVMClassifier = staticmethod(_SVMClassifier)
    SVMRegressor = staticmethod(_SVMRegressor)
    Scaler = staticmethod(_Scaler)
    TreeEnsemble = staticmethod(_TreeEnsemble)
    TreeEnsembleClassifier = staticmethod(_TreeEnsembleClassifier)
    TreeEnsembleRegressor = staticmethod(_TreeEnsembleRegressor)
    ZipMap = staticmethod(_ZipMap)

class PreviewOperators(Namespace):
    FlexAttention = staticmethod(_FlexAttention)

class TrainingOperators(Namespace):
    Adagrad = staticmethod(_Adagrad)
    Adam = staticmethod(_Adam)
    Gradient = staticmethod(_Gradient)
    Momentum = staticmethod(_Momentum)
