//! A container's files, for the operator to look at: those that it sees while it runs, or those that
//! it left.
//!
//! A view is a tree of mounts that is attached nowhere. No unmount in it, or in a copy of it, spreads
//! to a volume. But it must not keep what the host unmounts: a storage driver's container has the
//! disks of other pods in its own volumes.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use anyhow::{Context, Result};
use davit_image::Lease;
use davit_linux::mount::{self, Attributes};
use davit_proto::cri::MountPropagation;
use davit_rootdir::RootDir;
use nix::sched::CloneFlags;
use rustix::fs::{Mode, OFlags, ResolveFlags};

use super::overlay::{Layers, Overlay, UPPER, WORK};
use super::{Root, Storage};
use crate::fault::{report, require};
use crate::request::Volume;
use crate::spec::Mount;
use crate::task::{self, lock};

/// The holds on containers' files, by their directories.
#[derive(Default)]
pub struct Holds(Mutex<HashMap<PathBuf, Weak<Hold>>>);

/// Keeps a container's files past its removal. In a crash loop, the kubelet removes each container
/// as soon as the next has died.
pub struct Hold {
    storage: &'static Storage,
    dir: PathBuf,
    leases: Vec<Lease>,
    is_removed: AtomicBool,
}

impl Holds {
    fn find(&self, dir: &Path) -> Option<Arc<Hold>> {
        lock(&self.0).get(dir)?.upgrade()
    }

    pub fn has(&self, dir: &Path) -> bool {
        self.find(dir).is_some()
    }

    /// Leaves the deletion of a directory to its last holder, and returns whether it has one.
    pub(super) fn put_off_deletion(&self, dir: &Path) -> bool {
        self.find(dir).inspect(|hold| hold.is_removed.store(true, Ordering::SeqCst)).is_some()
    }
}

/// It blocks.
impl Drop for Hold {
    fn drop(&mut self) {
        lock(&self.storage.holds.0).retain(|_, hold| hold.strong_count() > 0);
        if *self.is_removed.get_mut() {
            let deleted = davit_rootdir::remove_tree(&self.dir).map_err(Into::into);
            report(&self.dir.to_string_lossy(), "delete the writable layer", deleted);
            self.leases.clear();
        }
    }
}

/// All that a process sees in this mount namespace. Blocks.
pub fn of_namespace(namespace: &File) -> Result<OwnedFd> {
    task::on_own_thread(|| {
        nix::sched::unshare(CloneFlags::CLONE_FS)?;
        nix::sched::setns(namespace, CloneFlags::CLONE_NEWNS).context("enter its mounts")?;
        let tree = mount::clone_tree(RootDir::open("/")?, true).context("copy its mounts")?;
        mount::set_propagation(&tree, libc::MS_SLAVE | libc::MS_REC)?;
        Ok(tree)
    })
}

impl Root {
    /// The caller keeps the root from being removed meanwhile. It does not block.
    pub fn hold(&self) -> Arc<Hold> {
        let (storage, dir) = (self.storage, self.dir.clone());
        let mut holds = lock(&storage.holds.0);
        holds.get(&dir).and_then(Weak::upgrade).unwrap_or_else(|| {
            let (leases, is_removed) = (lock(&self.leases).clone(), false.into());
            let hold = Arc::new(Hold { storage, dir: dir.clone(), leases, is_removed });
            holds.insert(dir, Arc::downgrade(&hold));
            hold
        })
    }

    /// What a container that does not run has left, read-only: its writable layer over these `layers`,
    /// and those of its `binds` that are still there. Also returns the places of those that are not.
    /// With a user namespace, owners are what they are to a container in that.
    pub fn remains(
        &self,
        layers: &[String],
        binds: &[Mount],
        user_namespace: Option<&Path>,
        label: Option<&str>,
    ) -> Result<(OwnedFd, Vec<PathBuf>)> {
        let (store, lease) =
            (self.storage.layout.images(), self.storage.images.restore_lease(layers));
        let is_whole = lease.gated("remains").context("its image has failed")?.is_none();
        require!(is_whole, FailedPrecondition, "its image is still arriving; try again later");
        let overlay = Overlay {
            layers: Layers::Left([vec![self.dir.join(UPPER)], lease.dirs()].concat()),
            writable: None,
            volatile: false,
            id_map: user_namespace.map(|namespace| (namespace, store.as_path())),
            label,
        };
        task::with_own_mounts(|| {
            // The hold keeps this directory, which may no longer be true of the bundle.
            let (scratch, place) = (self.dir.join(WORK), self.dir.join(WORK).join("remains"));
            let tmpfs = mount::new_filesystem("tmpfs", "remains", &[""; 0])?;
            mount::attach(tmpfs, RootDir::open(scratch)?)?;
            overlay.mount(&place)?;
            let root = RootDir::open(&place)?;
            // An image volume's mount has gone from the bundle.
            let is_shown = |one: &Mount| {
                !one.source.starts_with(&self.bundle) && bind(one, &root, user_namespace).is_ok()
            };
            let absent = binds.iter().filter(|one| !is_shown(one));
            let absent = absent.map(|one| one.destination.clone()).collect();
            let tree = mount::clone_tree(root, true)?;
            mount::set_propagation(&tree, libc::MS_PRIVATE | libc::MS_REC)?;
            Attributes::READ_ONLY.apply(&tree, true)?;
            Ok((tree, absent))
        })
    }

    /// Makes a view one of this container's volumes.
    pub fn show(&self, view: &OwnedFd, destination: &Path) -> Result<Volume> {
        let flags = rustix::fs::fstatvfs(view)?.f_flag;
        // Beneath a shared mount it would become shared, and so leave the container when it leaves
        // the host's table.
        let holder = mount::new_filesystem("tmpfs", "view", &[""; 0])?;
        mount::attach(&holder, RootDir::open(&self.bundle)?.ensure_dir("view")?)?;
        mount::set_propagation(&holder, libc::MS_PRIVATE)?;
        mount::attach(view, RootDir::from(holder).ensure_dir("root")?)?;
        Ok(Volume {
            destination: destination.into(),
            source: self.bundle.join("view/root"),
            propagation: MountPropagation::PropagationHostToContainer,
            readonly: flags.contains(rustix::fs::StatVfsMountFlags::RDONLY),
            ..Volume::default()
        })
    }
}

/// The source had no link in it when the container was made. A pod may have put one there since.
/// Mounts beneath it are left out, as to follow their ends would also let writable ones in.
fn bind(volume: &Mount, root: &RootDir, user_namespace: Option<&Path>) -> Result<()> {
    let (flags, rule) = (OFlags::PATH | OFlags::CLOEXEC, ResolveFlags::NO_SYMLINKS);
    let source = rustix::fs::openat2(rustix::fs::CWD, &volume.source, flags, Mode::empty(), rule)?;
    let tree = mount::clone_tree(source, false)?;
    if let Some(namespace) = user_namespace.filter(|_| volume.uid_mappings.is_some()) {
        mount::map_ids(&tree, File::open(namespace)?, false)?;
    }
    Ok(mount::attach(tree, root.resolve(&volume.destination)?)?)
}
