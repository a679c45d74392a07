"""The `onnx` blocks of a Markdown page: finding each, and checking it as its fence says."""

from __future__ import annotations

import os
import pickle
import re
import runpy
import shlex
import subprocess
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from html import escape
from itertools import islice
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory

from markdown import Markdown
from markdown.postprocessors import Postprocessor
from markdown.preprocessors import Preprocessor

from modelkit.doctests.run import Outcome, Settings, run_examples
from modelkit.errors import (
    BuildTypeError,
    CheckError,
    ModelkitError,
    ParseError,
    Problem,
    did_you_mean,
)
from modelkit.model import (
    Model,
    as_model,
    as_stored,
    comments_of,
    from_bundle,
    load,
    origins_of,
    parse_document,
    source_of,
)
from modelkit.processes import Child, describe_ending
from modelkit.protos.origins import Origins
from modelkit.storage.files import read_text
from modelkit.text.scanner import Document, Token, brief, tokens

# Which fenced `onnx` blocks a Markdown page shows.
# Python-Markdown's own `fenced_code` takes neither our options nor a fence inside a list or a note.
# So we pair the fences, and put a word in place of each block. Where Python-Markdown leaves that
# word says whether it is a block: in code or in a comment, it is only text.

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
    # How far a search for each closing fence has gone, so that no line is searched twice.
    searched: dict[tuple[str, str], int] = {}
    for first, line in enumerate(lines):
        if first <= last or not (opening := _OPENING.match(line)):
            continue
        margin, marks, info = opening.groups()
        indent = re.sub(r"[^>\t]", " ", margin)
        stop = _end_of_block(lines, max(first + 1, searched.get((indent, marks), 0)), indent, marks)
        searched[indent, marks] = stop
        is_closed = stop < len(lines) and lines[stop].rstrip() == indent + marks
        inside = [line[len(indent) :] for line in lines[first + 1 : stop + 1]] if is_closed else []
        last = first + len(inside)
        body = "".join(line + "\n" for line in inside[:-1])
        fence = Document(info, filename, first, opening.start(3))
        text = Document(body, filename, first + 1, len(margin))
        yield Block(first, [line[len(margin) :], *inside], margin, marks, fence, text)


def _end_of_block(lines: list[str], start: int, indent: str, marks: str) -> int:
    """The next line that is the same fence at this margin, or that lacks the margin."""
    for position in range(start, len(lines)):
        line = lines[position]
        if line.rstrip() == indent + marks or (not line.startswith(indent) and line.strip(" \t>")):
            return position
    return len(lines)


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


# The model that a Python file makes. Each gets a process, with its own modules and streams.


def run_script(path: Path, variable: str) -> tuple[Model, str]:
    """The model in a variable of a file, and what the file printed."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    with TemporaryDirectory(prefix="modelkit-") as folder:
        result, printed = Path(folder, "result"), Path(folder, "printed")
        command = [sys.executable, "-P", "-m", __name__, str(path), variable, str(result)]
        with (
            open(printed, "wb") as stream,
            Child(command, stdin=subprocess.DEVNULL, stdout=stream, env=environment) as child,
        ):
            status = child.wait()
        if status or not result.exists():
            raise ModelkitError(f"{path} ended its process ({describe_ending(status)})")
        outcome = pickle.loads(result.read_bytes())
        if isinstance(outcome, str):
            raise ModelkitError(outcome)
        text = printed.read_text("utf-8", "replace")
    model, lines = outcome
    bundle = as_stored(model)
    return from_bundle(bundle, None, comments_of(model), Origins(bundle.proto, lines.copy)), text


def _outcome(path: str, variable: str) -> object:
    """Run a file as `python` would, except that it is not `__main__`. A failure gives a message."""
    sys.argv = [path]
    sys.path.insert(0, os.path.dirname(os.path.abspath(path)))
    try:
        names = runpy.run_path(path)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        place = "".join([f":{frame.lineno}" for frame in frames if frame.filename == path][-1:])
        return f"{path}{place} raised {type(error).__name__}: {error}"
    value = names.get(variable)
    try:
        model = as_model(None if isinstance(value, str | os.PathLike) else value)  # type: ignore[arg-type]
    except BuildTypeError:
        return (
            f"{path} leaves no model in {variable!r}; name the variable as in {Path(path).name}:net"
        )
    return model, origins_of(model).lines()


if __name__ == "__main__":
    _path, _variable, _result = sys.argv[1:]
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    Path(_result).write_bytes(pickle.dumps(_outcome(_path, _variable)))


# The `onnx` blocks of a Markdown page: checking each as its fence says.

TABS = ("picture", "python", "results")

_OPTIONS = ("show", "file", "fragment", "error", "title", "linenums", "hl_lines", "id", "class")
_EXCLUSIVE = (("fragment", "show"), ("fragment", "file"), ("fragment", "error"), ("error", "show"))


@dataclass
class Checked:
    """A block, with what checking it found."""

    block: Block
    options: dict[str, str] = field(default_factory=dict)
    model: Model | None = None
    script: tuple[str, str] | None = None
    """The Python that made the model, and what it printed."""
    outcomes: list[Outcome] = field(default_factory=list)
    expected_errors: list[Problem] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    """Those of the block and its model. Each outcome has its own."""

    @property
    def tabs(self) -> list[str]:
        return list(dict.fromkeys(filter(None, self.options.get("show", "").split(","))))


def check_block(block: Block, folder: Path, settings: Settings) -> Checked:
    """Check a block's model and run its examples. `folder` is that of its page."""
    checked = Checked(block)
    try:
        if not block.is_closed:
            raise ModelkitError(f"this block is not closed by a line of {block.marks} as far in")
        checked.options = options = _options(block)
        if "error" in options:
            _expect_error(checked, folder)
        elif "fragment" not in options:
            checked.model = model = _checked_model(checked, folder)
            source = source_of(model)
            # Showing the results is reason enough for an example.
            must_expect = "results" not in checked.tabs
            for document in dict.fromkeys([source.document if source else block.body, block.body]):
                checked.outcomes += run_examples(model, document, settings, must_expect=must_expect)
    except (ParseError, CheckError) as error:
        checked.problems = [
            p if p.line else block.fence.problem(0, p.message) for p in error.problems
        ]
    except ModelkitError as error:
        checked.problems = [block.fence.problem(0, str(error))]
    return checked


def _options(block: Block) -> dict[str, str]:
    def refusal(word: str, message: str) -> ParseError:
        return block.fence.error(max(info.find(word, 1), 0), message)

    info, options = block.fence.text, dict[str, str]()
    words = shlex.shlex(re.sub(r'("[^"]*")|[{}]', lambda match: match[1] or " ", info), posix=True)
    words.whitespace_split, words.commenters, words.escape = True, "", ""
    try:
        given = list(words)
    except ValueError:
        raise refusal('"', "a quote is not closed") from None
    del given[next(i for i, word in enumerate(given) if word.lower().lstrip(".") in LANGUAGES)]
    for word in given:
        key, _, value = word.partition("=")
        if word[:1] in ("#", "."):  # The short forms of an attribute list.
            key, value = "id" if word[0] == "#" else "class", word[1:]
        if key not in _OPTIONS:
            hint = did_you_mean(key, _OPTIONS) or f"; the options are {', '.join(_OPTIONS)}"
            raise refusal(key, f"an onnx block has no option {key!r}{hint}")
        if not value and key not in ("fragment", "error"):
            raise refusal(key, f"{key} needs a value, as in show=picture")
        options[key] = f"{options[key]} {value}" if key == "class" and key in options else value
    if not re.fullmatch(r"[0-9]{1,9}( .*)?", options.get("linenums", "1")):
        raise refusal("linenums", 'linenums is the number of the first line, as in linenums="1"')
    for tab in filter(None, options.get("show", "").split(",")):
        if tab not in TABS:
            raise refusal(tab, f"there is no tab {tab!r}; the tabs are {', '.join(TABS)}")
    for one, other in _EXCLUSIVE:
        if one in options and other in options:
            raise refusal(other, f"{other} does not go with {one}")
    return options


def _expect_error(checked: Checked, folder: Path) -> None:
    wanted, fence = " ".join(checked.options["error"].split()), checked.block.fence
    try:
        _checked_model(checked, folder)
    except (ParseError, CheckError) as error:
        checked.expected_errors = error.problems
    else:
        raise ModelkitError("this block is marked as an error, but its model is valid")
    messages = [problem.reason for problem in checked.expected_errors]
    if not any(wanted in " ".join(message.split()) for message in messages):
        raise fence.error(0, f"expected an error with {wanted!r}, but got:\n" + "\n".join(messages))


def _checked_model(checked: Checked, folder: Path) -> Model:
    block, name = checked.block, checked.options.get("file")
    if name is None:
        model = parse_document(block.body)
    elif any(isinstance(element, Token) and element.text for element in tokens(block.body)):
        raise ModelkitError("a block with file= holds only examples and other comments")
    else:
        script = re.fullmatch(r"(.*\.py)(?::(\w+))?", name)
        path = _located(script[1] if script else name, folder)
        if script:
            model, printed = run_script(path, script[2] or "model")
            checked.script = read_text(path).removeprefix("\ufeff"), printed
        else:
            model = load(path)
    model.check()
    return model


def _located(name: str, folder: Path) -> Path:
    """A page may come from anyone, so it can neither show nor run a file outside its project."""
    path = next(filter(os.path.isfile, (folder / name, Path(name))), None)
    if path is None:
        raise ModelkitError(
            f"there is no file '{brief(name)}' beside the page or in the working directory"
        )
    sites = (f for f in folder.resolve().parents if any(f.glob("mkdocs.y*ml")))
    project = (folder, Path(), *islice(sites, 1))
    if not any(path.resolve().is_relative_to(root.resolve()) for root in project):
        raise ModelkitError(
            f"{name!r} is outside the project: the page's folder, the working directory, and the "
            "folder of mkdocs.yml"
        )
    return path
