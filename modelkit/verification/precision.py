"""How exact a model's values can be: narrow and quantized types, and their noise."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from onnx import NodeProto, TensorProto

from modelkit.engine.session import Session, run_altered
from modelkit.infer.check import infer_facts
from modelkit.infer.facts import tensor_in
from modelkit.model import Model
from modelkit.ops.traits import traits_of
from modelkit.protos.elements import DTYPES, Array, bit_width, kind_of
from modelkit.protos.functions import called_functions, function_table
from modelkit.protos.walk import all_nodes, sorted_nodes, subgraphs, used_names
from modelkit.protos.weights import read
from modelkit.verification.isolate import varying_values

# What quantized values stand for, and the differences that are peculiar to them.

ONE_STEP = "that is one quantization step, as at a rounding boundary"

_MOST_AT_BOUNDARIES = 1 / 4  # An average of four integers is a tie that often.


class Grid(NamedTuple):
    """The real numbers that the levels of a quantized value stand for."""

    scale: float
    zero_point: float

    def reals(self, levels: Array) -> Array:
        return np.asarray((levels.astype(np.float32) - self.zero_point) * self.scale)

    def levels(self, reals: Array, dtype: np.dtype[Any]) -> Array:
        exact = reals.astype(np.float32) / self.scale + self.zero_point
        if kind_of(dtype) == "f":
            return np.asarray(exact, dtype)
        limits = ml_dtypes.iinfo(dtype)
        return np.asarray(np.clip(np.rint(exact), limits.min, limits.max), dtype)


def quantizes(node: NodeProto) -> bool:
    """Whether a node rounds what it computes to a few levels, if only on the inside."""
    if node.op_type == "MatMulNBits":
        return any(a.name == "accuracy_level" and a.i == 4 for a in node.attribute)
    return traits_of(node.domain, node.op_type).quantizes


def dequantizes(node: NodeProto) -> bool:
    return traits_of(node.domain, node.op_type).dequantizes


def grids_of(model: Model) -> dict[str, Grid]:
    """The grid of each quantized value in the main graph that has a single, constant one."""
    graph, weights = model.bundle.proto.graph, model.bundle.weights
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute and node.attribute[0].HasField("t"):
            stored[node.output[0]] = node.attribute[0].t
    grids: dict[str, Grid] = {}
    for node in graph.node:
        if not node.op_type.startswith(("Q", "DequantizeLinear")):
            continue
        # These operators all take a value, then its scale, then its zero point.
        names = [*node.input, ""]
        if node.op_type == "QuantizeLinear":
            names[0] = node.output[0]
        for name, *pair in zip(names, names[1:], names[2:], strict=False):
            tensors = [stored.get(part) for part in pair if part]
            if name in stored or not pair[0] or not all(t and set(t.dims) <= {1} for t in tensors):
                continue
            scale, *zero = (read(tensor, weights) for tensor in tensors if tensor)
            if kind_of(scale.dtype) == "f" and scale.item():
                grids.setdefault(name, Grid(scale.item(), float(zero[0].item()) if zero else 0))
    for node in reversed(graph.node):  # A MaxPool or a Reshape takes levels, and keeps their grid.
        keeps = node.op_type == "MaxPool" or traits_of(node.domain, node.op_type).rearranges
        if keeps and node.output[0] in grids and node.input[0] not in stored:
            grids.setdefault(node.input[0], grids[node.output[0]])
    return grids


def step_of(node: NodeProto, value: Any, grids: dict[str, Grid]) -> float | None:
    """The distance between two levels of a node's output, if it is quantized."""
    if node.op_type == "DequantizeLinear" and node.input[0] in grids:
        return abs(grids[node.input[0]].scale)
    is_integer = isinstance(value, np.ndarray) and kind_of(value.dtype) in "iu"
    return 1 if is_integer and quantizes(node) else None


def is_one_step_off(ours: Any, theirs: Any, step: float | None) -> bool:
    """Whether a few elements are one level apart, and the rest equal."""
    if not (step and isinstance(theirs, np.ndarray) and ours.shape == theirs.shape):
        return False
    steps = np.abs(ours.astype(np.float64) - theirs.astype(np.float64)) / step
    off = steps[~(steps < 0.1)]
    is_few = 0 < off.size <= max(3, steps.size * _MOST_AT_BOUNDARIES)
    return is_few and bool((np.abs(off - 1) < 0.1).all())


# How exact a model's values can be: the narrow types on the way, and the noise of rounding.

QUANTIZED = "quantized"
"""Stands among the names of types for any of 8 bits or fewer."""

_FINE = {TensorProto.INT16, TensorProto.UINT16}
_JITTER = {"float64": 1e-14, "float32": 1e-6, "float16": 1e-3, "bfloat16": 8e-3}
_JITTERED_PAIRS = 2


class Narrowing(NamedTuple):
    """The names of the float types on the way to a value."""

    computed: frozenset[str] = frozenset()
    stored: frozenset[str] = frozenset()
    """Those of inputs and weights, which two runs of one model read alike."""


def narrowings(model: Model) -> dict[str, Narrowing]:
    """For each value of the main graph."""
    proto = model.bundle.proto
    functions, facts = function_table(proto.functions), infer_facts(proto)
    elements = {k: t.element for k, fact in facts.items() if (t := tensor_in(fact.type))}
    found = {k: Narrowing(stored=frozenset(_float_names(code))) for k, code in elements.items()}
    varying = varying_values(model)
    for node in sorted_nodes(proto.graph.node):
        reads = [] if traits_of(node.domain, node.op_type).reads_shape else used_names(node)
        before = [found.get(name, Narrowing()) for name in reads]
        computed = frozenset[str]().union(*(narrowing.computed for narrowing in before))
        stored = frozenset[str]().union(*(narrowing.stored for narrowing in before))
        inner = [part for graph in subgraphs(node) for part in all_nodes(graph)]
        inner += (p for f in called_functions(functions, [node, *inner]) for p in all_nodes(f))
        own = {name for output in node.output for name in _float_names(elements.get(output, 0))}
        casts = (a.i for part in inner for a in part.attribute if a.name == "to")
        own.update(name for code in casts for name in _float_names(code))
        if any(map(quantizes, [node, *inner])):
            is_fine = elements.get(node.output[0]) in _FINE
            own.add("float16" if is_fine else QUANTIZED)
        elif any(map(dequantizes, [node, *inner])) and _FINE.isdisjoint(map(elements.get, reads)):
            stored |= {QUANTIZED}
        if varying.isdisjoint(node.output):
            result = Narrowing(computed, stored | own)
        else:
            result = Narrowing(computed | own, stored)
        found.update(dict.fromkeys(node.output, result))
    return found


def _float_names(element: int) -> Iterator[str]:
    if element in DTYPES and kind_of(DTYPES[element]) == "f":
        yield DTYPES[element].name if bit_width(element) > 8 else QUANTIZED


def disturbed_runs(session: Session, feeds: Mapping[str, Any]) -> list[list[Any]]:
    """The outputs of runs in which the last bits of all that may be rounded are disturbed.

    They tell a small result, which is as exact as any, from what is left when large terms cancel.
    Each run has an opposite, so that a value beside a threshold crosses it in one of the two.
    """
    runs = []
    for seed, sign in product(range(_JITTERED_PAIRS), (1, -1)):
        jitter = partial(_jittered, np.random.default_rng(seed), sign)
        runs.append(run_altered(session, feeds, jitter))
    return runs


def _jittered(random: np.random.Generator, sign: int, node: NodeProto, value: Any) -> Any:
    size = _JITTER.get(value.dtype.name) if isinstance(value, np.ndarray) else None
    traits = traits_of(node.domain, node.op_type)
    if not size or traits.rearranges or traits.selects:
        return value
    limits, wide = ml_dtypes.finfo(value.dtype), value.astype(np.float64)
    spread = size * np.abs(wide) + float(limits.smallest_subnormal)
    if not traits.bounded:  # A number of few digits, such as a size or a half, was not rounded.
        spread = np.where(np.ldexp(np.frexp(wide)[0], limits.nmant // 2) % 1, spread, 0)
    if traits.near_one:
        spread += min(size, _JITTER["float32"] / 10)
    steps = random.uniform(0.5, 1, value.shape) * random.choice([sign, -sign], value.shape)
    return np.where(np.isfinite(wide), wide + spread * steps, wide).astype(value.dtype)
