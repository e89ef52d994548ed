# Upstream Kubernetes on davit, in the test VM. docs/kubernetes.md explains these.

CLUSTER := vagrant/cluster/cluster
STORIES := cargo test --locked --workspace --test kubernetes

.PHONY: cluster cluster-down cluster-tools stories e2e e2e-kubeadm test-kubernetes

cluster-tools: tools
	@packaging/prerequisites test vm

stories: cluster-tools
	$(STORIES) --no-run

cluster: cluster-tools ## Bring up a one-node Kubernetes cluster on davit, in a VM
	@$(CLUSTER) up

cluster-down: ## Remove that cluster
	@$(CLUSTER) down

# Each run has a fresh cluster, beside any that `make cluster` left up. The stories need no root.
run-stories = VM_NAME=$${VM_NAME:-$@} $(CLUSTER) run $(1) \
	env -u CARGO_TARGET_$(shell uname -m | tr a-z A-Z)_UNKNOWN_LINUX_GNU_RUNNER \
	$(STORIES) -- --ignored --test-threads 3 $(2)

test-kubernetes: stories ## Run a Service and a Deployment's life on a real kubelet
	$(call run-stories,up,service:: deployment::)

e2e: stories ## Run every one-node Kubernetes story
	$(call run-stories,up,--skip kubeadm:: $(FILTER))

e2e-kubeadm: stories ## Set up two nodes with kubeadm, and run a Service across them
	$(call run-stories,kubeadm,kubeadm::)
