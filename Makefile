PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
# The tests import a small part of what they install, so Python compiles and caches it as it goes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run demo test benchmark

# CIFAR-10 is downloaded unless DATA_DIR names a copy.
run: .venv/product
	$(BIN)/derpll run --dataset cifar10 $(if $(DATA_DIR),--data-dir "$(DATA_DIR)") --preset quick --out runs/cifar10

demo: .venv/product
	$(BIN)/derpll run

test: .venv/tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

benchmark: .venv/tools
	$(BIN)/python -m pip install --editable '.[peers]'
	$(BIN)/pytest tests/test_gpu_path.py
	$(BIN)/python benchmarks $(if $(DATA_DIR),--data-dir "$(DATA_DIR)")

$(BIN)/python:
	@command -v $(PYTHON) >/dev/null || { echo "derpll needs $(PYTHON). Install it, or give its path: make PYTHON=path" >&2; exit 1; }
	$(PYTHON) -m venv .venv

.venv/product: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	touch $@

# torchattacks, the peer in tests and benchmarks, pins an old `requests` that it does not need here.
.venv/tools: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --no-compile --editable '.[dev]'
	$(BIN)/python -m pip install --no-deps torchattacks==3.5.1
	touch $@ .venv/product
