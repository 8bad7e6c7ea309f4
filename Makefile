PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
# uv trusts the machine's certificates, as pip does.
export UV_SYSTEM_CERTS := 1

.PHONY: demo test test-slow test-hardware test-gpu unit lint format protos chart pins bench chaos images push release test-release

## A real node, the five services and three pods. Without root, the parts that need none.
demo: $(READY)
	@$(BIN)/bayplan sandbox demo

## Every test. Those that start a node need root.
test: $(READY)
	$(BIN)/pytest $(ARGS)

## The tests that are too slow for CI.
test-slow: $(READY)
	$(BIN)/pytest -m slow $(ARGS)

## Real drivers and a real node in an emulated machine. Needs root. CASES names a folder or a file.
test-hardware: $(READY)
	PYTHONPATH=tests $(BIN)/python -m hardware $(or $(CASES),tests/hardware) $(ARGS)

## CUDA in pods that share a card. Needs root, an NVIDIA GPU that nothing uses, nvcc and nvidia-ctk.
test-gpu: $(READY)
	$(BIN)/pytest -sv tests/gpu/check_shares.py $(ARGS)

## The tests that start no node.
unit: $(READY)
	$(BIN)/pytest libs protos services tools $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python protos/generate.py --check
	"$$($(BIN)/python -m bayplan.sandbox.toolchain buf)" lint protos
	"$$($(BIN)/python -m bayplan.sandbox.toolchain actionlint)" .github/workflows/*.yaml

format: $(READY)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

protos: $(READY)
	$(BIN)/python protos/generate.py

## Write deploy/chart/generated, after a change to a base or a component.
chart: $(READY)
	$(BIN)/python build-support/chart.py

## Pin pyproject.toml's dependencies in requirements.txt.
pins: $(READY)
	$(BIN)/uv pip compile --quiet --universal --no-header --no-annotate --all-extras --group dev \
		--python-version 3.11 pyproject.toml --output-file requirements.txt

## Faults under pod churn, as root: make chaos ARGS='--seed 2 --faults 100'
chaos: $(READY)
	PYTHONPATH=tests $(BIN)/python -m chaos $(ARGS)

## make bench ARGS='--generic-device-plugin BINARY'
bench: $(READY)
	PYTHONPATH=tests $(BIN)/python -m benchmarks $(ARGS)

## The five images. docs/reference/images.md lists the variables: BASE, ARCH, PACKAGES and others.
images: $(READY)
	@build-support/images build

## make push REGISTRY=registry.example.com/you: builds, pushes, and points deploy/ at the images.
push: $(READY)
	@build-support/images push

## make release REGISTRY=...: images for amd64 and arm64, the chart, a manifest, the wheel and SBOMs.
release: $(READY)
	@build-support/release

## A release to a registry on loopback, pulled by a sandbox; the arm64 services under QEMU. Needs root.
test-release: $(READY)
	$(BIN)/pytest -m slow tests/e2e/test_release.py $(ARGS)

$(READY): requirements.txt pyproject.toml
	@echo "Installing bayplan and its dependencies into .venv"
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("bayplan needs Python 3.11 or later: make PYTHON=python3.11")'
	@test -x $(BIN)/uv || { $(PYTHON) -m venv .venv && $(BIN)/python -m pip install --quiet "$$(grep '^uv==' requirements.txt)"; }
	@$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --requirement requirements.txt
	@$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --no-build-isolation --editable .
	@touch $@
