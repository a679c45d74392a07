"""Views, lists, comprehensions and builtins on data agree with running them."""

import collections
import dataclasses
import itertools
import math
import types

import numpy as np
import pytest

import modelkit as mk
from tests.support.building import op_types
from tests.support.scripts import assert_agrees

PROGRAMS = []
EXAMPLES = [[np.float32([[1, 2], [5, 4], [3, -1]])], [np.float32([[0.5, 1]])]]


def program(function):
    PROGRAMS.append(function)
    return function


@program
def chained_indices(m):
    plain, like = np.zeros((3, 2), np.float32), np.zeros_like(m)
    for i in range(len(m)):
        plain[i][1] = m[i][0]
        like[i][0] += m[i][1]
    return plain, like


@program
def rows_written_in_place(m):
    m = m.copy()
    for row in m:
        row *= 2
    for row in m[1:]:
        for j in range(len(m) - 1):
            row[j] += j + 1
    head = m[:1]
    if m.sum() > 5:
        head[:] = 0
    return m, head


@program
def an_array_written_ahead_of_its_loop(m):
    sums = np.zeros((3, 2), np.float32)
    for i, row in enumerate(sums):
        if i < 2:
            sums[i + 1] = row + m[0]
    return sums


@program
def updates_of_attributes_and_items(m):
    box, state = types.SimpleNamespace(total=np.zeros(2, np.float32), count=0), {"h": m[0] * 0}
    for row in m:
        box.total += row
        box.count += row[0] > 1
        state["h"] += row
    return box.total, box.count, state


@program
def bools_as_numbers(m):
    count = 0
    for row in m:
        count = count + (row[0] > 1)
    return count, m * (m > 2), 1 - (m > 2), (m > 2) + (m > 3)


@program
def list_methods(m):
    rows, counts = [m[0]], [0] * 3
    for i, row in enumerate(m):
        rows = rows + [row * 2]  # noqa: RUF005
        counts[i // 2] += 1
    others = [m[0] * 9] + rows[1:]  # noqa: RUF005
    others[-1] = m[0]
    both = list(rows)
    both += others
    both.insert(-len(m), m[0] * 5)
    both.insert(99, m[0] * 6)
    del both[0]
    both.reverse()
    return np.vstack(both), np.hstack(others[::-1]), np.mean(rows), np.array(counts)


@program
def a_list_that_may_stay_empty(m):
    large = []
    for v in m.ravel():
        if v > 2 and v not in large:
            large.append(v)
    return np.array(large), sum(large), np.array(large).ndim


@program
def comprehensions(m):
    rows = [[row * j for j in range(3)][2] for row in m if row[0] > 0]
    m = [m for m in m]  # noqa: C416
    first, _ = [(v, -v) for v in m[0]]  # A known length gives a list of anything.
    return np.stack(rows), sum(v > 2 for row in m for v in row), max(r[1] for r in m), first[1]


@program
def any_and_all_stop_early(m):
    is_large = any(m[i, 0] > 0 for i in range(len(m) + 9))  # The later rows do not exist.
    return is_large, all(row.sum() > 2 for row in m), any(map(np.all, (m > 0, m > 9)))


@program
def extremes(m):
    return max(range(2), key=lambda j: m[0, j]), min(m[:, 1]), min((m[0], -m[0]), key=np.sum)


@program
def functions_of_math(m):
    total = 0.0
    for i in range(1, len(m) + 1):
        total += math.sqrt(i) + math.log(i, 2) + math.floor(i / 2) + round(m[i - 1, 0] * 3)
    return total


@program
def a_value_is_an_array(m):
    return (
        isinstance(m, np.ndarray),
        type(m) is np.ndarray,
        np.isscalar(len(m)),
        m * np.float32(len(m)),
    )


@program
def shapes_compared(m):
    return m.shape == (3, 2), m.shape != m[:1].shape, 2 in range(0, len(m), 2)


@program
def every_path_leaves_the_while(m):
    limit = m[0, 0] + 9
    while limit > m.sum():
        for row in m:
            if row[0] > 2:
                return row
        break
    return m[0]


Pair = collections.namedtuple("Pair", "total steps")


@program
def named_tuples(m):
    pair = Pair(m[0], 0)
    for row in m:
        pair = Pair(pair.total + row, pair.steps + 1)
    return pair


@program  # noqa: RET503
def returns_from_an_endless_for(m):
    for i in itertools.count():
        if i * i > m.sum():
            return i


@pytest.mark.parametrize("function", PROGRAMS, ids=lambda function: function.__name__)
def test_a_program_agrees_with_python(function):
    assert_agrees(mk.trace(mk.script(function), mk.float32["N", 2]), function, EXAMPLES)


def test_a_branch_passes_a_list_on_at_opset_13():
    model = mk.trace(mk.script(a_list_that_may_stay_empty), mk.float32["N", 2], opset=13)
    assert_agrees(model, a_list_that_may_stay_empty, EXAMPLES)


def test_a_loop_over_no_rows_is_no_node():
    model = mk.trace(mk.script(bools_as_numbers), mk.float32[0, 2])
    assert "Loop" not in op_types(model)


def test_a_sum_of_ones_own_is_called():
    def sum(items):
        return next(items)

    def first(m):
        return sum(m * k for k in (2, 3))

    assert_agrees(mk.trace(mk.script(first), mk.float32["N", 2]), first, EXAMPLES)


def test_a_dataclass_names_a_lone_nested_key():
    state = dataclasses.make_dataclass("State", ["h", "cache"])
    model = mk.trace(lambda s: s.h + s.cache["k"], state(mk.float32, {"k": mk.float32}))
    assert list(model.inputs) == ["h", "cache_k"]


def test_a_mask_counts_as_numbers_beside_an_array_without_promotion():
    def function(x):
        return (x > 0) * np.float32([1, 2])

    model = mk.trace(function, mk.float32["N", 2], promote=False)
    assert_agrees(model, function, EXAMPLES, exact_types=True)
