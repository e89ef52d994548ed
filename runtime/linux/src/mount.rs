//! Mounts made, changed and attached by descriptor.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags};
use rustix::mount::{OpenTreeFlags, UnmountFlags};

/// A change to a mount's `MOUNT_ATTR_*` flags.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Attributes {
    /// Flags to turn on.
    pub set: u64,
    /// Flags to turn off first.
    pub clear: u64,
}

impl Attributes {
    /// Makes a mount read-only.
    pub const READ_ONLY: Self = Self { set: libc::MOUNT_ATTR_RDONLY, clear: 0 };

    /// Changes the mount, and with `recursive` all mounts beneath it.
    pub fn apply(self, mount: impl AsFd, recursive: bool) -> io::Result<()> {
        if self == Self::default() {
            return Ok(());
        }
        set_attributes(mount.as_fd(), recursive, [self.set, self.clear, 0, 0])
    }
}

/// Sets a mount's propagation to `MS_PRIVATE`, `MS_SLAVE`, `MS_SHARED` or `MS_UNBINDABLE`,
/// each perhaps with `MS_REC`.
pub fn set_propagation(mount: impl AsFd, flags: u64) -> io::Result<()> {
    set_attributes(mount.as_fd(), flags & libc::MS_REC != 0, [0, 0, flags & !libc::MS_REC, 0])
}

/// Moves this thread into a new mount namespace, from which no mount reaches the old one.
pub fn leave_shared_namespace() -> io::Result<()> {
    use mount::MountPropagationFlags as Propagation;
    nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNS)?;
    Ok(mount::mount_change("/", Propagation::DOWNSTREAM | Propagation::REC)?)
}

/// Makes a detached mount show its files' owners through a user namespace's mapping.
pub fn map_ids(mount: impl AsFd, user_namespace: impl AsFd, recursive: bool) -> io::Result<()> {
    let namespace = u64::from(user_namespace.as_fd().as_raw_fd().unsigned_abs());
    set_attributes(mount.as_fd(), recursive, [libc::MOUNT_ATTR_IDMAP, 0, 0, namespace])
}

#[allow(unsafe_code)]
fn set_attributes(mount: BorrowedFd<'_>, recursive: bool, fields: [u64; 4]) -> io::Result<()> {
    let flags = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
    let (fd, path) = (mount.as_raw_fd(), c"".as_ptr());
    // SAFETY: `struct mount_attr` is these four integers, and the kernel only reads it and `path`.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            fd,
            path,
            flags,
            &raw const fields,
            size_of_val(&fields),
        )
    };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// A detached bind mount of `source`.
pub fn clone_tree(source: impl AsFd, recursive: bool) -> io::Result<OwnedFd> {
    let mut flags = OpenTreeFlags::OPEN_TREE_CLONE
        | OpenTreeFlags::OPEN_TREE_CLOEXEC
        | OpenTreeFlags::AT_EMPTY_PATH;
    flags.set(OpenTreeFlags::AT_RECURSIVE, recursive);
    Ok(mount::open_tree(source, c"", flags)?)
}

/// A detached mount of a new file system. Options are `key` or `key=value`.
pub fn new_filesystem(kind: &str, source: &str, options: &[impl AsRef<str>]) -> Result<OwnedFd> {
    new_filesystem_with(kind, source, options, 0)
}

/// As [`new_filesystem`], with these `MOUNT_ATTR_*` flags.
pub fn new_filesystem_with(
    kind: &str,
    source: &str,
    options: &[impl AsRef<str>],
    flags: u64,
) -> Result<OwnedFd> {
    let flags = MountAttrFlags::from_bits_retain(flags.try_into()?);
    let context = mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    mount::fsconfig_set_string(&context, "source", source)?;
    for option in options.iter().map(AsRef::as_ref) {
        match option.split_once('=') {
            Some((key, value)) => {
                mount::fsconfig_set_string(&context, key, value.trim_matches('"'))
            }
            None => mount::fsconfig_set_flag(&context, option),
        }
        .with_context(|| format!("option {option:?}"))?;
    }
    mount::fsconfig_create(&context)?;
    Ok(mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, flags)?)
}

/// Puts a detached mount on top of `target`.
pub fn attach(mount: impl AsFd, target: impl AsFd) -> io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(mount::move_mount(mount, c"", target, c"", flags)?)
}

/// Takes whatever is mounted at `path` out of the mount table. Having nothing there is fine.
pub fn detach(path: &Path) -> Result<()> {
    loop {
        match mount::unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW) {
            Ok(()) => {}
            Err(Errno::INVAL | Errno::NOENT) => return Ok(()),
            Err(error) => return Err(error).with_context(|| format!("unmount {}", path.display())),
        }
    }
}

/// Whether something is mounted at `path`, of which the last part is not followed.
pub fn is_mount_point(dir: impl AsFd, path: &Path) -> io::Result<bool> {
    use rustix::fs::{AtFlags, StatxAttributes, StatxFlags, statx};
    let facts = statx(dir, path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty())?;
    Ok(facts.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

/// A line of `/proc/self/mountinfo`.
#[derive(Debug, PartialEq, Eq)]
pub struct Entry {
    /// The id that `statx` also reports.
    pub id: u64,
    /// The `st_dev` of its file system.
    pub device: u64,
    /// Where it is mounted.
    pub point: String,
    /// The file system's type.
    pub kind: String,
    /// Whether mounts made under it spread to its peers.
    pub shared: bool,
    /// Whether it receives mounts from elsewhere.
    pub slave: bool,
    /// Those of the file system, which all of its mounts share, separated by commas.
    pub options: String,
}

/// This process's mount table.
pub fn table() -> Result<Vec<Entry>> {
    table_of("self")
}

/// The mount table of a process, which is a pid or `self`.
pub fn table_of(process: impl std::fmt::Display) -> Result<Vec<Entry>> {
    let path = format!("/proc/{process}/mountinfo");
    let text = std::fs::read(&path).with_context(|| format!("read {path}"))?;
    Ok(String::from_utf8_lossy(&text).lines().filter_map(entry).collect())
}

fn entry(line: &str) -> Option<Entry> {
    let (mount, filesystem) = line.split_once(" - ")?;
    let fields: Vec<&str> = mount.split(' ').collect();
    let tagged = |tag| fields.iter().skip(6).any(|field| field.starts_with(tag));
    let escapes = [("\\040", " "), ("\\011", "\t"), ("\\012", "\n"), ("\\134", "\\")];
    let point = (*fields.get(4)?).to_owned();
    let (major, minor) = fields.get(2)?.split_once(':')?;
    Some(Entry {
        id: fields.first()?.parse().ok()?,
        device: rustix::fs::makedev(major.parse().ok()?, minor.parse().ok()?),
        point: escapes.iter().fold(point, |point, (code, text)| point.replace(code, text)),
        kind: filesystem.split(' ').next()?.to_owned(),
        shared: tagged("shared:"),
        slave: tagged("master:"),
        options: filesystem.rsplit(' ').next()?.to_owned(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_line_gives_its_point_and_propagation() {
        let parsed = entry(r"36 35 98:0 / /a\040-\040b rw master:1 - ext4 /dev/root rw").unwrap();
        let (point, kind, options) = ("/a - b".into(), "ext4".into(), "rw".into());
        let device = rustix::fs::makedev(98, 0);
        assert_eq!(
            parsed,
            Entry { id: 36, device, point, kind, shared: false, slave: true, options }
        );
    }
}
