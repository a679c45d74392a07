"""Kernels, one module for each family. `modelkit.engine.registry` says how to write one."""
