"""`@mk.script`: Python's own `if`, `while` and `for` on values.

`convert` finds a function's source, and `statements`, `expressions` and `comprehensions` rewrite it
into calls on a `Frame`, told by `liveness` which variables matter. Those calls, with `iteration`,
`items` and `builtins` behind them, run as plain Python until a condition or an iterable is a value.
Then `branches` and `loops` trace the bodies, `places` finds what they changed, and `joining` makes
one value of what two paths leave. `run` holds what all the frames of one call share.
"""
