import json
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from modelkit.cli import main
from tests.support.verifying import CHAIN


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, operator in (("erf", "Erf"), ("tanh", "Tanh"), ("odd", "Nonesuch")):
        Path(f"{name}.onnxtxt").write_text(CHAIN.replace("Erf", operator))

    def run(*arguments):
        with pytest.raises(SystemExit) as caught:
            main(arguments)
        out, err = capsys.readouterr()
        return SimpleNamespace(status=caught.value.code, out=out, err=err)

    return run


def test_the_profile_shows_the_worst_rows_first(cli):
    arguments = "verify", "tanh.onnxtxt", "--against", "erf.onnxtxt", "--profile"
    result = cli(*arguments, "--plot", "error.svg")
    first = result.out.partition("Own error")[2].splitlines()[1]
    assert result.status == 1 and "Tanh       b  <- the error grows most here" in first
    assert "Grows most at b" in Path("error.svg").read_text()
    record = json.loads(cli(*arguments, "--json").out)
    assert record["amplifier"] == "b" and [row["name"] for row in record["profile"]] == [*"abcy"]


def test_onnxruntime_takes_settings(cli):
    option = "--option=optimized_model_filepath=" + str(Path("o.onnx").absolute())
    result = cli("verify", "erf.onnxtxt", "--against", "erf.onnxtxt", "--on=onnxruntime", option)
    assert result.status == 0 and Path("o.onnx").exists()


def test_shrink_against_a_peer(cli):
    result = cli("shrink", "odd.onnxtxt")
    assert result.status == 0 and "b = Nonesuch(a)" in result.out and "Mul" not in result.out
    assert result.err == "Shrunk from 4 nodes to 1 node.\n"


def test_shrink_keeps_the_exit_status_of_a_command(cli):
    program = "import sys; text = open(sys.argv[1], 'rb').read()\n"
    program += "sys.exit(3 if b'Erf' in text else 4)"
    command = shlex.join([sys.executable, "-S", "-c", program])
    assert cli("shrink", "erf.onnxtxt", "--command", command, "-o", "small.onnxtxt").status == 0
    assert "{\n  b = Erf(a)\n}\n" in Path("small.onnxtxt").read_text()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("shrink", "does not fail"),
        ("shrink --against tanh.onnxtxt", "onnxruntime or reference"),
        ("shrink --command no-such-program", "no-such-program"),
        ("shrink --command x --against reference", "not both"),
        ("shrink -o erf.onnxtxt", "would overwrite"),
        ("verify --plot error.txt", ".png, .svg or .pdf"),
        ("verify --provider Abacus", "no provider 'Abacus'"),
        ("verify --against reference --timeout 5", "are for onnxruntime"),
    ],
)
def test_misuse(cli, arguments, words):
    result = cli(*arguments.split(), "erf.onnxtxt")
    assert result.status == 2 and words in result.err
