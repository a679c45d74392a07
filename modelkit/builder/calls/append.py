"""Add a call of an operator to a graph, with its outputs inferred or its mistake raised."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from onnx import AttributeProto, SparseTensorProto, TensorProto

from modelkit.builder.calls.arguments import (
    bind,
    encode_attributes,
    reference_to,
    written_attribute,
)
from modelkit.builder.handles import Handle, Stale, slot_of
from modelkit.errors import MIXED_TYPES, BuildError, BuildTypeError, ModelkitError, printable
from modelkit.graph.draft import Draft
from modelkit.graph.inference import target_faults
from modelkit.graph.nodes import Block, Node, Slot
from modelkit.infer.facts import Conflict, Fact, fact_of
from modelkit.infer.node import infer_call
from modelkit.ops.schemas import Operator, Parameter
from modelkit.protos.arrays import NUMERIC, as_array
from modelkit.protos.elements import DTYPES, ELEMENT_NAMES, Array, element_code, kind_of
from modelkit.protos.origins import line_of
from modelkit.protos.tensors import tensor_type, to_array
from modelkit.protos.types import TensorType

# The element types of Python scalars, lists and symbols, from a schema's type variables.

DType = np.dtype[Any]

_PYTHON = (int, float, complex, str, bytes, list, tuple, range)  # np.float64 is a float too.

# What a literal of each kind becomes when nothing else decides, best first.
_FLOATS = ["float32", "float64", "float16"]
_PREFERRED: dict[str, list[DType]] = {
    kind: [np.dtype(name) for name in names]
    for kind, names in {
        "b": ["bool", "int64", "float32"],
        "i": ["int64", "int32", "uint8", "int8", *_FLOATS],
        "f": _FLOATS,
        "c": ["complex64"],
        "O": ["object"],
    }.items()
}


def is_literal(operand: Any) -> bool:
    """Whether an operand takes its element type from the others."""
    if isinstance(operand, Handle):
        return operand._is_weak
    return isinstance(operand, _PYTHON) and dtype_of(operand) is None


def dtype_of(operand: Any) -> DType | None:
    """The element type that an operand insists on: None for literals and for other types."""
    if isinstance(operand, Handle):
        if operand._is_weak:
            return None
        operand = operand._slot
    if isinstance(operand, Slot):
        type = operand.fact.type
        return DTYPES.get(type.element) if isinstance(type, TensorType) else None
    if isinstance(operand, list | tuple):
        typed = (dtype_of(item) for item in operand if isinstance(item, Handle | np.ndarray))
        return next((dtype for dtype in typed if dtype is not None), None)
    if isinstance(operand, np.ndarray | np.generic) and not isinstance(operand, _PYTHON):
        return DTYPES[element_code(operand.dtype)]
    return None


def literal_kind(literal: Any) -> str:
    """The widest of NumPy's kinds (`bifcO`) among a literal's items. An empty list is `i`."""
    return max(_kinds(literal), key="bifcO".index, default="i")


def default_dtype(literal: Any) -> DType:
    return _preferred(literal)[0]


def choose_dtypes(operator: Operator, operands: Sequence[Any]) -> list[DType | None]:
    """For each literal among a call's inputs, its element type. None for the other inputs."""
    chosen: list[DType | None] = [None] * len(operands)
    for position, operand in enumerate(operands):
        if not is_literal(operand):
            continue
        parameter = operator.input_at(position)
        peers = [
            other
            for i, other in enumerate(operands)
            if i == position or (other is not None and _are_tied(operator, position, i))
        ]
        typed = [dtype for dtype in map(dtype_of, peers) if dtype is not None]
        if operator.name == "Pow" and position == 0:  # The result of `2 ** x` has the base's type.
            typed = [d for d in _float_dtypes(operands) if d in _allowed(parameter.allowed)]
        if typed:
            chosen[position] = typed[0]
        else:
            literals = [peer for peer in peers if is_literal(peer)]
            chosen[position] = _free_dtype(parameter, literals, operands)
    return chosen


def dtype_beside(operand: Any, peers: Sequence[Any]) -> DType | None:
    """With no schema to go by, a Python float takes the type of the first float operand."""
    floats = _float_dtypes(peers)
    return floats[0] if floats and is_literal(operand) and literal_kind(operand) == "f" else None


def require_kind(literal: Any, dtype: DType) -> None:
    """Refuse a literal that would have to change its kind, as 0.5 would beside integers."""
    kind = literal_kind(literal)
    if kind == "f" and kind_of(dtype) in "biu":
        shown = "a list of floats" if isinstance(literal, list | tuple) else f"the float {literal}"
        raise BuildTypeError(
            f"{shown} cannot be used as {ELEMENT_NAMES[element_code(dtype)]}",
            hint="write an integer, or convert the other operand with astype",
            code=MIXED_TYPES,
        )


def literal_array(literal: Any, dtype: DType) -> Array:
    require_kind(literal, dtype)
    return as_array(literal, dtype)


def _preferred(literal: Any) -> list[DType]:
    """An `np.float64` gives way to other operands, but alone it keeps its digits."""
    kind, items = literal_kind(literal), literal if isinstance(literal, list | tuple) else [literal]
    is_double = kind == "f" and any(type(item) is np.float64 for item in items)
    return [np.dtype(np.float64)] * is_double + _PREFERRED[kind]


def _kinds(literal: Any) -> Iterator[str]:
    if isinstance(literal, list | tuple):
        for item in literal:
            yield from _kinds(item)
    elif isinstance(literal, Handle):
        yield kind_of(literal._fact.type.dtype).replace("u", "i")  # type: ignore[attr-defined]
    elif isinstance(literal, np.ndarray | np.generic):
        yield kind_of(DTYPES[element_code(literal.dtype)]).replace("u", "i")
    else:
        kinds = ((bool, "b"), (int, "i"), (range, "i"), (float, "f"), (complex, "c"))
        yield next((kind for cls, kind in kinds if isinstance(literal, cls)), "O")


def _float_dtypes(operands: Sequence[Any]) -> list[DType]:
    return [
        dtype for dtype in map(dtype_of, operands) if dtype is not None and kind_of(dtype) == "f"
    ]


def _are_tied(operator: Operator, first: int, second: int) -> bool:
    a, b = operator.input_at(first), operator.input_at(second)
    return a.variable == b.variable and a.homogeneous and b.homogeneous and len(a.allowed) > 1


def _free_dtype(parameter: Parameter, literals: list[Any], operands: Sequence[Any]) -> DType:
    allowed, kind = _allowed(parameter.allowed), literal_kind(literals)
    if len(allowed) == 1:
        return allowed[0]
    candidates = _preferred(literals)
    # A float beside float64 data must not be rounded to float32: Pow's exponent, say.
    beside = _float_dtypes(operands)[:1]
    if kind == "f":
        candidates = [*beside, *candidates]
    elif kind == "i":
        candidates = [*candidates[: -len(_FLOATS)], *beside, *candidates[-len(_FLOATS) :]]
    usable = [dtype for dtype in candidates if dtype in allowed]
    if not usable:
        return _PREFERRED[kind][0]
    return next((d for d in usable if all(_fits(item, d) for item in literals)), usable[0])


def _fits(literal: Any, dtype: DType) -> bool:
    if dtype.itemsize >= 4:
        return True
    try:
        as_array(literal, dtype)
    except ModelkitError:
        return False
    return True


@cache
def _allowed(types: frozenset[str]) -> list[DType]:
    return [dtype for code, dtype in DTYPES.items() if f"tensor({ELEMENT_NAMES[code]})" in types]


# Add a call of an operator to a graph, with its outputs inferred or its mistake explained.

_TENSOR_FIELDS = {AttributeProto.TENSOR: "value", AttributeProto.SPARSE_TENSOR: "sparse_value"}
_CONSTANT_FIELDS = {
    AttributeProto.FLOAT: "value_float",
    AttributeProto.INT: "value_int",
    AttributeProto.FLOATS: "value_floats",
    AttributeProto.INTS: "value_ints",
}


def add_call(
    draft: Draft,
    operator: Operator,
    inputs: Sequence[Any],
    attributes: Mapping[str, Any],
    outputs: int,
    *,
    once: bool = False,
    omitted: Container[int] = (),
) -> list[Slot]:
    """Add a node. With `once`, it goes to the outermost body that can hold it, and is reused."""
    if draft.tracing.intercept and (
        added := draft.tracing.intercept(operator, inputs, attributes, outputs)
    ):
        return added
    slots = input_slots(draft, operator, inputs)
    encoded = written = encode_attributes(operator, attributes) if attributes else ()
    if draft.tracing.references and attributes:
        protos = map(AttributeProto.FromString, encoded)
        written = tuple(map(partial(written_attribute, draft), attributes.values(), protos))
    block = draft.block
    if once:
        key = (operator, written, *slots)
        if key in draft.shared:
            return [draft.shared[key]]
        blocks = (slot.block for slot in slots if slot)
        block = max(blocks, key=_depth, default=draft.root)
    try:
        facts = infer_call(
            operator, tuple([slot.fact if slot else None for slot in slots]), encoded, outputs
        )
    except Conflict as conflict:
        operands = list_operands(operator, inputs, slots)
        raise conflict.as_kind(BuildError, details=operands + _widening(draft, slots)) from None
    node = Node(block, operator.domain, operator.name, slots, encoded)
    node.operator = operator
    if written != encoded:
        node.references = written
    made = draft.add_node(node, facts, omitted)
    if draft.target and (faults := target_faults(node)):
        raise BuildError(faults[0].of_call(node.op_type) + _widening(draft, slots))
    if once:
        draft.journal.put(draft.shared, key, made[0])
    return made


def apply(draft: Draft, name: str, /, *args: Any, once: bool = False, **keywords: Any) -> Slot:
    """Call an operator of the default domain that has one output. Operands may be slots."""
    operator = draft.domains.operator("", name)
    return add_call(draft, operator, *bind(operator, args, keywords), once=once)[0]


def input_slots(draft: Draft, operator: Operator, inputs: Sequence[Any]) -> list[Slot | None]:
    slots: list[Slot | None] = []
    dtypes = None
    for position, operand in enumerate(inputs):
        if operand is None or type(operand) is Slot:
            slots.append(operand)
        elif isinstance(operand, Handle) and not operand._is_weak:
            slots.append(slot_of(draft, operand))
        elif (
            type(operand) is np.ndarray
            and operand.dtype in NUMERIC
            and not draft.tracing.references
        ):
            slots.append(draft.constant(operand))
        else:
            if dtypes is None and is_literal(operand):
                dtypes = choose_dtypes(operator, inputs)
            try:
                slots.append(as_slot(draft, operand, dtypes[position] if dtypes else None))
            except ModelkitError as error:
                name = operator.input_at(position).name
                operands = list_operands(operator, inputs, [])
                before = f"{operator.name}, input {name}: "
                raise error.as_kind(type(error), before=before, details=operands) from None
    return slots


def as_slot(draft: Draft, operand: Any, dtype: DType | None = None) -> Slot:
    """The slot for anything that a user can pass as a value. A literal takes `dtype`."""
    if type(operand) is Slot:
        return operand
    if isinstance(operand, Stale):
        raise operand.refusal()
    source = reference_to(draft, operand) if draft.tracing.references else None
    if source and source.type in _TENSOR_FIELDS and draft.opset >= 11:
        return apply(draft, "Constant", once=True, **{_TENSOR_FIELDS[source.type]: operand})
    if type(operand) is np.ndarray:
        return draft.constant(as_array(operand))
    if isinstance(operand, TensorProto):
        return draft.constant(to_array(operand))
    if isinstance(operand, SparseTensorProto):
        slot, draft.needs_checker = draft.stored(operand, Fact(tensor_type(operand))), True
        draft.names.generate(slot, "const")
        return slot
    # Most shapes and axes.
    is_int64_list = type(operand) is list and dtype == np.int64 and not source
    if is_int64_list and all(type(x) is int and -(2**63) <= x < 2**63 for x in operand):
        return draft.constant(np.array(operand, np.int64))
    if not is_literal(operand):
        if isinstance(operand, Handle):
            return slot_of(draft, operand)
        if isinstance(operand, list | tuple) and _holds_values(operand):
            return _pack(draft, operand, dtype_of(operand))
        return draft.constant(as_array(operand))
    dtype = default_dtype(operand) if dtype is None else dtype
    require_kind(operand, dtype)
    if isinstance(operand, Handle):
        return operand._as_slot(draft, dtype)
    if isinstance(operand, list | tuple) and _holds_values(operand):
        return _pack(draft, operand, dtype)
    array = literal_array(operand, dtype)
    # An attribute holds float32, which would lose digits of a float64 operand.
    if source and draft.opset >= 12 and dtype != np.float64:
        field = _CONSTANT_FIELDS.get(source.type)
        if field:
            return cast_slot(draft, apply(draft, "Constant", once=True, **{field: operand}), dtype)
    return draft.constant(array)


def _widening(draft: Draft, slots: Sequence[Slot | None]) -> str:
    """The end of an error about float64 operands: the first line that promoted one of them."""

    def is_double(slot: Slot | None) -> bool:
        return slot is not None and getattr(slot.fact.type, "element", 0) == TensorProto.DOUBLE

    pending = [slot for slot in slots if slot and is_double(slot) and draft.tracing.promotes]
    seen, starts = set(pending), []
    for slot in pending:  # It grows on the way.
        if slot.node:
            computed = [read for read in slot.node.reads() if read.tensor is None]
            wide = set(filter(is_double, computed))
            if computed and not wide:
                starts.append(slot.node)
            pending += wide - seen
            seen |= wide
    first = min(starts, key=lambda node: node.serial, default=None)
    line = line_of(first.origin) if first else None
    if line is None:
        return ""
    return f"\nfloat64 came in at this line; convert there with astype\n  {line}"


def list_operands(operator: Operator, inputs: Sequence[Any], slots: Sequence[Slot | None]) -> str:
    """The lines of an error that show each input's name and type."""
    rows = []
    for position, operand in enumerate(inputs):
        slot = slots[position] if slots else operand if type(operand) is Slot else None
        if slot is None and isinstance(operand, Handle) and not operand._is_weak:
            slot = operand._slot
        if slot is not None and not (slot.tensor is not None and slot.is_generated):
            shown, described = printable(slot.name), str(slot.fact.type)
        elif isinstance(operand, np.ndarray):
            shown, described = "(array)", _describe_array(operand)
        elif operand is not None:
            shown, described = repr(operand)[:40], str(slot.fact.type) if slot else ""
        else:
            continue
        rows.append((operator.input_at(position).name, shown, described))
    if not rows:
        return ""
    left, middle = (max(len(row[column]) for row in rows) for column in (0, 1))
    return "".join(f"\n  {a:{left}} = {b:{middle}}   {c}".rstrip() for a, b, c in rows)


def _describe_array(array: Any) -> str:
    try:
        return str(fact_of(array).type)
    except BuildTypeError:
        return str(array.dtype)


def _depth(block: Block) -> int:
    return len([*block.outward()])


def _holds_values(items: Sequence[Any]) -> bool:
    return any(isinstance(item, Handle) for item in items)


def cast_slot(draft: Draft, slot: Slot, dtype: DType) -> Slot:
    code = element_code(dtype)
    if isinstance(slot.fact.type, TensorType) and slot.fact.type.element == code:
        return slot
    return apply(draft, "Cast", slot, to=np.dtype(dtype), once=True)


def _pack(draft: Draft, items: Sequence[Any], dtype: DType | None) -> Slot:
    """A vector from numbers and values that are scalars or vectors: `[B, S, 2, 4]`."""
    groups: list[Any] = []
    for item in items:
        if isinstance(item, Handle):
            slot = as_slot(draft, item, dtype)
            shape = getattr(slot.fact.type, "shape", None)
            if shape and (len(shape) > 1 or all(getattr(x, "ndim", 0) for x in items)):
                raise BuildTypeError(
                    f"a list of tensors such as {slot.fact.type} is not one value; "
                    "use np.stack, np.concatenate or op.SequenceConstruct"
                )
            groups.append(
                apply(draft, "Unsqueeze", slot, axes=[0], once=True) if shape == () else slot
            )
        elif groups and isinstance(groups[-1], list):
            groups[-1].append(item)
        else:
            groups.append([item])
    parts = [as_slot(draft, group, dtype) for group in groups]
    return parts[0] if len(parts) == 1 else apply(draft, "Concat", *parts, axis=0, once=True)
