"""NumPy's functions, operators and indexing on graph values. Importing this registers them."""

from modelkit.build import symbols  # noqa: F401
