PYTHON ?= python3
BACKENDS ?= tensorflow jax torch
KERAS_BACKEND ?= jax
DEMO := .venv-demo-$(KERAS_BACKEND)

.PHONY: demo test test-oldest lint bench

demo: $(DEMO)/installed
	KERAS_BACKEND=$(KERAS_BACKEND) $(DEMO)/bin/python examples/quickstart.py $(ARGS)

test: VENV = .venv
test: lint
# The lowest Keras that pyproject.toml declares, with keras-hub beside it.
test-oldest: VENV = .venv-oldest
test-oldest: .venv-oldest/installed
test test-oldest:
	set -e; for backend in $(BACKENDS); do \
		echo "Testing on $$backend"; \
		KERAS_BACKEND=$$backend $(VENV)/bin/pytest -q -n 2 --dist worksteal $(ARGS); \
	done

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

bench: .venv/installed
	set -e; for backend in $(BACKENDS); do \
		KERAS_BACKEND=$$backend .venv/bin/python -m benchmarks.run $(ARGS); \
	done

.venv/installed: EXTRAS = dev
$(DEMO)/installed: EXTRAS = $(KERAS_BACKEND),demo
.venv-oldest/installed: EXTRAS = dev
.venv-oldest/installed: PINS = keras==3.15.0 keras-hub
.venv/installed .venv-oldest/installed $(DEMO)/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable ".[$(EXTRAS)]" $(PINS)
	touch $@
