//! Making the bundle's mounts. Each is built detached, given its flags, and only then put on a
//! target that was resolved once, inside the root.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use davit_linux::cgroup::Tree;
use davit_linux::error::found;
use davit_linux::mount::{self, Attributes};
use davit_rootdir::RootDir;
use nix::sched::CloneFlags;
use rustix::fs::{AtFlags, FileType, Mode, OFlags, StatxFlags};

use super::Purpose;
use crate::channel::{Channel, Request};
use crate::plan::mounts::{Mount, Source};
use crate::plan::namespaces::Namespaces;
use crate::procfs::is_procfs;

/// The files of `/proc` that may be covered, which tools such as lxcfs do to show limits.
const COVERABLE_IN_PROC: [&str; 11] = [
    "cpuinfo",
    "diskstats",
    "loadavg",
    "meminfo",
    "net/dev",
    "slabinfo",
    "stat",
    "swaps",
    "uptime",
    "sys/crypto/fips_enabled",
    "sys/kernel/ns_last_pid",
];

/// File systems whose superblock other mounts share, or that we still write to. For them,
/// read-only is a flag of the mount alone.
const VIRTUAL: [&str; 5] = ["proc", "sysfs", "mqueue", "devpts", "tmpfs"];

pub struct Mounter<'a> {
    pub root: &'a RootDir,
    pub channel: &'a Channel,
    pub privileged_parent: bool,
    pub namespaces: &'a Namespaces,
    pub user_namespace: bool,
    pub purpose: Purpose<'a>,
    pub is_labelled: bool,
}

/// Read-only tmpfs mounts, left writable so that devices and mount points can be made in them.
#[must_use]
pub struct Unfinished(Vec<OwnedFd>);

impl Unfinished {
    pub fn make_read_only(self) -> Result<()> {
        self.0
            .iter()
            .try_for_each(|tree| Attributes::READ_ONLY.apply(tree, false))
            .context("make a tmpfs read-only")
    }
}

impl Mounter<'_> {
    pub fn mount_all(&self, mounts: &[Mount]) -> Result<Unfinished> {
        let mut unfinished = Unfinished(Vec::new());
        for (index, mount) in mounts.iter().enumerate() {
            self.mount(index, mount, &mut unfinished).with_context(|| {
                let source = match &mount.source {
                    Source::Bind { path, .. } => &path.to_string_lossy(),
                    Source::Filesystem { kind, .. } => kind.as_str(),
                    Source::Cgroup => "cgroup2",
                    Source::Remount => "remount",
                };
                format!("error mounting {source:?} to rootfs at {:?}", mount.destination)
            })?;
        }
        Ok(unfinished)
    }

    fn mount(&self, index: usize, mount: &Mount, unfinished: &mut Unfinished) -> Result<()> {
        let mut attributes = mount.attributes;
        let tree = match &mount.source {
            Source::Remount => {
                return set_flags(&self.root.resolve(&mount.destination)?, attributes, mount);
            }
            Source::Bind { path, recursive } => self.bind(index, mount, path, *recursive)?,
            Source::Filesystem { kind, device, data, copy_up } => {
                self.filesystem(mount, kind, device, data, *copy_up)?
            }
            Source::Cgroup => self.cgroup_tree()?,
        };
        let is_tmpfs = matches!(&mount.source, Source::Filesystem { kind, .. } if kind == "tmpfs");
        if is_tmpfs && attributes.set & libc::MOUNT_ATTR_RDONLY != 0 {
            attributes.set &= !libc::MOUNT_ATTR_RDONLY;
            unfinished.0.push(tree.try_clone()?);
        }
        set_flags(&tree, attributes, mount)?;
        mount::attach(&tree, self.target(&mount.destination, &tree)?)?;
        // Attaching under a shared mount makes a mount shared, so this comes last.
        mount
            .propagation
            .iter()
            .try_for_each(|flags| mount::set_propagation(&tree, *flags))
            .context("set propagation")
    }

    fn bind(&self, index: usize, mount: &Mount, path: &Path, recursive: bool) -> Result<OwnedFd> {
        let source = if self.user_namespace && self.privileged_parent {
            self.channel
                .ask(&Request::Source(index), None)?
                .context("the runtime sent no source")?
        } else {
            rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?
        };
        let tree = mount::clone_tree(source, recursive)?;
        if mount.id_map.is_some() {
            self.channel.ask(&Request::MapIds(index), Some(tree.as_fd()))?;
        }
        Ok(tree)
    }

    fn filesystem(
        &self,
        mount: &Mount,
        kind: &str,
        device: &str,
        data: &[String],
        copy_up: bool,
    ) -> Result<OwnedFd> {
        let mut data: Vec<String> = data.iter().flat_map(|option| in_pieces(option)).collect();
        if mount.attributes.set & libc::MOUNT_ATTR_RDONLY != 0 && !VIRTUAL.contains(&kind) {
            data.push("ro".into());
        }
        let covered =
            if kind == "tmpfs" { found(self.root.resolve(&mount.destination))? } else { None };
        if let Some(covered) = &covered {
            // A tmpfs takes the mode of the directory that it covers, unless an option follows.
            data.insert(0, format!("mode={:o}", rustix::fs::fstat(covered)?.st_mode & 0o7777));
        }
        // In a user namespace the kernel refuses one of these that shows more than the host's does,
        // which may be read-only. So it has its flags from the start.
        let flags = if matches!(kind, "proc" | "sysfs") { mount.attributes.set } else { 0 };
        let tree = match mount::new_filesystem_with(kind, device, &data, flags) {
            Err(error)
                if error.downcast_ref() == Some(&rustix::io::Errno::INVAL)
                    && data.iter().any(|option| option.starts_with("lowerdir+=")) =>
            {
                return Err(error).context("a lowerdir of over 255 bytes, which needs Linux 6.8");
            }
            tree => tree?,
        };
        // An IPC namespace has one of these, made with it, so no option can label it.
        if self.is_labelled && kind == "mqueue" && self.namespaces.has(CloneFlags::CLONE_NEWIPC) {
            self.channel.ask(&Request::Label, Some(tree.as_fd()))?;
        }
        if let Purpose::Restore(checkpoint) = self.purpose
            && kind == "tmpfs"
            && checkpoint.fill_tmpfs(&self.mount_point(mount)?, &tree.try_clone()?.into())?
        {
            return Ok(tree);
        }
        if let Some(covered) = covered.filter(|_| copy_up) {
            davit_rootdir::copy_tree(&covered.into(), &tree.try_clone()?.into())
                .context("tmpcopyup")?;
        }
        Ok(tree)
    }

    /// Where the container's mount table will show a directory's mount, with no symlink in the way.
    fn mount_point(&self, mount: &Mount) -> Result<PathBuf> {
        let place = |fd: BorrowedFd<'_>| std::fs::read_link(davit_linux::spawn::path_of(fd));
        let point = place(self.root.ensure_dir(&mount.destination)?.as_fd())?;
        Ok(Path::new("/").join(point.strip_prefix(place(self.root.as_fd())?)?))
    }

    /// Outside a cgroup namespace, mounting cgroup2 anew would reset the options of the host's
    /// mount. A bind shows the same tree.
    fn cgroup_tree(&self) -> Result<OwnedFd> {
        if self.namespaces.has(CloneFlags::CLONE_NEWCGROUP) {
            return mount::new_filesystem("cgroup2", "cgroup", &[""; 0]);
        }
        let name =
            if self.user_namespace { davit_linux::cgroup::name_of("self")? } else { "/".into() };
        let top = Tree::find()?.path(&name)?;
        Ok(mount::clone_tree(File::open(top)?, false)?)
    }

    /// Finds or makes the mount point, and checks that it is what the bundle means.
    fn target(&self, destination: &Path, tree: &OwnedFd) -> Result<OwnedFd> {
        let is_dir = FileType::from_raw_mode(rustix::fs::fstat(tree)?.st_mode).is_dir();
        let target = if is_dir {
            self.root.ensure_dir(destination)
        } else {
            self.root.ensure_file(destination)
        };
        let target = target.context("create the mount point")?;
        refuse_root(self.root, &target)?;
        let target_is_dir = FileType::from_raw_mode(rustix::fs::fstat(&target)?.st_mode).is_dir();
        ensure!(
            is_dir == target_is_dir,
            "not a directory: a directory cannot be mounted on a file, nor a file on a directory"
        );

        if destination == Path::new("/proc") || destination == Path::new("/sys") {
            // An image that made these links could steer the masks that follow.
            let itself = self.root.open_with(destination, OFlags::PATH | OFlags::NOFOLLOW)?;
            ensure!(
                FileType::from_raw_mode(rustix::fs::fstat(itself)?.st_mode).is_dir(),
                "it must be mounted on ordinary directory"
            );
        }
        let coverable = |name: &&str| {
            destination.strip_prefix("/proc").is_ok_and(|rest| rest == Path::new(name))
        };
        if (destination == Path::new("/proc") || is_procfs(&target)?)
            && !is_procfs(tree)?
            && !COVERABLE_IN_PROC.iter().any(coverable)
        {
            bail!("it cannot be mounted because it is inside /proc");
        }
        Ok(target)
    }
}

/// The kernel takes 255 bytes of an option's value. A longer list of overlay layers goes one by
/// one, which needs Linux 6.8.
fn in_pieces(option: &str) -> Vec<String> {
    match option.strip_prefix("lowerdir=").filter(|list| list.len() > 255 && !list.contains('\\')) {
        Some(list) => list.split(':').map(|layer| format!("lowerdir+={layer}")).collect(),
        None => vec![option.into()],
    }
}

fn set_flags(tree: &OwnedFd, attributes: Attributes, mount: &Mount) -> Result<()> {
    let thorough = Attributes { clear: attributes.clear | mount.unwanted, ..attributes };
    thorough
        .apply(tree, false)
        .or_else(|_| attributes.apply(tree, false))
        .and_then(|()| mount.recursive.apply(tree, true))
        .context("set the mount's flags")
}

/// A mount on the root itself would lie hidden above the root that the container gets.
pub fn refuse_root(root: &RootDir, target: &OwnedFd) -> Result<()> {
    let identity = |fd| {
        rustix::fs::statx(fd, c"", AtFlags::EMPTY_PATH, StatxFlags::INO | StatxFlags::MNT_ID)
            .map(|s| (s.stx_mnt_id, s.stx_ino))
    };
    ensure!(
        identity(root.as_fd())? != identity(target.as_fd())?,
        "the path leads to the container's root"
    );
    Ok(())
}
