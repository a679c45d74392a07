"""onnxruntime's own operators, built from the standard kernels. See `protos/contrib.py`."""
