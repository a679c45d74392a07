"""Models in words: the facts that fit on one screen, and the differences between two."""

from __future__ import annotations

import struct
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet
from onnx import AttributeProto, GraphProto, NodeProto, SparseTensorProto, TensorProto, TypeProto

from modelkit.errors import BuildValueError, printable
from modelkit.model import Model, ModelLike, as_stored, legible
from modelkit.protos.damage import TOO_DEEP, is_too_deep
from modelkit.protos.elements import Array, kind_of
from modelkit.protos.nodes import FIELDS, ITEM_KINDS, KIND_NAMES, describe_node
from modelkit.protos.tensors import decode_text, element_count, tensor_type
from modelkit.protos.types import from_proto
from modelkit.protos.versions import canonical_domain
from modelkit.protos.walk import PLAIN_KINDS, all_nodes, bodies, copy_of
from modelkit.protos.weights import Weights, data_size, external_key, read

# The facts about a model that fit on one screen.


def summarize(model: Model) -> dict[str, Any]:
    """Plain data. Nodes in subgraphs and functions count once, and parameters as stored."""
    model = legible(model)
    proto = model.bundle.proto
    operators = Counter(map(_operator, all_nodes(proto)))
    tensors = _parameters(model)
    return {
        "name": str(proto.graph.name),
        "producer": f"{proto.producer_name} {proto.producer_version}".strip(),
        "ir_version": model.ir_version,
        "opsets": {str(domain): version for domain, version in model.opsets.items()},
        "inputs": {str(name): str(type) for name, type in model.inputs.items()},
        "outputs": {str(name): str(type) for name, type in model.outputs.items()},
        "functions": [f"{function.domain}.{function.name}" for function in proto.functions],
        "nodes": operators.total(),
        "operators": dict(sorted(operators.items(), key=lambda item: (-item[1], item[0]))),
        "parameters": sum(map(element_count, tensors)),
        "parameter_bytes": sum(map(data_size, tensors)),
        "metadata": {str(key): str(value) for key, value in model.metadata.items()},
    }


def _operator(node: NodeProto) -> str:
    domain = canonical_domain(node.domain)
    return f"{domain}.{node.op_type}" if domain else str(node.op_type)


def _parameters(model: Model) -> list[TensorProto]:
    """The initializers, and the constants of the exporters that keep their weights in nodes."""
    dense: list[TensorProto] = []
    sparse: list[SparseTensorProto] = []
    for body in bodies(model.bundle.proto):
        if isinstance(body, GraphProto):
            dense += body.initializer
            sparse += body.sparse_initializer
        values = [a for node in body.node if node.op_type == "Constant" for a in node.attribute]
        dense += (value.t for value in values if value.HasField("t"))
        sparse += (value.sparse_tensor for value in values if value.HasField("sparse_tensor"))
    return [*dense, *(tensor.values for tensor in sparse)]


# The differences between two models, in words.

_CHUNK = 2**20
_SHOWN = 120
_SHOWN_KINDS = {AttributeProto.UNDEFINED, *PLAIN_KINDS}

_STORAGE = {"raw_data", "float_data", "int32_data", "int64_data", "double_data", "uint64_data"}
_STORAGE |= {"string_data", "external_data", "data_location"}

# Lists whose items are known by a name: what to call an item, and how to find its name.
_NAMED: dict[str, tuple[str, Callable[[Any], str]]] = {
    "opset_import": ("opset", lambda item: item.domain),
    "metadata_props": ("metadata", lambda item: item.key),
    "functions": ("function", lambda f: f"{f.domain}.{f.name}:{f.overload}".strip(".:")),
    "sparse_initializer": ("sparse initializer", lambda item: item.values.name),
    "quantization_annotation": ("quantization annotation", lambda item: item.tensor_name),
    "attribute_proto": ("default", lambda item: item.name),
} | {
    field: (field, lambda item: item.name)
    for field in ("input", "output", "value_info", "initializer", "attribute", "configuration")
}

_Pairs = dict[int, int]
"""Positions in the second list, by positions in the first."""


def diff(a: ModelLike, b: ModelLike) -> list[str]:
    """What changed from `a` to `b`, a line for each difference. It is empty if they are the same.

    Every field counts, bit for bit, but not how a tensor's values are stored.

    Args:
        a: A `Model`, an `onnx.ModelProto` or a path.
        b: Another.

    Example:
        >>> model = mk.parse("g (float x) => (float y) <float w = {2}> { y = Mul(x, w) }")
        >>> mk.diff(model, model.with_metadata(version="2"))
        ["metadata 'version' ('2') was added"]
    """
    first, second = as_stored(a), as_stored(b)
    if is_too_deep(first.proto) or is_too_deep(second.proto):
        raise BuildValueError(TOO_DEEP)
    lines = _Comparison(first.weights, second.weights).fields(first.proto, second.proto)
    return [printable(line) for line in lines]


class _Comparison:
    def __init__(self, first: Weights, second: Weights) -> None:
        self._weights = first, second

    def messages(self, a: Any, b: Any) -> Iterator[str]:
        if a.SerializeToString() == b.SerializeToString():
            return
        if isinstance(a, TensorProto):
            yield from self._tensors(a, b)
        elif isinstance(a, AttributeProto):
            yield from self._attributes(a, b)
        else:
            yield from self.fields(a, b)

    def fields(self, a: Message, b: Message, skip: Collection[str] = ()) -> Iterator[str]:
        present = {field.name: field for part in (a, b) for field, _ in part.ListFields()}
        for name, field in sorted(present.items(), key=lambda item: item[1].index):
            if name in skip:
                continue
            x, y = getattr(a, name), getattr(b, name)
            if isinstance(x, TypeProto) and str(from_proto(x)) != str(from_proto(y)):
                yield f"{name} changed from {from_proto(x)} to {from_proto(y)}"
            elif isinstance(x, Message) or field.containing_oneof:
                may_be_empty = isinstance(x, TypeProto) and not field.containing_oneof
                if a.HasField(name) != b.HasField(name) and not may_be_empty:
                    yield f"{name} was {'removed' if a.HasField(name) else 'added'}"
                elif name == "graph":
                    yield from self._main_graphs(x, y)
                elif isinstance(x, Message):
                    yield from _within(name, self.messages(x, y))
                else:
                    yield from _plain(name, x, y)
            elif not field.message_type:
                yield from _plain(name, x, y)
            elif name == "node":
                yield from self._nodes(list(x), list(y))
            elif name in _NAMED:
                yield from self._named(list(x), list(y), *_NAMED[name])
            else:
                yield from self._numbered(name, x, y)
        if _unknown(a) != _unknown(b):
            yield "fields that this version of onnx does not know differ"

    def _main_graphs(self, a: Message, b: Message) -> Iterator[str]:
        for line in self.fields(a, b):
            is_vague = line.startswith(("name ", "doc_string ", "metadata ", "fields "))
            yield f"graph: {line}" if is_vague else line

    def _numbered(self, name: str, a: Sequence[Any], b: Sequence[Any]) -> Iterator[str]:
        if len(a) != len(b):
            yield f"the length of {name} changed from {len(a)} to {len(b)}"
        for position, (x, y) in enumerate(zip(a, b, strict=False)):
            yield from _within(f"{name}[{position}]", self.messages(x, y))

    def _named(
        self, a: list[Any], b: list[Any], noun: str, name_of: Callable[[Any], str]
    ) -> Iterator[str]:
        def label(item: Any) -> str:
            return f"{noun} {name_of(item)!r}" if name_of(item) or noun != "opset" else noun

        pairs = _pairs_by(name_of, a, b)
        for position, item in enumerate(a):
            if position in pairs:
                yield from _within(label(item), self.messages(item, b[pairs[position]]))
            else:
                yield f"{label(item)}{_summary(item)} was removed"
        yield from (f"{label(item)}{_summary(item)} was added" for item in _unmatched(b, pairs))
        if (moved := _first_moved(pairs)) is not None:
            yield f"the order changed, first at {label(a[moved])}"

    def _nodes(self, a: list[NodeProto], b: list[NodeProto]) -> Iterator[str]:
        pairs, renamed = _match_nodes(a, b)
        removed = [node for position, node in enumerate(a) if position not in pairs]
        added = _unmatched(b, pairs)
        # Reading from a node that was put in, or past one that was taken out, is no further change.
        old_sources, new_sources = _sources(removed), _sources(added)
        rewired: dict[str, dict[str, None]] = defaultdict(dict)

        def is_explained(old: str, new: str, reader: NodeProto) -> bool:
            if new in (old, renamed.get(old)):
                return True
            if (old in old_sources) == (new in new_sources):
                return False
            if old in old_sources:
                link, is_link = old, renamed.get(old_sources[old], old_sources[old]) == new
            else:
                link, is_link = new, new_sources[new] == renamed.get(old, old)
            if is_link:
                rewired[link][describe_node(reader)] = None
            return is_link

        for position, other in sorted(pairs.items()):
            x, y = a[position], b[other]
            if x.SerializeToString() != y.SerializeToString():
                inputs = zip(x.input, y.input, strict=False)
                explained = [is_explained(old, new, x) for old, new in inputs]
                skip = ("input",) if all(explained) and len(x.input) == len(y.input) else ()
                yield from _within(describe_node(x), self.fields(x, y, skip))
        for nodes, verb in ((removed, "removed"), (added, "added")):
            for node in nodes:
                readers = [reader for name in node.output for reader in rewired.get(name, ())]
                place = f" before {_shorten(', '.join(readers))}" if readers else ""
                yield f"{describe_node(node)} was {verb}{place}"
        if (moved := _first_moved(pairs)) is not None:
            yield f"the order of the nodes changed, first at {describe_node(a[moved])}"

    def _attributes(self, a: AttributeProto, b: AttributeProto) -> Iterator[str]:
        if a.type != b.type:
            kinds = [KIND_NAMES.get(part.type, "UNDEFINED") for part in (a, b)]
            yield f"kind changed from {kinds[0]} to {kinds[1]}"
            return
        own = FIELDS.get(a.type, "")
        for line in self.fields(a, b):  # The name of the field that holds the value says nothing.
            is_value = line.startswith((f"{own} ", f"{own}["))
            yield "value" + line.removeprefix(own) if is_value else line.removeprefix(f"{own}: ")

    def _tensors(self, a: TensorProto, b: TensorProto) -> Iterator[str]:
        skip = {"dims", "data_type"}
        if tensor_type(a) != tensor_type(b):
            skip |= _STORAGE
            yield f"type changed from {tensor_type(a)} to {tensor_type(b)}"
        else:
            x, y = map(_values, (a, b), self._weights)
            if x is not None and y is not None:
                skip |= _STORAGE
                yield from _arrays(x, y)
            elif x is not None or y is not None:
                skip |= _STORAGE
                side = "first" if x is None else "second"
                yield f"the values are missing or malformed in the {side} model"
        yield from self.fields(a, b, skip)


def match(
    a: Sequence[Any],
    b: Sequence[Any],
    pairs: _Pairs,
    first_key: Callable[[Any], Hashable],
    second_key: Callable[[Any], Hashable],
) -> Iterator[tuple[Any, Any]]:
    """Pair the items still single whose keys are equal and not None, and yield each new pair."""
    taken = set(pairs.values())
    waiting: dict[Hashable, deque[int]] = defaultdict(deque)
    for position, item in enumerate(b):
        if position not in taken:
            waiting[second_key(item)].append(position)
    waiting.pop(None, None)
    for position, item in enumerate(a):
        if position not in pairs and (candidates := waiting.get(first_key(item))):
            pairs[position] = candidates.popleft()
            yield item, b[pairs[position]]


def _pairs_by(key: Callable[[Any], Hashable], a: Sequence[Any], b: Sequence[Any]) -> _Pairs:
    pairs: _Pairs = {}
    for _ in match(a, b, pairs, key, key):
        pass
    return pairs


def _match_nodes(a: list[NodeProto], b: list[NodeProto]) -> tuple[_Pairs, dict[str, str]]:
    """Pairs of nodes, by the strongest likeness first, and the values that they rename."""
    pairs: _Pairs = {}
    renamed: dict[str, str] = {}

    def call(node: NodeProto) -> Hashable:
        return node.op_type, tuple(node.input)

    def renamed_call(node: NodeProto) -> Hashable:
        return node.op_type, tuple(renamed.get(name, name) for name in node.input)

    def result(node: NodeProto) -> Hashable:
        return node.op_type, tuple(node.output)

    def first_output(node: NodeProto) -> Hashable:
        return next(filter(None, node.output), None)

    def name(node: NodeProto) -> Hashable:
        return node.name or None

    keys = [(result, result), (renamed_call, call), (first_output, first_output), (name, name)]
    for first_key, second_key in keys:
        for x, y in match(a, b, pairs, first_key, second_key):
            renamed.update(zip(x.output, y.output, strict=False))
    return pairs, renamed


def _sources(nodes: list[NodeProto]) -> dict[str, str]:
    """For each output of these nodes, the value that enters their chain by its first inputs."""
    sources: dict[str, str] = {}
    for node in nodes:
        if node.input:
            sources.update(dict.fromkeys(node.output, sources.get(node.input[0], node.input[0])))
    return sources


def _unmatched(b: list[Any], pairs: _Pairs) -> list[Any]:
    taken = set(pairs.values())
    return [item for position, item in enumerate(b) if position not in taken]


def _first_moved(pairs: _Pairs) -> int | None:
    return next((i for (i, j), (_, later) in pairwise(sorted(pairs.items())) if later < j), None)


def _within(place: str, lines: Iterator[str]) -> Iterator[str]:
    return (f"{place}: {line}" for line in lines)


def _plain(name: str, a: Any, b: Any) -> Iterator[str]:
    if isinstance(a, str | bytes | int | float):
        if _bits(a) != _bits(b):
            yield f"{name} changed from {_show(a)} to {_show(b)}"
        return
    x, y = list(map(_bits, a)), list(map(_bits, b))
    if x == y:
        return
    if len(x) == len(y) > 8:
        places = [i for i in range(len(x)) if x[i] != y[i]]
        more = f" (and {len(places) - 1:,} more)" if places[1:] else ""
        first = places[0]
        yield f"{name}[{first}] changed from {_show(a[first])} to {_show(b[first])}{more}"
    else:
        yield f"{name} changed from {_show(list(a))} to {_show(list(b))}"


def _bits(value: Any) -> Any:
    return struct.pack("d", value) if isinstance(value, float) else value


def _show(value: Any) -> str:
    if isinstance(value, list):
        return _shorten(f"[{', '.join(map(_show, value[:_SHOWN]))}]")
    if isinstance(value, float):
        return str(np.float32(value))
    return _shorten(repr(decode_text(value) if isinstance(value, bytes) else value))


def _shorten(text: str) -> str:
    return text if len(text) <= _SHOWN else f"{text[:_SHOWN]}..."


def _summary(item: Any) -> str:
    """A few words on an item that only one model has."""
    if isinstance(item, TensorProto):
        return f" ({tensor_type(item)})"
    if isinstance(item, AttributeProto):
        if item.ref_attr_name or ITEM_KINDS.get(item.type, item.type) not in _SHOWN_KINDS:
            return ""
        value = getattr(item, FIELDS.get(item.type, ""), "")
        return f" ({_show(list(value) if item.type in ITEM_KINDS else value)})"
    if hasattr(item, "type"):
        return f" ({from_proto(item.type)})"
    return "".join(
        f" ({_show(getattr(item, f))})" for f in ("version", "value") if hasattr(item, f)
    )


def _unknown(message: Any) -> list[Any]:
    def plain(fields: Any) -> list[Any]:
        return [
            (f.field_number, f.data if isinstance(f.data, int | bytes) else plain(f.data))
            for f in fields
        ]

    return plain(UnknownFieldSet(message))


def _values(tensor: TensorProto, weights: Weights) -> Array | None:
    if tensor.HasField("segment") and not external_key(tensor):
        tensor = copy_of(tensor)
        tensor.ClearField("segment")
    try:
        return read(tensor, weights)
    except BuildValueError:
        return None


def _arrays(a: Array, b: Array) -> Iterator[str]:
    count, largest, place, nans = 0, -1.0, 0, 0
    flat = [array.reshape(-1) if array.flags.c_contiguous else array.flat for array in (a, b)]
    for start in range(0, a.size, _CHUNK):
        x, y = (items[start : start + _CHUNK] for items in flat)
        places = _differing(x, y)
        if places.size:
            distances = _distances(x[places], y[places])
            count += places.size
            nans += int(np.isnan(distances).sum())
            worst = int(np.argmax(distances := np.nan_to_num(distances, nan=-0.5, posinf=np.inf)))
            if distances[worst] > largest:
                largest, place = float(distances[worst]), start + int(places[worst])
    if not count:
        return
    index = [int(i) for i in np.unravel_index(place, a.shape)]
    old, new = (_show(v) if a.dtype == object else str(v) for v in (a.flat[place], b.flat[place]))
    example = f"at {index}, from {old} to {new}" if index else f"from {old} to {new}"
    line = f"{count:,} of {a.size:,} values changed"
    if a.dtype == object or largest < 0:
        yield f"{line}, first {example}"
    else:
        others = f"; {nans:,} involve NaN" if nans else ""
        yield f"{line}; the largest difference is {largest:.6g} {example}{others}"


def _differing(x: Array, y: Array) -> Array:
    """The positions at which the bits differ, so that NaN equals itself and -0.0 is not 0.0."""
    if x.dtype == object:
        return np.flatnonzero(x != y)
    word = f"u{min(x.itemsize, 8)}"
    left, right = (part.astype(part.dtype.newbyteorder("="), copy=False) for part in (x, y))
    unequal = left.view(word) != right.view(word)
    return np.flatnonzero(unequal.reshape(-1, 2).any(axis=1) if x.itemsize > 8 else unequal)


def _distances(x: Array, y: Array) -> Array:
    if x.dtype == object:
        return np.zeros(x.shape)
    if x.dtype.kind in "iu":  # Neighbours among large integers are equal as floats.
        gaps = np.maximum(x, y).astype(np.uint64) - np.minimum(x, y).astype(np.uint64)
        return np.asarray(gaps, np.float64)
    wide = np.complex128 if kind_of(x.dtype) == "c" else np.float64
    with np.errstate(all="ignore"):
        return np.asarray(np.abs(x.astype(wide) - y.astype(wide)))


# The differences between two layouts of a text. difflib takes quadratic time to find them.

_CONTEXT = 3
_LAYOUT = bytes(byte for byte in range(256) if not bytes([byte]).isalnum())


def hunks(a: list[str], b: list[str]) -> Iterator[str]:
    """The lines of a unified diff, after its header."""
    groups: list[list[tuple[int, int, int, int]]] = []
    for change in _changes(a, b):
        if not groups or change[0] - groups[-1][-1][1] > 2 * _CONTEXT:
            groups.append([])
        groups[-1].append(change)
    for group in groups:
        before, after = min(_CONTEXT, group[0][0]), min(_CONTEXT, len(a) - group[-1][1])
        done, last = group[0][0] - before, group[-1][1] + after
        yield f"@@ -{_range(done, last)} +{_range(group[0][2] - before, group[-1][3] + after)} @@\n"
        for start, stop, new_start, new_stop in [*group, (last, last, 0, 0)]:
            yield from (" " + line for line in a[done:start])
            yield from ("-" + line for line in a[start:stop])
            yield from ("+" + line for line in b[new_start:new_stop])
            done = stop


def _range(start: int, stop: int) -> str:
    return str(stop) if stop - start == 1 else f"{start + (stop > start)},{stop - start}"


def _changes(a: list[str], b: list[str]) -> Iterator[tuple[int, int, int, int]]:
    """Where each run of changed lines starts and stops in `a`, and then in `b`."""
    kept = _pairs_by(lambda key: key, _anchors(a), _anchors(b)).items()
    for (i, j), (stop, new_stop) in pairwise([(-1, -1), *kept, (len(a), len(b))]):
        i, j = i + 1, j + 1
        while i < stop and j < new_stop and a[i] == b[j]:
            i, j = i + 1, j + 1
        while i < stop and j < new_stop and a[stop - 1] == b[new_stop - 1]:
            stop, new_stop = stop - 1, new_stop - 1
        if i < stop or j < new_stop:
            yield i, stop, j, new_stop


def _anchors(lines: list[str]) -> list[Hashable]:
    """Each line that has letters or digits, with their count so far, which no layout changes."""
    sizes = [len(line.encode(errors="ignore").translate(None, _LAYOUT)) for line in lines]
    places = zip(lines, sizes, accumulate(sizes), strict=True)
    return [(line, total) if size else None for line, size, total in places]
