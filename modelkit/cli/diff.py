"""`modelkit diff`"""

from __future__ import annotations

from typing import Annotated

from typer import Argument, Exit

from modelkit.cli import options
from modelkit.cli.models import read_model
from modelkit.cli.terminal import FINDING, say
from modelkit.cli.values import emit_json
from modelkit.export.diff import diff as diff_models


def diff(
    old: Annotated[str, Argument(metavar="OLD", help="A model, or - for standard input.")],
    new: Annotated[str, Argument(metavar="NEW", help="Another.")],
    json: options.AsJson = False,
) -> None:
    """List the differences between two models."""
    differences = diff_models(read_model(old), read_model(new))
    if json:
        emit_json(differences)
    elif differences:
        say("\n".join(differences))
    raise Exit(FINDING if differences else 0)
