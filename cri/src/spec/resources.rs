//! Limits and weights. A limit that this host cannot enforce is refused. A weight, or a limit on
//! something that the host does not offer, is left out.

use anyhow::Result;
use davit_proto::cri::LinuxContainerResources;
use serde_json::{Value, json};

use crate::fault::require;
use crate::host::Host;

/// The OCI `linux.resources`, without the device rules.
pub fn limits(host: &Host, wanted: &LinuxContainerResources) -> Result<Value> {
    // Whether to pass a setting on: it is an error if it binds and the controller is missing.
    let usable = |controller: &str, binds: bool, what: &str| {
        let present = controller == "cgroup" || host.has_controller(controller);
        require!(
            present || !binds,
            FailedPrecondition,
            "cannot enforce {what}: the cgroup v2 controller {controller:?} is not available on this host"
        );
        Ok(present)
    };
    let mut limits = json!({});

    if usable("cpu", wanted.cpu_quota > 0, "the CPU quota")? {
        let settings = [
            ("shares", wanted.cpu_shares.max(0)),
            ("quota", wanted.cpu_quota),
            ("period", wanted.cpu_period.max(0)),
        ];
        settings
            .iter()
            .filter(|(_, value)| *value != 0)
            .for_each(|(key, value)| limits["cpu"][key] = json!(value));
    }
    for (key, list) in [("cpus", &wanted.cpuset_cpus), ("mems", &wanted.cpuset_mems)] {
        if !list.is_empty() && usable("cpuset", true, "the cpuset")? {
            limits["cpu"][key] = json!(list);
        }
    }

    let (memory, with_swap) = (wanted.memory_limit_in_bytes, wanted.memory_swap_limit_in_bytes);
    if memory != 0 && usable("memory", memory > 0, "the memory limit")? {
        require!(
            with_swap <= 0 || with_swap >= memory,
            InvalidArgument,
            "the swap limit {with_swap} counts memory too, so it cannot be below the memory limit {memory}"
        );
        limits["memory"]["limit"] = json!(memory.max(-1));
        if host.swap_accounting {
            limits["memory"]["swap"] =
                json!(if with_swap == 0 { memory } else { with_swap }.max(-1));
        }
    }

    let mut hugepages = Vec::new();
    for pages in &wanted.hugepage_limits {
        if usable("hugetlb", pages.limit > 0, "the hugepage limit")? {
            hugepages.push(json!({"pageSize": pages.page_size, "limit": pages.limit.min(i64::MAX.unsigned_abs())}));
        }
    }
    if !hugepages.is_empty() {
        limits["hugepageLimits"] = json!(hugepages);
    }

    for (file, value) in &wanted.unified {
        let plain = file.contains('.')
            && !file.contains('/')
            && !matches!(file.as_str(), "cgroup.procs" | "cgroup.threads" | "cgroup.kill");
        require!(plain, InvalidArgument, "{file:?} is not a cgroup setting");
        // The kubelet sends the first two for every container.
        let harmless = file == "memory.oom.group"
            || (file == "memory.swap.max" && value == "0")
            || file.ends_with(".weight")
            || value == "max";
        let absent_swap = file.starts_with("memory.swap.") && !host.swap_accounting;
        if usable(file.split('.').next().unwrap_or_default(), !harmless, file)? && !absent_swap {
            limits["unified"][file] = json!(value);
        }
    }
    Ok(limits)
}
