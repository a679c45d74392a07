"""The table of kernels, and the contract that a kernel keeps.

A kernel is a plain function in any module of `engine/kernels/`. Those modules are found and
imported when the first model is planned.

    @kernel("LeakyRelu", since=1, widen=True)
    def leaky_relu(x: Array, *, alpha: float) -> Array: ...

It serves every opset from `since` until another kernel for the operator takes over. Decorators
stack. An operator with no kernel runs through the function body of its schema. One that onnx does
not know needs a signature in `ops/contrib.py`, which serves as its schema.

Inputs come by position: arrays, `values.SEQUENCES`, dicts (maps) or None (an empty optional). An
omitted input is None, so an optional one needs the default None. Their number and element types
have been checked against the schema. Strings are object arrays of `str`.

Attributes come as keyword-only parameters: numbers, `str`, read-only arrays, `Type`s, callable
`Subgraph`s, or lists of those. One that the node leaves out has the schema's default, else the
parameter's own, else None. `**attributes` takes all the others that the schema has. A node with an
attribute that its kernel does not take is refused at load, unless that has its default value or is
`consumed_inputs`, which never changes a result. Four more keywords may be asked for:

    outputs     how many outputs the node has, without the omitted ones at the end
    opset       the version of the operator's domain that is in force
    stream      the `Stream` that holds a random node's generator for the length of a run
    constants   factories only: for each of the node's inputs its value if constant, else None

The result is one value, or a tuple for several outputs; those beyond the node's are dropped.
NumPy scalars and `str` become 0-d arrays. A result may be an input or a view of one.

A kernel never writes to its inputs, and keeps no state between calls, since threads share it. On
bad input it raises a plain `ValueError`; the plan adds the node, its path and its input types.
NumPy's floating-point warnings are off. Call `checks.check_size` before making an array whose
size comes from the values of an input or attribute.

A factory does its work once, at planning, and returns the function that runs. That function gets
all the inputs, the constant ones too, and no attributes:

    @kernel_factory("MatMul", since=1, widen=True)
    def prepare_matmul(*, constants: Constants) -> Run:
        packed = None if constants[1] is None else pack(constants[1])
        return lambda a, b: multiply(a, pack(b) if packed is None else packed)

It is made again for each plan, and any input may turn out not to be constant.
"""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple, TypeVar, cast

from modelkit.engine import kernels

Run = Callable[..., Any]
"""A node's computation, from its inputs by position to its result."""

Constants = Sequence[Any]
"""For each input of a node, its value if that is known at planning, else None."""

_F = TypeVar("_F", bound=Run)


class Kernel(NamedTuple):
    function: Run
    since: int = 1
    is_factory: bool = False
    widen: bool = False
    fresh: bool = False
    in_place: bool = False


_KERNELS: dict[tuple[str, str], list[Kernel]] = {}


def kernel(
    name: str,
    *,
    since: int = 1,
    domain: str = "",
    widen: bool = False,
    fresh: bool = False,
    in_place: bool = False,
) -> Callable[[_F], _F]:
    """Register a function as the kernel of an operator.

    With `widen`, float16 and bfloat16 inputs arrive as float32, and each output goes back to the
    half type of the input whose type variable it shares.

    `fresh` promises that the results are always newly made arrays, sharing memory with no input
    and nothing else that outlives the call. A later node may then reuse that memory.

    `in_place` marks a fresh kernel that can be that later node. Like a NumPy ufunc, it takes
    `out=`, which is then one of its inputs, and has the shape and type of its result.
    """
    return lambda function: _add(
        domain, name, function, since=since, widen=widen, fresh=fresh or in_place, in_place=in_place
    )


def kernel_factory(
    name: str, *, since: int = 1, domain: str = "", widen: bool = False, fresh: bool = False
) -> Callable[[_F], _F]:
    """Register a function that makes a node's `Run`. With `widen`, `constants` are widened too."""
    return lambda function: _add(
        domain, name, function, since=since, is_factory=True, widen=widen, fresh=fresh
    )


def find_kernel(domain: str, name: str, opset: int) -> Kernel | None:
    """The kernel that is in force at an opset, if there is one."""
    return next((k for k in all_kernels().get((domain, name), ()) if k.since <= opset), None)


@cache
def all_kernels() -> dict[tuple[str, str], list[Kernel]]:
    """The kernels of every operator, newest first, by domain and name."""
    for module in pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}."):
        importlib.import_module(module.name)
    return _KERNELS


def _add(domain: str, name: str, function: _F, **traits: Any) -> _F:
    entry = Kernel(function, **traits)
    versions = _KERNELS.setdefault((domain, name), [])
    if any(other.since == entry.since for other in versions):
        raise ValueError(f"{name} already has a kernel since opset {entry.since}")
    versions.append(entry)
    versions.sort(key=lambda other: -other.since)
    return function


# Seeded random numbers, which start afresh in each run and go on between iterations.

_G = TypeVar("_G")

_GENERATORS: ContextVar[dict[Stream, Any]] = ContextVar("generators")


class Stream:
    """One node's source of random numbers. Its state belongs to the run, not to the plan."""

    def generator(self, make: Callable[[int | None], _G], seed: int | None) -> _G:
        """`make(seed)` when the node first draws in a run, and the same generator after that."""
        generators = _GENERATORS.get({})  # A user's kernel may run a subgraph on another thread.
        if self not in generators:
            generators[self] = make(seed)
        return cast(_G, generators[self])


@contextmanager
def fresh_streams() -> Iterator[None]:
    token = _GENERATORS.set({})
    try:
        yield
    finally:
        _GENERATORS.reset(token)
