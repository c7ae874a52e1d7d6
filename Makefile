PYTHON ?= python3
BIN := .venv/bin
DEMO := build/demo

.PHONY: demo test lint docs bench install dev

install: .venv/installed
dev: .venv/installed-dev

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

# The Qwen team's wheel contains Qwen's vocabulary. The tests read it as data, and it is never installed.
.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip download --quiet --no-deps --dest .venv/share qwen-agent==0.0.34
	touch $@

demo: install
	rm -rf $(DEMO)
	$(BIN)/accelerate launch --num_processes 1 --num_machines 1 --mixed_precision no --dynamo_backend no \
		recipes/lora.py --config cpu --augment none --num_train_epochs 1 --writer_steps 8 --output_dir $(DEMO)/model
	$(BIN)/allm eval $(DEMO)/model --output_dir $(DEMO)/eval
	$(BIN)/allm detect $(DEMO)/model allm/data/demo/test/real-001.opus allm/data/demo/test/fake-001.opus --explain

test: dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

# mypy does not follow the mapping of the top-level directories into the package, so it reads an installed copy.
lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lib build/typed
	$(BIN)/pip install --quiet --no-deps --target build/typed .
	cd build/typed && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache allm

docs: dev
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning docs build/docs

# MODEL, DATA, PLAIN and FLAGS are optional: see docs/speed.md.
bench: dev
	$(BIN)/python -m allm.eval.bench $(if $(MODEL),--model $(MODEL)) $(if $(DATA),--data $(DATA)) $(FLAGS)
	$(if $(PLAIN),$(BIN)/python -m allm.eval.bench.plain $(PLAIN) $(if $(DATA),--data $(DATA)))
