"""What adapters and lowerings work with, and the tables of adapters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
from onnx import AttributeProto, NodeProto, helper

from modelkit.infer.facts import MAX_KNOWN, Fact
from modelkit.ops.schemas import Operator, find_operator
from modelkit.protos.attributes import attribute, attribute_value
from modelkit.protos.elements import DTYPES
from modelkit.protos.types import UNKNOWN, Shape, TensorType, Type
from modelkit.protos.walk import copy_of

HELPER_OPSET = 13
"""Adapters write their nodes at this opset. Those are then converted like any others."""

END = 2**63 - 1
"""Where a Slice ends that takes all the rest."""

Input = int | str
"""The position of one of the node's inputs, or the name of any value."""


class Unconvertible(Exception):
    """Why a node cannot be converted."""


class Site(Protocol):
    """The graph or function that a node is in."""

    target: int

    def fact(self, name: str) -> Fact | None:
        """What is known of a value, or None if it is omitted."""

    def body_outputs(self, node: NodeProto) -> list[list[Fact]]:
        """What is known of the outputs of each of a node's subgraphs."""

    def resolve(self, attribute: AttributeProto) -> AttributeProto | None:
        """An attribute, or what the function's caller gave for the one that it refers to."""

    def is_bound(self, reference: AttributeProto) -> bool:
        """Whether the caller gives the attribute referred to. With no caller, that is assumed."""

    def fresh(self, name: str) -> str: ...

    def write(self, node: NodeProto, opset: int) -> None:
        """Convert a new node that is written for `opset`, and add it."""

    def write_body(self, node: NodeProto, operator: Operator) -> None:
        """Convert and add the nodes that an operator's schema gives for a call."""


class Rewrite:
    """A node on its way to `next_opset`. Edit `node` in place, or return values to stand for it."""

    def __init__(self, node: NodeProto, old: Operator, next_opset: int, site: Site) -> None:
        self.node, self.old, self.next_opset, self.site = node, old, next_opset, site
        self.is_rewritten = False

    def get(self, name: str) -> Any:
        """An attribute's value, or its default, or None."""
        given = self.given(name)
        if given is None and name in self.old.attributes:
            given = self.old.attributes[name].default
        return None if given is None else attribute_value(given)

    def given(self, name: str) -> AttributeProto | None:
        found = next((item for item in self.node.attribute if item.name == name), None)
        return None if found is None else self.site.resolve(found)

    def pop(self, name: str) -> Any:
        value = self.get(name)
        self.drop(name)
        return value

    def drop(self, name: str) -> None:
        for position in reversed(range(len(self.node.attribute))):
            if self.node.attribute[position].name == name:
                del self.node.attribute[position]

    def set(self, name: str, value: Any, kind: int | None = None) -> None:
        self.drop(name)
        self.node.attribute.append(attribute(name, value, kind))

    def input(self, position: Input) -> str:
        """The name of an input, or `""` if it is omitted."""
        if isinstance(position, str):
            return position
        name = self.node.input[position] if position < len(self.node.input) else ""
        return "" if self.site.fact(name) is None else name

    def set_input(self, position: int, name: str) -> None:
        self.node.input.extend([""] * (position + 1 - len(self.node.input)))
        self.node.input[position] = name
        while self.node.input and not self.node.input[-1]:
            del self.node.input[-1]

    def type(self, position: Input) -> Type:
        fact = self.site.fact(self.input(position))
        return UNKNOWN if fact is None else fact.type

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
        fact = self.site.fact(self.input(position))
        if 0 in (self.shape(position) or ()):
            return []
        if fact is None or fact.values is None:
            return None
        is_constant = all(isinstance(value, int | float) for value in fact.values)
        return list(fact.values) if is_constant else None

    def values(self, position: int) -> list[Any]:
        values = self.known(position)
        if values is None:
            raise Unconvertible(f"{self._describe(position)} is not a constant")
        return values

    def emit(self, op_type: str, *inputs: Any, opset: int = HELPER_OPSET, **attributes: Any) -> str:
        """Add a node, and return its output. An input that is not a name is an int64 constant."""
        names = [item if isinstance(item, str) else self.constant(item) for item in inputs]
        node = helper.make_node(op_type, names, [self.fresh(op_type)])
        node.attribute.extend(
            value if isinstance(value, AttributeProto) else attribute(name, value)
            for name, value in attributes.items()
            if value is not None
        )
        output = node.output[0]
        self.site.write(node, opset)
        return output

    def emit_itself(self, *inputs: str) -> list[str]:
        """Add the node at its next version, with these first inputs, and return its outputs."""
        node = copy_of(self.node)
        node.input[: len(inputs)] = inputs
        node.output[:] = outputs = [name and self.fresh(node.op_type) for name in node.output]
        self.site.write(node, self.next_opset)
        self.is_rewritten = True
        return outputs

    def constant(self, value: Any, dtype: Any = np.int64) -> str:
        with np.errstate(over="ignore"):
            return self.emit("Constant", value=np.asarray(value).astype(dtype))

    def like(self, value: float, position: Input) -> str:
        """A scalar with the element type of an input."""
        return self.constant(value, DTYPES[self.element(position)])

    def cast(self, name: str, element: int) -> str:
        return name if self.has_element(name, element) else self.emit("Cast", name, to=element)

    def reshape(self, name: str, shape: str) -> str:
        """Here a 0 in the shape is a size, at any target."""
        return self.emit("Reshape", name, shape, allowzero=1, opset=14)

    def size(self, position: Input, axis: int) -> str:
        """One dimension of an input, as a vector of one element."""
        shape = self.shape(position)
        if shape and -len(shape) <= axis < len(shape) and isinstance(shape[axis], int):
            return self.constant([shape[axis]])
        end = axis + 1 or END
        return self.emit("Slice", self.emit("Shape", self.input(position)), [axis], [end])

    def positions(self, size: str) -> str:
        """The numbers from 0 up to a size, which is a vector of one element."""
        if (known := self.known(size)) and known[0] <= MAX_KNOWN:
            return self.constant(np.arange(known[0]))
        return self.emit("Range", 0, self.emit("Squeeze", size, [0]), 1)

    def fresh(self, name: str) -> str:
        return self.site.fresh(f"{next(filter(None, self.node.output), '')}/{name}")

    @property
    def new(self) -> Operator | None:
        return find_operator(self.old.domain, self.node.op_type, self.next_opset)

    def _describe(self, position: Input) -> str:
        if isinstance(position, str):
            return "what it works on"
        return f"its input {self.old.input_at(position).name}"


Adapter = Callable[[Rewrite], str | Sequence[str] | None]
_Adapter = TypeVar("_Adapter", bound=Adapter)

UP: dict[tuple[str, int], Adapter] = {}
"""By operator and version: how a node reaches that version from the one before."""

DOWN: dict[tuple[str, int], Adapter] = {}
"""By operator and version: how a node leaves that version for the one before, if there is one."""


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
