# The hooks run the tools in .venv, so they are the versions that CI uses. `make lint` installs them.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types: [python]
      - id: imports
        name: import-linter
        entry: .venv/bin/lint-imports
        language: system
        types: [python]
        pass_filenames: false
      - id: configuration-page
        name: configuration page
        entry: make --silent docs
        language: system
        files: ^(schemas/|docs/configuration\.py|workers/learning/resume\.py)
        pass_filenames: false
