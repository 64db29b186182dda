PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --constraint requirements/constraints.txt

# pip compiles nothing, to install faster, so each module is compiled at its first import, once.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test lint benchmark gpu-check graphs shipped weights

serve: .venv/.installed
	exec $(BIN)/houghnet serve $(ARGS)

test: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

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
	$(PIP) --requirement requirements/gpu.txt --requirement requirements/benchmark.txt
	$(BIN)/python -m benchmarks.devices $(ARGS)

# After a change to the shipped weights, or to what their graphs compute. ARGS may name models.
graphs: .venv/.dev
	$(BIN)/python -m houghnet.export.shipping $(ARGS)

# make shipped DATA=path/to/train.json
shipped: .venv/.dev
	$(MAKE) weights
	$(MAKE) graphs

TRAIN ?= $(BIN)/houghnet train
RECIPE ?= $1
RUNS ?= runs
SHIPPED ?= models/shipped
run = $(TRAIN) --data $(DATA) --recipe $(call RECIPE,$1) --out $(RUNS)/$1 $(if $2,--init $(RUNS)/$2)
ship = mkdir -p $(SHIPPED)/$3 && cp $(RUNS)/$1/card.json $(SHIPPED)/$3/$2.json && cp $(addprefix $(RUNS)/$1/,$4) $(SHIPPED)/$3

weights:
	$(call run,coco)
	$(call run,coco-hybrid,coco)
	$(call run,coco-votes,coco)
	$(call run,coco-uoi,coco-votes)
	rm -rf $(SHIPPED)
	$(call ship,coco-hybrid,coco-hybrid,frozen,*.safetensors *.tsv)
	cp $(RUNS)/coco/background.safetensors $(SHIPPED)/frozen
	$(call ship,coco-votes,coco-votes,tuned,*.safetensors *.tsv)
	$(call ship,coco-uoi,coco-uoi,tuned,uoi.safetensors)

.venv/.installed: pyproject.toml requirements/serve.txt requirements/constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --no-compile --editable .
	touch $@

.venv/.dev: .venv/.installed requirements/train.txt requirements/dev.txt
	$(PIP) --no-compile --requirement requirements/train.txt --requirement requirements/dev.txt
	touch $@
