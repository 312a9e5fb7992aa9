# Each target sets up what it needs. PYTHON is the interpreter that environments are made from.
PYTHON ?= python3
BIN := .venv/bin
CHECKOUT := PYTHONPATH=$(CURDIR)/client:$(CURDIR)/daemon:$(CURDIR)/protos
PYTEST := -m pytest -q -n 2 --dist loadfile
GPU_TESTS := tests/cuda tests/frameworks tests/gpu tests/alone tests/isolation tests/preconditions tests/surviving tests/replay tests/running tests/memory tests/spikes
SIMULATED := .venv-cuda/bin/python -m tests.simulated_gpu .venv-cuda/bin/python

# A GPU host often has its own torch and no network, so these two run on it as it is, from the checkout.
HAS_GPU = $(shell $(PYTHON) -c 'import torch; assert torch.cuda.is_available()' 2>/dev/null && echo yes)
ON_GPU = $(if $(HAS_GPU),$(CHECKOUT) $(PYTHON),$(MAKE) -s $(1) && $(BIN)/python)

.PHONY: demo demo-simulated test lint test-gpu test-simulated gpu-report test-frameworks test-faults test-answers test-cluster test-stacks test-vision test-oldest test-install bench accuracy protos

demo: .venv/.base
	$(BIN)/lastgood demo $(ARGS)

demo-simulated: .venv-cuda/.ready
	@echo "The GPUs are simulated: this is torch's real CUDA build, but the CPU does the computing."
	SIMULATED_GPU_LAG=4 $(SIMULATED) -m lastgood_daemon demo $(ARGS)
	@echo "That was a simulated GPU. Compare the line of the first traceback with the report's."

test: .venv/.dev
	$(BIN)/python $(PYTEST)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check --quiet .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test-gpu:
	$(call ON_GPU,.venv/.dev) -m pytest -q -rs -n auto --maxprocesses 12 -m gpu $(GPU_TESTS) $(ARGS)

test-simulated: .venv-cuda/.ready
	$(SIMULATED) $(PYTEST) --dist load -rs -m gpu $(GPU_TESTS) $(ARGS)

gpu-report:
	$(call ON_GPU,.venv/.dev) -m benchmarks.gpu_report $(ARGS)

bench:
	$(call ON_GPU,.venv/.frameworks) -m benchmarks $(ARGS)

IS_SIMULATED = $(findstring simulated,$(ARGS))
accuracy: .venv/.dev $(if $(findstring cpu,$(ARGS)),,.venv-cuda/.ready)
	$(if $(IS_SIMULATED),$(SIMULATED),$(BIN)/python) -m benchmarks.accuracy $(ARGS)

test-frameworks: .venv/.frameworks
	$(BIN)/python $(PYTEST) --dist load -m frameworks

test-faults: .venv/.dev
	$(BIN)/python $(PYTEST) -m 'not gpu' tests/faults
	$(BIN)/python $(PYTEST) -m faults tests/archive tests/deploy

test-answers: .venv/.dev
	$(BIN)/python $(PYTEST) --dist load -m answers

test-cluster: .venv/.dev
	$(BIN)/python -m pytest -q -m cluster

test-install: .venv/.dev
	$(BIN)/python -m pytest -q -m install

# torchvision does not import beside the pinned torch, so it gets an environment of its own.
test-vision: .venv-cuda/.ready
	.venv-cuda/bin/python $(PYTEST) -m vision

test-stacks: .venv-stacks/.ready
	.venv-stacks/bin/python $(PYTEST) --dist load -m stacks $(ARGS)

test-oldest: .venv-oldest/.ready
	.venv-oldest/bin/python $(PYTEST) tests/hook tests/replay tests/screening tests/preconditions tests/alone

protos: .venv/.dev
	$(BIN)/python -m grpc_tools.protoc -Iprotos --descriptor_set_out=protos/lastgood_protos/v1.binpb lastgood/v1/watchdog.proto

.venv/.base: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install -qq torch==2.13.0 -e .
	$(BIN)/python -m compileall -q client daemon protos
	touch $@

.venv/.dev .venv/.frameworks: .venv/.%: .venv/.base
	$(BIN)/pip install -qq torch==2.13.0 -e '.[dev,$*]'
	touch $@

TEST_TOOLS := pytest pytest-timeout pytest-xdist hypothesis pillow pyyaml

.venv-cuda/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -qq --no-compile torch==2.14.1 torchvision==0.29.1 opencv-python-headless scikit-learn torch_geometric $(TEST_TOOLS) -e '.[frameworks]'
	touch $@

.venv-stacks/.ready: pyproject.toml tests/stacks/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -qq -r tests/stacks/requirements.txt $(TEST_TOOLS) -e .
	touch $@

.venv-oldest/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -qq torch==2.4.1 'numpy<2' protobuf==3.20.3 grpcio==1.62.3 $(TEST_TOOLS) -e .
	touch $@
