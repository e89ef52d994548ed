//! `probe`, a hidden command: tries one feature that Linux 6.1 lacks, and fails if this kernel does.
//! It changes nothing, since its mounts are attached nowhere.

use std::ffi::OsString;

use anyhow::{Result, bail};
use davit_linux::mount;

use crate::fork;
use crate::plan::namespaces::IdMaps;
use crate::procfs::Proc;

pub fn probe(words: &[OsString]) -> Result<()> {
    match words {
        [name] if name == "mapped-tmpfs" => map_a_tmpfs(),
        [name] if name == "single-layers" => name_single_layers(),
        _ => bail!("unknown probe {words:?}"),
    }
}

fn map_a_tmpfs() -> Result<()> {
    let maps = IdMaps { uids: "0 0 1".into(), gids: "0 0 1".into() };
    let namespace = fork::user_namespace(&Proc::open()?, &maps)?;
    Ok(mount::map_ids(mount::new_filesystem("tmpfs", "probe", &[""; 0])?, namespace, false)?)
}

/// An older kernel may take any option, and fail only when it mounts. Every host has these two.
fn name_single_layers() -> Result<()> {
    let layers = ["lowerdir+=/dev", "lowerdir+=/etc"];
    mount::new_filesystem("overlay", "probe", &layers).map(drop)
}
