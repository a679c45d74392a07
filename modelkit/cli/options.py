"""The arguments that several commands share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Annotated, TypeVar

from typer import Argument, Option

from modelkit.cli.terminal import UsageError

_T = TypeVar("_T")

ModelPath = Annotated[str, Argument(metavar="MODEL", help="A model, or - for standard input.")]
Destination = Annotated[
    str, Option("--output", "-o", metavar="FILE", help="Where to write; - is standard output.")
]
Target = Annotated[
    str | None, Argument(metavar="OUTPUT", help="As --output, for a new file.", show_default=False)
]
Binary = Annotated[bool, Option("--binary", help="Write .onnx to standard output, not text.")]
ExternalData = Annotated[
    bool | None,
    Option(
        help="Whether weights go in a file beside the model. By default they do near 2 GB.",
        show_default=False,
    ),
]
AsJson = Annotated[bool, Option("--json", help="Write JSON, for scripts.")]
InputFiles = Annotated[
    list[str] | None,
    Argument(metavar="INPUT", help="The same as --input.", show_default=False),
]
Inputs = Annotated[
    list[str] | None,
    Option(
        "--input",
        "--inputs",
        "-i",
        metavar="[NAME=]FILE",
        help="Inputs, from .npy, .npz, .json, .pb or a test_data_set folder. "
        "With none, they are generated.",
    ),
]
Dims = Annotated[
    list[str] | None,
    Option("--dim", metavar="NAME=SIZE", help="The size of a dimension of generated inputs."),
]
Ranges = Annotated[
    list[str] | None,
    Option("--range", metavar="NAME=LOW:HIGH", help="The range of a generated input."),
]
Seed = Annotated[int, Option(min=0, help="The seed for generated inputs.")]
MaxTrips = Annotated[int, Option(min=0, help="Stop a Loop that goes past this many trips.")]


def parse_dims(entries: Sequence[str] | None) -> dict[str, list[int]]:
    def sizes(text: str) -> list[int]:
        return [int(size) for size in text.split(",")]

    return parse_pairs(entries, sizes, "--dim N=4")


def parse_ranges(entries: Sequence[str] | None) -> dict[str, tuple[float, float]]:
    def ends(text: str) -> tuple[float, float]:
        low, high = text.replace(",", ":").split(":")
        return float(low), float(high)

    return parse_pairs(entries, ends, "--range x=0:1")


def parse_pairs(
    entries: Sequence[str] | None, convert: Callable[[str], _T], example: str
) -> dict[str, _T]:
    pairs: dict[str, _T] = {}
    for entry in entries or ():
        name, _, text = entry.rpartition("=")
        if name in pairs:
            raise UsageError(f"{example.split()[0]} is given twice for {name}")
        try:
            pairs[name] = convert(text if name and text else "")
        except ValueError:
            raise UsageError(f"expected something like {example}, not {entry!r}") from None
    return pairs
