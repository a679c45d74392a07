"""Every function of `mk.xp` against array_api_strict, on the engine and on onnxruntime."""

import inspect
import os
import re
import runpy
import warnings
from operator import attrgetter
from pathlib import Path
from zlib import crc32

import array_api_strict as strict
import numpy as np
import pytest

import modelkit as mk
from modelkit.builder.array_functions import registration
from tests.support.numpy_face import assert_model_gives

TOOLS = Path(__file__).parents[2] / "tools"
TOOL, STUB = (runpy.run_path(str(TOOLS / name)) for name in ("array_api_table.py", "xp_stub.py"))
NAMES = [name for name in TOOL["standard_functions"]() if TOOL["is_offered"](name)]

FLOATS = ["float32", "float64"]
TYPES = [*FLOATS, *FLOATS, "int64", "int32", "int8", "uint8", "uint64", "bool"]
ROUNDS = [("fixed", False), ("named by axis", False), ("named by size", True)]
ROUNDS *= int(os.environ.get("MODELKIT_EXAMPLES", "1"))

# They answer in Python, and are compared in a test of their own.
QUESTIONS = {"can_cast", "finfo", "iinfo", "isdtype", "result_type", "__array_namespace_info__"}


class Draw:
    """Arguments for one call. Arrays share an element type and, unless told otherwise, a shape."""

    def __init__(self, random, is_empty):
        self.random = random
        self.dtype = self.pick(*TYPES)
        self.shape = [self.pick(1, 2, 3, 4, 5) for _ in range(self.pick(1, 2, 2, 3))]
        if is_empty:
            self.shape[random.integers(len(self.shape))] = 0
        self.rank = len(self.shape)

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def axis(self):
        return self.pick(*range(-self.rank, self.rank))

    def axes(self):
        return self.pick(None, self.axis(), (self.axis(),), tuple(range(self.rank)))

    def flag(self):
        return self.pick(False, True)

    def array(self, shape=None, dtype=None, *, special=False):
        dtype = np.dtype(dtype or self.dtype)
        pool = [0, 1] if dtype.kind == "b" else [*range(0 if dtype.kind == "u" else -3, 6)]
        pool += [0.5, -0.75, 2.5, *[np.nan, np.inf, -np.inf] * special] * (dtype.kind == "f")
        return np.array(self.random.choice(pool, self.shape if shape is None else shape), dtype)

    def positions(self, shape, count):
        return self.random.integers(0, max(count, 1), shape)

    def matrices(self):
        n = self.pick(1, 2, 3)
        noise = self.random.uniform(-1, 1, (*self.shape[:-1], n, n))
        return (noise + 3 * np.eye(n)[::-1]).astype(self.pick(*FLOATS))

    def signal(self):
        return self.array(dtype=self.pick(*FLOATS))


def keywords(d, function):
    """Values for those keywords that mean the same in every function."""
    options = {
        "keepdims": d.flag(),
        "descending": d.flag(),
        "include_initial": d.flag(),
        "correction": d.pick(0, 1),
        "k": d.pick(-1, 0, 2),
        "offset": d.pick(-1, 0, 2),
        "norm": d.pick("backward", "ortho", "forward"),
        "side": d.pick("left", "right"),
        "indexing": d.pick("xy", "ij"),
        "endpoint": d.flag(),
    }
    parameters = inspect.signature(function).parameters
    if "axis" in parameters:
        is_several = "tuple" in str(parameters["axis"].annotation)
        options["axis"] = d.axes() if is_several else d.axis()
    return {name: option for name, option in options.items() if name in parameters}


def plain(*arrays, **more):
    return lambda f, xp, given, *xs: f(*xs, **given | more), *arrays


def unsigned(matrices, **more):
    """The signs of the vectors in a decomposition are arbitrary."""

    def call(f, xp, given, x):
        found = f(x, **more)
        return (
            [abs(getattr(found, key)) for key in found._fields]
            if isinstance(found, tuple)
            else found
        )

    return call, matrices


def to_complex(xp, x):
    y = xp.astype(x, xp.complex64 if x.dtype == xp.float32 else xp.complex128)
    return y + 1j * xp.flip(y)


def case(name, d):
    """A function of the tested function, its namespace, keywords and arrays; then the arrays."""
    x, axis = d.array(), d.axis()
    vector = d.array([min(d.shape)])
    match name.removeprefix("linalg."):
        case "zeros" | "ones" | "empty":
            return lambda f, xp, k, x: f(x.shape, dtype=x.dtype, device=x.device), x
        case "full":
            return lambda f, xp, k, x: f((2, *x.shape), x.shape[0]), x
        case "full_like":
            return lambda f, xp, k, x: f(x, True if d.dtype == "bool" else 3), x
        case "arange":
            return lambda f, xp, k, x: (f(x.shape[0]), f(-1, x.size, 0.5, dtype=xp.float32)), x
        case "eye":
            return lambda f, xp, k, x: f(x.shape[0], x.shape[-1], **k), x
        case "linspace":
            return lambda f, xp, k, x: f(-1, 2.5, x.shape[0], **k), x
        case "fft.fftfreq" | "fft.rfftfreq":
            return lambda f, xp, k, x: f(x.shape[0] + 1, d=0.5), x
        case "asarray" | "from_dlpack":
            return lambda f, xp, k, x: (f(x, copy=True), f(np.arange(3.0))), x
        case "astype":
            dtype = d.pick("bool", "int32", *FLOATS)
            return lambda f, xp, k, x: f(x, getattr(xp, dtype)), x
        case "meshgrid":
            return plain(vector, d.array([2]))
        case "broadcast_arrays":
            return plain(x, d.array([2, *[1] * d.rank]))
        case "broadcast_shapes":
            return (
                lambda f, xp, k, x, y: xp.ones(f(x.shape, y.shape)),
                x,
                d.array([2, *[1] * d.rank]),
            )
        case "broadcast_to":
            return lambda f, xp, k, x: f(x[..., None], (2, *x.shape, x.shape[0])), x
        case "concat" | "stack":
            return lambda f, xp, k, x, y: f([x, y], **k), x, d.array()
        case "unstack":
            return lambda f, xp, k, x: f(xp.stack([x, x], axis=axis), axis=axis), x
        case "expand_dims":
            return lambda f, xp, k, x: f(x, axis), x
        case "squeeze":
            return lambda f, xp, k, x: f(x[None, ..., None], (0, -1)), x
        case "moveaxis":
            return lambda f, xp, k, x: f(x, axis, -1), x
        case "permute_dims":
            return lambda f, xp, k, x: f(x, (*range(1, d.rank), 0)), x
        case "reshape":
            return lambda f, xp, k, x: (f(x, x.shape[::-1]), f(x, (-1,))), x
        case "repeat":
            counts = d.positions(d.shape[axis], 3)
            return lambda f, xp, k, x, n: (f(x, 2, **k), f(x, n, axis=axis)), x, counts
        case "roll":
            return lambda f, xp, k, x: (f(x, 2, axis=axis), f(x, -7)), x
        case "tile":
            return lambda f, xp, k, x: f(x, (2, x.shape[0])), x
        case "take":
            return plain(x, d.positions(3, d.shape[axis]), axis=axis)
        case "take_along_axis":
            return plain(x, d.positions(d.shape, d.shape[axis]), axis=axis)
        case "where":
            return plain(d.array(dtype="bool"), x, d.array([]))
        case "clip":
            return lambda f, xp, k, x, y: (f(x, 1, 4), f(x, max=y)), x, d.array()
        case "searchsorted":
            return plain(np.sort(vector), x)
        case "diff":
            return lambda f, xp, k, x: f(x, n=2, prepend=x, **k), x
        case "pow" | "bitwise_left_shift" | "bitwise_right_shift":
            return plain(x, abs(d.array()) % 3 if d.dtype != "bool" else x)
        case "matmul":
            return plain(x, d.array([d.shape[-1], 2]))
        case "tensordot":
            return plain(x, d.array([2, d.shape[axis]]), axes=([axis], [1]))
        case "vecdot":
            return plain(x, d.array(), axis=axis % d.rank - d.rank)
        case "outer":
            return plain(vector, d.array([2]))
        case "cross":
            return plain(d.array([*d.shape, 3]), d.array([3]), axis=-1)
        case "det" | "inv" | "slogdet":
            return plain(d.matrices())
        case "cholesky" | "eigvalsh" | "eigh":
            a = d.matrices()
            upper = {"upper": d.flag()} if "cholesky" in name else {}
            return unsigned(a @ a.mT + np.diag(10 * np.arange(a.shape[-1], dtype=a.dtype)), **upper)
        case "qr" | "svd" | "svdvals" | "pinv" | "matrix_rank":
            a = d.matrices()
            return unsigned(a * 3 ** np.arange(a.shape[-1], dtype=a.dtype))
        case "solve":
            a = d.matrices()
            return plain(a, d.array([a.shape[-1], 2], a.dtype))
        case "matrix_power":
            return lambda f, xp, k, x: [f(x, n) for n in (-1, 0, 3)], d.matrices()
        case "matrix_norm" | "vector_norm":
            return plain(x, ord=d.pick(1, np.inf, "fro" if "matrix" in name else 2))
        case "fft.fftshift" | "fft.ifftshift":
            return plain(d.signal(), axes=d.axes())
        case "fft.rfft" | "fft.ihfft":
            return plain(d.signal(), n=d.pick(None, 3, 8))
        case "fft.rfftn":
            return plain(d.signal(), s=(4,), axes=(axis,)) if d.flag() else plain(d.signal())
        case "fft.fftn" | "fft.ifftn" | "fft.irfftn":
            longest = {"s": (5,), "axes": (int(np.argmax(d.shape)),)}
            more = d.pick({}, longest) if max(d.shape) else {}
            return lambda f, xp, k, x: f(to_complex(xp, x), **k, **more), d.signal()
        case "fft.fft" | "fft.ifft" | "fft.irfft" | "fft.hfft":
            n = d.pick(None, 3, 8) if x.size else None  # On no bins, NumPy reads unset memory.
            return lambda f, xp, k, x: f(to_complex(xp, x), n=n, **k), d.signal()
        case "real" | "imag" | "conj":
            return lambda f, xp, k, x: f(to_complex(xp, x)), d.signal()
    is_binary = "x2" in inspect.signature(attrgetter(name)(strict)).parameters
    second = [d.array(d.pick(d.shape, d.shape[1:], []), special=True)] * is_binary
    return plain(d.array(special=True), *second)


def results(xp, name, call, given, arrays):
    found = call(attrgetter(name)(xp), xp, given, *arrays)
    for x in found if isinstance(found, list | tuple) else [found]:
        if name.startswith("empty"):
            x = xp.zeros_like(x)
        yield from (xp.real(x), xp.imag(x)) if xp.isdtype(x.dtype, "complex floating") else (x,)


def example(name, random, is_empty):
    """A call that the standard allows, and its results."""
    for _ in range(200):
        d = Draw(random, is_empty)
        call, *arrays = case(name, d)
        given = keywords(d, attrgetter(name)(strict))
        try:
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("ignore")
                found = results(strict, name, call, given, map(strict.asarray, arrays))
                return call, given, arrays, [np.from_dlpack(x) for x in found]
        except (TypeError, ValueError, IndexError):
            continue
    pytest.fail("no valid call was drawn")


@pytest.mark.parametrize("name", [name for name in NAMES if name not in QUESTIONS])
def test_a_function_agrees_with_the_standard(name):
    random = np.random.default_rng(crc32(name.encode()))
    for style, is_empty in ROUNDS:
        call, given, arrays, expected = example(name, random, is_empty)
        if name == "unique_values":  # The standard leaves their order open.
            expected = [np.sort(expected[0])]

        def function(*values, call=call, given=given):
            return values[0].graph._draft.trace(
                list, [results(mk.xp, name, call, given, values)], {}
            )

        # A transform's rounding error is relative to its largest bin, in NumPy too.
        scale = max(abs(x).max(initial=1) for x in expected) if name.startswith("fft.") else 1
        assert_model_gives(expected, function, arrays, style=style, scale=scale)


def test_questions_about_types():
    names = list(strict.__array_namespace_info__().dtypes())
    assert set(mk.xp.__array_namespace_info__().dtypes()) == set(names)

    def answers(xp, a, b):
        first, second = getattr(xp, a), getattr(xp, b)
        kinds = ["bool", "integral", "numeric", ("real floating", "signed integer"), second]
        info = xp.iinfo(first) if "int" in a else xp.finfo(xp.float32 if a == "bool" else first)
        common = xp.result_type(first, second)
        yield [name for name in names if getattr(xp, name) == common]
        yield xp.can_cast(first, second), [xp.isdtype(first, kind) for kind in kinds]
        yield info.bits, info.min, info.max, getattr(info, "eps", None)

    compared = 0
    for a in names:
        for b in names:
            try:
                expected = list(answers(strict, a, b))
            except TypeError:  # The standard does not say what they promote to.
                continue
            assert list(answers(mk.xp, a, b)) == expected
            compared += 1
    assert compared > 60


@pytest.mark.parametrize("name", NAMES)
def test_a_function_takes_the_standards_keywords(name):
    """NumPy's compiled functions may have no signature, so this asks what implements them."""
    ours = attrgetter(name)(mk.xp)
    if vars(mk.xp._functions).get(ours.__name__) is not ours:  # It only passes the call on.
        found = registration(inspect.getclosurevars(ours).nonlocals["function"], [])
        ours = found.implementation
    taken = inspect.signature(ours).parameters
    standard = inspect.signature(attrgetter(name)(strict)).parameters.values()
    wanted = {p.name for p in standard if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    is_open = any(p.kind is p.VAR_KEYWORD for p in taken.values())
    assert is_open or wanted <= {*taken, "device"}


def test_the_stubs_are_fresh():
    for path, text in STUB["stubs"]().items():
        stored = path.read_text(encoding="utf-8")
        assert declared(stored) == declared(text)
        if (
            f"array-api-strict {strict.__version__} " in stored
        ):  # Its annotations differ by version.
            assert stored == text


def declared(stub):
    return re.findall(r"^(?:def |from .* import )?(\w+)", stub, re.MULTILINE)


def test_the_table_in_the_manual_is_fresh():
    assert TOOL["table"]() in TOOL["PAGE"].read_text(encoding="utf-8")
