//! A shim's figures, as the files of a cgroup. It sends them in the form of either cgroup version,
//! whichever the host has: Kata's and gVisor's usually choose the first.

use anyhow::{Result, bail};
use davit_proto::containerd::Metrics;
use davit_proto::task::{Any, OlderMetrics};
use prost::Message;

use crate::sandbox::reports::Report;

pub fn as_files(Any { type_url, value }: Any) -> Result<Report> {
    match type_url.rsplit('/').next() {
        Some("io.containerd.cgroups.v2.Metrics") => Ok(of_v2(Metrics::decode(&*value)?)),
        Some("io.containerd.cgroups.v1.Metrics") => Ok(of_v1(OlderMetrics::decode(&*value)?)),
        _ => bail!("the shim's figures are of the unknown type {type_url:?}"),
    }
}

fn of_v2(Metrics { pids, cpu, memory, .. }: Metrics) -> Report {
    let mut files = Report::from_iter(pids.map(|pids| ("pids.current", pids.current.to_string())));
    files.extend(cpu.map(|cpu| cpu_file([cpu.usage_usec, cpu.user_usec, cpu.system_usec])));
    if let Some(it) = memory {
        let parts = [it.anon, it.file, it.inactive_file, it.pgfault, it.pgmajfault];
        files.extend(memory_files(it.usage, it.usage_limit, parts));
    }
    files
}

fn of_v1(OlderMetrics { pids, cpu, memory }: OlderMetrics) -> Report {
    let mut files = Report::from_iter(pids.map(|pids| ("pids.current", pids.current.to_string())));
    let nanos = cpu.and_then(|cpu| cpu.usage).map(|it| [it.total, it.user, it.kernel]);
    files.extend(nanos.map(|nanos| cpu_file(nanos.map(|time| time / 1000))));
    if let Some(it) = memory {
        let parts = [it.anon, it.file, it.inactive_file, it.faults, it.major_faults];
        let usage = it.usage.unwrap_or_default();
        files.extend(memory_files(usage.usage, usage.limit, parts));
    }
    files
}

fn cpu_file([all, user, system]: [u64; 3]) -> (&'static str, String) {
    ("cpu.stat", format!("usage_usec {all}\nuser_usec {user}\nsystem_usec {system}"))
}

fn memory_files(usage: u64, limit: u64, parts: [u64; 5]) -> Report {
    let parts = ["anon", "file", "inactive_file", "pgfault", "pgmajfault"].iter().zip(parts);
    let parts = parts.map(|(key, value)| format!("{key} {value}\n")).collect();
    let mut files = vec![("memory.stat", parts), ("memory.current", usage.to_string())];
    // Shims say "no limit" with zero, or with a number near the largest.
    files.extend((1..1 << 62).contains(&limit).then(|| ("memory.max", limit.to_string())));
    files
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_of_cgroup_v1_are_read_and_others_are_named() {
        // Three pids, 7,000 ns of CPU time, and 9 bytes of 20, of which 2 are inactive.
        let value = b"\x12\x02\x08\x03\x1a\x05\x0a\x03\x08\xd8\x36\
                      \x22\x0a\xf0\x01\x02\x8a\x02\x04\x08\x14\x10\x09";
        let of = |name: &str| as_files(Any { type_url: name.into(), value: value.into() });
        let files = of("io.containerd.cgroups.v1.Metrics").unwrap();
        let expected = [
            ("pids.current", "3"),
            ("cpu.stat", "usage_usec 7\nuser_usec 0\nsystem_usec 0"),
            ("memory.stat", "anon 0\nfile 0\ninactive_file 2\npgfault 0\npgmajfault 0\n"),
            ("memory.current", "9"),
            ("memory.max", "20"),
        ];
        assert_eq!(files, expected.map(|(name, text)| (name, text.to_owned())));
        assert!(of("windows.Statistics").unwrap_err().to_string().contains("windows"));
    }
}
