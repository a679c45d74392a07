"""NumPy's functions, operators and indexing on graph values. Importing this registers them."""

from modelkit.builder.numpy import (  # noqa: F401
    arguments,
    arithmetic,
    assignment,
    bits,
    complex_values,
    counting,
    creation,
    cumulative,
    fourier,
    indexing,
    joining,
    logic,
    matrices,
    products,
    ranking,
    rearranging,
    reductions,
    searching,
    shapes,
    special,
    transcendental,
    windows,
    writes,
)

arguments.accept_arrays()
