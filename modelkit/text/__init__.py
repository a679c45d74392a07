"""ONNX text that loses nothing: replacements for `onnx.parser` and `onnx.printer`."""

from modelkit.text.formatter import format
from modelkit.text.parser import parse_function, parse_graph, parse_model, parse_node, parse_type
from modelkit.text.printer import to_text

__all__ = [
    "format",
    "parse_function",
    "parse_graph",
    "parse_model",
    "parse_node",
    "parse_type",
    "to_text",
]
