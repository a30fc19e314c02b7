PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
# torch warns of deprecations when fastai is imported, and the local paths in that would get into saved outputs.
export PYTHONWARNINGS := ignore::FutureWarning

# Our own tools are installed at the versions in constraints.txt. Users get no lock, and neither does release-check.
INSTALL := $(BIN)/pip install -q -c constraints.txt
# What `make lock` does not renew: nbdev 3.3 and execnb 0.3 import names that fastcore 2.3.34 has removed.
HELD_BACK := fastcore==2.3.24

# Quarto from PATH, or else from the conda environment that `make quarto` makes.
QUARTO_ENV ?= $(CURDIR)/.quarto-env
WITH_QUARTO = $(if $(wildcard $(QUARTO_ENV)/bin/quarto),micromamba run -p $(QUARTO_ENV))

.PHONY: demo test bench gpu export outputs docs readme quarto has-quarto release-check lock

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: .venv/installed
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/python tools/check_exported.py
	$(BIN)/mypy
	$(BIN)/nbdev-test
	$(BIN)/pytest -q -n 3 --dist worksteal

# For example: make bench ARGS="speed --device cuda"
bench: .venv/bench-installed
	PYTHONPATH=tests $(BIN)/python benchmarks/run.py $(ARGS)

# With the interpreter that it is given, which needs pytest, hypothesis, torchmetrics and torcheval:
# make gpu PYTHON=python
gpu: export PYTHONPATH := $(CURDIR):$(CURDIR)/tests:$(PYTHONPATH)
gpu:
	@$(PYTHON) -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'torch finds no GPU here.')"
	$(PYTHON) -m torch.distributed.run --standalone --nproc_per_node gpu -m fastai_distmetrics.check
	$(PYTHON) -m pytest -q -m cuda
	$(PYTHON) benchmarks/run.py speed cache --device cuda

export: .venv/installed
	$(BIN)/ruff format nbs
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export

outputs: export
	$(BIN)/nbdev-test --save $(ARGS)
	$(BIN)/python tools/tidy_outputs.py
	$(BIN)/nbdev-clean

docs: .venv/installed has-quarto
	$(WITH_QUARTO) $(BIN)/nbdev-docs
	$(BIN)/python tools/check_links.py

readme: .venv/installed has-quarto
	$(WITH_QUARTO) $(BIN)/nbdev-readme

quarto:
	micromamba create -y -q -p $(QUARTO_ENV) -c conda-forge quarto=1.9

# Without this check, nbdev would try to install Quarto with sudo.
has-quarto:
	@$(WITH_QUARTO) quarto --version >/dev/null 2>&1 || { \
	  echo "Quarto is missing. Install it from https://quarto.org, or with micromamba by: make quarto"; exit 1; }

release-check: .venv/installed
	$(BIN)/python tools/check_release.py $(ARGS)

lock:
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install -q -e ".[dev,bench]" $(HELD_BACK)
	$(BIN)/pip list --format=freeze --exclude-editable --exclude pip > constraints.txt

.venv/installed: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) -e ".[dev]"
	touch $@

.venv/bench-installed: .venv/installed
	$(INSTALL) -e ".[bench]"
	touch $@
