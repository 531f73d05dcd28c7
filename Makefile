PYTHON ?= python3
ASSET ?= tyler_step_3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: run ui test soak lint bench gpu-check install

run: $(INSTALLED)
	$(BIN)/speedrun run $(ASSET)

ui: $(INSTALLED)
	$(BIN)/speedrun ui

test: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist loadgroup

soak: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist loadgroup -m soak

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks

# Installs nothing, so that it runs on a rented machine that has only torch, numpy and safetensors.
gpu-check:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m training_code.gpu_check

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("speedrun needs Python 3.11 or newer. Name one: make PYTHON=python3.12")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	@echo "Installing into .venv. The first time, this takes a few minutes."
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[transformers,ray,dev]'
	$(BIN)/python -m speedrun_assets.instance
	touch $@
