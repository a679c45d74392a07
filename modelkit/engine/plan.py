"""A plan: the steps that some outputs need, with kernels bound and lifetimes known."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from modelkit.engine.binding import Widener
from modelkit.engine.checks import broadcasts_to
from modelkit.engine.optimize import fold, fuse, last_uses, needed_steps, unshared_values
from modelkit.engine.registry import Run
from modelkit.engine.steps import (
    NodeEvent,
    Routine,
    Step,
    Trace,
    WatchStopped,
    as_outputs,
    bind,
    failure,
    for_types,
    run_checked,
)
from modelkit.engine.values import frozen
from modelkit.errors import ModelkitError, RunError, printable

# What a plan is made of, and how a plan that runs very often becomes one Python function.

REUSE_ABOVE = 4096
"""A new array of fewer elements costs less than finding out whether an old one would do."""

Fetch = Callable[[list[Any]], Sequence[Any]]


class Instruction(NamedTuple):
    """A step, with its values as positions ("slots") in one list."""

    run: Run
    fetch: Fetch
    target: int | None
    """The slot of the output, if there is just one."""
    targets: tuple[int, ...]
    donor: int | None
    """The slot of an input that the step may overwrite with its result."""
    dead: tuple[int, ...]
    """The slots that nothing reads after this."""
    step: Step


def run_into(donor: Any, run: Run, *inputs: Any) -> Any:
    """Write the result over a dead input, if that has the result's shape."""
    fits = all(broadcasts_to(value.shape, donor.shape) for value in inputs)
    return run(*inputs, out=donor) if fits and donor.flags.writeable else run(*inputs)


def only_output(step: Step, result: Any) -> Any:
    return np.asarray(result) if isinstance(result, np.generic) else as_outputs(step, result)[0]


def straight_line(code: list[Instruction], start: list[Any], inputs: int, results: Fetch) -> Run:
    """A function from a plan's inputs to its results, with a variable for each slot.

    On small tensors, going through the instructions takes as long as the kernels do. The source
    is made of slot and step numbers alone: no text of the model's gets into it.
    """
    slots = [f"v{slot}" for slot in range(len(start))]
    scope = dict(zip(slots, start, strict=True))
    scope.update(
        array=np.ndarray, as_outputs=as_outputs, only_output=only_output, run_into=run_into
    )
    lines = [f"def run({', '.join(slots[:inputs])}):"]
    for i, (run, fetch, target, targets, donor, dead, step) in enumerate(code):
        scope[f"run{i}"], scope[f"step{i}"] = run, step
        arguments, made = ", ".join(fetch(slots)), ", ".join(slots[slot] for slot in targets)
        call = f"run{i}({arguments})"
        if donor is not None:
            is_large = f"v{donor}.size > {REUSE_ABOVE}"
            call = f"run_into(v{donor}, run{i}, {arguments}) if {is_large} else {call}"
        if step.builtin == "Identity":
            lines.append(f"{made} = {arguments}")
        elif target is None:
            lines.append(f"[{made}] = as_outputs(step{i}, {call})")
        else:
            lines.append(f"{made} = {call}")
            lines.append(f"if type({made}) is not array: {made} = only_output(step{i}, {made})")
        lines += [f"v{slot} = None" for slot in dead]
    lines.append(f"return [{', '.join(results(slots))}]")
    exec("\n    ".join(lines), scope)
    function: Run = scope["run"]
    return function


# A plan: the steps that some outputs need, with kernels bound and lifetimes worked out.


class Plan:
    """Computes `outputs` from `inputs` and `constants`.

    A `literal` plan runs every node as written and overwrites nothing, for a callback to watch.
    """

    def __init__(
        self,
        routine: Routine,
        inputs: Sequence[str],
        outputs: Sequence[str],
        constants: Mapping[str, Any],
        *,
        literal: bool = False,
    ) -> None:
        steps, needed = needed_steps(routine.steps, outputs)
        known = {name: value for name, value in constants.items() if name in needed}
        for name in needed.intersection(routine.initializers).difference(inputs):
            known[name] = _read(routine, name)
        if not literal:
            steps = fuse(fold(steps, known, outputs), known, outputs)

        # The inputs come first, so that one assignment puts them all in place.
        slots = {name: slot for slot, name in enumerate(inputs) if name}
        self._start: list[Any] = [None] * len(inputs)
        for name in ("", *(name for step in steps for name in step.inputs), *outputs):
            if name not in slots:
                slots[name] = len(self._start)
                self._start.append(known.get(name))

        unshared = set() if literal else unshared_values(steps)
        self._code = []
        for step, dying in zip(steps, last_uses(steps, outputs), strict=True):
            dead = [slots[name] for name in dying if name not in known]
            targets = []
            for name in step.outputs:
                if name and name in slots:
                    targets.append(slots[name])
                else:  # Nothing reads this output, so it gets a slot only for the moment.
                    targets.append(len(self._start))
                    dead.append(len(self._start))
                    self._start.append(None)
            donors = [slots[name] for name in dying if name in unshared]
            self._code.append(
                Instruction(
                    bind(step, known),
                    _fetcher([slots[name] for name in step.inputs]),
                    targets[0] if len(targets) == 1 else None,
                    tuple(targets),
                    donors[0] if donors and step.kernel and step.kernel.in_place else None,
                    tuple(dead),
                    step,
                )
            )
        self._results = _fetcher([slots[name] for name in outputs])
        self._opsets, self._inputs = routine.opsets, len(inputs)
        self._widen = Widener(self._start)
        self._straight_line: Run | None = None
        self._typed_code: list[Instruction] | None = None

    def run(self, inputs: Sequence[Any], trace: Trace | None = None) -> Sequence[Any]:
        values = self._start.copy()
        values[: len(inputs)] = inputs
        # Element types are the same in every run, so only the first has to look at them.
        if trace is not None or self._typed_code is None:
            self._typed_code = self._run_checked(values, trace)
            return self._results(values)
        array = np.ndarray
        for run, fetch, target, targets, donor, dead, step in self._typed_code:
            try:
                if donor is not None and values[donor].size > REUSE_ABOVE:
                    result = run_into(values[donor], run, *fetch(values))
                else:
                    result = run(*fetch(values))
                if target is None:
                    _store(values, targets, as_outputs(step, result))
                else:
                    values[target] = result if type(result) is array else only_output(step, result)
            except Exception as error:
                described = failure(step, fetch(values), error)
                raise described from described.__cause__
            for slot in dead:
                values[slot] = None
        return self._results(values)

    def straight_line(self) -> Run | None:
        """A faster `run` for a plan that has run before, taking the inputs by position.

        Its errors name no node. Only a pure plan has one, so that `run` can repeat what failed.
        """
        code = self._typed_code
        if self._straight_line is None and code and all(entry.step.pure for entry in code):
            self._straight_line = straight_line(code, self._start, self._inputs, self._results)
        return self._straight_line

    def _run_checked(self, values: list[Any], trace: Trace | None) -> list[Instruction]:
        """Run with every check. Returns the code as it suits the element types that were seen."""
        typed_code = []
        for instruction in self._code:
            run, fetch, _, targets, donor, dead, step = instruction
            typed = for_types(step, run, fetch(values), self._widen)
            typed_code.append(instruction if typed is run else instruction._replace(run=typed))
            if trace is not None and step.nested:
                run = partial(run, trace=trace)
            elif donor is not None and getattr(values[donor], "size", 0) > REUSE_ABOVE:
                run = partial(run_into, values[donor], run)
            if trace is not None and trace.alter and not step.nested:
                alter = partial(trace.alter, step.node)
                results = [*map(alter, run_checked(step, run, [*map(alter, fetch(values))]))]
            else:
                results = run_checked(step, run, fetch(values))
            _store(values, targets, results)
            if trace is not None:
                self._report(trace, step, fetch(values), [values[slot] for slot in targets])
            for slot in dead:
                values[slot] = None
        return typed_code

    def _report(self, trace: Trace, step: Step, inputs: Sequence[Any], outputs: list[Any]) -> None:
        node = step.node
        read = {name: frozen(value) for name, value in zip(step.inputs, inputs, strict=True)}
        made = {name: frozen(value) for name, value in zip(step.outputs, outputs, strict=True)}
        event = NodeEvent(
            node,
            trace.path,
            self._opsets,
            [read[name] for name in node.input],
            {name: read[name] for name in step.inputs[len(node.input) :]},
            [made[name] if name else None for name in node.output],
        )
        try:
            trace.watch(event)
        except Exception as error:
            raise WatchStopped(error) from None


def _read(routine: Routine, name: str) -> Any:
    try:
        return routine.initializers[name]()
    except (ValueError, ModelkitError) as error:
        raise RunError(printable(f"initializer '{name}' cannot be read: {error}")) from None


def _fetcher(slots: list[int]) -> Fetch:
    if len(slots) > 1:
        return itemgetter(*slots)
    return itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))


def _store(values: list[Any], slots: Sequence[int], results: list[Any]) -> None:
    for slot, result in zip(slots, results, strict=True):
        values[slot] = result
