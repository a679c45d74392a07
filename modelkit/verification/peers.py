"""What a model is compared with: onnxruntime, another model or a function."""

from __future__ import annotations

import inspect
import itertools
import re
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property, partial
from numbers import Real
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from modelkit.builder.handles import leaves
from modelkit.builder.operators import as_eager
from modelkit.engine.values import checked_feeds, owned
from modelkit.errors import BuildTypeError, BuildValueError, ModelkitError, RunError, did_you_mean
from modelkit.extras import import_extra
from modelkit.model import Model, Session, as_model, from_bundle, origins_of
from modelkit.ort.process import FOREIGN, PeerError, shared_process
from modelkit.protos.elements import bit_width, element_code
from modelkit.protos.origins import Line, format_lines
from modelkit.protos.tensors import from_array, to_array
from modelkit.protos.types import OptionalType, SequenceType, TensorType, Type, has_kind
from modelkit.protos.versions import required_ir_version
from modelkit.protos.walk import all_tensors, copy_of
from modelkit.protos.weights import Bundle, external_key, read, to_proto
from modelkit.verification.inputs import Feeds, defaults_of
from modelkit.verification.report import format_names

# Running a model on onnxruntime.

LARGE_ABOVE = 2**28
"""More bytes of weights than this reach a peer outside the proto, which is limited to 2 GB."""

PATIENCE = 60
"""The seconds after which a small model's load or run has hung."""

_DEFAULTS = {
    "log_severity_level": 4,  # Its errors reach us as exceptions.
    "session.intra_op.allow_spinning": "0",
}
_UNSATURATED = {"session.x64quantprecision": "1"}  # Without VNNI, sums of uint8 * int8 saturate.
_KEYS = itertools.count()


class Onnxruntime:
    """onnxruntime with settings of your own, to give to `verify` or `shrink`.

    Args:
        providers: Execution providers, each a name or a pair of a name and its options.
            The default is the CPU's.
        options: Attributes of `onnxruntime.SessionOptions`, and configuration entries, whose
            names have a dot. A member of an enumeration may be given by its name.
        timeout: The seconds after which a load or a run counts as hung. By default it is a
            minute, and more for a large or slow model.

    Raises:
        BuildError: A provider is not available, or there is no such option.

    Example:
        >>> model = mk.parse("g (float[N] x) => (float[N] y) { y = Relu(x) }")
        >>> basic = mk.Onnxruntime(options={"graph_optimization_level": "ORT_ENABLE_BASIC"})
        >>> mk.verify(model, against=basic).passed
        True
    """

    def __init__(
        self,
        *,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        options: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> None:
        ort = import_extra("onnxruntime", "comparing with onnxruntime")
        providers = providers or ["CPUExecutionProvider"]
        self.providers = [providers] if isinstance(providers, str) else list(providers)
        available = ort.get_available_providers()
        for provider in self.providers:
            # onnxruntime itself would fall back on the CPU, with only a warning.
            if (name := provider if isinstance(provider, str) else provider[0]) not in available:
                raise BuildValueError(
                    f"onnxruntime has no provider {name!r} here, only {', '.join(available)}"
                )
        if not isinstance(options, Mapping | None):
            raise BuildTypeError(f"options is a dict, not {type(options).__name__}")
        if timeout is not None and not (isinstance(timeout, Real) and timeout > 0):
            raise BuildValueError(f"timeout is a number of seconds above 0, not {timeout!r}")
        self.options = {k: _option(ort.SessionOptions(), k, v) for k, v in (options or {}).items()}
        self.timeout: float | None = timeout


def without_optimizations(settings: Onnxruntime) -> Onnxruntime | None:
    """None if they are off already."""
    options = settings.options | {"graph_optimization_level": "ORT_DISABLE_ALL"}
    plain = Onnxruntime(providers=settings.providers, options=options, timeout=settings.timeout)
    return None if plain.options == settings.options else plain


def is_large(model: Model) -> bool:
    return _weight_bytes(model) > LARGE_ABOVE


class Loaded:
    """A model that onnxruntime has loaded. Call it with feeds. Either step raises `PeerError`.

    `expected` is the seconds that a run takes elsewhere, which lengthen the default timeout.
    """

    def __init__(
        self, model: Model, *, settings: Onnxruntime | None = None, expected: float = 0
    ) -> None:
        self._model, self._settings, self._key = model, settings or Onnxruntime(), next(_KEYS)
        for_size = _weight_bytes(model) / 1e7 + len(model.bundle.proto.graph.node) / 100
        self._timeout = self._settings.timeout or PATIENCE + for_size + 20 * expected
        self.note = ""
        self._lines: dict[str, list[Line]] = {}
        self._blamed: list[Line] = []
        """The lines of the nodes that the last error named."""
        self._original = model
        if origins_of(model).table:  # onnxruntime's errors know a node only by its name.
            named = copy_of(model.bundle.proto)
            self._lines = origins_of(model).write_into(named)
            self._model = model = from_bundle(Bundle(named, model.bundle.weights))
        try:
            self._open()
        except PeerError as error:
            if "Unsupported model IR version" not in str(error):
                raise
            # onnx stamps a model with its own IR version, whether or not the model needs it.
            proto = copy_of(model.bundle.proto)
            proto.ir_version = max(4, required_ir_version(proto)[0])
            self._model = from_bundle(Bundle(proto, model.bundle.weights))
            self._open()
            self.note = (
                f"onnxruntime does not know IR version {model.ir_version}, so it was given "
                f"the model as version {proto.ir_version}, which is all that it needs"
            )

    def __call__(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        if not self._process.is_alive:  # Another model has crashed it.
            self._open()
        fed = {name: _given(value) for name, value in feeds.items() if value is not None}
        try:
            results = self._ask("run", fed)
        except PeerError as error:
            if self._lines and type(error) is PeerError and not self._blamed:
                error.args = (str(error)[:1500] + format_lines(self._blamed_unoptimized(feeds)),)
            raise
        return {name: _taken(value) for name, value in results.items()}

    def _open(self) -> None:
        self._process = process = shared_process()
        source: bytes | str
        if is_large(self._model):
            # The folder goes when this object does: onnxruntime may map the weights.
            self._folder = TemporaryDirectory(prefix="modelkit-", ignore_cleanup_errors=True)
            source = str(Path(self._folder.name, "model.onnx"))
            self._model.save(source, external_data=True)
        else:
            source = self._model.proto.SerializeToString()
        providers, options = self._settings.providers, _DEFAULTS | self._settings.options
        load = partial(self._ask, "load", source, providers)
        try:
            load(_UNSATURATED | options)
        except PeerError:
            # That setting makes it refuse int8 weights that two nodes share.
            tensors = all_tensors(self._model.bundle.proto)
            if not process.is_alive or all(t.data_type != TensorProto.INT8 for t in tensors):
                raise
            load(options)
        weakref.finalize(self, process.drop, self._key)

    def _ask(self, method: str, *arguments: Any) -> Any:
        try:
            return self._process.ask(method, self._key, *arguments, timeout=self._timeout)
        except PeerError as error:
            self._blamed = _lines_named(str(error), self._lines)
            if self._blamed:
                error.args = (str(error)[:1500] + format_lines(self._blamed),)
            raise

    def _blamed_unoptimized(self, feeds: Mapping[str, Any]) -> list[Line]:
        """Some optimizations give their nodes names of their own, so the run is tried without."""
        plain = None
        with suppress(PeerError):
            if settings := without_optimizations(self._settings):
                plain = Loaded(self._original, settings=settings)
                plain(feeds)
        return plain._blamed if plain else []


def _lines_named(message: str, lines: Mapping[str, list[Line]]) -> list[Line]:
    """The lines of the nodes that an error of onnxruntime's names, from the inside out.

    It puts a prefix on the name of a node in a function, and a suffix on one that it has fused.
    """
    found: dict[int, list[Line]] = {}  # By where the name starts; the longest one there is meant.
    for name in sorted((name for name in lines if str(name) in message), key=len):
        pattern = rf"(?:['(\"]|name:? |_inlfunc_\S*_|fused ){re.escape(name)}(?![^\W_])"
        if len(set(lines[name])) == 1 and (match := re.search(pattern, message)):
            found[match.start()] = lines[name]
    return list(dict.fromkeys(found[start][0] for start in sorted(found, reverse=True)))


def _option(defaults: Any, name: str, value: Any) -> Any:
    """An option's value as onnxruntime takes it. From a command line, every value is text."""
    if "." in name:
        return str(int(value) if isinstance(value, bool) else value)
    known = [key for key, member in vars(type(defaults)).items() if isinstance(member, property)]
    if name not in known:
        raise BuildValueError(f"onnxruntime has no option {name!r}{did_you_mean(name, known)}")
    kind = type(getattr(defaults, name))
    flags = {"true": True, "false": False, "1": True, "0": False}
    choices = flags if kind is bool else getattr(kind, "__members__", {})
    try:
        if isinstance(value, str):
            value = choices[value.lower() if kind is bool else value] if choices else kind(value)
        setattr(defaults, name, value)
    except (KeyError, TypeError, ValueError, RuntimeError):
        wanted = f"one of {', '.join(choices)}" if choices else f"a valid {kind.__name__}"
        raise BuildValueError(f"the option {name} is {wanted}, not {value!r}") from None
    return value


def _weight_bytes(model: Model) -> int:
    return sum(array.nbytes for array in model.bundle.weights.values())


def _given(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_given, value))
    if isinstance(value, dict):
        return {key: np.asarray(item).item() for key, item in value.items()}
    array, code = np.require(value, None, "C"), element_code(value.dtype)
    if code not in FOREIGN:
        return array
    if bit_width(code) < 8:  # It takes the shape from the array, but reads packed bytes.
        array = np.resize(np.frombuffer(from_array(array).raw_data, np.uint8), array.shape)
    return array.view(f"u{array.itemsize}"), code


def _taken(value: Any) -> Any:
    if not isinstance(value, tuple):
        return value
    code, shape, data = value
    return to_array(TensorProto(data_type=code, dims=shape, raw_data=data))


# What a model is compared with. Each peer maps feeds to a value for every output.

Results = dict[str, Any]
Run = Callable[[Feeds], Results]


class OtherOutputs(ModelkitError):
    """A peer gives other outputs than the model."""


class Runtime(NamedTuple):
    """Another implementation of ONNX, which can run any part of a model."""

    name: str
    opener: Callable[[Model, float], Run]
    unoptimized: Runtime | None = None
    widens_halves: bool = False

    def load(
        self, model: Model, note: Callable[[str], None] | None = None, expected: float = 0
    ) -> Run:
        """`expected` is the seconds that a run takes on our engine."""
        with refusing(f"{self.name} cannot load the model"):
            opened = self.opener(model, expected)

        def run(feeds: Feeds) -> Results:
            with refusing(f"{self.name} cannot run the model"):
                return opened(feeds)

        if note and isinstance(opened, Loaded):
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
                ours, theirs = format_names(model.outputs), format_names(self.model.outputs)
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
        choice = Onnxruntime()
    if not isinstance(choice, Onnxruntime):
        return None
    return Runtime(
        "onnxruntime",
        lambda model, expected: Loaded(model, settings=choice, expected=expected),
        find_runtime(without_optimizations(choice)),
        widens_halves=choice.providers == ["CPUExecutionProvider"],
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
    if is_large(model):  # Its weights are fed, since a proto would hold another copy.
        for position, tensor in reversed(list(enumerate(proto.graph.initializer))):
            if external_key(tensor):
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
                f"the outputs are {format_names(names)} against {format_names(result)}"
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
