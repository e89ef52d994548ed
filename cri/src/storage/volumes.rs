//! The sources of a container's volumes: host paths, images, and an image's own `VOLUME`s.

use std::collections::{HashMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use davit_linux::error::found;
use davit_linux::mount;
use davit_proto::cri::MountPropagation;
use davit_rootdir::RootDir;
use rustix::fs::{AtFlags, FileType, OFlags, StatVfsMountFlags, StatxFlags};

use super::quota::Project;
use super::{Owner, Root, relabel};
use crate::config::CONTAINERDS_SOCKET;
use crate::fault::{fault, require};
use crate::request::{ImageVolume, Volume, clean};

/// The start of the names of an image's `VOLUME`s, in the container's directory.
pub const ANONYMOUS: &str = "volume-";

impl Root {
    /// Returns the requested volumes and the declared ones, each with a real path on the host.
    pub(super) fn prepare_volumes(
        &self,
        requested: &[Volume],
        declared: &[String],
        root: &RootDir,
        owner: &Owner,
        project: Option<Project>,
    ) -> Result<Vec<Volume>> {
        let (mut volumes, mut mounts) = (requested.to_vec(), HashMap::new());
        for (index, volume) in volumes.iter_mut().enumerate() {
            volume.source = match &volume.image {
                Some(image) => self.image(image, index, owner).context(ImageVolume::FAILED)?,
                None => host_path(volume, &mut mounts)
                    .and_then(|real| self.relabel(volume, &real, owner).map(|()| real))
                    .with_context(|| format!("the volume at {:?}", volume.destination))?,
            };
            // The runtime would make writable what the host has mounted read-only.
            let fs = rustix::fs::statvfs(&volume.source)
                .with_context(|| format!("the file system of {:?}", volume.source))?;
            volume.readonly |= fs.f_flag.contains(StatVfsMountFlags::RDONLY);
        }
        let mut taken: HashSet<_> = volumes.iter().map(|one| one.destination.clone()).collect();
        for (index, destination) in declared.iter().map(|path| clean(path)).enumerate() {
            if destination != *"/" && taken.insert(destination.clone()) {
                let source = self.anonymous(root, &destination, index, owner, project);
                let source =
                    source.with_context(|| format!("the image's VOLUME {destination:?}"))?;
                volumes.push(Volume { destination, source, ..Volume::default() });
            }
        }
        Ok(volumes)
    }

    fn relabel(&self, volume: &Volume, real: &Path, owner: &Owner) -> Result<()> {
        let label = owner.label.as_deref().filter(|_| volume.relabel && owner.relabels);
        let Some(label) = label else { return Ok(()) };
        relabel::check(&volume.source, real, self.storage.layout)?;
        self.trace.step_here("relabel a volume", || relabel::relabel(real, label))
    }

    fn image(&self, volume: &ImageVolume, index: usize, owner: &Owner) -> Result<PathBuf> {
        let ImageVolume { name, sub_path, .. } = volume;
        let (_, layers) =
            self.lease(name)?.ok_or_else(|| fault!(NotFound, "image {name:?} not found"))?;
        let whole = self.bundle.join(format!("image-{index}"));
        self.mount(layers, None, owner, &whole)?;
        if sub_path.is_empty() {
            return Ok(whole);
        }
        // Bound by descriptor, so that the runtime has none of the image's symlinks to follow.
        let part = RootDir::open(&whole)?.resolve(sub_path).map_err(|error| {
            fault!(InvalidArgument, "the sub-path {sub_path:?} of {name:?}: {error}")
        })?;
        let (bundle, name) = (RootDir::open(&self.bundle)?, format!("part-{index}"));
        let is_dir = FileType::from_raw_mode(rustix::fs::fstat(&part)?.st_mode).is_dir();
        mount::attach(
            mount::clone_tree(part, false)?,
            if is_dir { bundle.ensure_dir(&name) } else { bundle.ensure_file(&name) }?,
        )?;
        Ok(self.bundle.join(name))
    }

    /// A directory of the container's own, with what the image has at that path.
    fn anonymous(
        &self,
        root: &RootDir,
        path: &Path,
        index: usize,
        owner: &Owner,
        project: Option<Project>,
    ) -> Result<PathBuf> {
        let volume = self.dir.join(format!("{ANONYMOUS}{index}"));
        std::fs::create_dir(&volume)?;
        project.iter().try_for_each(|project| project.add(&volume))?;
        let (uid, gid) = match found(root.open_with(path, OFlags::DIRECTORY))? {
            Some(content) => {
                let content = std::fs::File::from(content);
                let metadata = content.metadata()?;
                davit_rootdir::copy_tree(
                    &std::os::fd::OwnedFd::from(content).into(),
                    &RootDir::open(&volume)?,
                )?;
                std::fs::set_permissions(&volume, metadata.permissions())?;
                (metadata.uid(), metadata.gid())
            }
            None => owner.root_ids,
        };
        std::os::unix::fs::chown(&volume, Some(uid), Some(gid))?;
        owner.label.iter().try_for_each(|label| relabel::relabel(&volume, label))?;
        Ok(volume)
    }
}

/// Resolves a host path, making a directory if nothing is there, and checks its propagation.
fn host_path(request: &Volume, mounts: &mut HashMap<u64, mount::Entry>) -> Result<PathBuf> {
    let path = &request.source;
    let unaliased = Path::new("/").join(path.strip_prefix("/var").unwrap_or(path));
    require!(
        unaliased != Path::new(CONTAINERDS_SOCKET) || path.exists(),
        FailedPrecondition,
        "nothing listens at {path:?}, and a directory there would keep containerd from starting; \
         to serve it, set containerd_socket"
    );
    let resolve = || match found(path.canonicalize())? {
        Some(real) => Ok(real),
        None => std::fs::create_dir_all(path).and_then(|()| path.canonicalize()),
    };
    let real = resolve().with_context(|| format!("the host path {path:?}"))?;
    check_propagation(&real, request.propagation, mounts).map(|()| real)
}

/// Checks that a mount of this path can propagate as asked. `mounts` keeps the host's table from
/// one call to the next. Blocks.
pub fn check_propagation(
    path: &Path,
    wanted: MountPropagation,
    mounts: &mut HashMap<u64, mount::Entry>,
) -> Result<()> {
    if wanted == MountPropagation::PropagationPrivate {
        return Ok(());
    }
    let id =
        rustix::fs::statx(rustix::fs::CWD, path, AtFlags::empty(), StatxFlags::MNT_ID)?.stx_mnt_id;
    if !mounts.contains_key(&id) {
        *mounts = mount::table()?.into_iter().map(|mount| (mount.id, mount)).collect();
    }
    let holder = mounts.get(&id).context("its mount is not in the table")?;
    let receives = holder.slave && wanted == MountPropagation::PropagationHostToContainer;
    require!(
        holder.shared || receives,
        FailedPrecondition,
        "{path:?} is mounted on {:?}, which is not a shared mount",
        holder.point
    );
    Ok(())
}
