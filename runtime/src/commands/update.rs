//! `update`: changing a running container's limits. What is not named stays as it is.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::config;
use crate::plan::limits;
use crate::state::{Container, Status};

#[derive(Clone, Copy)]
pub enum Unit {
    Number,
    /// A number with an optional binary suffix, or -1.
    Bytes,
    Text,
}

/// Each flag, with its place in the OCI resources.
pub const FLAGS: [(&str, &str, &str, Unit); 16] = [
    ("blkio-weight", "blockIO", "weight", Unit::Number),
    ("cpu-period", "cpu", "period", Unit::Number),
    ("cpu-quota", "cpu", "quota", Unit::Number),
    ("cpu-burst", "cpu", "burst", Unit::Number),
    ("cpu-share", "cpu", "shares", Unit::Number),
    ("cpu-idle", "cpu", "idle", Unit::Number),
    ("cpu-rt-period", "cpu", "realtimePeriod", Unit::Number),
    ("cpu-rt-runtime", "cpu", "realtimeRuntime", Unit::Number),
    ("cpuset-cpus", "cpu", "cpus", Unit::Text),
    ("cpuset-mems", "cpu", "mems", Unit::Text),
    ("kernel-memory", "memory", "kernel", Unit::Bytes),
    ("kernel-memory-tcp", "memory", "kernelTCP", Unit::Bytes),
    ("memory", "memory", "limit", Unit::Bytes),
    ("memory-reservation", "memory", "reservation", Unit::Bytes),
    ("memory-swap", "memory", "swap", Unit::Bytes),
    ("pids-limit", "pids", "limit", Unit::Number),
];

impl Unit {
    pub fn parse(self, text: &str) -> Result<Value> {
        Ok(match self {
            Self::Text => json!(text),
            Self::Number => json!(text.parse::<i64>()?),
            Self::Bytes => {
                let lower = text.to_ascii_lowercase();
                let digits = lower.trim_end_matches('b').trim_end_matches('i');
                let power =
                    (1..).zip("kmgtp".chars()).find(|(_, suffix)| digits.ends_with(*suffix));
                let (digits, power) =
                    power.map_or((digits, 0), |(power, _)| (&digits[..digits.len() - 1], power));
                json!(
                    digits
                        .trim()
                        .parse::<i64>()?
                        .checked_mul(1 << (10 * power))
                        .context("too large")?
                )
            }
        })
    }
}

/// Reads the resources from a file, or from standard input for `-`.
pub fn read(path: &Path) -> Result<Value> {
    config::load(if path == Path::new("-") { Path::new("/dev/stdin") } else { path }, Ok)
}

pub fn update(container: &Container, resources: Value, schemata: &[String]) -> Result<()> {
    ensure!(container.status()? != Status::Stopped, "container not running");
    let cgroup = container.cgroup()?;
    let mut resources = config::resources(resources)?;

    // Two files each hold a pair of OCI values, so half a pair is completed from the cgroup.
    if let Some(cpu) = resources
        .cpu_mut()
        .as_mut()
        .filter(|cpu| cpu.quota().unwrap_or(0) == 0 && cpu.period().unwrap_or(0) != 0)
    {
        let present = cgroup.read("cpu.max").unwrap_or_default();
        cpu.set_quota(present.split(' ').next().and_then(|quota| quota.parse().ok()));
    }
    if let Some(memory) = resources.memory_mut() {
        if memory.limit().unwrap_or(0) == 0 && memory.swap().unwrap_or(0) > 0 {
            memory.set_limit(Some(cgroup.number("memory.max").map_or(-1, u64::cast_signed)));
        }
        if memory.check_before_update() == Some(true) {
            let used = cgroup.number("memory.current").unwrap_or(0).cast_signed();
            for (name, limit) in [("memory+swap", memory.swap()), ("memory", memory.limit())] {
                let limit = limit.unwrap_or(0);
                ensure!(
                    limit <= 0 || limit > used,
                    "rejecting {name} limit {limit} <= usage {used}"
                );
            }
        }
    }
    let settings = limits::settings(&resources)?;
    if !schemata.is_empty() {
        let groups = container.record.rdt.as_ref();
        groups.context("the container was created without linux.intelRdt")?.update(schemata)?;
    }
    container.record.cgroup.update(&settings)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_binary_suffixes() {
        for (text, bytes) in
            [("-1", -1), ("512", 512), ("2k", 2048), ("50M", 50 << 20), ("1GiB", 1 << 30)]
        {
            assert_eq!(Unit::Bytes.parse(text).unwrap(), json!(bytes), "{text}");
        }
        assert!(Unit::Bytes.parse("lots").is_err() && Unit::Bytes.parse("99999999p").is_err());
    }
}
