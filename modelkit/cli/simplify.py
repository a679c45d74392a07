"""`modelkit simplify`"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Annotated
from warnings import catch_warnings

from typer import Exit, Option

from modelkit.cli import options
from modelkit.cli.models import (
    STREAM,
    choose_destination,
    label,
    read_model,
    refuse_overwriting,
    write_model,
)
from modelkit.cli.terminal import FINDING, progress, tell
from modelkit.cli.values import files_named, read_feeds
from modelkit.errors import VerificationError, printable
from modelkit.model import Model
from modelkit.passes.simplify import MAX_GROWTH
from modelkit.protos.walk import all_nodes, all_tensors
from modelkit.protos.weights import data_size
from modelkit.verification.verify import verify as verify_model


def simplify(
    path: options.ModelPath,
    target: options.Target = None,
    output: options.Destination = STREAM,
    verify: Annotated[
        bool, Option(help="Whether to run both models first, and write only if they agree.")
    ] = True,
    inputs: options.Inputs = None,
    dim: options.Dims = None,
    range: options.Ranges = None,
    seed: options.Seed = 0,
    max_growth: Annotated[
        int, Option(min=0, metavar="BYTES", help="The most that folding one node may add.")
    ] = MAX_GROWTH,
    external_data: options.ExternalData = None,
    binary: options.Binary = False,
) -> None:
    """Fold constants and remove needless nodes, keeping the results.

    The counts of operators before and after go to standard error. The inputs, dimensions and
    ranges are for verifying only.
    """
    from modelkit.passes.simplify.simplify import simplify as simplify_model

    destination = choose_destination(target, output, path, in_place=True)
    refuse_overwriting(destination, *files_named(inputs or []))
    sizes, ranges = options.parse_dims(dim), options.parse_ranges(range)
    model = read_model(path)
    feeds = [read_feeds(inputs, model)] if inputs else None
    with progress(f"Simplifying {label(path)}") as update, catch_warnings(record=True) as notes:
        small = simplify_model(model, max_growth=max_growth, progress=update)
    for note in dict.fromkeys(str(note.message) for note in notes):
        tell(f"note: {note}", "yellow")
    tell("\n".join(_table(model, small)))
    if verify:
        try:
            with progress("Verifying") as update:
                report = verify_model(
                    small,
                    model,
                    inputs=feeds,
                    dims=sizes,
                    ranges=ranges,
                    seed=seed,
                    progress=update,
                )
        except VerificationError as error:
            tell(str(error), "red")
            tell("The simplified model was not written; --no-verify writes it all the same.")
            raise Exit(FINDING) from None
        tell(str(report), "green")
    write_model(small, destination, binary=binary, external_data=external_data)


def _table(*models: Model) -> Iterator[str]:
    protos = [model.bundle.proto for model in models]
    before, after = (Counter(printable(node.op_type) for node in all_nodes(p)) for p in protos)
    rows = [(name, before[name], after[name]) for name in sorted(before | after)]
    rows.append(("All nodes", before.total(), after.total()))
    old, new = (sum(map(data_size, all_tensors(proto))) for proto in protos)
    rows.append(("Bytes of constants", old, new))
    cells = [("Operator", "Before", "After"), *((n, f"{a:,}", f"{b:,}") for n, a, b in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for name, first, second in cells:
        yield f"{name:{widths[0]}}  {first:>{widths[1]}}  {second:>{widths[2]}}"
