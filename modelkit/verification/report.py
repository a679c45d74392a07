"""What a verification found, in words and as a plot."""

from __future__ import annotations

import html
import io
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from onnx import NodeProto

from modelkit.engine.steps import NodeEvent
from modelkit.errors import BuildValueError, RunError, VerificationError, plural, printable
from modelkit.extras import import_extra
from modelkit.model import Model, origins_of
from modelkit.protos.nodes import describe_node
from modelkit.protos.origins import Line, format_lines
from modelkit.protos.types import type_of
from modelkit.verification.isolate import reproducer, values_read

Cause = Literal["fault", "overflow", "saturation", "rounding", "drift", "optimization", "nonfinite"]

_PRE = '<pre style="white-space:pre-wrap">'
_EXPLANATIONS = {
    "fault": "The node differs when run alone on the same inputs.",
    "overflow": "This is an overflow: the result is too large for its type.",
    "saturation": "onnxruntime saturates sums of uint8 * int8 on this processor, which lacks VNNI. "
    "Weights of uint8, or of 7 bits, avoid that.",
    "rounding": "This is one quantization step, taken the other way at a rounding boundary.",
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

    def because(self, reason: str) -> Mismatch:
        """The same, with a reason if there is one."""
        return replace(self, message=f"{self.message}; {reason}") if reason else self


class ProfileRow(NamedTuple):
    """The error of one value: the length of its difference, over the length of the peer's value.

    Attributes:
        name: The value's name in the model.
        operator: That of the node that makes it.
        error: The error as it has built up.
        own_error: The error of the node alone, when both sides give it the same inputs.
    """

    name: str
    operator: str
    error: float
    own_error: float


class Amplifier(NamedTuple):
    """The node at which the error that reaches the outputs grows most."""

    row: ProfileRow
    node: str
    before: float
    final: float

    @classmethod
    def at(cls, node: NodeProto, row: ProfileRow, before: float, final: float) -> Amplifier:
        return cls(row, describe_node(node), before, final)

    def __str__(self) -> str:
        return (
            printable(f"The error grows most at '{self.row.name}', made by {self.node}")
            + f"\n  from {self.before:.2g} to {self.row.error:.2g}, relative to the values; "
            f"{self.final:.2g} reaches the outputs"
        )


Measurement = tuple[list[ProfileRow], Amplifier | None]


@dataclass(frozen=True)
class Culprit:
    """The node at which something first goes wrong.

    Attributes:
        value: The name of the value that is wrong.
        operator: The node's operator.
        cause: `"fault"`, `"overflow"`, `"saturation"`, `"rounding"`, `"drift"`, `"optimization"`
            or `"nonfinite"`.
        detail: How the value is wrong.
        reproducer: The node alone, with the values that it read as defaults.
        lines: The node's line of source, then those of the nodes around it, as far as they are
            known. Each has a `file`, a `number` and a `text`.
    """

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
    lines: tuple[Line, ...] = ()

    @classmethod
    def at(
        cls, model: Model, event: NodeEvent, value: str, cause: Cause, what: str | Mismatch
    ) -> Culprit:
        way = [(frame.node, frame.attribute) for frame in event.path]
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
            tuple(origins_of(model).along(way, event.node)),
        )

    def __str__(self) -> str:
        title = "First NaN or infinity" if self.cause == "nonfinite" else "First divergence"
        lines = [f"{title}: '{self.value}', made by {self.node}"]
        lines += (f"  in {frame}" for frame in reversed(self.path))
        lines += (f"  reading {name}: {type}" for name, type in self.inputs.items())
        lines.append(f"  {self.detail}")
        if self.cause in _EXPLANATIONS:
            lines.append(f"  {_EXPLANATIONS[self.cause]}")
        return "\n".join(map(printable, lines)) + format_lines(self.lines)

    def to_dict(self) -> dict[str, Any]:
        keys = ("value", "operator", "node", "path", "inputs", "cause", "detail")
        worst = asdict(self.mismatch) if self.mismatch else {}
        record = {key: getattr(self, key) for key in keys}
        record |= {key: worst.get(key) for key in ("index", "ours", "theirs")}
        return record | {"lines": [line._asdict() for line in self.lines]}


@dataclass(repr=False)
class Report:
    """The outcome of `verify` or `verify_trace`. Printing it tells the whole story.

    Example:
        >>> model = mk.parse("g (float[N] x) => (float[N] y) { t = Tanh(x)  y = Neg(t) }")
        >>> report = mk.verify(model, against=model)
        >>> report.passed, [row.name for row in report.profile]
        (True, ['t', 'y'])
    """

    against: str
    model: Model | None = None
    trials: int = 0
    """How many sets of inputs were run. The first that fails is the last."""
    probes: int = 0
    """How many variations of generated inputs were run as well."""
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
    _differs: bool = False
    """Whether both sides ran, and gave other results."""
    # Slow work, which waits until it is asked for.
    _measure: Callable[[], Measurement] | None = field(default=None, init=False, compare=False)
    _reproduce: Callable[[], Model | None] | None = field(default=None, init=False, compare=False)

    @property
    def passed(self) -> bool:
        """Whether the two sides agree, in at least one element that was compared."""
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
        """The node of the first divergence, or else that of the first NaN or infinity."""
        return self.divergence or self.nonfinite

    @property
    def profile(self) -> list[ProfileRow]:
        """A row for each value of the main graph that both sides have, in the order of a run.

        It is of the last trial, and is made when first asked for.
        """
        return self._measurement[0]

    @property
    def amplifier(self) -> str | None:
        """The name of the value where the error that reaches the outputs grows most, or None."""
        found = self._measurement[1]
        return found.row.name if found else None

    @cached_property
    def reproducer(self) -> Model | None:
        """A small model that fails in the same way, with its inputs as defaults.

        It is the node at fault or, where that agrees alone, the few nodes that do not.
        """
        if self._reproduce:
            return self._reproduce()
        return self.culprit.reproducer if self.culprit else None

    @cached_property
    def _measurement(self) -> Measurement:
        return self._measure() if self._measure else ([], None)

    @property
    def _leading_amplifier(self) -> Amplifier | None:
        """It explains a difference for which no node is at fault."""
        is_blameless = self.divergence and self.divergence.cause in ("drift", "rounding")
        return self._measurement[1] if is_blameless else None

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds what has been worked out, and not the means to work out more."""
        return vars(self) | {"_measure": None, "_reproduce": None}

    def note(self, text: str) -> None:
        """Add a remark, once."""
        if text and text not in self.notes:
            self.notes.append(text)

    def failed(self, why: str, kind: type[VerificationError] = VerificationError) -> Exception:
        """The error to raise for this report."""
        self.failure = why
        return kind(str(self), self)

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data, without the feeds, the profile and the reproducer."""
        keys = ("passed", "against", "failure", "trials", "compared", "largest_difference")
        more = ("first_divergence", "first_nonfinite", "random_outputs", "only_when_optimized")
        return {key: getattr(self, key) for key in (*keys, *more, "probes", "notes")} | {
            "mismatches": list(map(asdict, self.mismatches)),
            "divergence": self.divergence and self.divergence.to_dict(),
            "amplifier": self.amplifier if self.divergence else None,
            "nonfinite": self.nonfinite and self.nonfinite.to_dict(),
        }

    def __str__(self) -> str:
        lines = (self.failure or self._verdict()).split("\n")
        for mismatch in self.mismatches[:20]:
            lines.append(f"  {mismatch.name}: {mismatch.message}")
            if not self.divergence:
                lines += (f"    at {line}" for line in self._lines_of(mismatch.name))
        if len(self.mismatches) > 20:
            lines.append(f"  and {len(self.mismatches) - 20} more")
        if amplifier := self._leading_amplifier:
            lines += f"{amplifier}{format_lines(self._lines_of(amplifier.row.name))}".split("\n")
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
        if self.culprit:
            text = html.escape(str(self.culprit.reproducer))
            parts.append(f"<details><summary>The node</summary>{_PRE}{text}</pre></details>")
        style = f"border-left:4px solid {colour};padding-left:1em"
        return f'<div style="{style}">{"".join(parts)}</div>'

    def _lines_of(self, value: str) -> list[Line]:
        return origins_of(self.model).of_value(value) if self.model else []

    def _verdict(self) -> str:
        trials = plural(self.trials, "trial")
        if not self.compared:
            return f"The model agrees with {self.against} in {trials}, by type and shape only."
        elements = "1 element" if self.compared == 1 else f"{self.compared:,} elements"
        return (
            f"The model agrees with {self.against} in {trials}: {elements}, "
            f"largest difference {self.largest_difference:.2g}."
        ) + (f" So it does in {plural(self.probes, 'probe')}." if self.probes else "")


def format_index(index: Iterable[Any]) -> str:
    return f"[{', '.join(map(str, index))}]"


def format_names(names: Iterable[str]) -> str:
    return ", ".join(f"'{name}'" for name in names)


# A profile as a plot of error against depth.

_FORMATS = ("png", "svg", "pdf")


def plot_format_of(path: str) -> str:
    """The format that a file's name asks for. This fails early if a plot could not be made."""
    import_extra("matplotlib", "plotting")
    if (format := Path(path).suffix.lower().removeprefix(".")) not in _FORMATS:
        raise BuildValueError(f"a plot is .png, .svg or .pdf, so it cannot be written to {path}")
    return format


def plot_profile(rows: Sequence[ProfileRow], amplifier: str | None, format: str) -> bytes:
    from matplotlib.figure import Figure

    figure = Figure((9, 4), layout="constrained")
    axes = figure.add_subplot(yscale="log", ylabel="Relative error")
    axes.set_xlabel("Values, in the order of a run")
    # A logarithmic axis has no place for an exact value, or for an overflow.
    ceiling = max([1.0, *(row.error for row in rows if row.error < math.inf)])
    for key, label, style in (("error", "As built up", ".-"), ("own_error", "Node alone", ".")):
        errors = (getattr(row, key) for row in rows)
        points = {place: min(error, ceiling) for place, error in enumerate(errors) if error}
        axes.plot(list(points), list(points.values()), style, label=label, ms=3, lw=0.7)
    for place, row in enumerate(rows):
        if row.name == amplifier:
            name = printable(row.name).replace("$", r"\$")
            axes.axvline(place, color="red", lw=0.7, zorder=0, label=f"Grows most at {name}")
    figure.legend(loc="outside upper left", ncols=3, frameon=False)
    file = io.BytesIO()
    figure.savefig(file, format=format)
    return file.getvalue()
