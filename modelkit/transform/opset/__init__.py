"""Move a model to another opset.

`convert` walks the graphs and functions. Each node steps through the versions of its operator
(`stepping`), with an adapter where a step needs more than the schemas show. A node that cannot
go all the way down is written with simpler operators (`lowering`).
"""

from modelkit.transform.opset import operators  # noqa: F401  # Importing them fills the tables.
from modelkit.transform.opset.convert import with_opset

__all__ = ["with_opset"]
