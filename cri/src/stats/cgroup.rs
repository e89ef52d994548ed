//! A cgroup's files as the CRI's figures. What the host has no controller for is left unset.

use std::path::Path;

use davit_linux::cgroup::{Cgroup, field, pair};
use davit_proto::cri;

use super::value;

pub struct Sample {
    pub cgroup: Cgroup,
    timestamp: i64,
}

impl Sample {
    /// `None` if the cgroup has gone.
    pub fn take(path: &Path) -> Option<Self> {
        Some(Self { cgroup: Cgroup::open(path).ok()?, timestamp: davit_linux::clock::now() })
    }

    /// The rate is left for the kubelet to work out, since it would believe even a first zero.
    pub fn cpu(&self) -> Option<cri::CpuUsage> {
        let micros = field(&self.cgroup.read("cpu.stat").ok()?, "usage_usec")?;
        Some(cri::CpuUsage {
            timestamp: self.timestamp,
            usage_core_nano_seconds: value(micros.saturating_mul(1000)),
            usage_nano_cores: None,
            psi: self.pressure("cpu.pressure"),
        })
    }

    pub fn memory(&self) -> Option<cri::MemoryUsage> {
        let Some(usage) = self.cgroup.number("memory.current") else {
            return self.resident_memory();
        };
        let details = self.cgroup.read("memory.stat").ok()?;
        let detail = |key| field(&details, key).unwrap_or(0);
        let working_set = usage.saturating_sub(detail("inactive_file"));
        Some(cri::MemoryUsage {
            timestamp: self.timestamp,
            usage_bytes: value(usage),
            working_set_bytes: value(working_set),
            available_bytes: self
                .cgroup
                .number("memory.max")
                .and_then(|limit| value(limit.saturating_sub(working_set))),
            rss_bytes: value(detail("anon")),
            page_faults: value(detail("pgfault")),
            major_page_faults: value(detail("pgmajfault")),
            psi: self.pressure("memory.pressure"),
        })
    }

    /// Without the memory controller: what its processes have mapped, and no page cache besides.
    fn resident_memory(&self) -> Option<cri::MemoryUsage> {
        let (mut resident, mut anonymous) = (0, 0);
        for pid in self.cgroup.pids().ok()? {
            let pages = std::fs::read_to_string(format!("/proc/{pid}/statm")).unwrap_or_default();
            let pages: Vec<u64> = pages.split(' ').filter_map(|count| count.parse().ok()).collect();
            if let [_, all, of_files, ..] = pages[..] {
                resident += all;
                anonymous += all.saturating_sub(of_files);
            }
        }
        let bytes = |pages: u64| value(pages * rustix::param::page_size() as u64);
        Some(cri::MemoryUsage {
            timestamp: self.timestamp,
            usage_bytes: bytes(resident),
            working_set_bytes: bytes(resident),
            rss_bytes: bytes(anonymous),
            ..Default::default()
        })
    }

    pub fn swap(&self) -> Option<cri::SwapUsage> {
        let usage = self.cgroup.number("memory.swap.current")?;
        let available = self
            .cgroup
            .number("memory.swap.max")
            .and_then(|limit| value(limit.saturating_sub(usage)));
        Some(cri::SwapUsage {
            timestamp: self.timestamp,
            swap_usage_bytes: value(usage),
            swap_available_bytes: available,
        })
    }

    pub fn io(&self) -> cri::IoUsage {
        cri::IoUsage { timestamp: self.timestamp, psi: self.pressure("io.pressure") }
    }

    /// Tasks, which is what PID pressure is about, or without that controller processes.
    pub fn processes(&self) -> u64 {
        self.cgroup
            .number("pids.current")
            .unwrap_or_else(|| self.cgroup.pids().map_or(0, |pids| pids.len() as u64))
    }

    pub fn pressure(&self, file: &str) -> Option<cri::PsiStats> {
        let text = self.cgroup.read(file).ok()?;
        Some(cri::PsiStats {
            some: pressure_line(&text, "some"),
            full: pressure_line(&text, "full"),
        })
    }
}

/// The kernel counts microseconds, and the CRI nanoseconds.
fn pressure_line(text: &str, kind: &str) -> Option<cri::PsiData> {
    let line = text.lines().find(|line| line.starts_with(kind))?;
    let total = pair::<u64>(line, "total")?.saturating_mul(1000);
    Some(cri::PsiData {
        total,
        avg10: pair(line, "avg10")?,
        avg60: pair(line, "avg60")?,
        avg300: pair(line, "avg300")?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pressure_is_read_in_nanoseconds() {
        let text = "some avg10=1.50 avg60=0.00 avg300=0.25 total=7\nfull avg10=0.00 avg60=0.00 avg300=0.00 total=0\n";
        assert_eq!(
            pressure_line(text, "some"),
            Some(cri::PsiData { total: 7000, avg10: 1.5, avg60: 0.0, avg300: 0.25 })
        );
    }
}
