import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_scikit_learn_scipy_and_einops_trace_unchanged():
    command = [sys.executable, "-m", "tests.support.libraries"]
    environment = os.environ | {"SCIPY_ARRAY_API": "1"}
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (0, ""), run.stdout + run.stderr
