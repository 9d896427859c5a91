PYTHON ?= python3
VENV ?= .venv
ASCEND_VENV ?= .venv-ascend
OLDEST_VENV ?= .venv-oldest
WORKERS ?= 2
ARGS ?=

BIN := $(abspath $(VENV))/bin
RECIPE := pyproject.toml .ci/env $(wildcard requirements/*.txt)
# Hidden accelerators put Triton in its interpreter, so that every machine runs the same tests.
ON_ONE_CORE := CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1

.PHONY: help train test test-cpu test-ascend test-device test-oldest ascend-env lint format types

help:
	@echo "make train        train a tiny model; ARGS='--steps 20' passes options"
	@echo "make test         every test that needs no accelerator: test-cpu and test-ascend"
	@echo "make test-device  the tests that need a GPU or an NPU"
	@echo "make test-oldest  training, resuming and decoding on the oldest torch that deltafold allows"
	@echo "make lint types   ruff and mypy; make format applies ruff's fixes"

train: $(VENV)/can-run
	"$(BIN)/deltafold" train $(ARGS)

test: $(VENV)/can-test ascend-env
	@$(MAKE) --no-print-directory --jobs 2 --keep-going test-cpu test-ascend

test-cpu: $(VENV)/can-test
	$(ON_ONE_CORE) "$(BIN)/python" -m pytest -q -n $(WORKERS) --dist loadfile --ignore tests/ascend $(ARGS)

# Its report is held back until the end, because it runs beside test-cpu.
test-ascend: ascend-env
	@report=$$($(ON_ONE_CORE) "$(ASCEND_VENV)/bin/python" -m pytest -q -p no:cacheprovider tests/ascend 2>&1); \
	status=$$?; printf '\nAscend checks:\n%s\n' "$$report"; exit $$status

test-device: $(VENV)/can-test
	"$(BIN)/python" -m pytest -q -m device $(ARGS)

# Ascend's stacks run on torch 2.7. PyPI has only its CUDA build for Linux, several GB, so `make test` leaves this out.
test-oldest:
	@[ -x "$(OLDEST_VENV)/bin/pip" ] || "$(PYTHON)" -m venv "$(OLDEST_VENV)"
	"$(OLDEST_VENV)/bin/python" -m pip install --quiet torch==2.7.0 pytest --editable ".[media]"
	$(ON_ONE_CORE) "$(OLDEST_VENV)/bin/python" -m pytest -q $(ARGS) tests/functional/test_transforms.py \
		tests/training/test_resuming.py tests/training/test_saved_states.py tests/decoding/test_decoding_cache.py \
		tests/parallel/test_sharded_optimizers.py

lint: $(VENV)/can-test
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .

format: $(VENV)/can-test
	"$(BIN)/ruff" format .
	"$(BIN)/ruff" check --fix .

# The checkout is the package, and mypy takes a package's name from its folder.
types: $(VENV)/can-test
	@link=$$(mktemp -d); trap 'rm -r "$$link"' EXIT; ln -s "$(CURDIR)" "$$link/deltafold" && cd "$$link" && \
	"$(BIN)/mypy" --config-file deltafold/pyproject.toml --cache-dir "$(CURDIR)/.mypy_cache" \
		-m deltafold.__main__ $(addprefix -p deltafold.,functional models parallel runtime)

ascend-env:
	@.ci/ascend-env "$(ASCEND_VENV)"

$(VENV)/can-run: $(RECIPE)
	@PYTHON="$(PYTHON)" .ci/env "$(VENV)"
	@touch $@

$(VENV)/can-test: $(RECIPE)
	@PYTHON="$(PYTHON)" .ci/env "$(VENV)" requirements/test.txt
	@touch $@ $(VENV)/can-run
