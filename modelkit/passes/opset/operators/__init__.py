"""The adapters and lowerings of single operators."""

from modelkit.passes.opset.operators import arguments, attention, formulas, semantics  # noqa: F401
