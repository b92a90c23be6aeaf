PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: help demo test bench lint uwsgi
# Two pips must not write to one environment at once.
.NOTPARALLEL:

help:
	@echo "make demo   overload a pretend agent, without and then with the gate"
	@echo "make test   run the tests"
	@echo "make bench  measure the gate beside its peers (needs haproxy and redis-server)"
	@echo "make lint   check style and types"

demo: $(VENV)/.has-demo
	@$(BIN)/tidegate demo

test: $(VENV)/.has-test $(VENV)/.tried-uwsgi
	$(BIN)/python -m pytest -n 2 -rs

bench: $(VENV)/.has-test $(VENV)/.has-bench
	$(BIN)/python -m tests.benchmarks $(ARGS)

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

# Unlike `make test`, this fails if uwsgi cannot be built.
uwsgi: $(VENV)/.has-uwsgi

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("tidegate needs Python 3.11 or later: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable '.[$*]'
	@touch $@

$(VENV)/.tried-uwsgi: pyproject.toml | $(BIN)/pip
	@$(INSTALL) --editable '.[uwsgi]' >/dev/null 2>&1 || echo "uwsgi did not build (it needs a C compiler), so its tests will skip: make uwsgi shows why"
	@touch $@
