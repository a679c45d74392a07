"""A plan: the steps that some outputs need, with kernels bound and lifetimes worked out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from modelkit.engine.folding import bind, fold
from modelkit.engine.registry import Run
from modelkit.engine.steps import Block, Step, as_outputs, failure, run_checked
from modelkit.engine.values import frozen
from modelkit.engine.watch import NodeEvent, Trace, WatchStopped
from modelkit.errors import ModelkitError, RunError, printable

_Fetch = Callable[[list[Any]], Sequence[Any]]


class _Instruction(NamedTuple):
    """A step, with its values as positions ("slots") in one list."""

    run: Run
    fetch: _Fetch
    target: int | None
    """The slot of the output, if there is just one."""
    targets: list[int]
    dead: list[int]
    """The slots that nothing reads after this."""
    step: Step


class Plan:
    """Computes `outputs` from `inputs` and `constants`.

    A `literal` plan runs every node as written, for a callback to watch.
    """

    def __init__(
        self,
        block: Block,
        inputs: Sequence[str],
        outputs: Sequence[str],
        constants: Mapping[str, Any],
        *,
        literal: bool = False,
    ) -> None:
        steps, needed = needed_steps(block.steps, outputs)
        known = {name: value for name, value in constants.items() if name in needed}
        for name in needed.intersection(block.initializers).difference(inputs):
            known[name] = _read(block, name)
        if not literal:
            steps = fold(steps, known, outputs)

        # The inputs come first, so that one assignment puts them all in place.
        slots = {name: slot for slot, name in enumerate(inputs) if name}
        self._start: list[Any] = [None] * len(inputs)
        for name in ("", *(name for step in steps for name in step.inputs), *outputs):
            if name not in slots:
                slots[name] = len(self._start)
                self._start.append(known.get(name))
        unread = len(self._start)
        self._start.append(None)

        self._code = []
        for step, dying in zip(steps, _last_uses(steps, outputs), strict=True):
            targets = [slots.get(name, unread) if name else unread for name in step.outputs]
            dead = [slots[name] for name in dying if name not in known]
            self._code.append(
                _Instruction(
                    bind(step, known),
                    _fetcher([slots[name] for name in step.inputs]),
                    targets[0] if len(targets) == 1 else None,
                    targets,
                    [*dead, unread] if unread in targets else dead,
                    step,
                )
            )
        self._results = _fetcher([slots[name] for name in outputs])
        self._opsets = block.opsets
        self._checked = False

    def run(self, inputs: Sequence[Any], trace: Trace | None = None) -> Sequence[Any]:
        values = self._start.copy()
        values[: len(inputs)] = inputs
        # Element types are the same in every run, so only the first has to check them.
        if trace is not None or not self._checked:
            self._run_checked(values, trace)
            self._checked = True
            return self._results(values)
        array = np.ndarray
        for run, fetch, target, targets, dead, step in self._code:
            try:
                result = run(*fetch(values))
                if type(result) is array and target is not None:
                    values[target] = result
                else:
                    _store(values, targets, as_outputs(step, result))
            except Exception as error:
                described = failure(step, fetch(values), error)
                raise described from described.__cause__
            for slot in dead:
                values[slot] = None
        return self._results(values)

    def _run_checked(self, values: list[Any], trace: Trace | None) -> None:
        for run, fetch, _, targets, dead, step in self._code:
            if trace is not None and step.nested:
                run = partial(run, trace=trace)
            _store(values, targets, run_checked(step, run, fetch(values)))
            if trace is not None:
                self._report(trace, step, fetch(values), [values[slot] for slot in targets])
            for slot in dead:
                values[slot] = None

    def _report(self, trace: Trace, step: Step, inputs: Sequence[Any], outputs: list[Any]) -> None:
        node = step.node
        read = {name: frozen(value) for name, value in zip(step.inputs, inputs, strict=True)}
        made = {name: frozen(value) for name, value in zip(step.outputs, outputs, strict=True)}
        event = NodeEvent(
            node,
            trace.path,
            self._opsets,
            [read[name] if name else None for name in node.input],
            {name: read[name] for name in step.inputs[len(node.input) :]},
            [made[name] if name else None for name in node.output],
        )
        try:
            trace.watch(event)
        except Exception as error:
            raise WatchStopped(error) from None


def needed_steps(steps: list[Step], outputs: Iterable[str]) -> tuple[list[Step], set[str]]:
    """The steps that lead to `outputs`, and the names of all the values on the way."""
    needed = set(outputs)
    kept = []
    for step in reversed(steps):
        needed.discard("")
        if not needed.isdisjoint(step.outputs):
            kept.append(step)
            needed.update(step.inputs)
    return kept[::-1], needed - {""}


def _last_uses(steps: list[Step], outputs: Sequence[str]) -> list[list[str]]:
    """For each step, the values that it is the last to read."""
    later = {"", *outputs}
    dying = []
    for step in reversed(steps):
        dying.append([name for name in step.inputs if name not in later])
        later.update(step.inputs)
    return dying[::-1]


def _read(block: Block, name: str) -> Any:
    try:
        return block.initializers[name]()
    except (ValueError, ModelkitError) as error:
        raise RunError(printable(f"initializer '{name}' cannot be read: {error}")) from None


def _fetcher(slots: list[int]) -> _Fetch:
    if len(slots) > 1:
        return itemgetter(*slots)
    return itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))


def _store(values: list[Any], slots: list[int], results: list[Any]) -> None:
    for slot, result in zip(slots, results, strict=True):
        values[slot] = result
