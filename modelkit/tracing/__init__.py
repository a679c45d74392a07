"""The tracer: ordinary Python, run on values.

`source` finds a function's definition, and `statements`, `expressions` and `comprehensions` rewrite
it into calls on a `Frame`, told by `liveness` which variables matter. Those calls run as plain
Python until they meet a value. `calls` converts each callee in its turn, or stands in for it with
`builtins`, `classes`, `draws`, `text` or `library`. When a condition or an iterable is a value,
`branches` and `loops` trace the bodies, `places` finds what they changed, and `joining` makes one
value of what two paths leave. `run` holds what all the frames of one call share, and `entry` and
`trace` start one.
"""
