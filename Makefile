# `make demo` and `make test` install what they need. `make help` lists the rest.

SHELL := bash
export PATH := $(PATH):$(HOME)/.cargo/bin:/usr/sbin:/sbin

# The demo runs the debug build, which is much the quickest to make, unless PROFILE is given.
DEMO_PROFILE := $(or $(PROFILE),dev)
PROFILE ?= release
OUT := target/$(if $(filter dev,$(PROFILE)),debug,$(PROFILE))
CARGO_BUILD := --locked --profile $(PROFILE)

# With no loader and no relocations these start sooner, and each shim dirties fewer pages.
STATIC := -C target-feature=+crt-static -C relocation-model=static
# Without unwind tables; the script says why.
LEAN := $(if $(filter release,$(PROFILE)),-C link-arg=-Tpackaging/no-unwind-tables.ld -C link-arg=-Xlinker -C link-arg=--no-eh-frame-hdr)

# Containers need root. Building does not, so only the runs are raised.
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo --preserve-env env PATH="$$PATH")
export DAVIT_BIN := $(CURDIR)/target/bin
export CARGO_TARGET_$(shell uname -m | tr a-z A-Z)_UNKNOWN_LINUX_GNU_RUNNER := $(if $(AS_ROOT),sudo --preserve-env,env)

SCRIPTS = $(shell git grep -lE '^\#! ?/(usr/bin/env |bin/)(ba)?sh' -- . ':!*.rs' ':!*.md')

.PHONY: help build package debug-build tools demo test test-native test-vm test-package conformance lint audit clean

# Each cargo uses every core, and two runs of apt would lock each other out.
.NOTPARALLEL:

help: ## List the targets
	@sed -nE 's/^([a-z0-9-]+):.*## /\1\t/p' $(MAKEFILE_LIST) | expand -t 18

build: $(if $(filter dev,$(PROFILE)),debug-build) ## Put davit, davit-shim and davit-runtime in target/bin
ifneq ($(PROFILE),dev)
	@packaging/prerequisites build
	cargo rustc $(CARGO_BUILD) -p davit --bin davit -- $(LEAN)
	cargo rustc $(CARGO_BUILD) -p davit-shim --bin davit-shim -- $(STATIC)
	LIBSECCOMP_LINK_TYPE=static LIBSECCOMP_LIB_PATH="$$(dirname "$$(cc -print-file-name=libseccomp.a)")" \
		cargo rustc $(CARGO_BUILD) -p davit-runtime --bin davit-runtime -- $(STATIC)
endif
	install -C -D -t target/bin $(OUT)/davit $(OUT)/davit-shim $(OUT)/davit-runtime

package: build ## Put a .deb and a tarball in target/package
	@packaging/prerequisites package
	@packaging/package

# The three programs with their failure points, the demo and the tests' own programs. `--examples`
# makes cargo choose the features that it does for `cargo test`, so that no crate compiles twice.
debug-build:
	@packaging/prerequisites build
	cargo build --locked --workspace --bins --examples

tools: build debug-build
	@packaging/prerequisites run

demo: debug-build $(if $(filter dev,$(DEMO_PROFILE)),,build) ## Run a pod on a throwaway node; IMAGE=NAME runs your own
	@packaging/prerequisites run
	@$(if $(filter dev,$(DEMO_PROFILE)),DAVIT_BIN="$(CURDIR)/target/debug") $(AS_ROOT) target/debug/davit-demo $(IMAGE)

test: test-native test-vm test-package test-kubernetes ## Run the native, VM, package, Kubernetes and power tests

test-native: tools ## Run the unit tests, and the end-to-end tests in private namespaces
	@packaging/prerequisites test
	cargo test --locked --workspace --no-fail-fast -- $(FILTER)

test-vm: tools ## Run the tests that need limits, systemd or AppArmor in a VM
	@packaging/prerequisites vm
	vagrant/vm run tests/in-vm $(or $(FILTER),--ignored vm::)

test-package: build ## Install, upgrade and remove the packages in a fresh VM
	@packaging/prerequisites package vm
	vagrant/vm run packaging/test

conformance: tools ## Run Kubernetes' critest, from PATH, in the VM
	@command -v critest >/dev/null || { echo "critest is not on PATH; it comes with kubernetes-sigs/cri-tools" >&2; exit 1; }
	@packaging/prerequisites vm
	vagrant/vm run tests/conformance

lint: ## Check formatting, clippy and shellcheck
	@packaging/prerequisites build lint
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
	shellcheck -xa $(SCRIPTS)

audit: ## Check the dependencies' licences and sources, and the GitHub workflow
	@packaging/audit

clean: ## Delete all that was built
	cargo clean

include tests/targets.mk vagrant/cluster/targets.mk
