# Each target makes the virtual environment that it needs, with the newest torch that pip gives.
# TESTS is passed to pytest. ALSO names more packages to install, and BARE those to install without their dependencies.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch
ALSO ?=
BARE ?=
TESTS ?=
PYTEST = $(VENV)/bin/pytest -n auto --maxprocesses 8 --dist worksteal

# pip leaves the bytecode to the first import. Unless that keeps it, each process of the tests compiles torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test sweep stress lint test-oldest

run: $(VENV)/.installed
	$(VENV)/bin/pullback bench --quick

test: $(VENV)/.installed-dev
	$(PYTEST) $(TESTS)

sweep: $(VENV)/.installed-dev
	$(PYTEST) -m '(slow or sweep) and not stress' $(TESTS)

stress: $(VENV)/.installed-dev
	$(PYTEST) -m stress $(TESTS)

lint: $(VENV)/.installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

# Triton 3.6's interpreter fails under NumPy 2.4. Each release of FBGEMM, which some tests compare with, fits one torch.
# TorchRec asks for FBGEMM's newest CUDA build, which would overwrite that one, so its other dependencies are named here.
FOR_TORCHREC = fbgemm-gpu-cpu==1.6.0 iopath pyre-extensions tensordict torchmetrics==1.0.3
test-oldest:
	$(MAKE) test VENV=.venv-oldest TORCH=torch==2.11.0 ALSO="'numpy<2.4' $(FOR_TORCHREC)" BARE=torchrec==1.6.1 \
		TESTS="-m 'not (sweep or stress)' $(TESTS)"
	.venv-oldest/bin/python -c "import fbgemm_gpu, torchrec"  # or their tests were skipped

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --no-compile '$(TORCH)' -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml Makefile | $(VENV)/bin/pip
	$(VENV)/bin/pip install --no-compile '$(TORCH)' $(ALSO) -e '.[dev]'
	$(if $(BARE),$(VENV)/bin/pip install --no-compile --no-deps $(BARE))
	touch $@ $(VENV)/.installed
