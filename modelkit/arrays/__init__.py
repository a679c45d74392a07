"""NumPy's functions, operators and indexing on graph values. Importing this registers them."""

from modelkit.arrays import (  # noqa: F401
    arithmetic,
    assignment,
    complex_values,
    core,
    creation,
    fourier,
    indexing,
    logic,
    matrices,
    products,
    rearranging,
    reductions,
    searching,
    shapes,
    transcendental,
)

core.accept_arrays()
