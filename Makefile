# Each target installs what it lacks, and says so. docs/development.md is the manual.

# The distribution's interpreter: a guest can run it, and it is the one that the .deb uses.
PYTHON ?= /usr/bin/python3
PORT ?= 19435
BIN := .venv/bin
PYTEST_UNIT := $(BIN)/python -m pytest -p no:cacheprovider -o testpaths=tests/unit
# The native tests spend most of their time waiting for the kernel, so there may be more workers than CPUs.
NATIVE_WORKERS := -p xdist --numprocesses 4 --maxschedchunk 1
PYTHON_SCRIPTS := scripts/guest scripts/with-bcc scripts/with-bpftrace scripts/with-prometheus \
	packaging/build-deb packaging/build-image

# Targets compete for apt's lock and for .venv. Only `test` knows which of them can run side by side.
ifndef SIDE_BY_SIDE
.NOTPARALLEL:
endif
.PHONY: help run lint test test-unit test-native test-guest test-matrix test-programs test-kubernetes coverage soak \
	bench deb image clean test-tools test-packages

help:
	@echo 'make run          start the daemon              CONFIG=path PORT=$(PORT)'
	@echo 'make test         lint and the three tiers below, side by side'
	@echo 'make lint         style, types and import order'
	@echo 'make test-unit    unprivileged                  ARGS=for-pytest'
	@echo 'make test-native  as root, on this kernel       ARGS='
	@echo 'make test-guest   in QEMU, on each kernel       ARGS= KERNEL=meta-package'
	@echo 'make test-matrix  every supported platform      ARGS=--help'
	@echo 'make test-programs     real programs, as root   ARGS=--help'
	@echo 'make test-kubernetes   under a real kubelet     ARGS='
	@echo 'make coverage     the lines that the unit and native tiers run'
	@echo 'make soak         the long run, in QEMU         ARGS= KERNEL='
	@echo 'make bench        the benchmarks, as root       ARGS='
	@echo 'make deb          dist/perfbpfd_VERSION_all.deb VERSION='
	@echo 'make image        dist/perfbpfd_VERSION_ARCH.oci.tar'
	@echo 'make clean        remove build/ and dist/'

run: .venv/installed-run
	@scripts/install-packages run
	@scripts/run-daemon '$(PORT)' $(if $(CONFIG),--config '$(CONFIG)')

# Each part's output appears when it has ended. Meanwhile, that of the guests can be followed in build/logs.
test: $(BIN)/pip
	@$(MAKE) --no-print-directory --jobs --keep-going --output-sync SIDE_BY_SIDE=yes MORE_PACKAGES=guest \
		test-guest test-native test-unit lint

lint: .venv/installed-dev
	$(BIN)/ruff check . $(PYTHON_SCRIPTS)
	$(BIN)/ruff format --check . $(PYTHON_SCRIPTS)
	$(BIN)/mypy
	$(BIN)/lint-imports

test-unit: test-tools
	scripts/as-nobody $(PYTEST_UNIT) $(ARGS)

test-native: test-tools
	scripts/as-root scripts/kernel-tests native $(or $(ARGS),$(NATIVE_WORKERS))

# The guests divide the tests among them and leave out the long ones, unless there are ARGS.
test-guest: test-tools
	@$(if $(ARGS),scripts/install-packages requests)
	@scripts/precompile tests/guest
	@$(BIN)/python -m tests.support.packages
	@$(BIN)/python -m tests.support.postgres
	scripts/each-kernel '$(KERNEL)' --systemd --host-compiler --timeout 3600 -- \
		scripts/kernel-tests guest $(or $(ARGS),--share={share})

test-matrix: test-tools
	@scripts/install-packages guest matrix
	$(if $(ARGS),,scripts/with-prometheus sid scripts/as-root scripts/kernel-tests native tests/native/test_prometheus.py)
	$(if $(ARGS),,$(MAKE) --no-print-directory test-guest ARGS=tests/guest)
	$(BIN)/python -m tests.matrix $(ARGS)

test-programs: test-tools
	@scripts/install-packages programs
	scripts/as-root $(BIN)/python -m tests.programs $(ARGS)
	$(if $(ARGS),,scripts/as-root scripts/kernel-tests native tests/programs)

# The API server runs here, on loopback. The guest's kubelet then runs the pod template that it has accepted.
test-kubernetes: test-tools image
	@scripts/install-packages guest kubernetes
	@scripts/precompile tests/kubernetes
	$(BIN)/python -m pytest -p no:cacheprovider tests/kubernetes/test_manifests.py
	$(BIN)/python -m tests.kubernetes.prepare
	scripts/guest $(if $(KERNEL),--kernel '$(KERNEL)') --systemd --timeout 3600 -- \
		scripts/kernel-tests kubernetes --ignore tests/kubernetes/test_manifests.py -s $(ARGS)

# Each Python that has these variables measures itself. Some of them run as nobody, and must write their data too.
coverage: MEASURING = env COVERAGE_PROCESS_START='$(CURDIR)/pyproject.toml' PERFBPFD_CHECKOUT='$(CURDIR)'
coverage: test-tools .venv/installed-coverage
	@rm -rf build/coverage && mkdir --mode=777 build/coverage
	scripts/as-nobody $(MEASURING) $(PYTEST_UNIT)
	scripts/as-root $(MEASURING) scripts/kernel-tests native $(or $(ARGS),$(NATIVE_WORKERS))
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage html --quiet
	$(BIN)/coverage report

soak: test-tools
	@scripts/precompile tests/soak
	scripts/guest $(if $(KERNEL),--kernel '$(KERNEL)') --systemd --timeout 7200 -- \
		scripts/kernel-tests soak -s $(ARGS)

bench: test-tools .venv/installed-bench
	@scripts/install-packages guest bench
	@$(BIN)/python -m tests.support.postgres
	scripts/with-bpftrace sid scripts/as-root scripts/with-tracefs $(BIN)/python -m benchmarks $(ARGS)

deb:
	@scripts/install-packages deb
	$(PYTHON) packaging/build-deb $(if $(VERSION),--version '$(VERSION)')

image:
	@scripts/install-packages image
	$(PYTHON) packaging/build-image

clean:
	rm -rf build dist

# The tests' C programs are built now: root would leave its files in build/, and a guest is slow.
test-tools: .venv/installed-dev test-packages
	@scripts/precompile
	@$(BIN)/python -m tests.support.workloads
	@$(BIN)/python -m tests.support.objects
	@$(BIN)/python -m tests.support.releases

test-packages:
	@scripts/install-packages run test $(MORE_PACKAGES)

# pip, unlike python, appears only once the environment is whole.
$(BIN)/pip:
	@scripts/install-packages python
	$(PYTHON) -m venv .venv

.venv/installed-run: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@ .venv/installed-run

.venv/installed-bench: | $(BIN)/pip
	$(BIN)/pip install --quiet matplotlib flask gunicorn py-spy
	@touch $@

.venv/installed-coverage: | $(BIN)/pip
	$(BIN)/pip install --quiet 'coverage>=7.13'
	@touch $@
