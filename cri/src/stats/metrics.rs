//! ListMetricDescriptors and ListPodSandboxMetrics: cAdvisor's series, under cAdvisor's names.
//!
//! The protocol has only whole numbers, so the `_seconds` series lose their fractions.

use std::collections::HashMap;

use davit_linux::cgroup::{field, pair};
use davit_proto::cri::{self, MetricType};

use super::cgroup::Sample;
use super::{network, value};
use crate::container::Container;
use crate::layout::text;
use crate::node::Node;
use crate::pod::Pod;

const LABELS: [&str; 6] = ["container", "id", "image", "name", "namespace", "pod"];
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
    /// A column of `/proc/net/dev`, for each of the pod's interfaces.
    Network(usize),
    Computed(fn(&mut Reading<'_>) -> Option<u64>),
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
    ("memory_working_set_bytes", "Memory in use, less inactive file pages.", Computed(working_set)),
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
    ("fs_usage_bytes", "Size of the writable layer.", Computed(|r| Some(r.container?.disk.latest().1.bytes))),
    ("processes", "Processes.", Computed(|r| Some(r.sample?.cgroup.pids().ok()?.len() as u64))),
    ("threads", "Threads.", Number("pids.current")),
    ("threads_max", "The limit on threads, or 0.", Number("pids.max")),
    ("spec_memory_limit_bytes", "The limit on memory, or 0.", Number("memory.max")),
    ("spec_memory_swap_limit_bytes", "The limit on swap, or 0.", Number("memory.swap.max")),
    ("spec_memory_reservation_limit_bytes", "Memory protected from reclaim.", Number("memory.low")),
    ("spec_cpu_quota", "CPU microseconds allowed per period.", Computed(|r| r.file("cpu.max").split(' ').next()?.parse().ok())),
    ("spec_cpu_period", "The quota's period in microseconds.", Computed(|r| r.file("cpu.max").split_whitespace().nth(1)?.parse().ok())),
    ("spec_cpu_shares", "CPU shares.", Computed(|r| r.container?.status().resources?.linux?.cpu_shares.try_into().ok())),
    ("start_time_seconds", "When it started.", Computed(|r| seconds(r.container?.record().status.as_ref()?.started_at))),
    ("last_seen", "When it was last seen running.", Computed(|r| r.sample.and(seconds(davit_linux::clock::now())))),
    ("network_receive_bytes_total", "Bytes received.", Network(network::RX_BYTES)),
    ("network_receive_packets_total", "Packets received.", Network(network::RX_PACKETS)),
    ("network_receive_errors_total", "Errors in receiving.", Network(network::RX_ERRORS)),
    ("network_receive_packets_dropped_total", "Incoming packets dropped.", Network(network::RX_DROPPED)),
    ("network_transmit_bytes_total", "Bytes sent.", Network(network::TX_BYTES)),
    ("network_transmit_packets_total", "Packets sent.", Network(network::TX_PACKETS)),
    ("network_transmit_errors_total", "Errors in sending.", Network(network::TX_ERRORS)),
    ("network_transmit_packets_dropped_total", "Outgoing packets dropped.", Network(network::TX_DROPPED)),
];

pub fn descriptors() -> Vec<cri::MetricDescriptor> {
    let describe = |(name, help, source): &(&str, &str, Source)| {
        let extra = match source {
            Io(_) => Some("device"),
            Network(_) => Some("interface"),
            _ => None,
        };
        let label_keys = LABELS.into_iter().chain(extra).map(String::from).collect();
        cri::MetricDescriptor {
            name: format!("container_{name}"),
            help: (*help).into(),
            label_keys,
        }
    };
    SERIES.iter().map(describe).collect()
}

impl Node {
    pub fn pod_metrics(&self, pod: &Pod) -> cri::PodSandboxMetrics {
        let (metadata, cgroups) = {
            let record = pod.record();
            (record.config.metadata.clone().unwrap_or_default(), record.cgroups.clone())
        };
        let labels = |container, id, image, name| {
            [container, id, image, name, metadata.namespace.clone(), metadata.name.clone()]
        };
        let of_container = |container: &Container| {
            let status = container.status();
            let (name, image) =
                (status.metadata.unwrap_or_default().name, status.image.unwrap_or_default().image);
            let sample = container.pid().and_then(|_| Sample::take(&container.cgroup));
            let reading = Reading {
                sample: sample.as_ref(),
                container: Some(container),
                interfaces: Vec::new(),
                files: HashMap::new(),
            };
            let metrics = reading.metrics(&labels(
                name,
                text(&cgroups.child(&container.id)),
                image,
                status.id.clone(),
            ));
            cri::ContainerMetrics { container_id: status.id, metrics }
        };
        let sample = self.pod_sample(pod);
        let reading = Reading {
            sample: sample.as_ref(),
            container: None,
            interfaces: network::interfaces(pod),
            files: HashMap::new(),
        };
        cri::PodSandboxMetrics {
            pod_sandbox_id: pod.id.to_string(),
            metrics: reading.metrics(&labels(
                String::new(),
                cgroups.parent.clone(),
                String::new(),
                pod.id.to_string(),
            )),
            container_metrics: pod
                .containers()
                .iter()
                .map(|container| of_container(container))
                .collect(),
        }
    }
}

/// One pod or container, with each of its files read at most once.
struct Reading<'a> {
    sample: Option<&'a Sample>,
    container: Option<&'a Container>,
    interfaces: Vec<(String, [u64; 16])>,
    files: HashMap<&'static str, String>,
}

impl Reading<'_> {
    fn metrics(mut self, labels: &[String]) -> Vec<cri::Metric> {
        let mut metrics = Vec::new();
        for (name, _, source) in SERIES {
            let kind =
                if name.ends_with("_total") { MetricType::Counter } else { MetricType::Gauge };
            metrics.extend(self.values(source).into_iter().map(|(extra, number)| cri::Metric {
                name: format!("container_{name}"),
                // Zero means "just now".
                timestamp: 0,
                metric_type: kind.into(),
                label_values: labels.iter().cloned().chain(extra).collect(),
                value: value(number),
            }));
        }
        metrics
    }

    /// Each value, with its device or interface if the series has one.
    fn values(&mut self, source: &Source) -> Vec<(Option<String>, u64)> {
        let single = match *source {
            Number(file) => self.file(file).trim().replace("max", "0").parse().ok(),
            Key(file, key, divisor) => field(self.file(file), key).map(|number| number / divisor),
            Pressure(file, kind) => self
                .file(file)
                .lines()
                .find(|line| line.starts_with(kind))
                .and_then(|line| Some(pair::<u64>(line, "total")? / MICRO)),
            Computed(compute) => compute(self),
            Io(key) => {
                return self
                    .file("io.stat")
                    .lines()
                    .filter_map(|line| {
                        Some((Some(device_name(line.split(' ').next()?)), pair(line, key)?))
                    })
                    .collect();
            }
            Network(column) => {
                return self
                    .interfaces
                    .iter()
                    .map(|(name, counters)| (Some(name.clone()), counters[column]))
                    .collect();
            }
        };
        single.map(|number| (None, number)).into_iter().collect()
    }

    /// Empty if there is no such file.
    fn file(&mut self, name: &'static str) -> &str {
        self.files.entry(name).or_insert_with(|| {
            self.sample.and_then(|sample| sample.cgroup.read(name).ok()).unwrap_or_default()
        })
    }
}

fn working_set(reading: &mut Reading<'_>) -> Option<u64> {
    let usage: u64 = reading.file("memory.current").trim().parse().ok()?;
    Some(usage.saturating_sub(field(reading.file("memory.stat"), "inactive_file")?))
}

fn seconds(nanos: i64) -> Option<u64> {
    (nanos / 1_000_000_000).try_into().ok()
}

/// `/dev/vda` for `254:0`.
fn device_name(number: &str) -> String {
    let link = std::fs::read_link(format!("/sys/dev/block/{number}")).unwrap_or_default();
    link.file_name().map_or(number.into(), |name| format!("/dev/{}", name.display()))
}
