# make run [ARGS="--device cpu --port 8080"]   build an engine, get a starter model, and serve it
# make test                                    lint, types, import layers, generated docs and every test
# make quick                                   the tests that need no engine, model or network
# make docs                                    regenerate the reference
# The slower checks, which CI does not run, are listed in docs/testing.md.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test quick bench soak docs agents check-memory check-architectures check-patches check-other-engine check-hip check-bare check-systemd check-workers check-replicas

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
	$(BIN)/python -m pytest --numprocesses 3 --dist loadfile $(ARGS)

quick: $(VENV)/.has-dev
	$(BIN)/python -m pytest tests/unit $(ARGS)

agents: $(VENV)/.has-dev
	$(BIN)/python -m tests.support.real_agents $(ARGS)

bench: $(VENV)/.has-dev
	$(BIN)/python -m scripts.testbed --bench
	$(BIN)/python -m scripts.bench $(ARGS)

soak: $(VENV)/.has-dev
	$(BIN)/python -m tests.support.soak $(ARGS)

check-memory: $(VENV)/.has-dev
	$(BIN)/python -m scripts.check_memory $(ARGS)

check-architectures: $(VENV)/.has-dev
	$(BIN)/python -m scripts.check_architectures $(ARGS)

check-patches: $(VENV)/.has-dev
	$(BIN)/python -m scripts.check_patches $(ARGS)

check-hip: $(VENV)/.has-dev
	$(BIN)/python -m scripts.machines.hip $(ARGS)

check-bare: $(VENV)/.has-dev
	$(BIN)/python -m scripts.machines.bare $(ARGS)

check-systemd: $(VENV)/.has-dev
	$(BIN)/python -m scripts.machines.booted $(ARGS)

check-workers: $(VENV)/.has-dev
	$(BIN)/python -m scripts.machines.workers

check-replicas: $(VENV)/.has-dev
	$(BIN)/python -m scripts.machines.replicas

check-other-engine: $(VENV)/.has-dev
	$(BIN)/python -m tests.support.real_ollama_engine $(ARGS)

docs: $(VENV)/.has-dev
	$(BIN)/python -m scripts.reference
	$(BIN)/python -m scripts.placement_table

# A stamp for each extra of pyproject.toml that has been installed.
$(VENV)/.has-%: pyproject.toml
	@test -x $(BIN)/pip || $(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "onebit needs Python 3.11 or later. Name one, as in: make $(MAKECMDGOALS) PYTHON=python3.12" >&2; exit 2; }
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@
