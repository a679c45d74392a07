"""onnxruntime's own operators, built from the standard kernels. See `ops/contrib.py`."""
