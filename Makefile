PYTHON ?= python$(shell cat .python-version)
JOBS ?= 2
BIN := .venv/bin
READY := .venv/.ready
INSTALL := $(BIN)/uv pip install --python .venv --constraint constraints.txt --editable
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses $(JOBS)

.PHONY: study lab test test-full lint test-library test-notebooks test-slow notebooks weights site

study: $(READY)  ## run every notebook under the quick profile
	$(BIN)/hyperdn reproduce --profile quick

lab: $(READY)  ## open the notebooks
	JUPYTER_PREFER_ENV_PATH=1 $(BIN)/jupyter lab notebooks/00_overview.ipynb --ServerApp.root_dir=.

test: lint test-library test-notebooks  ## everything but the slow tests

test-full: test test-slow

lint: $(READY)-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-library: $(READY)-test  ## includes the wheel's smoke test
	$(PYTEST) --dist worksteal -m "not slow"

test-notebooks: $(READY)-test  ## loadscope keeps the cells of a notebook in one process, which starts no workers
	LOKY_MAX_CPU_COUNT=1 $(PYTEST) --dist loadscope --nbval --nbval-current-env notebooks

test-slow: $(READY)-test
	$(PYTEST) --dist worksteal -m slow

notebooks: $(READY)-test  ## refresh the outputs that the notebooks are committed with
	$(BIN)/python -m tools.refresh $(or $(ONLY),notebooks/*.ipynb)

site: $(READY)-site  ## build the website in _site/, from the notebooks' committed outputs
	rm -rf _site
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs/site . _site

weights: $(READY)  ## rebuild the shipped weights from BSDS500
	$(BIN)/python -m tools.ship

$(READY): pyproject.toml constraints.txt .python-version
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --constraint constraints.txt uv
	$(INSTALL) .
	touch $@

$(READY)-%: $(READY)  # adds one of the extras in pyproject.toml
	$(INSTALL) ".[$*]"
	touch $@
