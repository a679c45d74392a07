"""What shows only in a process of its own: pipes, signals, terminals and locales."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

import modelkit as mk
from tests.support.verifying import CHAIN, ENDLESS

COMMAND = [sys.executable, "-m", "modelkit"]
PIPE = subprocess.PIPE

posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and terminals")


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "un été.onnx"
    mk.parse(CHAIN).rename({"y": "名\x1b[2J[red]"}).save(path)
    return path


@posix
@pytest.mark.parametrize("command", ["print", "check", "run"])
def test_a_closed_pipe_is_quiet(command, path):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, command, path], stdout=writer, stderr=PIPE, timeout=100)
    os.close(writer)
    assert done.returncode == 141
    assert b"Traceback" not in done.stderr and b"Broken" not in done.stderr


@posix
def test_ctrl_c_stops_an_endless_loop(tmp_path):
    started = tmp_path / "x.json"
    os.mkfifo(started)
    (tmp_path / "m.onnxtxt").write_text(ENDLESS)
    with subprocess.Popen(
        [*COMMAND, "run", tmp_path / "m.onnxtxt", started],
        stderr=PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            started.write_text("1.0")
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.3)
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=100)[1] == b"" and process.returncode == 130
        finally:
            process.kill()


@posix
@pytest.mark.parametrize("command", ["print", "run"])
def test_a_terminal_gets_colour_but_not_a_models_escapes(command, path):
    ours, theirs = os.openpty()
    environment = {**os.environ, "TERM": "xterm", "NO_COLOR": ""}
    with subprocess.Popen([*COMMAND, command, path], stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while data := os.read(ours, 4096):
                shown += data
    os.close(ours)
    assert b"\x1b[3" in shown and b"[2J[red]" in shown and b"\x1b[2J" not in shown


def test_text_is_utf8_whatever_the_locale(path):
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    printed, info = (
        subprocess.run([*COMMAND, command, path], capture_output=True, env=environment, check=True)
        for command in ("print", "info")
    )
    assert printed.stdout.decode() == mk.load(path).to_text() and b"\\u540d" in info.stdout
