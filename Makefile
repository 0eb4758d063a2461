PYTHON ?= python3
BIN := .venv/bin
# gpu-check installs nothing. Without .venv, it takes PYTHON, which must have icfg with its dev extra.
INSTALLED := $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))

.PHONY: install demo test lint gpu-check

install: .venv/installed

.venv/installed: setup.cfg
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/python tools/prepare.py --source scenes --out data/scenes
	$(BIN)/python train.py --data.path data/scenes
	$(BIN)/python tools/evaluate.py runs/demo
	$(BIN)/python tools/report.py runs/demo --out runs/demo/report.html

test: install
	$(BIN)/python -m pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p .mypy_path && ln -sfn .. .mypy_path/icfg
	$(BIN)/mypy -p icfg
	PYTHONPATH=.mypy_path $(BIN)/lint-imports

# The benchmark gets what the tests leave of ten minutes, and runs even if they fail. PEER=DIR adds the official U-ViT.
gpu-check:
	@$(INSTALLED) -c 'import icfg.tools.cli' 2>/dev/null || { echo "error: icfg is not installed; run make install" >&2; exit 1; }
	@$(INSTALLED) -c 'from icfg.runtime import devices; from icfg.tools import cli; cli.run(devices.require_gpu)'
	@mkdir -p reports; deadline=$$(($$(date +%s) + 550)); \
	ICFG_CUDA=1 timeout 400 $(INSTALLED) -m pytest tests/test_cuda.py; tests=$$?; \
	$(INSTALLED) tools/benchmark.py --targets reports/gpu-check.md --seconds $$((deadline - $$(date +%s))) \
		$(if $(PEER),--peer "$(PEER)") && exit $$tests
