PYTHON ?= python3
TORCH ?= torch==2.16.0
BIN = .venv/bin

.PHONY: audioset demo test lint gpu timings

demo: .venv/ready
	$(BIN)/python train.py --demo

# ARCHIVE=PATH reads a features.tar.gz that you have, in place of Google's.
audioset: .venv/ready
	$(BIN)/python -m plumbing.audioset $(if $(ARCHIVE),"$(ARCHIVE)")

test: .venv/ready
	$(BIN)/python -m pytest -q

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Everything that needs a GPU. It fails where there is none.
gpu: .venv/ready
	$(BIN)/python -m experiments.card
	$(BIN)/python -m pytest -q -k cuda
	$(MAKE) timings

# On a GPU or a CPU, which HIDDEN=16 suits. AUDIOSET=PATH adds a run on real clips.
HIDDEN ?= 1024
timings: .venv/ready
	$(BIN)/python -m experiments.benchmark --only job step paper --hidden $(HIDDEN) \
		$(if $(AUDIOSET),--audioset "$(AUDIOSET)")

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q $(TORCH)
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
