PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN = .venv/bin

.PHONY: demo test lint gpu

demo: .venv/ready
	$(BIN)/python train.py --demo

test: .venv/ready
	$(BIN)/python -m pytest -q

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Everything that needs a GPU. AUDIOSET=PATH adds a run on real clips; HIDDEN=16 suits a CPU.
HIDDEN ?= 1024
gpu: .venv/ready
	$(BIN)/python -m pytest -q -k cuda
	$(BIN)/python -m experiments.benchmark --only job step paper --hidden $(HIDDEN) \
		$(if $(AUDIOSET),--audioset "$(AUDIOSET)")

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q $(TORCH)
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
