"""A generated program is refused, or agrees with Python in values, types and failures."""

import copy
import math
from collections import Counter

import numpy as np
import pytest

import modelkit as mk
from tests.support.generated import seeds
from tests.support.generated_programs import Program
from tests.support.runtimes import runners
from tests.support.scripts import defined

EXAMPLES = [
    (np.array(x, np.float64), np.array(u, np.uint8), np.array(n))
    for x, u in (([1, 2], [200, 3]), ([-3, 4, 1], [0, 90, 255]), ([0, 0], [60, 60]))
    for n in (0, 2, 5)
]


def outcome(function, *args):
    """The results as arrays, or None for a failure."""
    try:
        return [np.asarray(result) for result in function(*args)]
    except Exception:
        return None


def judge(seed, counts):
    text = Program(seed).text
    function = defined(text, f"<program {seed}>", np=np, math=math)["f"]
    wanted = [outcome(function, *copy.deepcopy(example)) for example in EXAMPLES]
    try:
        model = mk.trace(function, mk.float64["N"], mk.uint8["N"], mk.int64)
    except Exception as error:
        # What Python raises whatever the data is may be raised at once.
        assert isinstance(error, mk.BuildError) or not any(wanted)
        counts["refused" if any(wanted) else "always fails"] += 1
        return
    model.check()
    for run in runners(model):
        for example, expected in zip(EXAMPLES, wanted, strict=True):
            results = outcome(run, dict(zip(model.inputs, example, strict=True)))
            assert (results is None) == (expected is None), example
            counts["failing runs" if results is None else "runs"] += 1
            for result, array in zip(results or (), expected or (), strict=True):
                np.testing.assert_allclose(result, array, 1e-6, 1e-9, err_msg=example, strict=True)
    counts["agreed"] += 1


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_generated_programs():
    counts, chosen = Counter(), seeds(80)
    for seed in chosen:
        try:
            judge(seed, counts)
        except Exception as error:
            error.add_note(f"seed {seed}:\n{Program(seed).text}")
            raise
    print(dict(counts))
    assert counts["agreed"] > len(chosen) * 0.6 and counts["failing runs"]
