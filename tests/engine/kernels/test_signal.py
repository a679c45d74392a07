import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto

from modelkit.errors import RunError
from tests.support.engine import assert_matches_onnxruntime, assert_same, run_op, sample


@given(
    st.lists(st.integers(2, 6), min_size=1, max_size=3),
    st.sampled_from([(1, 0, 0), (1, 0, 1), (1, 1, 0), (2, 0, 0), (2, 1, 0)]),
    st.none() | st.integers(1, 9),
    st.sampled_from([17, 20]),
    st.data(),
)
def test_dft_matches_its_definition(shape, form, length, opset, data):
    parts, inverse, onesided = form
    x = sample([2, *shape, parts], np.float64)
    axis = data.draw(st.sampled_from([None, 0, -2, -x.ndim, x.ndim - 2]))
    chosen = (axis if axis is not None else 1 if opset == 17 else -2) % x.ndim
    n = length or x.shape[chosen]
    signal = np.moveaxis(x @ [1, 1j][:parts], chosen, -1)[..., :n]
    angles = (
        2j * np.pi * np.outer(range(signal.shape[-1]), range(n // 2 + 1 if onesided else n)) / n
    )
    y = np.moveaxis(signal @ (np.exp(angles) / n if inverse else np.exp(-angles)), -1, chosen)
    inputs = [x, None if length is None else np.array(length)]
    if opset == 20 and axis is not None:
        inputs, axis = [*inputs, np.array(axis)], None
    ours = run_op("DFT", opset, inputs, axis=axis, inverse=inverse, onesided=onesided)
    assert_same(ours, [np.stack([y.real, y.imag], -1)], rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("samples", "length"), [(6, None), (7, np.array(7))])
def test_a_one_sided_transform_can_be_undone(dtype, samples, length):
    x = sample([2, samples, 1], dtype)
    [spectrum] = run_op("DFT", 20, [x], onesided=1)
    assert_same(run_op("DFT", 20, [spectrum, length], onesided=1, inverse=1), [x], atol=0.05)


@given(st.integers(2, 16), st.integers(1, 5), st.booleans(), st.booleans())
def test_stft_matches_onnxruntime(length, step, has_window, onesided):
    window = sample([length], seed=1) if has_window else None
    inputs = [sample([2, 20, 1]), np.array(step), window, np.array(length)]
    assert_matches_onnxruntime("STFT", 17, inputs, onesided=onesided, atol=1e-3)


def test_stft_of_one_whole_complex_frame_is_the_dft():
    x = sample([2, 5, 2])
    assert_same(
        run_op("STFT", 17, [x, np.array(1)], onesided=0)[0][:, 0], run_op("DFT", 17, [x])[0]
    )


@pytest.mark.parametrize("op_type", ["HannWindow", "HammingWindow", "BlackmanWindow"])
@pytest.mark.parametrize("periodic", [0, 1])
@pytest.mark.parametrize("size", [0, 2, 9])
def test_windows_match_onnxruntime(op_type, periodic, size):
    assert_matches_onnxruntime(op_type, 17, [np.array(size)], periodic=periodic)


def test_a_window_of_doubles_has_all_their_digits():
    ours = run_op("HannWindow", 17, [np.array(9)], periodic=0, output_datatype=TensorProto.DOUBLE)
    assert_same(ours, [np.hanning(9)], rtol=0, atol=1e-15)


@given(st.integers(1, 80), st.integers(8, 512), st.integers(0, 300), st.integers(1000, 7900))
def test_mel_weights_match_onnxruntime(bands, length, low, high):
    sizes = [np.array(n) for n in (bands, length, 16_000)]
    edges = [np.array(hertz + 0.37, np.float32) for hertz in (low, high)]
    assert_matches_onnxruntime("MelWeightMatrix", 17, sizes + edges)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("DFT", [sample([1, 4, 3])], {}, "last axis of size 1 or 2"),
        ("DFT", [sample([1, 4, 2])], {"onesided": 1}, "needs a real input"),
        ("DFT", [sample([1, 4, 2])], {"axis": -1}, "cannot be transformed"),
        ("DFT", [sample([1, 4, 2]), np.array(2**50)], {}, "too large for memory"),
        ("STFT", [sample([1, 4, 1]), np.array(1), sample([5])], {}, "4 samples into frames of 5"),
        ("HannWindow", [np.array(-1)], {}, "negative size"),
    ],
)
def test_bad_input(op_type, inputs, attributes, message):
    with pytest.raises(RunError, match=message):
        run_op(op_type, 17, inputs, **attributes)
