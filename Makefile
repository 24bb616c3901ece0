PYTHON ?= python3
BIN = .venv/bin
C_SOURCES = $(shell find deeprl_tasks -name '*.[ch]')

# What `make test-all` installs: a compiler for the extensions, glib for Procgen, Qt for EnvPool's Procgen,
# OpenGL, TLS certificates, namespaces and a container engine.
DEBIAN_PACKAGES = g++ libglib2.0-0 libqt5gui5 libosmesa6 openssl util-linux \
	podman runc containernetworking-plugins iptables

# The tests start thousands of interpreters, and without bytecode files each compiles the package anew.
unexport PYTHONDONTWRITEBYTECODE

# A test that needs something which the system lacks is listed as skipped. `make test-all` runs it later.
SKIPS = -rfEs
PYTEST = pytest -q $(SKIPS)
# Tests wait for time limits and for processes to end, so a third worker keeps both cores busy.
ON_TWO_CORES = -n 3 --dist worksteal
# These seldom wait.
test-slow test-metaworld: ON_TWO_CORES = -n 2 --dist worksteal

# These run apart, since other tests fork, and a process that has used gRPC does not survive that reliably.
GRPC_TESTS = tests/server tests/tasks/remote tests/tasks/rpc tests/tasks/unity tests/adapters/test_dm_env.py

# These train agents or race other libraries, in pytest's own process.
PEER_TESTS = tests/test_examples.py tests/test_benchmarks.py tests/cli/test_bench.py

# These fork thousands of workers, each of which costs twice as much in a process that has imported torch.
LIGHT_TESTS = $(sort $(shell grep -rLE --include='test_*.py' 'torch|stable_baselines3' tests/pool)) \
	tests/adapters/test_async_vector_env.py
OTHER_TESTS = $(addprefix --ignore=,$(GRPC_TESTS) $(PEER_TESTS) $(LIGHT_TESTS))
LOCAL = not ray and not containers

# 3.14t is free-threaded. "lowest" has the oldest Python and the oldest libraries that setup.cfg allows.
VERSIONS = 3.12 3.13 3.14 3.14t lowest
ON_VERSIONS = $(addprefix test-on-,$(VERSIONS))
READY_VERSIONS = $(VERSIONS:%=.venvs/%/.ready)
COPIED = deeprl_tasks tests setup.cfg setup.py pyproject.toml README.rst LICENSE
COPIED_FILES = $(shell find $(COPIED) -type f ! -name '*.pyc' ! -name '*.so')
OLDEST_PYTHON = $(shell sed -n 's/^python_requires = >=//p' setup.cfg)
UV = .venvs/uv/bin/uv

# The pool, recovery, snapshots, the drop-ins, the kernels and `report`, as far as they need no simulator.
CORE_TESTS = tests/pool/test_every_system.py tests/pool/test_program.py tests/pool/test_sharing.py \
	tests/pool/reliability/test_restart.py tests/pool/reliability/test_resume.py tests/pool/snapshots/test_exact.py \
	tests/adapters/test_async_vector_env.py tests/tasks/test_base.py tests/cli/test_report.py \
	tests/kernels/test_accelerate.py tests/kernels/test_classic.py tests/kernels/test_wrappers.py
WITHOUT_SIMULATORS = -k "not (Lunar or Bipedal or Breakout or Hopper or Ant] or Roboschool or Procgen or torch \
	or log_of_a_resumed_run or actions_change_precision or its_kernel_cannot_read or all_layers_have_kernels)"

.PHONY: bench demo test test-all lint docs test-local test-slow test-containers test-ray test-rllib \
	test-metaworld bench-metaworld test-rest test-skipped wheels test-wheels procgen system-packages clean \
	test-versions $(ON_VERSIONS) pythons

demo: .venv/.demo-ready
	$(BIN)/python examples/demo.py

bench: system-packages .venv-bench/.ready
	.venv-bench/bin/python -m deeprl_tasks install procgen
	.venv-bench/bin/python benchmarks/scripts.py
	.venv-bench/bin/python benchmarks/table.py --chart docs/media/speed.png

test: .venv/.test-ready
	$(MAKE) -j2 lint docs
	$(MAKE) test-local
	@echo "Passed. This leaves out any test listed as SKIPPED above, the slow tests ('make test-slow'),"
	@echo "real containers, Ray, RLlib, Meta-World and other versions. As root, 'make test-all' runs those too."

test-all: test
	$(MAKE) test-rest

# What `make test` has left out. It installs the Debian packages first.
test-rest: system-packages
	$(MAKE) SKIPS=--no-skips test-skipped test-slow test-containers test-ray test-rllib test-metaworld test-versions

lint: .venv/.test-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# -E, because a page that is cached gives no warning a second time.
docs: .venv/.test-ready
	$(BIN)/sphinx-build -E -W --keep-going -q docs build/docs

test-local: .venv/.test-ready procgen
	$(BIN)/$(PYTEST) $(ON_TWO_CORES) $(LIGHT_TESTS) -m "$(LOCAL) and not slow" --list-skips=build/skipped/light
	$(BIN)/$(PYTEST) $(ON_TWO_CORES) $(OTHER_TESTS) -m "$(LOCAL) and not slow" --list-skips=build/skipped/local
	$(BIN)/$(PYTEST) -n 2 --dist loadfile $(GRPC_TESTS) -m "$(LOCAL) and not slow" --list-skips=build/skipped/grpc

# The tests that the last `make test` skipped.
test-skipped: build/skipped/light build/skipped/local build/skipped/grpc
	for list in $^; do [ ! -s $$list ] || $(BIN)/$(PYTEST) $(ON_TWO_CORES) @$$list || exit 1; done

build/skipped/%:
	$(MAKE) test-local

test-slow: .venv/.peers-ready procgen
	$(BIN)/$(PYTEST) $(ON_TWO_CORES) $(LIGHT_TESTS) -m "$(LOCAL) and slow"
	$(BIN)/$(PYTEST) $(ON_TWO_CORES) $(OTHER_TESTS) -m "$(LOCAL) and slow"
	$(BIN)/$(PYTEST) $(ON_TWO_CORES) $(GRPC_TESTS) -m "$(LOCAL) and slow"
	$(BIN)/$(PYTEST) $(ON_TWO_CORES) $(PEER_TESTS)

test-containers: .venv/.test-ready
	$(BIN)/$(PYTEST) -m containers tests/tasks/unity

# Ray probes outside addresses, so it runs where there is only loopback.
test-ray: .venv/.test-ready
	tests/isolated.sh $(BIN)/$(PYTEST) -m ray

# RLlib pins an older Gymnasium, so it has an environment of its own.
test-rllib: .venv-rllib/.ready
	tests/isolated.sh .venv-rllib/bin/$(PYTEST) tests/rllib

# So has Meta-World, which pins an older MuJoCo.
test-metaworld: .venv-metaworld/.ready
	.venv-metaworld/bin/$(PYTEST) $(ON_TWO_CORES) tests/metaworld

bench-metaworld: | .venv-bench/bin/python
	.venv-bench/bin/python -m venv .venv-bench/metaworld
	.venv-bench/metaworld/bin/pip install -qU -c tests/metaworld/constraints.txt -e ".[metaworld]" envpool
	.venv-bench/metaworld/bin/python benchmarks/sawyer.py

test-versions: $(ON_VERSIONS)

$(ON_VERSIONS): test-on-%: .venvs/%/.ready
	cd .venvs/$*/source && ../bin/$(PYTEST) $(ON_TWO_CORES) -m "$(LOCAL) and not slow" $(WITHOUT_SIMULATORS) \
		$(CORE_TESTS)

# Each version builds the extensions in a copy of the sources.
$(READY_VERSIONS): .venvs/%/.ready: $(COPIED_FILES) $(UV) .venvs/%/bin/python
	rm -rf .venvs/$*/source && mkdir .venvs/$*/source
	cp -r $(COPIED) .venvs/$*/source
	find .venvs/$*/source -name '*.so' -delete
	DEEPRL_TASKS_COMPILED=1 $(UV) pip install -q -p .venvs/$* --reinstall-package deeprl_tasks $(LIBRARIES) \
		-e ".venvs/$*/source[plot]"
	$(UV) pip install -q -p .venvs/$* -c tests/constraints.txt pytest pytest-timeout pytest-xdist
	touch $@

LIBRARIES = -c tests/constraints.txt
.venvs/lowest/.ready: LIBRARIES = --upgrade --resolution lowest-direct
# With numpy 1 on some processors, Pendulum has no kernel.
test-on-lowest: override SKIPS = -rfEs
test-on-3.14t: CORE_TESTS = tests/test_free_threading.py tests/pool/test_every_system.py

# These two are not in CI. They need micromamba, and the tests also Debian's qemu-user, wine and wine64.
wheels: .venv-wheels/.ready
	.venv-wheels/bin/python wheels/build_wheels.py

test-wheels: .venv-wheels/.ready
	.venv-wheels/bin/python wheels/build_wheels.py --pythons 3.11 --platforms linux-aarch64 win-amd64
	.venv-wheels/bin/python wheels/run_tests.py linux-aarch64
	.venv-wheels/bin/python wheels/run_tests.py win-amd64

# Without glib the engine is unpacked but does not load. Its tests are then skipped, and the others must still run.
procgen: .venv/.test-ready
	$(BIN)/deeprl-tasks install procgen || \
		$(BIN)/python -c "import ctypes.util; raise SystemExit(bool(ctypes.util.find_library('glib-2.0')))"

system-packages:
	@if dpkg -s $(DEBIAN_PACKAGES) >/dev/null 2>&1; then :; \
	elif [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then \
		apt-get update -q && \
		DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends $(DEBIAN_PACKAGES); \
	else echo "Some tests fail without these Debian packages, or their like: $(DEBIAN_PACKAGES)"; fi

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo-ready: setup.cfg $(C_SOURCES) | $(BIN)/python
	$(BIN)/pip install -q -e ".[atari]"
	touch $@

.venv/.test-ready: setup.cfg $(C_SOURCES) tests/constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c tests/constraints.txt -e ".[test]"
	touch $@

# PufferLib pins an old torch and other packages that only its trainer needs.
.venv/.peers-ready: .venv/.test-ready
	$(BIN)/pip install -q --no-deps pufferlib-core==3.0.23
	touch $@

# The slow part does not build this project, so it can run beside the other environment's install.
.venv-rllib/.pinned: tests/rllib/constraints.txt
	$(PYTHON) -m venv .venv-rllib
	.venv-rllib/bin/pip install -q --no-compile -r tests/rllib/constraints.txt
	touch $@

.venv-rllib/.ready: setup.cfg $(C_SOURCES) .venv-rllib/.pinned
	.venv-rllib/bin/pip install -q -c tests/rllib/constraints.txt -e ".[atari,rllib]" torch pytest pytest-timeout
	touch $@

.venv-metaworld/.pinned: tests/metaworld/constraints.txt
	$(PYTHON) -m venv .venv-metaworld
	.venv-metaworld/bin/pip install -q --no-compile -r tests/metaworld/constraints.txt
	touch $@

.venv-metaworld/.ready: setup.cfg $(C_SOURCES) .venv-metaworld/.pinned
	.venv-metaworld/bin/pip install -q -c tests/metaworld/constraints.txt -e ".[metaworld]"
	touch $@

# The newest EnvPool needs Python 3.12. conda-forge's torch is without CUDA, which saves gigabytes.
.venv-bench/bin/python:
	if command -v micromamba >/dev/null; then micromamba create -qy -p "$(CURDIR)/.venv-bench" -c conda-forge \
		python=3.12 pip "pytorch-cpu=$$(sed -n 's/^torch==//p' tests/constraints.txt)" "libblas=*=*openblas"; \
	else python3.12 -m venv .venv-bench; fi

# All but EnvPool have the versions that the tests run with.
.venv-bench/.ready: setup.cfg $(C_SOURCES) tests/constraints.txt benchmarks/requirements.txt | .venv-bench/bin/python
	grep -v ^envpool tests/constraints.txt > .venv-bench/constraints.txt
	.venv-bench/bin/python -m pip install -qU -c .venv-bench/constraints.txt -r benchmarks/requirements.txt
	.venv-bench/bin/python -m pip install -q --no-deps pufferlib-core==3.0.23
	touch $@

pythons: $(READY_VERSIONS)

# pip cannot install the lowest versions.
$(UV):
	$(PYTHON) -m venv .venvs/uv
	.venvs/uv/bin/pip install -q -c tests/constraints.txt uv

# The system's own Python of that version if it has one, and else conda-forge's.
.venvs/%/bin/python: VERSION = $(subst lowest,$(OLDEST_PYTHON),$*)
.venvs/%/bin/python:
	if python$(VERSION) -c "" 2>/dev/null; then python$(VERSION) -m venv --without-pip .venvs/$*; \
	else micromamba create -qy -p "$(CURDIR)/.venvs/$*" -c conda-forge python=$(VERSION:t= python-freethreading); fi

.venv-wheels/.ready: wheels/requirements.txt
	$(PYTHON) -m venv .venv-wheels
	.venv-wheels/bin/pip install -q -r wheels/requirements.txt
	touch $@

clean:
	rm -rf .venv .venv-bench .venv-rllib .venv-metaworld .venvs .venv-wheels build dist *.egg-info
