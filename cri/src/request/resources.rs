//! What UpdateContainerResources asks for.

use std::collections::BTreeSet;

use davit_proto::cri::LinuxContainerResources;

/// Zero and empty mean "leave alone". The OOM score is fixed at the start.
pub fn merge(
    old: LinuxContainerResources,
    new: LinuxContainerResources,
) -> LinuxContainerResources {
    fn pick<T: Default + PartialEq>(old: T, new: T) -> T {
        if new == T::default() { old } else { new }
    }
    // The swap limit counts memory too, so the allowance of swap itself is what stays.
    let swap = match (old.memory_swap_limit_in_bytes, new.memory_limit_in_bytes) {
        (total @ 1.., limit @ 1..) => {
            limit.saturating_add(total.saturating_sub(old.memory_limit_in_bytes).max(0))
        }
        (total, _) => total,
    };
    let mut hugepage_limits = old.hugepage_limits;
    let replaced: BTreeSet<_> = new.hugepage_limits.iter().map(|new| &new.page_size).collect();
    hugepage_limits.retain(|old| !replaced.contains(&old.page_size));
    hugepage_limits.extend(new.hugepage_limits);
    LinuxContainerResources {
        cpu_period: pick(old.cpu_period, new.cpu_period),
        cpu_quota: pick(old.cpu_quota, new.cpu_quota),
        cpu_shares: pick(old.cpu_shares, new.cpu_shares),
        memory_limit_in_bytes: pick(old.memory_limit_in_bytes, new.memory_limit_in_bytes),
        memory_swap_limit_in_bytes: pick(swap, new.memory_swap_limit_in_bytes),
        oom_score_adj: old.oom_score_adj,
        cpuset_cpus: pick(old.cpuset_cpus, new.cpuset_cpus),
        cpuset_mems: pick(old.cpuset_mems, new.cpuset_mems),
        hugepage_limits,
        unified: old.unified.into_iter().chain(new.unified).collect(),
    }
}

#[cfg(test)]
mod tests {
    use davit_proto::cri::HugepageLimit;

    use super::*;

    #[test]
    fn more_memory_keeps_the_other_limits_and_the_allowance_of_swap() {
        let old = LinuxContainerResources {
            cpu_quota: 5,
            memory_limit_in_bytes: 100,
            memory_swap_limit_in_bytes: 110,
            ..Default::default()
        };
        let merged = merge(
            old,
            LinuxContainerResources { memory_limit_in_bytes: 200, ..Default::default() },
        );
        assert_eq!(
            (merged.cpu_quota, merged.memory_limit_in_bytes, merged.memory_swap_limit_in_bytes),
            (5, 200, 210)
        );
    }

    #[test]
    fn a_hugepage_limit_replaces_only_that_of_its_size() {
        let with = |limits: &[(&str, u64)]| {
            let one =
                |&(size, limit): &(&str, u64)| HugepageLimit { page_size: size.into(), limit };
            LinuxContainerResources {
                hugepage_limits: limits.iter().map(one).collect(),
                ..Default::default()
            }
        };
        let merged = merge(with(&[("1GB", 1), ("2MB", 2)]), with(&[("2MB", 3)]));
        assert_eq!(merged, with(&[("1GB", 1), ("2MB", 3)]));
    }
}
