"""`mk.with_batch`, and the check that a batch gives what its samples gave."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto

from modelkit.engine.values import checked_feeds
from modelkit.errors import (
    BuildTypeError,
    BuildValueError,
    ModelkitError,
    RunError,
    VerificationError,
    did_you_mean,
    printable,
)
from modelkit.graph import edit
from modelkit.graph.declarations import Corrector, retyped
from modelkit.graph.draft import Draft
from modelkit.graph.evaluate import varies_itself
from modelkit.graph.nodes import Change, Node, Slot
from modelkit.graph.queries import element_of, label
from modelkit.infer.facts import map_shapes, names_of, sizes_in, tensor_in
from modelkit.model import Model, ModelLike, Session
from modelkit.ops import dims
from modelkit.ops.traits import traits_of
from modelkit.passes.batch.layouts import IN_FRONT, Example, Layout, batch_of, samples_of
from modelkit.passes.batch.plan import Editor, Plan, Refusal
from modelkit.passes.batch.propagation import find_plan
from modelkit.passes.planning import flattened, listed_feeds, require_no_new_faults
from modelkit.passes.precision.needs import is_quantization
from modelkit.passes.rules.driver import Driver, rewritten
from modelkit.protos.metadata import KEY, read_ranges
from modelkit.protos.types import Shape, Size, TensorType, from_proto
from modelkit.protos.walk import copy_of, value_names
from modelkit.verification.compare import relative_error
from modelkit.verification.inputs import UNNAMED, Feeds, InputMaker, defaults_of, sizes_of
from modelkit.verification.runs import MAX_TRIPS, generated_trial

# Check that a batch gives what its samples give in the model as it was.

SAMPLES = 3
_ATTEMPTS = 8


def old_batches(model: Model, batch: int) -> list[Feeds]:
    """Generated feeds of one shape, with more samples among them than one batch has."""
    session, types = Session(model, max_trips=MAX_TRIPS), model.inputs
    found = [generated_trial(model, session, InputMaker(model), 0).feeds]
    sizes = sizes_of(found[0], types)
    for name, value in found[0].items():
        if isinstance(type := types[name], TensorType):
            pairs = zip(type.shape or (), np.shape(value), strict=False)
            sizes.update((UNNAMED, size) for declared, size in pairs if declared is None)
    for seed in range(1, _ATTEMPTS):
        if len(found) > 1 and len(found) * batch >= SAMPLES:
            break
        feeds = generated_trial(model, session, InputMaker(model, sizes, seed=seed), 0).feeds
        if all(np.shape(feeds[n]) == np.shape(found[0][n]) for n in feeds if tensor_in(types[n])):
            found.append(feeds)
    return found


class Comparison:
    """Runs the old model on its batches, and a new one on other selections of their samples."""

    def __init__(
        self,
        old: Model,
        batches: Sequence[Mapping[str, Any]],
        inputs: Mapping[str, Layout],
        batch: int,
        tolerance: float | None,
    ) -> None:
        """Without a `tolerance`, as for a model that draws numbers, only shapes are compared."""
        self._old, self._inputs, self._batch = Session(old, max_trips=MAX_TRIPS), inputs, batch
        self._tolerance = tolerance
        self._batches = [{**batches[0], **{n: feeds[n] for n in inputs}} for feeds in batches]

    def fault(self, new: Model, values: Mapping[str, Layout | None]) -> tuple[str, str] | None:
        """The first of these values that is wrong, and how. It has no name if the run fails."""
        session, names = Session(new, max_trips=MAX_TRIPS), list(values)
        results = [self._old.run(names, feeds) for feeds in self._batches]
        last = len(self._batches) * self._batch - 1
        # Backwards, so that each sample has another place and other neighbours than it had.
        many = [(last - i) % (last + 1) for i in range(SAMPLES + (self._batch == SAMPLES))]
        for picks in (many, [last]):
            feeds = dict(self._batches[0])
            for name, layout in self._inputs.items():
                feeds[name] = self._picked([old[name] for old in self._batches], layout, picks)
            try:
                found = session.run([*names, *new.outputs], feeds)[: len(names)]
            except RunError as error:
                return "", f"a batch of {len(picks)} fails: {error}"
            for name, value, *olds in zip(names, found, *results, strict=True):
                if problem := self._difference(value, olds, values[name], picks):
                    return name, f"in a batch of {len(picks)}, {problem}"
        return None

    def _picked(self, arrays: Sequence[Any], layout: Layout, picks: Sequence[int]) -> Any:
        samples = [sample for array in arrays for sample in samples_of(array, layout, self._batch)]
        return batch_of([samples[pick] for pick in picks], layout)

    def _difference(
        self, value: Any, olds: Sequence[Any], layout: Layout | None, picks: Sequence[int]
    ) -> str | None:
        if isinstance(value, list) and layout:
            items = zip(value, *olds, strict=False)
            problems = (self._difference(item, parts, layout, picks) for item, *parts in items)
            return next(filter(None, problems), None)
        if not isinstance(value, np.ndarray):
            return None
        is_ragged = layout and layout.axis >= 0 and olds[0].shape[layout.axis] % self._batch
        if is_ragged or len({old.shape for old in olds}) > 1:
            return "its shape depends on the sample"
        wanted = self._picked(olds, layout, picks) if layout else olds[0]
        if value.shape != wanted.shape:
            return f"it has the shape {list(value.shape)} in place of {list(wanted.shape)}"
        if self._tolerance is None:
            return None
        if value.dtype.hasobject:
            return None if np.array_equal(value, wanted) else "it has other strings"
        error = relative_error(value, wanted)
        return None if error <= self._tolerance else f"it has a relative error of {error:.2g}"


_Options = dict[str, list[Layout | None]]
"""For each input that may have the batch: where, likeliest first."""

_USUAL_BATCHES = (1, 2, 3, 4, 8, 16, 32)
_TOLERANCE, _COARSE_TOLERANCE = 1e-3, 5e-2
_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


def with_batch(
    model: ModelLike,
    size: str | int = "N",
    *,
    axis: int | Mapping[str, int] | None = None,
    inputs: Iterable[Mapping[str, Any]] | Mapping[str, Any] | None = None,
) -> Model:
    """Free a batch size that was fixed at export, in targets of shapes and in constants too.

    The result is run on a batch of three, which must give what its samples gave before. Functions
    are inlined.

    Args:
        model: A `Model`, an `onnx.ModelProto` or a path.
        size: A name for the batch size, or another fixed size.
        axis: Where the first input has the batch. Other inputs have it if they have an axis of
            its size. A dict gives the axis of each input that has it, and the rest are shared.
            By default it is 0 or, with a warning, 1 for a model that has time first.
        inputs: A list of feed dicts of one shape, at the old batch size, for a model that does
            not run on generated ones.

    Returns:
        A new model.

    Raises:
        VerificationError: A node mixes the samples, or treats them differently. It is named.
        BuildValueError: No input has such an axis, or the name is that of another dimension.
        RunError: The model as it came cannot be run.

    Example:
        >>> model = mk.trace(lambda x: x.Reshape([1, 6]), mk.float32[1, 2, 3])
        >>> list(mk.with_batch(model, "N").outputs.values())
        [float[N,6]]
    """
    if isinstance(size, bool) or not isinstance(size, str | int):
        raise BuildTypeError(f"the batch size is a name or an int, not {size!r}")
    if size == "" or (isinstance(size, int) and size < 1):
        raise BuildValueError(f"the batch size is a name, or a number from 1 up, not {size!r}")
    flat, given = flattened(model, "with_batch"), [] if inputs is None else listed_feeds(inputs)
    try:
        return _freed(flat, size, 0 if axis is None else axis, given)
    except VerificationError:
        if axis is None and _may_have_time_first(flat):
            with suppress(VerificationError):
                free = _freed(flat, size, 1, given)
                warnings.warn("the model mixes along axis 0, so the batch is axis 1", stacklevel=2)
                return free
        raise


def _may_have_time_first(model: Model) -> bool:
    name = next(iter(_options(model, 0)[0]))
    shape = [*sizes_in(model.inputs[name])]
    layers = (n for n in model.bundle.proto.graph.node if traits_of(n.domain, n.op_type).recurrent)
    is_recurrent = any(node.input[0] == name for node in layers)
    return is_recurrent or (len(shape) == 3 and shape[1] == 1 and shape[0] != 1)


def _freed(
    flat: Model, size: str | int, axis: int | Mapping[str, int], given: list[Mapping[str, Any]]
) -> Model:
    options, declared = _options(flat, axis)
    taken = {name for type in flat.inputs.values() for name in names_of(type)} - {declared}
    if size in taken:
        raise BuildValueError(f"{size!r} already names another dimension; choose another name")
    name = size if isinstance(size, str) else "batch" + "_" * max(map(len, taken), default=0)
    old, batch, batches = _at_old_size(flat, options, declared, given)
    example = Example(old, batches[0])
    new, drivers = rewritten(old, lambda draft: _Freer(draft, example, batch, options, name))
    if not drivers:
        raise BuildValueError("with_batch cannot change a model that computes gradients")
    freer = drivers[0]
    compared = partial(Comparison, old, batches, freer.inputs, batch)
    comparison = compared(freer.tolerance)
    renamed = None if isinstance(declared, int) else _with_size(flat, options, name)
    if renamed and not comparison.fault(renamed, freer.outputs):
        new = renamed  # It was free already.
    elif renamed and not compared(None).fault(renamed, freer.outputs):
        raise VerificationError(
            "the model runs at other batch sizes already, and its results depend on the size; "
            f"to keep those of one size, fix it first, as by with_dims or with_inputs at {batch}"
        )
    elif fault := comparison.fault(new, freer.outputs):
        present = value_names(new.bundle.proto.graph)
        inner = {name: layout for name, layout in freer.values.items() if name in present}
        value, problem = (fault[0] and comparison.fault(new, inner)) or fault
        blame = f"{freer.makers[value]} depends on the batch: " if value in freer.makers else ""
        raise VerificationError(printable(f"the batch cannot be freed: {blame}") + problem)
    if bounds := read_ranges(flat.bundle.proto).get(str(declared)):
        new = new.with_metadata({KEY: json.dumps(read_ranges(new.bundle.proto) | {name: bounds})})
    return new if isinstance(size, str) else new.with_dims({name: size})


class _Freer(Driver):
    """Where the batch lies is decided for the whole graph, so no node is offered by itself."""

    def __init__(
        self, draft: Draft, example: Example, batch: int, options: _Options, name: str
    ) -> None:
        super().__init__(draft)
        root, self._batch, self._size = draft.root, batch, name
        for block in root.all_blocks():  # A node that nothing reads might fail, or be refused.
            edit.drop_unused(block, [slot for slot in block.kept if isinstance(slot, Slot)])
        choices = {root.loaded[name]: layouts for name, layouts in options.items()}
        try:
            self._plan: Plan = find_plan(root, example, batch, choices)
        except Refusal as refusal:
            problem = f"the batch cannot be freed: {label(refusal.node)} {refusal.reason}"
            raise VerificationError(printable(problem)) from None
        layouts, nodes = self._plan.layouts, list(root.all_nodes())
        self.inputs = {slot.name: layouts[slot] for slot in choices if slot in layouts}
        compared = (out for out in root.outputs if out not in self._plan.sizes)
        self.outputs = {out.slot.name: self._plan.outputs.get(out) for out in compared}
        made = [
            (slot, node) for node in root.nodes if node.is_alive for slot in node.outputs if slot
        ]
        self.values: dict[str, Layout | None] = {
            s.name: layouts[s] for s, _ in made if s in layouts
        }
        self.makers = {slot.name: label(node) for slot, node in made}
        is_coarse = any(map(is_quantization, nodes)) or any(
            element_of(s) in _HALVES for s in layouts
        )
        tolerance = _COARSE_TOLERANCE if is_coarse else _TOLERANCE
        self.tolerance = None if any(map(varies_itself, root.nodes)) else tolerance

    def run(self) -> None:
        root, plan = self.draft.root, self._plan
        self._redeclare()
        name, layout = next(iter(self.inputs.items()))
        editor = Editor(root.loaded[name], layout.axis, self._batch)
        for output, nodes in plan.sizes.items():
            editor.measure_anew(output, nodes)
        for edits in plan.edits.values():
            for make in edits:
                make(editor)
        require_no_new_faults(self.draft)

    def _redeclare(self) -> None:
        """Inference corrects the inner declarations, but cannot see all that the plan has."""
        root, plan = self.draft.root, self._plan
        corrector = Corrector(self.draft, root.all_blocks())
        for output, layout in plan.outputs.items():
            if output.block is root and output.info:
                type = corrector.output(output.slot, from_proto(output.info.type))
                grown = map_shapes(type, partial(self._grown, layout=layout))
                output.info, output.is_stated = retyped(copy_of(output.info), grown), True
        for slot, layout in plan.layouts.items():
            if slot in root.inputs:
                edit.set_input_type(
                    slot, map_shapes(slot.fact.type, partial(self._grown, layout=layout))
                )
            else:
                slot.invalidated = Change.RANK if layout == IN_FRONT else Change.SIZES
        for use in plan.edits:
            for slot in filter(None, use.inputs) if isinstance(use, Node) else [use.slot]:
                if slot.block is not root:
                    slot.invalidated = max(slot.invalidated, Change.SIZES)

    def _grown(self, shape: Shape, layout: Layout) -> Shape:
        if layout == IN_FRONT:
            return self._size, *shape
        old = shape[layout.axis]
        each = 1 if layout.each == 1 else dims.exact_quotient(old, self._batch)
        new = self._size if each == 1 else dims.multiply(self._size, each)
        return *shape[: layout.axis], new, *shape[layout.axis + 1 :]


def _options(model: Model, axis: int | Mapping[str, int]) -> tuple[_Options, Size]:
    """Where the inputs may have the batch, and the size that is declared for it."""
    shapes = {n: t.shape for n, t in model.inputs.items() if isinstance(t, TensorType) and t.shape}
    wanted = dict(axis) if isinstance(axis, Mapping) else {}
    if not isinstance(axis, Mapping):
        defaults = defaults_of(model)
        shapes = {name: shape for name, shape in shapes.items() if name not in defaults}
        # A list such as a scale for each channel may come before the input with the samples.
        wanted = dict.fromkeys(sorted(shapes, key=lambda name: len(shapes[name]) < 2)[:1], axis)
    if not wanted:
        raise BuildValueError("no input is a tensor of a known rank with an axis for the batch")
    options: _Options = {}
    for name, place in wanted.items():
        if name not in model.inputs:
            raise BuildValueError(f"there is no input {name!r}{did_you_mean(str(name), shapes)}")
        rank = len(shapes.get(name, ()))
        if not isinstance(place, int) or not -rank <= place < rank:
            raise BuildValueError(
                f"the input {name!r}, {model.inputs[name]}, has no axis {place!r}"
            )
        options[name] = [Layout(place % rank)]
    size, *others = {shapes[name][place]: None for name, place in wanted.items()}
    if others or size == 0:
        listed = ", ".join(f"{name!r} is {model.inputs[name]}" for name in wanted)
        raise BuildValueError(f"the inputs do not have one batch size from 1 up: {listed}")
    for name, shape in shapes.items() if isinstance(axis, int) else ():
        axes = sorted((a for a, n in enumerate(shape) if n == size), key=lambda a: a != axis)
        # An axis elsewhere is the batch only in a recurrent state, [directions, batch, hidden].
        if name not in options and axes and (axes[0] in (axis, 0) or len(shape) == 3):
            may_be_shared = len(shape) == 1 or axes[0] != axis
            options[name] = [*map(Layout, axes), *([None] if may_be_shared else [])]
    return options, size


def _with_size(model: Model, options: _Options, size: Size) -> Model | None:
    types = {}
    for name, (layout, *_) in options.items():
        type = model.inputs[name]
        assert layout and isinstance(type, TensorType) and type.shape
        shape = (*type.shape[: layout.axis], size, *type.shape[layout.axis + 1 :])
        types[name] = TensorType(type.element, shape)
    try:
        return model.with_inputs(types)
    except BuildValueError:
        return None


def _at_old_size(
    model: Model, options: _Options, declared: Size, given: list[Mapping[str, Any]]
) -> tuple[Model, int, list[Feeds]]:
    """A model whose batch is declared free may have a size inside it all the same."""
    batches = [checked_feeds(feeds, model.inputs) for feeds in given]
    name, (layout, *_) = next(iter(options.items()))
    if any(feeds.keys() != batches[0].keys() for feeds in batches) or any(
        len({getattr(feeds.get(name), "shape", None) for feeds in batches}) > 1 for name in options
    ):
        raise BuildValueError("the feeds in inputs must all have the same names and shapes")
    defaults = {name: value for name, value in defaults_of(model).items() if name in options}
    if isinstance(declared, int):
        return model, declared, [defaults | f for f in batches or old_batches(model, declared)]
    assert layout is not None
    failure: ModelkitError = BuildValueError("the model takes no usual batch size; give inputs")
    for batch in [batches[0][name].shape[layout.axis]] if batches else _USUAL_BATCHES:
        try:
            if fixed := _with_size(model, options, batch):
                return fixed, batch, [defaults | f for f in batches or old_batches(fixed, batch)]
        except ModelkitError as error:
            failure = error
    raise failure
