PYTHON ?= python3
BIN := .venv/bin
NODE_PYTHON := $(or $(wildcard $(BIN)/python),$(PYTHON))
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint requirements.lock
# pip would do this on one core. Some packages hold files that are not meant to compile.
COMPILE := $(BIN)/python -W ignore -m compileall -qq -j 0 .venv/lib || true

.PHONY: demo install test test-fast lint stubs benchmark gpu

demo: .venv/installed
	rm -rf build/demo
	$(BIN)/dimprobe demo --story build/demo

install: .venv/installed

test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup

test-fast: .venv/installed-dev
	OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup -m 'not slow'

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

stubs: .venv/installed-dev
	$(BIN)/python .ci/stubs.py

benchmark: .venv/installed-dev
	$(BIN)/python -m benchmarks

# A compute node may have no network, so this installs nothing.
gpu:
	HF_HUB_OFFLINE=1 $(NODE_PYTHON) -m pytest -m cuda $$(grep -rl --include='test_*.py' mark.cuda tests/probing)
	HF_HUB_OFFLINE=1 $(NODE_PYTHON) -m benchmarks.gpu

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("dimprobe needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml requirements.lock | $(BIN)/python
	@echo "Installing dimprobe into .venv; the first time takes a few minutes."
	$(INSTALL) --editable .
	@$(COMPILE)
	@touch $@

.venv/installed-dev: pyproject.toml requirements.lock | $(BIN)/python
	@echo "Installing dimprobe and its test tools into .venv; the first time takes a few minutes."
	$(INSTALL) --editable '.[dev]'
	@$(COMPILE)
	@touch .venv/installed $@
