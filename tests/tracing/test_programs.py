"""Ordinary programs give models that agree with running them."""

import dataclasses
import itertools

import numpy as np
import pytest

import modelkit as mk
from modelkit import op
from tests.support.building import op_types
from tests.support.scripts import assert_agrees

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


@program
def if_else(x):
    if np.sum(x) > 0.0:
        y = x * 2.0
    else:
        y = -x
    return y


@program
def elif_chain(x):
    s = np.sum(x)
    if s > 10.0:
        y = x / 2.0
    elif s > 0.0:
        y = x + 1.0
    else:
        y = x * x
    return y


@program
def early_return(x):
    if np.max(x) < 0.0:
        return -x
    return x * 3.0


@program
def and_or_not(x):
    if (np.sum(x) > 0.0 and np.max(x) < 5.0) or not np.min(x) > -2.5:
        y = x + 1.0
    else:
        y = x - 1.0
    return y


@program
def short_circuit(x, n):
    y = x
    if n < 3 and x[n] > 0.0:  # x[n] must not be evaluated when n is out of range.
        y = x * 2.0
    return y


@program
def ternary(x):
    return x * 2.0 if np.sum(x) > 0.0 else -x


@program
def while_halve(x):
    while np.max(np.abs(x)) > 1.0:
        x = x / 2.0
    return x


@program
def for_range(x, n):
    y = x
    for _ in range(n):
        y = y * 0.5 + x
    return y


@program
def for_break(x, n):
    y = x
    for _ in range(n):
        if np.sum(y) > 20.0:
            break
        y = y * 2.0
    return y


@program
def for_continue(x, n):
    y = x
    for i in range(n):
        if i % 2 == 0:
            continue
        y = y + 1.0
    return y


@program
def return_in_loop(x, n):
    for _ in range(n):
        x = x * 2.0
        if np.sum(x) > 20.0:
            return x
    return -x


@program
def for_rows(x):
    total = x[0] * 0.0
    for v in x:
        total = total * 0.5 + v
    return total


@program
def collatz(n):
    steps = n * 0
    while n > 1:
        if n % 2 == 0:
            n = n // 2
        else:
            n = 3 * n + 1
        steps += 1
    return steps


@program
def append_stack(x, n):
    items = []
    for _ in range(n):
        x = x * 2.0
        items.append(x)
    return np.stack(items)


@program
def counters(x, n):
    steps, total, scale, found = 0, 0.0, 1, False
    for i, v in enumerate(x, 1):
        if 0 < v <= 8 and i not in (2, 7):
            steps += 1
            total += v * scale
            found = True
        scale *= 0.5
    return steps + n, total, found


@program
def ranges(x, n):
    total = 0
    for i in range(n, -3, -2):
        for j in range(1, n):
            total += i * j
    for i in reversed(range(len(x))):
        total = total * 2 + i
    return total


@program
def loop_else(x, n):
    for i in range(len(x)):
        if x[i] > n.astype(np.float32):
            at = i
            break
    else:
        at = -1
    return at


@program
def while_true(x, n):
    while True:
        y = np.abs(x) * 2
        if y.sum() > 50:
            return y, n
        x = y
        if n > 3:
            n = n - 1
            continue
        n = n + 2


@program
def do_while(x):
    error = 1.0
    while error > 0.1:
        previous, x = x, x / 2
        error = np.abs(previous - x).max()
    return previous


@program
def plain_range_with_a_break(x):
    for _ in range(100):
        x = x * 1.5
        if np.abs(x).sum() > 40:
            break
    for k, gain in enumerate([2.0, 3.0, 4.0]):
        if x[k] < 0:
            break
        x = x + gain
    for i in itertools.count(3):
        if i > x.sum():
            break
    return x, i


@program
def nested_exits(x, n):
    for i in range(n):
        for v in x:
            if v < 0:
                break
            if v + i > 5:
                return x + v
            if v == 2:
                continue
            x = x + 0.5
        else:
            continue
        x = -x
    if n == 1:
        if x[0] > 1:
            return x * 0
        y = x + 1
    else:
        y = x - 1
    return y


@program
def assignment_by_index(x, n):
    x = alias = x.copy()
    out = np.zeros(3, np.float32)
    for i in range(len(x)):
        out[i] += x[i] * 2
        if x[i] > 1:
            x[i], x[0] = x[0], x[i]
    for _ in range(n):
        x *= 2
    return out, alias


@program
def zipped(x):
    table, weights = np.array([5, 6, 7], np.float32), [0.5, 1.5, 2.5, 3.5]
    best = x[0]
    for i, (a, b, w) in enumerate(zip(x, x[1:], weights, strict=False)):
        best = max(best, a * b * w + table[i])
    return best


@program
def filtered(x):
    kept = [x[0]]
    for v in x:
        if v > 1 or v in (-2.0, -1.0):
            kept.append(v * 2)
    total = x[0] * 0
    for v in kept:
        total += v
    return np.stack(kept), len(kept), total, kept[-1]


@program
def containers(x, n):
    state = {"h": x, "count": 0}
    pair, scratch = [x, -x], x * 2
    while (m := state["count"]) < n:
        state["h"] = state["h"] + pair[0]
        state["count"] += 1
        pair[0], pair[1] = pair[1] * 2, pair[0]
    del scratch
    return state["h"], pair[0], m


@dataclasses.dataclass
class State:
    x: object
    steps: int = 0
    label: str = "state"


@program
def nested_function(x, n):
    calls = 0

    def shrink(state):
        nonlocal calls
        calls += 1
        if state.x.max() > 2:
            return State(state.x / 2, state.steps + 1)
        return state

    state = State(x)
    for _ in range(n):
        state = shrink(state)
    return state.x, state.steps, calls


@program
def sorted_and_searched(x):
    x, low, high, positive = x.copy(), 0, len(x), 0
    for i in range(len(x)):
        positive += x[i] > 0
        for j in range(len(x) - 1 - i):
            if x[j] > x[j + 1]:
                x[j], x[j + 1] = x[j + 1], x[j]
    while low < high:
        middle = (low + high) // 2
        is_below = bool(x[middle] < 2)
        if is_below is True:
            low = middle + 1
        else:
            high = middle
    return x, low, positive


@program
def stack_of_numbers(x):
    pending, total = [x[0]], 0.0
    for v in x:
        pending += [v, -v]
    while pending:
        total = total * 0.5 + pending.pop()
    return total


@program
def truth_of_numbers(x, n):
    y = x if n else -x
    return y, (n and n + 1), int(x[0]) or 7, not n


@pytest.mark.parametrize("function", PROGRAMS, ids=lambda function: function.__name__)
def test_a_program_agrees_with_python(function):
    xs = [np.array(v, np.float32) for v in ([1, 2, 3], [-1, -2, -3], [9, 8, -1])]
    ns = [np.array(n) for n in ((1, 5) if function is append_stack else (0, 1, 5))]
    examples = {"x": xs, "n": [np.array(6), np.array(27)] if function is collatz else ns}
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    types = [{"x": mk.float32["N"], "n": mk.int64}[name] for name in names]
    model = mk.trace(mk.script(function), *types)
    assert_agrees(model, function, itertools.product(*(examples[name] for name in names)))


def test_a_model_reads_like_a_written_one():
    @mk.script
    def smooth(x, n):
        y = x
        for _ in range(n):
            half = y * 0.5
            y = half + x
        return y

    [loop] = mk.trace(smooth, mk.float32["N"], mk.int64).proto.graph.node
    body = loop.attribute[0].g
    assert list(loop.input) == ["n", "", "x"]
    assert [(node.op_type, node.output[0]) for node in body.node[:2]] == [
        ("Mul", "half"),
        ("Add", "y_0"),
    ]
    assert op_types(mk.trace(mk.script(early_return), mk.float32[3])).count("If") == 1
    assert op_types(mk.trace(mk.script(for_break), mk.float32[3], mk.int64)).count("Loop") == 1
    assert op_types(mk.trace(mk.script(do_while), mk.float32[3])).count("Div") == 1


class Base:
    def gain(self):
        return 2.0


class Net(Base):
    def __init__(self):
        self.__layers = [op.Relu, op.Neg]

    @mk.script
    def __call__(self, x, bias=None):
        for layer in self.__layers:
            x = layer(x)
        if hasattr(self, "missing") or bias is not None:
            raise NotImplementedError
        if x.sum() < -3:
            x = x * super().gain() * Net.one()
        return x

    @mk.script
    @staticmethod
    def one():
        return 1.0


def test_methods_and_plain_conditions():
    model = mk.trace(Net(), mk.float32["N"])
    assert [node.op_type for node in model.proto.graph.node][:2] == ["Relu", "Neg"]
    assert_agrees(model, Net(), [[np.float32([1, 2])], [np.float32([3, 4])]])


@pytest.mark.parametrize("decorators", [(mk.script, mk.function), (mk.function, mk.script)])
def test_under_a_function_and_verify_trace(decorators):
    function = decorators[1](decorators[0](while_halve))
    report = mk.verify_trace(function, (np.float32([8, 1]),), test_args=[(np.float32([1]),)])
    assert [f.name for f in report.model.proto.functions] == ["while_halve"]


def test_a_closure_over_a_plain_graph_and_lambdas():
    g = mk.Graph("g")
    x = g.input("x", mk.float32)
    first, second = mk.script(lambda: x if x > 0 else -x), mk.script(lambda: x + 1 if x else x)
    model = g.output("a", first()).output("b", second()).build()
    assert [float(y) for y in model.run({"x": -2}).values()] == [2, -1]


def test_a_sequence_is_iterated():
    @mk.script
    def longest(items):
        size = 0
        for item in items:
            size = max(size, len(item))
        return size

    model = mk.trace(longest, mk.sequence_of(mk.float32[None]))
    assert model.run({"items": [np.ones(n, np.float32) for n in (2, 5, 1)]})["output"] == 5


def test_on_arrays_it_is_the_function_as_written():
    @mk.script
    def fails(x):
        if x > 0:
            raise ValueError

    with pytest.raises(ValueError, match=r"^$") as raised:
        fails(np.array(1))
    assert raised.traceback[-1].frame.code.raw is fails.__wrapped__.__code__
