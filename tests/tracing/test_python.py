"""Ordinary Python needs no decorator: callees, classes, text, numbers and the rest."""

import collections
import contextlib
import copy
import dataclasses
import functools
import itertools
import logging
import math
import operator
from typing import Annotated

import numpy as np
import pytest
import scipy.special

import modelkit as mk
from tests.support.scripts import check, count_nodes, defined

PROGRAMS = []
VECTORS = [np.float32([3, -1, 4, -1.5]), np.float32([-2, -7, 1])]
TABLE = np.arange(12.0).reshape(4, 3)
CODES = {1: 0.5, 3: 0.25, -2: 8.0}


def program(function):
    PROGRAMS.append(function)
    return function


def clipped(v):
    return v if v.sum() > 0 else np.zeros(len(v), v.dtype)


@program
def a_list_that_grows_while_it_is_read(x):
    todo, shrinking, total = [0], [1, 2, 3, 4], 0
    for k in todo:
        if k < len(x):
            todo.append(k + 1)
    for item in shrinking:
        total += item
        if x.sum() > 0:
            shrinking.pop()
    return len(todo), total


@program
def a_stack_that_starts_empty(x):
    stack = []
    for v in x:
        while stack and stack[-1] < v:
            stack.pop()
        stack.append(v)
    return np.array(stack)


@program
def a_number_widens_a_list_of_scalars(x):
    small = abs(x).astype(np.uint8)
    return np.diff([0] + list(small)), np.array(list(x) + [0.5]), sum([0] + list(small))  # noqa: RUF005


@program
def a_list_that_is_written_at_computed_positions(x):
    parents, k = [0, 0, 1, 2], np.argmax(x)
    while parents[k] != k:
        parents[k] = parents[parents[k]]
        k = np.int64(parents[k])
    return np.array(parents)


@program
def one_number_that_each_path_keeps_in_another_variable(x):
    first = float(x[0])
    if len(x) > 1:
        if first > 0:
            return first
        kept = first
    else:
        kept = 0.5
    return kept * 2


@program
def rows_of_numbers(x):
    boxes, pairs = [[0, 0.5, 1]], []
    for i, v in enumerate(x):
        pairs.append((i, i + 1))
        if v > 0:
            boxes.append([i, v, 2])
    scaled = [(v, v * 2) for v in x]
    return np.array(boxes), np.vstack(pairs + pairs), np.array(scaled), len(boxes)


@program
def a_table_of_tuples(x):
    step, weight = [(0, 0.5), (1, 2.5), (-1, 4.0)][np.argmax(x)]
    return np.roll(x, step) * weight


@program
def searches(x):
    items = x.tolist()
    first = next((i for i, v in enumerate(x) if v > 2), -1)
    nearest = min(range(len(x)), key=lambda i: abs(x[i]))
    return first, nearest, items.index(max(items)), max([v for v in items if v > 2], default=0.5)


@program
def none_among_other_items(x):
    found = 1 if x.sum() > 0 else None
    return None in (found, 2), (found, 1) == (None, 1), operator.is_(found, None)


@program
def attributes_of_functions_and_of_lists(x):
    class Items(list):
        pass

    def count():
        count.calls += 1

    count.calls, items = 0, Items()
    items.seen = 0
    for v in x:
        if v > 0:
            count()
            items.seen += 2
    return count.calls, items.seen


class Vector:
    def __init__(self, items):
        self.items = items if items.max() > 2 else items * 2

    def __add__(self, other):
        return Vector(clipped(self.items + other.items))

    def __rmul__(self, gain):
        return Vector(np.asarray(self.items) * gain)

    def __neg__(self):
        return Vector(clipped(-self.items))

    def __len__(self):
        return len(self.items)

    def __getitem__(self, position):
        return self.items[int(position)]

    def __call__(self, gain):
        return self.__scaled(gain)

    def __scaled(self, gain):
        return clipped(self.items) * gain

    @property
    def top(self):
        return max(self.items)


class Shifted(Vector):
    def __init__(self, items):
        if items.sum() > 0:
            super().__init__(items + 1)
        else:
            super().__init__(items)


@dataclasses.dataclass
class Box:
    low: np.ndarray
    high: np.ndarray

    def __post_init__(self):
        self.is_array = isinstance(self.low, np.ndarray)


@program
def special_methods(x):
    v = -(Vector(x) + 2 * Shifted(x))
    return v(3), v.top, v[len(v) - 1]


@program
def wrappers(x):
    cached = functools.lru_cache(lambda n: np.ones(n))
    return functools.partial(clipped, x)(), cached(len(x)), list(map(clipped, [x, -x]))


@program
def reduces(x):
    return functools.reduce(lambda a, b: a if a.sum() > b.sum() else b, [x, -x, x * 2])


@program
def classes(x):
    answers = [isinstance(x, np.ndarray), type(x) is np.ndarray, isinstance(x[0], np.float32)]
    answers += [isinstance(x[0], np.ndarray), np.isscalar(x[0]), isinstance(len(x), int)]
    answers += [hasattr(x, "name"), hasattr(x, "shape"), hasattr(len(x), "shape"), np.iterable(x)]
    answers += [
        isinstance(float(x[0]), float),
        x.flags.c_contiguous,
        x.flags["W"],
        np.asarray(x) is x,
    ]
    answers += [getattr(x, "columns", None) is None, Box(x, x).is_array, np.iterable(x[0])]
    return x[0] + np.array(answers)


@program
def generators(x):
    def parts(v):
        for k in range(3):
            if v.sum() > 0:
                v = v * 2
            yield np.asarray(v)[: len(v) - k].sum()
        yield from (v.max(), v.min())

    return np.array(list(parts(x))), sum(next(iter(parts(-x))) for _ in range(2))


@program
def contexts_and_matches(x):
    with np.errstate(all="ignore"), contextlib.suppress(KeyError):
        x = x + 1
        return {}["absent"]
    match x.ndim, x:
        case 1, vector:
            return clipped(vector)
    return None


@program
def plain_errors_are_caught(x):
    try:
        x = x.columns
    except AttributeError:
        x = x * 2
    for v in x:
        try:
            x = x + len(v)
        except TypeError:
            x = x + v
        finally:
            x = x / 2
    return x


@program
def reports(x):
    logging.getLogger(__name__).info(f"{len(x)} rows, {x.mean():.3f}, " + str(x.shape))
    message = "{} of {}".format(x[0], "%d" % len(x))  # noqa: UP031
    logging.getLogger(__name__).info(message)
    return x


@program
def lookups(x):
    k = int(x[0])
    return CODES[k], CODES.get(k + 1, -1.0), k in CODES, k in {3, 4, 5, 6}, TABLE[k], "abc"[0]


@program
def lookups_that_may_fail(x):
    found = CODES.get(int(x[1]) + 2)
    return 0.0 if found is None else found


@program
def sets_of_sizes(x):
    shapes, signs = {x.shape, (x * 2).shape}, {np.sign(x[0]), np.sign(x[1]), 1}
    return len(shapes), shapes.pop()[0], len(signs), -1 in signs, len({len(x), 4})


@program
def strings_by_index(x):
    return ["low", "high"][int(x.sum() > 0)]


@program
def starts_as_none(x):
    best = previous = None
    total = 0.0
    for v in x:
        if best is None or v > best:
            best = v
        if previous is not None:
            total += float(v - previous)
        previous = v
    return best * 2, total


@program
def lists_of_numbers(x):
    weights = [0.5] * len(x)
    weights[0] = 2.0
    counts = list(range(len(x)))
    counts.extend(range(2, len(x)))
    return x * weights[0], np.array(weights), sum(counts), max(counts), np.array(x.tolist())


@program
def returns_an_empty_list_early(x):
    def positive(v):
        if v.max() < 2:
            return []
        return [item for item in v if item > 0]

    return np.array(positive(x), np.float32)


@program
def python_numbers(x):
    n, v = len(x), float(x[0])
    return n / 3, n // 3, -n % 3, 2**n, 10**-n, n**0.5, v // 2, divmod(n, 3), abs(-n), n << 3


@program
def rounds(x):
    v = float(x[0])
    return round(v / 2), round(v + 0.675, 2), round(v * 0.125, 2), round(len(x) * 25, -1)


@program
def numbers_beside_narrow_scalars(x):
    small = (x * 20).astype(np.int8)
    total = 0
    for v in small[:2]:
        total = total + v
    return total, max(x[0], 1e-8) * x, x * max(len(x), 2)


@program
def complex_numbers(x):
    z, c, steps = 0, complex(float(x[0]) / 9, float(x[1]) / 9), 0
    while abs(z) < 2 and steps < 20:
        z = z * z + c
        steps += 1
    return steps


@program
def methods_of_arrays(x):
    return (
        TABLE.T[:, : len(x)].dot(x),
        TABLE.take(x.argmax()),
        TABLE.ravel()[: len(x)].reshape(len(x), 1),
    )


@program
def copies(x):
    box = copy.deepcopy(Box(x, x * 2))
    box.low += 1
    return x, dataclasses.replace(box, high=box.low).high, operator.itemgetter(0)(x)


@program
def named_tuples(x):
    pair = collections.namedtuple("Pair", "low high")(x.min(), x.max())
    return pair._replace(low=pair.low * 2)


@program
def iterators(x):
    pairs = itertools.product(range(2), repeat=2)
    return sum(x[i] * x[j] for i, j in pairs), [
        v * k for k, v in zip(range(9, 7, -1), x[:2].copy(), strict=False)
    ][1]


@program
def closures(x):
    total = 0.0

    def add(v):
        nonlocal total
        if v > 0:
            total += float(v)

    for v in x:
        add(v)
    return total


@program
def libraries(x):
    return (
        scipy.special.softmax(x),
        scipy.special.logsumexp(x),
        np.polyval([1, 2, 3], x),
        np.cov(np.stack([x, x * x])),
    )


@pytest.mark.parametrize("function", PROGRAMS)
def test_a_program_agrees(function):
    check(function, *VECTORS)


_UNARY = "sqrt exp log log2 log10 log1p expm1 exp2 cbrt sin cos tan asin acos atan sinh cosh tanh"
_UNARY += " asinh atanh erf erfc gamma lgamma fabs floor ceil trunc degrees radians modf frexp ulp"


@pytest.mark.parametrize("name", [*_UNARY.split(), "isnan", "isfinite"])
def test_math_of_one_float(name):
    check(lambda x: getattr(math, name)(float(x)), 0.3, 0.875)


@pytest.mark.parametrize("name", ["atan2", "hypot", "copysign", "fmod", "remainder", "isclose"])
def test_math_of_two_floats(name):
    check(lambda x, y: getattr(math, name)(x, y), (7.0, -2.0), (-5.0, 2.0), (2.0, 2.0))


@pytest.mark.parametrize("name", ["gcd", "lcm", "comb", "perm"])
def test_math_of_two_integers(name):
    check(lambda n, k: getattr(math, name)(n, k), (12, 8), (3, 7), (0, 0), (20, 9))


def test_the_rest_of_math():
    def rest(x, n):
        near = math.isqrt(n * n - 1), math.isqrt(n * n), math.factorial(n % 20)
        return near, math.fsum(x), math.prod(x.shape), math.dist(x, x[::-1]), math.ldexp(x[1], 3)

    check(rest, ([1e16, 1.0, -1e16, 2.0], 3_000_000_011), ([1.0, 2.0], 1))


def test_a_function_without_source_traces_where_that_is_right():
    scope = {"np": np}
    exec("f = lambda x: x / 255 if isinstance(x, np.ndarray) else x", scope)
    check(scope["f"], *VECTORS)
    assert mk.Value.__getattribute__ is object.__getattribute__


@pytest.mark.parametrize(
    "body",
    [
        "return x if x.sum() > 0 else -x",
        "return x * 2 if type(x) is np.ndarray else x",
        "return x * 2 if str(x[0]) == '1.0' else x",
        "return x * {1.0: 2}.get(x[0], 1)",
        "return np.array([1.0] * x.shape[0])",
        "try:\n  return x * float(x[0])\n except Exception:\n  return x",
        "return x + np.random.rand()",
    ],
)
def test_a_function_without_source_is_refused_where_it_would_be_wrong(body):
    scope = {"np": np}
    exec(f"def f(x):\n {body}", scope)
    with pytest.raises(mk.BuildError):
        mk.trace(scope["f"], mk.float32["N"])


def test_a_file_that_has_changed_is_not_believed():
    text = "def f(x):\n    return x + 1 if x > 0 else x\n"
    function = defined(text, "<edited>")["f"]
    defined(text.replace("+ 1", "+ 2"), "<edited>")
    with pytest.raises(mk.BuildError, match="has changed since it was imported"):
        mk.trace(function, mk.int64)


def test_each_of_two_lambdas_on_a_line_is_itself():
    first, second = (lambda x: x + 1 if x > 0 else x), (lambda x: x + 2 if x > 0 else x)
    check(first, 1)
    check(second, 1)


def test_long_sums_chains_and_deep_calls():
    cases = "".join(f"    elif k == {i}:\n        x = x * {i}\n" for i in range(1, 400))
    total = " + ".join("x" * 400)
    text = f"def f(x, k=399):\n    if k == 0:\n        pass\n{cases}    return {total}\n"
    check(defined(text, "<long>")["f"], 1.5)

    def deep(x, levels=600):
        if levels == 0:
            return x
        return deep(x, levels - 1) + 1

    check(deep, 1.5)


def test_endless_recursion_is_refused():
    def endless(x):
        return endless(x)

    with pytest.raises(mk.BuildError, match="deep"):
        mk.trace(endless, mk.float32)


def test_types_come_from_annotations():
    def f(x: mk.float32["N", 3], n: int, gain: Annotated[np.ndarray, mk.float64[3]], k=2):  # noqa: F821
        return x * n * gain * k

    assert mk.trace(f).inputs == {"x": mk.float32["N", 3], "n": mk.int64, "gain": mk.float64[3]}
    with pytest.raises(mk.BuildError, match="needs a type for v"):
        mk.trace(clipped)


def test_implements_stands_in_for_compiled_code():
    with pytest.raises(mk.BuildError, match=r"scipy.special.tandg is compiled.*mk.implements"):
        mk.trace(lambda x: scipy.special.tandg(x), mk.float32["N"])

    @mk.implements(scipy.special.sindg)
    def sindg(x):
        return np.sin(np.deg2rad(x)) if len(x) else x

    check(lambda x: scipy.special.sindg(x) + scipy.special.sindg(30), *VECTORS)
    g = mk.Graph("g")
    assert scipy.special.sindg(g.input("x", mk.float32[2])).type == mk.float32[2]


def test_a_refusal_shows_the_users_line_and_then_the_librarys():
    import scipy.optimize

    def fit(x):
        return scipy.optimize.nnls(np.eye(3), x)[0]

    with pytest.raises(mk.BuildError, match=r"^scipy.optimize.nnls") as raised:
        mk.trace(fit, mk.float64[3])
    *_, own, foreign = str(raised.value).splitlines()
    assert "scipy.optimize.nnls(np.eye(3), x)" in own and "_nnls.py" in foreign


def test_the_line_that_widened_is_shown():
    def network(x):
        scaled = x * np.sqrt(2)
        return (scaled + 1).Conv(np.ones((1, 1, 3), np.float32))

    with pytest.raises(mk.BuildError, match=r"float64 came in at this line.*\n.*np.sqrt\(2\)"):
        mk.trace(network, mk.float32[1, 1, 8])


def test_a_long_range_is_a_loop_where_its_body_allows():
    def decay(x):
        for i in range(5000):
            x = x * 0.999 + i % 3
        return x

    assert count_nodes(check(decay, *VECTORS)) < 40

    def by_name(x):
        gains = {f"layer{i}": 1 - i / 1000 for i in range(600)}
        for i in range(600):
            x = x * gains[f"layer{i}"] - 0.5
        return x

    assert count_nodes(check(by_name, *VECTORS), "Loop") == 0


def test_a_loop_is_unrolled_if_what_follows_needs_that():
    def counted(x):
        rank, rows = 0, []
        for _ in range(600):
            x, rank = x * 0.99 + 1, rank + 1
            rows.append(x)
        first, *_ = rows
        return first.reshape([1] * (rank // 300) + [-1])

    check(counted, *VECTORS)
