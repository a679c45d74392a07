"""The `modelkit` command."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Annotated

import onnx
import typer

from modelkit.cli import converting, exporting, inspecting, running, text_files
from modelkit.cli.terminal import guarded, prepare_streams, say, unwinding_on_signals

_COMMANDS: dict[str, Callable[..., None]] = {
    "check": inspecting.check,
    "print": exporting.print_,
    "fmt": text_files.fmt,
    "test": text_files.test,
    "run": running.run,
    "verify": running.verify,
    "shrink": running.shrink,
    "convert": converting.convert,
    "simplify": converting.simplify,
    "extract": converting.extract,
    "diff": inspecting.diff,
    "info": inspecting.info,
    "draw": exporting.draw,
    "to-python": exporting.to_python,
}

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _name, _command in _COMMANDS.items():
    app.command(_name)(guarded(_command))


@guarded
def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import distributions

        versions = (found.version for found in distributions(name="onnx-modelkit"))
        say(f"modelkit {next(versions, 'from source')} (onnx {onnx.__version__})")
        raise typer.Exit


@app.callback()
def _modelkit(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    """Check, run, verify and convert ONNX models.

    A path of - is standard input or output. The exit status is 0 for success, 1 for a finding
    and 2 for misuse.
    """


def main(arguments: Sequence[str] | None = None) -> None:
    prepare_streams()
    with unwinding_on_signals():
        app(arguments, prog_name="modelkit")
