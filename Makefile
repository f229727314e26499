# make run [ARGS="--device cpu --port 8080"]   build an engine, get a starter model, and serve it
# make test                                    lint, types, import layers, generated docs and every test
# make bench, make soak, make docs             measure the gateway, run it for long, regenerate the reference

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test bench soak docs

run: $(VENV)/.has-run
	@$(BIN)/python -m scripts.starter $(ARGS)
	@exec $(BIN)/onebit serve --yes $(ARGS)

test: $(VENV)/.has-dev
	$(BIN)/python -m scripts.testbed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m scripts.reference --check
	$(BIN)/python -m pytest $(ARGS)

bench: $(VENV)/.has-dev
	$(BIN)/python -m scripts.testbed --bench
	$(BIN)/python -m scripts.bench $(ARGS)

soak: $(VENV)/.has-dev
	$(BIN)/python -m tests.soak $(ARGS)

docs: $(VENV)/.has-dev
	$(BIN)/python -m scripts.reference

# A stamp for each extra of pyproject.toml that has been installed.
$(VENV)/.has-%: pyproject.toml
	@test -x $(BIN)/pip || $(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "onebit needs Python 3.11 or later. Name one, as in: make $(MAKECMDGOALS) PYTHON=python3.12" >&2; exit 2; }
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@
