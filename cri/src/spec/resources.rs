//! Limits and weights. A limit that this host cannot enforce is refused. A weight, or a limit on
//! something that the host does not offer, is left out.

use anyhow::Result;
use davit_proto::cri::LinuxContainerResources;

use super::oci::{Cpu, HugepageLimit, Memory, Resources};
use crate::fault::require;
use crate::host::Host;

/// The OCI `linux.resources`, without the device rules.
pub fn limits(host: &Host, wanted: &LinuxContainerResources) -> Result<Resources> {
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
    let (mut limits, mut cpu) = (Resources::default(), Cpu::default());

    if usable("cpu", wanted.cpu_quota > 0, "the CPU quota")? {
        cpu.shares = Some(wanted.cpu_shares).filter(|shares| *shares > 0);
        cpu.quota = Some(wanted.cpu_quota).filter(|quota| *quota != 0);
        cpu.period = Some(wanted.cpu_period).filter(|period| *period > 0);
    }
    for (set, list) in [(&mut cpu.cpus, &wanted.cpuset_cpus), (&mut cpu.mems, &wanted.cpuset_mems)]
    {
        if !list.is_empty() && usable("cpuset", true, "the cpuset")? {
            *set = Some(list.clone());
        }
    }
    limits.cpu = Some(cpu).filter(|cpu| *cpu != Cpu::default());

    let (memory, with_swap) = (wanted.memory_limit_in_bytes, wanted.memory_swap_limit_in_bytes);
    if memory != 0 && usable("memory", memory > 0, "the memory limit")? {
        require!(
            with_swap <= 0 || with_swap >= memory,
            InvalidArgument,
            "the swap limit {with_swap} counts memory too, so it cannot be below the memory limit {memory}"
        );
        let swap =
            host.swap_accounting.then(|| if with_swap == 0 { memory } else { with_swap }.max(-1));
        limits.memory = Some(Memory { limit: Some(memory.max(-1)), swap });
    }

    for pages in &wanted.hugepage_limits {
        if usable("hugetlb", pages.limit > 0, "the hugepage limit")? {
            let limit = pages.limit.min(i64::MAX.unsigned_abs());
            limits
                .hugepage_limits
                .push(HugepageLimit { page_size: pages.page_size.clone(), limit });
        }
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
            limits.unified.insert(file.clone(), value.clone());
        }
    }
    Ok(limits)
}
