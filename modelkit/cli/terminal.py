"""What all commands share: how they write, how they end, and their common options."""

from __future__ import annotations

import functools
import io
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, ParamSpec, TextIO, TypeVar

import typer
from typer import Argument, Option

from modelkit.engine.steps import NodeError
from modelkit.errors import ModelkitError, ParseError, VerificationError, printable

FINDING, MISUSE = 1, 2
INTERRUPTED, CLOSED_PIPE = 130, 141  # What a shell reports for SIGINT and SIGPIPE.

_P = ParamSpec("_P")


class UsageError(ModelkitError):
    """A command was given arguments or files that it cannot use."""


def guarded(command: Callable[_P, None]) -> Callable[_P, None]:
    """The same command, ending with a message and a status in place of a traceback."""

    @functools.wraps(command)
    def run(*args: _P.args, **kwargs: _P.kwargs) -> None:
        try:
            try:
                command(*args, **kwargs)
            finally:
                sys.stdout.flush()
        except KeyboardInterrupt:
            raise typer.Exit(INTERRUPTED) from None
        except BrokenPipeError:
            _discard_output()
            raise typer.Exit(CLOSED_PIPE) from None
        except (ModelkitError, OSError, MemoryError) as error:
            if not isinstance(error, ModelkitError | MemoryError) and not error.filename:
                _discard_output()
            tell(f"error: {explain(error)}", "red")
            is_finding = isinstance(error, NodeError | VerificationError)
            raise typer.Exit(FINDING if is_finding else MISUSE) from None

    return run


def explain(error: Exception) -> str:
    if isinstance(error, OSError) and not isinstance(error, ModelkitError):
        return f"{error.filename or 'cannot write'}: {error.strerror or error}"
    if isinstance(error, ParseError):
        return "\n".join(problem.message for problem in error.problems)
    return str(error) or "there is not enough memory"


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """End on SIGTERM or SIGHUP as on Ctrl-C, so that temporary files and children go too."""

    def leave(number: int, _: object) -> None:
        raise SystemExit(128 + number)

    is_main = threading.current_thread() is threading.main_thread()
    numbers = [s for s in signal.Signals if is_main and s.name in ("SIGTERM", "SIGHUP")]
    numbers = [s for s in numbers if signal.getsignal(s) == signal.SIG_DFL]  # `nohup` ignores one.
    for number in numbers:
        signal.signal(number, leave)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def prepare_streams() -> None:
    """Neither a closed stream nor a name that the locale cannot spell may end the program."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def say(text: str, colour: str | None = None) -> None:
    """Write a result for a person to read."""
    _write(sys.stdout, text, colour)


def tell(text: str, colour: str | None = None) -> None:
    """Write a remark that is not part of the result."""
    _write(sys.stderr, text, colour)


def emit(chunks: Iterable[str]) -> None:
    """Write a document: exactly and as UTF-8, except that a terminal gets no control characters."""
    sys.stdout.flush()
    for chunk in chunks:
        if sys.stdout.isatty():
            sys.stdout.write(inert(chunk))
        else:
            sys.stdout.buffer.write(chunk.encode("utf-8", "backslashreplace"))


def inert(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def has_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


@contextmanager
def progress(task: str) -> Iterator[Callable[[str], None]]:
    """Show what is under way, if standard error is a terminal. Gives a function to update it."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as display:
        line = display.add_task(printable(task))
        yield lambda text: display.update(line, description=printable(text))


def _write(stream: TextIO, text: str, colour: str | None) -> None:
    """Only the first line is coloured."""
    first, newline, rest = inert(text).partition("\n")
    if colour and has_colour(stream):
        first = typer.style(first, fg=colour)
    print(first + newline + rest, file=stream)


def _discard_output() -> None:
    """Python flushes standard output once more as it exits, and would complain."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


# The arguments that several commands share.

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


def parse_dims(entries: Sequence[str] | None) -> dict[str, list[int | str]]:
    def sizes(text: str) -> list[int | str]:
        return [size if any(map(str.isalpha, size)) else int(size) for size in text.split(",")]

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
