"""What a model cannot do as the Python does is refused, with the lines that matter."""

import contextlib
import http
import linecache

import numpy as np
import pytest

import modelkit as mk
from tests.support.scripts import defined

REFUSED = []
LOG, TOTAL = [], 0


def refused_with(*words):
    return lambda function: REFUSED.append(pytest.param(function, words, id=function.__name__))


@refused_with("y is used", "if x.sum() > 0:", "y = x * 2", "return y")
def one_branch_only(x):
    if x.sum() > 0:
        y = x * 2
    return y


@refused_with("shape cannot be assigned", "x.shape = (-1, 1)")
def shape_assigned(x):
    x.shape = (-1, 1)
    return x


@refused_with("changes a list that it reads through an iterator")
def list_grows_under_enumerate(x):
    todo = [0]
    for i, _ in enumerate(todo):
        if i < len(x):
            todo.append(1)
    return len(todo)


@refused_with("would catch the ZeroDivisionError")
def mean_of_what_may_be_nothing(x):
    try:
        return sum(x) / len(x)
    except ZeroDivisionError:
        return 0.0


@refused_with("whether this is None depends on the data")
def none_is_counted(x):
    return [1 if x.sum() > 0 else None].count(None)


@refused_with("whether a bound is None")
def none_as_a_bound(x):
    return x[: 1 if x.sum() > 0 else None]


@refused_with("whether a_max is None")
def none_as_an_option(x):
    return np.clip(x, 0, 1 if x.sum() > 0 else None)


@refused_with("`match` cannot ask whether the data gave True")
def match_of_a_bool(x):
    match bool(x.sum() > 0):
        case True:
            return x
    return -x


@refused_with("`is` cannot compare numbers")
def member_of_an_enum(x):
    return (http.HTTPStatus.OK if x.sum() > 0 else http.HTTPStatus.GONE) is http.HTTPStatus.OK


@refused_with("the order of table is changed")
def keys_reordered(x):
    table = {"a": 1, "b": 2}
    if x.sum() > 0:
        table["a"] = table.pop("a")
    return next(iter(table.values()))


@refused_with("data is changed inside a branch")
def bytes_written(x):
    data = bytearray(1)
    if x.sum() > 0:
        data[0] = 1
    return data[0]


@refused_with("cannot raise for floating-point errors")
def floating_point_errors(x):
    with np.errstate(all="raise"):
        return np.log(x)


@refused_with("a list is changed after it was put in one", "rows.append(row)")
def row_changed_later(x):
    rows = []
    for v in x:
        row = [v, v]
        rows.append(row)
        row[0] = -v
    return np.array(rows)


@refused_with("lists or tuples whose length depends on the data cannot be read")
def rows_compared(x):
    return max([(v, -v) for v in x])


@refused_with("cannot be ordered")
def lists_ordered(x):
    return x.tolist() < [1.0]


@refused_with("has deleted it", "if x.sum() > 0:", "return y")
def deleted(x):
    y = x
    if x.sum() > 0:
        del y
    return y


@refused_with("last is used", "for v in x:", "return last")
def loop_that_may_not_run(x):
    for v in x:
        last = v
    return last


@refused_with("float[N] on one path and int64[N]", "y = x.astype(np.int64)", "y = x + 1")
def two_types(x):
    if x.sum() > 0:
        y = x + 1
    else:
        y = x.astype(np.int64)
    return y


@refused_with("one element type", "while x.sum() > 0:")
def type_changes_in_a_loop(x):
    while x.sum() > 0:
        x = x.astype(np.int64) - 1
    return x


@refused_with("the result is a tensor on one path and None")
def no_result_on_one_path(x):
    if x.sum() > 0:
        return x
    return None


@refused_with("'up' on one path and 'down'")
def two_strings(x):
    mode = "up" if x.sum() > 0 else "down"
    return x if mode == "up" else -x


@refused_with("LOG", "cannot carry")
def appends_outside(x):
    if x.sum() > 0:
        LOG.append(1)
    return x


@refused_with("TOTAL", "cannot carry")
def changes_a_global(x):
    global TOTAL
    for _ in x:
        TOTAL += 1
    return x


@refused_with("seen", "cannot carry")
def changes_a_set(x):
    seen = set()
    if x.sum() > 0:
        seen.add(1)
    return x * len(seen)


@refused_with("cannot carry")
def adds_a_key(x):
    found = {}
    if x.sum() > 0:
        found["x"] = x
    return x * len(found)


@refused_with("y is used")
def handler_hides_nothing(x):
    if x.sum() > 0:
        y = x
    try:
        return y
    except Exception:
        return -x


@refused_with("yield", "if x.sum() > 0:")
def yields(x):
    def parts():
        if x.sum() > 0:
            yield x

    return list(parts())


@refused_with("`next`")
def advances_an_iterator(x):
    gains = iter([2.0, 3.0])
    if x.sum() > 0:
        x = x * next(gains)
    return x * next(gains)


@refused_with("may share memory", "[0] = 7")
def writes_to_an_item_picked_by_a_value(x):
    parts = [x * 2, x * 3]
    parts[len(x) % 2][0] = 7
    return parts


@refused_with("indexed by a value", "if and elif")
def picks_a_layer_by_a_value(x):
    return [np.abs, np.tanh][len(x) % 2](x)


@refused_with("sorted needs its data")
def sorts_in_python(x):
    return sorted(x)[0]


@refused_with("cannot be unpacked")
def unpacks_a_list_of_unknown_length(x):
    first, _ = [v * 2 for v in x]
    return first


@refused_with("x (float[N]) may share memory", "y += 1")
def writes_through_a_conditional_alias(x):
    y = x if x.sum() > 0 else -x
    y += 1
    return x


@refused_with("share memory", "x *= 2")
def appends_one_array_again_and_again(x):
    items = []
    for _ in range(len(x)):
        x *= 2
        items.append(x)
    return np.stack(items)


@refused_with("can only be printed")
def counter_as_text(x):
    for i in range(len(x)):
        x = x * len(f"{i}")
    return x


@refused_with("cannot be a key")
def element_in_a_key(x):
    return x * {(1, 0): 2.0}.get((x[0], 0), 1.0)


@refused_with("can only be printed")
def counter_formatted_with_percent(x):
    for i in range(len(x)):
        x = x * len("%s" % i)  # noqa: UP031
    return x


@refused_with("iterator has been read", "for a, _ in pairs:", "for _, b in pairs:")
def reads_an_iterator_twice(x):
    pairs = zip(x, x, strict=True)
    for a, _ in pairs:
        x = x + a
    for _, b in pairs:
        x = x + b
    return x


@refused_with("may share memory", "table += 5")
def writes_to_an_array_that_a_value_may_be(x):
    table = np.zeros(2, np.float32)
    y = table if x.sum() > 0 else table + 1
    table += 5
    return y


@refused_with("may be a list that was changed", "others.append(x[0])")
def appends_to_what_may_be_another_list(x):
    items = [v * 2 for v in x]
    others = items if x.sum() > 0 else items[1:]
    others.append(x[0])
    return np.stack(items)


@refused_with("the same array depends on the data")
def identity(x):
    y = x if x.sum() > 0 else -x
    return x * 2 if y is x else x


@refused_with("float or int")
def class_of_a_number(x):
    k = 1 if x.sum() > 0 else 2.5
    return x * 2 if isinstance(k, int) else x


@refused_with("sorted needs its data", "return np.array(sorted(x))")
def a_context_hides_nothing(x):
    with contextlib.suppress(Exception):
        return np.array(sorted(x))
    return x


class Forgiving:
    def __enter__(self):
        pass

    def __exit__(self, *_):
        return True


@refused_with("sorted needs its data")
def nor_does_one_that_is_written_by_hand(x):
    with Forgiving():
        x = np.array(sorted(x))
    return x + 1


@refused_with("IndexError on some data", "LOG[7]")
def a_mistake_in_one_branch(x):
    return x * LOG[7] if x.sum() > 0 else x


@refused_with("how often", "seed")
def draws_from_a_seeded_generator_on_data(x):
    generator = np.random.default_rng(0)
    for _ in x:
        x = x + generator.random()
    return x


@refused_with("one bool", "any()")
def ambiguous_truth(x):
    return x if np.stack([x.sum(), x.max()]) > 0 else -x


@pytest.mark.parametrize(("function", "words"), REFUSED)
def test_a_program_is_refused(function, words):
    with pytest.raises(mk.BuildError) as raised:
        mk.trace(function, mk.float32["N"])
    for word in words:
        assert word in str(raised.value)
    assert not LOG


SOURCE = "def f(x):\n    return x if x > 0 else -x\n"


def test_a_function_needs_source_which_a_notebook_cell_has():
    scope = {}
    exec(compile(SOURCE, "<cell 1>", "exec"), scope)
    with pytest.raises(mk.BuildError, match="f cannot be converted, since its source cannot be"):
        mk.trace(scope["f"], mk.float32)
    assert mk.trace(defined(SOURCE, "<cell 2>")["f"], mk.float32).run({"x": -2})["output"] == 2


def test_an_error_in_a_body_has_the_users_line():
    @mk.script
    def wrong(x):
        for _ in x:
            x = x @ np.ones((2, 2), np.float32)
        return x

    with pytest.raises(mk.BuildError, match="MatMul") as raised:
        mk.trace(wrong, mk.float32["N", 3])
    own = [entry for entry in raised.traceback if str(entry.path) == __file__]
    assert "np.ones((2, 2), np.float32)" in linecache.getline(__file__, own[-1].lineno + 1)
