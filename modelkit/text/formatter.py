"""`mk.text.format`: a text in the printer's layout, with its comments and spellings.

It works on tokens, since a proto keeps neither spellings nor the order of everything. The text has
been parsed by then, so the brackets alone show what each part is.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from re import Match

from onnx import FunctionProto

from modelkit.errors import ParseError
from modelkit.text import layout
from modelkit.text.layout import BLANK, STEP, Comment, Parts, block, listed, newline
from modelkit.text.parser import read_part
from modelkit.text.read_models import Parser
from modelkit.text.scanner import CLOSERS, Document, Token, tokens
from modelkit.text.syntax import TYPE_WORDS


@dataclass(slots=True)
class _Group:
    """A pair of brackets and what they hold. Its `text` is the opening one."""

    text: str
    line_feeds: int
    inside: _Phrase

    @property
    def brackets(self) -> str:
        return self.text + CLOSERS[self.text]


_Element = Token | Comment | _Group
_Phrase = list[_Element]
_Write = Callable[[_Phrase, str], Parts]


def format(text: str) -> str:
    """Lay out the text of a model or of a lone function as the printer would.

    Comments, blank lines between groups, the order of items and the spelling of numbers, names and
    strings are kept. The model never changes, and formatting the result changes nothing.

    Args:
        text: A model or a function, which must parse but need not be valid.

    Returns:
        The text, with a line feed ending each line.

    Raises:
        ParseError: The text does not parse. Its `problems` lists every error.

    Example:
        >>> print(mk.text.format("g(float[N, 2] x)=>(y){y=Elu<alpha=.50>(x) # soft\\n}"), end="")
        g (float[N,2] x) => (y) {
          y = Elu(x) <alpha = .50>  # soft
        }
    """
    return format_document(Document.of_file(text))


def format_document(document: Document) -> str:
    parts: Parts = []
    stream = tokens(document, dict(_lines(_plain_nodes(document))))
    for unit in _split(_tree(stream), lambda last, _: last == "{"):
        parts += [newline(), newline()] if parts and _code(unit) else []
        parts += _unit(unit)
    return "".join(layout.chunks([*parts, newline()]))


def _plain_nodes(document: Document) -> list[Match[str]]:
    """What is neither a model nor a function has the errors of the reading that got further."""
    parser = Parser(document, raw_above=0)
    parser.plain_nodes = []
    try:
        parser.model()
    except ParseError as as_model:
        try:
            read_part(document, FunctionProto(), Parser.function, "function")
        except ParseError as as_function:
            raise max(as_model, as_function, key=attrgetter("line", "column")) from None
        return []
    return parser.plain_nodes


def _lines(nodes: list[Match[str]]) -> Iterator[tuple[int, tuple[str, int]]]:
    """A node that the parser read with one match is laid out here, and then moves as one token."""

    @cache
    def laid_out(attributes: str) -> str:
        node = _node(_tree(tokens(Document(f"= (){attributes}"))), "")
        return "".join(map(str, node)).removeprefix("= ()")

    for match in nodes:
        name, outputs, domain, op_type, before, inputs, after, gap = match.groups("")
        if "\n" not in (attributes := before or after):
            call = f"{outputs} = {domain}{op_type}({inputs})".replace(", ", ",").replace(",", ", ")
            line = (name and f"[{name}] ") + call + (attributes and laid_out(attributes))
            yield match.start(), (line, match.end() - len(gap))


# Finding the parts


def _tree(stream: Iterator[Token | Comment]) -> _Phrase:
    phrase: _Phrase = []
    for element in stream:
        if isinstance(element, Comment):
            phrase.append(element)
        elif element.text in CLOSERS:
            phrase.append(_Group(element.text, element.line_feeds, _tree(stream)))
        elif element.text in ("", ")", ">", "]", "}"):
            break
        else:
            phrase.append(element)
    return phrase


def _code(phrase: _Phrase) -> list[Token | _Group]:
    return [element for element in phrase if not isinstance(element, Comment)]


def _find(phrase: _Phrase, text: str) -> int:
    """The position of the first such token or group, or -1."""
    for index, element in enumerate(phrase):
        if element.text == text:
            return index
    return -1


def _first_word(phrase: _Phrase) -> int:
    """The position after any comments and annotations."""
    found = (index for index, element in enumerate(phrase) if element.text[:1] not in ("", "#"))
    return next(found, len(phrase))


def _has_comments(element: _Element) -> bool:
    if isinstance(element, _Group):
        return any(map(_has_comments, element.inside))
    return element.text.startswith("#")


def _split(phrase: _Phrase, is_boundary: Callable[[str, str], bool]) -> list[_Phrase]:
    """Cut between two tokens or groups. Comments go with what follows, or else alone."""
    parts: list[_Phrase] = []
    waiting: _Phrase = []
    for element in phrase:
        waiting.append(element)
        if not isinstance(element, Comment):
            if not parts or is_boundary(parts[-1][-1].text, element.text):
                parts.append([])
            parts[-1] += waiting
            waiting = []
    return [*parts, waiting] if waiting else parts


def _items(phrase: _Phrase) -> list[_Phrase]:
    """The items between commas. Nothing before a comma is an omitted operand."""
    items = _split(phrase, lambda last, _: last == ",")
    for item in items:
        if item[-1].text == ",":
            item[-1:] = [] if len(_code(item)) > 1 else [Token('""', 0, _code(item)[0].line_feeds)]
    return items


def _each(write: _Write, items: list[_Phrase], indent: str) -> list[Parts]:
    """The items of a list that may take several lines, with the blank lines between them."""
    return [
        [*(_gap_before(item) if index else []), *write(item, indent + STEP)]
        for index, item in enumerate(items)
    ]


def _gap_before(phrase: _Phrase) -> Parts:
    return [BLANK] if not isinstance(phrase[0], Comment) and phrase[0].line_feeds > 1 else []


# Models and graphs


def _unit(phrase: _Phrase) -> Parts:
    """A graph or a function, each with its header, or training info, or a model's literal."""
    start = _first_word(phrase)
    first = phrase[start] if start < len(phrase) else None
    if isinstance(first, _Group):
        header = listed("<>", _each(_setting, _items(first.inside), ""), "", 0)
        rest = phrase[start + 1 :]
        return [*_words(phrase[:start], ""), *header, newline(), *_gap_before(rest), *_unit(rest)]
    if _find(phrase, "=>") >= 0:
        return [*_words(phrase[:start], ""), *_graph(phrase[start:], "")]
    if first and first.text == "training_info" and isinstance(body := phrase[-1], _Group):
        settings = _each(_setting, _items(body.inside), "")
        return [*_words(phrase[:-1], ""), " ", *block("{}", settings, "")]
    return _words(phrase, "")


def _setting(phrase: _Phrase, indent: str) -> Parts:
    """`key: value`, in a header or in training info."""
    index = _find(phrase, "[")
    if index < 0 or not isinstance(pairs := phrase[index], _Group):
        return _item(phrase, indent)
    is_opsets = _find(phrase, "opset_import") >= 0
    items = _each(_opset if is_opsets else _words, _items(pairs.inside), indent)
    column = layout.OPSETS_COLUMN if is_opsets else layout.PAIRS_COLUMN
    return [
        *_words(phrase[:index], indent),
        " ",
        *listed("[]", items, indent, column),
        *_words(phrase[index + 1 :], indent),
    ]


def _opset(phrase: _Phrase, indent: str) -> Parts:
    return [" :" if part == ":" else part for part in _words(phrase, indent)]


def _item(phrase: _Phrase, indent: str) -> Parts:
    """An item of a list, which may end with a subgraph."""
    arrow = _find(phrase, "=>")
    if arrow < 0:
        return _words(phrase, indent)
    name = max(index for index in range(arrow) if isinstance(phrase[index], Token))
    lead = _words(phrase[:name], indent)
    space = [" "] if _first_word(phrase) < name else []
    return [*lead, *space, *_graph(phrase[name:], indent)]


def _graph(phrase: _Phrase, indent: str) -> Parts:
    """A graph or a function, from its name on."""
    parts: Parts = [phrase[0].text, " "]
    inputs: list[Parts] = []
    arrow: Parts | None = None  # What lies between the inputs and the outputs, while it is read.
    is_past_outputs = False
    for element in phrase[1:]:
        if isinstance(element, Comment):
            (parts if arrow is None else arrow).append(element)
        elif isinstance(element, Token):
            arrow = [*(arrow or []), " => "]
        elif element.text == "{":
            parts += [" ", *block("{}", _each(_node, _nodes(element.inside), indent), indent, "")]
        elif element.text == "(" and arrow is None:
            inputs, arrow = _each(_item, _items(element.inside), indent), []
        elif element.text == "(":
            outputs = _each(_item, _items(element.inside), indent)
            parts = layout.signature(parts, inputs, arrow or [], outputs, indent)
            arrow, is_past_outputs = None, True
        elif items := _each(_item, _items(element.inside), indent):
            if is_past_outputs:
                parts += [" ", *block("<>", items, indent)]
            else:
                parts += [*listed("<>", items, indent, layout.column_after(parts)), " "]
    return parts


# Nodes


def _nodes(phrase: _Phrase) -> list[_Phrase]:
    """A node ends with its inputs, or with the attributes after them, or is one of `_lines`."""

    def is_boundary(last: str, next: str) -> bool:
        return last[-1] in "(<)>" and last[0] != "#" and next not in ("(", "<")

    return _split(phrase, is_boundary)


def _node(phrase: _Phrase, indent: str) -> Parts:
    if (sign := _find(phrase, "=")) < 0:
        return _words(phrase, indent)
    start = _first_word(phrase)
    parts = _words(phrase[:start], indent)
    if isinstance(name := phrase[start], _Group):
        parts += ["[", *_words(name.inside, indent), "] "]
        start += 1
    for index, output in enumerate(outputs := _items(phrase[start:sign])):
        parts += [", "] if index and _code(output) else []
        parts += _words(output, indent)
    parts.append(" = " if any(map(_code, outputs)) else "= ")
    for element in _attributes_last(phrase[sign + 1 :]):
        if not isinstance(element, _Group):
            parts.append(element if isinstance(element, Comment) else element.text)
        elif element.text == "(":
            parts += _values(element, indent)
        else:
            parts += [" ", *listed("<>", _each(_item, _items(element.inside), indent), indent)]
    return parts


def _attributes_last(call: _Phrase) -> _Phrase:
    """Attributes follow the inputs, unless that would change the order of comments."""
    call = [e for e in call if not (isinstance(e, _Group) and e.text == "<" and not e.inside)]
    attributes, inputs = _find(call, "<"), _find(call, "(")
    if 0 <= attributes < inputs == len(call) - 1:
        if not _has_comments(call[inputs]):
            call.insert(attributes, call.pop())
        elif not _has_comments(call[attributes]):
            call.append(call.pop(attributes))
    return call


# Words and values


def _words(phrase: _Phrase, indent: str) -> Parts:
    parts: Parts = []
    last = ""
    for element in phrase:
        if isinstance(element, Comment):
            parts.append(element)
            continue
        is_type = last in TYPE_WORDS and element.text in ("[", "(")
        if not (is_type or last in ("", "@") or element.text == ":"):
            parts.append(" ")
        if isinstance(element, Token):
            parts += [element.text, newline(indent)] if element.is_annotation else [element.text]
        elif is_type:
            parts += _type(element, last, indent)
        elif last == "list" and element.text == "[":
            parts += listed("[]", _each(_item, _items(element.inside), indent), indent)
        else:
            parts += _values(element, indent)
        last = "" if element.text.startswith("#") else element.text
    return parts


def _type(group: _Group, word: str, indent: str) -> Parts:
    """The brackets after a type's word, which always take one line."""
    code = _code(group.inside)
    spare = code[-1] if code and code[-1].text == "," and group.text == "[" else None
    parts: Parts = [group.text]
    last = ""
    for element in group.inside:
        if isinstance(element, Comment):
            parts.append(element)
        elif element is not spare:
            if isinstance(element, _Group) and element.text == "{":  # A type's literal.
                parts += [" ", *_values(element, indent)]
            elif isinstance(element, _Group):
                parts += _type(element, last, indent)
            else:
                parts.append(", " if (word, element.text) == ("map", ",") else element.text)
            last = element.text
    return [*parts, CLOSERS[group.text]]


def _values(group: _Group, indent: str) -> Parts:
    """A list that takes one line, unless it has comments: then it keeps the lines that it had."""
    has_comments = _has_comments(group)
    rows: list[Parts] = []
    for item in _items(group.inside):
        code = _code(item)
        if not rows or not code or (has_comments and _starts_line(item)):
            rows.append(_item(item, indent + STEP))
        else:
            rows[-1] += [", ", *_item(item, indent + STEP)]
    return listed(group.brackets, rows, indent)


def _starts_line(item: _Phrase) -> bool:
    return isinstance(item[0], Comment) or item[0].line_feeds > 0
