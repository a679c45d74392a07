"""The error of every value, and which of it reaches the outputs."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import filterfalse
from typing import Any

import numpy as np
from onnx import NodeProto

from modelkit.engine.watch import NodeEvent
from modelkit.protos.elements import kind_of
from modelkit.protos.walk import sorted_nodes, used_names
from modelkit.verification.compare import TOLERANCES, relative_error
from modelkit.verification.quantization import is_one_step_off, quantizes, step_of
from modelkit.verification.report import Amplifier, Cause, Mismatch, ProfileRow
from modelkit.verification.verdict import Case

_DILUTION = 10
"""An error may seem this many times smaller for a while, beside a few large elements."""


@dataclass
class Difference:
    """How a value is out of tolerance."""

    mismatch: Mismatch
    cause: Cause
    is_slight: bool = False
    """A few elements are out, while the value as a whole is as exact as its type allows."""


class Profile:
    """Takes each value of the main graph with its counterparts, and keeps only figures.

    If the case has outputs that differ, it also keeps how each value is out of tolerance.
    """

    def __init__(self, case: Case) -> None:
        self._case = case
        self._sizes: dict[str, int] = {}
        self.rows: dict[str, ProfileRow] = {}
        self.built_up: dict[str, Difference] = {}
        self.alone: dict[str, Difference] = {}
        self.counterparts: dict[str, str] = {}
        self.parameters: set[str] = set()
        """Constants whose error counts as their readers' own, since only there does it show how
        much it matters: half precision makes an epsilon thousands of times larger, to no effect."""

    def add(self, event: NodeEvent, name: str, ours: Any, theirs: Any, alone: Any) -> None:
        """`alone` is what the peer makes of our inputs to the node."""
        if self._case.chance(name):
            return
        errors = relative_error(ours, theirs), relative_error(ours, alone)
        self.rows[name] = ProfileRow(name, event.node.op_type, *errors)
        self._sizes[name] = getattr(ours, "size", 0)
        if not self._case.outputs:
            return
        for found, other, error in zip(
            (self.built_up, self.alone), (theirs, alone), errors, strict=True
        ):
            if error and (difference := self._judge(event.node, name, ours, other, error)):
                found[name] = difference

    def reach(self) -> dict[str, float]:
        """For each value, the most error that may last all the way from it to an output."""
        reach = dict.fromkeys(self._outputs(), 1.0)
        for node in reversed(self._nodes()):
            for name in node.output:
                reach[name] = min(reach.get(name, 0.0), _DILUTION * self._error(name, 1.0))
            most = max((reach[name] for name in node.output), default=0.0)
            size = max((self._sizes.get(name, 0) for name in node.output), default=0)
            shown = max((self._error(name, 1.0) for name in node.output), default=0.0)
            for name in used_names(node):
                # A mean near zero is all error, but adds only what shows where it is broadcast.
                passed = min(most, shown) if self._sizes.get(name, size) < size else most
                reach[name] = max(reach.get(name, 0.0), passed)
        return reach

    def output_error(self) -> float:
        return max((self._error(name, 0.0) for name in self._outputs()), default=0.0)

    def amplifier(self) -> Amplifier | None:
        reach, final = self.reach(), self.output_error()
        carried: dict[str, float] = {}
        # Growth counts from what other nodes add as well, and not from far below the outputs'.
        rows = (row for row in self.rows.values() if row.name not in self.parameters)
        added = sorted(min(row.own_error, reach[row.name], final) for row in rows)
        least = max([*added[-2:-1], final / 1000])
        found, most = None, 0.0
        for node in self._nodes() if final else ():
            before = max((carried.get(name, 0.0) for name in used_names(node)), default=0.0)
            for name in filterfalse(self.parameters.__contains__, node.output):
                # An error that only comes back to an earlier level has not grown.
                carried[name] = max(before, min(self._error(name, 0.0), reach[name]))
                # Of two like factors, that which makes the larger error counts for more.
                growth = carried[name] / max(before, least) * carried[name] ** 0.5
                if growth > most and carried[name] > before:
                    found, most = Amplifier.at(node, self.rows[name], before, final), growth
        return found

    def _nodes(self) -> list[NodeProto]:
        return list(sorted_nodes(self._case.model.bundle.proto.graph.node))

    def _outputs(self) -> list[str]:
        return self._case.outputs or list(self._case.model.outputs)

    def _error(self, name: str, unknown: float) -> float:
        """Beyond 100%, one error is as bad as another."""
        return min(self.rows[name].error, 1.0) if name in self.rows else unknown

    def _judge(
        self, node: NodeProto, name: str, ours: Any, theirs: Any, error: float
    ) -> Difference | None:
        case = self._case
        precision = case.precision(name, self.counterparts.get(name))
        found = case.differ(name, ours, theirs, precision)
        if found is None or not isinstance(ours, np.ndarray):
            return Difference(found, "fault") if found else None
        if is_one_step_off(ours, theirs, step_of(node, ours, case.grids)):
            return Difference(found, "rounding")
        coarse = precision._replace(is_quantized=True)
        if quantizes(node) and not case.differ(name, ours, theirs, coarse):
            return Difference(found, "rounding")
        types = (precision.narrowest, ours.dtype.name) if kind_of(ours.dtype) in "fc" else ()
        rtol = max((TOLERANCES[type][0] for type in types if type in TOLERANCES), default=0.0)
        return Difference(found, "fault", error < rtol)
