"""`modelkit fmt`, and what other commands do with comments and syntax errors."""

import json
import os
from collections import Counter
from difflib import unified_diff
from pathlib import Path

import pytest

import modelkit as mk
from tests.support.commands import SAVED_AS, modelkit

MESSY = "g(float x)=>(float y){\ny=Elu<alpha=.5>(x)# soft\n}\n"
TIDY = "g (float x) => (float y) {\n  y = Elu(x) <alpha = .5>  # soft\n}\n"
BROKEN = "g (flaot x) => (y) {\n  y = Relu(x]\n}\n"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("way", SAVED_AS)
def test_check_shows_what_fmt_then_does(way):
    file, saved = Path("m.onnxtxt"), SAVED_AS[way](MESSY).encode()
    file.write_bytes(saved)
    status, diff = modelkit("fmt", "--check", file)
    assert (status, file.read_bytes()) == (1, saved)
    assert "-y=Elu<alpha=.5>(x)# soft\n" in diff and "+  y = Elu(x) <alpha = .5>  # soft\n" in diff
    assert modelkit("fmt", file) == (0, "m.onnxtxt: formatted\n")
    ending = {"unended": "\n", "all": "\r\n"}.get(way, "")
    assert file.read_bytes().decode() == SAVED_AS[way](TIDY) + ending
    assert modelkit("fmt", "--check", file) == modelkit("fmt", file) == (0, "")


def test_a_folder_with_a_file_that_does_not_parse():
    files = {"a.onnxtxt": BROKEN, "sub/b.onnxtext": MESSY, ".git/c.onnxtxt": MESSY, "d.txt": MESSY}
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    status, said = modelkit("fmt", ".")
    assert status == 1 and "a.onnxtxt:1:4: " in said and "a.onnxtxt:2:13: " in said
    assert {name: Path(name).read_text() for name in files} == files | {"sub/b.onnxtext": TIDY}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("m.onnx", "not ONNX text"),
        ("m.md", "Markdown"),
        ("u.onnxtxt", "UTF-16"),
        ("no", "No such"),
    ],
)
def test_other_files_are_refused(name, message):
    if name != "no":
        Path(name).write_text(MESSY, "utf-16")
    status, said = modelkit("fmt", name)
    assert status == 2 and message in said


def test_convert_and_print_keep_comments():
    Path("m.onnxtxt").write_text(TIDY)
    assert modelkit("convert", "m.onnxtxt", "m.onnxtxt", "--opset", "17")[0] == 0
    assert "<alpha = 0.5>  # soft\n" in Path("m.onnxtxt").read_text()
    assert "# soft" in modelkit("extract", "m.onnxtxt", "--to", "y")[1]
    assert modelkit("print", "--short", "m.onnxtxt")[1] == Path("m.onnxtxt").read_text()


def test_json_gives_each_problem_its_place():
    Path("a.onnxtxt").write_text(BROKEN)
    Path("b.onnxtxt").write_text(TIDY.replace("(x)", "(z)"))
    records = json.loads(modelkit("check", "--json", "a.onnxtxt", "b.onnxtxt")[1])
    places = [[(d["line"], d["column"]) for d in record["diagnostics"]] for record in records]
    assert places == [[(1, 4), (2, 13)], [(2, 11)]]
    assert records[0]["problems"] == [each["message"] for each in records[0]["diagnostics"]]


def test_a_line_added_to_a_file_of_crlf_does_not_change_the_rest():
    Path("m.onnxtxt").write_bytes(TIDY.replace("\n", "\r\n").encode() + b"# added\n")
    assert modelkit("fmt", "m.onnxtxt")[0] == 0
    assert Path("m.onnxtxt").read_bytes() == (TIDY + "# added\n").replace("\n", "\r\n").encode()


@pytest.mark.parametrize("command", ["fmt", "test", "check", "print"])
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_every_command_names_utf16(command, encoding):
    Path("m.onnxtxt").write_text(TIDY, encoding)
    assert "UTF-16" in modelkit(command, "m.onnxtxt")[1]


@pytest.mark.parametrize("command", ["fmt", "test"])
def test_a_folder_that_cannot_be_read_is_a_failure(command, monkeypatch):
    def scandir(path, real=os.scandir):
        if path.endswith("shut"):
            raise PermissionError(13, "Permission denied", path)
        return real(path)

    Path("shut").mkdir()
    monkeypatch.setattr(os, "scandir", scandir)
    status, said = modelkit(command, ".")
    assert status == 2 and "shut" in said


def test_a_lone_function_is_formatted():
    tidy = '<domain: "my">\nF <a> (x) => (y) {\n  y = Elu(x) <alpha: float = @a>  # soft\n}\n'
    assert mk.text.format(tidy.replace(" = ", "=")) == tidy
    with pytest.raises(mk.ParseError, match=":3:"):
        mk.text.format(tidy.replace("Elu(x)", "Elu(x]"))


@pytest.mark.parametrize("node", ["v{} = Relu(x)", "v = Relu(x)"])
def test_check_shows_only_what_changes_in_a_long_file(node):
    lines = [f"{' ' if i % 3 else ''} {node.format(i)}\n" for i in range(60_000)]
    Path("m.onnxtxt").write_text(f"g (x) => (y) {{\n{''.join(lines)}}}\n")
    marks = Counter(line[0] for line in modelkit("fmt", "--check", "m.onnxtxt")[1].splitlines()[2:])
    assert marks == {"@": 1, "-": 20_000, "+": 20_000, " ": 40_002}


def test_check_writes_a_unified_diff():
    tidy = ["g (x) => (y) {\n", *(f"  v{i} = Neg(x)\n" for i in range(30)), "}\n"]
    messy = [
        line.replace(" ", "") if i in (0, 7, 15, 16, 29) else line for i, line in enumerate(tidy)
    ]
    Path("m.onnxtxt").write_text("".join(["\n", *messy]))
    diff = unified_diff(["\n", *messy], tidy, "m.onnxtxt", "m.onnxtxt", tofiledate="formatted")
    assert modelkit("fmt", "--check", "m.onnxtxt") == (1, "".join(diff))
