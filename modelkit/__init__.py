"""Author ONNX models in Python: a fluent builder, lossless text, and an engine to check them."""
