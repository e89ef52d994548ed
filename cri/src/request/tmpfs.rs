//! The annotations by which a container of `davit run` asks for a tmpfs, as the CRI cannot.

use anyhow::{Context, Result, ensure};
use davit_proto::cri::ContainerConfig;

use super::clean;
use crate::fault::{Code, WithCode};

/// With a path after it, a container's annotation that holds the options of a tmpfs there. A pod's
/// author cannot set a container's annotations, but a checkpoint's can.
pub const TMPFS: &str = "davit/tmpfs:";

/// The options of a tmpfs. Those that end with `=` take a value.
const TMPFS_OPTIONS: &str = "ro rw exec noexec suid nosuid dev nodev sync async dirsync atime \
    noatime diratime nodiratime relatime norelatime strictatime nostrictatime \
    size= mode= uid= gid= nr_inodes= nr_blocks= mpol=";

/// Other options, such as `remount` and `bind`, would reach beyond the new tmpfs.
pub fn check_tmpfs<'a>(path: &str, options: impl IntoIterator<Item = &'a str>) -> Result<()> {
    let is_beneath_root = path.starts_with('/') && clean(path).parent().is_some();
    ensure!(is_beneath_root, "the path must start with /, and cannot be the root");
    options.into_iter().try_for_each(|option| {
        let name = option.split_inclusive('=').next();
        let is_known = TMPFS_OPTIONS.split(' ').any(|known| Some(known) == name);
        let is_one = !option.contains(char::is_whitespace);
        ensure!(is_known && is_one, "{option:?} is not among {TMPFS_OPTIONS}");
        Ok(())
    })
}

pub(super) fn check_annotations(config: &ContainerConfig) -> Result<()> {
    config.annotations.iter().try_for_each(|(key, options)| {
        let Some(path) = key.strip_prefix(TMPFS) else { return Ok(()) };
        let checked = check_tmpfs(path, options.split_whitespace());
        checked.with_context(|| format!("the tmpfs at {path:?}")).code(Code::InvalidArgument)
    })
}
