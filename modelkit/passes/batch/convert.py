"""`mk.with_batch`, and the check that a batch gives what its samples gave."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from modelkit.infer.facts import map_shapes, names_of, sizes_in
from modelkit.model import Model, ModelLike, Session, open_graph
from modelkit.ops import dims
from modelkit.ops.traits import traits_of
from modelkit.passes.batch.layouts import IN_FRONT, Example, Layout, batch_of, samples_of
from modelkit.passes.batch.plan import Editor, Refusal
from modelkit.passes.batch.propagation import find_plan
from modelkit.passes.planning import flattened, listed_feeds, require_no_new_faults, running
from modelkit.passes.rules.driver import Driver, rewritten
from modelkit.protos.metadata import KEY, read_ranges
from modelkit.protos.types import Shape, Size, TensorType, from_proto, type_of
from modelkit.protos.walk import copy_of, value_names
from modelkit.verification.compare import relative_error
from modelkit.verification.inputs import Feeds, InputMaker, defaults_of
from modelkit.verification.runs import MAX_TRIPS, generated_trial

_Options = dict[str, list[Layout | None]]
"""For each input that may have the batch: where, likeliest first. None stands for shared."""

_SAMPLES, _ATTEMPTS = 3, 8
_LARGEST_GUESS = 256  # Each guess at an old batch size may cost a run at that size.
_TOLERANCE, _COARSE_TOLERANCE = 1e-3, 5e-2
_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


class Comparison:
    """Runs the old model on its batches, and a new one on other selections of their samples."""

    def __init__(self, old: Model, given: Sequence[Feeds], freer: _Freer, least: int) -> None:
        """Generates batches until there are `least` samples, and each batched input varies."""
        self._old, self._inputs = Session(old, max_trips=MAX_TRIPS), freer.inputs
        self._batch, self._tolerance = freer.batch, freer.tolerance
        self._batches = [given[0] | {n: feeds[n] for n in self._inputs} for feeds in given]
        failure = None
        for seed in range(1, _ATTEMPTS):
            if len(self._batches) * self._batch >= least and all(map(self._other, self._inputs)):
                return
            try:
                self._batches.append(self._generated(old, seed))
            except ModelkitError as error:
                failure = error
        # One input among others may have only one valid value, as an index into one row has.
        alike = [name for name in self._inputs if not self._other(name)]
        if alike and (failure or len(alike) == len(self._inputs)):
            raise VerificationError(
                f"the batch cannot be checked: all samples have the same {alike[0]!r}, and the "
                "model does not run on generated others; give inputs that differ in it"
            ) from failure

    def _generated(self, old: Model, seed: int) -> Feeds:
        first = self._batches[0]
        exact = old.with_inputs({n: type_of(v) for n, v in first.items() if type(v) is np.ndarray})
        ranges = {name: (0, 1) for name in defaults_of(old) if name in self._inputs}
        drawn = generated_trial(old, self._old, InputMaker(exact, None, ranges, seed=seed), 0).feeds
        flags = (n for n in self._inputs if first[n].dtype == bool and first[n].size == 1)
        drawn |= {name: ~first[name] for name in flags}  # Every seed draws the same for these.
        feeds = first | {name: drawn[name] for name in self._inputs}
        self._old.run(None, feeds)
        return feeds

    def _other(self, name: str) -> int:
        """The number of a sample that differs from sample 0 in this input, or else 0."""
        arrays = [feeds[name] for feeds in self._batches]
        samples = samples_of(arrays, self._inputs[name], self._batch)
        return next((n for n, x in enumerate(samples) if relative_error(x, samples[0])), 0)

    def fault(self, new: Model, values: Mapping[str, Layout | None]) -> tuple[str, str] | None:
        """The first of these values that is wrong, and how. It has no name if the run fails."""
        session, names = Session(new, max_trips=MAX_TRIPS), [*values, *new.outputs]
        results = [self._old.run(names, feeds) for feeds in self._batches]
        last = len(self._batches) * self._batch - 1
        # Backwards, so that each sample has another place and other neighbours than it had.
        many = sorted({0, last // 2, last, *map(self._other, self._inputs)}, reverse=True)
        while len(many) < _SAMPLES or len(many) == self._batch:
            many.append(0)
        for picks in (many, [last]):
            feeds = dict(self._batches[0])
            for name, layout in self._inputs.items():
                arrays = [old[name] for old in self._batches]
                feeds[name] = batch_of(arrays, layout, self._batch, picks)
            try:
                found = session.run(names, feeds)
            except RunError as error:
                return "", f"a batch of {len(picks)} fails: {error}"
            for name, value, *olds in zip(values, found, *results, strict=False):
                if problem := self._difference(value, olds, values[name], picks):
                    return name, f"in a batch of {len(picks)}, {problem}"
        return None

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
        wanted = batch_of(olds, layout, self._batch, picks) if layout else olds[0]
        if value.shape != wanted.shape:
            return f"it has the shape {list(value.shape)} in place of {list(wanted.shape)}"
        if self._tolerance is None:
            return None
        error = relative_error(value, wanted)
        return None if error <= self._tolerance else f"it has a relative error of {error:.2g}"


def with_batch(
    model: ModelLike,
    size: str | int = "N",
    *,
    axis: int | Mapping[str, int] | None = None,
    inputs: Iterable[Mapping[str, Any]] | Mapping[str, Any] | None = None,
) -> Model:
    """Free a batch size that was fixed at export, in targets of shapes and in constants too.

    The result is run on a batch of samples that differ, which must give what they gave before.
    Functions are inlined.

    Args:
        model: A `Model`, an `onnx.ModelProto` or a path.
        size: A name for the batch size, or another fixed size.
        axis: Where the first input has the batch. Other inputs have it on any axis of its size
            that works. A dict gives the axis of each input that has it, and the rest are shared.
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
    with running("with_batch", "give inputs on which it runs"):
        try:
            return _freed(flat, size, 0 if axis is None else axis, given)
        except VerificationError:
            if axis is None and _may_have_time_first(flat):
                with suppress(VerificationError):
                    free = _freed(flat, size, 1, given)
                    warnings.warn("axis 0 is refused, so the batch is axis 1", stacklevel=2)
                    return free
            raise


def _may_have_time_first(model: Model) -> bool:
    """An axis of 1 has nothing to mix. A larger one could as well be channels."""
    name = next(iter(_options(model, 0)[0]))
    layers = (n for n in model.bundle.proto.graph.node if traits_of(n.domain, n.op_type).recurrent)
    return any(n.input[0] == name for n in layers) or [*sizes_in(model.inputs[name])][1:2] == [1]


def _freed(
    flat: Model, size: str | int, axis: int | Mapping[str, int], given: list[Mapping[str, Any]]
) -> Model:
    options, declared = _options(flat, axis)
    taken = {name for type in flat.inputs.values() for name in names_of(type)} - {declared}
    if size in taken:
        raise BuildValueError(f"{size!r} already names another dimension; choose another name")
    name = size if isinstance(size, str) else "batch" + "_" * max(map(len, taken), default=0)
    likeliest = {name: layouts[0] for name, layouts in options.items() if layouts[0]}
    old, batch, batches = _at_old_size(flat, likeliest, declared, given)
    is_free = not isinstance(declared, int) and _takes_more(flat, batches[0], likeliest, batch)
    if not is_free:  # An input that is declared with the size inside the model may have it too.
        options, _ = _options(old, axis)
    example = Example(old, batches[0])
    new, drivers = rewritten(old, lambda draft: _Freer(draft, example, batch, options, name))
    if not drivers:
        raise BuildValueError("with_batch cannot change a model that computes gradients")
    freer = drivers[0]
    comparison = Comparison(old, batches, freer, 0 if given else _SAMPLES)
    if is_free:  # Any other result would differ from the original at a size that it takes.
        new = _with_size(flat, freer.inputs, name)
        if comparison.fault(new, freer.outputs):
            raise VerificationError(
                "the model runs at other batch sizes already, and its results depend on the size; "
                f"to keep those of one size, such as {batch}, fix it by with_dims or with_inputs"
            )
    elif fault := comparison.fault(new, freer.outputs):
        present = value_names(new.bundle.proto.graph)
        inner = {name: layout for name, layout in freer.values.items() if name in present}
        value, problem = (fault[0] and comparison.fault(new, inner)) or fault
        blame = f"{freer.makers[value]} depends on the batch: " if value in freer.makers else ""
        raise VerificationError(printable(f"the batch cannot be freed: {blame}") + problem)
    for n in (n for n in options if n not in freer.inputs):
        if n in freer.repeated:
            raise VerificationError(
                f"the batch cannot be freed: {n!r} cannot have it, yet each sample needs a copy; "
                "to share it, give axis as a dict that leaves it out"
            )
        if Layout(0) in options[n] and np.ndim(batches[0][n]) > 1:
            warnings.warn(f"{n!r} cannot have the batch, so the samples share it", stacklevel=3)
    if bounds := read_ranges(flat.bundle.proto).get(str(declared)):
        new = new.with_metadata({KEY: json.dumps(read_ranges(new.bundle.proto) | {name: bounds})})
    return new if isinstance(size, str) else new.with_dims({name: size})


class _Freer(Driver):
    """Where the batch lies is decided for the whole graph, so no node is offered by itself."""

    def __init__(
        self, draft: Draft, example: Example, batch: int, options: _Options, name: str
    ) -> None:
        super().__init__(draft)
        root, self.batch, self._size = draft.root, batch, name
        for block in root.all_blocks():  # A node that nothing reads might fail, or be refused.
            edit.drop_unused(block, [slot for slot in block.kept if isinstance(slot, Slot)])
        choices = {root.loaded[name]: layouts for name, layouts in options.items()}
        try:
            self._plan = plan = find_plan(root, example, batch, choices)
        except Refusal as refusal:
            problem = f"the batch cannot be freed: {label(refusal.node)} {refusal.reason}"
            raise VerificationError(printable(problem)) from None
        layouts = plan.layouts
        self.inputs = {slot.name: layouts[slot] for slot in choices if slot in layouts}
        self.repeated = {slot.name for slot in choices if (slot, False) in plan.repeated}
        # An output that is computed from the batch size is meant to change.
        kept = (o for o in root.outputs if o in plan.outputs or o.slot not in plan.measured)
        self.outputs = {output.slot.name: plan.outputs.get(output) for output in kept}
        made = {s: s.node for s in layouts if s.node and s.block is root}
        self.values = {slot.name: layouts[slot] for slot in made}
        self.makers = {slot.name: label(node) for slot, node in made.items()}
        is_quantized = any(n.traits.quantizes or n.traits.dequantizes for n in root.all_nodes())
        is_coarse = is_quantized or any(element_of(slot) in _HALVES for slot in layouts)
        tolerance = _COARSE_TOLERANCE if is_coarse else _TOLERANCE
        self.tolerance = None if any(map(varies_itself, root.nodes)) else tolerance

    def run(self) -> None:
        root, plan = self.draft.root, self._plan
        self._redeclare()
        name, layout = next(iter(self.inputs.items()))
        editor = Editor(root.loaded[name], layout.axis, self.batch)
        # Outputs come first, since `measure_anew` copies nodes that other edits change.
        for use in sorted(plan.edits, key=lambda use: isinstance(use, Node)):
            for make in plan.edits[use]:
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
                grown = map_shapes(slot.fact.type, partial(self._grown, layout=layout))
                edit.set_input_type(slot, grown)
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
        each = 1 if layout.each == 1 else dims.exact_quotient(old, self.batch)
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
        if size is None:  # Unnamed sizes need not be equal, and a last one is rather a length.
            axes = [a for a in axes if a in (axis, 0) or a < len(shape) - 1]
        if name not in options and axes:
            options[name] = [*map(Layout, axes), *([] if isinstance(size, str) else [None])]
    return options, size


def _with_size(model: Model, layouts: Mapping[str, Layout], size: Size) -> Model:
    def resized(shape: Shape, axis: int) -> Shape:
        return *shape[:axis], size, *shape[axis + 1 :]

    types = model.inputs
    return model.with_inputs(
        {n: map_shapes(types[n], partial(resized, axis=at.axis)) for n, at in layouts.items()}
    )


def _takes_more(model: Model, feeds: Feeds, layouts: Mapping[str, Layout], batch: int) -> bool:
    """Whether a model runs on a larger batch than that of these feeds."""
    for picks in ([0] * (batch + 1), [0] * (2 * batch + 2)):
        with suppress(RunError):
            more = {n: batch_of([feeds[n]], layout, batch, picks) for n, layout in layouts.items()}
            Session(model, max_trips=MAX_TRIPS).run(None, feeds | more)
            return True
    return False


def _at_old_size(
    model: Model, layouts: Mapping[str, Layout], declared: Size, given: list[Mapping[str, Any]]
) -> tuple[Model, int, list[Feeds]]:
    """A model whose batch is declared free may have a size inside it all the same."""
    defaults = {name: value for name, value in defaults_of(model).items() if name in layouts}
    batches = [defaults | checked_feeds(feeds, model.inputs) for feeds in given]
    shapes = [{n: getattr(value, "shape", ()) for n, value in f.items()} for f in batches]
    if any(other != shapes[0] for other in shapes):
        raise BuildValueError("the feeds in inputs must all have the same names and shapes")
    for name, layout in layouts.items() if shapes else ():
        if name not in shapes[0] or not shapes[0][name][layout.axis]:
            raise BuildValueError(f"the feeds in inputs have no samples of {name!r}")
    name, layout = next(iter(layouts.items()))
    known = shapes[0][name][layout.axis] if shapes else declared
    failures = []
    for batch in [known] if isinstance(known, int) else _suggested_batches(model):
        try:
            old = model if batch == declared else _with_size(model, layouts, batch)
            if not batches:
                trial = generated_trial(old, Session(old, max_trips=MAX_TRIPS), InputMaker(old), 0)
                batches.append(defaults | trial.feeds)
            return old, batch, batches
        except ModelkitError as error:
            if batch == known:
                raise
            failures.append(error)
    problem = "the model runs at no batch size that its constants suggest, so give inputs; at 1: "
    raise failures[0].as_kind(RunError, before=problem)


def _suggested_batches(model: Model) -> Iterator[int]:
    """1, then what divides a size or a small constant, since the batch may be merged with heads."""
    yield 1
    facts = [slot.fact for node in open_graph(model).root.all_nodes() for slot in node.needs()]
    sizes = {n for fact in facts for n in (*sizes_in(fact.type), *(fact.values or ()))}
    counts = [size for size in sizes if isinstance(size, int) and size > 0]
    yield from (n for n in range(2, _LARGEST_GUESS + 1) if any(size % n == 0 for size in counts))
