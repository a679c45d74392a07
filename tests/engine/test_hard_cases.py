import pytest

from tests.support.engine import assert_same, run_onnxruntime, run_ours
from tests.support.engine_cases import CASES


@pytest.mark.parametrize("run", [run_ours, run_onnxruntime])
@pytest.mark.parametrize("name", CASES)
def test_hard_case(name, run):
    model, feeds, expected = CASES[name]()
    assert_same(run(model, feeds), expected)
