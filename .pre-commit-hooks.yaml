- id: modelkit-fmt
  name: modelkit fmt
  description: Lay out ONNX text, keeping its comments.
  entry: modelkit fmt
  language: python
  files: \.onnxte?xt$
- id: modelkit-check
  name: modelkit check
  description: Report every problem in ONNX text.
  entry: modelkit check
  language: python
  files: \.onnxte?xt$
