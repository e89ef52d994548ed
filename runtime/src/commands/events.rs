//! `events`: a container's usage at intervals, and its OOM kills as they happen, in runc's JSON.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use davit_linux::cgroup::{field, read_all};
use davit_linux::figures::{Figures, Pressure};
use rustix::event::{PollFd, PollFlags, Timespec};
use serde_json::{Value, json};

use super::print;
use crate::state::Container;

/// With no interval, it prints the usage once.
pub fn events(container: &Container, interval: Option<Duration>) -> Result<()> {
    let init = container.init()?.context("container not running")?;
    let (id, cgroup) = (&*container.record.id, container.cgroup()?);
    // Scripts match these lines as text, so the keys keep runc's order. An id needs no escaping.
    let report = || {
        let usage = usage(&Figures::of(cgroup.try_clone()?));
        print(format_args!(r#"{{"type":"stats","id":"{id}","data":{usage}}}"#))
    };
    let Some(interval) = interval else { return report() };

    let memory_events = cgroup.file("memory.events").ok();
    let kills = || {
        memory_events
            .as_ref()
            .and_then(|file| field(&read_all(file).ok()?, "oom_kill"))
            .unwrap_or(0)
    };
    let (mut seen, mut next) = (kills(), Instant::now() + interval);
    loop {
        let mut watched = vec![PollFd::new(&init, PollFlags::IN)];
        watched.extend(memory_events.iter().map(|file| PollFd::new(file, PollFlags::PRI)));
        let wait = Timespec::try_from(next.saturating_duration_since(Instant::now()))?;
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, Some(&wait)))?;
        let (exited, now) = (init.has_exited(), kills());
        if now > std::mem::replace(&mut seen, now) {
            print(format_args!(r#"{{"type":"oom","id":"{id}"}}"#))?;
        }
        if exited {
            return Ok(());
        }
        if Instant::now() >= next {
            report()?;
            next = Instant::now() + interval;
        }
    }
}

/// A duration as Go writes one with a single unit, such as `5s` or `0.5m`.
pub fn interval(text: &str) -> Result<Duration> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let scale = [("ns", 1e-9), ("us", 1e-6), ("ms", 1e-3), ("s", 1.0), ("m", 60.0), ("h", 3600.0)]
        .into_iter()
        .find(|(name, _)| *name == unit);
    let seconds = number
        .parse::<f64>()
        .ok()
        .zip(scale)
        .map(|(number, (_, scale))| number * scale)
        .with_context(|| format!("invalid interval {text:?}"))?;
    ensure!(seconds > 0.0 && seconds < 1e9, "duration interval must be greater than 0");
    Ok(Duration::from_secs_f64(seconds))
}

fn object(fields: impl Iterator<Item = (String, Value)>) -> Value {
    let mut object = serde_json::Map::new();
    object.extend(fields);
    object.into()
}

fn usage(figures: &Figures) -> Value {
    let (cpu, memory) = (|key| figures.field("cpu.stat", key), figures.text("memory.stat"));
    let nanos = |key| cpu(key).unwrap_or(0) * 1000;
    let counter = |prefix: &str| {
        let number = |name| figures.number(&format!("{prefix}.{name}"));
        let failures = figures.field(&format!("{prefix}.events"), "max").unwrap_or(0);
        json!({"usage": number("current").unwrap_or(0), "max": number("peak").unwrap_or(0), "limit": number("max").unwrap_or(u64::MAX), "failcnt": failures})
    };
    let pressure = |file| {
        object(["some", "full"].into_iter().filter_map(|kind| {
            let Pressure { averages, total_micros } = figures.pressure(file, kind)?;
            let line = json!({"avg10": averages[0], "avg60": averages[1], "avg300": averages[2], "total": total_micros});
            Some((kind.to_owned(), line))
        }))
    };
    let io = |[reads, writes]: [&str; 2]| {
        let entry = |(device, value): (String, u64), op| {
            let (major, minor) = device.split_once(':')?;
            let (major, minor) = (major.parse::<u64>().ok()?, minor.parse::<u64>().ok()?);
            Some(json!({"major": major, "minor": minor, "op": op, "value": value}))
        };
        let devices = figures.io(reads).into_iter().zip(figures.io(writes));
        let entries =
            devices.flat_map(|(read, write)| [entry(read, "Read"), entry(write, "Write")]);
        entries.flatten().collect::<Vec<_>>()
    };
    let raw = memory
        .lines()
        .filter_map(|line| line.split_once(' '))
        .map(|(key, value)| (key.to_owned(), json!(value.parse::<u64>().ok())));
    let files = std::fs::read_dir(figures.cgroup().path())
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok());
    let sizes = files.filter_map(|name| {
        Some(name.strip_prefix("hugetlb.")?.strip_suffix(".events")?.to_owned())
    });
    json!({
        "cpu": {
            "usage": {"total": nanos("usage_usec"), "kernel": nanos("system_usec"), "user": nanos("user_usec")},
            "throttling": {"periods": cpu("nr_periods"), "throttledPeriods": cpu("nr_throttled"), "throttledTime": nanos("throttled_usec")},
            "psi": pressure("cpu.pressure"),
        },
        "memory": {
            "cache": field(&memory, "file"), "usage": counter("memory"), "swap": counter("memory.swap"),
            "raw": object(raw), "psi": pressure("memory.pressure"),
        },
        "pids": {"current": figures.number("pids.current"), "limit": figures.number("pids.max")},
        "blkio": {"ioServiceBytesRecursive": io(["rbytes", "wbytes"]), "ioServicedRecursive": io(["rios", "wios"]), "psi": pressure("io.pressure")},
        "hugetlb": object(sizes.map(|size| (size.clone(), counter(&format!("hugetlb.{size}"))))),
    })
}
