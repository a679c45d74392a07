"""NumPy's functions, operators and indexing on graph values. Importing this registers them."""

from modelkit.builder.numpy import (  # noqa: F401
    analysis,
    arithmetic,
    assignment,
    bits,
    creation,
    indexing,
    joining,
    logic,
    products,
    rearranging,
    reductions,
    running,
    searching,
    shapes,
)
