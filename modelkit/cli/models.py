"""Models and documents, from and to paths or the standard streams.

Every command writes in one way. Before the work, `refuse_overwriting` compares each output with
all that the command reads. Then `write_model`, `write_document` or, for other bytes,
`storage.atomic.writing` replaces the file in one step.
"""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from modelkit.cli.terminal import UsageError, emit, tell
from modelkit.model import Model, as_stored, comments_of, from_bundle
from modelkit.storage.atomic import own_data, writing
from modelkit.storage.files import is_stream, with_line_ends_of
from modelkit.storage.formats import BINARY, encode, named_format
from modelkit.storage.load import data_locations, load, load_bytes
from modelkit.text.printer import model_chunks

STREAM = "-"


def read_model(path: str, *, needs_weights: bool = True) -> Model:
    """Without `needs_weights`, a data file that cannot be read is only worth a note."""
    if path == STREAM:
        return from_bundle(*load_bytes(read_stdin(), label(path)))
    return from_bundle(*load(path, on_bad_data=None if needs_weights else _note))


def _note(error: Exception) -> None:
    tell(f"note: going on without {error}", "yellow")


def read_stdin() -> bytes:
    if sys.stdin is None or sys.stdin.closed:
        raise UsageError("standard input can be read only once")
    with sys.stdin:
        return sys.stdin.buffer.read()


def label(path: str) -> str:
    return "<stdin>" if path == STREAM else path


def write_model(
    model: Model, path: str, *, binary: bool = False, external_data: bool | None = None
) -> None:
    """A file has the format of its suffix. Standard output gets text, unless `binary`."""
    if path != STREAM:
        model.save(path, external_data=external_data)
    elif external_data:
        raise UsageError("external data needs a file to be written beside")
    elif not binary:
        emit(model_chunks(model.bundle, comments_of(model)))
    elif sys.stdout.isatty():
        raise UsageError("a binary model cannot be written to a terminal")
    else:
        sys.stdout.buffer.writelines(encode(as_stored(model), BINARY))


def write_document(chunks: Iterable[str], path: str) -> None:
    """Write text as UTF-8. A file is replaced in one step, once all of it is written."""
    if path == STREAM:
        emit(chunks)
    else:
        encoded = (chunk.encode("utf-8", "backslashreplace") for chunk in chunks)
        with writing(path) as file:
            file.writelines(with_line_ends_of(Path(path), encoded))


def choose_destination(
    argument: str | None, option: str, source: str, *, in_place: bool = False
) -> str:
    """Where to write. A second path replaces no other file, since `*.onnx` gives one too."""
    if argument is not None and option != STREAM:
        raise UsageError("give the output once, as an argument or with --output")
    output = option if argument is None else argument
    refuse_overwriting(output, source, in_place=in_place)
    is_second = argument not in (None, STREAM, source)
    if is_second and os.path.isfile(output) and not is_stream(Path(output)):
        raise UsageError(f"{output} exists; to replace it, write -o {output}")
    return output


def refuse_overwriting(output: str, *sources: str, in_place: bool = False) -> None:
    """Refuse an output that would destroy one of `sources`, or a data file of one.

    With `in_place`, naming a source as the output is how the user asks to replace it.
    """
    if output == STREAM or not os.path.isfile(output):
        return
    real = Path(os.path.realpath(output))
    lost = [real, *(real.with_name(name) for name in own_data(real))]
    for source in sources:
        if in_place and os.path.realpath(source) == str(real):
            continue
        data = [Path(source).parent / name for name in data_locations(Path(source))]
        if any(_is_same_file(file, source) for file in lost):
            raise UsageError(f"the output would overwrite {label(source)}")
        for file in data:
            if any(_is_same_file(other, str(file)) for other in lost):
                raise UsageError(f"the output would overwrite {file}, the data of {source}")


def refuse_same_output(*outputs: str | None) -> None:
    """Refuse to write two results to one file."""
    files = Counter(os.path.realpath(path) for path in outputs if path and path != STREAM)
    for file, count in files.items():
        if count > 1 and not is_stream(Path(file)):
            raise UsageError(f"two outputs would go to {file}")


def refuse_model_suffix(output: str, instead: str) -> None:
    """Refuse to write what is no model under a name that says it is one."""
    if named_format(Path(output)):
        raise UsageError(f"{output} would not load as a model; {instead}")


def _is_same_file(file: Path, source: str) -> bool:
    try:
        status = os.fstat(sys.stdin.fileno()) if source == STREAM else os.stat(source)
        return os.path.samestat(file.stat(), status)
    except (OSError, ValueError, AttributeError):  # It is missing, or standard input is no file.
        return False
