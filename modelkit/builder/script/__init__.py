"""`@mk.script`: Python's own `if`, `while` and `for` on values.

`convert` finds a function's source, and `statements` and `expressions` rewrite it into calls on a
`Frame`. Those run as plain Python until a condition or an iterable is a value. Then `branches` and
`loops` trace the bodies, and carry whatever `places` finds that they changed.
"""
