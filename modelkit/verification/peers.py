"""What a model is compared with. Each peer maps feeds to a value for every output."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from modelkit.builder.eager import as_eager
from modelkit.builder.trees import leaves
from modelkit.engine.values import owned
from modelkit.errors import BuildTypeError, BuildValueError, ModelkitError, did_you_mean
from modelkit.model import Model, Session, as_model
from modelkit.protos.types import OptionalType, SequenceType, TensorType, Type
from modelkit.protos.walk import copy_of
from modelkit.protos.weights import Bundle, held_key, read, to_proto
from modelkit.verification import runtime
from modelkit.verification.inputs import Feeds, defaults_of
from modelkit.verification.process import PeerError
from modelkit.verification.report import spell_names

Results = dict[str, Any]
Run = Callable[[Feeds], Results]


class OtherOutputs(ModelkitError):
    """A peer gives other outputs than the model."""


class Runtime(NamedTuple):
    """Another implementation of ONNX, which can run any part of a model."""

    name: str
    opener: Callable[[Model], Run]
    unoptimized: Runtime | None = None

    def load(self, model: Model, note: Callable[[str], None] | None = None) -> Run:
        with refusing(f"{self.name} cannot load the model"):
            opened = self.opener(model)

        def run(feeds: Feeds) -> Results:
            with refusing(f"{self.name} cannot run the model"):
                return opened(feeds)

        if note and isinstance(opened, runtime.Loaded):
            note(opened.note)
        return run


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

    def __init__(self, model: Model, other: Model, max_trips: int | None) -> None:
        self.model = other
        self.max_trips = max_trips
        self.outputs = _match(list(model.outputs), list(other.outputs))
        self._inputs = _match(_required_inputs(model), _required_inputs(other))

    def feeds(self, ours: Feeds) -> Feeds:
        return {self._inputs.get(name, name): value for name, value in ours.items()}

    def session(self) -> Session:
        with refusing(f"{self.name} cannot be loaded"):
            return Session(self.model, max_trips=self.max_trips)

    def load(self, model: Model) -> Run:
        session = self.session()

        def run(feeds: Feeds) -> Results:
            if len(self.outputs) != len(model.outputs):
                ours, theirs = spell_names(model.outputs), spell_names(self.model.outputs)
                raise OtherOutputs(f"the outputs are {ours} against {theirs}")
            with refusing(f"{self.name} cannot be run"):
                results = session.run(list(self.outputs.values()), self.feeds(feeds))
            return dict(zip(self.outputs, results, strict=False))  # Asked for none, it gives all.

        return run


Peer = Runtime | Function | OtherModel


def find_peer(against: Any, model: Model, max_trips: int | None) -> Peer:
    if isinstance(against, str) and against == "onnxruntime":
        against = runtime.Onnxruntime()
    if isinstance(against, runtime.Onnxruntime):
        return _onnxruntime(against)
    if isinstance(against, str) and against == "reference":
        return Runtime("onnx.reference", _open_reference)
    if callable(against):
        return Function(against)
    choices = 'against is "onnxruntime", "reference", a function or a model'
    try:
        return OtherModel(model, as_model(against), max_trips)
    except BuildTypeError as error:
        raise BuildTypeError(f"{choices}: {error}") from None
    except FileNotFoundError:
        hint = isinstance(against, str) and did_you_mean(against, ("onnxruntime", "reference"))
        if hint or (isinstance(against, str) and against.isidentifier()):
            raise BuildValueError(f"{choices}, not {against!r}{hint}") from None
        raise


def _onnxruntime(settings: runtime.Onnxruntime) -> Runtime:
    plain = runtime.without_optimizations(settings)
    opener = partial(runtime.Loaded, settings=settings)
    return Runtime("onnxruntime", opener, plain and _onnxruntime(plain))


def name_of(function: Callable[..., Any]) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


@contextmanager
def refusing(what: str) -> Iterator[None]:
    """A peer may fail with any exception at all."""
    try:
        yield
    except Exception as error:
        kind = "" if isinstance(error, ModelkitError) else f"{type(error).__name__}: "
        raise PeerError(f"{what}: {kind}{str(error).strip()[:2000]}") from error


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


def _match(ours: list[str], theirs: list[str]) -> dict[str, str]:
    """Equal names pair up, and then the rest in order. Lists of different lengths do not match."""
    if len(ours) != len(theirs):
        return {}
    shared = set(ours) & set(theirs)
    rest = (name for name in theirs if name not in shared)
    return {name: name if name in shared else next(rest) for name in ours}
