"""The `onnx` blocks of a Markdown page: checking each as its fence says."""

from __future__ import annotations

import os
import re
import shlex
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from modelkit.errors import CheckError, ModelkitError, ParseError, Problem, did_you_mean
from modelkit.examples.fences import LANGUAGES, Block
from modelkit.examples.run import Outcome, Settings, run_examples
from modelkit.examples.scripts import run_script
from modelkit.model import Model, load, parse_document, source_of
from modelkit.storage.files import read_text
from modelkit.text.excerpts import brief
from modelkit.text.tokens import Token, tokens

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
