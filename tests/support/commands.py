"""Running a command in this process."""

import contextlib
import io

import pytest

from modelkit.cli import main


def modelkit(*arguments):
    """The exit status, and all that was written."""
    stream = io.TextIOWrapper(io.BytesIO(), "utf-8", newline="", write_through=True)
    redirected = contextlib.redirect_stdout(stream), contextlib.redirect_stderr(stream)
    with redirected[0], redirected[1], pytest.raises(SystemExit) as caught:
        main(list(map(str, arguments)))
    return caught.value.code, stream.buffer.getvalue().decode()


SAVED_AS = {
    "plain": lambda text: text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: "\ufeff" + text,
    "unended": lambda text: text.rstrip("\n"),
    "all": lambda text: "\ufeff" + text.rstrip("\n").replace("\n", "\r\n"),
}
"""The ways in which editors save a text."""
