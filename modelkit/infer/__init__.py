"""Inference of types, shapes and small values, and the check that rests on it."""
