//! Counting what a container runtime can leave behind.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::isolation::scratch;
use crate::process::{self, shell};

/// Mounts, cgroups, processes, interfaces and address leases, each as a line of text.
pub struct Census(BTreeSet<String>);

impl Census {
    pub fn take() -> Self {
        let mut all = BTreeSet::new();
        // The directory of network namespaces is made a mount once, as `ip netns` does. A recent
        // runsc pins one empty namespace for all its sandboxes.
        let mounts = davit_linux::mount::table()
            .unwrap()
            .into_iter()
            .filter(|mount| mount.point != "/run/netns" && !mount.point.ends_with("/null-netns"));
        all.extend(mounts.map(|mount| format!("mount {}", mount.point)));
        // A pod's parent cgroup is the kubelet's to remove.
        let cgroups = entries("/sys/fs/cgroup".as_ref()).into_iter().filter(|path| path.is_dir());
        let callers = |path: &PathBuf| {
            path.ends_with("kubepods")
                || path
                    .extension()
                    .is_some_and(|kind| kind == "slice" || kind == "service" || kind == "mount")
        };
        let is_ours =
            |path: &PathBuf| path.to_string_lossy().contains("davit_pod") || !callers(path);
        all.extend(cgroups.filter(is_ours).map(|path| format!("cgroup {}", path.display())));
        // gVisor's sandbox is called `exe`, and keeps a changing pool of children that end with it.
        let processes = process::all();
        let is_pooled = |one: &&process::Process| {
            processes.iter().any(|other| other.pid == one.parent && other.name == "exe")
        };
        all.extend(
            processes
                .iter()
                .filter(|one| !is_pooled(one))
                .map(|process| format!("process {} {}", process.pid, process.name)),
        );
        all.extend(
            shell("ip -o link show type veth")
                .lines()
                .map(|line| format!("interface {}", line.split(' ').nth(1).unwrap())),
        );
        let leases = entries(&scratch().join("leases"))
            .into_iter()
            .filter_map(|path| path.file_name()?.to_str()?.parse::<std::net::IpAddr>().ok());
        all.extend(leases.map(|address| format!("address {address}")));
        all.extend(
            entries("/run/netns".as_ref()).iter().map(|path| format!("pin {}", path.display())),
        );
        Self(all)
    }

    /// What is here now and was not then.
    pub fn added(&self) -> Vec<String> {
        Self::take().0.difference(&self.0).cloned().collect()
    }

    /// The kernel frees a namespace's interfaces, and init reaps orphans, a moment later.
    pub async fn assert_nothing_added(&self) {
        self.assert_nothing_added_but(0).await;
    }

    /// As [`Self::assert_nothing_added`], but for a daemon that has been restarted.
    pub async fn assert_nothing_added_but(&self, pid: i32) {
        let daemon = format!("process {pid} ");
        let added = || -> Vec<_> {
            self.added().into_iter().filter(|line| !line.starts_with(&daemon)).collect()
        };
        let deadline = Instant::now() + Duration::from_secs(20);
        while !added().is_empty() {
            assert!(Instant::now() < deadline, "left behind: {:?}", added());
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
}

/// Everything beneath a directory.
pub fn entries(dir: &Path) -> Vec<PathBuf> {
    let mut all = Vec::new();
    for entry in std::fs::read_dir(dir).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            all.extend(entries(&entry.path()));
        }
        all.push(entry.path());
    }
    all
}
