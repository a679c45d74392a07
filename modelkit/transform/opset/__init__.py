"""Move a model to another opset.

Each node steps through the versions of its operator (`steps`). Where a step needs more than the
schemas show, an adapter does it (`rewrite`); `convert` walks the graphs and functions.
"""

# Importing the adapters fills the tables.
from modelkit.transform.opset import arguments, expansions, legacy, resize, semantics  # noqa: F401
from modelkit.transform.opset.convert import with_opset

__all__ = ["with_opset"]
