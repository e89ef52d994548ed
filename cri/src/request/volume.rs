//! A mount that a container asks for.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use davit_proto::cri::{self, IdMapping, MountPropagation};

use super::clean;
use crate::fault::{fault, require};

/// What `mount_options` may hold. Each only takes something away.
const OPTIONS: [&str; 3] = ["noexec", "nodev", "nosuid"];

#[derive(Clone, Default)]
pub struct Volume {
    pub destination: PathBuf,
    /// A path on the host. An image volume has one only once `storage` has mounted it.
    pub source: PathBuf,
    pub image: Option<ImageVolume>,
    pub readonly: bool,
    pub recursive_read_only: bool,
    /// Whether its files are to get the container's SELinux label.
    pub relabel: bool,
    pub propagation: MountPropagation,
    pub options: Vec<String>,
    /// Of uids and of gids.
    pub mappings: Option<(Vec<IdMapping>, Vec<IdMapping>)>,
}

#[derive(Clone)]
pub struct ImageVolume {
    pub name: String,
    /// What the pod's manifest calls it, if the client says.
    pub written: String,
    pub sub_path: String,
}

impl ImageVolume {
    /// The kubelet knows the failure of an image volume by this word.
    pub const FAILED: &str = "ImageVolumeMountFailed";

    fn parse(mount: &cri::Mount) -> Result<Option<Self>> {
        let image = mount.image.as_ref().filter(|image| !image.image.is_empty());
        let Some(image) = image else { return Ok(None) };
        let (name, written) = (image.image.clone(), image.user_specified_image.clone());
        require!(mount.host_path.is_empty(), InvalidArgument, "an image volume takes no host path");
        require!(mount.readonly, InvalidArgument, "an image volume must be read-only");
        Ok(Some(Self { name, written, sub_path: mount.image_sub_path.clone() }))
    }
}

impl Volume {
    pub(super) fn parse(mount: &cri::Mount) -> Result<Self> {
        let (inside, source) = (&mount.container_path, Path::new(&mount.host_path));
        let image = ImageVolume::parse(mount).context(ImageVolume::FAILED)?;
        require!(
            image.is_some() || source.is_absolute(),
            InvalidArgument,
            "the volume at {inside:?}: the host path {source:?} is not absolute"
        );
        require!(!inside.is_empty(), InvalidArgument, "a mount needs a container path");
        let propagation = MountPropagation::try_from(mount.propagation).map_err(|_| {
            fault!(InvalidArgument, "unknown mount propagation {}", mount.propagation)
        })?;
        require!(
            !mount.recursive_read_only || mount.readonly,
            InvalidArgument,
            "a recursive read-only mount must be read-only: {inside:?}"
        );
        require!(
            !mount.recursive_read_only || propagation == MountPropagation::PropagationPrivate,
            InvalidArgument,
            "a recursive read-only mount needs private propagation: {inside:?}"
        );
        for option in &mount.mount_options {
            require!(
                OPTIONS.contains(&option.as_str()),
                InvalidArgument,
                "the volume at {inside:?}: the mount option {option:?} is not among {OPTIONS:?}"
            );
        }
        let (uids, gids) = (mount.uid_mappings.clone(), mount.gid_mappings.clone());
        // An image's overlay is mapped already.
        let is_mapped = image.is_none() && !(uids.is_empty() && gids.is_empty());
        Ok(Self {
            destination: clean(inside),
            source: source.into(),
            image,
            readonly: mount.readonly,
            recursive_read_only: mount.recursive_read_only,
            relabel: mount.selinux_relabel,
            propagation,
            options: mount.mount_options.clone(),
            mappings: is_mapped.then_some((uids, gids)),
        })
    }
}
