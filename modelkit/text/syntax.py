"""The words, names and strings of ONNX text, which the parser and the printer must agree on."""

from __future__ import annotations

import re
from functools import cache
from typing import Any

from onnx import GraphProto, TensorProto

from modelkit.errors import BuildValueError
from modelkit.protos import nodes
from modelkit.protos.elements import DTYPES, ELEMENT_NAMES, bit_width, kind_of
from modelkit.protos.tensors import decode_text, encode_text

ELEMENT_CODES = {name: code for code, name in ELEMENT_NAMES.items()}
TYPE_WORDS = frozenset([*ELEMENT_CODES, "seq", "optional", "map", "sparse_tensor", "opaque"])

KIND_NAMES = {kind: name.lower() for kind, name in nodes.KIND_NAMES.items()}
KINDS: dict[str, Any] = {name: kind for kind, name in KIND_NAMES.items()}

MODEL_KEYS = (
    "ir_version",
    "opset_import",
    "producer_name",
    "producer_version",
    "domain",
    "model_version",
    "doc_string",
    "metadata_props",
)
FUNCTION_KEYS = ("domain", "overload", "opset_import", "doc_string")
TRAINING_KEYS = ("initialization", "algorithm", "initialization_binding", "update_binding")

# Protobuf loads messages up to 100 deep. A subgraph takes three of those levels and a container
# type two, and what is left over serves the model around them and the innermost shape.
MAX_DEPTH = 90
GRAPH_DEPTH = 3
CONTAINER_DEPTH = 2
TOO_DEEP = (
    f"the nesting is too deep: the limit is {MAX_DEPTH // GRAPH_DEPTH} subgraphs "
    f"or {MAX_DEPTH // CONTAINER_DEPTH} container types"
)

IDENTIFIER = r"[A-Za-z_][A-Za-z0-9_]*+"
STRING = r'"[^"\\]*+(?:\\[\s\S][^"\\]*+)*+"'
PLAIN_NAME = rf'(?:{IDENTIFIER}|"[ !#-+\--\[\]-~]*+")'
"""A name with no comma and no escape."""
LOOSE_ESCAPE = r'\\["\\]'
"""What is passed over in a string that is not closed, or each of its quotes would open another."""
WELL_ESCAPED = r"""(?:[^\\]++|\\[nrt\\"']|\\x[0-9a-fA-F]{2})*+"""
NUMBER = r"[+-]?(?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][+-]?[0-9]++)?"
NAN_WITH_BITS = r"nan\(0x[0-9a-fA-F]++\)"
ANNOTATION_MARK = r"@(?:[ \t]|[a-z_]++[:{.\[])"
"""What follows `#` in an annotation. Anything else, such as `#@todo`, is a comment."""

# Characters that act on a terminal or an editor, and bytes that are not UTF-8. The list is fixed,
# unlike `str.isprintable`, so that the text is the same under every Python.
_HIDDEN = r"\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ufeff\udc80-\udcff"
_ESCAPES = {"\n": r"\n", "\r": r"\r", "\t": r"\t", '"': r"\"", "\\": r"\\"}


@cache
def pattern(source: str) -> re.Pattern[str]:
    """A regular expression, compiled at its first use so that importing stays quick."""
    return re.compile(source)


def is_identifier(name: str) -> bool:
    return name.isidentifier() and name.isascii()


def is_special_float(word: str) -> bool:
    return len(word) < 9 and word.lower() in ("inf", "infinity", "nan")


def inner_name(value: GraphProto | TensorProto) -> str:
    """The name of an attribute's graph or tensor, or a stand-in where onnx's parser needs one."""
    name = checked_text(value.name)
    if isinstance(value, TensorProto):
        return name if is_identifier(name) else ""
    word = pattern("[^A-Za-z0-9_]").sub("_", name)
    is_taken = word in TYPE_WORDS or is_special_float(word.partition("_")[0])
    return word if is_identifier(word) and not is_taken else f"graph_{word}"


def is_unpacked(code: int) -> bool:
    """Whether an element type is an integer under 8 bits, whose values follow `unpacked`."""
    return code in DTYPES and kind_of(DTYPES[code]) in "iu" and bit_width(code) < 8


def checked_text(text: str | bytes) -> str:
    """The value of a string field. Protobuf hands over bytes when a file held invalid UTF-8."""
    if isinstance(text, bytes):
        raise BuildValueError(f"cannot write {text[:80]!r} as text: ONNX needs it to be UTF-8")
    return text


def has_hidden(text: str) -> bool:
    return not text.isprintable() and pattern(f"[{_HIDDEN}]").search(text) is not None


def quote(text: str) -> str:
    """A plain string, in which a backslash only keeps the next character."""
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def unquote(token: str) -> str:
    inner = token[1:-1]
    if "\\" not in inner:
        return inner
    return "\\".join([part.replace("\\", "") for part in inner.split("\\\\")])


def escape(text: str | bytes) -> str:
    """A string with real escapes, which fits on one line whatever it holds."""

    def spell(match: re.Match[str]) -> str:
        char = match[0]
        return _ESCAPES.get(char) or "".join(f"\\x{byte:02x}" for byte in encode_text(char))

    text = decode_text(text) if isinstance(text, bytes) else text
    return '"' + pattern(rf'[\n\t"\\{_HIDDEN}]').sub(spell, text) + '"'


def unescape(inner: str) -> bytes:
    """The bytes that `WELL_ESCAPED` text stands for. Its escapes are a subset of Python's."""
    return inner.encode().decode("unicode_escape").encode("latin-1")
