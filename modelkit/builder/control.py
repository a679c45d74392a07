"""`cond`, `while_loop`, `loop` and `scan`. Given arrays alone, they simply run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, TypeVar, cast

import numpy as np

from modelkit.builder.calls.append import apply, as_slot
from modelkit.builder.calls.bodies import StateChanges, Tracer, require_function, scanned_types
from modelkit.builder.handles import Handle, in_order_of, leaves, map_leaves, outline, refill
from modelkit.builder.operators import as_data, as_eager
from modelkit.builder.symbols import measured
from modelkit.builder.value import Value, with_shape_of
from modelkit.errors import BuildError, BuildTypeError, ModelkitError
from modelkit.graph.draft import Draft
from modelkit.graph.journal import Journal
from modelkit.graph.nodes import Slot
from modelkit.protos.types import TensorType, type_of

_T = TypeVar("_T")
_State = TypeVar("_State")
_Element = TypeVar("_Element")

Step = Callable[[Any, Any], Any]
Test = Callable[[Any], Any]

_STATE = "the state starts as, and the body returns,"


def cond(flag: Any, then_branch: Callable[[], _T], else_branch: Callable[[], _T]) -> _T:
    """The result of `then_branch()` if `flag` holds, else that of `else_branch()`: an If node.

    Args:
        flag: One bool. If it is no value, only the branch that it picks is called.
        then_branch: A function of no arguments. It may capture any value, and returns a value or
            tuples, lists, dicts and dataclasses of values.
        else_branch: Likewise, with the same structure and element types. Shapes may differ.

    Raises:
        BuildError: The flag is not one bool, or the branches disagree.

    Example:
        >>> g = mk.Graph("g")
        >>> x = g.input("x", mk.float32[3])
        >>> mk.cond(x.sum() > 0, lambda: x, lambda: x[:1]).type
        float[?]
    """
    return cast(_T, _branch(flag, then_branch, else_branch))


def _branch(flag: Any, then_branch: Callable[[], Any], else_branch: Callable[[], Any]) -> Any:
    require_function("then_branch", then_branch)
    require_function("else_branch", else_branch)
    if not isinstance(flag, Handle):
        return as_eager(then_branch() if _holds(flag) else else_branch())
    results: list[Any] = []

    def first() -> Any:
        results.append(then_branch())
        return results[0]

    def second() -> Any:
        return _matched("the branches return", results[0], else_branch())

    draft = flag._draft
    slots = draft.journal.attempt(Tracer(draft, Value).add_if, flag, first, second)
    return refill(results[0], map(Value, slots))


def while_loop(
    condition: Callable[[_State], Any], body: Callable[[_State], _State], state: _State
) -> _State:
    """Apply `body` to `state` for as long as `condition(state)` holds: a Loop node.

    Args:
        condition: A function of the state that gives one bool.
        body: A function of the state that gives the next. Element types stay, and shapes may grow.
        state: A value or a structure of values. A Python number takes the type that it meets.

    Returns:
        The last state.

    Raises:
        BuildError: The body changes the state's structure or an element type.

    Example:
        >>> float(mk.while_loop(lambda s: s < 100, lambda s: s * 2, np.array(3.0)))
        192.0
    """
    require_function("condition", condition, "state")
    require_function("body", body, "state")
    return cast(_State, _repeat(lambda _, now: (body(now), None), state, None, condition, True)[0])


def loop(
    body: Callable[[Value, _State], tuple[_State, _T]],
    state: _State,
    *,
    trips: Any = None,
    until: Callable[[_State], Any] | None = None,
) -> tuple[_State, _T]:
    """Call `body(iteration, state)` for the next state and an item, repeatedly: a Loop node.

    Args:
        body: It returns the next state and an item to stack, which may be None.
        state: A value or a structure of values. It may grow from one iteration to the next.
        trips: The most iterations: an int, a symbol or a value.
        until: A function of the state that is asked after each iteration, and ends the loop.

    Returns:
        The last state, and the items stacked along a new first axis.

    Raises:
        BuildError: Nothing would end the loop, or the body changes the state's types.

    Example:
        >>> total, sums = mk.loop(lambda i, s: (s + i, s), 0, trips=4)
        >>> int(total), sums.tolist()
        (6, [0, 0, 1, 3])
    """
    if trips is None and until is None:
        raise BuildTypeError("mk.loop would never end; give it trips=, until= or both")
    require_function("body", body, "trip", "state")
    if until is not None:
        require_function("until", until, "state")
    goes_on = None if until is None else lambda now: np.logical_not(until(now))
    return _repeat(body, state, trips, goes_on, False)


def scan(
    body: Callable[[_State, _Element], tuple[_State, _T]], state: _State, elements: _Element
) -> tuple[_State, _T]:
    """Call `body(state, element)` for each element along the first axis: a Scan node.

    Args:
        body: It returns the next state and an item to stack, which may be None.
        state: A value or a structure of values. If it grows, the node is a Loop.
        elements: A value, or a structure of values that are equally long.

    Returns:
        The last state, and the items stacked along a new first axis.

    Raises:
        BuildError: The lengths differ, or the body changes the state's types.

    Example:
        >>> mk.scan(lambda s, e: (s + e, s + e), 0, np.array([1, 2, 3]))[1].tolist()
        [1, 3, 6]
    """
    require_function("body", body, "state", "element")
    elements = map_leaves(lambda x: x if isinstance(x, Handle) else as_data(x), elements)
    scanned = leaves(elements)
    if not scanned:
        raise BuildTypeError("mk.scan needs at least one value to scan")
    types = [x._fact.type if isinstance(x, Handle) else type_of(x) for x in scanned]
    scanned_types(types, [0] * len(types))

    def step(trip: Any, now: Any) -> Any:
        return body(now, map_leaves(lambda x: _element(x, trip), elements))

    return _with_types_met(
        lambda start: _scan(body, step, start, elements),
        lambda start: _step(step(0, start))[0],
        state,
    )


def _scan(body: Step, step: Step, state: Any, elements: Any) -> tuple[Any, Any]:
    scanned = leaves(elements)
    draft = _draft_of([state, elements])
    if draft is None:
        try:
            return Journal().attempt(_run, step, state, len(scanned[0]), None, False)
        except _MetValue as met:
            draft = met.draft
    try:
        return draft.journal.attempt(_build_scan, draft, body, state, elements)
    except StateChanges:
        length = np.shape(scanned[0])[0]
        return draft.journal.attempt(_build_loop, draft, step, state, length, None, False)


class _MetValue(Exception):
    """A loop that began on arrays has reached a graph's value, so it must become a node."""

    def __init__(self, draft: Draft) -> None:
        self.draft = draft


def _with_types_met(
    loop: Callable[[Any], tuple[Any, Any]], first_step: Callable[[Any], Any], state: Any
) -> tuple[Any, Any]:
    """Make a loop. If its state does not fit, each Python number takes the type that it meets."""

    def work() -> tuple[Any, Any]:
        try:
            return loop(state)
        except BuildError:
            met = _types_met(first_step, state)
            if met is None:
                raise
        return loop(met)

    return Journal().attempt(work)  # It leaves our frames out of a traceback.


def _types_met(first_step: Callable[[Any], Any], state: Any) -> Any:
    """`state` with its Python numbers as arrays of the types that one step gives them, or None."""
    start = leaves(state)
    if not any(type(item) in (int, float) for item in start):
        return None
    try:
        after = leaves(in_order_of(state, first_step(state)))
        pairs = zip(start, after, strict=True)
        met = [
            as_data(a, b.dtype) if type(a) in (int, float) and hasattr(b, "dtype") else a
            for a, b in pairs
        ]
    except (ModelkitError, AttributeError, TypeError, ValueError):  # It needs them to be tensors.
        return None
    return refill(state, met)


def _repeat(
    body: Step, state: Any, trips: Any, goes_on: Test | None, tests_first: bool
) -> tuple[Any, Any]:
    return _with_types_met(
        lambda start: _add_or_run(body, start, trips, goes_on, tests_first),
        lambda start: _step(body(as_eager(np.array(0)), start))[0],
        state,
    )


def _add_or_run(
    body: Step, state: Any, trips: Any, goes_on: Test | None, tests_first: bool
) -> tuple[Any, Any]:
    draft = _draft_of([state, trips])
    if draft is None:
        try:
            return Journal().attempt(_run, body, state, trips, goes_on, tests_first)
        except _MetValue as met:
            draft = met.draft
    return draft.journal.attempt(_build_loop, draft, body, state, trips, goes_on, tests_first)


def _build_loop(
    draft: Draft, body: Step, state: Any, trips: Any, goes_on: Test | None, tests_first: bool
) -> tuple[Any, Any]:
    initial = [as_slot(draft, item) for item in leaves(state)]
    shape_of_items = None

    def flat_body(trip: Value, going: Value, *flat: Value) -> tuple[Any, ...]:
        nonlocal shape_of_items
        after, shape_of_items = _step(body(trip, refill(state, flat)))
        after = _matched(_STATE, state, after)
        after = _like(draft, after, flat)
        return going if goes_on is None else goes_on(after), after, shape_of_items

    flag: Any = None
    if goes_on is not None:
        start = refill(state, map(Value, initial))
        flag = draft.trace(goes_on, [start], {}) if tests_first else True
    slots = Tracer(draft, Value).add_loop(trips, flag, initial, flat_body)
    if trips is not None and not (isinstance(trips, int) and trips > 0):
        slots[len(initial) :] = [with_sizes(draft, slot) for slot in slots[len(initial) :]]
    return _results(slots, state, shape_of_items)


def with_sizes(draft: Draft, items: Slot) -> Slot:
    """After no iterations, onnxruntime gives 0 for each size of the items that is not fixed."""
    shape = (getattr(items.fact.type, "shape", None) or ())[1:]
    sizes = [0 if isinstance(size, int) else measured(draft, size) for size in shape]
    if not any(isinstance(size, Value) for size in sizes):
        return items
    wanted = [0, *(0 if size is None else size for size in sizes)]
    # Its optimizer would put -1 for a size that it can see, which fails for an empty tensor.
    given = apply(draft, "Shape", items)
    target = apply(draft, "Where", apply(draft, "Equal", given, 0), wanted, given)
    return with_shape_of(apply(draft, "Reshape", items, target), items)


def _build_scan(draft: Draft, body: Step, state: Any, elements: Any) -> tuple[Any, Any]:
    initial, scanned = [as_slot(draft, item) for item in leaves(state)], leaves(elements)
    if not all(isinstance(slot.fact.type, TensorType) for slot in initial):
        raise StateChanges
    shape_of_items = None

    def flat_body(*flat: Value) -> tuple[Any, Any]:
        nonlocal shape_of_items
        now, element = refill(state, flat), refill(elements, flat[len(initial) :])
        after, shape_of_items = _step(body(now, element))
        return _matched(_STATE, state, after), shape_of_items

    attributes = {"num_scan_inputs": len(scanned)}
    slots = Tracer(draft, Value).add_scan(
        [*initial, *scanned], flat_body, attributes, must_prove=True
    )
    return _results(slots, state, shape_of_items)


def _run(
    body: Step, state: Any, trips: Any, goes_on: Test | None, tests_first: bool
) -> tuple[Any, Any]:
    def stops(now: Any) -> bool:
        return goes_on is not None and not _holds(_on_arrays(goes_on(now)))

    def take_step(trip: int, now: Any) -> tuple[Any, Any]:
        # Copies, since a body may assign by index, and a graph has no views.
        now = map_leaves(lambda x: as_eager(np.array(as_data(x))), now)
        after, item = _on_arrays(_step(body(as_eager(np.array(trip)), now)))
        after = in_order_of(now, after)
        if len(leaves(after)) == len(leaves(now)):  # Otherwise it holds a sequence that grows.
            pairs = zip(leaves(after), leaves(now), strict=True)
            after = refill(after, [_keep_type(*pair) for pair in pairs])
        return after, map_leaves(lambda x: np.array(as_data(x)), item)

    state = map_leaves(lambda x: as_eager(as_data(x)), state)
    items: list[Any] = []
    if not (tests_first and stops(state)):
        for trip in count() if trips is None else range(as_data(trips, np.dtype(np.int64)).item()):
            state, item = take_step(trip, state)
            items.append(in_order_of(items[0], item) if items else item)
            if stops(state):
                break
    if items or tests_first:
        columns = [_stack(column) for column in zip(*map(leaves, items), strict=True)]
        return state, refill(items[0] if items else None, map(as_eager, columns))
    # With no trip to show the items' types, the body is tried once and its result dropped.
    try:
        return state, map_leaves(lambda x: as_eager(x[None][:0]), take_step(0, state)[1])
    except (IndexError, ModelkitError):  # Such as `x[trip]`, when it is `x` that is empty.
        return state, as_eager(np.zeros(0, np.float32))


def _stack(items: Sequence[Any]) -> Any:
    types = list(dict.fromkeys(map(type_of, items)))
    if len(types) > 1:
        raise BuildError(f"the items to stack must be alike, not {types[0]} and {types[1]}")
    return np.stack(items)


def _element(values: Any, trip: Any) -> Any:
    if isinstance(trip, Value):
        return trip.graph.op.Gather(values, trip)
    if isinstance(values, Value):
        return values[trip]
    return as_eager(values[trip, ...] if len(values) else np.zeros(values.shape[1:], values.dtype))


def _keep_type(after: Any, before: Any) -> Any:
    array = as_data(after, before.dtype)
    if array.dtype != before.dtype:
        raise BuildError(
            f"the state changes its type in the body, from {type_of(before)} to {type_of(array)}; "
            "convert it with astype, or start it with the type that it should keep"
        )
    return as_eager(array)


def _like(draft: Draft, after: Any, before: Sequence[Value]) -> Any:
    """The next state as values, with literals in the types of the state that they replace."""
    dtypes = [x.dtype if isinstance(x.type, TensorType) else None for x in before]
    pairs = zip(leaves(after), dtypes, strict=True)
    return refill(after, [Value(as_slot(draft, item, dtype)) for item, dtype in pairs])


def _step(result: Any) -> tuple[Any, Any]:
    if not isinstance(result, tuple) or len(result) != 2:
        raise BuildTypeError(
            f"the body must return (next state, item to stack), not {outline(result)}; "
            "the item may be None"
        )
    return result


def _matched(what: str, first: Any, second: Any) -> Any:
    """`second`, whose leaves then line up with those of `first`."""
    second = in_order_of(first, second)
    if outline(first) != outline(second):
        raise BuildError(f"{what} different structures: {outline(first)} and {outline(second)}")
    return second


def _results(slots: list[Slot], state: Any, items: Any) -> tuple[Any, Any]:
    values = map(Value, slots)
    return refill(state, values), refill(items, values)


def _draft_of(parts: Sequence[Any]) -> Draft | None:
    return next((x._draft for x in leaves(tuple(parts)) if isinstance(x, Handle)), None)


def _on_arrays(result: Any) -> Any:
    draft = _draft_of([result])
    if draft is not None:
        raise _MetValue(draft)
    return result


def _holds(flag: Any) -> bool:
    array = as_data(flag)
    if array.dtype != bool or array.size != 1:
        raise BuildTypeError(f"a condition must be one bool, not {type_of(array)}")
    return bool(array.item())
