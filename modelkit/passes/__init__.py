"""Passes: each opens the graph of a model, changes it, and writes a new model."""
