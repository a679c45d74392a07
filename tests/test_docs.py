"""The Python blocks of each page run in order, and print what the block after them shows."""

import contextlib
import io
import linecache
import re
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
