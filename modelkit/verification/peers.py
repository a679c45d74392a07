"""What a model is compared with. Each peer maps feeds to a value for every output."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from modelkit.builder.eager import as_eager
from modelkit.builder.trees import leaves
from modelkit.engine.feeds import checked_feeds
from modelkit.engine.values import owned
from modelkit.errors import BuildTypeError, BuildValueError, ModelkitError, RunError, did_you_mean
from modelkit.model import Model, Session, as_model
from modelkit.ort.process import PeerError
from modelkit.protos.types import OptionalType, SequenceType, TensorType, Type, has_kind
from modelkit.protos.walk import copy_of
from modelkit.protos.weights import Bundle, held_key, read, to_proto
from modelkit.verification import runtime
from modelkit.verification.inputs import Feeds, defaults_of
from modelkit.verification.report import spell_names

Results = dict[str, Any]
Run = Callable[[Feeds], Results]


class OtherOutputs(ModelkitError):
    """A peer gives other outputs than the model."""


class Runtime(NamedTuple):
    """Another implementation of ONNX, which can run any part of a model."""

    name: str
    opener: Callable[[Model, float], Run]
    unoptimized: Runtime | None = None

    def load(
        self, model: Model, note: Callable[[str], None] | None = None, expected: float = 0
    ) -> Run:
        """`expected` is the seconds that a run takes on our engine."""
        with refusing(f"{self.name} cannot load the model"):
            opened = self.opener(model, expected)

        def run(feeds: Feeds) -> Results:
            with refusing(f"{self.name} cannot run the model"):
                return opened(feeds)

        if note and isinstance(opened, runtime.Loaded):
            note(opened.note)
        return run


class RuntimeSession:
    """A model on a runtime, run as one on the engine is."""

    def __init__(self, model: Model, on: Runtime) -> None:
        self._types, self._run = model.inputs, on.load(model)
        self._outputs = [value.name for value in model.bundle.proto.graph.output]

    def run(self, names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
        for name in feeds.keys() - self._types.keys():
            raise RunError(f"the model has no input {name!r}{did_you_mean(name, self._types)}")
        results = self._run(checked_feeds(feeds, self._types))
        return [results[name] for name in names or self._outputs]


def open_session(
    model: Model, on: Runtime | None, max_trips: int | None
) -> Session | RuntimeSession:
    return RuntimeSession(model, on) if on else Session(model, max_trips=max_trips)


class Function(NamedTuple):
    """A Python function, which takes the inputs in order."""

    function: Callable[..., Any]

    @property
    def name(self) -> str:
        return f"the function {name_of(self.function)}"

    def load(self, model: Model) -> Run:
        inputs, defaults = list(model.inputs), defaults_of(model)

        def run(feeds: Feeds) -> Results:
            names = inputs
            if not _accepts(self.function, len(inputs)):
                names = [name for name in inputs if name in feeds or name not in defaults]
            values = defaults | feeds
            arguments = [as_eager(owned(values.get(name), set())) for name in names]
            with refusing(f"{self.name} failed"):
                result = self.function(*arguments)
            return _as_results(result, model)

        return run


class OtherModel:
    """Another model. Inputs and outputs match by name, or by position where the names differ."""

    name = "the other model"

    def __init__(
        self, model: Model, other: Model, max_trips: int | None, on: Runtime | None = None
    ) -> None:
        self.model, self.on = other, on
        self._max_trips = max_trips
        self.outputs = match_names(list(model.outputs), list(other.outputs))
        self.inputs = match_names(_required_inputs(model), _required_inputs(other))
        ours, theirs = _float_inputs(model), _float_inputs(other)
        self.conversions = {
            name: theirs[partner]
            for name in ours
            if (partner := self.inputs.get(name, name)) in theirs and ours[name] != theirs[partner]
        }
        """Our inputs that it takes in another float type."""

    def feeds(self, ours: Feeds) -> Feeds:
        with np.errstate(all="ignore"):
            cast = {k: ours[k].astype(dtype) for k, dtype in self.conversions.items() if k in ours}
        return {self.inputs.get(name, name): value for name, value in (ours | cast).items()}

    @cached_property
    def session(self) -> Session:
        """On the engine, wherever the outputs are compared."""
        with refusing(f"{self.name} cannot be loaded"):
            return Session(self.model, max_trips=self._max_trips)

    def load(self, model: Model) -> Run:
        with refusing(f"{self.name} cannot be loaded") if self.on else nullcontext():
            session = RuntimeSession(self.model, self.on) if self.on else self.session

        def run(feeds: Feeds) -> Results:
            if len(self.outputs) != len(model.outputs):
                ours, theirs = spell_names(model.outputs), spell_names(self.model.outputs)
                raise OtherOutputs(f"the outputs are {ours} against {theirs}")
            with refusing(f"{self.name} cannot be run"):
                results = session.run(list(self.outputs.values()), self.feeds(feeds))
            return dict(zip(self.outputs, results, strict=False))  # Asked for none, it gives all.

        return run


Peer = Runtime | Function | OtherModel


def find_runtime(choice: Any) -> Runtime | None:
    if isinstance(choice, str) and choice == "reference":
        return Runtime("onnx.reference", lambda model, _: _open_reference(model))
    if isinstance(choice, str) and choice == "onnxruntime":
        choice = runtime.Onnxruntime()
    if not isinstance(choice, runtime.Onnxruntime):
        return None
    return Runtime(
        "onnxruntime",
        lambda model, expected: runtime.Loaded(model, settings=choice, expected=expected),
        find_runtime(runtime.without_optimizations(choice)),
    )


def find_peer(against: Any, model: Model, max_trips: int | None, on: Runtime | None = None) -> Peer:
    if found := find_runtime(against):
        return found
    if callable(against):
        return Function(against)
    choices = 'against is "onnxruntime", "reference", a function or a model'
    try:
        return OtherModel(model, as_model(against), max_trips, on)
    except BuildTypeError as error:
        raise BuildTypeError(f"{choices}: {error}") from None
    except FileNotFoundError:
        hint = isinstance(against, str) and did_you_mean(against, ("onnxruntime", "reference"))
        if hint or (isinstance(against, str) and against.isidentifier()):
            raise BuildValueError(f"{choices}, not {against!r}{hint}") from None
        raise


def name_of(function: Callable[..., Any]) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


@contextmanager
def refusing(what: str) -> Iterator[None]:
    """A peer may fail with any exception at all."""
    try:
        yield
    except Exception as error:
        kind = "" if isinstance(error, ModelkitError) else f"{type(error).__name__}: "
        refusal = type(error) if isinstance(error, PeerError) else PeerError
        raise refusal(f"{what}: {kind}{str(error).strip()[:2000]}") from error


def _open_reference(model: Model) -> Run:
    from onnx.reference import ReferenceEvaluator

    proto, weights = copy_of(model.bundle.proto), model.bundle.weights
    given: Feeds = {k: None for k, type in model.inputs.items() if isinstance(type, OptionalType)}
    if runtime.is_large(model):  # Its weights are fed, since a proto would hold another copy.
        for position, tensor in reversed(list(enumerate(proto.graph.initializer))):
            if held_key(tensor):
                given[tensor.name] = read(tensor, weights)
                del proto.graph.initializer[position]
    evaluator = ReferenceEvaluator(to_proto(Bundle(proto, weights)))
    names = [value.name for value in model.bundle.proto.graph.output]
    types = model.outputs

    def run(feeds: Feeds) -> Results:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            results = evaluator.run(None, given | owned(feeds, set()))
        pairs = zip(names, results, strict=True)
        return {name: _unwrapped(value, types[name]) for name, value in pairs}

    return run


def _unwrapped(value: Any, type: Type) -> Any:
    """onnx.reference gives an optional that it has made as a list of one item."""
    if isinstance(type, OptionalType) and isinstance(value, list) and len(value) == 1:
        is_sequence = isinstance(type.item, SequenceType) and isinstance(value[0], np.ndarray)
        return value if is_sequence else value[0]
    return value


def _accepts(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # A compiled function may have no signature.
        pass
    return True


def _as_results(result: Any, model: Model) -> Results:
    """What a function returned, by the names of the model's outputs."""
    names, types = list(model.outputs), list(model.outputs.values())
    if isinstance(result, Mapping) and result.keys() == set(names):
        return dict(result)
    if all(isinstance(type, TensorType) for type in types):
        if isinstance(result, Mapping):
            raise OtherOutputs(
                f"the outputs are {spell_names(names)} against {spell_names(result)}"
            )
        is_scalars = isinstance(result, list) and len(result) == len(names) > 1
        items = leaves(tuple(result) if is_scalars else result)
    elif len(names) == 1 and not (isinstance(result, tuple) and len(result) == 1):
        items = [result]
    else:
        is_group = isinstance(result, tuple | list)
        items = list(result) if is_group or isinstance(types[0], SequenceType) else [result]
    if len(items) != len(names):
        raise OtherOutputs(f"the number of outputs is {len(names)} against {len(items)}")
    return dict(zip(names, items, strict=True))


def _required_inputs(model: Model) -> list[str]:
    defaults = defaults_of(model)
    return [name for name in model.inputs if name not in defaults]


def _float_inputs(model: Model) -> dict[str, np.dtype[Any]]:
    types = model.inputs.items()
    return {k: t.dtype for k, t in types if isinstance(t, TensorType) and has_kind(t, "f")}


def match_names(ours: list[str], theirs: list[str]) -> dict[str, str]:
    """Equal names pair up, and then the rest in order. Lists of different lengths do not match."""
    if len(ours) != len(theirs):
        return {}
    shared = set(ours) & set(theirs)
    rest = (name for name in theirs if name not in shared)
    return {name: name if name in shared else next(rest) for name in ours}
