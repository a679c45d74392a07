"""Compiled functions of other libraries, written as ordinary Python for the tracer to convert.

Importing this registers them. What a library's own source can supply is not here.
"""

from modelkit.tracing.library import (  # noqa: F401
    arrays,
    decompositions,
    filters,
    linear_systems,
    mapping,
    samples,
    scalars,
)
