"""ONNX text that loses nothing: replacements for `onnx.parser` and `onnx.printer`."""

from modelkit.text.parser import parse_function, parse_graph, parse_model, parse_node, parse_type
from modelkit.text.printer import to_text

__all__ = ["parse_function", "parse_graph", "parse_model", "parse_node", "parse_type", "to_text"]
