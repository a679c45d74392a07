"""Types, tensors, attributes, schemas and versions: the vocabulary of ONNX protos."""
