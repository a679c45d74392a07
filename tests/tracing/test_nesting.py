"""A loop is traced until what it carries is settled, and those inside it do not multiply that."""

import numpy as np
import pytest

import modelkit as mk
from tests.support.scripts import assert_agrees, check, defined

EACH = "for i@ in range(len(x)):"
LEVELS = {
    "a counter": ["k@ = 0", "while k@ < x[0] > 0:", "k@ += 1"],
    "a sum": ["t@ = 0", EACH, "t@ = t@ + x[i@]; x = x + t@ / 99"],
    "a list": ["t@ = []", EACH, "t@.append(x[i@]); x = x + t@[0] / 99"],
    "a shape": ["t@ = x", "while len(t@):", "t@ = t@[1:]"],
    "an array": ["t@ = np.zeros(3, 'f')", EACH, "t@ += x[0]; x = x + t@[0] / 99"],
    "a break": ["pass", "while True:", "x = x / 2"],
}


def nested(level, depth, seen):
    lines = ["def f(x):"]
    for i in range(1, depth + 1):
        before, head, first = (part.replace("@", str(i)) for part in level)
        lines += [" " * i + before, " " * i + head, " " * (i + 1) + first]
        lines += [" " * (i + 1) + "if x[0] < 1: break"] * (head == "while True:")
    lines += [" " * (depth + 1) + "seen(); x = x - 0.25", " return x\n"]
    return defined("\n".join(lines), f"<{level} {depth}>", np=np, seen=seen)["f"]


@pytest.mark.parametrize("kind", LEVELS)
def test_the_innermost_body_is_traced_a_few_times_for_each_level(kind, capsys):
    function = nested(LEVELS[kind], 6, print)
    model = mk.trace(function, mk.float32["N"])
    assert len(capsys.readouterr().out) <= 4 * 6
    assert_agrees(model, function, [[np.float32([1.5])], [np.float32([300, 1])]], exact_types=True)


def test_what_a_loop_learnt_on_one_type_is_not_used_on_another():
    def total(numbers):
        found = 0
        for number in numbers:
            found += number
        return found

    def function(x):
        wide, narrow = np.float64(0), np.float32(0)
        for _ in x:
            wide, narrow = total(x.astype(np.float64)), total(x)
        return wide, narrow

    check(function, np.float32([1, 2]))
