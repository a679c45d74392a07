import ast
import runpy
from pathlib import Path

import onnx

from modelkit.ops.schemas import operator_history

TOOL = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "operator_stub.py"))


def test_the_stub_is_fresh():
    stored = TOOL["PATH"].read_text(encoding="utf-8")
    functions = {node.name for node in ast.parse(stored).body if isinstance(node, ast.FunctionDef)}
    assert {f"_{name}" for _, name in operator_history()} <= functions
    if f"from onnx {onnx.__version__} " in stored:  # An older onnx knows only a part of it.
        assert stored == TOOL["stub"]()
