"""Running the examples in text files and in the `onnx` blocks of Markdown."""
