//! The sources of a container's volumes: host paths, images, and an image's own `VOLUME`s.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use davit_image::Lease;
use davit_linux::error::found;
use davit_linux::mount;
use davit_proto::cri::{self, MountPropagation};
use davit_rootdir::RootDir;
use rustix::fs::{AtFlags, FileType, OFlags, StatxFlags};

use super::rootfs::Overlay;
use crate::fault::{fault, require};
use crate::layout::text;
use crate::node::Node;
use crate::spec::mounts::clean;

pub struct Volumes<'a> {
    pub node: &'a Node,
    pub bundle: &'a Path,
    /// The container's directory under the root.
    pub dir: &'a Path,
    pub user_namespace: Option<&'a Path>,
    /// The host's uid and gid of the container's root.
    pub root_ids: (u32, u32),
    /// Gains one for each image volume.
    pub leases: &'a mut Vec<Lease>,
}

impl Volumes<'_> {
    /// Returns the mounts with a real path on the host in each.
    pub fn prepare(
        &mut self,
        requested: &[cri::Mount],
        declared: &[String],
        root: &RootDir,
    ) -> Result<Vec<cri::Mount>> {
        let mut mounts = Vec::new();
        for (index, mount) in requested.iter().enumerate() {
            let mut mount = mount.clone();
            mount.host_path =
                text(&match mount.image.take().filter(|image| !image.image.is_empty()) {
                    Some(image) => {
                        // The overlay is mapped already.
                        (mount.uid_mappings, mount.gid_mappings) = (Vec::new(), Vec::new());
                        self.image(&image.image, &mount, index).context("ImageVolumeMountFailed")?
                    }
                    None => host_path(&mount)
                        .with_context(|| format!("the volume at {:?}", mount.container_path))?,
                });
            mounts.push(mount);
        }
        for (index, path) in declared.iter().map(|path| clean(path)).enumerate() {
            if path != Path::new("/")
                && mounts.iter().all(|mount| clean(&mount.container_path) != path)
            {
                let source = self
                    .anonymous(root, &path, index)
                    .with_context(|| format!("the image's VOLUME {path:?}"))?;
                mounts.push(cri::Mount {
                    container_path: text(&path),
                    host_path: text(&source),
                    ..Default::default()
                });
            }
        }
        Ok(mounts)
    }

    fn image(&mut self, name: &str, request: &cri::Mount, index: usize) -> Result<PathBuf> {
        require!(
            request.host_path.is_empty(),
            InvalidArgument,
            "an image volume takes no host path"
        );
        require!(request.readonly, InvalidArgument, "an image volume must be read-only");
        let (_, lease) = self
            .node
            .images
            .lease(name)
            .ok_or_else(|| fault!(NotFound, "image {name:?} not found"))?;
        let (whole, store) =
            (self.bundle.join(format!("image-{index}")), self.node.layout.images());
        let id_map = self.user_namespace.map(|namespace| (namespace, store.as_path()));
        let overlay = Overlay { layers: lease.dirs(), writable: None, volatile: false, id_map };
        self.leases.push(lease);
        overlay.mount(&whole)?;
        if request.image_sub_path.is_empty() {
            return Ok(whole);
        }
        // Bound by descriptor, so that the runtime has none of the image's symlinks to follow.
        let sub_path = &request.image_sub_path;
        let part = RootDir::open(&whole)?.resolve(sub_path).map_err(|error| {
            fault!(InvalidArgument, "the sub-path {sub_path:?} of {name:?}: {error}")
        })?;
        let (bundle, name) = (RootDir::open(self.bundle)?, format!("part-{index}"));
        let is_dir = FileType::from_raw_mode(rustix::fs::fstat(&part)?.st_mode).is_dir();
        mount::attach(
            mount::clone_tree(part, false)?,
            if is_dir { bundle.ensure_dir(&name) } else { bundle.ensure_file(&name) }?,
        )?;
        Ok(self.bundle.join(name))
    }

    /// A directory of the container's own, with what the image has at that path.
    fn anonymous(&self, root: &RootDir, path: &Path, index: usize) -> Result<PathBuf> {
        let volume = self.dir.join(format!("volume-{index}"));
        std::fs::create_dir(&volume)?;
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
            None => self.root_ids,
        };
        std::os::unix::fs::chown(&volume, Some(uid), Some(gid))?;
        Ok(volume)
    }
}

/// Resolves a host path, making a directory if nothing is there, and checks that it can
/// propagate as asked.
fn host_path(request: &cri::Mount) -> Result<PathBuf> {
    let path = Path::new(&request.host_path);
    require!(path.is_absolute(), InvalidArgument, "the host path {path:?} is not absolute");
    let resolve = || match found(path.canonicalize())? {
        Some(real) => Ok(real),
        None => std::fs::create_dir_all(path).and_then(|()| path.canonicalize()),
    };
    let real = resolve().with_context(|| format!("the host path {path:?}"))?;
    if request.propagation() != MountPropagation::PropagationPrivate {
        let id = rustix::fs::statx(rustix::fs::CWD, &real, AtFlags::empty(), StatxFlags::MNT_ID)?
            .stx_mnt_id;
        let holder = mount::table()?
            .into_iter()
            .find(|mount| mount.id == id)
            .context("its mount is not in the table")?;
        let receives =
            holder.slave && request.propagation() == MountPropagation::PropagationHostToContainer;
        require!(
            holder.shared || receives,
            FailedPrecondition,
            "{path:?} is mounted on {:?}, which is not a shared mount",
            holder.point
        );
    }
    Ok(real)
}
