"""The builder: graphs, values, operators, control flow and functions."""

import modelkit.arrays  # noqa: F401  # It lies above, and gives values NumPy's functions.
