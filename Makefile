PYTHON ?= python3
BIN := .venv/bin
# Idle threads of one worker would spin against the other, and each script that a test starts
# would compile its imports again.
PYTEST := OPENBLAS_NUM_THREADS=1 OMP_WAIT_POLICY=passive PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q -n 2
ALSO_ON_NUMPY := tests/test_quasi_newton_parts.py tests/jax_front/test_minimize_pytrees.py \
	$(patsubst %,tests/torch_front/test_%.py,drop_in half_precision layouts line_searches options)

.PHONY: demo test slow units clients installs platforms bench experiments browser

demo: .venv/.plot
	$(BIN)/python examples/smoothing.py
	$(BIN)/python examples/watch_smoothing.py

test: .venv/.test .venv/.jaxkan browser
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(PYTEST) --dist loadfile -m "not slow"
	THALWEG_BACKEND=numpy $(PYTEST) -m "not native and not slow" @tests/core.txt $(ALSO_ON_NUMPY)

slow: .venv/.test .venv/.jaxkan
	$(PYTEST) -m slow

units: .venv/.test
	$(BIN)/python tests/units.py 3000
	$(BIN)/python tests/fit_units.py 3000

clients: .venv/.clients
	$(BIN)/python tests/clients.py $(ONLY)
	$(BIN)/python tests/hosts_own.py $(SCHEDULER_TESTS)

installs: .venv/.test
	$(BIN)/python tests/installs.py $(PYTHON)

platforms: .venv/.core-test
	$(BIN)/python tests/platforms.py $(ONLY)

bench: .venv/.bench .venv/.jaxkan
	$(BIN)/python -m benchmarks $(ONLY)

experiments: .venv/.experiments
	$(BIN)/python -m experiments $(ONLY)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# The pages are tested in Chromium: the one on PATH, or Debian's, or else Playwright's own.
browser: .venv/.test
	command -v chromium \
		|| { [ "$$(id -u)" = 0 ] && apt-get update -qq && apt-get install -qq -y chromium; } \
		|| $(BIN)/playwright install chromium

# jaxKAN is pure Python and runs on this release, though its metadata stops at 3.12.
.venv/.jaxkan: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --ignore-requires-python jaxkan==0.3.7
	touch $@

.venv/.plot .venv/.test .venv/.core-test .venv/.bench .venv/.clients .venv/.experiments: .venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@
