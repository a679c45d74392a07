"""The builder: graphs, values, operators, control flow, functions and tracing."""

from modelkit.build import numpy  # noqa: F401  # Importing it registers NumPy's functions.
