"""Each command, from its arguments to its output and exit status."""

import io
import json
import pickle
import runpy
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import pytest

import modelkit as mk
from modelkit.cli import main
from tests.support.verifying import CHAIN, ENDLESS, FUNCTION

MODEL = "mes modèles/un été [b].onnx"
TEXT = "mes modèles/un été [b].onnxtxt"
X = np.float32([[1, -2, 3]])

COMMANDS = [
    ["check"],
    ["print"],
    ["run"],
    ["verify"],
    ["convert"],
    ["extract", "--to", "b"],
    ["diff", MODEL],
    ["info"],
    ["draw"],
    ["to-python"],
]


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(tmp_path, monkeypatch, capsysbinary):
    monkeypatch.chdir(tmp_path)
    Path(MODEL).parent.mkdir()
    mk.parse(CHAIN).save(MODEL)
    Path(TEXT).write_text(CHAIN)

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as caught:
            main(arguments)
        out, err = (data.decode("utf-8", "surrogateescape") for data in capsysbinary.readouterr())
        return Result(caught.value.code, out, err)

    return run


def written(name, text):
    Path(name).write_text(text, encoding="utf-8")
    return name


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[0])
class TestEveryCommand:
    def test_takes_a_path_with_spaces_and_accents(self, cli, command):
        assert cli(*command, MODEL).status == cli(*command, TEXT).status == 0

    def test_takes_standard_input(self, cli, command):
        assert cli(*command, "-", stdin=Path(MODEL).read_bytes()).status == 0

    def test_refuses_a_missing_file(self, cli, command):
        result = cli(*command, "absent é.onnx")
        assert result.status == 2 and "absent é.onnx: No such file" in result.err

    def test_refuses_a_wrong_file(self, cli, command):
        Path("photo.onnx").write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR")
        result = cli(*command, "photo.onnx")
        assert result.status == (1 if command == ["check"] else 2)
        assert "not an ONNX model" in result.out + result.err

    def test_refuses_an_unknown_option(self, cli, command):
        assert cli(*command, MODEL, "--nope").status == 2

    def test_keeps_names_from_acting_on_a_terminal(self, cli, command):
        mk.parse(CHAIN).rename({"y": "[red]y\x1b[2J", "x": "x\x07"}).save("odd.onnx")
        result = cli(*command, "odd.onnx")
        assert result.status in (0, 1) and not {"\x1b", "\x07"} & set(result.out + result.err)


def test_check_reports_every_problem_of_every_file(cli):
    wrong = written("wrong.onnxtxt", CHAIN.replace("Erf", "Erff").replace("(c, x)", "(c, z)"))
    typo = written("typo.onnxtxt", "g (flaot[2] x) => () {}")
    result = cli("check", wrong, MODEL, typo)
    lines = result.out.splitlines()
    assert result.status == 1
    assert lines[0].startswith("wrong.onnxtxt:4:3: ") and "did you mean Erf?" in lines[0]
    assert lines[3].startswith("wrong.onnxtxt:6:14: ") and lines[5].index("^") == lines[4].index(
        "z"
    )
    assert lines[6] == f"{MODEL}: ok" and lines[7].startswith("typo.onnxtxt:1:4: ")
    records = json.loads(cli("check", wrong, MODEL, "--json").out)
    assert [(r["valid"], len(r["problems"])) for r in records] == [(False, 2), (True, 0)]


def test_check_asks_a_target(cli):
    path = written("short.onnxtxt", "g (int16[2] x) => (int16[2] y) {\n  y = Relu(x)\n}")
    assert cli("check", path).status == 0
    result = cli("check", path, MODEL, "--target", "onnxruntime")
    assert result.status == 1 and result.out.startswith("short.onnxtxt:2:3: Relu node")
    assert result.out.endswith(f"{MODEL}: ok\n")
    assert cli("check", path, "--target", "other").status == 2


def test_check_runs_only_when_asked(cli):
    endless = written("endless.onnxtxt", ENDLESS)
    assert cli("check", endless).status == 0
    result = cli("check", endless, "--run", "--max-trips", "20")
    assert result.status == 1 and "within 20 trips" in result.out and "--max-trips" in result.out
    lying = "g (float[4] x) => (int64[1,3] y) { y = NonZero(x) }"
    assert "declared as int64[1,3]" in cli("check", written("l.onnxtxt", lying), "--run").out


def test_print_is_whole_unless_asked(cli):
    model = mk.trace(lambda x: x + np.arange(5000, dtype=np.float32), mk.float32[5000])
    model.save("large.onnx")
    assert cli("print", "large.onnx").out == model.to_text()
    assert len(cli("print", "large.onnx", "--short").out) < 1000
    assert cli("print", "large.onnx", "-o", "large.onnx").status == 2


@pytest.mark.parametrize("entry", ["x.npy", "x=x.npy", "x.npz", "x.json", "x=bare.json", "x.pb"])
def test_run_reads_each_format(cli, entry):
    np.save("x.npy", X)
    np.savez("x.npz", x=X)
    Path("x.json").write_text(json.dumps({"x": X.tolist()}), encoding="utf-8-sig")
    written("bare.json", json.dumps(X.tolist()))
    onnx.save_tensor(mk.tensor(X), "x.pb")
    expected = {"y": mk.parse(CHAIN).run({"x": X})["y"].tolist()}
    assert json.loads(cli("run", MODEL, "-i", entry, "--json").out) == expected
    assert json.loads(cli("run", MODEL, entry, "-o", "-").out) == expected


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("x.npy", pickle.dumps(X), "pickles are never loaded"),
        ("x.npz", b"PK\3\4 cut", "cannot read x.npz"),
        ("x.npy", b"\x93NUMPY\1\0\5\0{'a':", "cannot read x.npy"),
        ("x.json", b'{"x": [[1, 2, 3],]}', "line 1 column"),
        ("x.json", b'{"x": [[1, 2]]}', "dimension 1 is 2, not 3"),
        ("x.json", b'{"X": [[1, 2, 3]]}', "did you mean x?"),
        ("x.json", b'{"x": [[1, 2, 3]], "x": [[4, 5, 6]]}', "appears twice"),
        ("x.json", b'{"x": [["1", 2, 3]]}', "input 'x'"),
        ("x.pb", b"\xff\xff", "cannot read x.pb"),
        ("x.csv", b"1,2,3", ".npy, .npz, .json, .pb"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_run_refuses_wrong_inputs(cli, name, data, words):
    Path(name).write_bytes(data)
    result = cli("run", MODEL, name)
    assert result.status == 2 and words in result.err


def test_run_never_unpickles_an_object_array(cli):
    np.savez("x.npz", x=np.array([{}], object))
    result = cli("run", MODEL, "x.npz")
    assert result.status == 2 and "pickle" in result.err


@pytest.mark.parametrize(
    ("type", "suffix"),
    [(type, suffix) for type in ("string[3]", "bfloat16[3]") for suffix in ("npy", "npz", "pb")]
    + [(type, "json") for type in ("int4[3]", "complex64[2]", "seq(float[2])", "bool", "string")],
)
def test_run_reads_what_it_writes(cli, type, suffix):
    model = written("m.onnxtxt", f"g ({type} x) => ({type} y) {{ y = Identity(x) }}")
    first = cli("run", model, "-o", f"out.{suffix}", "--json")
    assert "Generated inputs" in first.err
    assert cli("run", model, f"x=out.{suffix}", "--json") == (0, first.out, "")


def test_run_gives_any_value_on_inputs_of_a_chosen_size(cli):
    result = cli("run", MODEL, "--value", "a", "--dim", "N=7", "--range", "x=1:1")
    assert result.out.startswith("a: float[7,3]\n[[1., 2., 3.],")


def test_run_finds_the_first_nan(cli):
    model = written("log.onnxtxt", CHAIN.replace("Erf", "Log"))
    feed = b"[[1, -2, 0]]"
    assert '[[1.0, "NaN", "-Infinity"]]' in cli("run", model, "-", "--json", stdin=feed).out
    result = cli("run", model, "-", "--find-nan", "--reproducer", "r.onnxtxt", stdin=feed)
    assert result.status == 1 and "First NaN or infinity: 'b'" in result.out
    assert np.isnan(mk.load("r.onnxtxt").run()["b"][0, 1])
    assert cli("run", MODEL, "--find-nan").status == 0


def test_verify_finds_and_saves_the_node_at_fault(cli):
    changed = written("changed.onnxtxt", CHAIN.replace("Erf", "Tanh"))
    files = "--reproducer", "r.onnxtxt", "--draw", "g.mmd"
    result = cli("verify", changed, "--against", MODEL, *files)
    assert result.status == 1 and "First divergence: 'b'" in result.out
    assert cli("verify", "r.onnxtxt", "--against", "reference").status == 0
    assert '"Tanh<br>b"]:::marked' in Path("g.mmd").read_text()
    record = json.loads(cli("verify", changed, "--against", MODEL, "--json").out)
    assert (record["passed"], record["first_divergence"]) == (False, "b")
    assert cli("verify", changed, "--against", MODEL, "--atol", "1").status == 0


def test_verify_without_onnxruntime(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    result = cli("verify", MODEL)
    assert result.status == 2 and 'pip install ".[onnxruntime]"' in result.err


@pytest.mark.parametrize(
    "option", ["--dim=N", "--dim=N=x", "--dim=M=1", "--range=x=1", "--against=x"]
)
def test_verify_refuses_wrong_options(cli, option):
    result = cli("verify", MODEL, option)
    assert result.status == 2 and result.err.startswith("error: ")


def test_convert(cli):
    assert cli("convert", TEXT, "out é.json", "--opset", "17", "--dim", "N=1").status == 0
    converted = mk.load("out é.json")
    assert converted.opsets == {"": 17} and converted.inputs == {"x": mk.float32[1, 3]}
    binary = cli("convert", TEXT, "--binary").out.encode("utf-8", "surrogateescape")
    assert binary == Path(MODEL).read_bytes()
    assert "my.Act" not in cli("convert", "-", "--inline-functions", stdin=FUNCTION.encode()).out


def test_convert_declares_inputs_anew(cli):
    assert cli("convert", TEXT, "free.onnx", "--input", "x=float[batch, 3]").status == 0
    assert mk.load("free.onnx").inputs == {"x": mk.float32["batch", 3]}
    result = cli("convert", TEXT, "--input", "x=1,3")
    assert result.status == 2 and "x=float[N,3,224,224]" in result.err


def test_extract(cli):
    assert cli("extract", MODEL, "--from", "a", "--to", "c", "-o", "part.onnx").status == 0
    assert [node.op_type for node in onnx.load("part.onnx").graph.node] == ["Erf", "LeakyRelu"]
    assert cli("extract", MODEL, "--to", "nope").status == cli("extract", MODEL).status == 2


def test_diff(cli):
    changed = written("changed.onnxtxt", CHAIN.replace("0.1", "0.2"))
    differences = mk.diff(MODEL, changed)
    assert cli("diff", MODEL, TEXT) == (0, "", "")
    assert cli("diff", MODEL, changed) == (1, "\n".join(differences) + "\n", "")
    assert json.loads(cli("diff", MODEL, changed, "--json").out) == differences
    assert "only once" in cli("diff", "-", "-", stdin=CHAIN.encode()).err


def test_info(cli):
    assert "  x  float[N,3]\n" in cli("info", MODEL).out
    facts = json.loads(cli("info", MODEL, "--json").out)
    assert facts["operators"] == {"Add": 1, "Erf": 1, "LeakyRelu": 1, "Mul": 1}
    assert (facts["parameters"], facts["parameter_bytes"], facts["opsets"]) == (3, 12, {"": 21})
    assert facts["file_bytes"] == Path(MODEL).stat().st_size


def test_draw(cli):
    assert cli("draw", MODEL).out == mk.draw(MODEL)
    assert cli("draw", MODEL, "-o", "é.dot", "--mark", "b").status == 0
    assert Path("é.dot").read_text() == mk.draw(MODEL, "dot", mark="b")
    assert cli("draw", MODEL, "-o", "g.png").status == 2
    assert "No such file" in cli("draw", MODEL, "-o", "absent/g.dot").err


def test_to_python(cli):
    weights = np.arange(5000, dtype=np.float32)
    mk.trace(lambda x: x + weights, mk.float32[5000]).save("large.onnx")
    assert cli("to-python", "large.onnx", "-o", "mes modèles/net é.py").status == 0
    assert Path("mes modèles/net é.npz").exists()
    rebuilt = runpy.run_path("mes modèles/net é.py")["build"]()
    np.testing.assert_array_equal(rebuilt.run({"x": weights})["output"], 2 * weights)


def test_version(cli):
    assert cli("--version").out.endswith(f"(onnx {onnx.__version__})\n")
