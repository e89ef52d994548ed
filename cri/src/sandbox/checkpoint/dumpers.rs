//! Finding the processes that dump a container, whose parent may have been an earlier daemon.

use std::path::{Path, PathBuf};

use davit_linux::cgroup::Cgroup;
use davit_linux::process::Process;

use crate::layout;

pub struct Dumpers {
    pub runtime: Option<Process>,
    /// The runtime's children, and any CRIU that holds the container's processes.
    pub others: Vec<Process>,
}

impl Dumpers {
    /// Blocks.
    pub fn find(id: &str, cgroup: Option<&Path>) -> Self {
        let pid_of = |dir: PathBuf| dir.file_name()?.to_str()?.parse().ok();
        let mut all = layout::entries("/proc".as_ref()).filter_map(pid_of);
        let runtime =
            all.find_map(|pid| open_if_run_with(pid, &["checkpoint", "--image-path", id]));
        let children = runtime.iter().flat_map(|runtime| children_of(runtime.pid()));
        let mut others = Vec::from_iter(children.filter_map(|pid| Process::open(pid).ok()));
        let held = cgroup.and_then(|path| Cgroup::open(path).ok()?.pids().ok()).unwrap_or_default();
        others.extend(
            held.into_iter()
                .find_map(|pid| open_if_run_with(relative_of(pid, "TracerPid:")?, &["swrk"])),
        );
        Self { runtime, others }
    }
}

/// No container is in our mount namespace, whatever it calls its processes.
fn open_if_run_with(pid: i32, words: &[&str]) -> Option<Process> {
    let mounts = |process: &str| std::fs::read_link(format!("/proc/{process}/ns/mnt")).ok();
    let process = Process::open(pid).ok().filter(|_| mounts(&pid.to_string()) == mounts("self"))?;
    let line = std::fs::read(format!("/proc/{pid}/cmdline")).ok()?;
    let has = |word: &&str| line.split(|byte| *byte == 0).any(|arg| arg == word.as_bytes());
    words.iter().all(has).then_some(process)
}

fn children_of(pid: i32) -> Vec<i32> {
    let threads = layout::entries(format!("/proc/{pid}/task").as_ref());
    let lists = threads.filter_map(|thread| std::fs::read_to_string(thread.join("children")).ok());
    String::from_iter(lists).split_whitespace().filter_map(|child| child.parse().ok()).collect()
}

/// The pid in a field of its status.
pub fn relative_of(pid: i32, field: &str) -> Option<i32> {
    let status = std::fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    status.lines().find_map(|line| line.strip_prefix(field)?.trim().parse().ok())
}
