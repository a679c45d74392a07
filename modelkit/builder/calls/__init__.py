"""The way of a call, from `op.X(...)` to a node.

`dispatch` chooses the operator, `bind` sorts the arguments, `literals` and `attributes` coerce
them, and `append` infers the results and adds the node. `bodies` traces the functions that If,
Loop, Scan and SequenceMap take.
"""
