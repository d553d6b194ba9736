PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: generate check test test-slow test-install test-postgres test-faults test-frameworks test-typescript interop mutants demo bench bench-wide

# mypy finds the code that still reads a removed key.
generate: $(READY)
	$(BIN)/python codegen/generate.py
	$(BIN)/mypy --strict src

check: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/mypy --strict --platform win32 src
	$(BIN)/lint-imports --no-cache
	$(BIN)/python codegen/generate.py --check

test: $(READY)
	$(PYTEST)

test-slow: $(READY)
	$(PYTEST) -m 'slow and not postgres'

test-install: $(READY)
	$(PYTEST) -m install

test-postgres: $(READY)
	$(BIN)/python tests/postgres_server.py
	$(PYTEST) -m postgres

test-faults: $(READY)
	KILLS=200 $(BIN)/python -m pytest -rs -m "not postgres" -k "not 100_000" \
	  tests/store/test_faults.py tests/store/test_power_cut.py tests/store/test_file_systems.py

# The frameworks are installed in a separate directory, so that no other test can depend on them.
FRAMEWORKS := $(VENV)/frameworks

test-frameworks: $(FRAMEWORKS)/.ready
	PYTHONPATH=$(abspath $(FRAMEWORKS)) $(PYTEST) -m frameworks

$(FRAMEWORKS)/.ready: $(READY) tests/frameworks/requirements.txt
	rm -rf $(FRAMEWORKS)
	$(BIN)/python -m pip install --quiet --no-deps --target $(FRAMEWORKS) \
	  --requirement tests/frameworks/requirements.txt
	touch $@

test-typescript: $(READY)
	rm -rf build/typescript
	mkdir -p build/typescript
	cp tests/typescript/* build/typescript
	for name in meta context stages journal webhook; do \
	  $(BIN)/lev-runs schema $$name > build/typescript/$$name.json || exit; \
	done
	cd build/typescript && npm install --silent --no-package-lock && npm test

interop: $(READY)
	$(BIN)/python -m pytest -m interop

# It takes hours. `make mutants ONLY='*.saving.*'` tests a subset. Each run resumes the previous one.
mutants: $(READY)
	$(BIN)/python -m pip install --quiet -r .requirements-dev.txt -r tests/mutation-requirements.txt
	$(BIN)/mutmut run $(if $(ONLY),'$(ONLY)')
	$(BIN)/mutmut results

demo: $(READY)
	rm -rf build/demo
	$(BIN)/python docs/examples/continue_run.py tests/fixtures/runs/0.6.4 running build/demo
	$(BIN)/python docs/examples/world.py build/demo
	$(BIN)/python docs/examples/agent.py build/demo
	$(BIN)/lev-runs ls --dir build/demo
	$(BIN)/lev-runs check build/demo
	$(BIN)/lev-runs show seconds --context --dir build/demo

bench: $(READY)
	$(BIN)/python -m pip install --quiet -r .requirements-dev.txt -r tests/benchmarks/requirements.txt
	$(BIN)/python tests/benchmarks/targets.py

bench-wide: $(READY)
	$(BIN)/python tests/benchmarks/wide.py

$(READY): pyproject.toml .requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --requirement .requirements-dev.txt
	$(BIN)/python -m pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@
