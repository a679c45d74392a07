"""The Python-Markdown extension, alone and in MkDocs."""

import html
import re
import shutil
import sys
import textwrap
from pathlib import Path

import markdown
import pytest

import modelkit as mk
from modelkit.doctests.blocks import find_fences
from tests.support.commands import modelkit

RELU = "g (float[N] x) => (float[N] y) {\n  y = Relu(x)\n}\n"
EXAMPLE = "\n#> x = float[2] {1, -2}\n#< y = float[2] {1, 0}\n"
WRONG = RELU.replace("Relu", "Rleu")
needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def block(text, options=""):
    return f"```onnx {options}\n{text}```\n"


def converted(page, *others):
    return markdown.markdown(page, extensions=["modelkit", *others])


def words(page):
    return html.unescape(re.sub("<[^>]*>", "", page))


@pytest.mark.parametrize("others", [(), ("fenced_code",), ("extra", "admonition")])
def test_a_block_is_shown_as_it_was_written(others):
    page = converted("Before\n" + block(RELU + EXAMPLE) + "After", *others)
    assert page.startswith("<p>Before</p>\n<div") and page.endswith("<p>After</p>")
    assert RELU + EXAMPLE in words(page) and "modelkit-tabs" not in page


@pytest.mark.parametrize(
    ("head", "margin", "tag"), [("!!! note\n", "    ", "div"), ("", "> ", "blockquote")]
)
def test_a_block_inside_another(head, margin, tag):
    inner = textwrap.indent(block(RELU + EXAMPLE) + "\nLast.\n", margin, lambda _: True)
    page = converted(head + inner, "admonition")
    assert RELU + EXAMPLE in words(page) and page.endswith(f"<p>Last.</p>\n</{tag}>")
    assert page.count(f"</{tag}>") == (2 if tag == "div" else 1)


@needs_dot
def test_tabs():
    page = converted(block(RELU + EXAMPLE, "show=picture,python,results") * 2)
    assert re.findall(">([A-Za-z]+)</label>", page) == ["Text", "Picture", "Python", "Results"] * 2
    assert "<svg" in page and "def build" in words(page) and "float[2] {1.0, 0.0}" in page
    ids = re.findall(' id="([^"]*)"', page)
    assert len(ids) == len(set(ids)) == 8


@needs_dot
def test_a_model_s_text_stays_text():
    name = '"<script>alert(1)</script>\n\n*a* [b](c) \\" onload=\\"x"'
    one_line = name.replace("\n", "")
    text = f"{name} (string {one_line}) => (string y) {{ [{name}] y = Identity({one_line}) }}\n"
    text += f"# </pre><script>\n#> {one_line} = string {{{one_line}}}\n"
    options = 'title="<script>" '
    for page in (
        block(text, options + "show=picture,python,results"),
        block(text + "$\n", "error"),
    ):
        page = converted(page)
        assert "<script" not in page and "<em>" not in page and 'href="c"' not in page
        assert not re.search('<[^>]* onload="', page)
        assert text in words(page)


def test_a_tab_in_a_string_is_not_expanded():
    text = (
        'g () => (string y) { y = Constant() <value_string = "a\tb"> }\n#< y = string {b"a\\tb"}\n'
    )
    assert text in words(converted(block(text)))


@pytest.mark.parametrize(
    ("text", "options", "place", "message"),
    [
        (WRONG, "", (5, 3), "did you mean Relu?"),
        (RELU.replace("(x)", "(x]"), "", (5, 13), "expected ','"),
        (RELU + EXAMPLE.replace("0}", "2}"), "", (9, 1), "not as expected"),
        (RELU + "#> x = float[1] {1}\n", "", (7, 1), "expects nothing"),
        (RELU, "error", (3, 4), "its model is valid"),
        (WRONG, 'error="y = Rleu(x)"', (3, 4), "expected an error with"),
        (RELU, "shw=picture", (3, 9), "did you mean show?"),
        (RELU, "show=pitcure", (3, 14), "no tab 'pitcure'"),
        (RELU, "fragment show=python", (3, 18), "does not go with"),
        (RELU, 'title="a', (3, 15), "not closed"),
        ("", "file=none.onnx", (3, 4), "no file 'none.onnx'"),
        (RELU, "file=none.onnx", (3, 4), "only examples"),
        ("", "file=none.onnx error", (3, 4), "no file 'none.onnx'"),
    ],
)
def test_a_wrong_block_fails_at_its_line(text, options, place, message):
    with pytest.raises(mk.CheckError, match=re.escape(message)) as caught:
        converted("Prose.\n\n" + block(text, options))
    assert [(problem.line, problem.column) for problem in caught.value.problems] == [place]


def test_fragments_and_expected_errors():
    assert "y = Rleu(" in words(converted(block("y = Rleu(\n", "fragment")))
    assert "did you mean Relu?" in converted(block(WRONG, 'error="did you mean"'))


def test_a_model_from_a_file_or_from_python():
    Path("m.onnxtxt").write_text("# Its own.\n" + RELU + EXAMPLE)
    mk.parse(RELU).save("m.onnx")
    Path("m.py").write_text("import modelkit as mk\nnet = mk.load('m.onnx')\nprint('made <it>')\n")
    for name, shown in (("m.onnxtxt", "# Its own."), ("m.onnx", "g ("), ("m.py:net", "made <it>")):
        page = words(converted(block(EXAMPLE, f"file={name} show=python,results")))
        assert shown in page and "y = Relu(x)" in page
        assert page.count("float[2] {1.0, 0.0}") == (2 if name == "m.onnxtxt" else 1)
    assert "net = mk.load" in page
    Path("m.onnxtxt").write_text(WRONG)
    Path("bad.py").write_text("\n1 / 0")
    with pytest.raises(mk.CheckError, match=r"(?s)m.onnxtxt:2:3.*in 'model'.*bad.py:2 raised Zero"):
        converted("".join(block("", f"file={name}") for name in ("m.onnxtxt", "m.py", "bad.py")))


def test_mkdocs_fails_with_the_file_and_its_true_line(caplog):
    build = pytest.importorskip("mkdocs.commands.build").build
    from mkdocs.config import load_config
    from mkdocs.exceptions import Abort

    Path("mkdocs.yml").write_text("site_name: s\nplugins: []\nmarkdown_extensions: [modelkit]\n")
    Path("docs").mkdir()
    Path("docs/m.onnxtxt").write_text(RELU + EXAMPLE)
    page = "---\ntitle: T\n---\n\n" + block("", "file=m.onnxtxt show=results")
    Path("docs/index.md").write_text(page)
    build(load_config())
    assert "float[2] {1.0, 0.0}" in Path("site/index.html").read_text()
    Path("docs/index.md").write_text(page + block(WRONG))
    with pytest.raises(Abort):
        build(load_config())
    assert "docs/index.md:9:3: " in caplog.text


def by_command(page):
    Path("page.md").write_text(block(RELU + EXAMPLE) + "\n" + page)
    return modelkit("test", "page.md")


def indented(text, margin="    "):
    return textwrap.indent(text, margin, lambda _: True)


TEXT_ONLY = {
    "a comment": f"<!--\n{block(WRONG)}-->\n",
    "indented code": f"Write:\n\n{indented(block(WRONG))}",
    "code in a list": f"- Write:\n\n{indented(block(WRONG), ' ' * 8)}",
    "another fence": f"````markdown\n{block(WRONG)}````\n",
    "a second class": f"``` {{ .text .onnx }}\n{WRONG}```\n",
}
BLOCKS = {
    "an id first": f"``` {{ #net .onnx title='a .b' }}\n{WRONG}```\n",
    "an id and a class last": f"~~~{{.onnx #net .wide}}\n{WRONG}~~~\n",
    "a list": f"- Write:\n\n{indented(block(WRONG))}",
    "raw HTML": f"<details>\n{block(WRONG)}</details>\n",
    "after a lone fence": f"Write:\n\n    ```\n\nThen:\n\n{block(WRONG)}",
}


@pytest.mark.parametrize("name", TEXT_ONLY)
def test_what_markdown_shows_as_text_is_text(name):
    page = TEXT_ONLY[name]
    theirs = markdown.markdown(page, extensions=["fenced_code"])
    assert "language-onnx" not in theirs or name == "a comment"
    assert name == "a comment" or converted(page, "fenced_code") == theirs
    assert "modelkit" not in converted(page) and by_command(page)[0] == 0


@pytest.mark.parametrize("name", BLOCKS)
def test_what_markdown_shows_as_a_block_is_checked(name):
    with pytest.raises(mk.CheckError, match="did you mean Relu"):
        converted(BLOCKS[name])
    assert by_command(BLOCKS[name])[0] == 1
    assert RELU in words(converted(BLOCKS[name].replace("Rleu", "Relu")))


@pytest.mark.parametrize("head", ['=== "Tab"', "??? note", '!!! tip "Title"'])
def test_the_command_knows_the_usual_containers(head):
    assert by_command(f"{head}\n\n{indented(block(WRONG))}")[0] == 1


def test_the_command_does_not_read_other_code_as_html():
    assert by_command(f"```html title=a\n<!-- <script>\n```\n\n{block(WRONG)}\n-->")[0] == 1


def test_a_block_that_is_not_closed_is_reported():
    with pytest.raises(mk.CheckError, match="not closed"):
        converted(f"```onnx\n{RELU}")


def test_a_file_stays_inside_the_project(monkeypatch):
    Path("secret.onnxtxt").write_text(RELU)
    Path("project").mkdir()
    monkeypatch.chdir("project")
    Path("link.onnxtxt").symlink_to("../secret.onnxtxt")
    for name in ("../secret.onnxtxt", "link.onnxtxt"):
        with pytest.raises(mk.CheckError, match="outside the project"):
            converted(block("", f"file={name}"))


def test_scripts_share_no_module_and_no_stream(capfd):
    for name in ("Neg", "Abs"):
        Path(name).mkdir()
        Path(name, "layers.py").write_text(f"import os\nos.write(1, b'in {name}')\nact = '{name}'")
        Path(name, "net.py").write_text(
            "import layers, modelkit as mk\nmodel = mk.trace(getattr(mk.op, layers.act), 1.0)"
        )
        page = words(converted(block("", f"file={name}/net.py show=results")))
        assert f"= {name}(" in page and f"in {name}" in page
    assert "layers" not in sys.modules and not capfd.readouterr().out


def test_update_keeps_an_edit_made_meanwhile():
    Path("net.py").write_text(
        "import modelkit as mk\nprint('typed', file=open('page.md', 'a'), flush=True)\n"
        "model = mk.trace(lambda x: -x, mk.float32)"
    )
    Path("page.md").write_text(page := block("#> x = float {2}\n", "file=net.py"))
    status, said = modelkit("test", "--update", "page.md")
    assert (status, Path("page.md").read_text()) == (2, page + "typed\n") and "changed" in said


def test_finding_blocks_is_linear_in_fences_that_are_never_closed():
    assert not any(block.is_closed for block in find_fences("```onnx\n" * 50_000))
