"""Move a model to another opset.

`convert` walks the blocks and functions. Each node steps through the versions of its operator,
with an adapter where a step needs more than the schemas show. A node that cannot
go all the way down is lowered: written with simpler operators.
"""
