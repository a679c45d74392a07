import numpy as np
import pytest

import modelkit as mk
from modelkit.verification.isolate import reproducer


@pytest.mark.parametrize("flag", [True, False])
def test_the_reproducer_of_an_optional_output_is_valid(flag):
    model = mk.parse("""
        g (bool c, float[2] x) => (optional(float[2]) y) {
          y = If(c) <
            then_branch = full () => (optional(float[2]) a) { a = Optional(x) },
            else_branch = empty () => (optional(float[2]) b) { b = Optional() <type = float[2]> }
          >
        }""")
    events, x = [], np.float32([1, 2])
    mk.Session(model).run(None, {"c": np.array(flag), "x": x}, watch=events.append)
    alone = reproducer(model, events[-1], "y")
    alone.check()
    assert str(alone.outputs["y"]) == "optional(float[2])"
    np.testing.assert_equal(alone.run()["y"], x if flag else None)
