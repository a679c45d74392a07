"""A Pygments lexer for ONNX text. Pygments finds it by entry point, under the alias `onnx`."""

from __future__ import annotations

from typing import Any, ClassVar

from pygments import token
from pygments.lexer import RegexLexer, bygroups, words
from pygments.token import Comment, Keyword, Name, Number, Operator, Punctuation, String, Whitespace

from modelkit.text import syntax
from modelkit.text.syntax import IDENTIFIER, STRING

_KEYS = {
    *syntax.MODEL_KEYS,
    *syntax.FUNCTION_KEYS,
    *syntax.TRAINING_KEYS,
    "values",
    "indices",
}
_AN_OPERATOR = rf"(?!(?:{'|'.join(sorted(syntax.TYPE_WORDS))})\b){IDENTIFIER}(?:\.{IDENTIFIER})*+"


class OnnxLexer(RegexLexer):
    """ONNX text, with modelkit's additions."""

    name = "ONNX"
    aliases: ClassVar[list[str]] = ["onnx", "onnxtxt"]
    filenames: ClassVar[list[str]] = ["*.onnxtxt", "*.onnxtext"]
    url = "https://onnx.ai/onnx/repo-docs/Syntax.html"

    tokens: ClassVar[dict[str, list[Any]]] = {
        "root": [
            (r"\s+", Whitespace),
            (rf"#{syntax.ANNOTATION_MARK}.*", Comment.Preproc),
            (r"#.*", Comment.Single),
            (r"\.\.\.[^}\n]*", Comment.Special),  # Where a shortened tensor stops.
            (rf"b?{STRING}", String),
            (rf"{syntax.NAN_WITH_BITS}|[+-]?(?i:infinity|inf|nan)\b", Number.Float),
            (r"[+-]?[0-9]++(?![.eE])", Number.Integer),
            (syntax.NUMBER, Number.Float),
            (rf"@\s*+(?:{IDENTIFIER}|{STRING})", Name.Variable),
            (
                rf"(=)(\s*+)({_AN_OPERATOR})(?=\s*[(<:])",
                bygroups(Operator, Whitespace, Name.Function),  # type: ignore[no-untyped-call]
            ),
            (words(sorted(_KEYS), suffix=r"(?=\s*:)"), Keyword),
            (words(sorted({*syntax.TYPE_WORDS, *syntax.KINDS}), suffix=r"\b"), Keyword.Type),
            (r"(?:unpacked|training_info|[A-Z][A-Za-z0-9_]+Proto)(?=\s*\{)|list(?=\s*\[)", Keyword),
            (r"(?:true|false)\b", Keyword.Constant),
            (IDENTIFIER, Name),
            (r"=>|[=?]", Operator),
            (r"[()\[\]{}<>,:.]", Punctuation),
            (syntax.LOOSE_ESCAPE, token.Error),
        ]
    }
