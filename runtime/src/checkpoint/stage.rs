//! The directory that CRIU restores from: links to the images of processes, and a few images of
//! our own in place of those that describe a container.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nix::sched::CloneFlags;
use prost::Message;

use super::image::Kind;
use super::records::{Ids, Inventory, PidNamespace};
use super::{Checkpoint, SHARED_PIDS};
use crate::criu::rpc;

/// The images that describe only processes and what they hold, without their numbers.
#[rustfmt::skip]
const OF_PROCESSES: [&str; 23] = [
    "pstree", "core", "ids", "mm", "fs", "fdinfo", "pagemap", "pagemap-shmem", "pages", "seccomp",
    "pipes-data", "fifo-data", "sk-queues", "tcp-stream", "memfd", "tty-info", "tty-data",
    "filelocks", "ipcns-shm", "ipcns-msg", "ipcns-sem", "cpuinfo", "pidfd",
];

/// The images that are written anew or read only by the runtime, and those for which `config.json`
/// stands in.
#[rustfmt::skip]
const WITHHELD: [&str; 26] = [
    "inventory", "files", "remap-fpath", "ghost-file", "mountpoints", "tmpfs-dev", "pidns",
    "timens", "netns", "ipcns-var", "utsns", "userns", "cgroup", "apparmor", "binfmt-misc",
    "autofs", "netdev", "ifaddr", "route", "route6", "rule", "iptables", "ip6tables", "nftables",
    "netns-ct", "netns-exp",
];

/// The container's namespaces that are not the host's.
#[derive(Clone, Copy)]
pub struct Namespaces {
    pub new: CloneFlags,
    pub joined: CloneFlags,
}

impl Namespaces {
    pub fn has(self, kind: CloneFlags) -> bool {
        (self.new | self.joined).contains(kind)
    }
}

impl Checkpoint {
    /// Fills the empty directory `dir`.
    pub fn stage(&self, dir: &Path, namespaces: Namespaces, confined: bool) -> Result<()> {
        self.check_first_pid(namespaces)?;
        // CRIU follows these links from inside the container, where an absolute one would lead.
        let up: PathBuf = std::fs::canonicalize(dir)?.iter().skip(1).map(|_| "..").collect();
        let images = up.join(self.images.path.strip_prefix("/")?);
        let link = |name: &str, staged: &str| {
            std::os::unix::fs::symlink(images.join(name), dir.join(staged))
                .with_context(|| format!("stage {name}"))
        };
        self.images
            .names
            .iter()
            .filter(|name| is_shown(name))
            .try_for_each(|name| link(name, name))?;
        // The processes get a time namespace even if they had none, so that their clocks go on.
        let had_none = self.inventory.outside.as_ref().is_none_or(|ids| ids.time == self.ids.time);
        let clocks = format!("timens-{}.img", self.ids.time);
        link(if had_none { "timens-0.img" } else { &clocks }, &clocks)?;

        let write = |name: &str, kind: Kind, records: Vec<Vec<u8>>| {
            std::fs::write(dir.join(name), kind.encode(records)?)
                .with_context(|| format!("stage {name}"))
        };
        let inventory = self.new_inventory(namespaces, confined);
        write("inventory.img", Kind::Inventory, vec![inventory.encode_to_vec()])?;
        write("files.img", Kind::Files, self.files.encoded.clone())?;
        let remaps = self.files.of_dead_processes.iter().map(Message::encode_to_vec);
        write("remap-fpath.img", Kind::Remaps, remaps.collect())?;

        let shared = namespaces.joined.contains(CloneFlags::CLONE_NEWPID);
        let pids = PidNamespace { external: shared.then(|| SHARED_PIDS.into()) };
        write(
            &format!("pidns-{}.img", self.ids.pid),
            Kind::PidNamespace,
            vec![pids.encode_to_vec()],
        )
    }

    /// A process keeps its pid, and 1 belongs to whoever came first.
    fn check_first_pid(&self, namespaces: Namespaces) -> Result<()> {
        let had_own = self.processes.first().is_some_and(|first| first.pid == 1);
        match (had_own, namespaces.new.contains(CloneFlags::CLONE_NEWPID)) {
            (true, false) => bail!("it had a PID namespace of its own, and config.json makes none"),
            (false, true) => bail!("it shared a PID namespace, and config.json makes a new one"),
            _ => Ok(()),
        }
    }

    /// CRIU makes, or is handed, each namespace whose number differs from the one outside. It calls
    /// the runtime in only if there is such a namespace, and for time there always is.
    fn new_inventory(&self, namespaces: Namespaces, confined: bool) -> Inventory {
        let outside = |inside: u32, kind| if namespaces.has(kind) { !inside } else { inside };
        let outside = Some(Ids {
            files: !self.ids.files,
            time: !self.ids.time,
            pid: outside(self.ids.pid, CloneFlags::CLONE_NEWPID),

            ipc: outside(self.ids.ipc, CloneFlags::CLONE_NEWIPC),
            ..self.ids.clone()
        });
        let inventory = Inventory { outside, ns_per_id: true, ..self.inventory.clone() };
        if !confined {
            return inventory;
        }
        // These would choose what CRIU loads, and what it says to the firewall.
        let (plugins, network_lock) = (Some(Vec::new()), Some(rpc::NO_NETWORK_LOCK));
        Inventory { plugins, network_lock, run_id: None, ..inventory }
    }

    /// Refuses what could lead CRIU out of the directory, or to restore what nobody has checked.
    pub(super) fn check_names(&self) -> Result<()> {
        for name in &self.images.names {
            let is_file = self.images.path.join(name).symlink_metadata()?.is_file();
            ensure!(is_file && name != "parent", "{name:?} is not a plain image");
            let known = |kind| OF_PROCESSES.contains(&kind) || WITHHELD.contains(&kind);
            ensure!(kind_of(name).is_none_or(known), "{name:?} is of a kind that is not allowed");
        }
        Ok(())
    }
}

fn is_shown(name: &str) -> bool {
    kind_of(name).map_or(name == "parent", |kind| !WITHHELD.contains(&kind))
}

/// An image's name without its number and ending. Logs and the like have none.
fn kind_of(name: &str) -> Option<&str> {
    let stem = name.strip_suffix(".img")?.trim_end_matches(".tar.gz");
    Some(match stem.rsplit_once('-') {
        Some((kind, number)) if number.chars().all(|c| c.is_ascii_hexdigit()) => kind,
        _ => stem,
    })
}
