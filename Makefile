PYTHON ?= python3
BIN := .venv/bin
REQUIRE ?= bf16
KIT := .gpu-kit
export ORT_DISABLE_TELEMETRY := 1

.PHONY: gate nightly quick test lint kernels test-ipex bench gpu-kit gpu-check

# It works anywhere, so in CI too it accepts a CPU that only emulates BF16.
gate: .venv/installed
	@$(BIN)/pytest -q -m bf16 --halfproof-require=none --benchmark-json out.json

nightly: .venv/installed
	$(BIN)/pytest tests/accuracy tests/perf --nightly --halfproof-require=$(REQUIRE) \
		--benchmark-json out.json $(ARGS)

# Compiling every installed module takes minutes, so Python caches just those that the tests import.
quick test: PIP_FLAGS := --no-compile
quick test: export PYTHONDONTWRITEBYTECODE :=
# The two workers share cores, which a spinning OpenMP thread would hold on to.
quick test: export OMP_WAIT_POLICY := passive
quick: SELECTION := tests/unit -m "not slow"
test: SELECTION :=
quick test: .venv/installed
	$(MAKE) --no-print-directory --jobs=2 lint kernels
	$(BIN)/pytest --benchmark-disable -n 2 --dist worksteal $(SELECTION)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Built beside the linters, since otherwise one worker would wait while the other builds them.
kernels: .venv/installed
	@$(BIN)/python -c "from halfproof.engine.build import library_problem; library_problem()"

test-ipex: .venv-ipex/installed
	.venv-ipex/bin/pytest --benchmark-disable --halfproof-backend=native,onednn,ipex \
		tests/accuracy tests/perf tests/unit/candidates/test_ipex.py \
		$(addprefix tests/unit/engine/test_,gru.py crf.py fusion.py)

bench: .venv/installed
	$(BIN)/python -m benchmarks.peers

# What a GPU machine with no network needs beside PyTorch and the usual scientific packages.
gpu-kit: GPU_PYTHON ?= 3.12
gpu-kit: .venv/installed
	rm -rf $(KIT)
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir $(KIT) .
	$(BIN)/pip download --quiet --only-binary=:all: --python-version $(GPU_PYTHON) --dest $(KIT) \
		--constraint constraints.txt filelock jiwer platformdirs py-cpuinfo2 pydantic \
		pytest-benchmark 'tabulate[widechars]'
	$(BIN)/python -m models.hkcancor $(KIT)/hkcancor.json

# The most important come first, in case time runs out. Those that call cuDNN directly come last,
# since after one bad address on a GPU every later call fails.
GPU_TESTS := tests/accuracy/test_accuracy.py tests/perf/test_speed.py tests/devices/test_paths.py \
	tests/accuracy/test_operator_accuracy.py::test_activation_on_every_value \
	tests/perf/test_gelu_speed.py tests/perf/test_operator_speed.py tests/devices/test_cudnn.py

# Interrupted at its time limit, pytest still writes the report. If it is killed or crashes, the
# report is made from the rows that it saved.
gpu-check: DEVICE ?= cuda
gpu-check: TIME_LIMIT ?= 540
gpu-check: REPORT ?= halfproof-report
gpu-check: export HALFPROOF_CORPUS := $(KIT)/hkcancor.json
gpu-check: export PYTHONPATH := src:$(KIT)/site
gpu-check:
	@test -d $(KIT) || { echo "Run make gpu-kit first, on a machine with a network."; exit 2; }
	$(PYTHON) -m pip install --quiet --no-index --no-deps --upgrade --target $(KIT)/site $(KIT)/*.whl
	timeout --foreground --signal=INT --kill-after=20 $(TIME_LIMIT) $(PYTHON) -u -m pytest -v \
		-m $(DEVICE) --halfproof-require=$(DEVICE) --halfproof-report="$(REPORT)" \
		--junitxml="$(REPORT)/junit.xml" $(GPU_TESTS) $(ARGS) || { status=$$?; \
		test $$status -le 128 || $(PYTHON) -m halfproof report "$(REPORT)/results.json" -o "$(REPORT)"; \
		exit $$status; }

.venv-ipex/installed: pyproject.toml
	$(PYTHON) -m venv .venv-ipex
	.venv-ipex/bin/pip install --quiet --editable '.[ipex]' hypothesis
	touch $@

# OpenVINO and NNCF are in no extra, since that would bring the package that sends usage data.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(PIP_FLAGS) --constraint constraints.txt --editable '.[dev]'
	$(BIN)/pip install --quiet $(PIP_FLAGS) --no-deps openvino nncf
	touch $@
