"""Runs of a model on modelkit's engine: whole, value by value, or with shared draws."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from onnx import NodeProto, ValueInfoProto

from modelkit.engine.optimize import needed_steps
from modelkit.engine.registry import fresh_streams
from modelkit.engine.session import Session, run_node
from modelkit.engine.steps import (
    NodeError,
    NodeEvent,
    Step,
    TripLimitError,
    bind,
    describe_value,
    run_checked,
)
from modelkit.engine.values import checked_feeds, frozen
from modelkit.errors import RunError, printable
from modelkit.graph import edit
from modelkit.graph.functions import give_way
from modelkit.graph.inference import infer_until
from modelkit.graph.nodes import Node, Slot
from modelkit.graph.queries import is_output, operand
from modelkit.graph.to_model import Written
from modelkit.model import Model, as_written, open_graph
from modelkit.ops.traits import Family, draws, traits_of
from modelkit.ort.process import PeerError, PeerTimeoutError
from modelkit.protos.elements import Array, kind_of
from modelkit.protos.types import OptionalType, TensorType, Type, type_of
from modelkit.protos.walk import all_nodes
from modelkit.protos.weights import store
from modelkit.verification.inputs import (
    Attempt,
    Feeds,
    InputMaker,
    arrays_in,
    integer_limits,
    refuse_undecodable_names,
)
from modelkit.verification.isolate import values_made, values_read
from modelkit.verification.peers import OtherModel, Peer, Runtime, RuntimeSession, match_names
from modelkit.verification.probes import EXACT_INTEGERS, Probe
from modelkit.verification.report import Culprit, Found, format_index
from modelkit.verification.sizes import size_of, sizes_of

# The first node to make a NaN or an infinity.

_FINITE, _INFINITY, _NAN = range(3)


def is_finite(value: Any) -> bool:
    return _state(value) == _FINITE


def has_finite(value: Any) -> bool:
    """Whether there is an element that is no NaN or infinity."""
    if value is None or isinstance(value, list | dict):
        return any(map(has_finite, value.values() if isinstance(value, dict) else value or ()))
    value = np.asarray(value)
    return bool(np.isfinite(value).any() if kind_of(value.dtype) in "fc" else value.size)


def first_nonfinite(
    model: Model, session: Session, feeds: Feeds, outputs: Sequence[str] | None = None
) -> Culprit | None:
    """The first node whose result is worse than its inputs, or else the first to pass one on.

    So an infinity that is meant, as in an attention mask, does not hide where a NaN comes from.
    """
    culprit = None

    def watch(event: NodeEvent) -> None:
        nonlocal culprit
        for name, value in values_made(event).items():
            if (state := _state(value)) == _FINITE:
                continue
            read = {key: _state(item) for key, item in values_read(event).items()}
            is_literal = event.node.op_type in ("Constant", "ConstantOfShape")
            if state > max(read.values(), default=_FINITE) and not is_literal:
                detail = "; ".join(
                    filter(None, (_describe(event, value), overflow_in(event, name)))
                )
                culprit = Culprit.at(model, event, name, "nonfinite", detail)
                raise Found
            if culprit is None:
                source = max(read, key=read.__getitem__, default="")
                origin = "a constant" if is_literal else f"already in '{printable(source)}'"
                detail = f"{_describe(event, value)}; it is {origin}"
                culprit = Culprit.at(model, event, name, "nonfinite", detail)

    with suppress(Found):
        session.run(outputs, feeds, watch=watch)
    return culprit


def overflow_in(event: NodeEvent, name: str) -> str:
    """Says so if a node's output is infinite only because its type is too narrow."""
    value = values_made(event)[name]
    if not isinstance(value, np.ndarray) or value.itemsize > 4 or _state(value) != _INFINITY:
        return ""
    wide = [_as_double(item) for item in event.inputs]
    try:
        is_cast = event.node.op_type in ("Cast", "CastLike")
        results = wide if is_cast else run_node(event.node, wide, event.opsets)
    except RunError:  # It takes no doubles, or needs more of the model.
        return ""
    exact = results[list(event.node.output).index(name)]
    beyond = np.isinf(value) & np.isfinite(exact)
    if not beyond.any():
        return ""
    limit = float(ml_dtypes.finfo(value.dtype).max)
    return f"{exact[beyond][0]:.6g} overflows {value.dtype}, which ends at {limit:.6g}"


def overflows(event: NodeEvent) -> bool:
    """Whether a node makes an infinity of finite numbers, other than at a pole."""
    has_pole = event.node.op_type in ("Div", "Log", "Reciprocal")
    return not has_pole and _state(event.outputs) == _INFINITY and is_finite(event.inputs)


def nodes_where(session: Session, feeds: Feeds, holds: Callable[[NodeEvent], bool]) -> set[str]:
    """The outputs of the nodes for which a test holds in a run."""
    found: set[str] = set()
    session.run(None, feeds, watch=lambda e: found.update(e.node.output if holds(e) else ()))
    return found


def is_undefined(event: NodeEvent) -> bool:
    """Whether a node makes an integer that its type cannot hold, which is up to each runtime."""
    node, made = event.node, event.outputs[0]
    traits = traits_of(node.domain, node.op_type)
    is_copy = traits.selects or traits.rearranges or traits.reads_shape or traits.quantizes
    if is_copy or not isinstance(made, np.ndarray) or kind_of(made.dtype) not in "iu":
        return False
    is_cast = node.op_type.startswith("Cast")
    if is_cast and kind_of(event.inputs[0].dtype) != "f":  # Integers wrap around.
        return False
    wide = [
        x.astype(np.float64) if getattr(x, "dtype", None) == made.dtype else x for x in event.inputs
    ]
    if traits.family is Family.REDUCTION or node.op_type == "CumSum":
        wide[1:] = event.inputs[1:]  # The axes.
    try:
        exact = wide[0] if is_cast else run_node(node, wide, event.opsets)[0]
        exact = np.trunc(exact.astype(np.float64))
    except RunError:  # It takes no doubles.
        return False
    least, most = integer_limits(made.dtype)
    return not ((least <= exact) & (exact <= most) & (np.abs(exact) <= EXACT_INTEGERS)).all()


def _as_double(value: Any) -> Any:
    is_float = isinstance(value, np.ndarray) and kind_of(value.dtype) == "f"
    return value.astype(np.float64) if is_float else value


def _state(value: Any) -> int:
    arrays = [array for array in arrays_in(value) if kind_of(array.dtype) in "fc"]
    if all(np.isfinite(array).all() for array in arrays):
        return _FINITE
    return _NAN if any(np.isnan(array).any() for array in arrays) else _INFINITY


def _describe(event: NodeEvent, value: Any) -> str:
    state = _state(value)
    array = next(array for array in arrays_in(value) if _state(array) == state)
    wrong = np.isnan(array) if state == _NAN else np.isinf(array)
    index = np.unravel_index(np.argmax(wrong), array.shape)
    text = f"{array[index]} at {format_index(index)} ({wrong.sum():,} of {array.size:,} elements)"
    operands = [
        printable(f"{name} is {item[index if item.ndim else ()]!s}")
        for name, item in values_read(event).items()
        if isinstance(item, np.ndarray) and item.shape in ((), array.shape)
    ]
    return f"{text}, where {' and '.join(operands[:3])}" if operands else text


# Runs of a model on modelkit's engine, with given or generated inputs.

MAX_TRIPS = 100_000
"""The default bound on a Loop, so that an endless one is an error."""

_STARVED = ("Conv", "Pool")


class Trial(NamedTuple):
    feeds: Feeds
    results: dict[str, Any]
    note: str = ""
    seconds: float = 0.0
    attempt: Attempt | None = None
    """How it was generated."""
    probe: Probe | None = None


class RefusedError(NodeError):
    """A model cannot be run on `feeds`."""

    def __init__(self, message: str, feeds: Feeds | None = None, details: str = "") -> None:
        super().__init__(message, details=details)
        self.feeds = feeds or {}


def given_trial(
    model: Model,
    session: Session | RuntimeSession,
    feeds: Mapping[str, Any],
    names: Sequence[str] | None = None,
) -> Trial:
    refuse_undecodable_names(model)
    start = time.perf_counter()
    try:
        results = dict(zip(names or _outputs(model), session.run(names, feeds), strict=True))
    except (NodeError, PeerError) as error:
        raise RefusedError(str(error), checked_feeds(feeds, model.inputs)) from error
    return Trial(checked_feeds(feeds, model.inputs), results, "", time.perf_counter() - start)


def generated_trial(
    model: Model,
    session: Session | RuntimeSession,
    maker: InputMaker,
    number: int,
    names: Sequence[str] | None = None,
) -> Trial:
    """A trial on the first inputs that the model takes. Types do not say what it will refuse."""
    refusal, starved = None, None
    for attempt in maker.attempts(number):
        try:
            trial = given_trial(model, session, attempt.feeds, names)._replace(attempt=attempt)
        except RefusedError as error:
            if isinstance(error.__cause__, TripLimitError | PeerTimeoutError):
                raise
            refusal = refusal or error
            continue
        if change := attempt.change:
            note = f"the first inputs that were made did not suit the model, so it ran on {change}"
            trial = trial._replace(note=note)
        may_starve = maker.chooser(number).outlook(attempt.draw.choice.sizes).empty
        if not (
            may_starve
            and isinstance(session, Session)
            and nodes_where(session, trial.feeds, _is_starved)
        ):
            maker.accepted.append(attempt.draw.choice)
            return trial
        starved = starved or trial._replace(note="a window does not fit these sizes; set dims")
    if starved and not refusal:
        return starved
    assert refusal
    cause, advice = str(refusal), ""
    if refusal.feeds:
        cause += f"\nThe inputs were generated: {describe_feeds(refusal.feeds)}."
        advice = "\nIf the model needs others, set their dimensions or ranges, or give inputs."
    raise RefusedError(cause, refusal.feeds, advice)


def probe_trials(
    model: Model,
    session: Session | RuntimeSession,
    probes: Iterable[Probe],
    suits: Callable[[Probe, Feeds], bool] = lambda *_: True,
) -> Iterator[Trial]:
    """A trial for each probe that has feeds which suit, and which the model takes."""
    for probe in probes:
        for feeds in probe.choices:
            try:
                if not suits(probe, feeds):
                    continue
                trial = given_trial(model, session, feeds)
            except RunError:
                continue
            yield trial._replace(probe=probe)
            break


def _is_starved(event: NodeEvent) -> bool:
    """Whether a window does not fit, which inference may not have known."""
    return event.node.op_type.endswith(_STARVED) and not event.outputs[0].size


def describe_feeds(feeds: Feeds) -> str:
    described = (f"{k}: {'empty' if v is None else type_of(v)}" for k, v in feeds.items())
    return printable(", ".join(described))


def false_declarations(model: Model, trial: Trial) -> Iterator[tuple[str, str]]:
    """Each output that is not of the type that the model declares, and how."""
    sizes = sizes_of(trial.feeds, model.inputs)
    for name, declared in model.outputs.items():
        value = trial.results[name]
        if not _fits(value, declared, sizes):
            bound = sizes_of({name: value}, {name: declared}).keys() & sizes.keys()
            given = "".join(f", where {size} is {sizes[size]}" for size in sorted(bound))
            yield name, printable(f"declared as {declared}{given}, but is {describe_value(value)}")


def _outputs(model: Model) -> list[str]:
    return [value.name for value in model.bundle.proto.graph.output]


def _fits(value: Any, declared: Type, sizes: Mapping[str, int]) -> bool:
    """By the check that an input of this type would get, with the inputs' sizes for its names."""
    if isinstance(declared, OptionalType) and value is not None:
        declared = declared.item
    if isinstance(declared, TensorType) and not isinstance(value, np.ndarray):
        return False  # As an input, a list would be converted.
    if isinstance(declared, TensorType) and declared.shape:
        shape = (size_of(s, sizes) if isinstance(s, str) else s for s in declared.shape)
        declared = TensorType(declared.element, tuple(shape))
    try:
        checked_feeds({"": value}, {"": declared})
    except RunError:
        return False
    return True


# A run on the engine that computes each value when it is asked for, and lets it be replaced.


def steps_to(session: Session, names: Iterable[str]) -> list[Step]:
    """The steps of the main graph that lead to these values, in order."""
    return needed_steps(session._routine.steps, names)[0]


class Stepper:
    """A value is held until its readers have run and it has been taken as often as `wanted`."""

    def __init__(self, session: Session, feeds: Mapping[str, Any], wanted: list[str]) -> None:
        steps = steps_to(session, wanted)
        self.makers = {name: step for step in steps for name in step.outputs if name}
        self._uses = Counter([*wanted, *(name for step in steps for name in step.inputs)])
        self._stored = {
            k: read for k, read in session._routine.initializers.items() if k not in feeds
        }
        self._values = dict(feeds)

    def take(self, name: str) -> Any:
        pending = [name]
        while pending:
            if not self._is_due(pending[-1]):
                pending.pop()
            elif due := list(filter(self._is_due, self.makers[pending[-1]].inputs)):
                pending += due
            else:
                self._run(self.makers[pending.pop()])
        return self._use(name)

    def replace(self, name: str, value: Any) -> None:
        """Give another value to the readers that are still to run."""
        if self._uses[name] > 0:
            self._values[name] = frozen(value)

    def stored(self, name: str) -> Any:
        """The initializer of this name, or None."""
        return self._stored[name]() if name in self._stored else None

    def _is_due(self, name: str) -> bool:
        return name in self.makers and name not in self._values

    def _run(self, step: Step) -> None:
        run = bind(step, {name: self.stored(name) for name in step.inputs})
        inputs = [self._peek(name) for name in step.inputs]
        with np.errstate(all="ignore"), fresh_streams():
            outputs = run_checked(step, run, inputs)
        for name in step.inputs:
            self._use(name)
        for name, value in zip(step.outputs, outputs, strict=True):
            if name and name not in self._values:
                self.replace(name, value)

    def _peek(self, name: str) -> Any:
        return self._values[name] if name in self._values else self.stored(name)

    def _use(self, name: str) -> Any:
        value = self._peek(name)
        self._uses[name] -= 1
        if self._uses[name] <= 0:
            self._values.pop(name, None)
        return value


# Giving a model and its peer the same random numbers, so that their values can be compared.

_Draws = dict[bytes, NodeEvent]
"""The first event of each node that drew, by the node's bytes."""


def with_same_draws(
    model: Model, peer: Peer, feeds: Feeds, max_trips: int | None
) -> tuple[Model, Peer] | None:
    """Both sides, changed to draw alike on these feeds. None where that cannot be arranged."""
    model = _flattened(model)
    ours = _draws(model, feeds, max_trips)
    if isinstance(peer, Runtime):
        pinned = _with_constants(model, ours)
        return None if _draws(pinned, feeds, max_trips) else (pinned, peer)
    if not isinstance(peer, OtherModel):
        return None
    # Two models share a generator, so with the same seeds their attributes are compared too.
    other = _flattened(peer.model)
    theirs = _draws(other, peer.feeds(feeds), max_trips)
    a, b = ({event.node.output[0]: event.node for event in d.values()} for d in (ours, theirs))
    pairs = match_names(list(a), list(b))
    if len(pairs) != max(len(a), len(b)) or not all(_are_alike(a[k], b[pairs[k]]) for k in pairs):
        return None
    model = with_seeds(model, list(pairs))
    return model, OtherModel(model, with_seeds(other, list(pairs.values())), max_trips, peer.on)


def _may_draw(node: NodeProto) -> bool:
    return traits_of(node.domain, node.op_type).may_be_random


def _flattened(model: Model) -> Model:
    """Each call of a function has draws of its own."""
    nodes = (node for function in model.bundle.proto.functions for node in all_nodes(function))
    return model.inline_functions() if any(map(_may_draw, nodes)) else model


def _draws(model: Model, feeds: Feeds, max_trips: int | None) -> _Draws:
    found: _Draws = {}

    def watch(event: NodeEvent) -> None:
        numbers = [x.item() if getattr(x, "size", 0) == 1 else x for x in event.inputs]
        if _may_draw(event.node) and draws(event.node, event.opsets.get("", 1), numbers):
            found.setdefault(event.node.SerializeToString(), event)

    Session(model.bundle, max_trips=max_trips).run(None, feeds, watch=watch)
    return found


def _are_alike(a: NodeProto, b: NodeProto) -> bool:
    return a.op_type.removesuffix("Like") == b.op_type.removesuffix("Like")


def with_seeds(model: Model, outputs: list[str]) -> Model:
    """The model, in which the random nodes that make these values have seeds in this order."""
    draft = open_graph(model)
    for node in draft.root.all_nodes():
        if node.traits.may_be_random and node.first_name in outputs:
            seed = outputs.index(node.first_name) + 1
            edit.set_attributes(node, seed=seed if node.op_type == "Dropout" else float(seed))
    return as_written(Written(draft), model)


def _with_constants(model: Model, drawn: _Draws) -> Model:
    """Our draws stand in for the nodes. What a draw's odds come from becomes an output."""
    draft = open_graph(model)
    infer_until(draft)
    for node in [node for node in draft.root.all_nodes() if node.traits.may_be_random]:
        if not node.source or not (event := drawn.get(node.source.SerializeToString())):
            continue
        has_odds = node.op_type in ("Bernoulli", "Multinomial") and not event.path
        if has_odds and not is_output(odds := operand(node)):
            draft.add_output(draft.root, odds, ValueInfoProto(type=type_of(event.inputs[0]).proto))
        results = _stand_ins(node, event)
        give_way(node, results, {slot.node for slot in results if slot.node})
    return as_written(Written(draft), model)


def _stand_ins(node: Node, event: NodeEvent) -> list[Slot]:
    def constant(value: Array) -> Slot:
        tensor = store(value, "", node.block.draft.constants.weights)
        return edit.add(node.block, "Constant", [], type_of(value), value=tensor)

    if node.op_type != "Dropout":
        return [constant(event.outputs[0])]
    x, *rest = event.inputs
    factors, *masks = map(constant, run_node(event.node, [np.ones_like(x), *rest], event.opsets))
    product = edit.add(node.block, "Mul", [operand(node), factors])
    assert product.node is not None
    edit.take_notes(product.node, node)
    return [product, *masks]
