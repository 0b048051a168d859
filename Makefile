PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check

# Packages whose own pins clash with ours each get a folder under $(VENV)/apart.
APART := $(patsubst tests/requirements/apart/%.txt,$(VENV)/apart/%.done,$(wildcard tests/requirements/apart/*.txt))
REQUIREMENTS := $(wildcard tests/requirements/*.txt)
# With neither weed nor micromamba, the tests use moto's S3 server and say so.
SEAWEEDFS := $(if $(shell command -v weed),,$(if $(shell command -v micromamba),$(VENV)/seaweedfs/bin/weed))
DEMO := build/demo
OLDEST := build/oldest
# These need a server, a browser, another framework, or a torch or transformers that Python 3.10 lacks.
NOT_ON_OLDEST := --ignore tests/scale --ignore tests/interface/test_page.py --ignore tests/architectures/test_table.py \
	-k "not (test_hf_trainer or test_paddleformers or test_verl_meshes or test_verl_runs or test_unreadable_tensors or qwen2_audio or sarvam or an_old_library)"
SEEDS ?= 200
# The tests start reshard hundreds of times, and each start would compile it again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-long test-quick test-oldest test-releases test-resuming test-bridge test-libraries test-architectures architectures name-table recorded record lint bench fuzz fuzz-jobs fuzz-parsers setup browser programs

demo: $(VENV)/package.done
	rm -rf $(DEMO)
	$(BIN)/reshard inspect tests/corpus/dcp-fsdp2-adam-uneven/ckpt
	$(BIN)/reshard convert tests/corpus/dcp-fsdp2-adam-uneven/ckpt $(DEMO)/two-ranks --fsdp 2
	$(BIN)/reshard merge $(DEMO)/two-ranks $(DEMO)/model --dtype bf16
	$(BIN)/reshard inspect $(DEMO)/model

test: setup browser
	$(BIN)/pytest -n 2 --dist loadgroup -m "not long" $(ARGS)

test-long: setup browser programs
	$(BIN)/pytest -n 2 --dist loadgroup -m long $(ARGS)

test-quick: setup
	$(BIN)/pytest -n 2 --dist loadgroup -m "not framework and not slow and not long" $(ARGS)

# The tests are copied away from the package, so that they find only the installed wheel.
test-oldest: $(VENV)/python-3.10/bin/python
	rm -rf $(OLDEST)
	$< -m venv --system-site-packages $(OLDEST)/venv
	$(OLDEST)/venv/bin/pip install --quiet build hypothesis psutil pytest pytest-xdist -r tests/requirements/oldest/floors.txt
	$(OLDEST)/venv/bin/python -m build --outdir $(OLDEST) >$(OLDEST)/build.log
	$(OLDEST)/venv/bin/pip install --quiet $(OLDEST)/*.whl
	cp -R docs tests tools *.md pyproject.toml $(OLDEST)
	ln -s venv/lib/python3.10/site-packages/reshard $(OLDEST)/reshard
	cd $(OLDEST) && venv/bin/pytest tests/interface/test_every_command.py
	$(OLDEST)/venv/bin/pip install --quiet -r tests/requirements/oldest/judges.txt
	cd $(OLDEST) && venv/bin/pytest -n 2 --dist loadgroup -m "not framework and not slow and not long" $(NOT_ON_OLDEST) $(ARGS)

test-releases: setup
	$(BIN)/pytest -n 2 --dist loadfile tests/releases $(ARGS)

test-resuming: setup
	$(BIN)/pytest -n 2 --dist loadgroup tests/resuming $(ARGS)

test-bridge: setup
	$(BIN)/pytest tests/bridge $(ARGS)

test-libraries: setup
	$(BIN)/pytest -n 2 --dist loadfile tests/libraries $(ARGS)

test-architectures: setup
	$(BIN)/pytest -n 2 tests/sweeps $(ARGS)

architectures: setup
	$(BIN)/python -m tools.architectures

name-table: setup
	$(BIN)/python -m tools.name_tables $(or $(FOR),vllm) $(ARGS)

recorded: setup
	$(BIN)/python -m tests.recorded $(ARGS)

record: setup
	$(BIN)/python -m tests.recorded --record $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m tools.lint

bench: setup
	$(BIN)/python -m bench $(ARGS)

fuzz: fuzz-jobs fuzz-parsers

fuzz-jobs: setup
	RESHARD_SEEDS=$(SEEDS) $(BIN)/pytest -n 2 --dist loadgroup tests/seeded tests/rules/test_against_paddle.py

fuzz-parsers: setup
	$(BIN)/python -m tests.fuzz $(ARGS)

setup: $(VENV)/tests.done $(APART) $(SEAWEEDFS)

# torch comes first and pinned: a range would fetch several GB of CUDA libraries.
$(VENV)/package.done: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) torch==2.13.0
	$(PIP) --editable .
	touch $@

$(VENV)/tests.done: $(VENV)/package.done $(REQUIREMENTS)
	DS_ACCELERATOR=cpu $(PIP) torch==2.13.0 $(addprefix -r ,$(REQUIREMENTS))
	touch $@

$(VENV)/apart/%.done: tests/requirements/apart/%.txt $(VENV)/package.done
	rm -rf $(VENV)/apart/$*
	$(PIP) --no-deps --target $(VENV)/apart/$* -r $<
	touch $@

$(VENV)/seaweedfs/bin/weed: | $(VENV)/package.done
	micromamba create --quiet --yes --prefix $(abspath $(VENV))/seaweedfs --channel conda-forge seaweedfs

# PyPI's torch for Linux is a CUDA build, and conda-forge has one for the CPU.
$(VENV)/python-3.10/bin/python:
	micromamba create --quiet --yes --prefix $(abspath $(VENV))/python-3.10 --channel conda-forge \
		python=3.10 pip numpy=1.26 'pytorch=2.10.0=cpu_generic*'

# Root can install the browser on Debian. Anyone else is told by the tests that need it.
browser:
	@{ command -v chromium || command -v chromium-browser || command -v google-chrome; } >/dev/null || [ "$$(id -u)" != 0 ] || \
		{ apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq -y chromium >/dev/null; }

# Launchers and mounts of buckets, in the same way.
programs:
	@{ command -v mpirun.openmpi && command -v mpirun.mpich && command -v s3fs && command -v rclone; } >/dev/null || [ "$$(id -u)" != 0 ] || \
		{ apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends fuse3 mpich openmpi-bin rclone s3fs >/dev/null; }
