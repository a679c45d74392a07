"""`modelkit to-python`"""

from __future__ import annotations

from pathlib import Path

import modelkit
from modelkit.cli import options
from modelkit.cli.models import STREAM, read_model, refuse_overwriting, write_document
from modelkit.cli.terminal import UsageError


def to_python(
    path: options.ModelPath, target: options.Target = None, output: options.Destination = STREAM
) -> None:
    """Write Python source that builds a model.

    Large weights go beside the output, in a .npz file of the same name.
    """
    destination = options.one_destination(target, output)
    refuse_overwriting(destination, path)
    if destination != STREAM and (Path(destination).is_dir() or destination.endswith(".npz")):
        raise UsageError(f"cannot write {destination}: name a .py file")
    weights = None if destination == STREAM else Path(destination).with_suffix(".npz")
    write_document([modelkit.to_python(read_model(path), weights=weights)], destination)
