"""The Python-Markdown extension, alone and in MkDocs."""

import html
import re
import shutil
import textwrap
from pathlib import Path

import markdown
import pytest

import modelkit as mk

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
