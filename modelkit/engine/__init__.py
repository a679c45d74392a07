"""The NumPy engine: kernels, the plans that string them together, and sessions."""
