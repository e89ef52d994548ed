//! Killing a process with all that descends from it. A runtime's hooks have process groups of
//! their own, and the process that it is setting up has a session, so no one signal reaches all.

use std::collections::BTreeSet;

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::spare;

/// `head` is a child that has not been reaped. Each generation is stopped before the next is looked
/// for, so that none can fork, orphan a child, or reap one and so free its pid.
pub fn kill(head: Pid) {
    let (mut family, mut found) = (Vec::new(), vec![head]);
    while !found.is_empty() {
        for pid in found {
            let _ = kill_process(pid, Signal::STOP);
            family.push(pid);
        }
        found = spare::with(|| children_of(&family));
    }
    for pid in family.into_iter().rev() {
        let _ = kill_process_group(pid, Signal::KILL);
        let _ = kill_process(pid, Signal::KILL);
    }
}

/// Those that are not in the family yet. Not every kernel has a `children` file, and `stat` waits
/// for a process that hangs in `execve`.
fn children_of(family: &[Pid]) -> Vec<Pid> {
    let number = |text: &str| Pid::from_raw(text.trim().parse().ok()?);
    let parent = |pid: &Pid| {
        let status = std::fs::read(format!("/proc/{}/status", pid.as_raw_nonzero())).ok()?;
        String::from_utf8_lossy(&status)
            .lines()
            .find_map(|line| number(line.strip_prefix("PPid:")?))
    };
    let family = BTreeSet::from_iter(family.iter().map(|pid| pid.as_raw_nonzero()));
    let is_member = |pid: Pid| family.contains(&pid.as_raw_nonzero());
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let all = entries.filter_map(|entry| number(entry.file_name().to_str()?));
    all.filter(|pid| !is_member(*pid) && parent(pid).is_some_and(is_member)).collect()
}
