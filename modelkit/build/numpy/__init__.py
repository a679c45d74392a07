"""NumPy's functions, operators and indexing on graph values. Importing this registers them."""

from modelkit.build.numpy import (  # noqa: F401
    arithmetic,
    bits,
    joining,
    logic,
    products,
    reductions,
    shapes,
)
