//! The container's root: cutting it off from the host's mounts, restricting it, and entering it.

use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use davit_linux::mount::{self, Attributes};
use davit_linux::selinux;
use davit_rootdir::RootDir;
use rustix::fs::FileType;
use rustix::io::Errno;
use rustix::mount::{MountPropagationFlags as Propagation, UnmountFlags};

use super::devices;
use crate::plan;

pub struct Root<'a> {
    plan: &'a plan::Root,
    /// Whether the mount namespace is the container's own.
    private: bool,
    pub dir: RootDir,
}

impl<'a> Root<'a> {
    /// Makes the root a mount of its own, from which nothing propagates back to the host.
    pub fn isolate(plan: &'a plan::Root, private: bool) -> Result<Self> {
        if private {
            let propagation = plan.propagation.unwrap_or(libc::MS_SLAVE | libc::MS_REC);
            // The root and the sources have yet to be bound. Only the new root becomes unbindable.
            let propagation = match propagation & libc::MS_UNBINDABLE {
                0 => propagation,
                _ => libc::MS_PRIVATE | libc::MS_REC,
            };
            mount::set_propagation(RootDir::open("/")?, propagation)
                .context("set the propagation of /")?;
            if propagation != libc::MS_SLAVE | libc::MS_REC {
                unshare_parent_mount(&plan.path)?;
            }
        }
        let bind = || {
            let source = RootDir::open(&plan.path)?;
            let tree = mount::clone_tree(&source, true)?;
            if private {
                // Mounts inside the root may still be peers of the host's.
                mount::set_propagation(&tree, libc::MS_SLAVE | libc::MS_REC)?;
            }
            mount::attach(&tree, &source).map(|()| tree.into())
        };
        let dir = bind().with_context(|| format!("bind the root {}", plan.path.display()))?;
        Ok(Self { plan, private, dir })
    }

    /// Applies the read-only root, the read-only paths and the masks.
    pub fn restrict(&self) -> Result<()> {
        for path in &self.plan.read_only_paths {
            self.make_read_only(path).with_context(|| format!("make {path:?} read-only"))?;
        }
        let mut empty = None;
        for path in &self.plan.masked_paths {
            self.mask(path, &mut empty).with_context(|| format!("mask {path:?}"))?;
        }
        if self.plan.read_only {
            Attributes::READ_ONLY.apply(&self.dir, false).context("make the root read-only")?;
        }
        Ok(())
    }

    fn existing(&self, path: &Path) -> Result<Option<OwnedFd>> {
        use std::io::ErrorKind::{NotADirectory, NotFound};
        let target = match self.dir.resolve(path) {
            Err(error) if matches!(error.kind(), NotFound | NotADirectory) => return Ok(None),
            result => result?,
        };
        super::mounts::refuse_root(&self.dir, &target)?;
        Ok(Some(target))
    }

    fn make_read_only(&self, path: &Path) -> Result<()> {
        let Some(target) = self.existing(path)? else { return Ok(()) };
        let tree = mount::clone_tree(&target, true)?;
        Attributes::READ_ONLY.apply(&tree, false)?;
        Ok(mount::attach(&tree, &target)?)
    }

    /// Covers a file with the host's `/dev/null`, and a directory with `empty`, made on first use.
    fn mask(&self, path: &Path, empty: &mut Option<OwnedFd>) -> Result<()> {
        let Some(target) = self.existing(path)? else { return Ok(()) };
        let is_dir = FileType::from_raw_mode(rustix::fs::fstat(&target)?.st_mode).is_dir();
        let cover = match (is_dir, &empty) {
            (false, _) => mount::clone_tree(devices::host_null()?, false)?,
            (true, Some(empty)) => mount::clone_tree(empty, false)?,
            (true, None) => {
                let label = self.plan.label.as_deref().map(selinux::mount_option);
                let options = ["ro", "size=4k", "nr_inodes=1"].into_iter().chain(label.as_deref());
                mount::new_filesystem("tmpfs", "tmpfs", &Vec::from_iter(options))?
            }
        };
        // Writes still reach a device on a read-only mount, but chmod does not.
        Attributes::READ_ONLY.apply(&cover, false)?;
        mount::attach(&cover, &target)?;
        if is_dir {
            empty.get_or_insert(cover);
        }
        Ok(())
    }

    /// Makes it this process's root, with the host's gone from the namespace.
    pub fn enter(self, no_pivot: bool) -> Result<()> {
        if self.private && !no_pivot {
            pivot(&self.dir).context("pivot_root")?;
        } else {
            rustix::process::fchdir(&self.dir)?;
            if self.private {
                self.hide_host_kernel_filesystems()?;
                rustix::mount::mount_move(".", "/").context("move the root to /")?;
            }
            rustix::process::chroot(".").context("chroot")?;
        }
        let Some(flags) = self.plan.propagation.filter(|_| self.private) else { return Ok(()) };
        if flags & libc::MS_SHARED != 0 {
            // It starts a peer group of its own, and stops following the host's.
            mount::set_propagation(&self.dir, libc::MS_PRIVATE).context("set rootfsPropagation")?;
        }
        if flags & libc::MS_PRIVATE == 0 {
            mount::set_propagation(&self.dir, flags).context("set rootfsPropagation")?;
        }
        Ok(())
    }

    /// Without a pivot the host's mounts stay in the namespace, and while an unmasked `/proc` or
    /// `/sys` is among them, the kernel lets a user namespace mount a fresh one.
    fn hide_host_kernel_filesystems(&self) -> Result<()> {
        let root = std::fs::canonicalize(&self.plan.path)?;
        let mut mounts = mount::table()?;
        mounts.retain(|m| {
            matches!(m.kind.as_str(), "proc" | "sysfs") && !Path::new(&m.point).starts_with(&root)
        });
        rustix::mount::mount_change("/", Propagation::DOWNSTREAM | Propagation::REC)?;
        for point in mounts.iter().map(|mount| Path::new(&mount.point)) {
            // A user namespace may not unmount what it inherited, but it may cover it.
            match rustix::mount::unmount(point, UnmountFlags::DETACH) {
                Ok(()) | Err(Errno::NOENT) => {}
                Err(_) => mount::attach(
                    mount::new_filesystem("tmpfs", "tmpfs", &["ro"])?,
                    RootDir::open(point)?,
                )?,
            }
        }
        Ok(())
    }
}

/// Stacks the old root on the new one and detaches it, which needs no directory to put it in.
pub fn pivot(root: &RootDir) -> Result<()> {
    rustix::process::fchdir(root)?;
    let old = RootDir::open("/")?;
    rustix::process::pivot_root(".", ".")?;
    // Otherwise the unmount would spread to the host's peers of these mounts.
    mount::set_propagation(&old, libc::MS_SLAVE | libc::MS_REC)?;
    rustix::mount::unmount(".", UnmountFlags::DETACH)?;
    Ok(rustix::process::chdir("/")?)
}

/// `pivot_root` refuses a root under a shared mount, and binding it there would reach the host.
fn unshare_parent_mount(root: &Path) -> Result<()> {
    let root =
        std::fs::canonicalize(root).with_context(|| format!("find the root {}", root.display()))?;
    let changed = root
        .ancestors()
        .any(|dir| rustix::mount::mount_change(dir, Propagation::DOWNSTREAM).is_ok());
    ensure!(changed, "cannot find the mount that holds {}", root.display());
    Ok(())
}
