"""NumPy's functions, operators and indexing on graph values. Importing this registers them."""

from modelkit.builder.numpy import (  # noqa: F401
    arithmetic,
    assignment,
    bits,
    creation,
    cumulative,
    indexing,
    joining,
    logic,
    products,
    rearranging,
    reductions,
    searching,
    shapes,
    transcendental,
)
