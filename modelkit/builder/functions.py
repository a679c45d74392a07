"""`@mk.function`: a Python function that becomes a local function of the model."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, overload

import numpy as np
from onnx import AttributeProto, FunctionProto, ValueInfoProto

from modelkit.builder.calls.append import apply, as_slot, dtype_beside
from modelkit.builder.calls.arguments import (
    NOTES,
    function_attribute,
    refer,
    split_notes,
    written_attribute,
)
from modelkit.builder.calls.bodies import Tracer
from modelkit.builder.finishing import conform, rewrite_loops
from modelkit.builder.graph import Graph
from modelkit.builder.handles import find_draft, leaf_names, leaves, map_leaves, refill
from modelkit.builder.inline import ProtoFunction, register
from modelkit.builder.memory import WATCHER
from modelkit.builder.operators import as_data, as_eager
from modelkit.builder.symbols import Symbol
from modelkit.builder.value import Value
from modelkit.errors import BuildError, BuildTypeError, BuildValueError, ModelkitError
from modelkit.graph.draft import Draft
from modelkit.graph.edit import note_node
from modelkit.graph.nodes import Node, Slot
from modelkit.graph.write import Writer
from modelkit.protos.metadata import Metadata, has_notes, metadata_of, noted
from modelkit.protos.versions import NEWEST_OPSETS, canonical_domain
from modelkit.protos.walk import all_nodes, copy_of, defined_names

_F = TypeVar("_F", bound=Callable[..., Any])

_MAX_NESTING = 32  # Python may recurse on an attribute, and end. Deeper than this, it will not.


@overload
def function(body: _F, /) -> _F: ...
@overload
def function(proto: FunctionProto, /, *called: FunctionProto) -> Callable[..., Any]: ...
@overload
def function(
    *,
    domain: str = ...,
    name: str | None = ...,
    doc: str | None = ...,
    metadata: Metadata | None = ...,
) -> Callable[[_F], _F]: ...
def function(
    body: Any = None,
    /,
    *called: FunctionProto,
    domain: str = "local",
    name: str | None = None,
    doc: str | None = None,
    metadata: Metadata | None = None,
) -> Any:
    """Make each call of a Python function one node, and its body a `FunctionProto`.

    Keyword-only parameters are attributes. Calls that trace to the same body share a definition;
    one that needs another body, for another type or rank, gets its own, `Name_1`. Called on arrays
    alone, the function simply runs. A call also takes `name`, `doc` and `metadata` for its node,
    unless the function has a parameter of that name.

    Args:
        body: The function. Its arguments are values, or tuples, lists, dicts and dataclasses of
            values. Or a `FunctionProto`, which is converted to the graph's opset if need be.
        *called: For a proto, the other functions that it calls.
        domain: The function's domain, which cannot be a standard one.
        name: Its name in the model, if not the one that it has in Python.
        doc: Its doc string there, likewise.
        metadata: Its metadata entries.

    Returns:
        A function with the same signature or, without `body`, a decorator.

    Raises:
        BuildError: When it is called: the body captures a value, or is recursive.

    Example:
        >>> @mk.function(domain="my")
        ... def Act(x, *, slope: float = 0.1):
        ...     return x.LeakyRelu(alpha=slope)
        >>> [node.op_type for node in mk.trace(Act, mk.float32).proto.graph.node]
        ['Act']
    """
    if hasattr(body, "to_function_proto"):  # One of onnxscript's.
        body = body.to_function_proto()
    if isinstance(body, FunctionProto):
        if (domain, name, doc, metadata) != ("local", None, None, None):
            raise BuildTypeError("a FunctionProto has its own domain, name, doc and metadata")
        return ProtoFunction(body, called)
    if canonical_domain(domain) in NEWEST_OPSETS:
        raise BuildValueError(f"a function needs a domain of its own, not the standard {domain!r}")
    if body is None:
        return functools.partial(function, domain=domain, name=name, doc=doc, metadata=metadata)
    if not callable(body) or called:
        raise BuildTypeError(
            f"mk.function decorates a function, not {body!r}; pass domain= by name"
        )
    header = FunctionProto(name=name or _name_of(body), domain=domain)
    definition = _Definition(
        body, noted(header, inspect.getdoc(body) if doc is None else doc, metadata)
    )

    @functools.wraps(body)
    def call(*args: Any, **kwargs: Any) -> Any:
        notes, kwargs = split_notes(kwargs, definition.own_keywords)
        draft = find_draft(leaves((args, kwargs)))
        if draft is None:
            return definition.run(args, kwargs)
        return draft.journal.attempt(definition.add_call, draft, args, kwargs, notes)

    return call


class _Definition:
    def __init__(self, body: Callable[..., Any], header: FunctionProto) -> None:
        self._body, self._header = body, header
        self._domain, self._name = header.domain, header.name
        self._signature = inspect.signature(body)
        parameters = self._signature.parameters
        self._attributes = {k: p for k, p in parameters.items() if p.kind is p.KEYWORD_ONLY}
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        self.own_keywords = NOTES if takes_any else parameters.keys()

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        bound, operands = self._bind(args, kwargs)
        peers = leaves(operands)

        def argument(x: Any) -> Any:
            # A copy, since assigning by index in the body never reaches the caller's value.
            return x if _is_count(x) else as_eager(np.array(as_data(x, dtype_beside(x, peers))))

        for key, operand in operands.items():
            bound.arguments[key] = map_leaves(argument, operand)
        return self._body(*bound.args, **bound.kwargs)

    def add_call(
        self, draft: Draft, args: Sequence[Any], kwargs: Mapping[str, Any], notes: dict[str, Any]
    ) -> Any:
        bound, operands = self._bind(args, kwargs)
        inner = self._open_body(draft)
        peers = leaves(operands)
        inputs: list[Slot | None] = []
        for key, operand in operands.items():
            slots = [as_slot(draft, leaf, dtype_beside(leaf, peers)) for leaf in leaves(operand)]
            names = leaf_names(key, operand, always_prefixed=True) if len(slots) > 1 else [key]
            formal = map(inner.named_input, names, (slot.fact for slot in slots))
            pairs = zip(leaves(operand), formal, strict=True)
            values = [Symbol(slot) if _is_count(leaf) else Value(slot) for leaf, slot in pairs]
            bound.arguments[key] = refill(operand, values)
            inputs += slots
        given = {key: bound.arguments[key] for key in self._attributes}
        protos = {
            k: proto for k, v in given.items() if (proto := self._attribute(k, v)) is not None
        }
        for key, proto in protos.items():
            bound.arguments[key] = refer(inner, given[key], proto)

        watcher = WATCHER.get()
        body = watcher.converted(self._body) if watcher else self._body
        result = inner.trace(body, bound.args, bound.kwargs)
        definition, writer = self._write(inner, leaves(result))
        # Declarations would tie the body to this call's shapes, so the call's outputs get them.
        is_declared = bool(definition.value_info) or any(o.slot.info for o in inner.root.outputs)
        definition.ClearField("value_info")
        definition.value_info.extend(_notes_on_values(inner, definition))
        passed = [key for key in self._declare_attributes(definition) if key in kwargs]
        encoded = [protos[key].SerializeToString() for key in passed]
        written = [written_attribute(draft, given[key], protos[key]) for key in passed]
        draft.domains.require(self._domain, self._name, draft.domains.pinned.get(self._domain, 1))
        node = Node(draft.block, self._domain, register(draft, definition), inputs, tuple(encoded))
        draft.add_origins(writer.origins(inner.root, (node.key,)))
        if written != encoded:
            node.references = written
        slots = draft.add_node(node, [output.slot.fact for output in inner.root.outputs])
        if is_declared:
            for slot in slots:
                draft.declare(slot, slot.fact.type)
        note_node(node, **notes)
        return refill(result, map(Value, slots))

    def _bind(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[inspect.BoundArguments, dict[str, Any]]:
        """All the arguments, and those among them that are inputs."""
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise BuildTypeError(f"{self._name}{self._signature}: {error}") from None
        bound.apply_defaults()
        operands = {k: v for k, v in bound.arguments.items() if k not in self._attributes}
        return bound, {k: v for k, v in operands.items() if not _is_object(v)}

    def _open_body(self, draft: Draft) -> Draft:
        outer: Draft | None = draft
        for _ in range(_MAX_NESTING):
            outer = outer and outer.parent
        if outer is not None:
            raise BuildError(
                f"function {self._name} lies more than {_MAX_NESTING} calls deep; "
                "if it is recursive, which ONNX forbids, use mk.loop"
            )
        inner = Draft(self._name, draft.opset, draft)
        Graph.over(inner)
        return inner

    def _attribute(self, key: str, value: Any) -> AttributeProto | None:
        """The attribute for a keyword's value, or None if the value only steers Python."""
        if find_draft([value]):
            raise BuildTypeError(
                f"{self._name}: {key} is keyword-only, so it is an attribute and cannot be a "
                "value of the graph; move it before the * to make it an input"
            )
        parameter = self._attributes[key]
        is_float = parameter.annotation in (float, "float") or isinstance(parameter.default, float)
        try:
            return function_attribute(key, value, AttributeProto.FLOAT if is_float else None)
        except ModelkitError:
            if is_float and value is not None:
                raise
            return None

    def _write(self, inner: Draft, results: Sequence[Any]) -> tuple[FunctionProto, Writer]:
        if not results:
            raise BuildError(f"function {self._name} must return a value")
        given: set[Slot] = set()
        for result in results:
            slot = as_slot(inner, result)
            slot = slot if slot.node and slot not in given else apply(inner, "Identity", slot)
            given.add(slot)
            inner.add_output(inner.root, slot)
        Tracer(inner, Value).tie_outputs(inner.root)
        rewrite_loops(inner)
        conform(inner, inner.root.all_nodes())
        proto = copy_of(self._header)
        writer = Writer.of_needed(inner.root)
        writer.function(inner.root, proto)
        return proto, writer

    def _declare_attributes(self, proto: FunctionProto) -> list[str]:
        """Declare the attributes that the body refers to, and return their names."""
        kinds = {a.ref_attr_name: a.type for node in all_nodes(proto) for a in node.attribute}
        used = [key for key in self._attributes if key in kinds]
        for key in used:
            default = self._attributes[key].default
            stated = None if default is inspect.Parameter.empty else self._attribute(key, default)
            if stated is not None and stated.type == kinds[key]:
                proto.attribute_proto.append(stated)
            else:
                proto.attribute.append(key)
        return used


def _notes_on_values(body: Draft, definition: FunctionProto) -> Iterator[ValueInfoProto]:
    """Their doc strings and metadata, without the types that they have in this call."""
    written = defined_names(definition)
    made = (slot for node in body.root.nodes for slot in node.outputs if slot)
    for slot in (*body.root.inputs, *made):
        if slot.info and has_notes(slot.info) and slot.name in written:
            yield noted(
                ValueInfoProto(name=slot.name), slot.info.doc_string, metadata_of(slot.info)
            )


def _name_of(body: Callable[..., Any]) -> str:
    """A function's own name, or for a callable object that of its class."""
    path = getattr(body, "__qualname__", type(body).__name__).removesuffix(".__call__")
    name: str = getattr(body, "__name__", "__call__")
    return (path.rpartition(".")[2] if name == "__call__" else name).strip("<>")


def _is_count(operand: Any) -> bool:
    """An `int` or a size, which in the body too takes the element type of what it meets."""
    return type(operand) is int or (isinstance(operand, Symbol) and operand.dtype.kind == "i")


def _is_object(argument: Any) -> bool:
    """Whether an argument is for Python alone, as `self` and callbacks are."""
    plain = (int, float, complex, str, bytes, list, tuple, dict)
    is_data = isinstance(argument, plain) or hasattr(argument, "__array__")
    return not is_data and not find_draft(leaves(argument))
