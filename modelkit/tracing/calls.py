"""A call in converted code: to a stand-in, to the table of functions, or to a twin."""

from __future__ import annotations

import dis
import functools
import inspect
import random
import sys
from contextlib import nullcontext
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np

from modelkit.arrays.creation import is_sequence
from modelkit.builder.array_functions import IMPLEMENTATIONS, compiled_refusal, key_of, numpy_name
from modelkit.builder.calls.append import apply
from modelkit.builder.value import Value, call_numpy
from modelkit.errors import DataDependenceError, ModelkitError, UnsupportedError
from modelkit.graph.journal import is_library, users_frame
from modelkit.tracing import builtins, source, text
from modelkit.tracing.builtins import impersonating
from modelkit.tracing.items import as_operand, holds_values, is_written_in_body
from modelkit.tracing.lists import ListValue
from modelkit.tracing.numbers import NumberOrScalar, combine
from modelkit.tracing.places import (
    Maybe,
    find,
    global_generators,
    is_users,
    random_generators,
    reaches,
    refusal,
)
from modelkit.tracing.run import Run, current_run, shaped
from modelkit.tracing.steps import Steps

# Random numbers. A draw that would differ from one call to the next becomes a random node.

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


# A call in converted code: to a stand-in, to the table of functions, or to the callee's twin.

_NEED_THEIR_CALLER = {id(f) for f in (super, globals, vars, dir, sys._getframe)}

_REPORTING = {"logging", "warnings", "_warnings", "tqdm", "loguru", "pprint"}
"""The packages whose functions only show what they are given."""

_PYTHONS_OWN = {"builtins", "_operator", "operator", "itertools", "_functools", "collections"}
_PYTHONS_OWN |= {"_collections", "_abc", "_contextvars", "_thread", "_weakref", "_io"}
"""The compiled modules that handle any object, so their errors are the Python's own."""

_COMPOSING = {"format", "join", "strip", "append", "extend", "write", "__init__", "__new__"}
"""The methods that pass text on, and decide nothing by it."""

_TAKE_BODIES = ("modelkit.builder.control", "modelkit.builder.methods")
_CONVERTED_PACKAGE = "modelkit.tracing.library."


def callee(run: Run, function: Any) -> Any:
    """What to call in place of a function."""
    if stand_in := builtins.ALWAYS.get(id(function)):
        return stand_in
    if id(function) in _NEED_THEIR_CALLER:
        return function
    if _package_of(function) in _REPORTING:
        # A warning in a body on data would be given now, whether or not the body ever runs.
        return (lambda *_, **__: None) if run.bodies and function.__name__ == "warn" else function
    return functools.partial(call, run, function)


def call(run: Run, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    owner = getattr(function, "__self__", None) if isinstance(function, _METHODS) else None
    if owner is not None and is_generator(owner):
        if draw := stand_in(run, owner, function.__name__):
            with run.draft.promoting():
                return call_python(run, draw, args, kwargs)
        return _call_plain(run, function, args, kwargs)
    if type(function) is MethodType and type(function.__func__) is FunctionType:
        function, args = function.__func__, (owner, *args)
    if type(function) is FunctionType:
        return _call_function(run, function, args, kwargs)
    if type(function) is functools.partial:
        return callee(run, function.func)(*function.args, *args, **function.keywords | kwargs)
    if isinstance(function, type) and _has_python_initializer(function):
        return _construct(run, function, args, kwargs)
    kind: Any = type(function)
    if not isinstance(function, type) and type(kind.__call__) is FunctionType:
        is_listed = kind.__hash__ is object.__hash__ and function in IMPLEMENTATIONS
        if not is_listed:
            return _call_function(run, kind.__call__, (function, *args), kwargs)
    return _call_compiled(run, function, owner, args, kwargs)


def call_for_array(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function whose result is made an array, so its paths may return a tuple or one."""
    run = current_run()
    outer, run.array_depth = run.array_depth, len(run.stack) + 1
    try:
        return callee(run, function)(*args, **kwargs)
    finally:
        run.array_depth = outer


def call_python(run: Run, function: FunctionType, args: Any, kwargs: Any) -> Any:
    """Run the twin of a function or, if it can have none, the function itself."""
    converted = source.twin(function, run.make_frame)
    if not isinstance(converted, str):
        return converted(*args, **kwargs)
    if not _reaches_values(run, function, *args, *kwargs.values()):
        return _call_plain(run, function, args, kwargs)
    why = f"{function.__name__} cannot be converted, since {converted}"
    steps = {(step.opname, step.argval) for step in _instructions(function.__code__)}
    if ("LOAD_GLOBAL", "type") in steps:
        raise UnsupportedError(f"`type` would not take a value for an array, and {why}")
    if reaches(Maybe, [args, kwargs]):
        raise UnsupportedError(f"whether an argument is None depends on the data, and {why}")
    has_handler = ("CHECK_EXC_MATCH", None) in steps
    catching = run.catching(lambda: Exception) if has_handler else nullcontext()
    try:
        with impersonating(), catching:
            return _call_plain(run, function, _current(run, args), kwargs)
    except DataDependenceError as error:
        error.advise(error.hint or why)
        raise


def _call_function(run: Run, function: FunctionType, args: Any, kwargs: Any) -> Any:
    module = function.__globals__.get("__name__") or ""
    if module.startswith("modelkit.") and not module.startswith(_CONVERTED_PACKAGE):
        return _call_ours(run, function, module, args, kwargs)
    is_always_converted = is_users(function) or module.startswith(_CONVERTED_PACKAGE)
    if is_always_converted and function not in IMPLEMENTATIONS:
        return call_python(run, function, args, kwargs)
    try:
        if not _reaches_values(run, function, *args, *kwargs.values()):
            return _call_plain(run, function, args, kwargs)
        if key_of(function) in IMPLEMENTATIONS:
            return _call_numpy(run, function, args, kwargs)
        return call_python(run, function, args, kwargs)
    except Exception as error:
        run.failed = error, function
        raise


def _call_ours(run: Run, function: FunctionType, module: str, args: Any, kwargs: Any) -> Any:
    if stand_in := builtins.ON_VALUES.get(id(function)):
        return stand_in(*args, **kwargs)
    if run.texts:
        text.require_known(run, *args, *kwargs.values())

    def given(item: Any) -> Any:
        if type(item) is FunctionType and module in _TAKE_BODIES and is_users(item):
            converted = source.twin(item, run.make_frame)
            return item if isinstance(converted, str) else converted
        if isinstance(item, Steps):
            return builtins.as_list(item)
        return _current(run, run.operand(item))

    result = function(*map(given, args), **{key: given(item) for key, item in kwargs.items()})
    return shaped(run, result) if function.__name__ == "reshape" else result


def _call_compiled(run: Run, function: Any, owner: Any, args: Any, kwargs: Any) -> Any:
    is_method = owner is not None and not isinstance(owner, ModuleType | type)
    unbound = getattr(type(owner), function.__name__, None) if is_method else function
    first = args[0] if args else None
    is_on_data = any(
        isinstance(x, Value | Steps | Maybe) for x in args[: 1 + (function is complex)]
    )
    if is_on_data and (twin := builtins.ON_VALUES.get(id(unbound))):
        return twin(*[owner] * is_method, *map(run.operand, args), **kwargs)
    if function is sum:
        return builtins.ON_VALUES[id(sum)](*args, **kwargs)
    if isinstance(owner, str) and function.__name__ == "format":
        return text.made_by(run, function, *args, **kwargs)
    if type(owner) is list and function.__name__ == "extend" and isinstance(first, Value | Steps):
        return _extend(run, owner, builtins.as_list(first))
    if _package_of(function) in _PYTHONS_OWN:
        return _call_plain(run, function, args, kwargs)
    owner = run.operand(owner)
    given = (owner, *args, *kwargs.values())
    if not holds_values(run, *given) and not any(isinstance(item, Steps) for item in given):
        if hasattr(function, "cache_info") and _reaches_values(run, *given):
            return call(run, function.__wrapped__, *args, **kwargs)
        return _call_plain(run, function, args, kwargs)
    if hasattr(function, "cache_info"):  # A value cannot be a key of its cache.
        return call(run, function.__wrapped__, *args, **kwargs)
    if isinstance(owner, np.ufunc):
        return _call_numpy(run, (owner, function.__name__), args, kwargs)
    if isinstance(owner, np.ndarray | np.generic | Value):
        value = owner if isinstance(owner, Value) else run.mirror(run.draft, np.asarray(owner))
        return call(run, getattr(value, function.__name__), *args, **kwargs)
    if isinstance(function, type) and issubclass(function, np.generic):
        return _call_numpy(run, np.array, (*args, function), kwargs)[()]
    if function is np.ndarray:
        return _call_numpy(run, np.empty, args, kwargs)
    if is_method and unbound is not None and unbound in IMPLEMENTATIONS:
        return _call_numpy(run, unbound, (owner, *args), kwargs)
    is_numpys = isinstance(function, np.ufunc) or hasattr(function, "_implementation")
    if is_numpys or key_of(function) in IMPLEMENTATIONS:
        return _call_numpy(run, function, args, kwargs)
    return _call_plain(run, function, _current(run, args), kwargs, is_foreign=True)


def _call_numpy(run: Run, function: Any, args: Any, kwargs: Any) -> Any:
    args = [builtins.as_list(item) if isinstance(item, Steps) else item for item in args]
    if args and is_sequence(args[0]) and (join := builtins.ON_SEQUENCES.get(id(function))):
        return join(*args, **kwargs)
    if any(isinstance(run.usable(item), Maybe) for item in (*args[1:], *kwargs.values())):
        _require_no_optional(run, function, args, kwargs)
    args = [as_operand(run, item) for item in args]
    kwargs = {key: as_operand(run, item) for key, item in kwargs.items() if key != "like"}
    if isinstance(function, np.ufunc) and (values := [x for x in args if isinstance(x, Value)]):
        is_mixed = any(isinstance(x, NumberOrScalar) and x.dtype.kind == "f" for x in values)
        if is_mixed and not kwargs and function.nargs == len(args) + 1:
            return combine(function, *args)
        # A symbol beside numbers has arithmetic of its own.
        return values[0].__array_ufunc__(function, "__call__", *args, **kwargs)
    return call_numpy(run.draft, function, args, kwargs)


def _require_no_optional(run: Run, function: Any, args: Any, kwargs: Any) -> None:
    """Elsewhere None would be an error, and a guard serves."""
    how = IMPLEMENTATIONS.get(key_of(function))
    parameters = inspect.signature(how.implementation).parameters if how else {}
    for name, item in (dict(zip(parameters, args, strict=False)) | kwargs).items():
        is_optional = name not in parameters or parameters[name].default is None
        if is_optional and isinstance(run.usable(item), Maybe):
            raise UnsupportedError(f"whether {name} is None depends on the data; branch with `if`")


def _call_plain(run: Run, function: Any, args: Any, kwargs: Any, is_foreign: bool = False) -> Any:
    """A call that the tracer cannot follow, so it watches what goes in and what comes out."""
    name = getattr(function, "__name__", "")
    given = (getattr(function, "__self__", None), *args, *kwargs.values())
    is_error = isinstance(function, type) and issubclass(function, BaseException)
    if run.texts and name not in _COMPOSING and not is_error:
        text.require_known(run, *given)
    arrays = [item for item in given if isinstance(item, np.ndarray)]
    run.require_unread(given)
    watched = [(a, a.copy()) for a in arrays if a.flags.writeable and is_written_in_body(run, a)]
    try:
        result = function(*args, **kwargs)
    except Exception as error:
        is_pythons = not isinstance(error, ModelkitError) and type(function) is not FunctionType
        # Compiled code that objects to the class of an argument might have taken an array.
        is_about_class = (
            isinstance(error, TypeError) and holds_values(run, *args) and _is_users_call()
        )
        if (is_pythons and (is_foreign or is_about_class)) or (
            is_foreign and isinstance(error, DataDependenceError)
        ):
            raise compiled_refusal(function) from error
        if isinstance(error, DataDependenceError) and type(function) is not FunctionType:
            error.advise(
                error.hint or f"{numpy_name(function)} needs its data; use NumPy's function for it"
            )
        raise
    for array, before in watched:
        if array.tobytes() != before.tobytes():  # The data decides whether this write is made.
            array[...] = before
            run.promote(array)
    for array in arrays:
        run.mirrors.follow(array)
    if name in NAMES:
        note_call(run, function, args, kwargs, result)
    return run.usable(result) if type(result) is np.ndarray else result


def _is_users_call() -> bool:
    caller = users_frame()
    return caller is not None and not is_library(caller.f_code.co_filename)


def _construct(run: Run, kind: Any, args: Any, kwargs: Any) -> Any:
    if not is_users(kind) and not _reaches_values(run, *args, *kwargs.values()):
        return _call_plain(run, kind, args, kwargs)
    if (kind if is_users(kind) else key_of(kind)) in IMPLEMENTATIONS:
        return _call_numpy(run, kind, args, kwargs)
    new = (
        kind.__new__(kind, *args, **kwargs)
        if kind.__new__ is not object.__new__
        else kind.__new__(kind)
    )
    if isinstance(new, kind):
        call(run, new.__init__, *args, **kwargs)
    return new


def _has_python_initializer(kind: Any) -> bool:
    is_ours = str(kind.__module__).startswith("modelkit.")
    is_ordinary = type(kind).__call__ is type.__call__ and not issubclass(kind, BaseException)
    return is_ordinary and not is_ours and type(kind.__init__) is FunctionType


def _extend(run: Run, items: list[Any], more: Any) -> None:
    if isinstance(more, ListValue):
        run.substitute(items, items + more)
    else:
        items.extend(more)


def _reaches_values(run: Run, *items: Any) -> bool:
    if any(isinstance(item, Value) for item in items):
        return True
    wanted = Value | Steps | np.ndarray if run.mirrors.promoted else Value | Steps
    return any(not isinstance(run.mirrors.current(x), np.ndarray) for x in find(wanted, items))


def _current(run: Run, item: Any) -> Any:
    """An argument with each promoted array in it as its value."""
    if run.mirrors.promoted and type(item) in (list, tuple) and holds_values(run, item):
        parts = [_current(run, part) for part in item]
        return item if all(map(lambda a, b: a is b, parts, item)) else type(item)(parts)
    return run.mirrors.current(item)


def _package_of(function: Any) -> str:
    function = function.__func__ if type(function) is MethodType else function
    if isinstance(function, _DESCRIPTORS):
        function = function.__objclass__
    elif type(function) is BuiltinFunctionType and function.__module__ is None:
        owner = function.__self__
        classes = owner.__mro__ if isinstance(owner, type) else type(owner).__mro__
        function = next((kind for kind in classes if function.__name__ in vars(kind)), None)
    named = function if isinstance(function, _NAMED) else type(function)
    return str(named.__module__).partition(".")[0]


@functools.lru_cache(maxsize=256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    inner = (step for x in code.co_consts if isinstance(x, CodeType) for step in _instructions(x))
    steps = (step for step in dis.get_instructions(code) if step.opcode not in dis.hasconst)
    return [*steps, *inner]


_METHODS = (MethodType, BuiltinFunctionType)
_NAMED = (FunctionType, BuiltinFunctionType, type)
_DESCRIPTORS = (MethodDescriptorType, MethodWrapperType, WrapperDescriptorType)
