//! cAdvisor's series, under cAdvisor's names.
//!
//! The CRI has only whole numbers, so the `_seconds` series lose their fractions.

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
    Computed(fn(&Reading) -> Option<u64>),
}

use Source::{Computed, Io, Key, Network, Number, Pressure};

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
    ("fs_usage_bytes", "Size of the writable layer.", Computed(|r| r.disk_bytes)),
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

/// Each series' name, its help, and the label that it has besides those that all have.
pub fn descriptors() -> impl Iterator<Item = (String, &'static str, Option<&'static str>)> {
    SERIES.iter().map(|(name, help, source)| {
        let extra = match source {
            Io(_) => Some("device"),
            Network(_) => Some("interface"),
            _ => None,
        };
        (format!("container_{name}"), *help, extra)
    })
}

/// All that is known of one pod or container.
#[derive(Default)]
pub struct Reading {
    pub sample: Option<Sample>,
    pub interfaces: Vec<Interface>,
    pub disk_bytes: Option<u64>,
    pub cpu_shares: Option<i64>,
    pub started_at: Option<i64>,
}

impl Reading {
    /// Each value, after its series' name and its device or interface if the series has one.
    pub fn points(&self) -> impl Iterator<Item = (String, Option<String>, u64)> {
        SERIES.iter().flat_map(|(name, _, source)| {
            let values = self.values(source).unwrap_or_default().into_iter();
            values.map(move |(extra, number)| (format!("container_{name}"), extra, number))
        })
    }

    fn values(&self, source: &Source) -> Option<Vec<(Option<String>, u64)>> {
        let figures = self.sample.as_ref().map(|sample| &sample.figures);
        let single = match *source {
            Number(file) => figures?.text(file).trim().replace("max", "0").parse().ok()?,
            Key(file, key, divisor) => figures?.field(file, key)? / divisor,
            Pressure(file, kind) => figures?.pressure(file, kind)?.total_micros / MICRO,
            Computed(compute) => compute(self)?,
            Io(key) => {
                let devices = figures?.io(key).into_iter();
                return Some(devices.map(|(id, count)| (Some(device_name(&id)), count)).collect());
            }
            Network(counter) => {
                let interfaces = self.interfaces.iter();
                return Some(
                    interfaces.map(|one| (Some(one.name.clone()), counter(one))).collect(),
                );
            }
        };
        Some(vec![(None, single)])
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
