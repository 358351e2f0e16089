PYTHON ?= python3
BIN := $(CURDIR)/.conda/bin
DEMO := output/demo
PYTEST := pytest -q --numprocesses auto --dist loadfile

.PHONY: setup test test-plant lint demo serve bench

setup: .conda/.installed

# Only Python and pip are needed: py-rattler solves and installs conda packages.
.conda/.created: environment.yml
	$(PYTHON) -m pip install --quiet --upgrade --target .bootstrap py-rattler pyyaml
	PYTHONPATH=.bootstrap $(PYTHON) tools/create_env.py environment.yml .conda
	touch $@

.conda/.installed: .conda/.created pyproject.toml
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

# The integration tests get new worker processes, without the threads and models that the unit tests have loaded.
test: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m $(PYTEST) tests --ignore tests/integration
	OMP_NUM_THREADS=1 $(BIN)/python -m $(PYTEST) tests/integration

# What needs no torch, as a plant installs it: on the project's own Python, with the latest release of each library.
.plant/.installed: pyproject.toml .python-version
	$(PYTHON) -m venv --clear .plant
	.plant/bin/python -m pip install --quiet --editable ".[serve]" hypothesis playwright pycocotools pytest pytest-xdist
	touch $@

test-plant: .plant/.installed
	.plant/bin/python -m $(PYTEST) \
		tests/belt tests/data tests/io tests/service tests/simulation tests/structures tests/utils tests/visualization

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

demo: setup
	rm -rf $(DEMO)
	$(BIN)/coal-d2 simulate --output $(DEMO)/data --images 150
	$(BIN)/coal-d2 train --data $(DEMO)/data --output $(DEMO)/model --minutes 0.75 > /dev/null
	$(BIN)/coal-d2 evaluate --data $(DEMO)/data --model $(DEMO)/model
	$(BIN)/coal-d2 predict $(DEMO)/data/val --model $(DEMO)/model --output $(DEMO)/predictions
	$(BIN)/coal-d2 measure $(DEMO)/data/val --model $(DEMO)/model --mm-per-pixel 1 --output $(DEMO)/report
	@echo "Pictures (of simulated belts): $(DEMO)/predictions/overlays"
	@echo "Size report: $(DEMO)/report/report.html"

serve: setup
	$(BIN)/coal-d2 serve --demo $(ARGS)

# Ultralytics is AGPL, so it stays in an environment of its own, over our torch and OpenVINO.
.peers/.installed: .conda/.installed
	$(BIN)/python -m venv --system-site-packages .peers
	.peers/bin/python -m pip install --quiet --no-deps ultralytics ultralytics-thop
	.peers/bin/python -m pip install --quiet polars psutil requests
	touch $@

bench: .peers/.installed
	$(BIN)/python tools/bench/run.py $(ARGS)
