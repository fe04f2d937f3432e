# The hooks run the targets of `make lint`, which install their tools on first use.
repos:
  - repo: local
    hooks:
      - id: lint-python
        name: ruff, mypy and import-linter
        entry: make lint-python
        language: system
        files: \.py$|^pyproject\.toml$
        pass_filenames: false
      - id: lint-js
        name: ESLint
        entry: make lint-js
        language: system
        files: \.(js|html)$|^package\.json$
        pass_filenames: false
