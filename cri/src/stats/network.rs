//! A pod's interface counters, read through its shim, which lives in its network namespace.

use davit_proto::cri;

use super::value;
use crate::pod::Pod;

/// Columns of `/proc/net/dev`.
pub const RX_BYTES: usize = 0;
pub const RX_PACKETS: usize = 1;
pub const RX_ERRORS: usize = 2;
pub const RX_DROPPED: usize = 3;
pub const TX_BYTES: usize = 8;
pub const TX_PACKETS: usize = 9;
pub const TX_ERRORS: usize = 10;
pub const TX_DROPPED: usize = 11;

/// Every interface but loopback. A pod on the host's network has none of its own.
pub fn interfaces(pod: &Pod) -> Vec<(String, [u64; 16])> {
    let shim = pod.ready_shim().ok().filter(|_| pod.isolation.network.is_some());
    let table = shim.and_then(|shim| {
        std::fs::read_to_string(format!("/proc/{}/net/dev", shim.pids().first()?)).ok()
    });
    table
        .unwrap_or_default()
        .lines()
        .filter_map(interface)
        .filter(|(name, _)| name != "lo")
        .collect()
}

fn interface(line: &str) -> Option<(String, [u64; 16])> {
    let (name, counters) = line.split_once(':')?;
    let counters: Vec<u64> =
        counters.split_whitespace().filter_map(|counter| counter.parse().ok()).collect();
    Some((name.trim().into(), counters.try_into().ok()?))
}

pub fn usage(pod: &Pod) -> Option<cri::NetworkUsage> {
    let usage = |(name, counters): (String, [u64; 16])| cri::NetworkInterfaceUsage {
        name,
        rx_bytes: value(counters[RX_BYTES]),
        rx_errors: value(counters[RX_ERRORS]),
        tx_bytes: value(counters[TX_BYTES]),
        tx_errors: value(counters[TX_ERRORS]),
    };
    let interfaces: Vec<_> = interfaces(pod).into_iter().map(usage).collect();
    let default_interface = interfaces
        .iter()
        .find(|interface| interface.name == "eth0")
        .or(interfaces.first())
        .cloned();
    default_interface.is_some().then(|| cri::NetworkUsage {
        timestamp: davit_linux::clock::now(),
        default_interface,
        interfaces,
    })
}
