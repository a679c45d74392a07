"""`modelkit shrink`"""

from __future__ import annotations

import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Annotated

from typer import Option

from modelkit.cli import options
from modelkit.cli.models import label, read_model, refuse_overwriting, write_model
from modelkit.cli.terminal import UsageError, progress, tell
from modelkit.cli.values import files_named, read_feeds
from modelkit.cli.verify import Providers, SessionOptions, Timeout, runtime_settings
from modelkit.errors import plural
from modelkit.model import Model
from modelkit.processes import Child
from modelkit.protos.walk import all_nodes
from modelkit.verification.runtime import PATIENCE
from modelkit.verification.shrink import shrink as shrink_model


def shrink(
    path: options.ModelPath,
    files: options.InputFiles = None,
    against: Annotated[
        str | None,
        Option(metavar="PEER", help="onnxruntime (the default) or reference.", show_default=False),
    ] = None,
    command: Annotated[
        str | None,
        Option(
            metavar="PROGRAM",
            help="In place of a peer: a command that fails on the model. It is given each "
            "candidate's path, at {} or else at the end, and must exit with the same status.",
        ),
    ] = None,
    inputs: options.Inputs = None,
    output: options.Destination = "-",
    provider: Providers = None,
    option: SessionOptions = None,
    timeout: Timeout = None,
) -> None:
    """Cut a failing model down to a few nodes that still fail."""
    if command is not None and against is not None:
        raise UsageError("give --against or --command, not both")
    if against not in (None, "onnxruntime", "reference"):
        raise UsageError(f"--against is onnxruntime or reference, not {against}")
    peer = against or "onnxruntime"
    if command is not None and (provider or option):
        raise UsageError("--provider and --option are for onnxruntime, but a command was given")
    test = None if command is None else _Command(command, timeout or PATIENCE)
    fails = test or runtime_settings(provider, option, timeout, peer) or peer
    entries = [*(files or ()), *(inputs or ())]
    refuse_overwriting(output, path, *files_named(entries))
    model = read_model(path)
    feeds = read_feeds(entries, model) if entries else None
    with progress(f"Shrinking {label(path)}") as update:
        small = shrink_model(
            model,
            fails,
            inputs=feeds,
            progress=lambda found: update(f"Shrinking {label(path)}: {_nodes(found)}"),
        )
    write_model(small, output)
    tell(f"Shrunk from {_nodes(model)} to {_nodes(small)}.")


class _Command:
    """A test that holds when a program fails as it first did. A hang is a failure too."""

    def __init__(self, command: str, timeout: float) -> None:
        try:
            self._words = shlex.split(command)
        except ValueError as error:
            raise UsageError(f"--command cannot be read: {error}") from None
        if not self._words:
            raise UsageError("--command is empty")
        if not any("{}" in word for word in self._words):
            self._words.append("{}")
        self._timeout = timeout
        self._failure: int | str = 0

    def __call__(self, model: Model) -> bool:
        with tempfile.TemporaryDirectory(prefix="modelkit-") as folder:
            model.save(path := Path(folder, "model.onnx"))
            status = self._status([word.replace("{}", str(path)) for word in self._words])
        self._failure = self._failure or status
        return bool(status) and status == self._failure

    def _status(self, words: list[str]) -> int | str:
        nowhere = subprocess.DEVNULL
        with Child(words, stdin=nowhere, stdout=nowhere, stderr=nowhere) as child:
            try:
                return child.wait(self._timeout)
            except subprocess.TimeoutExpired:
                return "hung"


def _nodes(model: Model) -> str:
    return plural(sum(1 for _ in all_nodes(model.bundle.proto)), "node")
