"""`NodeView`: a node of a graph, to read and to edit."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from types import MappingProxyType
from typing import Any, NoReturn, SupportsIndex, TypeVar

import numpy as np
from onnx import AttributeProto, GraphProto, NodeProto

from modelkit.builder.calls.append import as_slot, dtype_of, input_slots
from modelkit.builder.calls.arguments import encode_attributes
from modelkit.builder.handles import Handle
from modelkit.builder.value import Value
from modelkit.errors import BuildError, BuildTypeError, printable
from modelkit.graph import edit, revision
from modelkit.graph.edit import note_node
from modelkit.graph.nodes import Node, Slot, is_in_graph
from modelkit.graph.write import proto_of
from modelkit.ops.signature import check_inputs
from modelkit.protos.metadata import checked_text, metadata_of
from modelkit.protos.nodes import attribute, attribute_value
from modelkit.protos.walk import all_tensors
from modelkit.protos.weights import detached, embed, read

_T = TypeVar("_T")
_K = TypeVar("_K")

_LIST_WRITERS = "__setitem__ __delitem__ __iadd__ __imul__ append clear extend insert pop remove"
_LIST_WRITERS += " reverse sort"
_DICT_WRITERS = "__setitem__ __delitem__ __ior__ clear pop popitem setdefault update"


class NodeView:
    """A node of a graph. `g.nodes()`, `value.producer` and `value.consumers` give these.

    Assigning to `name`, `doc` or `metadata`, or to an item of `inputs` or `attributes`, edits the
    graph. The edit is checked at once, and a refused one changes nothing.

    Example:
        >>> g = mk.Graph("g")
        >>> y = g.input("x", mk.float32[2]).LeakyRelu()
        >>> y.producer.attributes["alpha"] = 0.5
        >>> g.output("y", y).build().run({"x": [-1, 1]})["y"].tolist()
        [-0.5, 1.0]
    """

    __slots__ = ("_node",)

    def __init__(self, node: Node) -> None:
        self._node = node

    @property
    def op_type(self) -> str:
        """The operator or function that the node calls. To call another, use `g.replace`."""
        return self._node.op_type

    @property
    def domain(self) -> str:
        """The operator's domain. The default domain is `""`."""
        return self._node.domain

    @property
    def name(self) -> str:
        """The node's own name, or `""`. It can be set, to one that no node beside it has."""
        return self._node.name

    @name.setter
    def name(self, name: str) -> None:
        _edit(self._node, "name", lambda: edit.set_name(self._node, name))

    @property
    def doc(self) -> str:
        """The node's doc string. It can be set."""
        return (self._node.source or NodeProto()).doc_string

    @doc.setter
    def doc(self, doc: str) -> None:
        _edit(self._node, "doc", lambda: note_node(self._node, doc=checked_text("doc", doc)))

    @property
    def metadata(self) -> Mapping[str, str]:
        """The node's metadata entries. The mapping is read-only, and another can be assigned."""
        return MappingProxyType(metadata_of(self._node.source or NodeProto()))

    @metadata.setter
    def metadata(self, entries: Mapping[str, str]) -> None:
        _edit(self._node, "metadata", lambda: note_node(self._node, metadata=entries or {}))

    @property
    def inputs(self) -> list[Any]:
        """A `Value` for each input, or None where one is omitted.

        Changing the list rewires the node. An item may be set to anything that a call takes.
        """
        return _Inputs(self._node)

    @inputs.setter
    def inputs(self, inputs: Iterable[Any]) -> None:
        _set_inputs(self._node, list(inputs))

    @property
    def outputs(self) -> list[Any]:
        """A `Value` for each output, or None where one is omitted. `g.replace` changes one."""
        return _Outputs(slot and Value(slot) for slot in self._node.outputs)

    @property
    def attributes(self) -> dict[str, Any]:
        """The attributes that the node sets, as `mk.to_value` gives them.

        Changing the dict changes the node: `del` restores a default, and `update` sets several in
        one edit. A subgraph is given as a copy; edit it through `bodies`.
        """
        return _Attributes(self._node)

    @attributes.setter
    def attributes(self, attributes: Mapping[str, Any]) -> None:
        _set_attributes(self._node, _Attributes(self._node), dict(attributes))

    @property
    def bodies(self) -> dict[str, list[NodeView]]:
        """The nodes in each subgraph, by the name of its attribute."""
        nodes: dict[str, list[NodeView]] = {}
        for body in self._node.bodies:
            alive = (NodeView(node) for node in body.nodes if node.is_alive)
            nodes[body.attribute] = FixedList([*nodes.get(body.attribute, ()), *alive])
        return FixedDict(nodes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NodeView) and other._node is self._node

    def __hash__(self) -> int:
        return id(self._node)

    def __repr__(self) -> str:
        outputs, inputs = (
            ", ".join(slot.name if slot else "" for slot in side)
            for side in (self._node.outputs, self._node.inputs)
        )
        return printable(f"<Node {outputs} = {self.op_type}({inputs})>")


def _overriding(names: str, wrap: Callable[[Any], Any]) -> Callable[[type[_T]], type[_T]]:
    """Have a subclass of list or dict wrap each of these methods of its base."""

    def decorate(cls: type[_T]) -> type[_T]:
        for name in names.split():
            setattr(cls, name, wrap(getattr(list if issubclass(cls, list) else dict, name)))
        return cls

    return decorate


def _refused(_: Any) -> Callable[..., NoReturn]:
    def refuse(self: Any, *args: Any, **kwargs: Any) -> NoReturn:
        raise BuildTypeError(f"changing this would not change the graph; {self._advice}")

    return refuse


def _written_through(method: Any) -> Callable[..., Any]:
    """Try the change on a plain copy of what the node has now, then give that to the node."""

    @wraps(method)
    def write(self: Any, *args: Any, **kwargs: Any) -> Any:
        current = type(self)(self._node)
        changed = current.copy()
        result = method(changed, *args, **kwargs)
        if isinstance(changed, list):
            _set_inputs(self._node, changed)
            list.clear(self)
        else:
            _set_attributes(self._node, current, changed)
            dict.clear(self)
        self.__init__(self._node)
        return self if result is changed else result

    return write


@_overriding(_LIST_WRITERS, _refused)
class FixedList(list[_T]):
    """A list that describes a graph. Writing to it raises, since the change would be lost."""

    _advice = "assign a new list, or work on list(...) of it"

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


@_overriding(_DICT_WRITERS, _refused)
class FixedDict(dict[_K, _T]):
    """Likewise, a dict."""

    _advice = "use g.input, g.output and g.replace, or work on dict(...) of it"

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _Values(FixedList[Any]):
    """Finds a value by what it refers to, since `==` would add a node."""

    def __contains__(self, value: object) -> bool:
        return self.count(value) > 0

    def count(self, value: Any) -> int:
        return list(map(_identity, self)).count(_identity(value))

    def index(self, value: Any, *bounds: SupportsIndex) -> int:
        return list(map(_identity, self)).index(_identity(value), *bounds)


class _Outputs(_Values):
    _advice = "use g.replace to give an output's readers another value"


@_overriding(_LIST_WRITERS.replace("remove", ""), _written_through)
class _Inputs(_Values):
    def __init__(self, node: Node) -> None:
        super().__init__(slot and Value(slot) for slot in node.inputs)
        self._node = node

    def remove(self, value: Any) -> None:
        del self[self.index(value)]


@_overriding(_DICT_WRITERS, _written_through)
class _Attributes(FixedDict[str, Any]):
    def __init__(self, node: Node) -> None:
        protos: Iterable[AttributeProto] = map(AttributeProto.FromString, node.attributes)
        if node.bodies:
            protos = proto_of(node).attribute
        super().__init__((proto.name, _attribute_value(node, proto)) for proto in protos)
        self._node = node


def _identity(value: object) -> object:
    return value._slot if isinstance(value, Handle) else value if value is None else id(value)


def _attribute_value(node: Node, proto: AttributeProto) -> Any:
    weights = node.block.draft.constants.weights
    for graph in (proto.g, *proto.graphs) if node.bodies else ():
        for tensor in all_tensors(graph):
            embed(tensor, weights)
    return _frozen(read(proto.t, weights) if proto.HasField("t") else attribute_value(proto))


def _frozen(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return detached(value)
    return FixedList(map(_frozen, value)) if isinstance(value, list) else value


def _edit(node: Node, part: str, work: Callable[[], None]) -> None:
    draft = node.block.draft
    draft.require_main_graph("an edit")
    if not is_in_graph(node):
        raise BuildError(f"{NodeView(node)} was replaced, so editing it would change nothing")

    def checked() -> None:
        with revision.as_one(draft, f"{NodeView(node)} cannot have {part}"):
            work()

    draft.journal.attempt(checked)


def _set_inputs(node: Node, operands: Sequence[Any]) -> None:
    def work() -> None:
        draft, operator = node.block.draft, node.operator
        slots: list[Slot | None]
        if operator:
            check_inputs(operator, [operand is not None for operand in operands])
            slots = input_slots(draft, operator, operands)
        else:
            dtypes = [*map(dtype_of, node.inputs), *[None] * len(operands)]
            pairs = zip(operands, dtypes, strict=False)
            slots = [None if x is None else as_slot(draft, x, dtype) for x, dtype in pairs]
        revision.replace_inputs(node, slots)

    _edit(node, "these inputs", work)


def _set_attributes(node: Node, before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
    def encode(name: str, value: Any) -> bytes:
        if isinstance(value, GraphProto | Handle) or any(b.attribute == name for b in node.bodies):
            raise BuildTypeError(
                f"{printable(name)} cannot be set to a subgraph or to a value of the graph; "
                "edit a subgraph's nodes through node.bodies or g.nodes(nested=True)"
            )
        if operator := node.operator:
            return encode_attributes(operator, {name: value})[0]
        kind = AttributeProto.FromString(written[name]).type if name in written else None
        return attribute(name, value, kind).SerializeToString()

    def work() -> None:
        for body in node.bodies:
            if after.get(body.attribute) is None:
                raise BuildTypeError(f"{node.op_type} cannot be without its {body.attribute}")
        revision.replace_attributes(
            node,
            [
                written[name] if value is before.get(name) else encode(name, value)
                for name, value in after.items()
                if value is not None
            ],
        )

    written = {AttributeProto.FromString(data).name: data for data in node.attributes}
    _edit(node, "these attributes", work)
