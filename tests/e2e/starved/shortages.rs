//! Every call, with each amount of what can run out, from none up to enough.

use std::pin::pin;
use std::time::Duration;

use rustix::mount::{MountFlags, mount_remount};
use rustix::process::{Pid, Resource, Rlimit, prlimit};

use super::life::{Baseline, CALLS, Call, Life};
use crate::prelude::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shortage {
    DaemonsDescriptors,
    ShimsDescriptors,
    /// In the state directory.
    Pages,
    Inodes,
    /// In the daemon's cgroup and the pods'. It needs the pids controller.
    Pids,
}

#[test]
fn the_daemon_can_have_any_number_of_descriptors_left() {
    story(async |node| sweep(node, Shortage::DaemonsDescriptors, 0..).await);
}

#[test]
fn a_shim_can_have_any_number_of_descriptors_left() {
    story(async |node| sweep(node, Shortage::ShimsDescriptors, 0..).await);
}

#[test]
fn the_state_directory_can_have_any_amount_of_room_left() {
    story(async |node| sweep(node, Shortage::Pages, 0..).await);
}

#[test]
fn the_state_directory_can_have_any_number_of_inodes_left() {
    story(async |node| sweep(node, Shortage::Inodes, 0..).await);
}

#[test]
fn a_container_whose_shim_dies_in_a_shortage_is_shown_as_running_until_it_has_been_killed() {
    story(async |node| {
        let id = node.launch(&node.run_pod(host_pod("web")).await, sleeper("a")).await;
        let pid = node.pid(&id).await;
        // Only the standard streams fit, so a descriptor that the death frees is of no use.
        limit_descriptors(node.daemon_pid(), Some(3));
        process::signal(process::find(pid).unwrap().parent, Signal::KILL);
        until("the daemon to notice", async || node::daemon_log().contains("shortage to pass"))
            .await;
        assert_eq!(node.status(&id).await.state(), ContainerState::ContainerRunning);
        limit_descriptors(node.daemon_pid(), None);
        until("the exit", async || node.status(&id).await.exit_code == 255).await;
        until("the process to go", async || process::find(pid).is_none()).await;
    });
}

/// Takes a pod through its life for each amount, until one is enough for every call.
pub async fn sweep(node: &Node, shortage: Shortage, amounts: impl IntoIterator<Item = u64>) {
    let baseline = Baseline::take(node).await;
    for free in amounts {
        let (mut life, mut enough) = (Life::default(), true);
        for call in CALLS {
            eprintln!("{call:?} with {free} of {shortage:?}");
            enough &= starve(node, &mut life, call, shortage, free).await;
            life.settle(node, call).await;
        }
        baseline.assert_restored(node).await;
        if enough {
            return assert!(free > 0, "the shortage had no effect");
        }
        assert!(free < 64, "no amount is enough");
    }
}

/// Returns whether the call got by.
async fn starve(node: &Node, life: &mut Life, call: Call, shortage: Shortage, free: u64) -> bool {
    let (daemon, shim) = (node.daemon_pid(), life.shim(node).await);
    let is_essential = shortage.spares(call);
    shortage.begin(daemon, shim, free);
    let (outcome, waited) = {
        let mut making = pin!(life.make(node, call));
        // With no descriptor a connection cannot be accepted, and nobody can be told so.
        let may_wait =
            matches!(shortage, Shortage::DaemonsDescriptors | Shortage::ShimsDescriptors);
        let prompt = tokio::select! {
            outcome = &mut making => Some(outcome),
            () = tokio::time::sleep(Duration::from_secs(1)), if may_wait => None,
        };
        if !matches!(prompt, Some(Ok(()))) {
            for pid in [daemon].into_iter().chain(shim) {
                until("it to stop spinning", async || is_idle(pid).await).await;
            }
        }
        node.pods(Default::default()).await;
        node.containers(Default::default()).await;
        node.images().list_images(cri::ListImagesRequest::default()).await.unwrap();
        assert!(node.runtime_ready().await.status);
        shortage.end(daemon);
        match prompt {
            Some(outcome) => (outcome, false),
            None => (making.await, true),
        }
    };
    let Err(error) = outcome else { return !waited };
    let names_it = error.message().to_lowercase().contains(shortage.words());
    assert!(names_it && error.code() == Code::ResourceExhausted && !is_essential, "{error:?}");
    life.repeat(node, call).await;
    false
}

/// Whether none of its threads has much wanted to run for a moment.
async fn is_idle(pid: i32) -> bool {
    let busy = || -> u64 {
        let threads = glob::glob(&format!("/proc/{pid}/task/*/schedstat")).unwrap().flatten();
        let times = threads.flat_map(std::fs::read_to_string);
        // Nanoseconds on a CPU, and in the queue for one.
        times.map(|line| line.split(' ').take(2).flat_map(str::parse::<u64>).sum::<u64>()).sum()
    };
    let before = busy();
    tokio::time::sleep(Duration::from_millis(20)).await;
    busy().saturating_sub(before) < 2_000_000
}

impl Shortage {
    fn words(self) -> &'static str {
        match self {
            Self::DaemonsDescriptors | Self::ShimsDescriptors => "too many open files",
            Self::Pages | Self::Inodes => "no space left on device",
            Self::Pids => "resource temporarily unavailable",
        }
    }

    /// Whether the call must succeed all the same, since the kubelet needs it to evict.
    fn spares(self, call: Call) -> bool {
        let evicts = matches!(call, Call::Stats | Call::Stop | Call::Remove | Call::RemoveImage);
        match self {
            Self::DaemonsDescriptors => false,
            // CNI's DEL is a process.
            Self::Pids => evicts,
            _ => evicts || matches!(call, Call::StopPod | Call::RemovePod),
        }
    }

    fn begin(self, daemon: i32, shim: Option<i32>, free: u64) {
        let state = rustix::fs::statvfs("/run").unwrap();
        match self {
            Self::DaemonsDescriptors => leave_descriptors(daemon, free),
            Self::ShimsDescriptors => {
                shim.into_iter().for_each(|shim| leave_descriptors(shim, free))
            }
            Self::Pages => {
                resize_state(&format!("nr_blocks={}", state.f_blocks - state.f_bfree + free))
            }
            Self::Inodes => {
                resize_state(&format!("nr_inodes={}", state.f_files - state.f_ffree + free))
            }
            Self::Pids => limit_pids(|current| (current + free).to_string()),
        }
    }

    fn end(self, daemon: i32) {
        match self {
            // A shim that was started meanwhile has inherited the daemon's limit.
            Self::DaemonsDescriptors | Self::ShimsDescriptors => {
                let ours = |one: &process::Process| one.pid == daemon || one.parent == daemon;
                process::all()
                    .into_iter()
                    .filter(ours)
                    .for_each(|one| limit_descriptors(one.pid, None));
            }
            Self::Pages | Self::Inodes => resize_state("size=256m,nr_inodes=100000"),
            Self::Pids => limit_pids(|_| "max".into()),
        }
    }
}

/// The limit is on a descriptor's number, and those in use have gaps between them.
fn leave_descriptors(pid: i32, free: u64) {
    let is_free = |number: &u64| std::fs::read_link(format!("/proc/{pid}/fd/{number}")).is_err();
    limit_descriptors(pid, (0..).filter(is_free).nth(free as usize));
}

pub fn limit_descriptors(pid: i32, limit: Option<u64>) {
    let limits = std::fs::read_to_string(format!("/proc/{pid}/limits")).unwrap_or_default();
    let line = limits.lines().find_map(|line| line.strip_prefix("Max open files"));
    let Some(maximum) = line.map(|line| line.split_whitespace().nth(1).unwrap().parse().ok())
    else {
        return;
    };
    match prlimit(
        Pid::from_raw(pid),
        Resource::Nofile,
        Rlimit { current: limit.or(maximum), maximum },
    ) {
        Ok(_) | Err(rustix::io::Errno::SRCH) => {}
        Err(error) => panic!("limit process {pid}: {error}"),
    }
}

fn resize_state(options: &str) {
    mount_remount("/run", MountFlags::empty(), options).unwrap();
}

/// In every cgroup of the node but the harness's.
fn limit_pids(limit: impl Fn(u64) -> String) {
    let all = glob::glob("/sys/fs/cgroup/*/pids.max").unwrap().flatten();
    for file in all.filter(|file| !file.starts_with("/sys/fs/cgroup/harness")) {
        let Ok(current) = std::fs::read_to_string(file.with_file_name("pids.current")) else {
            continue;
        };
        davit_linux::error::found(std::fs::write(file, limit(current.trim().parse().unwrap())))
            .unwrap();
    }
}
