//! Tests that need every cgroup v2 controller, systemd or AppArmor. `make test-vm` runs them.

mod apparmor;
mod checkpoints;
mod lazy;
mod limits;
mod nri;
mod runtime;
mod sandboxed;
mod starved;
mod systemd;
