PYTHON ?= python3
BACKENDS ?= tensorflow jax torch
KERAS_BACKEND ?= jax
DEMO := .venv-demo-$(KERAS_BACKEND)

.PHONY: demo docs ablation test test-install test-oldest test-gpu test-keras-cv lint bench bench-gpu

demo: $(DEMO)/installed
	KERAS_BACKEND=$(KERAS_BACKEND) $(DEMO)/bin/python examples/quickstart.py $(ARGS)

test: VENV = .venv
test: lint docs test-install
# The lowest Keras that pyproject.toml declares, with keras-hub beside it.
test-oldest: VENV = .venv-oldest
test-oldest: .venv-oldest/installed
test-gpu: VENV = .venv-gpu
test-gpu: FLAGS = --gpu
test-gpu: .venv-gpu/installed
test test-oldest test-gpu:
	set -e; for backend in $(BACKENDS); do \
		echo "Testing on $$backend"; \
		KERAS_BACKEND=$$backend $(VENV)/bin/pytest -q -n 2 --dist worksteal $(FLAGS) $(ARGS); \
	done

# keras-cv 0.9 does not import on current Keras, so it writes its results from an older one.
test-keras-cv: .venv/installed .venv-keras-cv/installed
	KERAS_BACKEND=tensorflow .venv-keras-cv/bin/python tests/keras_cv_peer/produce.py build/keras-cv
	set -e; for backend in $(BACKENDS); do \
		KERAS_BACKEND=$$backend .venv/bin/pytest -q tests/keras_cv_peer/compare.py $(ARGS); \
	done

.venv-keras-cv/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet keras-cv==0.9.0 keras==3.6.0 tensorflow-cpu==2.18.1 \
		tensorflow-metadata==1.16.1 scikit-learn pillow
	touch $@

# ARGS are pytest's, so the choice of a git URL over a wheel has a variable of its own.
test-install: .venv/installed
	.venv/bin/python tests/installed.py $(KERAS_BACKEND) $(if $(GIT),--git)

docs: .venv/installed
	NO_MKDOCS_2_WARNING=1 .venv/bin/mkdocs build

ablation: .venv/bench
	KERAS_BACKEND=$(KERAS_BACKEND) .venv/bin/python -m benchmarks.ablation $(ARGS)

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

bench: VENV = .venv
bench: .venv/bench
bench-gpu: VENV = .venv-gpu
bench-gpu: FLAGS = --gpu
bench-gpu: .venv-gpu/installed
bench bench-gpu:
	set -e; for backend in $(BACKENDS); do \
		KERAS_BACKEND=$$backend $(VENV)/bin/python -m benchmarks.run $(FLAGS) $(ARGS); \
	done

.venv/installed: EXTRAS = dev
.venv/bench: EXTRAS = dev,bench
.venv-gpu/installed: EXTRAS = dev,bench
.venv-gpu/installed: PINS = "jax[cuda12]" "tensorflow[and-cuda]"
$(DEMO)/installed: EXTRAS = $(KERAS_BACKEND),demo
.venv-oldest/installed: EXTRAS = dev
.venv-oldest/installed: PINS = keras==3.15.0 keras-hub
.venv/installed .venv/bench .venv-gpu/installed .venv-oldest/installed $(DEMO)/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable ".[$(EXTRAS)]" $(PINS)
	touch $@
