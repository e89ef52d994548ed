//! A pod's interface counters, read through its shim, which lives in its network namespace.

use anyhow::{Context, Result};

use crate::fault::is_shortage;

pub struct Interface {
    pub name: String,
    pub received: Traffic,
    pub sent: Traffic,
}

pub struct Traffic {
    pub bytes: u64,
    pub packets: u64,
    pub errors: u64,
    pub dropped: u64,
}

/// Every interface that a process sees, but loopback.
pub(super) fn of_process(pid: i32) -> Result<Vec<Interface>> {
    let table = match std::fs::read_to_string(format!("/proc/{pid}/net/dev"))
        .context("read the pod's interfaces")
    {
        Err(error) if is_shortage(&error) => return Err(error),
        // The process has gone.
        table => table.unwrap_or_default(),
    };
    Ok(table.lines().filter_map(interface).filter(|interface| interface.name != "lo").collect())
}

/// A line has eight counters for each direction.
fn interface(line: &str) -> Option<Interface> {
    let (name, counters) = line.split_once(':')?;
    let counters: Vec<u64> = counters.split_whitespace().flat_map(str::parse).collect();
    let [received, sent] = counters.as_chunks::<8>().0 else { return None };
    let traffic = |&[bytes, packets, errors, dropped, ..]: &[u64; 8]| Traffic {
        bytes,
        packets,
        errors,
        dropped,
    };
    Some(Interface { name: name.trim().into(), received: traffic(received), sent: traffic(sent) })
}
