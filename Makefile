PYTHON ?= python3
BIN := .venv/bin
LOWEST := .venv-lowest/bin
NEWEST_PYTHON ?= python3.12

.PHONY: demo test test-slow test-lowest test-newest test-gymnax lint docs install benchmark

# The talk's tabular algorithms on RiverSwim.
demo: .venv/.run
	$(BIN)/jaxopt-rl run river_swim --seeds 1024 --episodes 2000 --out runs/demo --refresh \
		--agent ucbvi:scale=0.1 --agent ucrl2:scale=0.1 --agent ucrl2b:scale=0.1 \
		--agent chi2_ucrl:scale=0.1 --agent kl_ucrl:scale=0.1 --agent forward_kl_ucrl:scale=0.1

test: .venv/.dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow"

test-slow: .venv/.dev
	OLDER_EMITTERS=1 $(BIN)/pytest -q -n 2 --dist worksteal -m slow

# The main job, the engines and the released folders, on the oldest packages that we allow.
test-lowest: .venv-lowest/.ready
	$(LOWEST)/jaxopt-rl doctor
	$(LOWEST)/jaxopt-rl sweep examples/experiment.toml --seeds 32 --episodes 200 \
		--out runs/lowest --overwrite
	$(LOWEST)/jaxopt-rl report runs/lowest
	$(LOWEST)/python -m benchmarks.accelerator --quick --out runs/lowest
	$(LOWEST)/pytest -q -n 2 -m "not slow" -W ignore::DeprecationWarning \
		tests/engines tests/released tests/cli tests/sweeps/test_folders.py tests/sweeps/test_gpu.py

# The engines read jaxprs, which change between releases of JAX. The newest needs a newer Python.
test-newest: .venv-newest/.ready
	.venv-newest/bin/python -c "import jax; print('jax', jax.__version__)"
	.venv-newest/bin/pytest -q -n 2 -m "not slow" tests/engines tests/test_engines.py tests/released
	.venv-newest/bin/pytest -q -n 2 tests/test_meshes.py

# gymnax needs an older Gymnasium than the other tests do.
test-gymnax: .venv-gymnax/.ready
	.venv-gymnax/bin/pytest -q -n 2 tests/simulators/test_gymnax.py

docs: .venv/.dev
	$(BIN)/pdoc jaxopt_rl --docformat google --no-show-source --output-directory site

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/.run

benchmark: .venv/.dev .venv-rlberry/.ready .venv-statisticalrl/.ready
	$(BIN)/python -m benchmarks.engines
	$(BIN)/python -m benchmarks.epochs
	$(BIN)/python -m benchmarks.linear
	$(BIN)/python -m tests.stand_in $(BIN)/python -m benchmarks.ptx
	$(BIN)/python -m benchmarks.peers --rlberry .venv-rlberry/bin/python
	$(BIN)/python -m benchmarks.settings --statisticalrl .venv-statisticalrl/bin/python

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	@touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e '.[dev]'
	@touch $@ .venv/.run

.venv-lowest/.ready: pyproject.toml
	$(PYTHON) -m venv --clear .venv-lowest
	grep -E '^( +"|gpu =|primal =|gymnasium =)' pyproject.toml | grep -oE '[a-z0-9-]+>=[0-9.]+' \
		| sed 's/>=/==/' > .venv-lowest/bounds.txt
	$(LOWEST)/pip install -q -c .venv-lowest/bounds.txt -e '.[dev]'
	@touch $@

.venv-newest/.ready: pyproject.toml
	$(NEWEST_PYTHON) -m venv --clear .venv-newest
	.venv-newest/bin/pip install -q -e '.[dev]'
	@touch $@

.venv-gymnax/.ready: pyproject.toml
	$(PYTHON) -m venv --clear .venv-gymnax
	.venv-gymnax/bin/pip install -q -e . gymnax hypothesis pytest pytest-xdist
	.venv-gymnax/bin/python -c "import gymnax"
	@touch $@

# Later releases of rlberry dropped numba and are far slower, which would flatter us.
.venv-rlberry/.ready:
	$(PYTHON) -m venv .venv-rlberry
	.venv-rlberry/bin/pip install -q rlberry==0.5.0 numba gymnasium==0.29.1
	@touch $@

.venv-statisticalrl/.ready:
	$(PYTHON) -m venv .venv-statisticalrl
	.venv-statisticalrl/bin/pip install -q statisticalrl-learners==2.2507 statisticalrl-environments==2.2507
	@touch $@
