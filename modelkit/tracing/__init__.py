"""The tracer: ordinary Python, run on values.

`source` finds a function's definition, and `statements` and `expressions` rewrite it into calls on
a `Frame`, told by `liveness` which variables matter. Those calls run as plain Python until they
meet a value. `calls` converts each callee in its turn, or stands in for it with `builtins`, `text`
or `library`. When a condition or an iterable is a value, `branches`, `loops` and `carrying` trace
the bodies, `places` finds what they changed, and `joining` makes one value of what two paths leave.
`stacking` rewrites the Loops when the graph is written. `run` holds what all the frames of one call
share, and `entry` and `trace` start one.
"""
