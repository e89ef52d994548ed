//! CNI plugins that outlived the daemon that ran them. An ADD that is still at work would take
//! its address after our DEL had found none to free.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use davit_linux::process::Process;
use davit_linux::signal::Signal;

use crate::id::PodId;

/// How long they get to finish. A plugin that is killed may leave more than its DEL can undo.
const PATIENCE: Duration = Duration::from_secs(60);

/// Returns once no plugin is working on the pod. They are known by their environment.
pub fn outwait(pod: &PodId) -> Result<()> {
    let deadline = Instant::now() + PATIENCE;
    let marker = format!("CNI_CONTAINERID={pod}");
    let mounts = |process: &str| std::fs::read_link(format!("/proc/{process}/ns/mnt")).ok();
    let plugin = |pid: String| {
        let process =
            Process::open(pid.parse().ok()?).ok().filter(|_| mounts(&pid) == mounts("self"))?;
        let environment = std::fs::read(format!("/proc/{pid}/environ")).ok()?;
        environment
            .split(|byte| *byte == 0)
            .any(|entry| entry == marker.as_bytes())
            .then_some(process)
    };
    let pids = || {
        std::fs::read_dir("/proc")
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|entry| entry.file_name().into_string().ok())
    };
    // Each may start others, so the search is repeated.
    while let Some(process) = pids().find_map(plugin) {
        if !process.exits_within(deadline.saturating_duration_since(Instant::now())) {
            process.signal(Signal::KILL)?;
            ensure!(process.exits_within(PATIENCE), "process {} does not die", process.pid());
        }
    }
    Ok(())
}
