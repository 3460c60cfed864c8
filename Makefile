# Each target first sets up .venv/: by conda if one is installed, otherwise by venv and pip.
# `make CONDA= ...` chooses venv and pip, and PYTHON names the interpreter for that.
CONDA := $(shell command -v micromamba || command -v mamba || command -v conda)
PYTHON := python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip --quiet
OPENCL_WORKS := $(BIN)/python -c "import pyopencl as cl; \
	cl.Program(cl.create_some_context(False), 'kernel void k() {}').build()" 2> /dev/null
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: lab test test-outside notebooks bench oclgrind setup

lab: setup
	$(BIN)/jupyter lab $(if $(filter 0,$(shell id -u)),--allow-root) $(ARGS) notebooks

test: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/pytest -n 2
	$(BIN)/pytest -n 2 --dist loadscope --nbval --nbval-current-env \
		--nbval-sanitize-with notebooks/sanitize.cfg notebooks

# The toolkit as a newcomer meets it: in Chromium, and installed from nothing.
test-outside: setup
	$(BIN)/pytest -m outside $(ARGS)

notebooks: setup
	$(BIN)/python notebooks/refresh.py $(ARGS)

bench: setup
	PYTHONPATH=tests $(BIN)/python -m benchmarks.install
	PYTHONPATH=tests $(BIN)/python -m benchmarks $(ARGS)

# Oclgrind exits with 0 whatever it finds. It reports on stderr, which pytest must let through.
# It cannot simulate all that its own optimiser emits.
oclgrind: setup
	oclgrind --data-races --build-options -cl-opt-disable \
	$(BIN)/pytest -m oclgrind --capture=sys $(ARGS) 2> .venv/oclgrind.log; \
	status=$$?; cat .venv/oclgrind.log; test $$status = 0 && test ! -s .venv/oclgrind.log

setup: .venv/.installed

# PoCL's wheel is the last resort: it is old, and cannot compile for the newest processors.
.venv/.installed: .venv/.created pyproject.toml
	$(PIP) install --editable ".[lab,models,dev]"
	@$(OPENCL_WORKS) || $(PIP) install --editable ".[pocl]"
	@$(OPENCL_WORKS) || { $(PIP) uninstall --yes pocl-binary-distribution; \
	echo "No OpenCL device works here. Install PoCL (on Debian: apt install pocl-opencl-icd)."; }
	touch $@

# An existing environment stays of its kind.
.venv/.created: environment.yml
ifneq ($(wildcard .venv/conda-meta),)
	$(if $(CONDA),CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true "$(CONDA)" env update --prefix "$(CURDIR)/.venv" --file environment.yml)
else ifeq ($(wildcard .venv/pyvenv.cfg),)
	$(if $(CONDA),"$(CONDA)" env create --yes --prefix "$(CURDIR)/.venv" --file environment.yml,\
	$(PYTHON) -m venv .venv)
endif
	touch $@
