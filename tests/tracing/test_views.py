"""Views and writes in place are NumPy's, under the tracer and in a plain graph."""

import numpy as np
import pytest

import modelkit as mk
from tests.support.scripts import assert_agrees, check, count_nodes

MATRIX = np.arange(12.0).reshape(4, 3) - 4
ANYWHERE, TRACED = [], []


def anywhere(function):
    ANYWHERE.append(function)
    return function


def traced(function):
    TRACED.append(function)
    return function


def bump(part):
    part += 1


@anywhere
def another_name(x):
    y = other = x * 1
    y += 1
    return other


@anywhere
def flat_assigned(x):
    x[1:].flat = [1.0, 2.0]
    return x


@anywhere
def views_of_views(x):
    column, row = x.T[1], x[::-1][0]
    x[1:].reshape(-1)[2:5] *= 2
    column[1:] = 7
    bump(row[None])
    return x, column, row


@anywhere
def overlapping(x):
    x[1:] += x[:-1]
    x[0], x[1] = x[1], x[0]
    return x


@anywhere
def scalars_are_copies(x):
    first, kept = x[0, 0], x[0, 1, ...]
    total = first
    total += 5
    x[0] = 9
    kept += 1
    return first, total, kept, x


@anywhere
def copies_are_apart(x):
    for copy in (x.copy(), x[[0, 1]], x.flatten(), np.array(x, like=x), x.astype(float), +x):
        copy += 1
    return x


@anywhere
def out_and_where(x):
    y = np.zeros_like(x)
    assert np.multiply(x, 2, out=y) is y
    np.negative(x[:, 0], out=y[:, 1], where=x[:, 0] > 0)
    np.copyto(x[:2], y[1], where=x[:2] < 0)
    x[3].fill(8)
    x.sum(axis=1, out=y[:, 2])
    return x, y


@anywhere
def flat_and_sort(x):
    x.T.flat[::5] = [1, 2]
    x[1, ::-1].sort()
    return x


@traced
def numpys_arrays(x):
    pose = np.eye(4)
    corner, both = pose[:2, ::-1], (pose, pose.T)
    corner[0, 1:] = x[0]
    pose[3] += 1
    np.add(pose[2, :3], x[1], out=pose[2, :3])
    return corner, both[1], np.stack(both), pose + bump(pose).__eq__(None)


@traced
def a_row_chosen_by_data(x):
    table = np.arange(6.0).reshape(2, 3)
    row = table[x.argmax() % 2]
    table += 1
    before = row.copy()
    row *= x[0]
    return table, before


@traced
def written_on_data(x):
    counts, rows = np.zeros(3), np.ones((2, 3))
    first = rows[0]
    for row in x:
        if row.sum() > 0:
            counts[0] += 1
            first.fill(2)
            bump(row)
    return counts, rows, x


@traced
def a_large_array_filled_on_data(x):
    large = np.zeros(20_000)
    if x.sum() > 99:
        large.fill(1)
    return large.sum() + x


@traced
def a_view_is_read_in_a_loop(x):
    head, total = x[0], 0.0
    for i in range(len(x)):
        x[0, 0] += i
        total += float(head.sum())
    return total, head


@traced
def writes_ahead_of_the_loop(x):
    for i, row in enumerate(x[:-1]):
        x[i + 1] += row
    return x


@traced
def buffers_change_places(x):
    old, new = x.copy(), np.zeros_like(x)
    for _ in range(len(x)):
        new[1:] = old[:-1] + 1
        old, new = new, old
    new[0] = 5
    return old, new


@pytest.mark.parametrize("function", ANYWHERE + TRACED)
def test_under_the_tracer(function):
    check(function, MATRIX, -np.vstack([MATRIX, MATRIX]))


@pytest.mark.parametrize("function", ANYWHERE)
def test_in_a_plain_graph(function):
    g = mk.Graph("g", promote=True)
    results = function(g.input("x", mk.float64["N", 3]))
    for i, result in enumerate(results if isinstance(results, tuple) else [results]):
        g.output(f"y{i}", result)
    assert_agrees(g.build(), function, [(MATRIX,)])


def test_an_update_of_a_part_is_one_write():
    g = mk.Graph("g")
    x = g.input("x", mk.float64[4, 3])
    x[0] += 1
    assert count_nodes(g.output("y", x).build(), "ScatterND") == 1


def by_layout(x):
    flat = (x.T * 2).reshape(-1)
    flat[0] = 9
    return flat


def test_a_layout_that_is_not_known_is_refused_only_where_it_matters():
    check(by_layout, MATRIX)

    def matters(x):
        x.T.reshape(-1)[0] = 9
        return x

    with pytest.raises(mk.BuildError, match=r"memory layout.*\n.*reshape\(-1\)\[0\] = 9"):
        mk.trace(matters, mk.float64["N", 3])


def test_an_input_of_rank_0_may_be_a_number_or_an_array():
    def counts_down(n):
        start = n
        n -= 1
        return start

    with pytest.raises(mk.BuildError, match="may be a number or an array"):
        mk.trace(counts_down, mk.int64)


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda x: bump(np.broadcast_to(x, (2, 4, 3))), "read-only"),
        (lambda x: x[0].__iadd__(x), "cannot be broadcast"),
        (lambda x: x.astype(int).__iadd__(0.5), "cannot be stored"),
    ],
)
def test_what_numpy_would_not_write_is_an_error(write, words):
    with pytest.raises(mk.BuildError, match=words):
        mk.trace(write, MATRIX)
