"""What a verification found."""

from __future__ import annotations

import html
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from modelkit.engine.watch import NodeEvent
from modelkit.errors import RunError, VerificationError, printable
from modelkit.model import Model
from modelkit.protos.nodes import describe_node
from modelkit.protos.types import type_of
from modelkit.verification.isolate import reproducer, values_read

Cause = Literal["fault", "drift", "optimization", "nonfinite"]

_PRE = '<pre style="white-space:pre-wrap">'
_EXPLANATIONS = {
    "fault": "The node differs when run alone on the same inputs.",
    "drift": "The node agrees when run alone on the same inputs: this is drift that has built up.",
    "optimization": "The difference appears when the optimized graph includes this node.",
}


class CannotRunError(VerificationError, RunError):
    """One of the two sides cannot load or run the model, so nothing was compared."""


class Found(Exception):
    """Raised by a watcher to end a run early."""


@dataclass(frozen=True)
class Mismatch:
    """How two values differ. `index`, `ours` and `theirs` are of the worst element, if any."""

    name: str
    message: str
    index: tuple[int, ...] | None = None
    ours: Any = None
    theirs: Any = None


@dataclass(frozen=True)
class Culprit:
    """The node at which something first goes wrong."""

    value: str
    operator: str
    node: str
    """The node as messages name it."""
    path: tuple[str, ...]
    """The subgraphs and function calls around the node, outermost first."""
    outer_value: str
    """A value of the main graph that the node makes, or that the node around it does."""
    inputs: dict[str, str]
    """The type of each value that the node reads."""
    cause: Cause
    detail: str
    reproducer: Model = field(repr=False)
    mismatch: Mismatch | None = None

    @classmethod
    def at(
        cls, model: Model, event: NodeEvent, value: str, cause: Cause, what: str | Mismatch
    ) -> Culprit:
        return cls(
            value,
            event.node.op_type,
            describe_node(event.node),
            tuple(map(str, event.path)),
            next(filter(None, event.path[0].node.output)) if event.path else value,
            {name: str(type_of(item)) for name, item in values_read(event).items()},
            cause,
            what if isinstance(what, str) else what.message,
            reproducer(model, event, value),
            None if isinstance(what, str) else what,
        )

    def __str__(self) -> str:
        title = "First NaN or infinity" if self.cause == "nonfinite" else "First divergence"
        lines = [f"{title}: '{self.value}', made by {self.node}"]
        lines += (f"  in {frame}" for frame in reversed(self.path))
        lines += (f"  reading {name}: {type}" for name, type in self.inputs.items())
        lines.append(f"  {self.detail}")
        if self.cause in _EXPLANATIONS:
            lines.append(f"  {_EXPLANATIONS[self.cause]}")
        return "\n".join(map(printable, lines))

    def to_dict(self) -> dict[str, Any]:
        keys = ("value", "operator", "node", "path", "inputs", "cause", "detail")
        worst = asdict(self.mismatch) if self.mismatch else {}
        return {key: getattr(self, key) for key in keys} | {
            key: worst.get(key) for key in ("index", "ours", "theirs")
        }


@dataclass(repr=False)
class Report:
    """The outcome of `verify` or `verify_trace`. Printing it tells the whole story."""

    against: str
    model: Model | None = None
    trials: int = 0
    """How many sets of inputs were run. The first that fails is the last."""
    compared: int = 0
    """How many elements were compared by value. NaNs do not count."""
    largest_difference: float = 0.0
    failure: str = ""
    """Why this is not a pass."""
    mismatches: list[Mismatch] = field(default_factory=list)
    inputs: dict[str, Any] = field(default_factory=dict)
    """The feeds of the last trial."""
    divergence: Culprit | None = None
    nonfinite: Culprit | None = None
    random_outputs: list[str] = field(default_factory=list)
    only_when_optimized: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not self.failure

    @property
    def first_divergence(self) -> str | None:
        """The name of the first value that differs, where that can be known."""
        return self.divergence.value if self.divergence else None

    @property
    def first_nonfinite(self) -> str | None:
        """The name of the first value to get a NaN or infinity, when an output has one."""
        return self.nonfinite.value if self.nonfinite else None

    @property
    def culprit(self) -> Culprit | None:
        return self.divergence or self.nonfinite

    @property
    def reproducer(self) -> Model | None:
        """The node at fault as a model, whose input defaults are the values that it was given."""
        return self.culprit.reproducer if self.culprit else None

    def note(self, text: str) -> None:
        if text and text not in self.notes:
            self.notes.append(text)

    def failed(self, why: str, kind: type[VerificationError] = VerificationError) -> Exception:
        """The error to raise for this report."""
        self.failure = why
        return kind(str(self), self)

    def to_dict(self) -> dict[str, Any]:
        keys = ("passed", "against", "failure", "trials", "compared", "largest_difference")
        more = ("first_divergence", "first_nonfinite", "random_outputs", "only_when_optimized")
        return {key: getattr(self, key) for key in (*keys, *more, "notes")} | {
            "mismatches": list(map(asdict, self.mismatches)),
            "divergence": self.divergence and self.divergence.to_dict(),
            "nonfinite": self.nonfinite and self.nonfinite.to_dict(),
        }

    def __str__(self) -> str:
        lines = (self.failure or self._verdict()).split("\n")
        lines += (f"  {mismatch.name}: {mismatch.message}" for mismatch in self.mismatches[:20])
        if len(self.mismatches) > 20:
            lines.append(f"  and {len(self.mismatches) - 20} more")
        for culprit in filter(None, (self.divergence, self.nonfinite)):
            lines += str(culprit).split("\n")
        return "\n".join(map(printable, [*lines, *(f"Note: {note}." for note in self.notes)]))

    def __repr__(self) -> str:
        outcome = "passed" if self.passed else "failed"
        where = f" at {self.first_divergence!r}" if self.divergence else ""
        return f"<Report: {outcome} against {self.against}{where}>"

    def _repr_html_(self) -> str:
        headline, _, rest = str(self).partition("\n")
        colour = "#1a7f37" if self.passed else "#cf222e"
        parts = [f"<strong>{html.escape(headline)}</strong>"]
        if rest:
            parts.append(f"{_PRE}{html.escape(rest)}</pre>")
        if self.reproducer:
            text = html.escape(str(self.reproducer))
            parts.append(f"<details><summary>Reproducer</summary>{_PRE}{text}</pre></details>")
        style = f"border-left:4px solid {colour};padding-left:1em"
        return f'<div style="{style}">{"".join(parts)}</div>'

    def _verdict(self) -> str:
        trials = f"{self.trials} trial{'s' * (self.trials != 1)}"
        if not self.compared:
            return f"The model agrees with {self.against} in {trials}, by type and shape only."
        elements = f"{self.compared:,} element{'s' * (self.compared != 1)}"
        return (
            f"The model agrees with {self.against} in {trials}: {elements}, "
            f"largest difference {self.largest_difference:.2g}."
        )


def spell_index(index: Iterable[Any]) -> str:
    return f"[{', '.join(map(str, index))}]"


def spell_names(names: Iterable[str]) -> str:
    return ", ".join(f"'{name}'" for name in names)
