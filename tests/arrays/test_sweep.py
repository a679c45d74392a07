"""Each public function of NumPy that takes an array traces to what it computes, or is refused."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from tests.support import numpy_sweep as sweep

TOOL = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "numpy_table.py"))
PAGE = TOOL["PAGE"].read_text(encoding="utf-8")


def test_each_function_has_a_call_or_a_reason():
    excused = " ".join(sweep.TAKE_NO_ARRAY.values()).split()
    assert set(sweep.public_functions()) - {*sweep.CALLS, *excused} == set()


@pytest.mark.parametrize("name", sweep.swept())
def test_a_function_agrees_or_is_refused(name):
    assert sweep.outcome(name) in sweep.OUTCOMES


def test_the_table_in_the_manual_is_fresh():
    """What traces through NumPy's own source can differ by its version."""
    assert TOOL["PATTERN"].search(PAGE)
    if TOOL["header"](np.__version__) in PAGE:
        assert TOOL["table"]() in PAGE
