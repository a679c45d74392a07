"""Operators that run subgraphs, and the sequences and optionals that they pass on."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, count, pairwise
from typing import Any

import numpy as np

from modelkit.engine.checks import as_ints, as_scalar, normal_axis
from modelkit.engine.registry import kernel
from modelkit.engine.resolver import Subgraph
from modelkit.engine.steps import TripLimitError, describe_value
from modelkit.engine.values import SEQUENCES, Prefix, part_of
from modelkit.protos.elements import DTYPES, Array, element_code, element_name
from modelkit.protos.nodes import describe_node
from modelkit.protos.types import TensorType, Type, type_of

# Sequences, which are lists of arrays or `Prefix`es, and optionals, which are a value or None.


@kernel("SequenceEmpty", since=11)
def sequence_empty(*, dtype: int | None) -> list[Array]:
    return []


@kernel("SequenceConstruct", since=11)
def sequence_construct(*items: Array) -> list[Array]:
    return list(items)


@kernel("SequenceLength", since=11)
def sequence_length(items: Sequence[Array]) -> Array:
    return np.array(len(items), np.int64)


@kernel("SequenceAt", since=11)
def sequence_at(items: Sequence[Array], position: Array) -> Array:
    return items[_index(items, position)]


@kernel("SequenceInsert", since=11)
def sequence_insert(
    items: Sequence[Array], item: Array, position: Array | None = None
) -> Sequence[Array]:
    if items and items[0].dtype != item.dtype:
        new, held = (element_name(element_code(array.dtype)) for array in (item, items[0]))
        raise ValueError(f"a tensor of {new} cannot join a sequence of {held}")
    index = len(items) if position is None else _index(items, position, past_end=True)
    if index == len(items):
        return Prefix.appended(items, item)
    return [*items[:index], item, *items[index:]]


@kernel("SequenceErase", since=11)
def sequence_erase(items: Sequence[Array], position: Array | None = None) -> list[Array]:
    index = _index(items, np.array(-1) if position is None else position)
    return [*items[:index], *items[index + 1 :]]


def _index(items: Sequence[Array], position: Array, *, past_end: bool = False) -> int:
    index: int = as_scalar(position, "position")
    if not -len(items) <= index < len(items) + past_end:
        raise ValueError(f"position {index} is out of range for a sequence of {len(items)}")
    return index + len(items) if index < 0 else index


@kernel("SplitToSequence", since=11)
def split_to_sequence(
    x: Array, split: Array | None = None, *, axis: int, keepdims: int
) -> list[Array]:
    axis = normal_axis(axis, x.ndim)
    length, before = x.shape[axis], (slice(None),) * axis
    if split is None and not keepdims:
        return [part.squeeze(axis) for part in split_to_sequence(x, axis=axis, keepdims=1)]
    if split is None or split.ndim == 0:
        size = 1 if split is None else split.item()
        if size < 1:
            raise ValueError(f"a scalar split must be positive, not {size}")
        edges = [*range(0, length, size), length]
    else:
        sizes = as_ints(split)
        if sum(sizes) != length or min(sizes, default=0) < 0:
            raise ValueError(f"the sizes {sizes} do not split an axis of {length}")
        edges = [0, *accumulate(sizes)]
    return [part_of(x, (*before, slice(*ends))) for ends in pairwise(edges)]


@kernel("ConcatFromSequence", since=11, fresh=True)
def concat_from_sequence(items: Sequence[Array], *, axis: int, new_axis: int) -> Array:
    if not items:
        raise ValueError("the sequence is empty")
    if new_axis:
        return np.stack(items[:], normal_axis(axis, items[0].ndim + 1))
    return np.concatenate(items[:], normal_axis(axis, items[0].ndim))


@kernel("Optional", since=15)
def optional(element: Any = None, *, type: Type | None) -> Any:
    if element is None and type is None:
        raise ValueError("either an input or the attribute type is needed")
    return element


@kernel("OptionalHasElement", since=15)
def optional_has_element(element: Any = None) -> Array:
    return np.array(element is not None)


@kernel("OptionalGetElement", since=15)
def optional_get_element(element: Any) -> Any:
    if element is None:
        raise ValueError("the optional is empty")
    return element


# Operators that run subgraphs.


@kernel("If")
def branch(condition: Array, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Any, ...]:
    return tuple((then_branch if as_scalar(condition, "cond") else else_branch)(()))


@kernel("Loop")
def loop(
    trips: Array | None = None, condition: Array | None = None, *initial: Any, body: Subgraph
) -> tuple[Any, ...]:
    """Without a `condition` input, the body's own condition is ignored."""
    carried = 1 + len(initial)
    stacks = _empty_stacks(body, carried)
    counter_shape, flag_shape = _declared_shape(body, 0), _declared_shape(body, 1)
    going = np.ones(flag_shape, bool) if condition is None else condition
    is_declared = any(value.type.tensor_type.HasField("shape") for value in body.graph.input[1:2])
    state: Sequence[Any] = initial
    for trip in count() if trips is None else range(as_scalar(trips, "the trip count")):
        if going.size != 1:
            raise ValueError(f"the condition must have one element, not {going.size}")
        if not going:
            break
        if trip == body.max_trips:
            raise TripLimitError(
                f"{describe_node(body.node)} did not end within {trip:,} trips",
                hint="raise max_trips (--max-trips) if it needs more",
            )
        counter = np.full(counter_shape, trip, np.int64) if counter_shape else np.array(trip)
        if is_declared and going.shape != flag_shape:
            going = going.reshape(flag_shape)
        results = body([counter, going, *state], trip)
        state = results[1:carried]
        if condition is not None:
            going = results[0]
        if stacks:
            for position, stack in enumerate(stacks, carried):
                stack.append(results[position])
    if stacks and not stacks[0]:
        types = map(describe_value, [np.zeros(counter_shape, np.int64), going, *state])
        return (*state, *map(_no_items, body.output_types(list(types))[carried:]))
    return (*state, *map(_stacked, stacks))


@kernel("Scan", since=9)
def scan(
    *inputs: Array,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: list[int] | None = None,
    scan_input_directions: list[int] | None = None,
    scan_output_axes: list[int] | None = None,
    scan_output_directions: list[int] | None = None,
) -> tuple[Array, ...]:
    carried = _state_count(inputs, num_scan_inputs)
    state: Sequence[Array] = inputs[:carried]
    stacks = _empty_stacks(body, carried)
    layouts = _layouts(scan_input_axes, scan_input_directions, num_scan_inputs)
    sources = [
        np.moveaxis(x, normal_axis(axis, x.ndim), 0)[::step]
        for x, (axis, step) in zip(inputs[carried:], layouts, strict=True)
    ]
    for trip in range(_common_length(sources, "the scanned axes")):
        results = body([*state, *[source[trip, ...] for source in sources]], trip)
        state = results[:carried]
        for position, stack in enumerate(stacks, carried):
            stack.append(results[position])
    if stacks and not stacks[0]:
        items = [TensorType(element_code(x.dtype), x.shape[1:]) for x in sources]
        stacked = list(map(_no_items, body.output_types([*map(type_of, state), *items])[carried:]))
    else:
        stacked = list(map(_stacked, stacks))
    layouts = _layouts(scan_output_axes, scan_output_directions, len(stacks))
    return *state, *(
        np.moveaxis(y[::step], 0, normal_axis(axis, y.ndim))
        for y, (axis, step) in zip(stacked, layouts, strict=True)
    )


@kernel("Scan", since=8)
def scan_batched(
    sequence_lens: Array | None,
    *inputs: Array,
    body: Subgraph,
    num_scan_inputs: int,
    directions: list[int] | None,
) -> tuple[Array, ...]:
    """At opset 8 the first axis is a batch, and each of its entries has its own length."""
    carried = _state_count(inputs, num_scan_inputs)
    batch = _common_length(inputs, "the batch axes")
    longest = _common_length([x.swapaxes(0, 1) for x in inputs[carried:]], "the scanned axes")
    lengths = [longest] * batch if sequence_lens is None else as_ints(sequence_lens)
    if len(lengths) != batch or not all(0 <= length <= longest for length in lengths):
        raise ValueError(f"sequence_lens must hold {batch} lengths of at most {longest}")

    def run(entry: Sequence[Array], length: int) -> list[Array]:
        results = scan(
            *entry[:carried],
            *(x[:length] for x in entry[carried:]),
            body=body,
            num_scan_inputs=num_scan_inputs,
            scan_input_directions=directions,
        )
        return [*results[:carried], *(_padded(y, longest) for y in results[carried:])]

    if not batch:
        blank = [np.zeros(x.shape[1:], x.dtype) for x in inputs]
        return tuple(y[np.newaxis][:0] for y in run(blank, 0))
    rows = [run([x[i, ...] for x in inputs], length) for i, length in enumerate(lengths)]
    return tuple(map(_stacked, zip(*rows, strict=True)))


@kernel("SequenceMap")
def sequence_map(*inputs: Any, body: Subgraph) -> tuple[list[Any], ...]:
    stacks = _empty_stacks(body, 0)
    for trip in range(
        _common_length([x for x in inputs if isinstance(x, SEQUENCES)], "the sequences")
    ):
        results = body([x[trip] if isinstance(x, SEQUENCES) else x for x in inputs], trip)
        for stack, result in zip(stacks, results, strict=True):
            stack.append(result)
    return tuple(stacks)


def _declared_shape(body: Subgraph, position: int) -> tuple[int, ...]:
    """Some bodies declare the counter or the condition as a vector of one element."""
    values = body.graph.input[position : position + 1]
    return (1,) * sum(len(value.type.tensor_type.shape.dim) for value in values)


def _empty_stacks(body: Subgraph, carried: int) -> list[list[Any]]:
    """A list for each output of a body, after those that it carries to the next iteration."""
    if len(body.graph.output) < carried:
        raise ValueError(f"its body needs {carried} outputs, but has {len(body.graph.output)}")
    return [[] for _ in body.graph.output[carried:]]


def _state_count(inputs: Sequence[Array], scanned: int) -> int:
    if not 1 <= scanned <= len(inputs):
        raise ValueError(f"num_scan_inputs must be from 1 to {len(inputs)}, not {scanned}")
    return len(inputs) - scanned


def _layouts(axes: list[int] | None, flags: list[int] | None, count: int) -> list[tuple[int, int]]:
    """The axis and the step of each scanned input or output."""
    axes, flags = axes or [0] * count, flags or [0] * count
    if not len(axes) == len(flags) == count or not set(flags) <= {0, 1}:
        raise ValueError(f"expected {count} axes and directions of 0 or 1, not {axes} and {flags}")
    return [(axis, -1 if flag else 1) for axis, flag in zip(axes, flags, strict=True)]


def _common_length(values: Sequence[Any], what: str) -> int:
    lengths = list(map(len, values))
    if len(set(lengths)) != 1:
        raise ValueError(f"{what} must be equally long, not {lengths}")
    return lengths[0]


def _stacked(items: Sequence[Array]) -> Array:
    first = items[0]
    result = np.empty((len(items), *first.shape), first.dtype)
    for trip, item in enumerate(items):
        if item.shape != first.shape:
            raise ValueError(
                f"a scan output is {describe_value(first)} in trip 0, "
                f"but {describe_value(item)} in trip {trip}"
            )
        result[trip, ...] = item
    return result


def _no_items(item: Type) -> Array:
    """A stack of no items. Their sizes are 0 where they cannot be known."""
    if not isinstance(item, TensorType) or item.element not in DTYPES:
        raise ValueError("it ran no trips, so its body must declare the types of its scan outputs")
    sizes = [size if isinstance(size, int) else 0 for size in item.shape or ()]
    return np.empty((0, *sizes), item.dtype)


def _padded(y: Array, length: int) -> Array:
    result = np.full((length, *y.shape[1:]), "" if y.dtype == object else 0, y.dtype)
    result[: len(y)] = y
    return result
