"""Running a model on onnxruntime."""

from __future__ import annotations

import itertools
import re
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from numbers import Real
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from onnx import TensorProto

from modelkit.errors import BuildTypeError, BuildValueError, did_you_mean
from modelkit.extras import import_extra
from modelkit.model import Model, from_bundle, origins_of
from modelkit.ort.process import FOREIGN, PeerError, shared_process
from modelkit.protos.elements import bit_width, element_code
from modelkit.protos.origins import Line, spell_lines
from modelkit.protos.tensors import from_array, to_array
from modelkit.protos.versions import required_ir_version
from modelkit.protos.walk import all_tensors, copy_of
from modelkit.protos.weights import Bundle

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


def load_error(model: Model, settings: Onnxruntime | None = None) -> str | None:
    """Why onnxruntime cannot load a model, or None if it can."""
    try:
        Loaded(model, settings=settings)
    except PeerError as error:
        return str(error)
    return None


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
                error.args = (str(error)[:1500] + spell_lines(self._blamed_unoptimized(feeds)),)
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
                error.args = (str(error)[:1500] + spell_lines(self._blamed),)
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
