"""Our own rules of inference, by family. Importing a family registers its rules."""

from modelkit.infer.rules import (  # noqa: F401
    attention,
    contrib,
    contrib_attention,
    elementwise,
    indexing,
    layout,
    ml_features,
    ml_models,
    normalization,
    products,
    quantization,
    recurrent,
    sampling,
    sequences,
    signal,
    slicing,
    sources,
    strings,
    training,
    windows,
)
