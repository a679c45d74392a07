"""`Model`: an immutable ONNX model, and a thin facade over the other layers.

The graph and the passes load when a method needs them.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, BinaryIO

from onnx import ModelProto, TypeProto

from modelkit.engine import session
from modelkit.engine.steps import Meter
from modelkit.engine.values import checked_feeds
from modelkit.errors import BuildTypeError, CheckError, DamageError, Problem
from modelkit.infer.check import find_problems, infer_types
from modelkit.protos.damage import find_damage, is_too_deep, with_escaped_names
from modelkit.protos.elements import Array
from modelkit.protos.metadata import metadata_of, set_metadata
from modelkit.protos.origins import Origins
from modelkit.protos.types import Type, from_proto
from modelkit.protos.versions import lists_weights, opsets_of
from modelkit.protos.walk import copy_of
from modelkit.protos.weights import (
    Bundle,
    Initializers,
    require_unchanged,
    to_bundle,
    to_proto,
    unchanging,
)
from modelkit.storage.load import IrModel, from_ir, load_bytes
from modelkit.storage.load import load as load_bundle
from modelkit.storage.save import save, save_case, to_bytes
from modelkit.text.comments import Comments
from modelkit.text.parser import Source
from modelkit.text.printer import model_chunks
from modelkit.text.scanner import Document

if TYPE_CHECKING:
    from modelkit.graph.draft import Draft
    from modelkit.graph.to_model import Written

Path = str | os.PathLike[str]


class Model:
    """An ONNX model. It never changes: every transform returns a new one.

    `str(model)` is its text with large tensors cut short, and without comments. Models can be
    pickled, without the lines that made their nodes.

    Args:
        proto: An `onnx.ModelProto`, which is copied; another `Model`; a path to load; or an
            `onnx_ir.Model`, as PyTorch's exporter gives. Whatever takes a model takes these.

    Example:
        >>> model = mk.parse("double (float[N] x) => (float[N] y) { y = Add(x, x) }")
        >>> mk.Model(model.proto)
        <Model 'double' ('x': float[N]) => ('y': float[N])>
    """

    _bundle: Bundle
    _source: Source | None
    _origins: Origins
    _comments: Comments | None = None

    def __init__(self, proto: ModelLike) -> None:
        other = as_model(proto)
        self._bundle, self._source = other._bundle, other._source
        self._comments, self._origins = other._comments, other._origins

    @staticmethod
    def from_bytes(data: bytes | bytearray | memoryview) -> Model:
        """Read a model from the bytes of its file, as `to_bytes` gives them.

        Bytes have no folder, so external data stays absent, as with `load(weights=False)`.

        Args:
            data: The binary form.

        Raises:
            StorageError: The bytes are not a model.

        Example:
            >>> model = mk.trace(lambda x: x + 1, mk.float32[2])
            >>> mk.diff(model, mk.Model.from_bytes(model.to_bytes()))
            []
        """
        if not isinstance(data, bytes | bytearray | memoryview):
            raise BuildTypeError(f"expected the bytes of a model, not {type(data).__name__}")
        return from_bundle(*load_bytes(bytes(data), "<bytes>"))

    @property
    def bundle(self) -> Bundle:
        """The proto and the weights beside it. Private to modelkit, and not to be changed."""
        if self._damage:  # Whatever works on a model asks here first, and so never meets damage.
            raise DamageError([self._damage])
        return self._bundle

    @property
    def proto(self) -> ModelProto:
        """A new `ModelProto` with all the weights inside it. Changing it changes nothing here."""
        return to_proto(self._bundle)

    @property
    def weights(self) -> Mapping[str, Array]:
        """The main graph's initializers by name, as read-only arrays, read when asked for.

        A sparse initializer comes as a dense array. Asking for one whose external data was not
        loaded is a `BuildError`.

        Example:
            >>> model = mk.parse("g (float x) => (float y) <float w = {2}> { y = Mul(x, w) }")
            >>> model.weights["w"]
            array(2., dtype=float32)
        """
        return self._initializers

    @property
    def inputs(self) -> dict[str, Type]:
        """The types of the inputs by name, those with a default included."""
        model = self._bundle.proto
        weights = {t.name for t in model.graph.initializer} if lists_weights(model) else set()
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
        """The version of ONNX's file format that the model declares."""
        return self._bundle.proto.ir_version

    @property
    def metadata(self) -> dict[str, str]:
        """A new dict of the model's metadata entries. `with_metadata` changes them."""
        return metadata_of(self._bundle.proto)

    def run(
        self, feeds: Mapping[str, Any] | None = None, outputs: str | Sequence[str] | None = None
    ) -> dict[str, Any]:
        """Run on modelkit's engine.

        Args:
            feeds: The inputs by name. An array must have the input's element type, and Python
                numbers and lists take it.
            outputs: Any values of the main graph, intermediate ones too. By default, the outputs.

        Returns:
            The values by name. They are the caller's own.

        Raises:
            RunError: A feed does not fit, or a node cannot run.

        Example:
            >>> model = mk.parse("g (float[N] x) => (float[N] y) { t = Neg(x)  y = Relu(t) }")
            >>> model.run({"x": [1, -2]}, ["t", "y"])
            {'t': array([-1.,  2.], dtype=float32), 'y': array([0., 2.], dtype=float32)}
        """
        ports = self._session.get_outputs()
        names = [port.name for port in ports] if outputs is None else _listed(outputs)
        results = self._session.run(names, {} if feeds is None else feeds) if names else []
        return dict(zip(names, results, strict=True))

    def check(self, *, target: str | None = None) -> None:
        """Look for faults without running the model.

        Args:
            target: With `"onnxruntime"`, a node of a valid model that the installed onnxruntime
                cannot load is a problem too.

        Raises:
            CheckError: It lists every problem, with its line of text or of Python if known.

        Example:
            >>> mk.parse("g (float x) => (float y) { y = Relu(x) }").check()
        """
        problems = find_problems(self.bundle)
        if target is not None:
            from modelkit.ort.check import find_refusals, require_target

            require_target(target)
            problems = problems or find_refusals(self.bundle)
        if problems:
            raise CheckError(located(self, problems))

    def infer_types(self, strict: bool = True) -> Model:
        """The model with `value_info` for its values, and with outputs made more exact.

        Args:
            strict: Whether a conflict is an error. Otherwise the declarations it touches stay.

        Raises:
            CheckError: Types conflict, and `strict` is true.

        Example:
            >>> mk.parse("g (float[N] x) => (float[?] y) { y = Relu(x) }").infer_types().outputs
            {'y': float[N]}
        """
        proto = self.bundle.proto
        try:
            return with_same_nodes(self, infer_types(proto, strict))
        except CheckError as error:
            raise CheckError(located(self, error.problems)) from None

    def save(self, path: Path | BinaryIO, *, external_data: bool | Path | None = None) -> None:
        """Save atomically, in the format of the suffix.

        Args:
            path: `.onnxtxt`, `.json` and `.textproto` are text formats. Any other is binary. A
                binary file object is written to as it is.
            external_data: Whether weights go to `<path>.data`, as by default they do near 2 GB; or
                the name of their file, relative to the model's folder.

        Raises:
            StorageError: The file cannot be written, would not load, or would lack weights that
                were not loaded. The earlier file is then as it was.

        Example:
            >>> mk.trace(lambda x: x + 1, mk.float32[2]).save("add.onnx")
        """
        save(self._bundle, path, external_data=external_data, comments=self._comments)

    def save_test_case(
        self, folder: Path, inputs: Mapping[str, Any] | Sequence[Mapping[str, Any]]
    ) -> None:
        """Save the model, feeds and the engine's results, laid out as onnx's backend tests are.

        Args:
            folder: It gets `model.onnx` and `test_data_set_0`, in place of any earlier case.
            inputs: Feeds as `run` takes them, or a list with those of each data set.

        Raises:
            RunError: The model does not run on the feeds. Nothing is written then.
            StorageError: A file cannot be written.

        Example:
            >>> mk.trace(lambda x: x + 1, mk.float32[2]).save_test_case("add", {"x": [1, 2]})
        """
        listed: Sequence[Any] = inputs if isinstance(inputs, list | tuple) and inputs else [inputs]
        data_sets = []
        for feeds in listed:
            results = self.run(feeds)
            given = checked_feeds(feeds, self.inputs)
            # Runners go by position: of the inputs with no default, or else of all.
            has_all = not given.keys().isdisjoint(self.weights)
            names = [name for name in self.inputs if has_all or name not in self.weights]
            values = {name: given.get(name, self.weights.get(name)) for name in names}
            data_sets.append((values, results))
        save_case(self._bundle, folder, data_sets, self.inputs | self.outputs)

    def to_bytes(self) -> bytes:
        """The binary form with all its weights inside, as onnxruntime and `from_bytes` take it.

        Raises:
            StorageError: It is over 2 GB, or its external data was not loaded.

        Example:
            >>> mk.Model.from_bytes(mk.trace(lambda x: -x, mk.float32).to_bytes()).inputs
            {'x': float}
        """
        return to_bytes(self._bundle)

    def to_text(self, *, portable: bool = False, comments: bool = True) -> str:
        """The whole model as ONNX text, which `mk.parse` reads back exactly.

        Args:
            portable: Keep to the syntax that `onnx.parser` reads.
            comments: Write the comments and examples of the text that the model came from.

        Raises:
            BuildError: The model cannot be written so, as when a name is not UTF-8.

        Example:
            >>> "y = Relu(x)" in mk.parse("g (float x) => (float y) { y=Relu(x) }").to_text()
            True
        """
        kept = self._comments if comments else None
        return "".join(model_chunks(self.bundle, kept, portable=portable))

    def rename(self, names: Mapping[str, str]) -> Model:
        """Rename values wherever they are used, all at once, so that two names can swap.

        Args:
            names: The new names by the old ones.

        Raises:
            BuildError: There is no such value, or a new name is taken.

        Example:
            >>> mk.parse("g (float x) => (float y) { y = Relu(x) }").rename({"x": "a"}).inputs
            {'a': float}
        """
        from modelkit.passes.structure import rename

        return rename(self, names)

    def extract(self, inputs: str | Sequence[str], outputs: str | Sequence[str]) -> Model:
        """The part of the model that computes `outputs` from `inputs`.

        Args:
            inputs: The values of the main graph at which the part starts.
            outputs: Those at which it ends.

        Raises:
            BuildError: There is no such value, or the outputs need one that is not given.

        Example:
            >>> model = mk.parse("g (float x) => (float y) { t = Neg(x)  y = Relu(t) }")
            >>> model.extract("t", "y")
            <Model 'g' ('t': float) => ('y': float)>
        """
        from modelkit.passes.extract import extract

        return extract(self, _listed(inputs), _listed(outputs))

    def with_opset(self, opset: int) -> Model:
        """The same computation at another version of the default domain.

        Args:
            opset: The version, higher or lower.

        Raises:
            BuildError: It names every node that cannot be converted.

        Example:
            >>> mk.parse("g (float x) => (float y) { y = Relu(x) }").with_opset(13).opsets
            {'': 13}
        """
        return at_version(self, "", opset)

    def with_dims(
        self, sizes: Mapping[str, int | str] | None = None, /, **more: int | str
    ) -> Model:
        """Fix or rename symbolic dimensions.

        Args:
            sizes: A size or a new name for each, by its name.
            **more: The same, as keywords.

        Raises:
            BuildError: There is no such dimension, or a node cannot take the size.

        Example:
            >>> mk.parse("g (float[N] x) => (float[N] y) { y = Relu(x) }").with_dims(N=1).outputs
            {'y': float[1]}
        """
        from modelkit.passes.retype import with_dims

        return with_dims(self, {**(sizes or {}), **more})

    def with_inputs(
        self,
        types: Mapping[str, Type | TypeProto | str] | None = None,
        /,
        **more: Type | TypeProto | str,
    ) -> Model:
        """Declare inputs anew, whatever they were, and infer the outputs and the rest again.

        Args:
            types: The new type of each, by its name. Text such as `"float[N,3]"` will do.
            **more: The same, as keywords.

        Raises:
            BuildError: There is no such input, or nodes cannot take the types. It names them all.

        Example:
            >>> model = mk.parse("g (float[1,3] x) => (float[1,3] y) { y = Relu(x) }")
            >>> model.with_inputs(x=mk.float32["N", 3]).outputs
            {'y': float[N,3]}
        """
        if not isinstance(types, Mapping | None):
            raise BuildTypeError(f"with_inputs takes types by the inputs' names, not {types!r}")
        from modelkit.passes.retype import with_inputs

        return with_inputs(self, {**(types or {}), **more})

    def with_weights(self, arrays: Mapping[str, Any]) -> Model:
        """Replace initializers of the main graph. The others are shared with this model.

        Where one decides a shape, as the target of a Reshape does, what follows is declared anew.

        Args:
            arrays: The new values by name, with the element types and shapes of the old ones.
                Anything that offers `__array__` or DLPack will do, and so will lists of numbers.

        Raises:
            BuildError: There is no such initializer, it has another type, or a node cannot take it.

        Example:
            >>> model = mk.parse("g (float x) => (float y) <float w = {2}> { y = Mul(x, w) }")
            >>> model.with_weights({"w": model.weights["w"] + 1}).run({"x": 5})
            {'y': array(15., dtype=float32)}
        """
        from modelkit.passes.retype import with_weights

        return with_weights(self, arrays)

    def with_metadata(
        self, entries: Mapping[str, str | None] | None = None, /, **more: str | None
    ) -> Model:
        """Add, change or remove metadata entries.

        Args:
            entries: Strings by key. None removes an entry.
            **more: The same, as keywords.

        Example:
            >>> mk.trace(op.Relu, mk.float32).with_metadata(author="Ada").metadata
            {'author': 'Ada'}
        """
        proto = copy_of(self._bundle.proto)
        set_metadata(proto, {**(entries or {}), **more})
        return with_same_nodes(self, proto)

    def without_metadata(self) -> Model:
        """The model without what exporters leave in it: stack traces, paths and inner types.

        It drops every doc string, the metadata of nodes, values, graphs and functions, and the
        `value_info` that inference can do without. The model's own metadata stays, since programs
        read it; `with_metadata` removes entries of that.

        Example:
            >>> model = mk.trace(lambda x: x.Relu(doc="a note"), mk.float32)
            >>> model.without_metadata().proto.graph.node[0].doc_string
            ''
        """
        from modelkit.passes.structure import without_metadata

        return without_metadata(self)

    def inline_functions(self, names: str | Sequence[str] | None = None) -> Model:
        """Replace each call to a local function by the function's nodes.

        Args:
            names: Only these functions, each as `"Name"` or `"domain.Name"`.

        Raises:
            ModelkitError: There is no such function, one calls itself, or the result would be too
                large.

        Example:
            >>> model = mk.trace(mk.function(name="F")(lambda x: x.Relu()), mk.float32)
            >>> [node.op_type for node in model.inline_functions().proto.graph.node]
            ['Relu']
        """
        from modelkit.passes.inline import inline_functions

        return inline_functions(self, None if names is None else _listed(names))

    def sort_nodes(self) -> Model:
        """Put each node after those that it reads from, as ONNX requires.

        Raises:
            CheckError: The graph has a cycle.

        Example:
            >>> model = mk.parse("g (float x) => (float y) { y = Relu(t)  t = Neg(x) }")
            >>> model.sort_nodes().check()
        """
        from modelkit.passes.structure import sort_nodes

        return sort_nodes(self)

    def __str__(self) -> str:
        return "".join(model_chunks(self.bundle, shorten=True)).rstrip("\n")

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{name!r}: {type}" for name, type in side.items())
            for side in (self.inputs, self.outputs)
        )
        return f"<Model {self._bundle.proto.graph.name!r} ({inputs}) => ({outputs})>"

    def _repr_html_(self) -> str:
        import html  # Its table of entities would be a tenth of the time to import modelkit.

        rows = "".join(
            f"<tr><th>{role}</th><td>{html.escape(str(name))}</td>"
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
        proto, weights = self._bundle
        require_unchanged(weights.values())
        return _unpickle, (proto, dict(weights), self._comments)

    def __copy__(self) -> Model:
        return self

    def __deepcopy__(self, _: object) -> Model:
        return self

    @cached_property
    def _session(self) -> Session:
        return Session(self)

    @cached_property
    def _initializers(self) -> Initializers:
        return Initializers(self._bundle)

    @cached_property
    def _damage(self) -> Problem | None:
        return find_damage(self._bundle.proto)


ModelLike = Model | ModelProto | Path | IrModel


class Session(session.Session):
    """A model planned once for many runs, in the manner of onnxruntime's `InferenceSession`.

    Several threads may run one session at once.

    Args:
        model: A `Model`, an `onnx.ModelProto` or a path.
        kernels: Your own operators. It maps `(domain, op_type)` to a function that takes inputs
            by position and attributes by keyword.
        max_trips: The most iterations that a Loop may make.

    Raises:
        RunError: A node has no kernel, or reads a value that nothing makes.

    Example:
        >>> session = mk.Session(mk.parse("g (float[N] x) => (float[N] y) { y = Relu(x) }"))
        >>> session.run(None, {"x": [1, -2]})
        [array([1., 0.], dtype=float32)]
    """

    def __init__(
        self,
        model: ModelLike,
        *,
        kernels: Mapping[tuple[str, str], Callable[..., Any]] | None = None,
        max_trips: int | None = None,
    ) -> None:
        model = legible(as_model(model))
        super().__init__(model.bundle, kernels=kernels, max_trips=max_trips, origins=model._origins)


def load(path: Path | BinaryIO, *, weights: bool = True) -> Model:
    """Open a model in the format of its suffix. External data is mapped, not read.

    Args:
        path: The model's file, or a binary file object. Under a suffix that names no format, its
            content decides.
        weights: Whether to open the external data files. Without them the model can be inspected
            and transformed, and whatever needs their data raises.

    Raises:
        StorageError: The file or its data is missing, damaged, or no model.
        ParseError: ONNX text has a syntax error.

    Example:
        >>> mk.trace(lambda x: x + 1, mk.float32[2]).save("add.onnxtxt")
        >>> mk.load("add.onnxtxt").inputs
        {'x': float[2]}
    """
    return from_bundle(*load_bundle(path, weights=weights))


def parse(text: str) -> Model:
    """Read a model from ONNX text. Without a header, it gets opset 21 and the lowest IR version.

    Only the syntax is checked here. `check()` finds the other faults, and gives their lines.

    Args:
        text: A whole model.

    Raises:
        ParseError: It gives the line and the column.

    Example:
        >>> mk.parse("g (float[N] x) => (float[N] y) { y = Relu(x) }").opsets
        {'': 21}
    """
    return parse_document(Document.of_file(text))


def parse_document(document: Document) -> Model:
    source = Source(document)
    return from_bundle(to_bundle(source.model()), source)


def as_model(model: ModelLike) -> Model:
    if isinstance(model, Model):
        return model
    if isinstance(model, ModelProto):
        return from_bundle(to_bundle(copy_of(model)))
    if isinstance(model, str | os.PathLike):
        return load(model)
    if bundle := from_ir(model):
        return from_bundle(bundle)
    hint = "; call its build()" if hasattr(model, "build") else ""
    raise BuildTypeError(
        f"expected a Model, an onnx.ModelProto or a path, not {type(model).__name__}{hint}"
    )


def from_bundle(
    bundle: Bundle,
    source: Source | None = None,
    comments: Comments | None = None,
    origins: Origins | None = None,
) -> Model:
    model = Model.__new__(Model)
    model._bundle, model._source = bundle, source
    model._comments = source.comments(bundle.proto) if source else comments
    own = Origins(bundle.proto, source.origins if source else dict)
    model._origins = origins.moved(bundle.proto) if origins else own
    return model


def with_same_nodes(model: Model, proto: ModelProto) -> Model:
    """A model whose proto differs from another's only in its notes, header or declarations."""
    bundle, comments = to_bundle(proto, model._bundle.weights), model._comments
    moved = comments and comments.moved(bundle.proto)
    return from_bundle(bundle, comments=moved, origins=model._origins)


def at_version(model: Model, domain: str, version: int) -> Model:
    from modelkit.passes.opset.convert import with_opset

    return with_opset(model, version, domain)


def open_graph(model: Model, retyped: ModelProto | None = None) -> Draft:
    """The graph of a model, or of its proto with other types. `as_written` ends the change."""
    from modelkit.graph.read import read_model

    bundle = model.bundle._replace(proto=retyped) if retyped else model.bundle
    return read_model(bundle, model._origins.find(), has_comments=bool(model._comments))


def as_written(written: Written, original: Model | None) -> Model:
    """The model of a graph, with the lines of its nodes and the comments of those that remain."""
    bundle, comments = written.bundle(), original._comments if original else None
    moved = comments and comments.moved(bundle.proto, written.moves)
    model = from_bundle(bundle, comments=moved, origins=written.origins())
    if not written.has_bodies:  # Its names are UTF-8, so only bodies could have damaged it.
        model._damage = None
    return model


def metered_session(model: Model, meter: Meter, max_trips: int | None = None) -> session.Session:
    """A session whose runs the meter may end."""
    bundle, origins = legible(model).bundle, model._origins
    return session.Session(bundle, max_trips=max_trips, origins=origins, meter=meter)


def source_of(model: Model) -> Source | None:
    return model._source


def comments_of(model: Model) -> Comments | None:
    return model._comments


def origins_of(model: Model) -> Origins:
    return model._origins


def located(model: Model, problems: Sequence[Problem]) -> list[Problem]:
    """The problems of a model, each with its line if that is known."""
    return list(map((model._source or model._origins).locate, problems))


def as_stored(model: ModelLike) -> Bundle:
    """A model's bundle, for what only copies or compares fields and so can bear damage."""
    return as_model(model)._bundle


def legible(model: Model) -> Model:
    """For what only reads a model: one that it can work on even if names are not UTF-8."""
    if not model._damage or is_too_deep(model._bundle.proto):
        return model
    return with_same_nodes(model, with_escaped_names(model._bundle.proto))


def _unpickle(proto: ModelProto, weights: dict[str, Any], comments: Comments | None) -> Model:
    for array in weights.values():
        array.flags.writeable = False
    held = {key: unchanging(array) for key, array in weights.items()}
    return from_bundle(Bundle(proto, held), comments=comments)


def _listed(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
