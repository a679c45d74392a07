"""The builder: graphs, values, operators, control flow, functions and tracing."""

from modelkit.builder import numpy  # noqa: F401  # Importing it registers NumPy's functions.
