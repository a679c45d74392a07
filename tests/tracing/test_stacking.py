"""What a loop appends or assigns is a scan output, and the model still does what Python does."""

import itertools
import random

import numpy as np
import pytest

import modelkit as mk
from modelkit import op
from modelkit.protos.walk import all_nodes
from tests.support.generated import seeds
from tests.support.runtimes import runners
from tests.support.scripts import assert_agrees, assert_fails, count_nodes, defined

MATRIX = mk.float32["N", "D"]
EXAMPLES = [[np.float32(np.sin(np.arange(n * d)).reshape(n, d))] for n, d in [(4, 3), (1, 2)]]
EMPTY = [[np.zeros((0, 3), np.float32)]]


def in_loops(model):
    loops = [node for node in all_nodes(model.proto) if node.op_type == "Loop"]
    assert loops
    return {node.op_type for loop in loops for node in all_nodes(loop.attribute[0].g)}


def appended(x):
    out = []
    for row in x:
        out.append(row * 2)
    return np.array(out, np.float32).reshape(x.shape), len(out)


def joined(x):
    first, second = [x[0]], []
    for row in x:
        first.append(row + 1)
        second.append(row)
    first.append(first[-1] * 2)
    return np.stack(first, 1), np.concatenate(second), np.vstack(second), first[1]


def appended_until(x):
    sums, total = [], x[0] * 0
    while total.max() < 3:
        total = total + abs(x[0]) + 1
        sums.append(total)
    return np.array(sums)


def comprehension(x):
    return np.array([row.sum() for row in x], np.float32)


def rows(x):
    y, state = np.zeros_like(x), np.zeros(x.shape[1], np.float32)
    for i in range(len(x)):
        state = np.tanh(state + x[i])
        y[i] = state
    return y


def columns(x):
    y = np.ones_like(x)
    for j in range(x.shape[1] - 1):
        y[:, j + 1] = x[:, j]
    return y


def recurrence(x):
    y, z = x.copy(), x * 0
    for i in range(1, len(x)):
        y[i] += y[i - 1] / 2
        z[i] = y[i] * 3
    return y, z


def from_the_last_row(x):
    y = x + 1
    for i in range(len(x)):
        y[i] = y[i - 1] * x[i]
    return y


def nested(x):
    y = np.zeros((len(x), len(x)), np.float32)
    for i in range(len(x)):
        for j in range(len(x)):
            y[j, i] = x[i] @ x[j] + i
    return y


def overwritten(x):
    y = np.zeros((2, x.shape[1]), np.float32)
    for i in reversed(range(len(x))):
        y[i % 2 - 2] = x[i]
    return y


def broken_off(x):
    y = np.zeros_like(x)
    for i in range(len(x)):
        y[i] = x[i]
        if x[i].sum() < 0:
            break
    return y


def backwards(x):
    y = x * 2
    for i in range(len(x) - 2, -1, -1):
        y[i] += y[i + 1] / 2
    return y


def along_columns(x):
    y = x.copy()
    for j in range(1, x.shape[1]):
        y[:, j] += y[:, j - 1] / 2
    return y


def several_writes(x):
    y = np.zeros((len(x), 3), np.float32)
    for i in range(len(x)):
        for j in (0, 2, 0):
            y[i, j] = x[i].sum() + j
    return y


def filtered(x):
    y, kept, signed = x * 0, [], []
    for i, row in enumerate(x):
        if row[0] < -0.2:
            signed.append(-row)
        else:
            signed.append(row)
            if row[1] > 0:
                kept.append(row)
        if row[0] > 0.3:
            break
        y[i] = row
    return y, *(np.array(items, np.float32).ravel() for items in (kept, signed))


TAKE_EMPTY = [appended, comprehension, rows, columns, recurrence, from_the_last_row, nested]
TAKE_EMPTY += [overwritten, broken_off, backwards, along_columns, several_writes, filtered]


@pytest.mark.parametrize("function", [*TAKE_EMPTY, joined, appended_until])
def test_an_iteration_copies_nothing_that_earlier_ones_made(function):
    model = mk.trace(function, MATRIX)
    assert_agrees(model, function, EXAMPLES + EMPTY * (function in TAKE_EMPTY), exact_types=True)
    assert not in_loops(model) & {"SequenceInsert", "ScatterND", "Transpose"}
    assert "Sequence" not in model.to_text()
    examples = EXAMPLES + EMPTY * (function in TAKE_EMPTY)
    for changed in (mk.simplify(model), model.with_opset(13)):
        assert_agrees(changed, function, examples)


def test_what_is_seldom_kept_is_not_stacked_in_every_iteration():
    def function(x, steps):
        kept, last = [x], np.zeros((2, *x.shape), np.float32)
        for step in range(steps):
            x = x / 2
            last[step % 2] = x
            if step % 1000 == 0:
                kept.append(x)
        return np.array(kept), last

    model = mk.trace(function, MATRIX, mk.int64)
    assert in_loops(model) >= {"SequenceInsert", "ScatterND"}


def test_rows_that_fill_an_array_are_the_array():
    assert count_nodes(mk.trace(rows, MATRIX), "ScatterND") == 0


def test_a_list_of_small_items_is_a_tensor_whatever_is_done_to_it():
    def function(x):
        kept = [1.0]
        for number in x.ravel():
            if number > 0:
                kept.append(kept[-1] + float(number))
            elif len(kept) > 2:
                kept.insert(-1, kept.pop(0))
        return np.array(kept)

    model = mk.trace(function, MATRIX)
    assert_agrees(model, function, EXAMPLES + EMPTY)
    assert "Sequence" not in model.to_text()


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_a_list_that_is_returned_is_still_a_sequence(dtype):
    model = mk.trace(lambda x: [row.astype(dtype) for row in x], MATRIX)
    for run in runners(model):
        for x in (np.float32([[1, 2], [3, 4]]), np.zeros((0, 2), np.float32)):
            assert [row.tolist() for row in run({"x": x})[0]] == x.tolist()


def test_items_of_several_shapes_stay_in_a_sequence():
    def function(x):
        return np.concatenate([row[row > 0] for row in x])

    model = mk.trace(function, MATRIX)
    assert_agrees(model, function, EXAMPLES)
    assert "SequenceInsert" in in_loops(model)


@pytest.mark.parametrize("is_read", [True, False])
def test_a_row_beyond_the_end_fails_the_run(is_read):
    def function(x):
        y, total = np.zeros_like(x), x[0] * 0
        for i in range(len(x)):
            total = total + x[i]
            y[i + 1] = total
        return (total, y) if is_read else total

    assert_fails(mk.trace(function, MATRIX), *EXAMPLES[0], match="(?i)ind")


def test_a_read_beyond_the_end_fails_though_its_row_is_overwritten():
    def function(x):
        y = x * x[7]
        for i in range(len(x)):
            y[i] = x[i]
        return y

    assert_fails(mk.trace(function, MATRIX), *EXAMPLES[0], match="(?i)ind")


def test_an_index_may_be_all_that_ends_a_loop():
    def function(x):
        y = np.zeros_like(x)
        for i in itertools.count():
            y[i] = x[0]
            if x[0, 0] > 5:
                break
        return y

    assert_fails(mk.trace(function, MATRIX), *EXAMPLES[0], match="(?i)ind")


def test_a_failed_write_leads_to_its_line():
    def function(x):
        y = np.zeros_like(x)
        for i in range(len(x)):
            y[i + 1] = x[i]
        return y

    with pytest.raises(mk.RunError, match=r"y\[i \+ 1\] = x\[i\]"):
        mk.trace(function, MATRIX).run({"x": EXAMPLES[0][0]})


@pytest.mark.parametrize("join", [np.stack, np.array])
def test_an_empty_item_cannot_be_stacked_with_others(join):
    def function(x):
        return join([row[row > 0] for row in x])

    model = mk.trace(function, MATRIX)
    assert_agrees(model, function, np.float32([[[[1, -1], [-1, 2]]], [[[0, 0], [0, 0]]]]))
    assert_fails(model, np.float32([[1, -1], [-1, -1], [2, -1]]), match="(?i)shape|dimension|size")


def test_python_source_builds_a_list_that_starts_empty():
    def function(x):
        rising = []
        for number in x:
            while rising and rising[-1] < number:
                rising.pop()
            rising.append(number)
        return np.array(rising)

    exec(mk.to_python(mk.trace(function, mk.float32["N"])), scope := {})
    assert_agrees(scope["build"](), function, [[np.float32([1, 3, 2])]])


def test_no_items_cannot_be_stacked():
    model = mk.trace(lambda x: np.stack([row for row in x]), MATRIX)  # noqa: C416
    assert_fails(model, *EMPTY[0], match="(?i)ind|empty")


def test_a_graph_can_go_on_after_it_is_built():
    g = mk.Graph("g")
    x = g.input("x", MATRIX)
    items = mk.script(lambda x: [row * 2 for row in x])(x)
    g.output("more", mk.script(joined)(x)[0]).output("rows", mk.script(recurrence)(x)[1])
    first = g.output("y", items.ConcatFromSequence(axis=0, new_axis=1)).build()
    assert "Sequence" not in first.to_text() and first.proto == g.build().proto
    results = g.output("z", items.SequenceAt(0)).build().run({"x": [[1, 2], [3, 4]]})
    assert results["y"].tolist() == [[2, 4], [6, 8]] and results["z"].tolist() == [2, 4]


def test_a_function_has_scan_outputs_too():
    model = mk.trace(mk.function(mk.script(rows)), MATRIX)
    assert_agrees(model, rows, EXAMPLES)
    assert count_nodes(model, "ScatterND") == 0


def test_a_loop_that_is_written_as_an_operator_stays_as_it_is():
    g = mk.Graph("g")
    x = g.input("x", MATRIX)
    start = g.op.SequenceEmpty()
    items = op.Loop(3, None, start, body=lambda _, on, held: (on, held.SequenceInsert(x)))
    g.output("z", mk.script(rows)(x))
    model = g.output("y", items.ConcatFromSequence(axis=0)).build()
    assert "SequenceInsert" in in_loops(model)


def test_a_list_that_a_body_declares_stays_a_sequence():
    def again(_, going, held):
        return going, held.SequenceInsert(held.SequenceAt(0))

    g, declared = mk.Graph("g"), mk.sequence_of(mk.float32[2])
    items = mk.script(lambda x: [row * 2 for row in x])(g.input("x", mk.float32["N", 2]))
    body = mk.subgraph(again, "again", inputs=[None, None, declared], outputs=[None, declared])
    model = g.output("y", op.Loop(1, None, items, body=body).ConcatFromSequence(axis=0)).build()
    assert_agrees(model, lambda x: np.tile(x[0] * 2, 2), [[np.float32([[1, 2]])]])


RANGES = ["n", "1, n", "n - 1", "n - 1, -1, -1", "0, n, 2", "-n, n"]
PLACES = ["i", "i + 1", "i - 1", "i - 2", "-1 - i", "i // 2", "0", "n - 1"]
STEPS = [
    "y[{0}] = y[{1}] + x[i]",
    "y[{0}] = x[i] * 2",
    "y[{0}] += s",
    "y[{0}, 1] = s[0] + i",
    "y[:, ({0}) % 2] = s[0] + i",
    "s = s + y[{0}]",
    "if s[1] > x[i, 0]: y[{0}] = s",
    "if s[1] < x[i, 1]: continue",
    "y[{0}, 1:] = s[1] - i",
    "s = s * 0.5 + x[i]",
    "z = y.copy()",
    "items.append(s + i)",
    "items.append(x[{0}])",
    "s = s + items[-1] * len(items)",
    "if s[0] > 0: items.append(s * 2)",
    "if s[0] > 1: break",
    "for j in range(n): y[j] = s + j",
    "for j in range(i): items.append(x[j])",
    "for j in range(2 + n - n): y[{0}, j] = s[j]",
]


def generated(seed):
    choice = random.Random(seed).choice
    steps = [choice(STEPS).format(choice(PLACES), choice(PLACES)) for _ in range(choice([1, 2, 3]))]
    return "\n    ".join(
        [
            "def f(x):",
            "n, s = len(x), np.ones(x.shape[1], np.float32)",
            f"y, items = {choice(['x + 1', 'np.ones((n + 1, len(s)), x.dtype)'])}, [s * 3]",
            "z = y * 0",
            f"for i in range({choice(RANGES)}):",
            *(f"    {step}" for step in steps),
            f"return y, z, s, {choice(['np.array', 'np.stack', 'np.concatenate'])}(items)\n",
        ]
    )


def test_generated_loops_agree_with_python_or_fail_with_it():
    for seed in seeds(100):
        function = defined(text := generated(seed), f"<loop {seed}>", np=np)["f"]
        model = mk.trace(function, mk.float32["N", 2 if seed % 2 else "D"])
        simple = mk.simplify(model)
        for n in (0, 1, 4):
            x = np.float32(np.sin(np.arange(2 * n) + seed).reshape(n, 2))
            try:
                try:
                    function(x)
                except IndexError:
                    assert_fails(model, x, match=".")
                else:
                    assert_agrees(model, function, [[x]])
                    assert_agrees(simple, function, [[x]])
            except BaseException as error:
                error.add_note(f"seed {seed}, {n} rows:\n{text}")
                raise
