"""Change the float type that a model computes in."""
