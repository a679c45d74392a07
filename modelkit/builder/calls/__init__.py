"""The way of a call, from `op.X(...)` to a node.

`dispatch` chooses the operator, `arguments` sorts and coerces what it is given, and `append` infers
the results and adds the node. `bodies` traces the functions of If, Loop, Scan and SequenceMap.
"""
