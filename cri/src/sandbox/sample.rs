//! What a pod or a container uses now. What the host has no controller for is `None`.

use std::path::Path;
use std::sync::Mutex;

use anyhow::{Context, Result};
use davit_linux::cgroup::Cgroup;
use davit_linux::error::found;
use davit_linux::figures::Figures;
pub use davit_linux::figures::Pressure;

use super::reports::Report;
use crate::task::lock;

pub struct Sample {
    pub timestamp: i64,
    pub(super) figures: Figures,
}

/// In bytes, but for the faults.
#[derive(Default)]
pub struct Memory {
    pub usage: u64,
    pub working_set: u64,
    pub anonymous: u64,
    pub limit: Option<u64>,
    pub faults: Option<u64>,
    pub major_faults: Option<u64>,
}

pub enum Resource {
    Cpu,
    Memory,
    Io,
}

/// Works out the rate of CPU use from one sample and an earlier one.
#[derive(Default)]
pub struct CpuMeter(Mutex<Option<Mark>>);

#[derive(Clone, Copy)]
struct Mark {
    timestamp: i64,
    micros: u64,
    rate: Option<u64>,
}

impl CpuMeter {
    /// A rate stands this long, so that two clients that ask together do not measure an instant.
    const WINDOW_NANOS: u128 = 1_000_000_000;

    /// In billionths of a core. The first sample has none, since the kubelet would believe a zero.
    pub fn rate(&self, sample: &Sample) -> Option<u64> {
        self.advance(sample.timestamp, sample.cpu_micros()?)
    }

    fn advance(&self, timestamp: i64, micros: u64) -> Option<u64> {
        let mut mark = lock(&self.0);
        let mut rate = None;
        if let Some(earlier) = *mark {
            // Samples can overtake each other, and the clock can be set back.
            let elapsed = u128::from(timestamp.abs_diff(earlier.timestamp));
            if elapsed < Self::WINDOW_NANOS && earlier.rate.is_some() {
                return earlier.rate;
            }
            let used = micros.checked_sub(earlier.micros).filter(|_| timestamp > earlier.timestamp);
            rate =
                used.and_then(|used| (u128::from(used) * 10u128.pow(12) / elapsed).try_into().ok());
        }
        *mark = Some(Mark { timestamp, micros, rate });
        rate
    }
}

impl Sample {
    /// `None` if the cgroup has gone.
    pub(super) fn take(path: Option<&Path>) -> Result<Option<Self>> {
        let cgroup = path.map(|path| found(Cgroup::open(path))).transpose();
        let figures = cgroup.context("open the cgroup")?.flatten().map(Figures::of);
        Ok(figures.map(|figures| Self { figures, timestamp: davit_linux::clock::now() }))
    }

    /// Of what a runtime has reported. The bundle stands in for a cgroup that has no other figures.
    pub(super) fn reported(bundle: &Path, report: Report, timestamp: i64) -> Result<Option<Self>> {
        let empty = Self::take(Some(bundle))?;
        Ok(empty.map(|empty| Self { figures: empty.figures.with(report), timestamp }))
    }

    /// Of plain files that stand in for a cgroup's.
    #[cfg(test)]
    pub fn of_directory(dir: &Path) -> Self {
        Self::take(Some(dir)).unwrap().unwrap()
    }

    /// Fails if a shortage has left a gap in what was asked of it.
    pub fn check(&self) -> Result<()> {
        self.figures.check().context("read the cgroup's figures")
    }

    /// A figure by the kernel's name for it, for those who pass such names on. `max` gives `None`.
    pub fn number(&self, file: &str) -> Option<u64> {
        self.figures.number(file)
    }

    /// As [`Self::number`], for one of many in a file.
    pub fn keyed(&self, file: &str, key: &str) -> Option<u64> {
        self.figures.field(file, key)
    }

    /// As [`Self::number`], for a counter that each device has under its `MAJOR:MINOR`.
    pub fn io(&self, key: &str) -> Vec<(String, u64)> {
        self.figures.io(key)
    }

    pub fn pids(&self) -> Option<Vec<i32>> {
        self.figures.noting(self.figures.cgroup().pids())
    }

    pub fn cpu_micros(&self) -> Option<u64> {
        self.figures.field("cpu.stat", "usage_usec")
    }

    pub fn memory(&self) -> Option<Memory> {
        let figures = &self.figures;
        let Some(usage) = figures.number("memory.current") else { return self.resident_memory() };
        Some(Memory {
            usage,
            working_set: figures.working_set()?,
            anonymous: figures.field("memory.stat", "anon")?,
            limit: figures.number("memory.max"),
            faults: figures.field("memory.stat", "pgfault"),
            major_faults: figures.field("memory.stat", "pgmajfault"),
        })
    }

    /// Without the memory controller: what its processes have mapped, and no page cache besides.
    fn resident_memory(&self) -> Option<Memory> {
        let (mut usage, mut anonymous, page) = (0, 0, rustix::param::page_size() as u64);
        for pid in self.pids()? {
            let pages = self
                .figures
                .noting(std::fs::read_to_string(format!("/proc/{pid}/statm")))
                .unwrap_or_default();
            let pages: Vec<u64> = pages.split(' ').filter_map(|count| count.parse().ok()).collect();
            if let [_, all, of_files, ..] = pages[..] {
                usage += all * page;
                anonymous += all.saturating_sub(of_files) * page;
            }
        }
        Some(Memory { usage, working_set: usage, anonymous, ..Memory::default() })
    }

    /// The bytes in use, and their limit.
    pub fn swap(&self) -> Option<(u64, Option<u64>)> {
        Some((self.figures.number("memory.swap.current")?, self.figures.number("memory.swap.max")))
    }

    /// Tasks, which is what PID pressure is about, or without that controller processes.
    pub fn processes(&self) -> u64 {
        let listed = || self.pids().map_or(0, |pids| pids.len() as u64);
        self.figures.number("pids.current").unwrap_or_else(listed)
    }

    /// Its processes' open descriptors, and how many of those are sockets.
    pub(super) fn descriptors(&self) -> Option<(u64, u64)> {
        /// Each takes a system call, and a container's forks multiply them.
        const MAX_COUNTED: usize = 1 << 20;
        let (mut all, mut sockets) = (0, 0);
        let list = |pid| self.figures.noting(std::fs::read_dir(format!("/proc/{pid}/fd")));
        let open =
            self.pids()?.into_iter().filter_map(list).flatten().flatten().map(|fd| fd.path());
        for target in open.take(MAX_COUNTED).flat_map(std::fs::read_link) {
            all += 1;
            sockets += u64::from(target.as_os_str().as_encoded_bytes().starts_with(b"socket:"));
        }
        Some((all, sockets))
    }

    /// How long some of its tasks have waited, and how long all of them.
    pub fn pressure(&self, resource: Resource) -> [Option<Pressure>; 2] {
        let file = ["cpu.pressure", "memory.pressure", "io.pressure"][resource as usize];
        ["some", "full"].map(|kind| self.figures.pressure(file, kind))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_needs_two_samples_and_stands_for_a_second() {
        let (meter, milli) = (CpuMeter::default(), 1_000_000);
        assert_eq!(meter.advance(10_000 * milli, 7), None);
        assert_eq!(meter.advance(10_100 * milli, 50_007), Some(500_000_000));
        assert_eq!(meter.advance(10_101 * milli, 50_007), Some(500_000_000));
        assert_eq!(meter.advance(12_100 * milli, 4_050_007), Some(2_000_000_000));
        assert_eq!(meter.advance(5_000 * milli, 4_050_008), None, "the clock was set back");
    }
}
