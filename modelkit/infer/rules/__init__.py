"""Our own rules of inference, by family. Importing a family registers its rules."""

from modelkit.infer.rules import (  # noqa: F401
    attention,
    contrib,
    elementwise,
    indexing,
    layout,
    ml,
    normalization,
    products,
    sequences,
    sources,
    windows,
)
