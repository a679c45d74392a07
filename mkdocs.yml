site_name: modelkit
site_description: Author ONNX models in Python

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]
  palette:
    primary: teal

nav:
  - Start:
      - Tutorial: index.md
      - Recipes: recipes.md
      - Examples: examples.md
      - Coming from other libraries: coming-from.md
  - Author:
      - Tensors and types: types.md
      - Building: building.md
      - Tracing Python: tracing.md
      - NumPy on values: numpy.md
      - The array API: array-api.md
      - Control flow and functions: control-flow.md
      - Inference and checking: inference.md
      - From an error to your line: errors.md
  - Existing models:
      - Composing and editing: existing-models.md
      - Transforms: transforms.md
      - Changing the opset: opsets.md
      - Comparing models: diff.md
      - Simplifying and rewriting: rewriting.md
      - Precision and batch size: precision-and-batch.md
      - Files and large models: files.md
  - Text:
      - ONNX text: text.md
      - Models as source files: source-files.md
      - Models in your documentation: sites.md
  - Run:
      - The engine: engine.md
      - Verifying: verifying.md
      - Accuracy: accuracy.md
      - Shrinking: shrinking.md
      - The command line: command-line.md
  - Reference:
      - API: reference.md
      - Operators: operators.md
      - "NumPy's functions": numpy-functions.md
      - Differences from onnxruntime: differences.md
      - Limits: limits.md
      - Performance: performance.md
      - Architecture: architecture.md
      - Contributing: contributing.md

markdown_extensions:
  - modelkit
  - tables
  - md_in_html
  - pymdownx.highlight
  - pymdownx.snippets:
      check_paths: true
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format
  - pymdownx.tabbed:
      alternate_style: true
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            members_order: source
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            filters: ["!^_", "!^(over|bundle)$"]
