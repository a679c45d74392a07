"""The adapters and lowerings of single operators."""

from modelkit.passes.opset.operators import (  # noqa: F401
    arguments,
    attention,
    formulas,
    legacy,
    normalization,
    quantization,
    resize,
    semantics,
)
