"""Random numbers. A draw that would differ from one call to the next becomes a random node."""

from __future__ import annotations

import random
from typing import Any

import numpy as np

from modelkit.builder.calls.append import apply
from modelkit.builder.value import Value, call_numpy
from modelkit.errors import UnsupportedError
from modelkit.tracing.places import global_generators, random_generators
from modelkit.tracing.run import Run, current_run
from modelkit.tracing.variables import refusal

_NOT_DRAWS = {"get_state", "getstate", "__reduce__", "__repr__"}
_SEEDING = {"seed", "set_state", "setstate"}
_MAKERS = {"default_rng", "RandomState", "Random", "SystemRandom"}

_VARYING = {"time", "time_ns", "perf_counter", "monotonic", "now", "today", "urandom", "uuid4"}
_VARYING |= {"SeedSequence", "PCG64", "MT19937", "Philox", "SFC64"}
"""Functions whose results may differ each time. A second trace shows whether the model does."""

NAMES = _SEEDING | _MAKERS | _VARYING


def is_generator(item: Any) -> bool:
    return isinstance(item, random_generators())


def note_call(run: Run, function: Any, args: Any, kwargs: Any, result: Any) -> None:
    """Note a call that makes or seeds a generator, or that reads a clock."""
    name, has_seed = function.__name__, any(x is not None for x in (*args, *kwargs.values()))
    if name in _MAKERS and is_generator(result) and all(result is not arg for arg in args):
        run.seeded[id(result)] = result, has_seed and not isinstance(result, random.SystemRandom)
    elif name in _SEEDING and is_generator(owner := getattr(function, "__self__", None)):
        run.seeded[id(owner)] = owner, has_seed
    elif name == "seed" and getattr(function, "__module__", "").startswith("numpy.random"):
        generator = dict(global_generators())["np.random"]
        run.seeded[id(generator)] = generator, has_seed
    elif name in _VARYING:
        run.is_suspect = True


def stand_in(run: Run, generator: Any, name: str) -> Any:
    """What draws for a method of a generator, or None if every call draws the same numbers."""
    if name in _NOT_DRAWS | _SEEDING:
        return None
    is_global = any(generator is other for _, other in global_generators())
    default = not is_global and generator not in run.outside
    if run.seeded.get(id(generator), (None, default))[1]:
        if run.predates_body(generator):
            raise refusal(
                f"the data decides how often {name} draws from a generator with a seed, and a "
                "model cannot carry its state; draw all the numbers before",
                run.bodies[-1].line,
            )
        return None
    from modelkit.tracing.library import distributions  # Most traces draw nothing.

    is_pythons = isinstance(generator, random.Random)
    found = (distributions.PYTHONS if is_pythons else distributions.NUMPYS).get(name)
    if found is None:
        raise UnsupportedError(
            f"{type(generator).__name__}.{name} draws other numbers in each call, and a model has "
            "no node for it; make the generator inside the function, with a seed, or take the "
            "numbers as an input"
        )
    return found


def random_tensor(op_type: str, shape: Any, dtype: Any) -> Value:
    """A new draw in each run. Its sizes may be symbols."""
    run = current_run()
    draft, run.draws = run.draft, run.draws + 1
    return Value(apply(draft, op_type, call_numpy(draft, np.zeros, [shape, dtype], {})))
