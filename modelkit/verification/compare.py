"""Whether two values are the same, how they differ, and which are random."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import IntEnum
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from onnx import FunctionProto, GraphProto, NodeProto, TensorProto

from modelkit.errors import BuildValueError, ModelkitError
from modelkit.model import Model
from modelkit.ops.traits import draws, traits_of
from modelkit.protos.arrays import as_array
from modelkit.protos.elements import Array, kind_of
from modelkit.protos.functions import FunctionKey, bind_attributes, callee_key, function_key
from modelkit.protos.tensors import decode_text
from modelkit.protos.types import type_of
from modelkit.protos.walk import Body, all_nodes, sorted_nodes, subgraphs, used_names
from modelkit.protos.weights import read
from modelkit.verification.report import Mismatch, format_index

# Which values depend on random operators, and so cannot be compared by value.


class Chance(IntEnum):
    """How much of a value is left to chance."""

    NONE = 0
    VALUES = 1
    SHAPE = 2


_Known = Mapping[str, Chance | None]
"""None marks a scalar that is known to be zero, and so turns a Dropout off."""


class Randomness:
    """What is random in a model, for one set of feeds."""

    def __init__(self, model: Model, feeds: Mapping[str, Any]) -> None:
        proto, self._weights = model.bundle
        self._opset = model.opsets.get("", 1)
        self._functions = {function_key(function): function for function in proto.functions}
        self._calls: dict[tuple[FunctionKey, object], list[Chance | None]] = {}
        self._inner: dict[str, Chance] = {}
        self._outer: _Known = {}
        if any(traits_of(n.domain, n.op_type).may_be_random for n in all_nodes(proto)):
            fed = {name: None if _is_zero(value) else Chance.NONE for name, value in feeds.items()}
            self._outer = self._follow(proto.graph, fed, {})

    def of(self, name: str, *, is_nested: bool = False) -> Chance:
        return (self._inner if is_nested else self._outer).get(name) or Chance.NONE

    def _follow(self, body: Body, given: _Known, outer: _Known) -> _Known:
        tensors = body.initializer if isinstance(body, GraphProto) else ()
        known = {**outer, **{t.name: self._constant(t) for t in tensors}, **given}
        for node in sorted_nodes(body.node):
            known.update(zip(node.output, self._outputs(node, known), strict=False))
            known.pop("", None)
        return known

    def _enter(self, body: Body, given: Sequence[Chance | None], outer: _Known) -> list[Any]:
        """What is known of the outputs of a subgraph or function."""
        inputs, outputs = (
            [value if isinstance(value, str) else value.name for value in side]
            for side in (body.input, body.output)
        )
        known = self._follow(body, dict(zip(inputs, given, strict=False)), outer)
        for name, chance in known.items():
            if chance:
                self._inner[name] = max(chance, self._inner.get(name, chance))
        return [known.get(name, Chance.NONE) for name in outputs]

    def _outputs(self, node: NodeProto, known: _Known) -> Sequence[Chance | None]:
        given = [known.get(name, Chance.NONE) for name in node.input]
        if function := self._functions.get(callee_key(node)):
            return self._call(node, function, given)
        if graphs := subgraphs(node):
            scope = {name: known[name] for name in used_names(node) if name in known}
            return self._control(node, graphs, [c or Chance.NONE for c in given], scope)
        if node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("t"):
            return [self._constant(node.attribute[0].t)]
        if node.op_type == "Identity":
            return given
        chance = max(filter(None, given), default=Chance.NONE)
        traits = traits_of(node.domain, node.op_type)
        if traits.reads_shape:
            chance = Chance.VALUES if chance == Chance.SHAPE else Chance.NONE
        elif draws(node, self._opset, [0 if chance is None else ... for chance in given]):
            chance = max(chance, Chance.VALUES)
        elif any(given[i] for i in traits.sized_by if i < len(given)):
            chance = Chance.SHAPE
        return [chance] * len(node.output)

    def _call(self, node: NodeProto, function: FunctionProto, given: list[Any]) -> list[Any]:
        key = callee_key(node), (*given, *(a.SerializeToString() for a in node.attribute))
        if key not in self._calls:
            self._calls[key] = self._enter(bind_attributes(function, node.attribute), given, {})
        return self._calls[key]

    def _control(
        self, node: NodeProto, graphs: list[GraphProto], given: list[Chance], scope: _Known
    ) -> list[Chance]:
        anything = [Chance.SHAPE] * len(node.output)
        if node.op_type == "If":
            branches = zip(*(self._enter(graph, [], scope) for graph in graphs), strict=False)
            chances = [max(filter(None, pair), default=Chance.NONE) for pair in branches]
            return anything if given[0] else chances
        # A Loop's body gives its condition and state back to itself; so does a Scan's its state.
        skipped = int(node.op_type == "Loop")
        scanned = next((a.i for a in node.attribute if a.name == "num_scan_inputs"), len(given))
        carried = len(given) - 1 if skipped else len(given) - scanned
        given = given[len(given) - len(graphs[0].input) :]  # Scan-8 starts with the lengths.
        while True:
            made = [chance or Chance.NONE for chance in self._enter(graphs[0], given, scope)]
            fed_back = [Chance.NONE] * skipped + made[:carried] + [Chance.NONE] * len(given)
            merged = list(map(max, given, fed_back))
            if merged == given:
                state = given[2 * skipped : skipped + carried]
                return anything if any(given[: 2 * skipped]) else state + made[carried:]
            given = merged

    def _constant(self, tensor: TensorProto) -> Chance | None:
        is_zero = math.prod(tensor.dims) == 1 and _is_zero(read(tensor, self._weights))
        return None if is_zero else Chance.NONE


def _is_zero(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.size == 1 and not value.item()


# Whether two values are the same, and if not, how they differ.

TOLERANCES = {
    "float64": (1e-8, 1e-10),
    "complex128": (1e-8, 1e-10),
    "float32": (1e-4, 1e-5),
    "complex64": (1e-4, 1e-5),
    "float16": (1e-2, 5e-3),
    "bfloat16": (5e-2, 2e-2),
}
"""The default `rtol` and `atol`. Any other type must match exactly."""

COARSEST = 0.035
"""The error that a quantized value may have, and any value as a whole, relative to its size."""


_FILL_GAP = 2**8
"""A mask's fill is so many times all other elements that half precision would lose them."""

_CHUNK = 2**16
_SAMPLE = 2**12


class Precision(NamedTuple):
    """What makes a float less exact than its own type. It widens only the default tolerances."""

    narrowest: str = ""
    """The narrowest of `TOLERANCES` on the way to the value."""
    is_quantized: bool = False
    noise: float = 0.0
    """The error that rounding may leave in it, however small the value is."""


_OWN_TYPE = Precision()


class _Tolerance(NamedTuple):
    rtol: float
    atol: float
    whole: float = math.inf
    """The most that `relative_error` may be."""


class Comparer:
    """Compares our values with a peer's, and keeps count of what it has compared."""

    def __init__(self, rtol: float | None = None, atol: float | None = None) -> None:
        for name, given in (("rtol", rtol), ("atol", atol)):
            if given is not None and not (isinstance(given, Real) and 0 <= given < math.inf):
                raise BuildValueError(f"{name} is a finite number from 0 up, not {given!r}")
        self.rtol, self.atol = rtol, atol
        self.elements = 0
        """Those compared by value, without the NaNs."""
        self.atols: dict[str, float] = {}
        """The largest that each value has had."""
        self.random_elements = 0
        self.nans = 0
        self.largest = 0.0

    def compare(
        self,
        name: str,
        ours: Any,
        theirs: Any,
        chance: Chance = Chance.NONE,
        precision: Precision = _OWN_TYPE,
    ) -> Mismatch | None:
        """How `ours`, a value as the engine gives it, differs from `theirs`; None if it agrees."""
        if isinstance(ours, np.ndarray):
            return self._tensors(name, ours, theirs, chance, precision)
        if isinstance(ours, list) and isinstance(theirs, list | tuple):
            if len(ours) != len(theirs) and chance < Chance.SHAPE:
                return Mismatch(name, f"the length is {len(ours)} against {len(theirs)}")
            pairs = list(enumerate(zip(ours, theirs, strict=False)))
        elif isinstance(ours, dict) and isinstance(theirs, Mapping):
            if unshared := sorted(map(repr, ours.keys() ^ theirs.keys())):
                return Mismatch(name, f"only one side has the key {unshared[0]}")
            pairs = [(key, (as_array(item), theirs[key])) for key, item in ours.items()]
        elif ours is None and theirs is None:
            return None
        else:
            return Mismatch(name, f"it is {_describe(ours)} against {_describe(theirs)}")
        for key, (item, other) in pairs:
            if found := self.compare(name, item, other, chance, precision):
                return replace(found, message=f"in item {key!r}, {found.message}")
        return None

    def _tensors(
        self, name: str, ours: Array, given: Any, chance: Chance, precision: Precision
    ) -> Mismatch | None:
        theirs = _as_tensor(given, ours.dtype)
        if theirs is None:
            return Mismatch(name, f"it is {_describe(ours)} against {_describe(given)}")
        both = f"{_describe(ours)} against {_describe(theirs)}"
        if ours.dtype != theirs.dtype:
            return Mismatch(name, f"the dtype differs: {both}")
        if ours.ndim != theirs.ndim or (ours.shape != theirs.shape and chance < Chance.SHAPE):
            return Mismatch(name, f"the shape differs: {both}")
        if chance:
            nans = int(np.count_nonzero(ours != ours))
            self.random_elements += ours.size - nans
            self.nans += nans
            return None
        with np.errstate(all="ignore"):
            return self._values(name, ours, theirs, precision)

    def _values(
        self, name: str, ours: Array, theirs: Array, precision: Precision
    ) -> Mismatch | None:
        a, b = ours.reshape(-1), theirs.reshape(-1)
        rtol, atol, whole = self._tolerance(b, precision)
        self.atols[name] = max(atol, self.atols.get(name, 0.0))
        count, worst, place = 0, 0.0, 0
        for start in range(0, a.size, _CHUNK):
            excess = self._excess(a[start : start + _CHUNK], b[start : start + _CHUNK], rtol, atol)
            count += int(np.count_nonzero(excess > 0))
            if excess.max() > worst:
                worst, place = float(excess.max()), start + int(excess.argmax())
        if not count:
            # Many small elements may all be wrong, beside a few that set the scale.
            if whole < math.inf and (error := relative_error(a, b)) > whole:
                return Mismatch(name, f"it differs by {error:.1%} as a whole")
            return None
        index = tuple(map(int, np.unravel_index(place, ours.shape)))
        pair = a[place], b[place]
        shown = " against ".join(repr(x) if isinstance(x, str) else str(x) for x in pair)
        message = f"{count:,} of {a.size:,} elements differ, at worst" if index else "it is"
        message += f" {shown}"
        message += f" at {format_index(index)}" if index else ""
        if kind_of(a.dtype) in "fc" and not np.isfinite(pair).all():
            message += " (NaNs and infinities must match)"
        elif rtol or atol:
            message += f" (rtol {rtol:.2g}, atol {atol:.2g})"
        return Mismatch(name, message, index, ours.item(place), theirs.item(place))

    def _tolerance(self, theirs: Array, precision: Precision) -> _Tolerance:
        kind = kind_of(theirs.dtype)
        if kind not in "fc":  # A relative tolerance would let large indices be off by one.
            return _Tolerance(0.0, (self.atol or 0.0) if kind in "iu" else 0.0)
        rtol, atol = own = TOLERANCES.get(theirs.dtype.name, (0.0, 0.0))
        if atol:
            rtol, atol = max(own, TOLERANCES.get(precision.narrowest, own))
        rtol = rtol if self.rtol is None else self.rtol
        if self.atol is not None or not atol:
            return _Tolerance(rtol, self.atol or 0.0)
        # A sum of large terms that comes out near zero is only as exact as the terms.
        sizes = np.abs(_widened(theirs[:: 1 + theirs.size // _SAMPLE]))
        typical, peak = _typical(sizes[np.isfinite(sizes)]), _peak(theirs)
        noise = min(atol, precision.noise)
        atol = max(atol * max(typical, min(peak, 1)), noise)
        atol = max(atol, COARSEST * peak) if precision.is_quantized else atol
        return _Tolerance(rtol, atol, math.inf if noise > COARSEST * peak else COARSEST + rtol)

    def _excess(self, a: Array, b: Array, rtol: float, atol: float) -> Array:
        """By how much each element is out of tolerance."""
        kind = kind_of(a.dtype)
        self.elements += a.size
        if kind in "bO":
            return np.asarray(a != b, float)
        if kind in "iu":  # Subtract before widening, which would round large integers.
            a, b = (x.astype(np.uint64 if kind == "u" else np.int64) for x in (a, b))
            gap = (np.maximum(a, b) - np.minimum(a, b)).view(np.uint64).astype(float)
            self.largest = max(self.largest, float(gap.max()))
            return np.asarray(gap - atol)
        a, b = _widened(a), _widened(b)
        if (widest := float(np.abs(a - b).max())) <= atol:  # The usual case, and false for a NaN.
            self.largest = max(self.largest, widest)
            return np.zeros(1)
        finite, both_nan = np.isfinite(a) & np.isfinite(b), np.isnan(a) & np.isnan(b)
        nans = int(np.count_nonzero(both_nan))
        self.elements -= nans
        self.nans += nans
        gap = np.where(finite, np.abs(a - b), 0)
        self.largest = max(self.largest, float(gap.max()))
        unequal = np.where(both_nan | (a == b), 0, np.inf)
        return np.where(finite, gap - (atol + rtol * np.abs(b)), unequal)


def relative_error(ours: Any, theirs: Any) -> float:
    """The Euclidean length of the difference, over that of `theirs`, whatever the element types.

    It is infinite where shapes or the places of NaNs and infinities differ. Elements that both
    sides mask out are left out, since they would drown the rest.
    """
    if isinstance(ours, dict) and isinstance(theirs, dict) and ours.keys() == theirs.keys():
        ours, theirs = ([as_array(side[key]) for key in ours] for side in (ours, theirs))
    if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        return max(map(relative_error, ours, theirs), default=0.0)
    if not (isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray)):
        return 0.0 if ours is theirs else math.inf
    if ours.shape != theirs.shape:
        return math.inf
    if object in (ours.dtype, theirs.dtype):
        return math.sqrt(np.count_nonzero(ours != theirs) / max(1, ours.size))
    a, b = _widened(ours).reshape(-1), _widened(theirs).reshape(-1)
    if ours.dtype.kind in "iu" and (a == b).all() and (ours != theirs).any():
        return float(np.finfo(np.float64).eps)  # Too little for a float to show, but not none.
    with np.errstate(all="ignore"):
        gap, masked = a - b, _fills(b)
        square, size = float(np.vdot(gap, gap).real), float(np.vdot(b, b).real)
        if not masked.any() and square < math.inf and 1e-20 < size < math.inf:
            return math.sqrt(square / size)
        alike = ~np.isfinite(b) & ((a == b) | (np.isnan(a) & np.isnan(b)))
        masked &= _fills(a)
        refilled = masked & ((a.real < 3 * b.real) | (b.real < 3 * a.real))
        # Large negative elements that differ, and not as two fill values do, are data.
        kept = ~(alike | masked), ~(alike | refilled)
        return max(_scaled_error(a[part], b[part]) for part in kept)


def _fills(array: Array) -> Array:
    """Where elements stand for minus infinity: they are negative, and far beyond all the others."""
    real = array.real
    lowest = real.min(initial=0, where=np.isfinite(real))
    is_far = real < lowest / 2
    rest = np.abs(real).max(initial=0, where=np.isfinite(real) & ~is_far)
    return np.asarray(is_far & (rest * _FILL_GAP < -lowest) & (rest > 0) | np.isneginf(real))


def _scaled_error(a: Array, b: Array) -> float:
    """For elements whose squares may be out of range."""
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        return math.inf
    if not (unit := max(np.abs(a).max(initial=0), np.abs(b).max(initial=0))):
        return 0.0
    a, b = a / unit, b / unit
    return float(np.linalg.norm(a - b) / (np.linalg.norm(b) or np.linalg.norm(a)))


def _peak(array: Array) -> float:
    """The largest size of an element that is finite and no mask's."""
    wide = _widened(array)
    return float(np.abs(wide).max(initial=0, where=np.isfinite(wide) & ~_fills(wide)))


def _typical(sizes: Array) -> float:
    """The median of the distinct sizes, so that a fill value such as -3e38 counts only once."""
    distinct = np.unique(sizes)
    return float(distinct[(distinct.size - 1) // 2]) if distinct.size else 0.0


def _widened(array: Array) -> Array:
    """In a type that NumPy is quick with, and that holds its values."""
    if array.dtype.kind == "c" or array.dtype == np.float32:
        return array
    return array.astype(np.float32 if array.itemsize < 4 else np.float64, copy=False)


def _as_tensor(value: Any, dtype: np.dtype[Any]) -> Array | None:
    """A peer's value as a plain array. A Python scalar has no width, so it takes ours."""
    if isinstance(value, bool | int | float | complex) and not isinstance(value, np.generic):
        own = np.asarray(value)
        is_alike = own.dtype.kind == kind_of(dtype).replace("u", "i")
        try:
            return as_array(value, dtype) if is_alike else own
        except ModelkitError:
            return own
    if not isinstance(value, str | bytes) and not hasattr(value, "__array__"):
        return None
    array = np.asarray(value)
    if array.dtype.kind in "OUST":
        items = array.astype(object).flat
        texts = [decode_text(item) if isinstance(item, bytes) else item for item in items]
        return np.fromiter(texts, object, array.size).reshape(array.shape)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _describe(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic):
        try:
            return str(type_of(value))
        except ModelkitError:
            return f"an array of {value.dtype}"
    return "None" if value is None else f"a {type(value).__name__}"
