//! Resources between NRI's form and the CRI's. A plugin's are kept in the CRI's, so that the status,
//! the record and later updates treat them as they do the kubelet's.

use anyhow::Result;
use davit_proto::cri::{self, LinuxContainerResources};
use davit_proto::nri::{self, LinuxResources, OptionalInt64, OptionalUInt64};

use crate::fault::require;
use crate::host::Host;
use crate::request::resources::merge;
use crate::spec::{self, Resources};

/// The CRI has no fields for these two, so they are kept as the cgroup's files.
pub(super) const PIDS: &str = "pids.max";
pub(super) const RESERVATION: &str = "memory.low";

pub fn describe(all: &LinuxContainerResources) -> LinuxResources {
    let signed = |value| Some(OptionalInt64 { value });
    let unsigned = |value: i64| Some(OptionalUInt64 { value: value.try_into().unwrap_or(0) });
    let pages = all.hugepage_limits.iter().cloned();
    LinuxResources {
        memory: Some(nri::LinuxMemory {
            limit: signed(all.memory_limit_in_bytes),
            ..Default::default()
        }),
        cpu: Some(nri::LinuxCpu {
            shares: unsigned(all.cpu_shares),
            quota: signed(all.cpu_quota),
            period: unsigned(all.cpu_period),
            cpus: all.cpuset_cpus.clone(),
            mems: all.cpuset_mems.clone(),
            ..Default::default()
        }),
        hugepage_limits: pages
            .map(|cri::HugepageLimit { page_size, limit }| nri::HugepageLimit { page_size, limit })
            .collect(),
        unified: all.unified.clone(),
        ..Default::default()
    }
}

/// With the parts for memory and the CPU, which plugins count on.
pub(super) fn filled(mut all: LinuxResources) -> LinuxResources {
    all.memory.get_or_insert_default();
    all.cpu.get_or_insert_default();
    all
}

/// The change that a plugin asks for. Its device rules and its RDT class are no part of that.
pub(super) fn as_change(wanted: LinuxResources) -> Result<LinuxContainerResources> {
    let (memory, cpu) = (wanted.memory.unwrap_or_default(), wanted.cpu.unwrap_or_default());
    let signed = |number: Option<OptionalInt64>| number.map_or(0, |number| number.value);
    let unsigned = |number: Option<OptionalUInt64>| {
        number.map_or(0, |number| number.value.try_into().unwrap_or(i64::MAX))
    };
    for (field, is_asked) in [
        ("memory.kernel", signed(memory.kernel) > 0),
        ("memory.kernel_tcp", signed(memory.kernel_tcp) > 0),
        // All bits set means "as on the host".
        ("memory.swappiness", memory.swappiness.is_some_and(|level| level.value != u64::MAX)),
        ("memory.disable_oom_killer", memory.disable_oom_killer.is_some_and(|flag| flag.value)),
        ("memory.use_hierarchy", memory.use_hierarchy.is_some_and(|flag| !flag.value)),
        ("cpu.realtime_runtime", signed(cpu.realtime_runtime) != 0),
        ("cpu.realtime_period", unsigned(cpu.realtime_period) != 0),
    ] {
        require!(!is_asked, Unimplemented, "{field} needs cgroup v1");
    }
    let class = wanted.blockio_class.unwrap_or_default().value;
    require!(class.is_empty(), Unimplemented, "blockio_class {class:?}: davit has no such classes");

    let limit = |value: i64, least| if value < least { "max".into() } else { value.to_string() };
    let files = [
        wanted.pids.map(|pids| (PIDS.into(), limit(pids.limit, 1))),
        memory.reservation.map(|bytes| (RESERVATION.into(), limit(bytes.value, 0))),
    ];
    let pages = wanted.hugepage_limits.into_iter();
    Ok(LinuxContainerResources {
        cpu_period: unsigned(cpu.period),
        cpu_quota: signed(cpu.quota),
        cpu_shares: unsigned(cpu.shares),
        cpuset_cpus: cpu.cpus,
        cpuset_mems: cpu.mems,
        memory_limit_in_bytes: signed(memory.limit),
        memory_swap_limit_in_bytes: signed(
            memory.swap.filter(|swap| swap.value != 0).or(memory.limit),
        ),
        hugepage_limits: pages
            .map(|nri::HugepageLimit { page_size, limit }| cri::HugepageLimit { page_size, limit })
            .collect(),
        // The fields win, or a plugin that hands back what it was shown could not change them.
        unified: wanted.unified.into_iter().chain(files.into_iter().flatten()).collect(),
        oom_score_adj: 0,
    })
}

/// The resources after a plugin's change, and their limits, if this host can enforce them.
pub fn settle(
    host: &Host,
    present: LinuxContainerResources,
    change: LinuxContainerResources,
) -> Result<(LinuxContainerResources, Resources)> {
    let limits_swap = change.memory_swap_limit_in_bytes > 0;
    let merged = merge(present, change);
    let is_sound = !limits_swap || merged.memory_limit_in_bytes > 0;
    require!(
        is_sound,
        InvalidArgument,
        "memory.swap counts memory too, and so needs a limit on that"
    );
    spec::limits(host, &merged).map(|limits| (merged, limits))
}
