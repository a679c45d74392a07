"""Every file in examples/ runs, prints what its last comment shows, and passes mypy."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
EXAMPLES = sorted((ROOT / "examples").glob("*.py"))
LLAMA = ROOT / "examples" / "llama.py"


def marked(path):
    marks = [pytest.mark.download] if "hf_hub_download" in path.read_text() else []
    return pytest.param(path, marks=marks, id=path.stem)


@pytest.mark.parametrize("path", [marked(path) for path in EXAMPLES if path != LLAMA])
def test_an_example_prints_what_it_shows(path, tmp_path):
    shown = re.sub(r"(?m)^# ?", "", path.read_text().split("\n# Output:\n")[1])
    result = subprocess.run([sys.executable, path], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.strip() == shown.strip()


@pytest.mark.download
def test_two_layers_of_the_llama_example():
    """All thirty would take too long."""
    result = subprocess.run([sys.executable, LLAMA, "2"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("as in onnxruntime: True") == 2
    assert re.search(r"layer0 +10% from float\nlogits +2% from float", result.stdout)


def test_mypy_passes_the_examples_and_catches_misspellings(tmp_path):
    wrong = tmp_path / "wrong.py"
    wrong.write_text(
        "import modelkit as mk\n"
        'x = mk.Graph("g").input("x", mk.float32[2])\n'
        "x.Rleu()\n"
        "mk.op.Sofmax(x)\n"
        "(x * 2).Softmax(axs=0)\n"
        "y, keys, values = mk.op.Attention(x, x, x, outputs=3)\n"
        "keys.Tnah()\n"
        "mk.xp.sum(mk.xp.exp(x), axes=0)\n"
        "mk.xp.fft.rfft(x).rael\n"
        "mk.xp.linalg.eig(x)\n"
        "mk.cond(x > 0, lambda: x, lambda: -x).Sgin()\n"
    )
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", wrong, *EXAMPLES]
    if np.lib.NumpyVersion(np.__version__) < "2.3.0":  # Its generic types have no defaults yet.
        command.append("--allow-any-generics")
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    errors = [line for line in report.splitlines() if ": error:" in line]
    words = ["Rleu", "Sofmax", "axs", "Tnah", "axes", "rael", "eig", "Sgin"]
    assert len(errors) == len(words), report
    for error, word in zip(errors, words, strict=True):
        assert word in error


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_no_example_escapes_type_checking(path):
    assert not re.search(r"\bAny\b|type: ignore", path.read_text())
