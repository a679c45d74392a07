site_name: modelkit
site_description: Author ONNX models in Python

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]
  palette:
    primary: teal

extra_css: [css/manual.css]

validation:
  anchors: warn
  omitted_files: warn

nav:
  - Start:
      - Tutorial: index.md
      - Recipes: recipes.md
      - Coming from other libraries: coming-from.md
  - Write:
      - Building: building.md
      - Control flow and functions: control-flow.md
      - Tracing Python: tracing.md
      - Checking and debugging: checking.md
  - Change:
      - Editing: editing.md
      - Optimizing: optimizing.md
  - Store:
      - Files and large models: files.md
      - Models as text: text.md
      - Models in your documentation: sites.md
  - Run:
      - Running: engine.md
      - Verifying: verifying.md
      - Accuracy: accuracy.md
      - The command line: command-line.md
  - Reference:
      - API: reference.md
      - Limits: limits.md
      - Operators: operators.md
      - "NumPy's functions": numpy-functions.md
      - Array API functions: array-api.md
      - Differences from onnxruntime: differences.md
      - Performance: performance.md
  - Develop:
      - Architecture: architecture.md
      - Contributing: contributing.md

markdown_extensions:
  - modelkit
  - tables
  - md_in_html
  - pymdownx.details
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
            extensions: [tools/docstring_examples.py]
            heading_level: 3
            members_order: source
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            filters: ["!^_", "!^(over|bundle)$"]
