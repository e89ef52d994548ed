//! What a pod or a container uses now. What the host has no controller for is `None`.

use std::path::Path;

use davit_linux::cgroup::Cgroup;
use davit_linux::figures::Figures;
pub use davit_linux::figures::Pressure;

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

impl Sample {
    /// `None` if the cgroup has gone.
    pub(super) fn take(path: &Path) -> Option<Self> {
        let figures = Figures::of(Cgroup::open(path).ok()?);
        Some(Self { figures, timestamp: davit_linux::clock::now() })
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
        for pid in self.figures.cgroup().pids().ok()? {
            let pages = std::fs::read_to_string(format!("/proc/{pid}/statm")).unwrap_or_default();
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
        let listed = || self.figures.cgroup().pids().map_or(0, |pids| pids.len() as u64);
        self.figures.number("pids.current").unwrap_or_else(listed)
    }

    /// How long some of its tasks have waited, and how long all of them.
    pub fn pressure(&self, resource: Resource) -> [Option<Pressure>; 2] {
        let file = ["cpu.pressure", "memory.pressure", "io.pressure"][resource as usize];
        ["some", "full"].map(|kind| self.figures.pressure(file, kind))
    }
}
