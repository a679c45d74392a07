"""onnxruntime in a process of its own, and what it can load."""
