"""`Model`: an immutable ONNX model, and a thin face over the floors below."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from onnx import ModelProto

from modelkit.engine import session
from modelkit.errors import BuildTypeError, CheckError
from modelkit.infer.check import find_problems
from modelkit.infer.graph import infer_types
from modelkit.protos.metadata import set_metadata
from modelkit.protos.schemas import opsets_of
from modelkit.protos.types import Type, from_proto
from modelkit.protos.walk import copy_of
from modelkit.protos.weights import Bundle, to_bundle, to_proto
from modelkit.storage.load import load as load_bundle
from modelkit.storage.save import save
from modelkit.text.printer import model_chunks
from modelkit.text.source import Source
from modelkit.transform.dims import with_dims
from modelkit.transform.extract import extract
from modelkit.transform.functions import inline_functions
from modelkit.transform.opset import with_opset
from modelkit.transform.order import sort_nodes
from modelkit.transform.rename import rename

Path = str | os.PathLike[str]


class Model:
    """An ONNX model. It never changes: every transform returns a new one."""

    _bundle: Bundle
    _source: Source | None

    def __init__(self, proto: ModelLike) -> None:
        if isinstance(proto, ModelProto):
            self._bundle, self._source = to_bundle(copy_of(proto)), None
        else:
            other = as_model(proto)
            self._bundle, self._source = other._bundle, other._source

    @property
    def bundle(self) -> Bundle:
        """The proto and the weights beside it. Private to modelkit, and not to be changed."""
        return self._bundle

    @property
    def proto(self) -> ModelProto:
        """A new `ModelProto` with all the weights inside it. Changing it changes nothing here."""
        return to_proto(self._bundle)

    @property
    def inputs(self) -> dict[str, Type]:
        """The types of the inputs by name, those with a default included."""
        model = self._bundle.proto
        # Before IR version 4, every initializer had to be listed as an input.
        weights = {t.name for t in model.graph.initializer} if model.ir_version < 4 else set()
        return {v.name: from_proto(v.type) for v in model.graph.input if v.name not in weights}

    @property
    def outputs(self) -> dict[str, Type]:
        """The types of the outputs by name."""
        return {value.name: from_proto(value.type) for value in self._bundle.proto.graph.output}

    @property
    def opsets(self) -> dict[str, int]:
        """The imported version of each domain. The default domain is `""`."""
        return opsets_of(self._bundle.proto.opset_import)

    @property
    def ir_version(self) -> int:
        return self._bundle.proto.ir_version

    @property
    def metadata(self) -> dict[str, str]:
        return {entry.key: entry.value for entry in self._bundle.proto.metadata_props}

    def run(
        self, feeds: Mapping[str, Any] | None = None, outputs: str | Sequence[str] | None = None
    ) -> dict[str, Any]:
        """Run on modelkit's engine. `outputs` may name any intermediate value."""
        names = list(self.outputs) if outputs is None else _listed(outputs)
        results = self._session.run(names, {} if feeds is None else feeds) if names else []
        return dict(zip(names, results, strict=True))

    def check(self) -> None:
        """Raise a `CheckError` that lists every problem, by line if the model came from text."""
        problems = find_problems(self._bundle)
        if problems:
            raise CheckError(list(map(self._source.locate, problems)) if self._source else problems)

    def infer_types(self, strict: bool = True) -> Model:
        """The model with `value_info` for its values. A conflict raises only when `strict`."""
        return self._with(infer_types(self._bundle.proto, strict))

    def save(self, path: Path, *, external_data: bool | None = None) -> None:
        """Save atomically, in the format of the suffix.

        Weights go to a file beside it when `external_data` is true, or by default near 2 GB.
        """
        save(self._bundle, path, external_data=external_data)

    def to_text(self, *, portable: bool = False) -> str:
        """The whole model as ONNX text. `portable` keeps to what `onnx.parser` reads."""
        return "".join(model_chunks(self._bundle, portable=portable))

    def rename(self, names: Mapping[str, str]) -> Model:
        """Rename values, all at once, wherever they are used."""
        return self._with(rename(self._bundle.proto, names))

    def extract(self, inputs: str | Sequence[str], outputs: str | Sequence[str]) -> Model:
        """The part of the model that computes `outputs` from `inputs`."""
        return self._with(extract(self._bundle.proto, _listed(inputs), _listed(outputs)))

    def with_opset(self, opset: int) -> Model:
        """The same computation at another opset, or an error naming all that prevents it."""
        return self._with(with_opset(self._bundle.proto, opset))

    def with_dims(
        self, sizes: Mapping[str, int | str] | None = None, /, **more: int | str
    ) -> Model:
        """Fix or rename symbolic dimensions: `with_dims(N=1)`."""
        return self._with(with_dims(self._bundle.proto, {**(sizes or {}), **more}))

    def with_metadata(
        self, entries: Mapping[str, str | None] | None = None, /, **more: str | None
    ) -> Model:
        """Add or change metadata entries. None removes one."""
        proto = copy_of(self._bundle.proto)
        set_metadata(proto, {**(entries or {}), **more})
        return self._with(proto)

    def inline_functions(self) -> Model:
        """Replace each call to a local function by the function's nodes."""
        return self._with(inline_functions(self._bundle.proto))

    def sort_nodes(self) -> Model:
        """Put each node after those that it reads from, as ONNX requires."""
        return self._with(sort_nodes(self._bundle.proto))

    def __str__(self) -> str:
        return "".join(model_chunks(self._bundle, shorten=True)).rstrip("\n")

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{name!r}: {type}" for name, type in side.items())
            for side in (self.inputs, self.outputs)
        )
        return f"<Model {self._bundle.proto.graph.name!r} ({inputs}) => ({outputs})>"

    def _repr_html_(self) -> str:
        import html  # Its table of entities would be a tenth of the time to import modelkit.

        rows = "".join(
            f"<tr><th>{role}</th><td>{html.escape(name)}</td>"
            f"<td><code>{html.escape(str(type))}</code></td></tr>"
            for role, side in (("input", self.inputs), ("output", self.outputs))
            for name, type in side.items()
        )
        graph = self._bundle.proto.graph
        return (
            f"<div><strong>{html.escape(str(graph.name))}</strong><table>{rows}</table>"
            f"<details><summary>{len(graph.node):,} nodes</summary>"
            f"<pre>{html.escape(str(self))}</pre></details></div>"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._bundle.proto, dict(self._bundle.weights))

    @cached_property
    def _session(self) -> Session:
        return Session(self)

    def _with(self, proto: ModelProto) -> Model:
        return from_bundle(to_bundle(proto, self._bundle.weights))


ModelLike = Model | ModelProto | Path


class Session(session.Session):
    """A model planned once for many runs, in the manner of onnxruntime's `InferenceSession`.

    `kernels` maps `(domain, op_type)` to a function that takes inputs by position and attributes
    by keyword. `max_trips` bounds every Loop.
    """

    def __init__(
        self,
        model: ModelLike,
        *,
        kernels: Mapping[tuple[str, str], Callable[..., Any]] | None = None,
        max_trips: int | None = None,
    ) -> None:
        super().__init__(as_model(model).bundle, kernels=kernels, max_trips=max_trips)


def load(path: Path) -> Model:
    """Open a model in the format of its suffix. External data is mapped, not read."""
    return from_bundle(*load_bundle(path))


def parse(text: str) -> Model:
    """Read a model from ONNX text. Without a header, it gets opset 21 and the lowest IR version."""
    source = Source(text)
    return from_bundle(to_bundle(source.model()), source)


def as_model(model: ModelLike) -> Model:
    if isinstance(model, Model):
        return model
    if isinstance(model, ModelProto):
        return Model(model)
    if isinstance(model, str | os.PathLike):
        return load(model)
    hint = "; call its build()" if hasattr(model, "build") else ""
    raise BuildTypeError(
        f"expected a Model, an onnx.ModelProto or a path, not {type(model).__name__}{hint}"
    )


def from_bundle(bundle: Bundle, source: Source | None = None) -> Model:
    model = Model.__new__(Model)
    model._bundle, model._source = bundle, source
    return model


def _unpickle(proto: ModelProto, weights: dict[str, Any]) -> Model:
    for array in weights.values():
        array.flags.writeable = False
    return from_bundle(Bundle(proto, weights))


def _listed(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
