"""Which fenced `onnx` blocks a Markdown page shows.

Python-Markdown's own `fenced_code` takes neither our options nor a fence inside a list or a note.
So we pair the fences, and put a word in place of each block. Where Python-Markdown leaves that word
says whether it is a block: in code or in a comment, it is only text.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from html import escape
from operator import attrgetter

from markdown import Markdown
from markdown.postprocessors import Postprocessor
from markdown.preprocessors import Preprocessor

from modelkit.text.excerpts import Document

LANGUAGES = ("onnx", "onnxtxt")

_OPENING = re.compile(r"((?:[ \t>]|[-*+] |\d+[.)] )*)(`{3,}(?=[^`]*$)|~{3,})[ \t]*(.*)")
# The language comes first or, in an attribute list, is the first class.
_LANGUAGE = re.compile(
    r"""(\{:? *([^\s."'}]("[^"]*"|'[^']*'|[^\s"'}])* +)*(?=\.)|\{ *)?"""
    rf"\.?({'|'.join(LANGUAGES)})(?![^\s{{}}])",
    re.IGNORECASE,
)
_LITERAL = re.compile(r"<!--.*?(?:-->|\Z)|<(code|script|style|textarea)\b.*?</\1>", re.S | re.I)
# Tabs and folded notes indent what they hold, as a note does.
_CONTAINER = re.compile(r"^([ \t>]*)(?:\?\?\?\+? |===[!+]* \").*")


@dataclass(eq=False)
class Block:
    first: int
    """The line of its opening fence, from 0."""
    lines: list[str]
    """Those from fence to fence, without the margin."""
    margin: str
    """What stands before the opening fence: an indent, or the marks of a quotation or a list."""
    marks: str
    fence: Document
    """What follows the opening fence."""
    body: Document

    @property
    def is_closed(self) -> bool:
        return len(self.lines) > 1


def find_fences(page: str, filename: str = "") -> Iterator[Block]:
    """What may be `onnx` blocks."""
    return (block for block in _all_fences(page, filename) if _LANGUAGE.match(block.fence.text))


def _all_fences(page: str, filename: str) -> Iterator[Block]:
    """Those of any language. A fence inside another's block is only text."""
    lines = [line.rstrip("\r") for line in Document.of_file(page).text.split("\n")]
    last = -1
    for first, line in enumerate(lines):
        if first <= last or not (opening := _OPENING.match(line)):
            continue
        margin, marks, info = opening.groups()
        inside = _inside(lines, first, margin, marks)
        last = first + len(inside)
        body = "".join(line + "\n" for line in inside[:-1])
        fence = Document(info, filename, first, opening.start(3))
        text = Document(body, filename, first + 1, len(margin))
        yield Block(first, [line[len(margin) :], *inside], margin, marks, fence, text)


def _inside(lines: list[str], first: int, margin: str, marks: str) -> list[str]:
    """The lines after an opening fence, to the same fence at its margin. Empty if unclosed."""
    indent, inside = re.sub(r"[^>\t]", " ", margin), []
    for position in range(first + 1, len(lines)):
        line = lines[position]
        if not line.startswith(indent) and line.strip(" \t>"):
            break
        inside.append(line[len(indent) :])
        if inside[-1].rstrip() == marks:
            return inside
    return []


class Fences:
    """Takes part in a conversion. `render` gives the HTML for the blocks that are shown."""

    def __init__(self, md: Markdown, filename: str = "<page>") -> None:
        self.md, self._filename = md, filename
        self._stem = f"modelkit{os.urandom(8).hex()}n"
        self.found: dict[str, Block] = {}
        """What may be blocks, by the word that stands for each."""
        before, after = Preprocessor(md), Postprocessor(md)
        before.run, after.run = self._take_out, self._put_back  # type: ignore[method-assign]
        # Tabs are expanded at 30, which would change strings in a model. Raw HTML returns at 30.
        md.preprocessors.register(before, "modelkit", 31)
        md.postprocessors.register(after, "modelkit", 0)

    def render(self, blocks: list[Block]) -> list[str]:
        raise NotImplementedError

    def _take_out(self, lines: list[str]) -> list[str]:
        page = Document.of_file("\n".join(lines)).text
        self.found = {f"{self._stem}{b.first}x": b for b in find_fences(page, self._filename)}
        lines = page.split("\n") if self.found else lines
        for word, block in reversed(self.found.items()):
            # Blank lines make it a paragraph of its own, but would show in indented code.
            is_indented = "    " in block.margin.expandtabs(4)
            gap = [] if is_indented else [re.sub(r"[^>]", " ", block.margin).rstrip()]
            lines[block.first : block.first + len(block.lines)] = [*gap, block.margin + word, *gap]
        return lines

    def _put_back(self, text: str) -> str:
        word = rf"{self._stem}\d+x"

        def as_text(match: re.Match[str]) -> str:
            margin = re.sub(r"<[^>]*>", "", match[1].rpartition("<code>")[2])
            return match[1] + f"\n{margin}".join(map(escape, self.found[match[2]].lines))

        text = _LITERAL.sub(lambda part: re.sub(rf"(?m)^(.*?)({word})", as_text, part[0]), text)
        words = list(dict.fromkeys(re.findall(word, text)))
        if not words:  # Other extensions send headings through here too.
            return text
        html = dict(zip(words, self.render([self.found[w] for w in words]), strict=True))
        return re.sub(rf"<p>({word})</p>|({word})", lambda m: html[m[1] or m[2]], text)


class _Listing(Fences):
    shown: tuple[Block, ...] = ()

    def render(self, blocks: list[Block]) -> list[str]:
        self.shown = tuple(blocks)
        return [""] * len(blocks)

    def _take_out(self, lines: list[str]) -> list[str]:
        lines = [_CONTAINER.sub(r"\1!!! note", line) for line in super()._take_out(lines)]
        # No extension takes the other fences here, and their code must not be read as HTML.
        for block in reversed(list(_all_fences("\n".join(lines), ""))):
            lines[block.first : block.first + len(block.lines)] = [f"{block.margin}code"]
        return lines


def shown_blocks(page: str, filename: str) -> list[Block]:
    """The blocks that a site would show, with the usual extensions."""
    md = Markdown(extensions=["admonition", "def_list", "footnotes", "md_in_html"])
    fences = _Listing(md, filename)
    md.convert(page)
    return sorted(fences.shown, key=attrgetter("first"))
