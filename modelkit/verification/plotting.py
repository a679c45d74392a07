"""A profile as a plot of error against depth."""

from __future__ import annotations

import io
import math
from collections.abc import Sequence
from pathlib import Path

from modelkit.errors import BuildValueError, printable
from modelkit.extras import import_extra
from modelkit.verification.report import ProfileRow

_FORMATS = ("png", "svg", "pdf")


def format_of(path: str) -> str:
    """The format that a file's name asks for. This fails early if a plot could not be made."""
    import_extra("matplotlib", "plotting")
    if (format := Path(path).suffix.lower().removeprefix(".")) not in _FORMATS:
        raise BuildValueError(f"a plot is .png, .svg or .pdf, so it cannot be written to {path}")
    return format


def plot(rows: Sequence[ProfileRow], amplifier: str | None, format: str) -> bytes:
    from matplotlib.figure import Figure

    figure = Figure((9, 4), layout="constrained")
    axes = figure.add_subplot(yscale="log", ylabel="Relative error")
    axes.set_xlabel("Values, in the order of a run")
    # A logarithmic axis has no place for an exact value, or for an overflow.
    ceiling = max([1.0, *(row.error for row in rows if row.error < math.inf)])
    for field, label, style in (("error", "As built up", ".-"), ("own_error", "Node alone", ".")):
        errors = (getattr(row, field) for row in rows)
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
