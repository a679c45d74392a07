"""The adapters and lowerings of single operators."""

from modelkit.transform.opset.operators import (  # noqa: F401
    arguments,
    attention,
    formulas,
    legacy,
    normalization,
    quantization,
    resize,
    semantics,
)
