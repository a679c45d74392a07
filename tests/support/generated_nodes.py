"""Recipes for plain nodes. One picks values from a scope `s`, and adds nodes with their types.

To add one, write a function under `@recipe`. Mark a result `rounded` unless it is exact, and give
an operator with a jump (a comparison, Floor, ArgMax) only values that are `exact`.
"""

import numpy as np

from tests.support.generated_scope import (
    ANY,
    BOOL,
    FLOAT,
    INT,
    Free,
    Value,
    derived,
    least,
    product,
)

NODE_RECIPES = []


def recipe(function):
    NODE_RECIPES.append(function)
    return function


def exact(value):
    return not value.rounded


def fixed(size):
    return isinstance(size, int) and size > 0


def partner(s, x):
    """A value or a constant of the type of `x`, that broadcasts to it."""
    if s.maybe():
        return s.pick(x.dtype, where=lambda y: y.shape == x.shape[max(x.rank - y.rank, 0) :])
    sizes = [size if fixed(size) and s.maybe(0.7) else 1 for size in x.shape]
    return s.weight(*sizes[s.chance.randint(0, x.rank) :], dtype=x.dtype)


# Elementwise


@recipe
def unary(s):
    x = s.pick(FLOAT, INT)
    s.node(s.one_of("Neg", "Abs", "Identity", "Relu" if x.dtype == FLOAT else "Neg"), [x], x)


@recipe
def activation(s):
    x = s.pick()
    plain = ["Tanh", "Sigmoid", "Erf", "Atan", "Softsign", "Softplus", "HardSwish", "Mish", "Selu"]
    op_type = s.one_of(*plain, "Gelu", "Elu", "Celu", "LeakyRelu", "HardSigmoid", "Swish")
    alpha = None if op_type in [*plain, "Gelu"] else s.one_of(None, 0.5, 2.0)
    approximate = s.one_of(None, "tanh") if op_type == "Gelu" else None
    s.node(op_type, [x], x.but(rounded=True), alpha=alpha, approximate=approximate)


@recipe
def of_a_positive(s):
    x = s.pick()
    positive = s.node("Add", [s.node("Sigmoid", [x], x.but(rounded=True)), s.constant(0.5)], x)
    if s.maybe(0.3):
        s.node(s.one_of("Div", "Pow"), [positive, positive if s.maybe() else s.constant(2.0)], x)
    else:
        s.node(s.one_of("Log", "Sqrt", "Reciprocal", "Exp", "Sin", "Cos"), [positive], x)


@recipe
def stepped(s):
    x = s.pick(where=exact)
    s.node(s.one_of("Floor", "Ceil", "Round", "Sign", "Shrink", "ThresholdedRelu"), [x], x)


@recipe
def arithmetic(s):
    x = s.pick(FLOAT, INT)
    s.node(s.one_of("Add", "Sub", "Mul", "Max", "Min"), s.chance.sample([x, partner(s, x)], 2), x)


@recipe
def variadic(s):
    x = s.pick()
    s.node(s.one_of("Sum", "Mean"), [x, x, partner(s, x)], x.but(rounded=True))


@recipe
def divide_integers(s):
    x = s.pick(INT)
    s.node(s.one_of("Div", "Mod"), [x, s.constant(s.one_of(2, 3, -3))], x)


@recipe
def compare_and_choose(s):
    x = s.pick(FLOAT, INT, where=exact)
    y = partner(s, x)
    s.need(exact(y))
    op_type = s.one_of("Less", "Greater", "Equal", "LessOrEqual", "GreaterOrEqual")
    mask = s.node(op_type, [x, y], x.but(dtype=BOOL))
    if s.maybe():
        s.node("Where", [mask, x, partner(s, x)], x)


@recipe
def logic(s):
    x = s.pick(BOOL)
    op_type = s.one_of("Not", "And", "Or", "Xor")
    s.node(op_type, [x] if op_type == "Not" else [x, partner(s, x)], x)


@recipe
def clip(s):
    x = s.pick()
    s.node("Clip", [x], x, min=s.one_of(None, -1.0, 0.0), max=s.one_of(None, 0.5, 6.0))


@recipe
def cast(s):
    x = s.pick(*ANY, where=exact)
    if x.dtype == FLOAT:
        x = s.node("Clip", [x], x, min=-100.0, max=100.0)
    if s.maybe(0.3):
        x = s.cast(x, s.one_of("float64", "int32", "float16"), hidden=True)
    if s.opset >= 15 and s.maybe(0.3):
        like = s.pick(*ANY)
        s.node("CastLike", [x, like], x.but(dtype=like.dtype))
    else:
        s.cast(x, s.one_of(*ANY))


@recipe
def dropout(s):
    x = s.pick()
    s.node("Dropout", [x], x, ratio=s.one_of(None, 0.25))


# Shapes


@recipe
def transpose(s):
    x = s.pick(*ANY, rank=2)
    perm = s.one_of(None, s.chance.sample(range(x.rank), x.rank))
    shape = tuple(x.shape[axis] for axis in perm) if perm else x.shape[::-1]
    s.node("Transpose", [x], x.but(shape=shape), perm=perm)


@recipe
def unsqueeze(s):
    x = s.pick(*ANY, where=lambda x: x.rank < 4)
    axis = s.chance.randint(0, x.rank)
    s.node("Unsqueeze", [x], x.but(shape=(*x.shape[:axis], 1, *x.shape[axis:])), axes=[axis])


@recipe
def squeeze(s):
    x = s.pick(*ANY, where=lambda x: 1 in x.shape)
    axis = s.axis(x, lambda size: size == 1)
    s.node("Squeeze", [x], x.sized(axis), axes=[axis])


@recipe
def flatten(s):
    x = s.pick(*ANY, rank=1)
    axis = s.axis(x)
    shape = (product(x.shape[:axis]), product(x.shape[axis:]))
    s.node("Flatten", [x], x.but(shape=shape), axis=axis)


@recipe
def reshape(s):
    x = s.pick(*ANY)
    kept = x.shape[: s.chance.randint(0, min(x.rank, 2))]
    s.need(all(map(least, kept)))
    result = x.but(shape=(*kept, product(x.shape[len(kept) :])))
    s.node("Reshape", [x], result, shape=[0] * len(kept) + [-1])


@recipe
def through_a_shape(s):
    x = s.pick(*ANY, rank=1)
    shape = s.node("Shape", [x], Value(INT, (x.rank,)))
    way = s.one_of("ConstantOfShape", "Expand", "Reshape")
    if way == "ConstantOfShape":
        s.node(way, [shape], Value(FLOAT, x.shape))
    elif way == "Expand":
        s.node(way, [s.weight(1), shape], Value(FLOAT, x.shape))
    else:
        flat = s.node(way, [x], x.but(shape=(product(x.shape),)), shape=[-1])
        s.node(way, [flat, shape], x, allowzero=None if x.is_filled and s.maybe() else 1)


@recipe
def measure(s):
    x = s.pick(*ANY)
    if s.maybe():
        s.node("Size", [x], Value(INT, ()))
    else:
        start, end = s.one_of(None, 1, -1), s.one_of(None, -1, 2)
        s.node("Shape", [x], Value(INT, (len(x.shape[start:end]),)), start=start, end=end)


@recipe
def count_along(s):
    x = s.pick(*ANY, rank=1)
    axis = s.axis(x)
    shape = s.node("Shape", [x], Value(INT, (x.rank,)))
    size = s.node("Gather", [shape, s.constant(axis)], Value(INT, ()))
    s.node("Range", [s.constant(0), size, s.constant(1)], Value(INT, (x.shape[axis],)))


@recipe
def concat(s):
    x = s.pick(*ANY, rank=1)
    axis = s.axis(x)
    rest = x.sized(axis).shape
    y = s.pick(x.dtype, where=lambda y: y.rank == x.rank and y.sized(axis).shape == rest)
    size = derived(int.__add__, x.shape[axis], y.shape[axis])
    s.node("Concat", [x, y], x.sized(axis, size), axis=axis)


@recipe
def split(s):
    x = s.pick(*ANY, rank=1)
    axis = s.axis(x, lambda size: fixed(size) and size > 1)
    size = x.shape[axis]
    if s.maybe():
        s.need(s.opset >= 18 or size % 2 == 0)
        sizes, how = [size - size // 2, size // 2], {"num_outputs": 2} if s.opset >= 18 else {}
    else:
        sizes, how = [1, size - 1], {"split": [1, size - 1]}
    s.node("Split", [x], [x.sized(axis, part) for part in sizes], axis=axis, **how)


@recipe
def slice_(s):
    x = s.pick(*ANY, rank=1)
    axis = s.axis(x)
    far = 2**63 - 1
    start, end, step = s.one_of(
        (1, far, None), (0, -1, None), (0, 2, None), (0, far, 2), (-1, -far, -1)
    )
    size = derived(lambda size: len(range(size)[start:end:step]), x.shape[axis])
    s.need(least(size) or "empty" in s.shared.features)
    steps = step and [step]
    s.node("Slice", [x], x.sized(axis, size), starts=[start], ends=[end], axes=[axis], steps=steps)


@recipe
def pad(s):
    x = s.pick(rank=1)
    axis, pads = s.axis(x), [0] * 2 * x.rank
    pads[axis % x.rank], pads[axis % x.rank + x.rank] = 1, s.one_of(0, 1)
    mode = s.one_of(None, "edge") if x.is_filled else None
    size = derived(lambda size: size + sum(pads), x.shape[axis])
    s.node("Pad", [x], x.sized(axis, size), pads=pads, mode=mode)


@recipe
def tile(s):
    x = s.pick(FLOAT, INT, rank=1)
    axis, repeats = s.axis(x), [1] * x.rank
    repeats[axis] = 2
    s.node("Tile", [x], x.sized(axis, product([2, x.shape[axis]])), repeats=repeats)


@recipe
def gather(s):
    x = s.pick(*ANY, rank=1)
    axis = s.axis(x, least)
    last = -1 if s.opset >= 11 else least(x.shape[axis]) - 1
    indices = np.array(s.one_of(0, last, [last, 0]))
    s.node("Gather", [x, s.constant(indices)], x.sized(axis, *indices.shape), axis=axis)


@recipe
def scatter(s):
    x = s.pick(rank=1, where=lambda x: x.is_filled)
    corner = (1,) * x.rank
    inputs = [x, s.constant(np.zeros(corner, INT)), s.weight(*corner)]
    op_type = "ScatterElements" if s.opset >= 11 else "Scatter"
    s.node(op_type, inputs, x, axis=s.axis(x), reduction=s.one_of(None, None, "add"))


@recipe
def select_by_data(s):
    s.need({"symbolic", "empty"} <= s.shared.features)
    x = s.pick(*ANY, rank=1, where=exact)
    if x.dtype == BOOL and x.rank == 1:
        s.node("Compress", [s.cast(x, FLOAT), x], Value(FLOAT, (Free(0),)), axis=0)
    else:
        s.node("NonZero", [x], Value(INT, (x.rank, Free(0))))


@recipe
def triangle(s):
    x = s.pick(FLOAT, INT, rank=2)
    s.node("Trilu", [x], x, k=s.one_of(None, 1, -1), upper=s.one_of(None, 0))


# Along axes


@recipe
def reduce(s):
    x = s.pick(rank=1)
    op_type = "Reduce" + s.one_of("Sum", "L1", "L2", "SumSquare", "Mean", "Max", "Min", "LogSumExp")
    s.need(x.is_filled or op_type in ("ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare"))
    axes, keepdims = s.one_of(None, [s.axis(x)], [s.axis(x)]), s.one_of(None, 0)
    kept = () if keepdims == 0 else (1,)
    result = x.sized(axes[0], *kept) if axes else x.but(shape=kept * x.rank)
    s.node(op_type, [x], result.but(rounded=True), axes=axes, keepdims=keepdims)


@recipe
def largest(s):
    x = s.pick(rank=1, where=lambda x: exact(x) and x.is_filled)
    axis = s.axis(x)
    one, op_type = x.sized(axis, 1), s.one_of("ArgMax", "ArgMin", "TopK")
    if op_type == "TopK":
        count = {"K": [1]} if s.opset >= 10 else {"k": 1}
        s.node(op_type, [x], [one, one.but(dtype=INT)], axis=axis, **count)
    else:
        s.node(op_type, [x], one.but(dtype=INT), axis=axis, select_last_index=s.one_of(None, 1))


@recipe
def softmax(s):
    op_type = s.one_of("Softmax", "Softmax", "LogSoftmax", "Hardmax")
    x = s.pick(rank=1, where=lambda x: exact(x) or op_type != "Hardmax")
    axis = None if x.rank > 1 and s.maybe(0.3) else s.axis(x)
    s.node(op_type, [x], x.but(rounded=True), axis=axis)


@recipe
def cumulate(s):
    x = s.pick(FLOAT, INT, rank=1)
    s.node("CumSum", [x], x, axis=s.axis(x), reverse=s.one_of(None, 1), exclusive=s.one_of(None, 1))


# Layers


@recipe
def dense(s):
    x = s.pick(rank=1, where=lambda x: fixed(x.shape[-1]) and x.shape[-1] < 50)
    inner, outer = x.shape[-1], s.one_of(1, 2, 3)
    result = x.sized(-1, outer).but(rounded=True)
    if x.rank != 2 or s.maybe(0.3):
        s.node("MatMul", [x, s.weight(inner, outer)], result)
    elif s.maybe(0.3):
        s.node("Einsum", [x, s.weight(inner, outer)], result, equation="ij,jk->ik")
    else:
        bias = [s.weight(outer)] if s.opset < 11 or s.maybe() else []
        s.node("Gemm", [x, s.weight(outer, inner), *bias], result, transB=1, alpha=0.5)


@recipe
def normalize_last_axis(s):
    x = s.pick(rank=1, where=lambda x: fixed(x.shape[-1]) and x.shape[-1] < 50)
    op_type, size = s.one_of("LayerNormalization", "RMSNormalization"), x.shape[-1]
    bias = [s.weight(size)] if op_type == "LayerNormalization" and s.maybe() else []
    s.node(op_type, [x, s.weight(size), *bias], x.but(rounded=True), epsilon=0.25)


def image(s):
    """A value of [batch, channels, ...], where only the batch may be empty."""
    return s.pick(rank=3, where=lambda x: x.shape[1] in range(1, 9) and x.sized(0).is_filled)


@recipe
def normalize_channels(s):
    x = image(s)
    scale, bias, result = s.weight(x.shape[1]), s.weight(x.shape[1]), x.but(rounded=True)
    op_type = s.one_of("BatchNormalization", "InstanceNormalization", "GroupNormalization")
    if op_type == "BatchNormalization":
        s.node(op_type, [x, scale, bias, bias, s.constant([2.0] * x.shape[1])], result)
    else:
        groups = s.one_of(1, x.shape[1]) if op_type == "GroupNormalization" else None
        s.node(op_type, [x, scale, bias], result, epsilon=0.25, num_groups=groups)


@recipe
def window(s):
    x = image(s)
    spatial, stride = x.rank - 2, s.one_of(1, 2)
    sizes = [derived(lambda size: (size - 1) // stride + 1, size) for size in x.shape[2:]]
    how = {"kernel_shape": [3] * spatial, "pads": [1] * 2 * spatial, "strides": [stride] * spatial}
    result = x.but(shape=(*x.shape[:2], *sizes), rounded=True)
    op_type = s.one_of("Conv", "Conv", "MaxPool", "AveragePool", "GlobalAveragePool")
    if op_type == "Conv":
        weights = [s.weight(2, x.shape[1], *[3] * spatial), s.weight(2)]
        s.node(op_type, [x, *weights[: s.one_of(1, 2)]], result.sized(1, 2), **how)
    elif op_type == "GlobalAveragePool":
        s.node(op_type, [x], result.but(shape=x.shape[:2] + (1,) * spatial))
    else:
        s.node(op_type, [x], result, **how)


@recipe
def resize(s):
    x = s.pick(where=lambda x: x.rank in (2, 4) and x.is_filled)
    result = x.sized(-1, product([2, x.shape[-1]])).but(rounded=True)
    roi = np.zeros(0, FLOAT) if s.opset in (11, 12) else None
    op_type, scales = "Resize" if s.opset >= 10 else "Upsample", [1.0] * (x.rank - 1) + [2.0]
    s.node(op_type, [x], result, roi=roi, scales=scales, mode=s.one_of(None, "linear"))


@recipe
def quantize(s):
    x = s.pick(where=exact)
    how = [s.constant(0.5), s.constant(3, s.one_of("uint8", "int8"))]
    small = s.node("QuantizeLinear", [x, *how], x.but(dtype=how[1].dtype), hidden=True)
    s.node("DequantizeLinear", [small, *how], x)


# Sequences


@recipe
def make_sequence(s):
    s.need("sequences" in s.shared.features)
    x = s.pick(FLOAT, INT)
    if x.rank and s.maybe():
        axis = s.axis(x, least)
        items = x.sized(axis, 1).but(items=least(x.shape[axis]))
        s.node("SplitToSequence", [x], items, axis=axis)
    else:
        y = s.pick(x.dtype, where=lambda y: y.rank == x.rank)
        sizes = zip(x.shape, y.shape, strict=True)
        shape = [a if a == b else Free(min(least(a), least(b)), varies=True) for a, b in sizes]
        s.node("SequenceConstruct", [x, y], x.but(shape=tuple(shape), items=2))


def varies(size):
    return isinstance(size, Free) and size.varies


def item_of(sequence):
    shape = tuple(Free(size.least) if varies(size) else size for size in sequence.shape)
    return sequence.but(shape=shape, items=None)


@recipe
def use_sequence(s):
    items = s.pick(FLOAT, INT, sequence=True)
    way = s.one_of("At", "At", "Length", "Insert", "Erase", "Concat")
    if way == "Length":
        s.node("SequenceLength", [items], Value(INT, ()))
    elif way == "Erase":
        s.need(items.items > 1)
        s.node("SequenceErase", [items], items.but(items=items.items - 1))
    elif way == "Concat":
        s.need(not any(map(varies, items.shape)) and items.rank < 4)
        stacked = items.but(shape=(Free(items.items), *items.shape), items=None)
        s.node("ConcatFromSequence", [items], stacked, axis=0, new_axis=1)
    else:
        item = s.node("SequenceAt", [items, s.constant(s.one_of(0, -1))], item_of(items))
        if way == "Insert":
            s.node("SequenceInsert", [items, item], items.but(items=items.items + 1))
