"""The model that a Python file makes. Each gets a process, with its own modules and streams."""

from __future__ import annotations

import os
import pickle
import runpy
import subprocess
import sys
import traceback
from pathlib import Path
from tempfile import TemporaryDirectory

from modelkit.errors import BuildTypeError, ModelkitError
from modelkit.model import Model, as_model, as_stored, comments_of, from_bundle, origins_of
from modelkit.processes import Child, describe_ending
from modelkit.protos.origins import Origins


def run_script(path: Path, variable: str) -> tuple[Model, str]:
    """The model in a variable of a file, and what the file printed."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    with TemporaryDirectory(prefix="modelkit-") as folder:
        result, printed = Path(folder, "result"), Path(folder, "printed")
        command = [sys.executable, "-P", "-m", __name__, str(path), variable, str(result)]
        with (
            open(printed, "wb") as stream,
            Child(command, stdin=subprocess.DEVNULL, stdout=stream, env=environment) as child,
        ):
            status = child.wait()
        if status or not result.exists():
            raise ModelkitError(f"{path} ended its process ({describe_ending(status)})")
        outcome = pickle.loads(result.read_bytes())
        if isinstance(outcome, str):
            raise ModelkitError(outcome)
        text = printed.read_text("utf-8", "replace")
    model, lines = outcome
    bundle = as_stored(model)
    return from_bundle(bundle, None, comments_of(model), Origins(bundle.proto, lines.copy)), text


def _outcome(path: str, variable: str) -> object:
    """Run a file as `python` would, except that it is not `__main__`. A failure gives a message."""
    sys.argv = [path]
    sys.path.insert(0, os.path.dirname(os.path.abspath(path)))
    try:
        names = runpy.run_path(path)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        place = "".join([f":{frame.lineno}" for frame in frames if frame.filename == path][-1:])
        return f"{path}{place} raised {type(error).__name__}: {error}"
    value = names.get(variable)
    try:
        model = as_model(None if isinstance(value, str | os.PathLike) else value)  # type: ignore[arg-type]
    except BuildTypeError:
        return (
            f"{path} leaves no model in {variable!r}; name the variable as in {Path(path).name}:net"
        )
    return model, origins_of(model).lines()


if __name__ == "__main__":
    _path, _variable, _result = sys.argv[1:]
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    Path(_result).write_bytes(pickle.dumps(_outcome(_path, _variable)))
