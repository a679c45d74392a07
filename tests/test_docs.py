"""The Python blocks of each page run in order, and print what the block after them shows."""

import contextlib
import io
import linecache
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support.commands import modelkit

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"^( *)(`{3,})(\w*)[^\n]*\n(.*?)^\1\2$", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_a_page_shows_what_its_code_prints(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text()
    fences = list(FENCE.finditer(text))
    namespace = {"__name__": "__main__"}
    for fence, following in zip(fences, [*fences[1:], None], strict=True):
        if fence[3] == "python":
            code = textwrap.dedent(fence[4])
            # As in a notebook, the source of each block can be looked up.
            name = f"<cell {fences.index(fence) + 1}>"
            entry = len(code), None, code.splitlines(keepends=True), name
            monkeypatch.setitem(linecache.cache, name, entry)
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(compile(code, name, "exec"), namespace)
            assert printed.getvalue().strip() == shown_output(fence, following), code


def shown_output(code, following):
    """The block right after some code, with no prose between them, is what the code prints."""
    if not following or following[3] == "python":
        return ""
    is_adjacent = not code.string[code.end() : following.start()].strip()
    return textwrap.dedent(following[4]).strip() if is_adjacent else ""


def test_the_models_in_the_pages_are_right(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, said = modelkit("test", *PAGES)
    assert status == 0, said


@pytest.mark.parametrize("page", PAGES[1:], ids=lambda page: page.name)
def test_code_fits_the_content_column(page):
    """What a block prints is not ours to break, and wraps on the site."""
    for fence in FENCE.finditer(page.read_text()):
        if fence[3] in ("python", "py", "sh", "yaml"):
            assert [line for line in textwrap.dedent(fence[4]).splitlines() if len(line) > 80] == []


@pytest.mark.parametrize("name", ["README.md", "CHANGELOG.md"])
def test_links_into_the_manual_lead_to_a_page_and_a_heading(name):
    """MkDocs checks only the links between its own pages."""
    for path, anchor in re.findall(r"\]\((docs/[^)#]+)#?([^)]*)\)", (ROOT / name).read_text()):
        headings = re.findall(r"^#+ (.*)", (ROOT / path).read_text(), re.MULTILINE)
        anchors = {re.sub(r"[^\w -]", "", words).lower().replace(" ", "-") for words in headings}
        assert not anchor or anchor in anchors, path


def test_the_same_program_gives_the_same_bytes():
    program = "import runpy, sys; print(runpy.run_path(sys.argv[1])['model'].to_bytes())"
    command = [sys.executable, "-c", program, ROOT / "examples" / "newton.py"]
    first, second = (
        subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12"
    )
    assert first == second
