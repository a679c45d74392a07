"""Matrix products, reductions and quantization."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import reduce

from modelkit.errors import plural
from modelkit.infer.call import Call, all_numbers, may_match, rule, unknown_sizes
from modelkit.infer.facts import Fact, clash
from modelkit.infer.rules.elementwise import stored
from modelkit.infer.rules.windows import convolved
from modelkit.infer.upstream import ask_onnx
from modelkit.ops import dims
from modelkit.ops.geometry import Equation, labelled
from modelkit.protos.types import Shape, Size, TensorType, has_kind

_FOLDS: dict[str, Callable[[Size, Size], Size]] = {
    "ReduceMax": dims.maximum,
    "ReduceMin": dims.minimum,
    "ReduceProd": dims.multiply,
    "ReduceSum": dims.add,
}


@rule("MatMul")
def matmul(call: Call) -> Fact:
    return call.result(matrix_product(call, 1))


def matrix_product(call: Call, second: int) -> Shape | None:
    """The shape of the first input times the one at `second`."""
    a, b = call.shape(0), call.shape(second)
    if a == () or b == ():
        call.fail(f"cannot multiply {call.type(0)} by {call.type(second)}: use Mul for a scalar")
    if a is None or b is None:
        return None
    inner = b[-2] if len(b) > 1 else b[0]
    if clash(a[-1], inner):
        call.fail(f"cannot multiply {call.type(0)} by {call.type(second)}: {a[-1]} is not {inner}")
    batch = call.broadcast(a[:-2], b[:-2]) or ()
    return batch + a[-2:-1] + (b[-1:] if len(b) > 1 else ())


@rule("GroupedMatMul")
def grouped_matmul(call: Call) -> list[Fact]:
    groups = call.sizes(1, 3)[0]
    call.need_values(2, 0, dims.subtract(groups, 1), "one of the groups")
    return ask_onnx(call)


@rule("Det")
def determinant(call: Call) -> Fact:
    call.need_axes(0, 2)
    shape = call.shape(0)
    if shape and clash(*shape[-2:]):
        call.fail(f"needs square matrices, not {call.type(0)}")
    return call.result(shape and shape[:-2])


@rule("Gemm")
def gemm(call: Call) -> Fact:
    is_general = call.operator.since >= 29  # From then on, A may have any rank above 0.
    if not is_general or call.shape(0) == ():
        call.need_rank(0, 2)
    call.need_rank(1, 2)
    if is_general and call.shape(0) is None:
        return call.result(None)
    flips = [call.attribute("transA"), call.attribute("transB")]
    shapes = [call.shape(i) or (None, None) for i in (0, 1)]
    (*rows, m), (n, columns) = (
        shape[:-2] + shape[-2:][:: -1 if flip else 1]
        for shape, flip in zip(shapes, flips, strict=True)
    )
    if clash(m, n):
        a, b = (f"{call.type(i)}{' transposed' if flips[i] else ''}" for i in (0, 1))
        call.fail(f"cannot multiply {a} by {b}: {m} is not {n}")
    if call.attribute("broadcast") == 0:
        call.need_shape(2, (*rows, columns), "before opset 7, without broadcast=1")
    call.need_broadcast(2, (*rows, columns))
    return call.result((*rows, columns))


@rule("Einsum")
def einsum(call: Call) -> Fact:
    equation = call.attribute("equation").replace(" ", "")
    try:
        terms, right = Equation.parse(call.attribute("equation"))
    except ValueError as error:
        call.fail(str(error))
    if len(terms) != len(call.inputs):
        call.fail(f"has {plural(len(call.inputs), 'input')}, but {equation!r} names {len(terms)}")
    if len(set(right)) < len(right) or not set(right) <= {*"".join(terms), "*"}:
        call.fail(f"cannot use {equation!r}: each output letter is an input's, and comes once")
    sizes: dict[str, Shape | None] = {}
    widths = set()
    for position, term in enumerate(terms):
        own: dict[str, Shape | None] = {}
        for letter, part in _labelled(call, position, term):
            if not may_match(own.setdefault(letter, part), part):
                call.fail(f"has no diagonal {letter} in {call.type(position)}: the sizes differ")
            if letter == "*" and part is not None:
                widths.add(len(part))
            sizes[letter] = call.broadcast(sizes.get(letter, ()), part)
    if len(widths) > 1:
        call.fail(f"needs each ... of {equation!r} to stand for equally many axes")
    parts = [sizes.get(letter, ()) for letter in right]
    return call.result(None if None in parts else [n for part in parts for n in part or ()])


def _labelled(call: Call, position: int, term: str) -> Iterator[tuple[str, Shape | None]]:
    """The axes that each letter of a term stands for. The letter `*` is the ellipsis."""
    shape = call.shape(position)
    if shape is None:
        yield from ((letter, None if letter == "*" else (None,)) for letter in term)
        return
    if (parts := labelled(term, shape)) is None:
        call.fail(f"cannot label the axes of {call.type(position)} as {term.replace('*', '...')!r}")
    yield from ((letter, tuple(part)) for letter, part in parts)


@rule(
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd "
    "ReduceSum ReduceSumSquare"
)
def reduction(call: Call) -> Fact:
    call.need_rank(1, 1)
    shape, axes, keeps = call.shape(0), call.argument("axes", ()), call.attribute("keepdims")
    if axes == () and call.attribute("noop_with_empty_axes"):
        return call.result(shape)
    if shape is None:
        return call.result(() if axes == () and not keeps else None)
    if not all_numbers(axes):
        if keeps:
            return call.result([1 if size == 1 else None for size in shape])
        return call.result(None if axes is None else unknown_sizes(shape[len(axes) :]))
    gone = call.axes(axes, len(shape)) or range(len(shape))
    new = [1 if i in gone else size for i, size in enumerate(shape) if keeps or i not in gone]
    type, values, fold = call.type(0), call.values(0), _FOLDS.get(call.operator.name)
    if values and fold and isinstance(type, TensorType) and has_kind(type, "iu"):
        # `result` drops this unless the output is that one element.
        return call.result(new, [stored(reduce(fold, values), type.element)])
    return call.result(new)


@rule("ArgMax ArgMin")
def position_of_extreme(call: Call) -> Fact:
    shape = call.shape(0)
    if shape is None:
        return call.result(None)
    axis = call.axis(call.attribute("axis"), len(shape))
    if shape[axis] == 0:
        call.fail(f"finds nothing along axis {axis} of {call.type(0)}")
    kept = (1,) if call.attribute("keepdims") else ()
    return call.result(shape[:axis] + kept + shape[axis + 1 :])


# Linear quantization, and packed codes.


@rule("QuantizeLinear DequantizeLinear")
def linear(call: Call) -> list[Fact]:
    if call.attribute("precision"):
        call.need_float_type("precision")
    block, scale, x = call.bounded("block_size", 0), call.shape(1), call.shape(0)
    if scale is None:
        return ask_onnx(call)
    if len(scale) <= 1 and _is_per_tensor(call, 1):
        if scale in ((), (1,)):
            call.need_scalar(2)
        return ask_onnx(call)
    if call.operator.since < 13:
        call.fail(f"needs one scale for the whole tensor before opset 13, not {call.type(1)}")
    call.need_alike(2, 1)
    if x is not None:
        axis = call.axis(call.attribute("axis"), len(x))
        along = f"along axis {axis} of {call.type(0)}"
        if block:
            blocks = (*x[:axis], dims.ceil_divide(x[axis], block), *x[axis + 1 :])
            call.need_shape(1, blocks, f"one value for each block of {block} {along}")
        else:
            call.need_shape(1, [x[axis]], f"one value for each place {along}")
    elif not block:
        call.need_rank(1, 0, 1)
    return ask_onnx(call)


@rule("MatMulInteger")
def matmul_integer(call: Call) -> Fact:
    product = matrix_product(call, 1)
    _need_fit(call, 2, call.shape(0), by_rows=True)
    _need_fit(call, 3, call.shape(1), by_rows=False)
    return call.result(product)


@rule("QLinearMatMul")
def qlinear_matmul(call: Call) -> Fact:
    product = matrix_product(call, 3)
    is_of_matrices = all(len(call.shape(position) or ()) > 1 for position in (0, 3))
    for offset in (1, 2):
        _need_fit(call, offset, call.shape(0), by_rows=True)
        _need_fit(call, 3 + offset, call.shape(3), by_rows=False)
        _need_fit(call, 5 + offset, product if is_of_matrices else None, by_rows=True)
    return call.result(product)


@rule("ConvInteger")
def conv_integer(call: Call) -> Fact:
    y = convolved(call, 1, None)
    call.need_scalar(2)
    _need_one_for_each_filter(call, 3, y)
    return call.result(y)


@rule("QLinearConv")
def qlinear_conv(call: Call) -> Fact:
    y = convolved(call, 3, 8)
    call.need_scalar(1, 2, 6, 7)
    _need_one_for_each_filter(call, 4, y)
    _need_one_for_each_filter(call, 5, y)
    return call.result(y)


@rule("Pack")
def pack(call: Call) -> list[Fact]:
    facts = ask_onnx(call)
    call.need_values(0, 0, (call.attribute("radix") or 2 ** (call.bounded("bits", 1, 8) or 8)) - 1)
    return facts


def _is_per_tensor(call: Call, position: int) -> bool:
    """Whether a scale or a zero point may have one element."""
    return not any(clash(size, 1) for size in call.shape(position) or ())


def _need_fit(call: Call, position: int, operand: Shape | None, *, by_rows: bool) -> None:
    """A scale or a zero point of a product: one, or one for each row or each column."""
    if _is_per_tensor(call, position) or operand is None:
        return
    if by_rows and len(call.shape(position) or ()) == 1:
        call.need_shape(position, operand[-2:-1] or [1], "one value for each row")
    else:
        call.need_broadcast(position, operand)


def _need_one_for_each_filter(call: Call, position: int, y: Shape | None) -> None:
    if not _is_per_tensor(call, position):
        call.need_shape(position, [y[1] if y else None], "one value for each filter")
