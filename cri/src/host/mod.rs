//! What this host can do, found once at start, and the things of its own that a container can get.

pub mod apparmor;
pub mod devices;
pub mod kernel;
pub mod rlimits;
pub mod seccomp;
pub mod selinux;
pub mod trial;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use davit_linux::cgroup::Tree;

use self::rlimits::Rlimit;
use self::selinux::Selinux;
use crate::config::{CgroupDriver, Config};
use crate::fault::{Code, WithCode};

/// For the daemon and the shims. Losing them to the OOM killer would cost more than any pod.
const OWN_OOM_SCORE: i64 = -999;

#[derive(Default)]
pub struct Host {
    pub boot_id: String,
    /// As Rust names it.
    pub architecture: &'static str,
    /// The cgroup v2 controllers.
    pub controllers: Vec<String>,
    /// What the cgroup v2 tree is mounted with, such as `nsdelegate`.
    pub cgroup_options: Vec<String>,
    /// The capabilities that the daemon holds, and so can grant, without `CAP_`.
    pub capabilities: BTreeSet<String>,
    /// The lowest `oom_score_adj` that can be set.
    pub lowest_oom_score: i64,
    /// What containers start with.
    pub rlimits: Vec<Rlimit>,
    pub apparmor: bool,
    pub selinux: Selinux,
    pub swap_accounting: bool,
    pub user_namespaces: bool,
}

impl Host {
    /// Also raises the daemon's own limits, since trying is the only way to learn how far they go.
    pub fn prepare(config: &Config, root: &Path) -> Result<Self> {
        ensure!(
            config.cgroup_driver == CgroupDriver::Cgroupfs || davit_linux::systemd::is_running(),
            "the cgroup driver is systemd, but systemd is not running"
        );
        let controllers = controllers()?;
        let missing = missing_controllers(&controllers);
        if !missing.is_empty() {
            tracing::warn!(
                ?missing,
                "cgroup v2 lacks controllers: limits that need them are refused, and weights are skipped"
            );
        }
        let held = caps::read(None, caps::CapSet::Permitted)?;
        Ok(Self {
            boot_id: davit_linux::clock::boot_id().context("read the boot id")?,
            capabilities: held
                .iter()
                .map(|capability| capability.to_string().replacen("CAP_", "", 1))
                .collect(),
            lowest_oom_score: protect_from_oom()?,
            rlimits: rlimits::settle(config, held.contains(&caps::Capability::CAP_SYS_RESOURCE))?,
            apparmor: has_apparmor(),
            selinux: Selinux::find(config)?,
            // Linux 6.1 accounts for swap wherever it can swap at all.
            swap_accounting: Path::new("/proc/swaps").exists(),
            user_namespaces: read("/proc/sys/user/max_user_namespaces")
                .is_ok_and(|limit| limit != "0")
                && maps_ids(root),
            architecture: std::env::consts::ARCH,
            controllers,
            cgroup_options: cgroup_options()?,
        })
    }

    pub fn has_controller(&self, name: &str) -> bool {
        self.controllers.iter().any(|controller| controller == name)
    }
}

fn read(path: &str) -> std::io::Result<String> {
    std::fs::read_to_string(path).map(|text| text.trim().to_owned())
}

pub fn controllers() -> Result<Vec<String>> {
    Tree::find()?.root()?.controllers()
}

fn cgroup_options() -> Result<Vec<String>> {
    let tree = davit_linux::mount::table()?.into_iter().find(|mount| mount.kind == "cgroup2");
    let all = tree.iter().flat_map(|tree| tree.options.split(','));
    Ok(all.filter(|option| !["rw", "ro", "seclabel"].contains(option)).map(String::from).collect())
}

/// Of those that pods' limits need.
pub fn missing_controllers(present: &[String]) -> Vec<&'static str> {
    let needed = ["cpu", "cpuset", "memory", "pids"].into_iter();
    needed.filter(|name| !present.iter().any(|controller| controller == name)).collect()
}

/// Blocks.
pub fn require_rdt() -> Result<()> {
    let root = davit_linux::resctrl::root().context("cannot apply intelRdt");
    root.map(drop).code(Code::FailedPrecondition)
}

pub fn has_apparmor() -> bool {
    read("/sys/module/apparmor/parameters/enabled").is_ok_and(|enabled| enabled == "Y")
        && Path::new(apparmor::LOADED).exists()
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

/// Whether the file system that holds the images supports id-mapped mounts.
fn maps_ids(root: &Path) -> bool {
    let known = [
        libc::EXT4_SUPER_MAGIC,
        libc::XFS_SUPER_MAGIC,
        libc::BTRFS_SUPER_MAGIC,
        libc::F2FS_SUPER_MAGIC,
    ];
    rustix::fs::statfs(root).is_ok_and(|fs| {
        known.contains(&fs.f_type)
            || (fs.f_type == libc::TMPFS_MAGIC && kernel::MAPPED_TMPFS.probe().is_ok())
    })
}

/// The node's own hostname.
pub fn name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

pub fn shim_path() -> Result<PathBuf> {
    companion("davit-shim")
}

pub fn runtime_path() -> Result<PathBuf> {
    companion("davit-runtime")
}

/// One of davit's other two programs: beside this one, or else on PATH.
fn companion(name: &str) -> Result<PathBuf> {
    let beside = std::env::current_exe()
        .ok()
        .map(|own| own.with_file_name(name))
        .filter(|path| path.is_file());
    beside
        .or_else(|| davit_linux::spawn::find_program(name))
        .with_context(|| format!("{name} is neither beside davit nor on PATH"))
}
