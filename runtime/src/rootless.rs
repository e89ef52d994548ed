//! Running for a user who is not the host's root.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::process::{getegid, geteuid};

use crate::plan::namespaces::{IdMaps, ranges};
use crate::procfs::Proc;

/// True also for root in a user namespace, which is how Podman calls a runtime.
pub fn is_rootless() -> bool {
    /// The inode of the host's user namespace, which the kernel fixes.
    const INITIAL: u64 = 0xEFFF_FFFD;
    !geteuid().is_root()
        || rustix::fs::stat("/proc/self/ns/user").is_ok_and(|namespace| namespace.st_ino != INITIAL)
}

pub fn runtime_dir() -> Option<PathBuf> {
    std::env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from).filter(|dir| dir.is_absolute())
}

/// Gives a process's new user namespace its mappings. A user may map only their own ids; for any
/// others, the setuid helpers check `/etc/subuid` and `/etc/subgid`.
pub fn map_ids(proc: &Proc, pid: i32, maps: &IdMaps) -> Result<()> {
    for (kind, map, own) in
        [("uid", &maps.uids, geteuid().as_raw()), ("gid", &maps.gids, getegid().as_raw())]
    {
        let only_own = ranges(map).all(|[_, outside, length]| (outside, length) == (own, 1));
        if !geteuid().is_root() && !only_own {
            let helper = format!("new{kind}map");
            let output = Command::new(&helper)
                .arg(pid.to_string())
                .args(map.split_whitespace())
                .output()
                .with_context(|| format!("run {helper}"))?;
            ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
            continue;
        }
        if !geteuid().is_root() && kind == "gid" {
            // The kernel's condition: dropping a group must not lift what that group is denied.
            proc.write(&format!("{pid}/setgroups"), "deny")?;
        }
        proc.write(&format!("{pid}/{kind}_map"), map)?;
    }
    Ok(())
}
