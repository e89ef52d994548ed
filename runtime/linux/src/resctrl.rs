//! Where the resctrl file system is, through which processes get their shares of the processor's
//! cache and memory bandwidth.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::mount;

/// The kernel provides this directory, empty, wherever the processor has the feature.
const USUAL: &str = "/sys/fs/resctrl";

/// Its mount point, which is also the directory of the default group.
pub fn root() -> Result<PathBuf> {
    if is_root(Path::new(USUAL)) {
        return Ok(USUAL.into());
    }
    let mounts = mount::table()?.into_iter().filter(|mount| mount.kind == "resctrl");
    let root = mounts.map(|mount| PathBuf::from(mount.point)).find(|point| is_root(point));
    root.context("the host has no resctrl file system mounted")
}

/// Every group has `schemata`, and only the topmost has `info`.
fn is_root(dir: &Path) -> bool {
    dir.join("info").is_dir() && dir.join("schemata").is_file()
}
