"""`mk.simplify`, with one module for each kind of simplification."""

MAX_GROWTH = 16_384
"""The bytes that folding one node may add to a model, unless the user says otherwise."""
