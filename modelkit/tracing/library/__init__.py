"""Compiled functions of other libraries, written as ordinary Python for the tracer to convert.

Importing this registers them. What a library's own source can supply is not here.
"""

from modelkit.tracing.library import arrays, digits, estimators, mapping, samples, scalars  # noqa: F401
