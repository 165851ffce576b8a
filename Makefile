# ARGS goes to the command: make run ARGS="--port 9000"
# CMAKE_ARGS goes to llama.cpp's build and is remembered: make run CMAKE_ARGS=-DGGML_CUDA=ON
# Without it, set-up builds for a GPU that it finds. An empty one keeps to the CPU, and auto looks again.
# PORTABLE installs a build that `make dist ARGS=--portable` made: make run PORTABLE=FILE
BIN := .venv/bin
# Debian keeps nginx and debootstrap there, and gives only root that folder.
export PATH := $(PATH):/usr/sbin
# Many tests wait on a server, so three workers keep two cores busy.
PYTEST = $(BIN)/python -m pytest --numprocesses 3 --dist loadfile
# PYTHON is needed only once, and only where python3 is too old: make run PYTHON=python3.12
PYTHON ?= $(shell test -x $(BIN)/python && echo $(BIN)/python || echo python3)
SETUP = $(PYTHON) -m scripts.setup $(if $(PORTABLE),--portable '$(PORTABLE)')
PROGRAMS = $(PYTHON) -m scripts.programs

.NOTPARALLEL:
.PHONY: run test test-slow test-all test-apps test-vm test-container test-gpu lint bench soak dist docs setup voice ocr setup-dev programs

run:
	@$(SETUP) --serving $(ARGS)
	@$(BIN)/python app.py $(ARGS)

test: programs lint
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: programs setup-dev
	$(PYTEST) -m slow $(ARGS)

test-all: programs lint
	$(PYTEST) $(ARGS)

# The real Home Assistant and Open WebUI. Without python3.14 on PATH: make test-apps HA_PYTHON=/path/to/python
test-apps: programs setup-dev
	TEST_APPS=1 $(BIN)/python -m pytest tests/apps $(ARGS)

# Installs and upgrades the service in a virtual machine. It needs root.
test-vm: setup-dev
	@$(PROGRAMS) vm
	TEST_VM=1 $(BIN)/python -m pytest --verbose tests/vm $(ARGS)

# Builds and runs the CPU image. It needs root.
test-container: setup-dev
	@$(PROGRAMS) container
	TEST_CONTAINER=1 $(BIN)/python -m pytest --verbose tests/container $(ARGS)

# Checks this machine's GPU, and prints a report for a bug. Without one: make test-gpu ARGS=--worker
test-gpu: setup-dev
	@$(PROGRAMS) bench
	@$(BIN)/python -m tests.gpu $(ARGS)

lint: setup-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo --no-cache
	$(BIN)/mypy
	$(BIN)/python -m scripts.check_js

bench: setup-dev
	@$(PROGRAMS) bench
	@$(BIN)/python -m bench $(ARGS)

soak: setup-dev
	@$(BIN)/python -m tests.soak $(ARGS)
	$(BIN)/python -m pytest tests/server/test_crashes.py

dist: setup-dev
	$(BIN)/python -m scripts.dist $(ARGS)

docs: setup
	$(BIN)/python -m scripts.settings_doc $(ARGS)

setup:
	@$(SETUP)

# These add the packages for speech, and for reading scans and photos.
voice ocr:
	@$(PYTHON) -m scripts.setup --$@

setup-dev:
	@$(PYTHON) -m scripts.setup --dev

# Chromium, ffmpeg and the others that the tests run.
programs:
	@$(PROGRAMS) tests
