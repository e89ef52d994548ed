//! The configuration of a pod's sandbox container, which only sandboxed runtimes need.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use davit_proto::cri::LinuxContainerResources;

use super::oci::{Linux, Root, Seccomp};
use super::{Mount, Place, Process, ROOT, Resources, Spec, User, all_devices, namespaces, seccomp};
use crate::host::{self, Host};
use crate::request::PodRequest;

/// The user and the score that pause containers have.
const NOBODY: u32 = 65535;
const OOM_SCORE: i64 = -998;

/// The kernel's, where a request names none.
const CPU_PERIOD: i64 = 100_000;

pub struct SandboxFacts<'a> {
    pub host: &'a Host,
    pub pod: &'a PodRequest,
    pub place: Place,
    pub etc: &'a Path,
    pub shm: &'a Path,
    pub annotations: BTreeMap<String, String>,
    pub sysctls: BTreeMap<String, String>,
    pub limits: Resources,
}

impl Spec {
    /// Kata takes the guest's resolver and the size of its shared memory from these mounts.
    pub fn sandbox(facts: SandboxFacts<'_>) -> Self {
        let SandboxFacts { host, pod, place, etc, shm, annotations, sysctls, limits } = facts;
        let mount = |to: &str, kind, from: &Path, options: &str| {
            Mount::new(to.as_ref(), kind, from, &format!("nosuid noexec {options}"))
        };
        let hostname = Some(pod.config.hostname.clone()).filter(|name| !name.is_empty());
        Self {
            root: Root { path: ROOT.into(), readonly: true },
            hostname: pod.isolation.network.then(|| hostname.unwrap_or_else(host::name)),
            process: Process {
                args: ["/davit-runtime", "sandbox"].map(Into::into).into(),
                cwd: "/".into(),
                user: User { uid: NOBODY, gid: NOBODY, ..User::default() },
                no_new_privileges: true,
                selinux_label: pod.labels.as_ref().map(|labels| labels.process.clone()),
                oom_score_adj: Some(OOM_SCORE.max(host.lowest_oom_score)),
                ..Process::default()
            },
            mounts: vec![
                mount("/proc", "proc", "proc".as_ref(), "nodev"),
                mount("/dev", "tmpfs", "tmpfs".as_ref(), "mode=755 size=64k"),
                mount("/dev/shm", "bind", shm, "nodev rbind ro"),
                mount("/etc/resolv.conf", "bind", &etc.join("resolv.conf"), "nodev rbind ro"),
            ],
            annotations,
            linux: Linux {
                namespaces: namespaces(&place, false),
                cgroups_path: place.cgroup,
                resources: Resources { devices: all_devices(false).devices, ..limits },
                seccomp: Some(Seccomp::Own(seccomp::default(&BTreeSet::new(), host.architecture))),
                sysctl: sysctls,
                mount_label: pod.labels.as_ref().map(|labels| labels.mount.clone()),
                ..Linux::default()
            },
            ..Self::empty()
        }
    }
}

/// A pod's size with what its runtime needs on top. What has no limit gets none.
pub fn with_overhead(
    size: LinuxContainerResources,
    overhead: &LinuxContainerResources,
) -> LinuxContainerResources {
    let add = |own: i64, more: i64| if own > 0 { own.saturating_add(more.max(0)) } else { own };
    let period =
        |of: &LinuxContainerResources| if of.cpu_period > 0 { of.cpu_period } else { CPU_PERIOD };
    let quota = overhead.cpu_quota.saturating_mul(period(&size)) / period(overhead);
    let memory = overhead.memory_limit_in_bytes;
    LinuxContainerResources {
        cpu_shares: add(size.cpu_shares, overhead.cpu_shares),
        cpu_quota: add(size.cpu_quota, quota),
        memory_limit_in_bytes: add(size.memory_limit_in_bytes, memory),
        memory_swap_limit_in_bytes: add(size.memory_swap_limit_in_bytes, memory),
        ..size
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overhead_raises_the_limits_that_there_are() {
        let of = |cpu_quota, cpu_period, memory_limit_in_bytes| LinuxContainerResources {
            cpu_quota,
            cpu_period,
            memory_limit_in_bytes,
            ..Default::default()
        };
        assert_eq!(with_overhead(of(500, 1000, 70), &of(10_000, 0, 30)), of(600, 1000, 100));
        assert_eq!(with_overhead(of(0, 0, 0), &of(10_000, 0, 30)), of(0, 0, 0));
    }
}
