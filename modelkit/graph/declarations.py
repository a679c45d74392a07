"""Keep declared types true. A declaration is a label: nothing is built on its sizes."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Set
from functools import cache, cached_property
from itertools import chain, repeat
from typing import TYPE_CHECKING, Any

from onnx import FunctionProto, GraphProto, ModelProto, TypeProto, ValueInfoProto

from modelkit.errors import BuildValueError
from modelkit.graph.nodes import Block, Change, Node, Slot
from modelkit.infer.check import write_type
from modelkit.infer.facts import (
    is_complete,
    map_shapes,
    map_sizes,
    merge,
    names_of,
    shapeless,
    sizes_in,
    tensor_in,
    unsized,
    without_names,
)
from modelkit.ops import dims
from modelkit.protos.metadata import has_notes
from modelkit.protos.types import UNKNOWN, Shape, Size, SparseType, TensorType, Type, from_proto
from modelkit.protos.walk import Body, bodies, copy_of, inner_declarations

if TYPE_CHECKING:
    from modelkit.graph.draft import Draft

# The named sizes in a model's types, and replacing them wherever they stand.


def with_sizes(model: ModelProto, sizes: Mapping[str, Size]) -> ModelProto:
    """A copy with names replaced. A formula is worked out or, if it cannot be, left unnamed."""

    @cache
    def new_size(name: str) -> Size:
        if name in sizes or sizes.keys().isdisjoint(names_within(name)):
            return sizes.get(name, name)
        size = _evaluate(name, sizes)
        if isinstance(size, int) and size < 0:
            raise BuildValueError(f"the dimension {name!r} would be {size}")
        return size

    result = copy_of(model)
    # In a function or in the items of a sequence, a name may stand for other sizes as well.
    unsure = [value for function in result.functions for value in inner_declarations(function)]
    unsure += (v for v in inner_declarations(result.graph) if not v.type.HasField("tensor_type"))
    fixed = {name for name, size in sizes.items() if not isinstance(size, str)}
    for value in unsure:
        write_type(value.type, without_names(from_proto(value.type), fixed))
    for dim in named_dims(result):
        size = new_size(dim.dim_param)
        dim.ClearField("dim_param")
        if size is not None:
            setattr(dim, "dim_value" if isinstance(size, int) else "dim_param", size)
    return result


def names_within(name: str) -> set[str]:
    """The names in a size, with those in a formula that we cannot read, like `floor(S/2)`."""
    names = dims.names_in(name)
    unread = " ".join(part for part in names if re.search(r"[+*/%(]| - ", part))
    return names.union(re.findall(r"\b[^\W\d]\w*\b(?!\()", unread))


def _evaluate(name: str, sizes: Mapping[str, Size]) -> Size:
    unread = [
        part for part in dims.names_in(name) if not sizes.keys().isdisjoint(names_within(part))
    ]
    size = dims.substitute(name, {**dict.fromkeys(unread), **sizes})
    return None if isinstance(size, int) and size >= 2**63 else size


def named_dims(model: ModelProto) -> list[Any]:
    return [dim for body in bodies(model) for dim in _dims_of(body) if dim.dim_param]


def _dims_of(body: Body) -> Iterator[Any]:
    signature = [*body.input, *body.output] if isinstance(body, GraphProto) else []
    types = [value.type for value in (*signature, *body.value_info)]
    for node in body.node:
        for attribute in node.attribute[:]:
            if attribute.type in (attribute.TYPE_PROTO, attribute.TYPE_PROTOS):
                types += [attribute.tp] if attribute.HasField("tp") else attribute.type_protos
        for configuration in node.device_configurations:
            for spec in configuration.sharding_spec:
                yield from (dim for axis in spec.sharded_dim for dim in axis.simple_sharding)
    for type in types:
        yield from _dims_in(type)


def _dims_in(type: TypeProto) -> list[Any]:
    match kind := type.WhichOneof("value"):
        case "tensor_type" | "sparse_tensor_type":
            return list(getattr(type, kind).shape.dim)
        case "sequence_type" | "optional_type":
            return _dims_in(getattr(type, kind).elem_type)
        case "map_type":
            return _dims_in(type.map_type.value_type)
    return []


def change_between(old: Type, new: Type) -> Change:
    """How a value of one type may differ from a value of another."""
    if merge(shapeless(old), shapeless(new)) is None:
        return Change.TYPE
    before, after = shape_in(old), shape_in(new)
    if before is None or after is None or len(before) != len(after):
        return Change.RANK
    is_certain = before == after and None not in before and isinstance(old, TensorType)
    return Change.DATA if is_certain else Change.SIZES


def lasting(type: Type, change: Change) -> Type:
    """What is still known of a type after a change."""
    match change:
        case Change.SIZES:
            return unsized(type)
        case Change.RANK:
            return shapeless(type)
        case Change.TYPE:
            return UNKNOWN
    return type


def contradicts(declared: Type, inferred: Type, free: Set[str], before: Type = UNKNOWN) -> bool:
    """Whether a declaration is false for some inputs, and was not for the type `before`.

    Exporters make up names for sizes, so only the `free` ones, those of the inputs, claim anything.
    """
    declared = declared.dense if isinstance(declared, SparseType) else declared
    if isinstance(inferred, SparseType) or merge(declared, before) is None:
        return False
    if merge(declared, inferred) is None:
        return True
    sizes = zip(
        sizes_in(declared), sizes_in(inferred), chain(sizes_in(before), repeat(None)), strict=False
    )
    return any(_is_false(size, found, free) and found != was for size, found, was in sizes)


def free_names(draft: Draft) -> set[str]:
    return {name for slot in draft.root.inputs for name in names_of(slot.fact.type)}


def declarations(block: Block) -> Iterator[tuple[Slot, ValueInfoProto]]:
    """What a block declares of the values that follow from the inputs of the main graph."""
    yield from ((slot, slot.info) for slot in block.inputs if slot.info and block.parent)
    for output in block.outputs:
        if output.info and not output.is_stated and not output.follows_inference:
            yield output.slot, output.info
    for info in block.rest.value_info if block.rest else ():
        if info.name in block.loaded:
            yield block.loaded[info.name], info


class Corrector:
    """Corrects the declarations of an edited graph, as it is written.

    What inference proves or contradicts is settled by it. The rest stays, unless an edit may have
    changed it, or the model came with a false declaration and so may have more.
    """

    def __init__(self, draft: Draft, blocks: Iterable[Block]) -> None:
        self._free, self._adds_sizes = free_names(draft), draft.edits.adds_sizes
        self._draft = draft
        self.suspicion = Change.NONE
        """How false the declarations were that no edit has reached."""
        for slot, info in (
            pair for block in set(blocks) if block.rest for pair in declarations(block)
        ):
            declared, type = from_proto(info.type), slot.fact.type
            is_reached = slot.invalidated > Change.DATA
            if not is_reached and declared is not type and contradicts(declared, type, self._free):
                change = min(change_between(declared, type), Change.RANK)
                self.suspicion = max(self.suspicion, change)

    def inner(self, slot: Slot, declared: Type) -> Type:
        return self._corrected(slot, declared, max(slot.invalidated, self.suspicion), ())

    def output(self, slot: Slot, declared: Type) -> Type:
        """An output of the main graph needs a type, so its element type is the best guess."""
        return self._corrected(slot, declared, min(slot.invalidated, Change.RANK), self._labels)

    @cached_property
    def _labels(self) -> set[Size]:
        """The names that are given to one size of one value alone, and so claim nothing."""
        types = {slot: from_proto(info.type) for slot, info in declarations(self._draft.root)}
        sizes = (size for type in types.values() for size in sizes_in(type))
        uses = Counter(name for size in sizes for name in dims.names_in(size))
        inputs = opened.model.graph.input if (opened := self._draft.opened) else ()
        given = self._free.union(*(names_of(from_proto(value.type)) for value in inputs))
        return {name for name, count in uses.items() if count == 1 and name not in given}

    def _corrected(
        self, slot: Slot, declared: Type, change: Change, labels: Container[Size]
    ) -> Type:
        free, is_reached = self._free, change > Change.DATA
        if declared is slot.fact.type or declared is UNKNOWN:
            return declared
        inferred = map_sizes(slot.fact.type, lambda n: n if _is_exact(n, free) else None)
        if isinstance(declared, SparseType) and not contradicts(declared, inferred, free):
            return declared
        if merge(unsized(declared), unsized(inferred)) is None:
            return (
                inferred
                if is_complete(inferred)
                else merge(inferred, shapeless(declared)) or inferred
            )
        stated, found = shape_in(declared), shape_in(inferred)
        if found is None:
            return merge(lasting(declared, change), inferred) or inferred
        if stated is None:
            return (
                (merge(declared, inferred) or declared)
                if is_reached or self._adds_sizes
                else declared
            )

        def size(old: Size, new: Size) -> Size:
            if new is None:
                return old if not is_reached or old in labels else None
            is_better = self._adds_sizes and (old is None or isinstance(new, int))
            return new if is_reached or is_better or _is_false(old, new, free) else old

        return map_shapes(declared, lambda _: tuple(map(size, stated, found)))


def invalidate_measured(nodes: Iterable[Node]) -> None:
    """Runtimes fold a Shape into the declared sizes, so a new one may meet only proved ones."""
    new = (
        node for node in nodes if not (node.source and node.is_settled) and node.traits.reads_shape
    )
    pending = [slot for node in new for slot in node.inputs if slot]
    seen: set[Slot] = set()
    while pending:
        slot = pending.pop()
        if slot not in seen and (slot.node or slot.block.owner) and _has_unknown_size(slot):
            seen.add(slot)
            if slot.label is not None and slot.invalidated < Change.SIZES:
                slot.block.draft.journal.set(slot, "invalidated", Change.SIZES)
            maker = slot.node or slot.block.owner
            pending += maker.needs() if maker else ()


def loosened(function: FunctionProto, change: Change) -> FunctionProto:
    """A function has one set of declarations for all its calls, so those are not inferred again."""
    function = copy_of(function)
    for body in bodies(function):
        for info in (*body.value_info, *(body.output if isinstance(body, GraphProto) else ())):
            write_type(info.type, lasting(from_proto(info.type), change))
        for position in reversed(range(len(body.value_info))):
            if says_nothing(body.value_info[position]):
                del body.value_info[position]
    return function


def says_nothing(info: ValueInfoProto) -> bool:
    return not (info.type.ByteSize() or has_notes(info))


def retyped(info: ValueInfoProto, type: Type) -> ValueInfoProto:
    """`info`, changed to declare a type. Denotations stay where the rank does."""
    if not is_complete(type):
        info.ClearField("type")
    elif not info.HasField("type"):
        info.type.CopyFrom(type.proto)
    elif from_proto(info.type) != type:
        write_type(info.type, type)
    return info


def shape_in(type: Type) -> Shape | None:
    tensor = tensor_in(type)
    return tensor.shape if tensor else None


def _has_unknown_size(slot: Slot) -> bool:
    shape, known = shape_in(slot.fact.type), slot.block.draft.size_sources
    return shape is None or not all(_is_exact(size, known) for size in shape)


def _is_exact(size: Size, free: Container[str]) -> bool:
    if size is None or isinstance(size, int) or size in free:
        return size is not None
    return all(name in free for name in dims.names_in(size))


def _is_false(size: Size, found: Size, free: Container[str]) -> bool:
    """A formula may be true although inference has another, as `S` is beside `min(S, 512)`."""
    if size == found or not _is_exact(size, free) or not _is_exact(found, free):
        return False
    is_plain = isinstance(size, int) or (size in free and (isinstance(found, int) or found in free))
    return is_plain or dims.differ(size, found)
