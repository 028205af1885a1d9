PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/python -m pytest --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-all lint benchmark faults schema

demo: .venv/installed
	$(BIN)/tokenblend run quickstart
	$(BIN)/tokenblend inspect out/quickstart --samples 1

# The tests start many processes. Where PYTHONDONTWRITEBYTECODE is set, each would compile the source again.
test: .venv/test-installed
	$(BIN)/python -m compileall -q src cli flows tasks
	$(PYTEST) -n 2 -m 'not slow'

# The slow tests often wait for servers, so they get a worker more.
test-all: test
	$(PYTEST) -n 3 -m slow

lint: .venv/test-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	$(BIN)/lint-imports

benchmark: .venv/test-installed
	$(BIN)/python benchmarks/run.py

faults: .venv/test-installed
	PYTHONPATH=tests $(BIN)/python -m support.kill_harness --kills 200
	EVERY_CODE_POINT=1 FUZZ_EXAMPLES=3000 $(BIN)/python -m pytest -n 2 tests/tokenizer tests/*/test_fuzz.py

schema: .venv/installed
	$(BIN)/python -c 'import json, tokenblend.spec.model as m; print(json.dumps(m.Blend.model_json_schema(), indent=1))' > docs/blend.schema.json

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

# torch comes first and alone: megatron-core would pull in the newest, with several GB of CUDA libraries.
# OLMo-core and cached-path would downgrade huggingface_hub, filelock and rich, so they get only what they import.
.venv/test-installed: .venv/installed
	$(PIP) torch
	$(PIP) --editable '.[test]'
	$(PIP) datatrove bettermap dataclass-extensions google-cloud-storage
	$(PIP) --no-deps ai2-olmo-core cached-path
	touch $@
