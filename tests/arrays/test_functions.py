"""Each case draws the arguments of one call, and returns the call and its arrays."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.support.numpy_face import (
    ALL,
    NUMBERS,
    OPSETS,
    arrays,
    assert_like_numpy,
    broadcastable,
    dimension_styles,
    examples,
    shapes,
)

CASES = {}


def case(*names):
    def register(make):
        CASES.update(dict.fromkeys(names or [make.__name__], make))
        return make

    return register


def find(name):
    found = np
    for part in name.split("."):
        found = getattr(found, part, None)
    return found


class Draws:
    def __init__(self, data):
        self.draw = data.draw

    def array(self, least=0, most=3, dtypes=ALL, extreme=True):
        return self.draw(arrays(dtypes, shapes(least, most), extreme))

    def like(self, x, shape=None, extreme=True):
        return self.draw(arrays(x.dtype, x.shape if shape is None else tuple(shape), extreme))

    def shape(self, least=0, most=3):
        return self.draw(shapes(least, most))

    def one_of(self, *options):
        return self.draw(st.sampled_from(options))

    def flag(self):
        return self.draw(st.booleans())

    def number(self, low, high):
        return self.draw(st.integers(low, high))

    def axis(self, rank):
        return self.number(-rank, rank - 1) if rank else None

    def axis_or_none(self, rank):
        return self.axis(rank) if self.number(0, 3) else None

    def axes(self, rank, count=None):
        order = self.draw(st.permutations(range(rank)))
        count = self.number(0, rank) if count is None else count
        return tuple(axis - rank * self.flag() for axis in order[:count])

    def any_axes(self, rank):
        return self.axes(rank) if self.flag() else self.axis_or_none(rank)


def calling(f, x, *args, **keywords):
    return lambda x: f(x, *args, **keywords), x


@case("sum", "prod", "mean", "nansum", "nanprod", "nanmean", "average", "add.reduce")
@case("multiply.reduce")
def totals(d, f):
    x = d.array(extreme=False)
    if x.dtype.kind == "f" and x.size and d.flag():
        x.flat[0] = np.nan
    assume(x.size or f is not np.average)
    if f in (np.prod, np.nanprod, np.multiply.reduce):
        x = x[(..., *[slice(2)] * x.ndim)]  # Where a product overflows depends on its order.
    return calling(f, x, axis=d.any_axes(x.ndim), keepdims=d.flag())


@case("max", "min", "amax", "amin", "ptp", "any", "all", "count_nonzero", "nanmax", "nanmin")
@case("maximum.reduce", "fmin.reduce", "logical_and.reduce", "logical_xor.reduce")
def extremes(d, f):
    x = d.array()
    return calling(f, x, axis=d.any_axes(x.ndim), keepdims=d.flag())


@case("reductions with where")
def masked(d, f):
    x, f = (
        d.array(1, extreme=False),
        d.one_of(np.sum, np.prod, np.mean, np.max, np.min, np.any, np.all),
    )
    x = x[(..., *[slice(2)] * x.ndim)]
    keywords = {"axis": d.any_axes(x.ndim)} | ({"initial": 1} if f in (np.max, np.min) else {})
    mask = d.draw(arrays("bool", x.shape[d.number(0, 1) :]))
    return lambda x, mask: f(x, where=mask, **keywords), x, mask


@case()
def median(d, f):
    x = d.array(dtypes=["float32", "float64", "int32", "bool"])
    assume(x.size)
    return calling(f, x, axis=d.any_axes(x.ndim), keepdims=d.flag())


@case()
def array_equal(d, f):
    x, equal_nan = d.array(), d.flag()
    y = d.one_of(x, x[:1] if x.ndim else x, d.like(x), d.like(x, d.shape()))
    return lambda x, y: f(x, y, equal_nan), x, y


@case("var", "std")
def spreads(d, f):
    x = d.array(extreme=False)
    return calling(f, x, axis=d.any_axes(x.ndim), ddof=d.number(0, 2), keepdims=d.flag())


@case("average with weights")
def weighted(d, f):
    x = d.array(1, dtypes=["float32", "float64", "int32"], extreme=False)
    axis = d.axis(x.ndim)
    weights = abs(d.like(x, x.shape if d.flag() else [x.shape[axis]], extreme=False)) + 1
    return lambda x, w: np.average(x, axis, w, returned=True), x, weights


@case("cumsum", "cumprod", "nancumsum", "nancumprod")
def running(d, f):
    x = d.array(0, 2, dtypes=[dtype for dtype in ALL if dtype != "float16"], extreme=False)
    return calling(f, x, d.axis_or_none(x.ndim))


@case("add.accumulate", "maximum.accumulate", "minimum.accumulate", "logical_or.accumulate")
@case("logical_and.accumulate", "logical_xor.accumulate")
def accumulated(d, f):
    x = d.array(1, dtypes=[dtype for dtype in ALL if dtype != "float16"])
    return calling(f, x, d.axis(x.ndim))


@case("subtract.outer", "less.outer", "outer", "kron")
def outers(d, f):
    x = d.array(0, 2, extreme=False)
    return f, x, d.like(x, d.shape(0, 2), extreme=False)


@case()
def diff(d, f):
    x, n = d.array(1), d.number(0, 3)
    axis, extra = d.axis(x.ndim), d.one_of(None, "prepend", "append")
    edge = d.like(x, x.shape if d.flag() else ())
    return lambda x, edge: f(x, n, axis, **({extra: edge} if extra else {})), x, edge


@case("linalg.norm", "linalg.vector_norm")
def norms(d, f):
    x = d.array(1, dtypes=["float32", "float64", "int32"], extreme=False)
    order = d.one_of(2, 1, np.inf, -np.inf, 0, 3, None if f is np.linalg.norm else 2)
    axis = d.any_axes(x.ndim)
    is_matrix = f is np.linalg.norm and (x.ndim if axis is None else np.size(axis)) == 2
    assume(not (is_matrix and order == 2))  # It is tested once, since it takes long to trace.
    return calling(f, x, ord=order, axis=axis, keepdims=d.flag())


@case("argmax", "argmin")
def positions(d, f):
    x = d.array()
    return calling(f, x, d.axis_or_none(x.ndim), keepdims=d.flag())


@case("sort", "argsort")
def sorts(d, f):
    x = d.array(1)
    return calling(f, x, d.axis_or_none(x.ndim), stable=True)


@case()
def unique(d, f):
    x = d.array()
    axis = d.axis(x.ndim) if d.flag() and x.size else None
    if axis is not None and x.ndim > 1:
        x = np.nan_to_num(x)
    return calling(f, x, d.flag(), d.flag(), d.flag(), axis)


@case()
def searchsorted(d, f):
    x, side = np.sort(d.array(1, 1)), d.one_of("left", "right")
    return lambda x, v: f(x, v, side), x, d.like(x, d.shape())


@case()
def isin(d, f):
    x, invert = d.array(), d.flag()
    return lambda x, y: f(x, y, invert=invert), x, d.like(x, d.shape())


@case("nonzero", "argwhere", "flatnonzero", "ravel", "copy", "matrix_transpose", "flipud", "fliplr")
@case("atleast_1d", "atleast_2d", "atleast_3d", "zeros_like", "ones_like")
def plain(d, f):
    return f, d.array()


@case()
def where(d, f):
    condition, left, right = d.draw(broadcastable(3)).input_shapes
    x = d.draw(arrays(ALL, left))
    return f, d.draw(arrays(["bool", "float32"], condition)), x, d.like(x, right)


@case()
def select(d, f):
    x = d.array(dtypes=NUMBERS)
    return lambda x, y: f([x > 2, y > 1], [x, y], 7), x, d.like(x)


@case()
def clip(d, f):
    x = d.array(dtypes=NUMBERS)
    if d.flag():
        return calling(f, x, d.one_of(None, 0, 3), d.one_of(2, 5))
    return f, x, d.like(x, x.shape[1:]), d.like(x, ())


@case("round with decimals")
def rounded(d, f):
    x = d.array(dtypes=["float32", "float64", "int32"], extreme=False)
    return calling(np.round, np.asarray(x * 37 if x.dtype.kind == "i" else x / 7), d.number(-2, 2))


@case()
def astype(d, f):
    x, dtype = np.asarray(abs(d.array(extreme=False))), d.one_of(*ALL)
    return lambda x: x.astype(dtype), x


@case()
def reshape(d, f):
    x, how = d.array(), d.one_of("numbers", "symbols", "vector")
    order = d.axes(x.ndim, x.ndim)
    merged, free, ones = d.flag(), d.number(0, 4), d.number(0, 4)

    def target(shape):
        sizes = [shape[axis] for axis in order]
        if merged and len(sizes) > 1:
            sizes[:2] = [sizes[0] * sizes[1]]
        if free < len(sizes):
            sizes[free] = -1
        return [*sizes[:ones], 1, *sizes[ones:]] if ones < 3 else sizes

    if how == "vector":
        shape = np.array(target(x.shape), np.int64)
        return lambda x, shape: f(x, [shape[i] for i in range(len(target(x.shape)))]), x, shape
    fixed = target(x.shape)
    return lambda x: f(x, fixed if how == "numbers" else target(x.shape)), x


@case("transpose", "permute_dims")
def transposes(d, f):
    x = d.array(0, 4)
    return calling(f, x, d.axes(x.ndim, x.ndim) if d.flag() else None)


@case()
def swapaxes(d, f):
    x = d.array(1, 4)
    return calling(f, x, d.axis(x.ndim), d.axis(x.ndim))


@case()
def moveaxis(d, f):
    x = d.array(1, 4)
    source = d.axes(x.ndim)
    return calling(f, x, source, d.axes(x.ndim, len(source)))


@case("expand_dims", "squeeze")
def unit_axes(d, f):
    x, count = d.array(), d.number(0, 2)
    axes = d.axes(x.ndim + count, count)
    return calling(f, np.expand_dims(x, axes) if f is np.squeeze else x, axes)


@case()
def broadcast_to(d, f):
    own, other = d.draw(broadcastable(2)).input_shapes
    x = d.draw(arrays(ALL, own))
    return lambda x, y: f(x, y.shape), x, np.zeros(np.broadcast_shapes(own, other))


@case()
def broadcast_arrays(d, f):
    return f, *(d.draw(arrays(ALL, shape)) for shape in d.draw(broadcastable(3)).input_shapes)


@case()
def meshgrid(d, f):
    keywords = {"indexing": d.one_of("xy", "ij"), "sparse": d.flag()}
    return lambda *xs: f(*xs, **keywords), *(d.array(1, 1) for _ in range(d.number(1, 3)))


@case("concatenate", "append")
def joined(d, f):
    x = d.array(1)
    axis, shape = d.axis_or_none(x.ndim), list(x.shape)
    shape[axis or 0] = d.number(0, 3)
    join = f if f is np.append else lambda x, y, axis: f([x, y, x], axis)
    return lambda x, y: join(x, y, axis), x, d.like(x, shape)


@case("stack", "hstack", "vstack", "dstack", "column_stack")
def stacked(d, f):
    x = d.array()
    extra = [d.axis(x.ndim + 1)] if f is np.stack else []
    return lambda x, y: f((x, y), *extra), x, d.like(x)


@case("split", "array_split", "hsplit", "vsplit", "dsplit")
def splits(d, f):
    x = d.array(3 if f is np.dsplit else 1)
    cuts = d.number(1, 3) if d.flag() else [d.number(-2, 5) for _ in range(d.number(0, 3))]
    return calling(f, x, cuts, *([d.axis(x.ndim)] if f in (np.split, np.array_split) else []))


@case()
def tile(d, f):
    return calling(f, d.array(), d.shape() if d.flag() else d.number(0, 3))


@case()
def repeat(d, f):
    x = d.array()
    axis = d.axis_or_none(x.ndim)
    size = x.size if axis is None else x.shape[axis]
    counts = d.draw(arrays("uint8", d.one_of((), (1,), (size,)), extreme=False)).astype(np.int64)
    return calling(f, x, counts, axis) if d.flag() else (lambda x, n: f(x, n, axis), x, counts)


@case()
def flip(d, f):
    x = d.array()
    return calling(f, x, d.any_axes(x.ndim))


@case()
def roll(d, f):
    x, shift = d.array(), d.number(-7, 7)
    axis = d.axes(x.ndim, x.ndim) if d.flag() and x.ndim else d.axis_or_none(x.ndim)
    return (
        calling(f, x, shift, axis) if d.flag() else (lambda x, n: f(x, n, axis), x, np.array(shift))
    )


@case()
def rot90(d, f):
    x = d.array(2)
    return calling(f, x, d.number(-4, 4), d.axes(x.ndim, 2))


@case()
def pad(d, f):
    x, mode = d.array(1), d.one_of("constant", "constant", "edge", "reflect", "symmetric", "wrap")
    pairs = [(d.number(0, 4), d.number(0, 2)) for _ in range(x.ndim)]
    keywords = {"constant_values": d.one_of(0, 1, (0, 1), pairs)} if mode == "constant" else {}
    return calling(f, x, d.one_of(pairs, pairs[0], pairs[0][0]), mode, **keywords)


@case("tril", "triu", "diag")
def triangles(d, f):
    return calling(f, d.array(1, 2 if f is np.diag else 3), d.number(-3, 3))


@case("diagonal", "trace")
def diagonals(d, f):
    x = d.array(2, 4, extreme=False)
    return calling(f, x, d.number(-4, 4), *d.axes(x.ndim, 2))


@case()
def take(d, f):
    x, mode = d.array(1), d.one_of("raise", "wrap", "clip")
    axis = d.axis_or_none(x.ndim)
    size = x.size if axis is None else x.shape[axis]
    assume(size)
    indices = d.draw(arrays("int32", shapes(0, 2), extreme=False))
    indices = np.asarray(indices % (2 * size) - size) if mode == "raise" else indices
    return lambda x, i: f(x, i, axis, mode=mode), x, indices


@case()
def take_along_axis(d, f):
    x = d.array(1)
    axis = d.axis(x.ndim)
    assume(x.shape[axis])
    shape = [d.number(1, 3) if size == 1 else d.one_of(size, size, 1) for size in x.shape]
    shape[axis] = d.number(0, 4)
    indices = d.draw(arrays("int64", tuple(shape), extreme=False)) % (2 * x.shape[axis])
    return lambda x, i: f(x, i, axis), x, indices - x.shape[axis]


@case()
def compress(d, f):
    x = d.array(1)
    axis = d.axis_or_none(x.ndim)
    mask = d.draw(arrays("bool", (x.size if axis is None else x.shape[axis],)))
    return lambda mask, x: f(mask, x, axis), mask, x


@case()
def full_like(d, f):
    return calling(f, d.array(), d.one_of(3, 2.5, True), d.one_of(None, *ALL))


@case("zeros_like with a shape")
def reshaped_zeros(d, f):
    return lambda x: np.zeros_like(x, shape=(2, *x.shape)), d.array()


@case("ones", "full")
def filled(d, f):
    args, keywords = [2] * (f is np.full), d.one_of({}, {"dtype": d.one_of(*ALL)})
    return lambda x: f((*x.shape, 2), *args, **keywords, like=x), d.array()


@case("eye", "tri")
def grids(d, f):
    k, dtype = d.number(-3, 3), d.one_of(*ALL)
    return lambda x: f(*x.shape, k=k, dtype=dtype, like=x), d.array(1, 2)


@case()
def arange(d, f):
    start, step = d.number(-3, 6), d.one_of(1, 2, -1, 0.5)
    return lambda x: f(start, x.shape[0], step, like=x), d.array(1)


@case()
def linspace(d, f):
    x = d.array(0, 2, dtypes=["float32", "float64", "int32"], extreme=False)
    args = {"num": d.number(0, 5), "endpoint": d.flag(), "axis": d.axis(x.ndim + 1)}
    return lambda x, y: f(x, y, **args), x, d.like(x, x.shape[1:], extreme=False)


@case("matmul", "dot", "inner", "vecdot")
def products(d, f):
    x = d.array(1, extreme=False)
    batch, depth = x.shape[d.number(0, 2) : -2], x.shape[-1]
    shape = (*batch, depth, d.number(0, 3)) if d.flag() else (depth,)
    if f in (np.inner, np.vecdot):
        shape = x.shape[d.number(0, x.ndim - 1) :]
    return f, x, d.like(x, shape, extreme=False)


@case()
def tensordot(d, f):
    x = d.array(extreme=False)
    axes = d.axes(x.ndim)
    y = d.like(x, [*(x.shape[axis] for axis in axes), *d.shape(0, 2)], extreme=False)
    return lambda x, y: f(x, y, (axes, list(range(len(axes))))), x, y


@case()
def einsum(d, f):
    equation = d.one_of(
        "ij,jk->ik", "ij,jk", "bij, bkj -> bik", "ii->i", "ii", "ij->", "ji", "...i,...i", "aB,c"
    )
    sizes = {letter: d.number(1, 3) for letter in sorted(set(equation))}
    dtype = d.one_of(*ALL)
    terms = equation.replace(" ", "").replace("...", ".").split("->")[0].split(",")
    operands = [d.draw(arrays(dtype, tuple(map(sizes.get, term)), False)) for term in terms]
    return lambda *xs: f(equation, *xs), *operands


@case("linalg.det")
def determinant(d, f):
    size = d.number(1, 3)
    x = d.draw(arrays("float32", (*d.shape(0, 2), size, size), extreme=False))
    return f, x + 30 * np.eye(size, dtype=np.float32)


@case("linalg.matrix_power")
def matrix_power(d, f):
    return calling(f, d.draw(arrays(["int64", "float64"], (2, 3, 3), False)), d.number(1, 5))


@pytest.mark.parametrize("name", CASES)
@examples(6)
@given(data=st.data(), opset=st.sampled_from(OPSETS), style=dimension_styles)
def test_function(name, data, opset, style):
    assert_like_numpy(*CASES[name](Draws(data), find(name)), opset=opset, style=style)
