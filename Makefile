PYTHON ?= python3
BIN := .venv/bin

.PHONY: gate nightly test test-ipex bench

# It works anywhere, so in CI too it accepts a CPU that only emulates BF16.
gate: .venv/installed
	$(BIN)/pytest -m bf16 --halfproof-require=none --benchmark-json out.json

nightly: .venv/installed
	$(BIN)/pytest tests/accuracy tests/perf --nightly --halfproof-require=bf16 \
		--benchmark-json out.json $(ARGS)

# Compiling every installed module takes minutes, so Python caches just those that the tests import.
test: PIP_FLAGS := --no-compile
test: export PYTHONDONTWRITEBYTECODE :=
# The two workers share cores, which a spinning OpenMP thread would hold on to.
test: export OMP_WAIT_POLICY := passive
test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/pytest --benchmark-disable -n 2 --dist worksteal

test-ipex: .venv-ipex/installed
	.venv-ipex/bin/pytest --benchmark-disable --halfproof-backend=native,onednn,ipex \
		tests/accuracy tests/perf tests/unit/candidates/test_ipex.py \
		$(addprefix tests/unit/engine/test_,gru.py crf.py fusion.py)

# OpenVINO goes in without its one other dependency, which sends usage data.
bench: .venv/installed
	$(BIN)/pip install --quiet onnx onnxruntime
	$(BIN)/pip install --quiet --no-deps openvino
	$(BIN)/python -m benchmarks.peers

.venv-ipex/installed: pyproject.toml
	$(PYTHON) -m venv .venv-ipex
	.venv-ipex/bin/pip install --quiet --editable '.[ipex]' hypothesis
	touch $@

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(PIP_FLAGS) --constraint constraints.txt --editable '.[dev]'
	touch $@
