"""The conformance suite of the installed onnx. Pick cases with `-k`, as in `-k test_conv`."""

import re
import warnings

import onnx.backend.test
import pytest

from modelkit import backend
from tests.support.engine import OUTDATED_CASES, assert_same, case_data
from tests.support.node_cases import node_cases

EXCLUDED = {
    r"test_bernoulli": "the expected values are one random draw; the distribution is tested",
    r"test_logsoftmax_small_log_probability_.*_expanded(_ver18)?_cpu": "the body loses digits",
    r"test_gradient_of": "Gradient is refused by name",
    r"test_loop16_seq_none": "the harness cannot compare a 0-d item; it is tested below",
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
