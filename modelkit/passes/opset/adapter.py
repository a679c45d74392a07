"""What adapters and lowerings work with, and their tables."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from onnx import AttributeProto

from modelkit.builder.operators import Operators
from modelkit.builder.value import Value
from modelkit.graph import edit
from modelkit.graph.inference import infer, take_facts
from modelkit.graph.nodes import Node, Slot
from modelkit.graph.queries import attributes_of, decoded
from modelkit.infer.call import all_numbers
from modelkit.infer.facts import MAX_KNOWN, Fact
from modelkit.infer.flow import NOTHING
from modelkit.ops.schemas import Operator, find_operator
from modelkit.protos.elements import DTYPES
from modelkit.protos.nodes import attribute, attribute_value
from modelkit.protos.types import Shape, TensorType, Type

OLDEST_WRITTEN = 13
"""Adapters write at this opset, or at a higher target. Their nodes are then converted too."""

END = 2**63 - 1
"""Where a Slice ends that takes all the rest."""

Input = int | Value | None
"""The position of one of the node's inputs, or any value."""


class Unconvertible(Exception):
    """Why a node cannot be converted."""


class Rewrite:
    """A node on its way to `next_opset`. Edit it in place, or return values to stand for it."""

    def __init__(self, node: Node, next_opset: int, target: int) -> None:
        assert node.operator is not None
        self.node, self.old, self.next_opset, self.target = node, node.operator, next_opset, target
        self._draft = node.block.draft

    @cached_property
    def op(self) -> Operators:
        return Operators(self._draft)

    @property
    def new(self) -> Operator | None:
        return find_operator(self.old.domain, self.node.op_type, self.next_opset)

    def get(self, name: str) -> Any:
        """An attribute's value, or its default, or None."""
        given = self.given(name)
        if given is None and name in self.old.attributes:
            given = self.old.attributes[name].default
        return None if given is None else attribute_value(given)

    def given(self, name: str) -> AttributeProto | None:
        found = attributes_of(self.node).get(name)
        if found is not None and found.ref_attr_name:
            raise Unconvertible(
                f"it depends on @{found.ref_attr_name}, and nothing calls the function"
            )
        return found

    def written(self) -> dict[str, AttributeProto]:
        """The attributes, with those that refer to a function's as references."""
        return {a.name: a for a in map(decoded, self.node.references or self.node.attributes)}

    def pop(self, name: str) -> Any:
        value = self.get(name)
        self.drop(name)
        return value

    def drop(self, name: str) -> None:
        if name in self.written():
            edit.set_attributes(self.node, **{name: None})

    def set(self, name: str, value: Any, kind: int | None = None) -> None:
        edit.set_attributes(self.node, **{name: attribute(name, value, kind)})

    def rename(self, op_type: str) -> None:
        edit.set_operator(self.node, op_type, self.old)

    def has(self, position: int) -> bool:
        return self._slot(position) is not None

    def input(self, position: Input) -> Value | Any:
        """An input, or None if it is omitted."""
        return Value(slot) if (slot := self._slot(position)) else None

    def set_input(self, position: int, value: Value | None) -> None:
        if (slot := None if value is None else value._slot) is not self._slot(position):
            edit.link_one(self.node, position, slot)

    def keep_inputs(self, *positions: int) -> None:
        edit.link(self.node, [self._slot(position) for position in positions])

    def fact(self, position: Input) -> Fact:
        return slot.fact if (slot := self._slot(position)) else NOTHING

    def type(self, position: Input) -> Type:
        return self.fact(position).type

    def shape(self, position: Input) -> Shape | None:
        type = self.type(position)
        return type.shape if isinstance(type, TensorType) else None

    def rank(self, position: Input) -> int:
        shape = self.shape(position)
        if shape is None:
            raise Unconvertible(f"the rank of {self._describe(position)} is not known")
        return len(shape)

    def element(self, position: Input) -> int:
        type = self.type(position)
        if not isinstance(type, TensorType) or type.element not in DTYPES:
            raise Unconvertible(f"the element type of {self._describe(position)} is not known")
        return type.element

    def has_element(self, position: Input, *elements: int) -> bool:
        type = self.type(position)
        return isinstance(type, TensorType) and type.element in elements

    def known(self, position: Input) -> list[Any] | None:
        """The elements of an input, if they are constant."""
        if 0 in (self.shape(position) or ()):
            return []
        return list(values) if all_numbers(values := self.fact(position).values) else None

    def values(self, position: int) -> list[Any]:
        values = self.known(position)
        if values is None:
            raise Unconvertible(f"{self._describe(position)} is not a constant")
        return values

    def itself(self, *first: Value | None) -> list[Value | Any]:
        """Add the node at its next version, with these first inputs, and return its outputs."""
        inputs = [*map(self._slot, first), *self.node.inputs[len(first) :]]
        copy = edit.copy_node(self.node, inputs, self.new)
        take_facts(copy, infer(copy)[0])
        return [slot and Value(slot) for slot in copy.outputs]

    def at(self, opset: int) -> AbstractContextManager[None]:
        """For nodes that need at least this opset."""
        return self._draft.domains.at("", max(opset, self._draft.opset))

    def constant(self, value: Any, dtype: Any = np.int64) -> Value:
        with np.errstate(over="ignore"):
            return Value(self._draft.constant(np.asarray(value).astype(dtype)))

    def like(self, value: float, position: Input) -> Value:
        """A scalar with the element type of an input."""
        return self.constant(value, DTYPES[self.element(position)])

    def cast(self, value: Value, element: int) -> Value:
        return value if self.has_element(value, element) else value.Cast(to=element)

    def reshape(self, value: Value, shape: Value) -> Value:
        """Here a 0 in the shape is a size, at any target."""
        with self.at(14):
            return value.Reshape(shape, allowzero=1)

    def size(self, position: Input, axis: int) -> Value:
        """One dimension of an input, as a vector of one element."""
        shape = self.shape(position)
        if shape and -len(shape) <= axis < len(shape) and isinstance(shape[axis], int):
            return self.constant([shape[axis]])
        return self.op.Slice(self.op.Shape(self.input(position)), [axis], [axis + 1 or END])

    def positions(self, size: Value) -> Value:
        """The numbers from 0 up to a size, which is a vector of one element."""
        if (known := self.known(size)) and known[0] <= MAX_KNOWN:
            return self.constant(np.arange(known[0]))
        return self.op.Range(0, size.Squeeze([0]), 1)

    def _slot(self, position: Input) -> Slot | None:
        if isinstance(position, int):
            return self.node.inputs[position] if position < len(self.node.inputs) else None
        return None if position is None else position._slot

    def _describe(self, position: Input) -> str:
        is_own = isinstance(position, int)
        return f"its input {self.old.input_at(position).name}" if is_own else "what it works on"  # type: ignore[arg-type]


Results = Value | Sequence[Value | None]
Adapter = Callable[[Rewrite], Results | None]
_Adapter = TypeVar("_Adapter", bound=Adapter)

UP: dict[tuple[str, int], Adapter] = {}
"""By operator and version: how a node reaches that version from the one before."""

DOWN: dict[tuple[str, int], Adapter] = {}
"""By operator and version: how a node leaves that version for the one before, if there is one."""

LOWERINGS: dict[str, Adapter] = {}
"""By operator. Each serves every version, and returns the values that stand for the node."""


def lowers(*names: str) -> Callable[[_Adapter], _Adapter]:
    def register(lowering: _Adapter) -> _Adapter:
        LOWERINGS.update(dict.fromkeys(names, lowering))
        return lowering

    return register


def up(version: int, *names: str) -> Callable[[_Adapter], _Adapter]:
    return _register(UP, version, names)


def down(version: int, *names: str) -> Callable[[_Adapter], _Adapter]:
    return _register(DOWN, version, names)


def _register(
    table: dict[tuple[str, int], Adapter], version: int, names: Sequence[str]
) -> Callable[[_Adapter], _Adapter]:
    def register(adapter: _Adapter) -> _Adapter:
        for name in names:
            assert (name, version) not in table, f"two adapters for {name}-{version}"
            table[name, version] = adapter
        return adapter

    return register
