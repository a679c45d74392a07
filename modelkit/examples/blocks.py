"""The `onnx` blocks of a Markdown page: finding them, and checking each as its fence says."""

from __future__ import annotations

import contextlib
import io
import re
import runpy
import shlex
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from onnx import ModelProto

from modelkit.errors import CheckError, ModelkitError, ParseError, Problem, did_you_mean
from modelkit.examples.run import Outcome, Settings, run_examples
from modelkit.model import Model, load, parse_document, source_of
from modelkit.text.excerpts import Document
from modelkit.text.tokens import Token, tokens

TABS = ("picture", "python", "results")
LANGUAGES = ("onnx", "onnxtxt")

_OPTIONS = ("show", "file", "fragment", "error", "title", "linenums", "hl_lines")
_EXCLUSIVE = (("fragment", "show"), ("fragment", "file"), ("fragment", "error"), ("error", "show"))
_OPENING = re.compile(r"((?:[ \t>]|[-*+] |\d+[.)] )*)(`{3,}(?=[^`]*$)|~{3,})[ \t]*(.*)")


@dataclass
class Block:
    """A block lies from the line `first` to the line `last`, its fences, which count from 0."""

    first: int
    last: int
    margin: str
    """What stands before the opening fence: an indent, or the marks of a quotation or a list."""
    fence: Document
    """What follows the opening fence."""
    body: Document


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


def find_blocks(page: str, filename: str = "") -> Iterator[Block]:
    """A fence inside a block of another language is only text."""
    lines = [line.rstrip("\r") for line in Document.of_file(page).text.split("\n")]
    numbered = enumerate(lines)
    for first, line in numbered:
        if not (opening := _OPENING.match(line)):
            continue
        margin, marks, info = opening.groups()
        closing = re.compile(rf"[ \t>]{{0,{len(margin) + 3}}}{marks}{marks[0]}*\s*")
        last = next((index for index, line in numbered if closing.fullmatch(line)), len(lines))
        if re.match(rf"\{{? *\.?(?:{'|'.join(LANGUAGES)})(?![^\s}}])", info, re.IGNORECASE):
            indent = re.compile(rf"[ \t{'>' if '>' in margin else ''}]{{0,{len(margin)}}}")
            body = "".join(indent.sub("", line, count=1) + "\n" for line in lines[first + 1 : last])
            fence = Document(info, filename, first, opening.start(3))
            yield Block(
                first, last, margin, fence, Document(body, filename, first + 1, len(margin))
            )


def check_block(block: Block, folder: Path, settings: Settings) -> Checked:
    """Check a block's model and run its examples. `folder` is that of its page."""
    checked = Checked(block)
    try:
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

    info, options = block.fence.text, {}
    words = shlex.shlex(re.sub(r'("[^"]*")|[{}]', lambda match: match[1] or " ", info), posix=True)
    words.whitespace_split, words.commenters, words.escape = True, "", ""
    try:
        _, *given = words
    except ValueError:
        raise refusal('"', "a quote is not closed") from None
    for word in given:
        key, _, value = word.partition("=")
        if key not in _OPTIONS:
            hint = did_you_mean(key, _OPTIONS) or f"; the options are {', '.join(_OPTIONS)}"
            raise refusal(key, f"an onnx block has no option {key!r}{hint}")
        if not value and key not in ("fragment", "error"):
            raise refusal(key, f"{key} needs a value, as in show=picture")
        options[key] = value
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
    # Only the message counts: the line that it quotes may well hold the same words.
    messages = [
        re.sub(r"^.*?:\d+:\d+: (.*)\n.*\n *\^", r"\1", p.message) for p in checked.expected_errors
    ]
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
        model = _run_script(checked, path, script[2] or "model") if script else load(path)
    model.check()
    return model


def _located(name: str, folder: Path) -> Path:
    for path in (folder / name, Path(name)):
        if path.is_file():
            return path
    raise ModelkitError(f"there is no file {name!r} beside the page or in the working directory")


def _run_script(checked: Checked, path: Path, variable: str) -> Model:
    """Run a file as `python` would, except that it is not `__main__`."""
    saved = sys.argv, sys.path[:]
    sys.argv = [str(path)]
    sys.path.insert(0, str(path.parent))
    try:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            names = runpy.run_path(str(path))
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        place = "".join(
            [f":{frame.lineno}" for frame in frames if frame.filename == str(path)][-1:]
        )
        raise ModelkitError(f"{path}{place} raised {type(error).__name__}: {error}") from error
    finally:
        sys.argv, sys.path[:] = saved
    if not isinstance(model := names.get(variable), Model | ModelProto):
        raise ModelkitError(
            f"{path} leaves no model in {variable!r}; name the variable as in {path.name}:net"
        )
    checked.script = path.read_text("utf-8-sig"), printed.getvalue()
    return Model(model)
