site_name: locos_tl
theme:
  name: material
  font: false
nav:
  - index.md
  - Find and test heads: [method.md, causal-checks.md, circuits.md, finding.md, experiments.md]
  - Learn: [explorer.md, teaching.md]
  - Use them: [citing.md, steering.md, cache.md]
  - Other studies: [transport.md, sudoku.md]
  - Measured: [results.md, performance.md]
  - Look up: [models.md, formats.md, reference.md, api.md, architecture.md]
hooks: [docs/site_hooks.py]
exclude_docs: |
  site_hooks.py
  measured/
markdown_extensions: [tables, pymdownx.superfences]
validation:
  links:
    not_found: info  # those into the repository, which the tests check
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            docstring_options: {warnings: false}
