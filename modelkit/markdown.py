"""A Python-Markdown extension that checks each `onnx` block, and can show its model in tabs.

The HTML needs no script, no theme and no other extension.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from html import escape
from itertools import count
from pathlib import Path

from markdown import Markdown
from markdown.extensions import Extension
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexer import Lexer
from pygments.lexers.python import PythonLexer
from pygments.lexers.special import TextLexer

from modelkit.doctests.blocks import Block, Checked, Fences, check_block, find_fences
from modelkit.doctests.run import Outcome, Settings
from modelkit.errors import CheckError, ModelkitError, Problem
from modelkit.export.diff import match
from modelkit.export.draw import draw
from modelkit.export.python import to_python
from modelkit.model import Model, source_of
from modelkit.storage.files import read_text
from modelkit.text.examples import format_value
from modelkit.text.highlight import OnnxLexer

_LINES = 200
"""The most lines shown of a text that the page's author did not write."""

_GROUPS = count(1)
"""Numbers the sets of tabs, whose ids must differ across a page made in several parts."""

_STYLE = """<style>
.modelkit-tabs{display:flex;flex-wrap:wrap;position:relative;margin:1em 0}
.modelkit-tabs>input{position:absolute;opacity:0}
.modelkit-tabs>label{margin:0;padding:.5em 1.1em;cursor:pointer;font-size:.85em;font-weight:700;
opacity:.6;border-bottom:2px solid transparent}
.modelkit-tabs>input:checked+label{opacity:1;border-color:currentColor}
.modelkit-tabs>input:focus-visible+label{outline:2px solid}
.modelkit-tabs>div{display:none;order:1;width:100%;max-height:50em;overflow:auto;
border-top:1px solid #8884}
.modelkit-tabs>input:checked+label+div{display:block}
.modelkit-tabs pre{margin-top:0}
.modelkit-picture{background:#fff;padding:1em;text-align:center}
.modelkit-picture svg{max-width:100%;height:auto}
.modelkit-results{margin:1em 0}
.modelkit-results table{width:auto}
.modelkit-results td{padding:.3em 1em}
</style>"""


class ModelkitExtension(Extension):
    """The extension that `markdown_extensions: [modelkit]` loads.

    Converting a page raises a `CheckError` that lists every wrong block and example of it.

    Example:
        >>> import markdown
        >>> page = "~~~onnx\\ng (float x) => (float y) { y = Rleu(x) }\\n~~~"
        >>> try:
        ...     markdown.markdown(page, extensions=["modelkit"])
        ... except mk.CheckError as error:
        ...     print(error.problems[0].line)
        2
    """

    def extendMarkdown(self, md: Markdown) -> None:
        _CheckedFences(md)


class _CheckedFences(Fences):
    def render(self, blocks: list[Block]) -> list[str]:
        file = self._mkdocs_file()
        # MkDocs takes off the front matter, so only the file has the true lines.
        written = list(find_fences(read_text(file), str(file))) if file else []
        seen = list(self.found.values())
        originals = dict(match(seen, written, {}, _words, _words))
        problems: list[Problem] = []
        pieces = []
        for block in map(originals.get, blocks, blocks):
            checked = check_block(block, file.parent if file else Path(), Settings())
            found = [*checked.problems, *(p for each in checked.outcomes for p in each.problems)]
            try:
                pieces.append("" if found else _labelled(self._html(checked), checked.options))
            except ModelkitError as error:
                found = [block.fence.problem(0, str(error))]
            problems += found
        if problems:
            raise _failure(problems, in_mkdocs=file is not None)
        return pieces

    def _mkdocs_file(self) -> Path | None:
        """The page's file. MkDocs tells only its own processor of links."""
        if "relpath" not in self.md.treeprocessors:
            return None
        file = getattr(self.md.treeprocessors["relpath"], "file", None)
        path = getattr(file, "abs_src_path", None)
        return Path(os.path.relpath(path)) if path and os.path.isfile(path) else None

    def _html(self, checked: Checked) -> str:
        text = _code(_text(checked), OnnxLexer(), checked.options)
        if checked.expected_errors:
            messages = (p.with_excerpt() for p in checked.expected_errors)
            output = _code("\n".join(messages), TextLexer())
            return f'<div class="modelkit-error">{text}{output}</div>'
        if not (checked.model and checked.tabs):
            return text
        group = f"modelkit-{next(_GROUPS)}"
        tabs = {"text": text} | {tab: _TABS[tab](checked, checked.model) for tab in checked.tabs}
        if checked.script and "python" in tabs:  # What the author wrote comes first.
            tabs = {"python": ""} | tabs
        panels = "".join(
            f'<input type="radio" name="{group}" id="{group}-{tab}"{"" if index else " checked"}>'
            f'<label for="{group}-{tab}">{tab.title()}</label><div>{html}</div>'
            for index, (tab, html) in enumerate(tabs.items())
        )
        return f'<div class="modelkit-tabs">{_STYLE}{panels}</div>'


def _labelled(html: str, options: dict[str, str]) -> str:
    labels = "".join(f' {k}="{escape(options[k])}"' for k in ("id", "class") if k in options)
    return f"<div{labels}>{html}</div>" if labels else html


def _words(block: Block) -> tuple[str, ...]:
    return tuple(f"{block.fence.text} {block.body.text}".split())


def _failure(problems: list[Problem], in_mkdocs: bool) -> Exception:
    if not in_mkdocs:
        return CheckError(problems)
    from mkdocs.exceptions import BuildError  # MkDocs shows any other with a traceback.

    return BuildError(str(CheckError(problems)))


def _text(checked: Checked) -> str:
    """The block as it was written, after the text of any model that it takes from a file."""
    body = checked.block.body.text
    if "file" not in checked.options or not checked.model:
        return body
    source = source_of(checked.model)
    text = source.document.text if source and not checked.script else _cut(str(checked.model))
    return f"{text.rstrip()}\n\n{body}"


def _cut(text: str) -> str:
    lines = text.splitlines()
    if len(lines) <= _LINES:
        return text
    return "\n".join([*lines[:_LINES], f"# and {len(lines) - _LINES:,} more lines"])


def _code(text: str, lexer: Lexer, options: dict[str, str] | None = None) -> str:
    """Highlighted code, in the markup that themes expect of other code blocks."""
    options = options or {}
    ranges = re.findall(r"(\d{1,4})(?:-(\d{1,4}))?", options.get("hl_lines", ""))
    first = options.get("linenums", "").split()[:1]
    formatter = HtmlFormatter(
        cssclass=f"language-{lexer.aliases[0]} highlight",
        wrapcode=True,
        linenos="inline" if first else False,
        linenostart=int(first[0]) if first else 1,
        hl_lines=[line for a, b in ranges for line in range(int(a), int(b or a) + 1)],
    )
    # Pygments has a `filename` for this, which its older releases do not escape.
    title = options.get("title", "") and f'<span class="filename">{escape(options["title"])}</span>'
    return str(highlight(text, lexer, formatter)).replace(">", f">{title}", 1)


def _picture(_: Checked, model: Model) -> str:
    # Graphviz gives every picture the same ids.
    svg = re.sub(r'<g id="[^"]*"', "<g", draw(model, "svg"))
    return f'<div class="modelkit-picture">{svg}</div>'


def _python(checked: Checked, model: Model) -> str:
    return _code(checked.script[0] if checked.script else _cut(to_python(model)), PythonLexer())


def _results(checked: Checked, _: Model) -> str:
    printed = checked.script[1] if checked.script else ""
    parts = [_code(printed, TextLexer())] if printed else []
    for outcome in checked.outcomes:
        rows = "".join(
            f"<tr><td><b>{role}</b></td><td>{escape(name)}</td>"
            f"<td><code>{escape(text)}</code></td></tr>"
            for role, name, text in _rows(outcome)
        )
        parts.append(f'<div class="modelkit-results"><table>{rows}</table></div>')
    return "".join(parts) or "<p>This model has no examples.</p>"


def _rows(outcome: Outcome) -> Iterator[tuple[str, str, str]]:
    for name, statement in outcome.example.inputs.items():
        yield "Input", name, format_value(statement.value, shorten=True)
    for name, value in (outcome.values or {}).items():
        yield "Result", name, format_value(value, shorten=True)
    if outcome.values is None and outcome.example.error:
        yield "Error", "", (outcome.error or outcome.example.error.value).partition("\n")[0]


_TABS = {"picture": _picture, "python": _python, "results": _results}
