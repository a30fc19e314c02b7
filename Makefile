PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
USERS_PATH := $(PATH)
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

.PHONY: demo test quick bench gpu simgpu export outputs docs readme quarto has-quarto release-check lock

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: .venv/installed
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/python tools/check_exported.py
	$(BIN)/mypy
	$(BIN)/nbdev-test
	$(BIN)/pytest -q -n 3 --dist worksteal

quick: .venv/installed
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/pytest -q -n 3 --dist worksteal -m "not slow"

# For example: make bench ARGS="speed --device cuda"
# To run each part on an earlier commit too, just before today's: make bench ARGS="gather steps --against 8e9d655"
bench: .venv/bench-installed
	PYTHONPATH=tests/support $(BIN)/python benchmarks/run.py $(ARGS)

# With the interpreter that it is given, and so with your own torch: make gpu PYTHON=python
# That needs the package's dependencies, and pytest, hypothesis, torchmetrics, torcheval, IPython and jupyter_client.
gpu lock: export PATH := $(USERS_PATH)
gpu: export PYTHONPATH := $(CURDIR):$(CURDIR)/tests/support:$(PYTHONPATH)
gpu:
	@$(PYTHON) tools/check_gpu_needs.py
	$(PYTHON) -m torch.distributed.run --standalone --nproc_per_node gpu -m fastai_distmetrics.check
	$(PYTHON) -m pytest -q -m cuda
	$(PYTHON) benchmarks/run.py speed cache --device cuda

# The same check and tests on two simulated GPUs. It needs a C++ compiler; see tests/support/simgpu/README.md.
simgpu: export PYTHONPATH := $(CURDIR)/tests/support:$(PYTHONPATH)
simgpu: export SIMGPU := 2
simgpu: .venv/installed
	$(BIN)/python -c "import simgpu"
	$(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc_per_node 1 -m simgpu -m fastai_distmetrics.check
	$(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc_per_node 2 -m simgpu -m fastai_distmetrics.check
	$(BIN)/pytest -q -m cuda -rs

export: .venv/installed
	$(BIN)/ruff format nbs
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export

outputs: export
	$(BIN)/nbdev-test --save $(ARGS)
	$(BIN)/python tools/tidy_outputs.py
	$(BIN)/nbdev-clean

# Only the notebooks that the sidebar lists become pages.
docs: PAGES = $(shell grep -o '[a-z_]*\.ipynb' nbs/sidebar.yml | paste -s -d '|' -)
docs: .venv/installed has-quarto
	rm -rf _proc
	$(WITH_QUARTO) $(BIN)/nbdev-docs --file-re '^($(PAGES))$$'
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
