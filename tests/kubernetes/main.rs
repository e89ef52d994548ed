//! What users of a cluster do, through kubectl, with upstream Kubernetes on davit.
//!
//! These need the cluster of `vagrant/cluster/cluster` that `$VM_NAME` names, so they are ignored
//! by default. `make e2e` brings one up and runs them, and `make e2e-kubeadm` those of `kubeadm`.

mod checkpoints;
mod cluster;
mod debugging;
mod deployment;
mod discovery;
mod disruption;
mod failures;
mod garbage;
mod kubeadm;
mod lazy;
mod lifecycle;
mod migration;
mod monitoring;
mod namespace;
mod nri;
mod pods;
mod sandboxed;
mod service;
mod streams;
mod tracing;
