"""The conformance suite of the installed onnx. Pick cases with `-k`, as in `-k test_conv`."""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx.backend.test
import pytest

from modelkit import backend
from tests.support.engine import OUTDATED_CASES, assert_same, case_data, run_onnxruntime, run_ours
from tests.support.node_cases import node_cases

EXCLUDED = {
    r"test_bernoulli": "the expected values are one random draw; the distribution is tested",
    r"test_logsoftmax_small_log_probability_.*_expanded(_ver18)?_cpu": "the body loses digits",
    r"test_gradient_of": "Gradient is refused by name",
    r"test_loop16_seq_none": "the harness cannot compare a 0-d item; it is tested below",
    r"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "it counts the overhang of ceil_mode as padding"
    ),
    r"test_attention_4d_causal_fp16": "it asks for more than float16 holds; it is tested below",
    r"test_squeezenet": "Softmax magnifies the rounding of logits of 1e10; they are tested below",
}

EXCLUDED |= dict.fromkeys(OUTDATED_CASES, "a later onnx corrected this case")


@pytest.fixture(autouse=True)
def _onnx_home(tmp_path_factory, monkeypatch):
    """The suite writes the data of its light networks under this folder."""
    monkeypatch.setenv("ONNX_HOME", str(tmp_path_factory.getbasetemp() / "onnx"))


def _cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = onnx.backend.test.BackendTest(backend, __name__).test_cases
    for case in cases.values():
        for name in [name for name in vars(case) if name.startswith("test_")]:
            reason = next((why for key, why in EXCLUDED.items() if re.match(key, name)), None)
            if not name.endswith("_cpu"):
                delattr(case, name)
            elif reason:
                setattr(case, name, pytest.mark.skip(reason=reason)(getattr(case, name)))
    return cases


globals().update(_cases())


def test_the_case_that_the_harness_cannot_judge():
    model, inputs, expected = case_data(node_cases()["test_loop16_seq_none"])
    with pytest.raises(TypeError, match=r"Unable to compare|len\(\) of unsized"):
        onnx.backend.test.BackendTest.assert_similar_outputs(expected, expected, 1e-3, 1e-7)
    assert_same(backend.run_model(model, inputs), expected)


@pytest.mark.parametrize("name", ["causal_fp16", "causal_fp16_expanded"])
def test_half_attention_within_its_rounding(name):
    if f"test_attention_4d_{name}" not in node_cases():
        pytest.skip("this onnx does not have the case")
    model, inputs, expected = case_data(node_cases()[f"test_attention_4d_{name}"])
    # Each side may be a step off the exact result, which is below 1.
    step = np.spacing(np.float16(0.5))
    assert_same(backend.run_model(model, inputs), expected, rtol=0, atol=2 * step)


def test_light_squeezenet_before_its_softmax():
    model = onnx.load(Path(onnx.backend.test.__file__).parent / "data/light/light_squeezenet.onnx")
    (softmax,) = (node for node in model.graph.node if node.op_type == "Softmax")
    model.graph.output[0].name = softmax.input[0]
    feeds = {"data_0": np.linspace(0, 1, 3 * 224 * 224, dtype=np.float32).reshape(1, 3, 224, 224)}
    assert_same(run_ours(model, feeds), run_onnxruntime(model, feeds), atol=0)
