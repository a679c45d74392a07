"""What a plan is made of, and how a plan that runs very often becomes one Python function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from modelkit.engine.checks import broadcasts_to
from modelkit.engine.registry import Run
from modelkit.engine.steps import Step, as_outputs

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
