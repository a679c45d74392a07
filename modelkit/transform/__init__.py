"""Transforms: each maps a model proto to a new one, and leaves held weights as they are."""
