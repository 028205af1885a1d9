PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := pip install --quiet --no-compile --constraint constraints.txt
UV := $(BIN)/uv --quiet --no-python-downloads
INSTALL := $(UV) pip install --python $(BIN)/python --constraint constraints.txt
# OLMo-core and cached-path would downgrade huggingface_hub, filelock and rich, so they get only what they import.
LOADERS := datatrove bettermap dataclass-extensions google-cloud-storage
BARE_LOADERS := ai2-olmo-core cached-path
# Each trainer has an environment of its own, with several GB of torch that uv links between them.
TRAINER_PYTHON ?= python3.12
TRAINER_VENVS ?= .venv-trainers
TRAINERS ?= $(basename $(notdir $(wildcard tests/trainers/*.txt)))
PYTEST := $(BIN)/python -m pytest --dist loadfile --no-loadscope-reorder

# Installing compiles no bytecode, since most modules are never imported. Python must then keep what it compiles.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo install azurite test test-slow test-all test-lowest test-trainers lint benchmark faults schema

demo: .venv/installed
	$(BIN)/tokenblend run quickstart
	$(BIN)/tokenblend inspect out/quickstart --samples 1

install: .venv/test-installed

# Azure's emulator, for the slow tests. It needs Node.js, and they skip Azure without it.
azurite: | .venv/bin/uv
	test -x .venv/azurite/node_modules/.bin/azurite-blob || \
		npm install --prefix .venv/azurite --loglevel error --no-audit --no-fund --ignore-scripts azurite@3.35.0

test: .venv/test-installed
	$(PYTEST) -n 2 -m 'not slow'

# The slow tests often wait for servers, so they get a worker more.
test-slow: .venv/test-installed
	$(PYTEST) -n 3 -m slow

test-all: test test-slow

# The oldest versions that pyproject.toml allows, with test tools that fit them.
test-lowest: LOWEST := --python .venv-lowest/bin/python
test-lowest: .venv/bin/uv
	$(PYTHON) -m venv --clear .venv-lowest
	$(UV) pip compile $(LOWEST) --resolution lowest-direct --extra s3 --extra dask pyproject.toml > .venv-lowest/versions.txt
	$(if $(UV_TORCH_BACKEND),,.venv-lowest/bin/python -m $(PIP_INSTALL) --no-deps torch)
	$(UV) pip install $(LOWEST) --constraint .venv-lowest/versions.txt --editable '.[test]' $(LOADERS)
	$(UV) pip install $(LOWEST) --constraint constraints.txt --no-deps $(BARE_LOADERS)
	.venv-lowest/bin/python -m pytest -m 'not slow'

test-trainers: .venv/test-installed $(TRAINERS:%=$(TRAINER_VENVS)/%/installed)
	TRAINER_VENVS=$(abspath $(TRAINER_VENVS)) $(BIN)/python -m pytest $(TRAINERS:%=tests/trainers/check_%.py)

lint: .venv/test-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	$(BIN)/lint-imports

benchmark: .venv/test-installed
	$(INSTALL) --compile-bytecode --editable .
	$(BIN)/python benchmarks/run.py

faults: .venv/test-installed
	PYTHONPATH=tests $(BIN)/python -m support.kill_harness --kills 200
	EVERY_WRITE=1 $(BIN)/python -m pytest -n 2 tests/store/test_faults.py -k any_one_write
	RANDOM_BLENDS=60 $(BIN)/python -m pytest -n 2 tests/selection/test_random_blends.py
	EVERY_CODE_POINT=1 FUZZ_EXAMPLES=3000 $(BIN)/python -m pytest -n 2 tests/tokenizer tests/*/test_fuzz.py

schema: .venv/installed
	$(BIN)/python -c 'import json, tokenblend.spec.model as m; print(json.dumps(m.Blend.model_json_schema(), indent=1))' > docs/blend.schema.json

.venv/bin/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m $(PIP_INSTALL) uv

.venv/installed: pyproject.toml constraints.txt | .venv/bin/uv
	$(INSTALL) --editable .
	touch $@

$(TRAINER_VENVS)/%/installed: tests/trainers/%.txt | .venv/bin/uv
	$(UV) venv --allow-existing --python $(TRAINER_PYTHON) $(@D)
	$(UV) pip install --python $(@D)/bin/python --requirement $<
	sed -n 's/^# --no-deps //p' $< | xargs -r $(UV) pip install --python $(@D)/bin/python --no-deps
	touch $@

# pip installs torch first, because its settings may lead to a CPU build, and uv does not read them. The default build
# brings several GB of CUDA libraries. UV_TORCH_BACKEND=cpu lets uv fetch the CPU build from PyTorch instead.
.venv/test-installed: .venv/installed
	$(if $(UV_TORCH_BACKEND),,$(BIN)/python -m $(PIP_INSTALL) --no-deps torch)
	$(INSTALL) --editable '.[test]' $(LOADERS)
	$(INSTALL) --no-deps $(BARE_LOADERS)
	touch $@
