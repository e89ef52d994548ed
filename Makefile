# Every target installs what it needs. `make help` lists the targets and the variables.

SHELL := bash
export PATH := $(PATH):$(HOME)/.cargo/bin:/usr/sbin:/sbin

## PROFILE=dev: Use the debug build in place of the release build
## ARCH=arm64: Build and package for arm64, or for amd64, whatever this machine is
## PORTABLE=0: Link the daemon with this distribution's C library, and not with glibc 2.28
## FILTER=NAME: Pick the tests of test-native, test-vm, test-arm64, test-oldest, systemd, conformance, integration or e2e
## IMAGE=NAME: Run your own image in the demo
## ROWS=PART: Pick the parts of the benchmark, such as pods
## LEAN=: Keep the daemon's unwind tables, for a profiler

# The demo runs the debug build, which is much the quickest to make, unless PROFILE is given.
DEMO_PROFILE := $(or $(PROFILE),dev)
PROFILE ?= release

# A package is portable unless told otherwise. So is any optimised build where micromamba allows it,
# and then one build serves the tests and the packages.
PORTABLE ?= $(if $(or $(filter package test-reproducible test-arm64,$(MAKECMDGOALS)),$(and $(filter-out dev,$(PROFILE)),$(shell command -v micromamba))),1,0)
export ARCH PORTABLE

arch-setting = $(shell ARCH='$(ARCH)' PORTABLE='$(PORTABLE)' && source packaging/arch.sh && echo "$$$(1)")
TRIPLE := $(or $(call arch-setting,triple),$(error Mend that setting))
CROSS := $(call arch-setting,cross)
CROSS_TARGETS := help clean toolchain build debug-build package test-package test-reproducible test-arm64
ifneq ($(and $(CROSS),$(filter-out $(CROSS_TARGETS),$(MAKECMDGOALS))),)
$(error ARCH=$(ARCH) does not apply to $(filter-out $(CROSS_TARGETS),$(MAKECMDGOALS)))
endif

OUT := target/$(if $(filter dev,$(PROFILE)),$(if $(CROSS),$(TRIPLE)/)debug,$(TRIPLE)/$(PROFILE))
BIN := $(call arch-setting,bin)
export DAVIT_BIN := $(CURDIR)/$(BIN)

# Containers need root. Building does not, so only the runs are raised. sudo keeps PATH only if it is named.
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo --preserve-env --preserve-env=PATH)
RUNNER := CARGO_TARGET_$(shell uname -m | tr a-z A-Z)_UNKNOWN_LINUX_GNU_RUNNER
export $(RUNNER) := $(or $(AS_ROOT),env)

# Each cargo uses every core, and two runs of apt would lock each other out.
.NOTPARALLEL:

.PHONY: help
help: ## List the targets and the variables
	@sed -nE 's/^##@ (.*)/\n\1/p; s/^([a-z0-9-]+):.*## /  \1\t/p' $(MAKEFILE_LIST) | expand -t 20
	@printf '\nVariables\n'
	@sed -nE 's/^## ([A-Z]+=[^:]*): /  \1\t/p' $(MAKEFILE_LIST) | expand -t 20

##@ Building
.PHONY: demo toolchain build debug-build tools package clean

# cargo, with the compiler and the libraries for ARCH.
ARCH_CARGO := packaging/toolchain/cargo
CARGO_BUILD := --locked --profile $(PROFILE)
# With no loader and no relocations these start sooner, and each shim dirties fewer pages.
STATIC := -C target-feature=+crt-static -C relocation-model=static
# Without unwind tables; the script says why.
LEAN := $(if $(filter release,$(PROFILE)),-C link-arg=-Tpackaging/no-unwind-tables.ld -C link-arg=-Xlinker -C link-arg=--no-eh-frame-hdr)

# Asking for an example makes cargo choose the features that it does for `cargo test`, so that the
# tests compile no crate a second time.
DEBUG_BUILD := cargo build --locked --workspace --example davit-demo

demo: $(if $(filter dev,$(DEMO_PROFILE)),,build) ## Run a pod on a throwaway node
	@packaging/prerequisites build run
	$(DEBUG_BUILD) $(if $(filter dev,$(DEMO_PROFILE)),--bin davit --bin davit-shim --bin davit-runtime)
	@$(if $(filter dev,$(DEMO_PROFILE)),DAVIT_BIN="$(CURDIR)/target/debug") $(AS_ROOT) target/debug/examples/davit-demo $(IMAGE)

toolchain:
	@packaging/prerequisites build $(if $(CROSS),cross)
	@packaging/toolchain/install

# Each program is built alone, since together they would all link every feature that one needs.
# Even `install -C` would touch an unchanged one, and fail a tar that is copying it into a guest.
build: $(if $(filter dev,$(PROFILE)),debug-build,toolchain) ## Put davit, davit-shim and davit-runtime in target/bin
ifneq ($(PROFILE),dev)
	$(ARCH_CARGO) rustc $(CARGO_BUILD) -p davit --bin davit -- $(LEAN)
	$(ARCH_CARGO) rustc $(CARGO_BUILD) -p davit-shim --bin davit-shim -- $(STATIC)
	$(ARCH_CARGO) rustc $(CARGO_BUILD) -p davit-runtime --bin davit-runtime -- $(STATIC)
endif
	for name in davit{,-shim,-runtime}; do cmp -s {$(OUT),$(BIN)}/$$name || install -D -t $(BIN) $(OUT)/$$name || exit; done

debug-build: $(if $(CROSS),toolchain) ## Put an unoptimised build, the demo and the tests' own programs in target/debug
	@packaging/prerequisites build
	$(if $(CROSS),$(ARCH_CARGO) build --locked --workspace --test e2e,$(DEBUG_BUILD)) --bins

# All that a test node needs.
tools: build debug-build
	@packaging/prerequisites run

package: build ## Put a .deb, an RPM, a tarball, an SBOM and their checksums in target/package
	@packaging/prerequisites package
	@packaging/package

clean: ## Delete all that was built
	cargo clean

##@ Testing (docs/testing.md)
.PHONY: test two-at-a-time judges test-native test-vm test-package test-reproducible test-arm64 test-power test-upgrade test-selinux test-oldest test-quotas parity parity-vm systemd sandboxed soak conformance integration nri-plugins lint audit

# Always the whole workspace, since a part of it would get other features and compile again.
TEST := cargo test --locked --workspace
E2E := $(TEST) --test e2e
SCRIPTS = $(shell git grep -lE '^\#! ?/(usr/bin/env |bin/)(ba)?sh' -- . ':!*.rs' ':!*.md')
# Takes a cargo command and the test programs' arguments, and fails if a name there picks no test.
check-filter = @env -u $(RUNNER) tests/check-filter '$(1) --quiet --' $(2)
# The commit of the last release.
RELEASED := 33792afda63c2f1daff52b2609b49b10eae67a27

POWER_TESTS := --ignored reliability::power::
UPGRADE_TESTS := --ignored reliability::upgrade::replacing
VM_UPGRADE_TESTS := --ignored reliability::upgrade::under_systemd
SAMPLE_TESTS := --ignored nri::samples::
POINT_TESTS := reliability::points::the_daemon reliability::points::every_step
NETSTACK_TESTS := sandboxed::gvisor::its_own_network_stack
SOAK_TESTS := chaos::nothing reliability::load:: reliability::model::
VM_SOAK_TESTS := --ignored an_oom_kill_is_reported_every_time
# In the VM, FILTER picks among its own tests and the native ones, unless it says otherwise.
VM_SCOPE := --include-ignored $(addprefix --skip ,$(filter-out --%,$(POWER_TESTS) $(UPGRADE_TESTS) $(VM_UPGRADE_TESTS) $(SAMPLE_TESTS)) selinux:: oldest::)
VM_TESTS := $(if $(FILTER),$(if $(filter --%ignored,$(FILTER)),,$(VM_SCOPE)) $(FILTER),--ignored vm::)
# The runtime's own tests have no daemon, and so no driver. The VM lacks the judges.
SYSTEMD_TESTS := --skip runtime:: --skip manual:: --skip agents:: --skip signatures:: --skip artifacts:: --skip lazy:: --skip migration:: --skip checkpoints:: --skip sandboxed::alike:: --skip read_by_skopeo $(FILTER)

test: test-native two-at-a-time ## Run parity, and the test-* targets but for the slow ones

# A guest seldom fills two cores. parity needs none, so it runs while the guests' image is made.
two-at-a-time: cluster-tools
	@tests/beside '$(MAKE) test-vm test-power' 'VM_NAME=beside $(MAKE) parity test-upgrade test-package test-kubernetes'

# Other people's programs, which the tests run.
judges:
	@packaging/prerequisites run test package
	@tests/get-judges
	@tests/get-criu
	@tests/get-sandboxes

# Some tests only wait, so one for each core would leave cores idle.
test-native: export RUST_TEST_THREADS ?= $(shell expr "$$(nproc)" + 2)
test-native: judges tools ## Run the unit tests, and the end-to-end tests in private namespaces
	$(if $(FILTER),$(call check-filter,$(TEST),$(FILTER)))
	$(TEST) --no-fail-fast -- $(FILTER)

test-vm: tools ## Run the tests that need limits, systemd or AppArmor in a VM
	@packaging/prerequisites vm
	$(call check-filter,$(E2E),$(VM_TESTS))
	vagrant/vm run tests/in-vm $(VM_TESTS)

test-package: build ## Install, upgrade and remove the packages in a fresh VM
	@packaging/prerequisites package vm $(if $(CROSS),cross-vm)
	packaging/test

test-reproducible: package ## Build the packages again in another directory, and compare the bytes
	packaging/rebuild

test-arm64: ## Run the runtime's and the pods' tests in an arm64 VM
	$(if $(filter-out arm64,$(ARCH)),$(error ARCH=$(ARCH) does not apply to $@))
	@$(MAKE) --no-print-directory ARCH=arm64 toolchain build debug-build
	@ARCH=arm64 packaging/prerequisites package vm cross-vm
	ARCH=arm64 VM_ARCH=arm64 vagrant/vm run tests/arm64 $(FILTER)

test-power: tools ## Cut the VM's power during pulls and a pod's set-up
	@packaging/prerequisites vm
	$(call check-filter,$(E2E),$(POWER_TESTS))
	vagrant/vm image >/dev/null
	$(E2E) -- $(POWER_TESTS)

test-upgrade: export DAVIT_RELEASED_BIN := $(CURDIR)/target/released/$(RELEASED)
test-upgrade: tools ## Upgrade from the last release under running pods, and go back again
	@packaging/prerequisites vm
	$(call check-filter,$(E2E),$(UPGRADE_TESTS))
	$(call check-filter,$(E2E),$(VM_UPGRADE_TESTS))
	tests/build-release $(RELEASED)
	$(E2E) -- $(UPGRADE_TESTS)
	vagrant/vm run tests/in-vm $(VM_UPGRADE_TESTS)

test-selinux: tools ## Try the package and the pods' labels in a guest where SELinux enforces
	@packaging/prerequisites package vm
	$(call check-filter,$(E2E),--ignored selinux::)
	VM_SELINUX=1 vagrant/vm run tests/selinux

test-oldest: tools ## Run the end-to-end tests on Linux 6.1, in the VM
	@packaging/prerequisites test vm
	VM_KERNEL=6.1 vagrant/vm run tests/oldest $(FILTER)

test-quotas: tools ## Measure and cap containers on XFS and ext4, in the VM
	@packaging/prerequisites vm
	$(call check-filter,$(E2E),--ignored quotas::)
	vagrant/vm run tests/in-vm --ignored quotas::

parity: tools ## Compare davit with containerd, in private namespaces
	@packaging/prerequisites test package
	tests/compare

parity-vm: tools ## The same under systemd in the VM, with stats and every controller
	@packaging/prerequisites test package vm
	tests/compare --vm

systemd: tools ## Run the end-to-end stories under the systemd cgroup driver, in the VM
	@packaging/prerequisites test vm
	$(call check-filter,$(E2E),$(SYSTEMD_TESTS))
	DAVIT_SYSTEMD=1 vagrant/vm run sh -c 'vagrant/put-programs skopeo openssl && tests/in-vm $(SYSTEMD_TESTS)'

sandboxed: tools ## Try every failure point on each sandboxed kind, and gVisor's network on Linux 6.1
	@packaging/prerequisites test vm
	@tests/get-sandboxes
	$(call check-filter,$(E2E),$(POINT_TESTS))
	$(call check-filter,$(E2E),$(NETSTACK_TESTS))
	DAVIT_SANDBOXED=runsc $(E2E) -- $(POINT_TESTS)
	DAVIT_SANDBOXED=shim-v2 $(E2E) -- $(POINT_TESTS)
	VM_KERNEL=6.1 vagrant/vm run tests/in-vm $(NETSTACK_TESTS)

soak: tools ## Run the long forms: 1,000 kills, 1,100 pods, 10,000 pod lives, 100 OOM kills
	@packaging/prerequisites vm
	$(call check-filter,$(E2E),$(SOAK_TESTS))
	$(call check-filter,$(E2E),$(VM_SOAK_TESTS))
	DAVIT_SOAK=1 $(E2E) -- --test-threads 1 --nocapture $(SOAK_TESTS)
	DAVIT_SOAK=1 vagrant/vm run tests/in-vm $(VM_SOAK_TESTS)

conformance: tools ## Run Kubernetes' critest, from PATH, in the VM
	@command -v critest >/dev/null || { echo "critest is not on PATH; it comes with kubernetes-sigs/cri-tools" >&2; exit 1; }
	@packaging/prerequisites vm
	vagrant/vm run tests/conformance $(FILTER)

integration: tools ## Run containerd's own integration.test, from PATH, in the VM
	@command -v integration.test >/dev/null || { echo "integration.test is not on PATH; it comes with containerd's sources" >&2; exit 1; }
	@packaging/prerequisites vm
	VM_NUMA=2 vagrant/vm run tests/integration $(FILTER)

nri-plugins: tools ## Run NRI's sample plugins, from PATH, on a test node
	$(call check-filter,$(E2E),$(SAMPLE_TESTS))
	$(E2E) -- $(SAMPLE_TESTS)

lint: ## Check formatting, clippy and shellcheck
	@packaging/prerequisites build lint
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
	shellcheck -xa $(SCRIPTS)

audit: ## Check the dependencies' licences and sources, and the GitHub workflow
	@packaging/audit

##@ Kubernetes on davit, in the VM (docs/clusters.md)
.PHONY: cluster-tools stories cluster cluster-down test-kubernetes e2e e2e-kubeadm e2e-migration node-conformance

CLUSTER := vagrant/cluster/cluster
# The stories need no root.
STORIES := env -u $(RUNNER) $(TEST) --test kubernetes

# Takes how to bring a cluster up, which stories to run on it, and any variables. Each run has a
# fresh cluster, beside any that `make cluster` left up.
define run-stories
$(call check-filter,$(STORIES),--ignored $(2))
$(3) VM_NAME=$${VM_NAME:-$@} $(CLUSTER) run $(1) $(STORIES) -- --ignored --test-threads 3 $(2)
endef

cluster-tools: tools
	@packaging/prerequisites test vm cluster

stories: cluster-tools
	@tests/get-sandboxes
	$(STORIES) --no-run

cluster: cluster-tools ## Bring up a one-node cluster
	@$(CLUSTER) up

cluster-down: ## Remove that cluster
	@$(CLUSTER) down

test-kubernetes: stories ## Run a Service, a Deployment's life and RuntimeClasses on a real kubelet
	$(call run-stories,up,service:: deployment:: sandboxed::)

e2e: stories ## Run every one-node story
	@tests/get-judges
	$(call run-stories,up,--skip kubeadm:: --skip migration:: $(FILTER))

e2e-kubeadm: stories ## Set up two nodes with kubeadm, and run a Service across them
	$(call run-stories,kubeadm,kubeadm::)

e2e-migration: stories ## Move a node from containerd to davit and back, without a registry
	@tests/get-containerd >/dev/null
	$(call run-stories,up,migration::,CLUSTER_RUNTIME=runc PATH="$(CURDIR)/target/containerd/bin:$$PATH")

node-conformance: ## Run Kubernetes' own node conformance specs, with e2e.test and agnhost from PATH
	@tests/node-conformance --check
	@$(MAKE) --no-print-directory cluster-tools
	VM_NAME=$${VM_NAME:-$@} $(CLUSTER) run up tests/node-conformance

##@ Measuring (docs/performance.md)
.PHONY: bench-tools bench bench-vm

bench-tools: build
	@packaging/prerequisites run
	cargo build --locked --profile measure -p davit-tests --bin davit-bench --bin davit-probe

bench: bench-tools ## Measure davit beside the peers on PATH
	@$(if $(filter cold,$(or $(ROWS),cold)),tests/get-judges)
	@$(if $(filter restore,$(or $(ROWS),restore)),tests/get-criu)
	@$(AS_ROOT) target/measure/davit-bench target/bench $(ROWS)

bench-vm: bench-tools cluster-tools ## The same under systemd in the VM, and under a real kubelet
	VM_NAME=bench vagrant/vm run tests/bench-in-vm
	@$(CLUSTER) install
	@$(AS_ROOT) target/measure/davit-bench target/bench/rollout rollout
