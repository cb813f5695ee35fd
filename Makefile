PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEPS ?= .deps
CUDA_VENV := $(DEPS)/cuda_build
DEMO := work_dirs/demo

# Tests start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-sim test-gpu has-gpu gpu-tests gpu-benchmark test-cuda-build lint docs reference

$(VENV)/.ready: setup.py constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -c constraints.txt -e '.[examples,dev]'
	touch $@

# Train on real digits. Then train with a slow loader, read the finding, and tune its settings.
# Last, mend the slow line itself, and verify that.
demo: $(VENV)/.ready
	rm -rf $(DEMO)
	$(BIN)/python tools/train.py configs/mnist_cnn.py --work-dir $(DEMO)/mnist
	$(BIN)/python tools/train.py configs/slow_loader.py --work-dir $(DEMO)/slow
	$(BIN)/runner-pkg report $(DEMO)/slow
	$(BIN)/runner-pkg tune configs/slow_loader.py --budget 90s --output $(DEMO)/tuned.py
	if test -f $(DEMO)/tuned.py; then \
	  $(BIN)/python tools/train.py $(DEMO)/tuned.py --work-dir $(DEMO)/tuned && \
	  $(BIN)/runner-pkg compare $(DEMO)/slow $(DEMO)/tuned; \
	fi
	cat configs/mended_loader.py
	$(BIN)/runner-pkg verify 'tools/train.py configs/slow_loader.py' \
	  'tools/train.py configs/mended_loader.py' --steps 20

test: $(VENV)/.ready
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m 'not slow'

# The simulated device cannot be taken out of a process, so its tests have processes of their own.
test-sim: $(VENV)/.ready
	RUNNER_PKG_TEST_DEVICE=sim $(BIN)/python -m pytest -q tests/device

# With the Python in hand, since they install nothing: see docs/reference/gpu.md.
test-gpu: has-gpu
	$(MAKE) -k gpu-tests gpu-benchmark

has-gpu:
	@$(PYTHON) -c 'import torch; assert torch.cuda.is_available()' 2>/dev/null || \
	  { echo "$(PYTHON) has no torch that sees a CUDA device, so test-gpu stops."; exit 1; }

gpu-tests: has-gpu
	RUNNER_PKG_TEST_DEVICE=cuda $(PYTHON) -m pytest -q -rs tests/device

gpu-benchmark: has-gpu
	PYTHONPATH="$(CURDIR):$$PYTHONPATH" $(PYTHON) benchmarks/gpu.py

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

# The pages of docs/reference/ that come from the code.
reference: $(VENV)/.ready
	$(BIN)/python tools/reference.py

# A broken link is a warning, and any warning fails the build.
docs: $(VENV)/.ready
	$(BIN)/python -m pip install -q -c constraints.txt -e '.[docs]'
	$(BIN)/sphinx-build -q -E -W --keep-going docs build/docs

$(DEPS)/openmmlab/.ready: tests/openmmlab/requirements.txt | $(VENV)/.ready
	$(BIN)/python -m pip install -q --no-deps --upgrade --target $(@D) -r $<
	touch $@

$(DEPS)/xtuner/.ready: tests/openmmlab/xtuner.txt | $(VENV)/.ready
	$(BIN)/python -m pip install -q --no-deps --upgrade --target $(@D) -r $<
	touch $@

$(DEPS)/loaders/.ready: tests/conformance/requirements.txt | $(VENV)/.ready
	$(BIN)/python -m pip install -q --no-deps --upgrade --target $(@D) -r $<
	touch $@

$(DEPS)/browser/.ready: tests/browser/requirements.txt | $(VENV)/.ready
	$(BIN)/python -m pip install -q --no-deps --upgrade --target $(@D) -r $<
	touch $@

# A group whose tool is missing is skipped: see CONTRIBUTING.md.
test-slow: $(VENV)/.ready $(foreach name,openmmlab xtuner loaders browser,$(DEPS)/$(name)/.ready)
	$(BIN)/python -m pip install -q -c constraints.txt -e '.[transformers,s3,wandb,mlflow]' optuna datasets webdataset accelerate hydra-core
	RUNNER_PKG_BROWSER=$(abspath $(DEPS)/browser) \
	  RUNNER_PKG_LOADERS=$(abspath $(DEPS)/loaders) RUNNER_PKG_OPENMMLAB=$(abspath $(DEPS)/openmmlab) \
	  $(BIN)/python -m pytest -q -rs -n 2 --dist worksteal -m 'slow and not cuda_build'

$(CUDA_VENV)/.ready: setup.py tests/cuda_build/requirements.txt
	test -x $(CUDA_VENV)/bin/python || $(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/python -m pip install -q -r tests/cuda_build/requirements.txt -e '.[examples,timm]'
	touch $@

# The build of torch that users have, with torchvision. It takes 6 GB of disk, and needs no GPU.
test-cuda-build: $(CUDA_VENV)/.ready
	$(CUDA_VENV)/bin/python -m pytest -q -rs tests/cuda_build
