//! cAdvisor's series, under cAdvisor's names.
//!
//! The CRI has only whole numbers, so the `_seconds` series lose their fractions.

use std::cell::OnceCell;

use super::interfaces::Interface;
use super::sample::Sample;

const MICRO: u64 = 1_000_000;

/// Where a series gets its value.
enum Source {
    /// A cgroup file that holds one number, where `max` reads as 0.
    Number(&'static str),
    /// A key in a cgroup file, and a divisor.
    Key(&'static str, &'static str, u64),
    /// A pressure file, and `some` or `full`.
    Pressure(&'static str, &'static str),
    /// A key of `io.stat`, for each device.
    Io(&'static str),
    /// A counter, for each of the pod's interfaces.
    Network(fn(&Interface) -> u64),
    /// A figure of the writable layer, by the device that holds it.
    Layer(fn(&Disk) -> u64),
    Computed(fn(&Reading) -> Option<u64>),
    /// Labels of its own, and a value for each set of them.
    Labelled(&'static [&'static str], fn(&Reading) -> Option<Vec<Point>>),
}

/// The values of a series' own labels, and its number.
type Point = (Vec<String>, u64);

use Source::{Computed, Io, Key, Labelled, Layer, Network, Number, Pressure};

/// Names without `container_`. Those that end in `_total` are counters.
#[rustfmt::skip]
const SERIES: &[(&str, &str, Source)] = &[
    ("cpu_usage_seconds_total", "CPU time used.", Key("cpu.stat", "usage_usec", MICRO)),
    ("cpu_user_seconds_total", "CPU time used outside the kernel.", Key("cpu.stat", "user_usec", MICRO)),
    ("cpu_system_seconds_total", "CPU time used in the kernel.", Key("cpu.stat", "system_usec", MICRO)),
    ("cpu_cfs_periods_total", "Quota periods that have passed.", Key("cpu.stat", "nr_periods", 1)),
    ("cpu_cfs_throttled_periods_total", "Periods in which the quota ran out.", Key("cpu.stat", "nr_throttled", 1)),
    ("cpu_cfs_throttled_seconds_total", "Time spent waiting for quota.", Key("cpu.stat", "throttled_usec", MICRO)),
    ("memory_usage_bytes", "Memory in use, with the page cache.", Number("memory.current")),
    ("memory_max_usage_bytes", "The most memory ever in use.", Number("memory.peak")),
    ("memory_working_set_bytes", "Memory in use, less inactive file pages.", Computed(|r| r.sample.as_ref()?.figures.working_set())),
    ("memory_rss", "Anonymous memory.", Key("memory.stat", "anon", 1)),
    ("memory_cache", "Page cache.", Key("memory.stat", "file", 1)),
    ("memory_mapped_file", "Mapped files.", Key("memory.stat", "file_mapped", 1)),
    ("memory_kernel_usage", "Kernel memory.", Key("memory.stat", "kernel", 1)),
    ("memory_total_active_file_bytes", "Active file pages.", Key("memory.stat", "active_file", 1)),
    ("memory_total_inactive_file_bytes", "Inactive file pages.", Key("memory.stat", "inactive_file", 1)),
    ("memory_swap", "Swap in use.", Number("memory.swap.current")),
    ("memory_failcnt", "Times that memory use reached the limit.", Key("memory.events", "max", 1)),
    ("memory_failures_total", "Page faults.", Labelled(&["failure_type", "scope"], Reading::faults)),
    ("oom_events_total", "Processes killed for lack of memory.", Key("memory.events", "oom_kill", 1)),
    ("pressure_cpu_waiting_seconds_total", "Time some task waited for a CPU.", Pressure("cpu.pressure", "some")),
    ("pressure_cpu_stalled_seconds_total", "Time all tasks waited for a CPU.", Pressure("cpu.pressure", "full")),
    ("pressure_memory_waiting_seconds_total", "Time some task waited for memory.", Pressure("memory.pressure", "some")),
    ("pressure_memory_stalled_seconds_total", "Time all tasks waited for memory.", Pressure("memory.pressure", "full")),
    ("pressure_io_waiting_seconds_total", "Time some task waited for I/O.", Pressure("io.pressure", "some")),
    ("pressure_io_stalled_seconds_total", "Time all tasks waited for I/O.", Pressure("io.pressure", "full")),
    ("fs_reads_bytes_total", "Bytes read from a device.", Io("rbytes")),
    ("fs_writes_bytes_total", "Bytes written to a device.", Io("wbytes")),
    ("fs_reads_total", "Reads from a device.", Io("rios")),
    ("fs_writes_total", "Writes to a device.", Io("wios")),
    ("fs_usage_bytes", "Size of the writable layer.", Layer(|disk| disk.used_bytes)),
    ("fs_limit_bytes", "Size of the file system that holds it.", Layer(|disk| disk.bytes)),
    ("fs_inodes_total", "Inodes of that file system.", Layer(|disk| disk.inodes)),
    ("fs_inodes_free", "Those that are free.", Layer(|disk| disk.free_inodes)),
    ("blkio_device_usage_total", "Bytes read from or written to a device.", Labelled(&["device", "major", "minor", "operation"], Reading::block_io)),
    ("file_descriptors", "Open descriptors.", Computed(|r| Some(r.descriptors()?.0))),
    ("sockets", "Open sockets.", Computed(|r| Some(r.descriptors()?.1))),
    ("ulimits_soft", "The first process's soft limit on open files.", Labelled(&["ulimit"], Reading::ulimits)),
    ("processes", "Processes.", Computed(|r| Some(r.sample.as_ref()?.figures.cgroup().pids().ok()?.len() as u64))),
    ("threads", "Threads.", Number("pids.current")),
    ("threads_max", "The limit on threads, or 0.", Number("pids.max")),
    ("spec_memory_limit_bytes", "The limit on memory, or 0.", Number("memory.max")),
    ("spec_memory_swap_limit_bytes", "The limit on swap, or 0.", Number("memory.swap.max")),
    ("spec_memory_reservation_limit_bytes", "Memory protected from reclaim.", Number("memory.low")),
    ("spec_cpu_quota", "CPU microseconds allowed per period.", Computed(|r| r.cpu_max(0))),
    ("spec_cpu_period", "The quota's period in microseconds.", Computed(|r| r.cpu_max(1))),
    ("spec_cpu_shares", "CPU shares.", Computed(|r| r.cpu_shares?.try_into().ok())),
    ("start_time_seconds", "When it started.", Computed(|r| seconds(r.started_at?))),
    ("last_seen", "When it was last seen running.", Computed(|r| r.sample.as_ref().and(seconds(davit_linux::clock::now())))),
    ("network_receive_bytes_total", "Bytes received.", Network(|i| i.received.bytes)),
    ("network_receive_packets_total", "Packets received.", Network(|i| i.received.packets)),
    ("network_receive_errors_total", "Errors in receiving.", Network(|i| i.received.errors)),
    ("network_receive_packets_dropped_total", "Incoming packets dropped.", Network(|i| i.received.dropped)),
    ("network_transmit_bytes_total", "Bytes sent.", Network(|i| i.sent.bytes)),
    ("network_transmit_packets_total", "Packets sent.", Network(|i| i.sent.packets)),
    ("network_transmit_errors_total", "Errors in sending.", Network(|i| i.sent.errors)),
    ("network_transmit_packets_dropped_total", "Outgoing packets dropped.", Network(|i| i.sent.dropped)),
];

/// Each series' name, its help, and the labels that it has besides those that all have.
pub fn descriptors() -> impl Iterator<Item = (String, &'static str, &'static [&'static str])> {
    SERIES.iter().map(|(name, help, source)| {
        let extra: &[&str] = match source {
            Io(_) | Layer(_) => &["device"],
            Network(_) => &["interface"],
            Labelled(labels, _) => labels,
            _ => &[],
        };
        (format!("container_{name}"), *help, extra)
    })
}

/// All that is known of one pod or container.
#[derive(Default)]
pub struct Reading {
    pub sample: Option<Sample>,
    pub interfaces: Vec<Interface>,
    pub disk: Option<Disk>,
    /// A container's first process.
    pub pid: Option<i32>,
    pub cpu_shares: Option<i64>,
    pub started_at: Option<i64>,
    /// Two series need this count, which is slow.
    pub descriptors: OnceCell<Option<(u64, u64)>>,
}

/// A writable layer, and the file system that holds it.
pub struct Disk {
    /// As `MAJOR:MINOR`.
    pub device: String,
    pub used_bytes: u64,
    pub bytes: u64,
    pub inodes: u64,
    pub free_inodes: u64,
}

impl Reading {
    /// Each value, after its series' name and the values of that series' own labels.
    pub fn points(&self) -> impl Iterator<Item = (String, Vec<String>, u64)> {
        SERIES.iter().flat_map(|(name, _, source)| {
            let values = self.values(source).unwrap_or_default().into_iter();
            values.map(move |(extra, number)| (format!("container_{name}"), extra, number))
        })
    }

    fn values(&self, source: &Source) -> Option<Vec<Point>> {
        let figures = self.sample.as_ref().map(|sample| &sample.figures);
        let single = match *source {
            Number(file) => figures?.text(file).trim().replace("max", "0").parse().ok()?,
            Key(file, key, divisor) => figures?.field(file, key)? / divisor,
            Pressure(file, kind) => figures?.pressure(file, kind)?.total_micros / MICRO,
            Computed(compute) => compute(self)?,
            Labelled(_, compute) => return compute(self),
            Layer(figure) => {
                let disk = self.disk.as_ref()?;
                return Some(vec![(vec![device_name(&disk.device)], figure(disk))]);
            }
            Io(key) => {
                let devices = figures?.io(key).into_iter();
                return Some(devices.map(|(id, count)| (vec![device_name(&id)], count)).collect());
            }
            Network(counter) => {
                let interfaces = self.interfaces.iter();
                return Some(
                    interfaces.map(|one| (vec![one.name.clone()], counter(one))).collect(),
                );
            }
        };
        Some(vec![(Vec::new(), single)])
    }

    /// A cgroup's counts include those beneath it, so both of cAdvisor's scopes are the same.
    fn faults(&self) -> Option<Vec<Point>> {
        let mut points = Vec::new();
        for kind in ["pgfault", "pgmajfault"] {
            let count = self.sample.as_ref()?.figures.field("memory.stat", kind)?;
            points.extend(
                ["container", "hierarchy"].map(|scope| (vec![kind.into(), scope.into()], count)),
            );
        }
        Some(points)
    }

    fn block_io(&self) -> Option<Vec<Point>> {
        let mut points = Vec::new();
        for (key, operation) in [("rbytes", "Read"), ("wbytes", "Write")] {
            for (id, bytes) in self.sample.as_ref()?.figures.io(key) {
                let (major, minor) = id.split_once(':')?;
                points.push((
                    vec![device_name(&id), major.into(), minor.into(), operation.into()],
                    bytes,
                ));
            }
        }
        Some(points)
    }

    fn descriptors(&self) -> Option<(u64, u64)> {
        *self.descriptors.get_or_init(|| self.pid.and(self.sample.as_ref())?.descriptors())
    }

    fn ulimits(&self) -> Option<Vec<Point>> {
        let limits = std::fs::read_to_string(format!("/proc/{}/limits", self.pid?));
        let limits = self.sample.as_ref()?.figures.noting(limits)?;
        let line = limits.lines().find_map(|line| line.strip_prefix("Max open files"))?;
        Some(vec![(vec!["max_open_files".into()], line.split_whitespace().next()?.parse().ok()?)])
    }

    fn cpu_max(&self, word: usize) -> Option<u64> {
        self.sample.as_ref()?.figures.text("cpu.max").split_whitespace().nth(word)?.parse().ok()
    }
}

fn seconds(nanos: i64) -> Option<u64> {
    (nanos / 1_000_000_000).try_into().ok()
}

/// `/dev/vda` for `254:0`.
fn device_name(number: &str) -> String {
    let link = std::fs::read_link(format!("/sys/dev/block/{number}")).unwrap_or_default();
    link.file_name().map_or(number.into(), |name| format!("/dev/{}", name.display()))
}
