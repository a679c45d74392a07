"""A run on the engine that computes each value when it is asked for, and lets it be replaced."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from modelkit.engine.lifetimes import needed_steps
from modelkit.engine.steps import Step, bind, run_checked
from modelkit.engine.streams import fresh_streams
from modelkit.engine.values import frozen
from modelkit.model import Session


def steps_to(session: Session, names: Iterable[str]) -> list[Step]:
    """The steps of the main graph that lead to these values, in order."""
    return needed_steps(session._routine.steps, names)[0]


class Stepper:
    """A value is held until its readers have run and it has been taken as often as `wanted`."""

    def __init__(self, session: Session, feeds: Mapping[str, Any], wanted: list[str]) -> None:
        steps = steps_to(session, wanted)
        self.makers = {name: step for step in steps for name in step.outputs if name}
        self._uses = Counter([*wanted, *(name for step in steps for name in step.inputs)])
        self._stored = {
            k: read for k, read in session._routine.initializers.items() if k not in feeds
        }
        self._values = dict(feeds)

    def take(self, name: str) -> Any:
        pending = [name]
        while pending:
            if not self._is_due(pending[-1]):
                pending.pop()
            elif due := list(filter(self._is_due, self.makers[pending[-1]].inputs)):
                pending += due
            else:
                self._run(self.makers[pending.pop()])
        return self._use(name)

    def replace(self, name: str, value: Any) -> None:
        """Give another value to the readers that are still to run."""
        if self._uses[name] > 0:
            self._values[name] = frozen(value)

    def stored(self, name: str) -> Any:
        """The initializer of this name, or None."""
        return self._stored[name]() if name in self._stored else None

    def _is_due(self, name: str) -> bool:
        return name in self.makers and name not in self._values

    def _run(self, step: Step) -> None:
        run = bind(step, {name: self.stored(name) for name in step.inputs})
        inputs = [self._peek(name) for name in step.inputs]
        with np.errstate(all="ignore"), fresh_streams():
            outputs = run_checked(step, run, inputs)
        for name in step.inputs:
            self._use(name)
        for name, value in zip(step.outputs, outputs, strict=True):
            if name and name not in self._values:
                self.replace(name, value)

    def _peek(self, name: str) -> Any:
        return self._values[name] if name in self._values else self.stored(name)

    def _use(self, name: str) -> Any:
        value = self._peek(name)
        self._uses[name] -= 1
        if self._uses[name] <= 0:
            self._values.pop(name, None)
        return value
