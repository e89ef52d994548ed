# The long and the destructive tests, and the benchmark. docs/reliability.md and
# docs/performance.md explain them.

.PHONY: test-power soak bench bench-vm bench-tools

E2E := cargo test --locked --workspace --test e2e

test: test-power

test-power: tools ## Cut the VM's power during pulls and a pod's set-up
	@packaging/prerequisites vm
	vagrant/vm image >/dev/null
	$(E2E) -- --ignored reliability::power::

soak: tools ## Run the long forms: 1,000 kills, 1,100 pods, 10,000 pod lives, 100 OOM kills
	@packaging/prerequisites vm
	DAVIT_SOAK=1 $(E2E) -- --test-threads 1 --nocapture chaos::nothing reliability::load:: reliability::model::
	DAVIT_SOAK=1 vagrant/vm run tests/in-vm --ignored an_oom_kill_is_reported_every_time

bench-tools: build
	@packaging/prerequisites run
	cargo build --locked --profile measure -p davit-tests --bin davit-bench

bench: bench-tools ## Measure davit beside the peers on PATH; ROWS=pods or the like picks parts
	@$(AS_ROOT) target/measure/davit-bench target/bench $(ROWS)

bench-vm: bench-tools cluster-tools ## The same under systemd in the VM, and under a real kubelet
	VM_NAME=bench vagrant/vm run tests/bench-in-vm
	@$(CLUSTER) install
	@$(AS_ROOT) target/measure/davit-bench target/bench/rollout rollout
