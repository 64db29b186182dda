PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --constraint requirements/constraints.txt

# pip compiles nothing, to install faster, so each module is compiled at its first import, once.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test lint benchmark gpu-check shipped

serve: .venv/.installed
	exec $(BIN)/houghnet serve $(ARGS)

test: .venv/.dev
	$(BIN)/pytest $(ARGS)

# mypy and import-linter cannot see into an editable install, so they get the built package.
lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build
	$(PIP) --quiet --no-deps --no-compile --target build/lint .
	PYTHONPATH=build/lint $(BIN)/mypy
	PYTHONPATH=build/lint $(BIN)/lint-imports --no-cache

benchmark: .venv/.dev
	$(PIP) --quiet --requirement requirements/benchmark.txt
	$(BIN)/python -m benchmarks $(ARGS)

gpu-check: .venv/.dev
	$(PIP) --editable '.[gpu]'
	$(BIN)/python -m benchmarks devices $(ARGS)

# make shipped DATA=path/to/train.json
shipped: .venv/.installed
	$(BIN)/houghnet train --data $(DATA) --recipe coco --out runs/coco
	$(BIN)/houghnet train --data $(DATA) --recipe coco-hybrid --init runs/coco --out runs/hybrid
	$(BIN)/houghnet train --data $(DATA) --recipe coco-uoi --init runs/hybrid --out runs/uoi
	cp runs/hybrid/*.safetensors runs/hybrid/training_images.tsv runs/uoi/uoi.safetensors models/shipped/
	cp runs/hybrid/card.json models/shipped/coco-hybrid.json
	cp runs/hybrid/card-without-fusion.json models/shipped/coco-votes.json
	cp runs/uoi/card.json models/shipped/coco-uoi.json

.venv/.installed: pyproject.toml requirements/serve.txt requirements/train.txt requirements/constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --no-compile --editable .
	touch $@

.venv/.dev: .venv/.installed requirements/dev.txt
	$(PIP) --no-compile --requirement requirements/dev.txt
	touch $@
