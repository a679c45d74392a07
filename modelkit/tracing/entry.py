"""Starting the tracer: `mk.script`, `mk.implements`, and the outermost call of a function."""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import dropwhile
from types import FunctionType, MethodType
from typing import Any, TypeVar

from modelkit.builder import array_functions
from modelkit.builder.array_functions import numpy_name
from modelkit.builder.memory import WATCHER
from modelkit.builder.operators import EagerArray
from modelkit.builder.value import Value
from modelkit.errors import (
    MIXED_TYPES,
    RAISED,
    BuildError,
    BuildTypeError,
    UnsupportedError,
)
from modelkit.graph.draft import TRACING, Draft
from modelkit.graph.journal import is_library, is_ours
from modelkit.protos.origins import Line
from modelkit.tracing import calls, source, text
from modelkit.tracing.frame import Frame
from modelkit.tracing.joining import each_tensor, tensors
from modelkit.tracing.lists import ListValue
from modelkit.tracing.places import Maybe, Snapshot, as_build_error, find, reaches
from modelkit.tracing.run import EMPTY_CASES, UNROLLING, Restart, Run, require_all_read

_F = TypeVar("_F", bound=Callable[..., Any])

_RECURSION_LIMIT = 12_000
"""Converted code takes about ten frames where Python takes one."""

_WORTH_A_LOOP = 1000
"""A loop that would unroll into more nodes becomes a Loop, if its body allows."""

_MOST_UNROLLED = 200_000
"""A loop of more nodes stays a Loop, even if something after it needs it unrolled."""


def script(function: _F, /) -> _F:
    """Have the tracer run a function where it is called on the values of a plain `Graph`.

    `mk.trace` does this by itself. The function, and each that it calls, may then branch and loop
    on values as Python does on arrays. Called on arrays, it is the function as written.

    Args:
        function: A function, a method or a lambda.

    Returns:
        A function with the same signature.

    Raises:
        BuildError: When it is called: a model cannot do what the Python does.

    Example:
        >>> @mk.script
        ... def halve(x):
        ...     while x.max() > 1:
        ...         x = x / 2
        ...     return x
        >>> g = mk.Graph("g")
        >>> model = g.output("y", halve(g.input("x", mk.float32[2]))).build()
        >>> model.run({"x": [1, 4]})["y"].tolist()
        [0.25, 1.0]
    """
    given: Any = function
    if isinstance(given, staticmethod | classmethod):
        return type(given)(script(given.__func__))  # type: ignore[return-value]
    if isinstance(given, MethodType):
        return MethodType(script(given.__func__), given.__self__)  # type: ignore[return-value]
    if not isinstance(given, FunctionType):
        raise BuildTypeError(f"mk.script decorates a function written in Python, not {given!r}")
    source.remember(given)

    @functools.wraps(given)
    def call(*args: Any, **kwargs: Any) -> Any:
        if isinstance(run := WATCHER.get(), Run):
            return calls.call(run, given, *args, **kwargs)
        draft = _graph_of(given, args, kwargs)
        return run_traced(draft, given, args, kwargs)[0] if draft else given(*args, **kwargs)

    return call  # type: ignore[return-value]


def implements(function: Callable[..., Any], /) -> Callable[[_F], _F]:
    """Register what the tracer runs in place of a function that it cannot follow.

    The stand-in is ordinary Python, and is traced like any other. It serves only the calls that
    meet a value, so it may itself call `function` on arrays.

    Args:
        function: The function to stand in for, which is usually compiled code.

    Returns:
        A decorator, which gives back the stand-in as it is.

    Example:
        >>> import scipy.special
        >>> @mk.implements(scipy.special.exp10)
        ... def exp10(x):
        ...     return 10.0**x
        >>> mk.trace(lambda x: scipy.special.exp10(x), mk.float64).run({"x": 2})["output"].item()
        100.0
    """
    if not callable(function):
        raise BuildTypeError(f"mk.implements takes the function to stand in for, not {function!r}")
    if isinstance(function, MethodType):
        raise BuildTypeError("mk.implements takes a method from its class, as in Tree.predict")

    def register(stand_in: _F) -> _F:
        if not callable(stand_in):
            raise BuildTypeError(f"mk.implements decorates a function, not {stand_in!r}")
        return array_functions.implements(function, view=True, traced=True)(stand_in)

    return register


def call_as_numpy(
    draft: Draft, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Run Python that stands for one of NumPy's functions, and so follows NumPy's rules."""

    def call(run: Run) -> Any:
        if isinstance(function, FunctionType):
            return calls.call_python(run, function, args, kwargs)
        return calls.call(run, function, *args, **kwargs)

    was_lowering, draft.tracing.is_lowering = draft.tracing.is_lowering, False
    try:
        with draft.promoting():
            if isinstance(run := WATCHER.get(), Run):
                return draft.trace(call, [run], {})
            return _outermost(draft, [("an argument", (args, kwargs))], call)[0]
    finally:
        draft.tracing.is_lowering = was_lowering


def run_traced(
    draft: Draft, function: Any, args: Any, kwargs: Any, *, is_whole: bool = False
) -> tuple[Any, Run]:
    """Call a function on values, as the outermost call. If it fails, the graph is as it was.

    If it `is_whole` model, nothing but its result is read afterwards.
    """
    roots = [(getattr(function, "__name__", "self"), function), ("an argument", (args, kwargs))]
    roots.insert(0, ("self", getattr(function, "__self__", None)))
    return _outermost(
        draft, roots, lambda run: calls.callee(run, function)(*args, **kwargs), is_whole
    )


def _outermost(
    draft: Draft, roots: Any, call: Callable[[Run], Any], is_whole: bool = False
) -> tuple[Any, Run]:
    """Make a call, again for as long as each start finds out how the next could do better."""
    learnt: set[object] = set()
    while True:
        run = Run(draft, roots)
        run.converted = functools.partial(calls.callee, run)
        run.make_frame = functools.partial(Frame, run)
        run.learnt = learnt
        run.unrolled_limit = _MOST_UNROLLED if UNROLLING in learnt else _WORTH_A_LOOP
        try:
            with _watching(run, draft):
                return draft.journal.attempt(draft.trace, _finished, [run, call, is_whole], {}), run
        except Restart:
            pass
        except Exception as error:
            if run.has_empty_case:
                learnt.add(EMPTY_CASES)
            elif run.has_optional_loop and UNROLLING not in learnt:
                learnt.add(UNROLLING)  # A Loop that was only an option must cause no refusal.
            else:
                explained = _explained(run, error)
                run.outside.restore(run.outside.changes())
                raise explained from explained.__cause__
        run.outside.restore(run.outside.changes())


def _finished(run: Run, call: Callable[[Run], Any], is_whole: bool) -> Any:
    try:
        result = call(run)
    finally:
        for error in RAISED.get() or ():
            # A traceback starts where its error was caught.
            caught = error.__traceback__
            if error.is_refusal and caught and not is_ours(caught.tb_frame):
                raise error
    run.finish()
    result = each_tensor(run.usable(result), run.usable)
    if reaches(Maybe, [result], in_objects=False):
        raise UnsupportedError(
            "the result is a tensor on one path and None on another; return a tensor on each"
        )
    text.require_known(run, *find(str, [result], in_objects=False))
    is_resized = any(isinstance(item, ListValue) for item in tensors(result))
    if is_resized and run.has_optional_loop and UNROLLING not in run.learnt:
        raise UnsupportedError("a list of a known length has one output for each item")
    left = [result]
    if run.fallible and not is_whole:
        left += (holder for holder in run.outside.holders() if isinstance(holder, Value))
        left += run.outside.changes().values()
    require_all_read(run, (x for x in find(Value, left) if x._draft is run.draft))
    return result


@contextmanager
def _watching(run: Run, draft: Draft) -> Iterator[None]:
    tokens, skipped = (WATCHER.set(run), RAISED.set([])), draft.tracing.skips_libraries
    limit, draft.tracing.skips_libraries = sys.getrecursionlimit(), True
    sys.setrecursionlimit(max(limit, _RECURSION_LIMIT))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
        draft.tracing.skips_libraries = skipped
        WATCHER.reset(tokens[0])
        RAISED.reset(tokens[1])


def _explained(run: Run, error: Exception) -> Exception:
    """An error of ours or of a library, with the user's line and then the library's."""
    frames = [entry for entry in traceback.walk_tb(error.__traceback__) if not is_ours(entry[0])]
    own = [*dropwhile(lambda entry: is_library(entry[0].f_code.co_filename), reversed(frames))]
    foreign = frames[len(own) :]
    name = numpy_name(run.failed[1]) if run.failed and run.failed[0] is error else ""
    if isinstance(error, RecursionError):
        message = f"the calls or the expressions lie more than {_RECURSION_LIMIT // 10:,} deep"
        error = UnsupportedError(f"{message}; use a loop")
    elif not isinstance(error, BuildError):
        if not foreign:
            return error
        error = as_build_error(error, f"{type(error).__name__}: {text.unmarked(run, str(error))}")
    if len(error.args) != 1 or not isinstance(message := error.args[0], str):
        return error
    if foreign:
        from modelkit.tracing.library import samples

        message = message if message.startswith(name) else f"{name}: {message}"
        if error.is_refusal and error.code != MIXED_TYPES:
            message = samples.advice(error.summary, [frame for frame, _ in foreign]) or message
    lines = (
        Line.read(frame.f_code.co_filename, number) for frame, number in own[:1] + foreign[-1:]
    )
    error.args = (message + "".join(f"\n  {line}" for line in lines if str(line) not in message),)
    return error


def _graph_of(function: FunctionType, args: Any, kwargs: Any) -> Draft | None:
    """The graph that a call is meant for, or None if it is a call on arrays."""
    given = list(find(Value | EagerArray, [args, kwargs]))
    values = [item for item in given if isinstance(item, Value)]
    if values or given:
        return values[0]._draft if values else None
    if draft := TRACING.get():
        return draft
    held = Snapshot([("function", function), ("arguments", (args, kwargs))]).holders()
    ours = (item for item in held if type(item).__module__.startswith("modelkit."))
    return next((item._draft for item in ours if hasattr(item, "_draft")), None)
