"""Child processes end with their command, and a killed one teaches nothing."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import modelkit as mk
from modelkit.ort import check
from modelkit.ort.process import shared_process

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def eventually(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "Z"
    except OSError:
        return True


@pytest.mark.parametrize("ending", ["SIGTERM", "SIGKILL", "timeout"])
def test_a_command_ends_with_all_that_it_started(tmp_path, ending):
    (tmp_path / "m.onnxtxt").write_text("g (float x) => (float y) { y = Neg(x) }")
    (tmp_path / "hang.sh").write_text("sleep 600 &\necho $! >> pids\nwait\n")
    command = [sys.executable, "-m", "modelkit", "shrink", "m.onnxtxt", "--command", "sh hang.sh"]
    command += ["--timeout", "0.5" if ending == "timeout" else "600"]
    pids, environment = tmp_path / "pids", os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE) as parent:
        eventually(lambda: pids.exists() and pids.read_text())
        if ending != "timeout":
            parent.send_signal(getattr(signal, ending))
    eventually(lambda: all(map(has_ended, pids.read_text().split())))
    assert ending == "SIGKILL" or not list(tmp_path.glob("modelkit-*"))


@pytest.mark.parametrize("kills", [1, 2])
def test_a_killed_onnxruntime_is_not_remembered_as_a_refusal(monkeypatch, kills):
    left = [None] * kills

    def doomed():
        process = shared_process()
        if left:
            left.pop()
            process._child.kill()
        return process

    def trace():
        return mk.trace(mk.op.Relu, mk.float32[kills, 77], target="onnxruntime")

    monkeypatch.setattr(check, "shared_process", doomed)
    if kills == 2:
        with pytest.raises(mk.BuildError, match="SIGKILL"):
            trace()
    trace()
