//! What this host can do, found once at start.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use davit_linux::cgroup::Tree;
use rustix::process::{Resource, Rlimit};

use crate::config::{CgroupDriver, Config};

/// For the daemon and the shims. Losing them to the OOM killer would cost more than any pod.
const OWN_OOM_SCORE: i64 = -999;

pub struct Host {
    pub boot_id: String,
    pub cgroups: Tree,
    /// The cgroup v2 controllers.
    pub controllers: Vec<String>,
    /// The capabilities that the daemon holds, and so can grant, without `CAP_`.
    pub capabilities: BTreeSet<String>,
    /// The lowest `oom_score_adj` that can be set.
    pub lowest_oom_score: i64,
    /// Containers' `RLIMIT_NOFILE`.
    pub open_files: u64,
    pub apparmor: bool,
    pub selinux: bool,
    pub swap_accounting: bool,
    pub user_namespaces: bool,
}

impl Host {
    /// Also raises the daemon's own limits, since trying is the only way to learn how far they go.
    pub fn prepare(config: &Config, root: &Path) -> Result<Self> {
        let selinux = selinux_enforces();
        ensure!(
            selinux != Some(true) || config.allow_unlabelled_containers,
            "SELinux is enforcing, and davit does not label containers: set allow_unlabelled_containers = true to run them without"
        );
        ensure!(
            config.cgroup_driver == CgroupDriver::Cgroupfs || davit_linux::systemd::is_running(),
            "the cgroup driver is systemd, but systemd is not running"
        );
        let cgroups = Tree::find()?;
        let controllers = cgroups.root()?.controllers()?;
        let missing = missing_controllers(&controllers);
        if !missing.is_empty() {
            tracing::warn!(
                ?missing,
                "cgroup v2 lacks controllers: limits that need them are refused, and weights are skipped"
            );
        }
        let held = caps::read(None, caps::CapSet::Permitted)?;
        Ok(Self {
            boot_id: read("/proc/sys/kernel/random/boot_id").context("read the boot id")?,
            capabilities: held
                .iter()
                .map(|capability| capability.to_string().replacen("CAP_", "", 1))
                .collect(),
            lowest_oom_score: protect_from_oom()?,
            open_files: raise_open_files(config.open_files_limit),
            apparmor: has_apparmor(),
            selinux: selinux.is_some(),
            // Linux 6.1 accounts for swap wherever it can swap at all.
            swap_accounting: Path::new("/proc/swaps").exists(),
            user_namespaces: read("/proc/sys/user/max_user_namespaces")
                .is_ok_and(|limit| limit != "0")
                && maps_ids(root),
            cgroups,
            controllers,
        })
    }

    pub fn has_controller(&self, name: &str) -> bool {
        self.controllers.iter().any(|controller| controller == name)
    }
}

fn read(path: &str) -> std::io::Result<String> {
    std::fs::read_to_string(path).map(|text| text.trim().to_owned())
}

/// Of those that pods' limits need.
pub fn missing_controllers(present: &[String]) -> Vec<&'static str> {
    let needed = ["cpu", "cpuset", "memory", "pids"].into_iter();
    needed.filter(|name| !present.iter().any(|controller| controller == name)).collect()
}

pub fn has_apparmor() -> bool {
    read("/sys/module/apparmor/parameters/enabled").is_ok_and(|enabled| enabled == "Y")
        && Path::new(crate::spec::apparmor::LOADED).exists()
}

/// `None` on a host without SELinux.
pub fn selinux_enforces() -> Option<bool> {
    read("/sys/fs/selinux/enforce").ok().map(|mode| mode == "1")
}

fn protect_from_oom() -> Result<i64> {
    const PATH: &str = "/proc/self/oom_score_adj";
    // Raising the score and lowering it again shows whether we may, wherever it stood.
    if std::fs::write(PATH, "-1000").is_ok() {
        std::fs::write(PATH, OWN_OOM_SCORE.to_string())?;
        return Ok(-1000);
    }
    let present = std::fs::read_to_string(PATH)?.trim().parse()?;
    tracing::warn!(
        "without CAP_SYS_RESOURCE no oom_score_adj goes below {present}, and no rlimit above the daemon's"
    );
    Ok(present)
}

fn raise_open_files(wanted: u64) -> u64 {
    let set = |limit| {
        rustix::process::setrlimit(
            Resource::Nofile,
            Rlimit { current: Some(limit), maximum: Some(limit) },
        )
    };
    let present = rustix::process::getrlimit(Resource::Nofile).maximum.unwrap_or(wanted);
    if set(wanted.max(present)).is_ok() {
        return wanted;
    }
    let _ = set(present);
    wanted.min(present)
}

/// Whether the file system that holds the images supports id-mapped mounts.
fn maps_ids(root: &Path) -> bool {
    let known = [
        libc::EXT4_SUPER_MAGIC,
        libc::XFS_SUPER_MAGIC,
        libc::BTRFS_SUPER_MAGIC,
        libc::F2FS_SUPER_MAGIC,
    ];
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let tmpfs = !["6.1.", "6.2."].iter().any(|old| release.starts_with(old));
    rustix::fs::statfs(root)
        .is_ok_and(|fs| known.contains(&fs.f_type) || (tmpfs && fs.f_type == libc::TMPFS_MAGIC))
}

/// Finds a program on PATH, or in the system directories that a service's PATH may lack.
pub fn find_program(name: &str) -> Option<std::path::PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let dirs =
        std::env::split_paths(&path).chain(["/usr/sbin", "/usr/bin", "/sbin"].map(Into::into));
    dirs.filter(|dir| dir.is_absolute()).map(|dir| dir.join(name)).find(|program| program.is_file())
}
