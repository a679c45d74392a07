"""Natural ways to spell a command, and slips that must not end in a traceback or a bad file."""

import json

import pytest
from typer.testing import CliRunner

import modelkit as mk
from modelkit.cli import app

MODEL = 'g (float[2] xx) => (float[2] y) { t = Relu(xx) "a,b" = Neg(t) y = Abs("a,b") }'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mk.parse(MODEL).save("m.onnx")


def invoke(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


def test_print_takes_its_output_as_an_argument():
    assert invoke("print m.onnx m.onnxtxt").exit_code == 0
    assert mk.diff("m.onnx", "m.onnxtxt") == []


def test_print_does_not_write_text_under_another_formats_suffix(tmp_path):
    result = invoke("print m.onnx -o other.onnx")
    assert (result.exit_code, (tmp_path / "other.onnx").exists()) == (2, False)
    assert "use convert" in result.stderr


@pytest.mark.parametrize(("given", "names"), [("t,y", ["t", "y"]), ("a,b", ["a,b"])])
def test_extract_parts_names_at_commas_unless_one_has_them(given, names):
    assert invoke(f"extract m.onnx part.onnx --input xx --outputs {given}").exit_code == 0
    assert list(mk.load("part.onnx").outputs) == names


def test_run_takes_outputs_as_model_run_does():
    assert list(json.loads(invoke("run m.onnx --outputs t --json").stdout)) == ["t"]


@pytest.mark.parametrize("command", ["run", "verify --against reference"])
def test_a_name_that_is_not_utf8_is_refused(command, tmp_path):
    path = tmp_path / "m.onnx"
    path.write_bytes(path.read_bytes().replace(b"xx", b"\xe9\xff"))
    result = invoke(f"{command} m.onnx")
    assert result.exit_code == 2
    assert "not UTF-8" in result.stderr
