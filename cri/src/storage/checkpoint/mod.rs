//! The files of checkpoints. A [`Draft`] is one being written, and a [`Checkpoint`] a pod's being
//! read. `docs/checkpoints.md` lists what each holds. All methods block.

mod archive;
mod draft;
mod manifest;
mod read;

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::io::{self, BufWriter};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use davit_image::snapshot::{self, Merged, Rules};
use davit_rootdir::RootDir;
use rustix::fs::OFlags;

pub use self::archive::{Documents, write_archive};
pub use self::draft::{Draft, Place};
pub use self::manifest::{Manifest, SavedContainer, Traits};
pub use self::read::Checkpoint;
use super::volumes::ANONYMOUS;
use super::{Prepared, Root, relabel, usage};
use crate::fault::require;
use crate::request::Cancel;
use crate::spec::{self, User};
use crate::text::text;

/// The directory of CRIU's images, among a container's files.
pub const IMAGES: &str = "checkpoint";

/// The writable layer, among a container's files.
const LAYER: &str = "rootfs-diff.tar";

/// The pod's `/dev/shm`.
const SHM: &str = "shm.tar";

/// It is mounted `nosuid`.
const SHM_RULES: Rules = Rules { is_layer: false, user: None };

const BUFFER: usize = 128 << 10;

impl Root {
    /// Writes its writable layer into `dir`. `layers` are those of its image. With its `user`, what a
    /// restore would refuse is refused now.
    pub fn save_layer(
        &self,
        layers: &[String],
        user: Option<&User>,
        dir: &Path,
        cancel: &Cancel,
    ) -> Result<()> {
        let view = OnceCell::new();
        let merged = |path: &Path| {
            let view =
                view.get_or_init(|| Ok(RootDir::from(self.remains(layers, &[], None, None)?.0)));
            let failed = |error: &anyhow::Error| io::Error::other(format!("{error:#}"));
            view.as_ref().map_err(failed)?.open_with(path, OFlags::PATH | OFlags::NOFOLLOW)
        };
        let rules = user.map(|user| rules(true, user));
        save(&self.dir.join(super::overlay::UPPER), Some(&merged), rules, &dir.join(LAYER), cancel)
            .context("save the writable layer")
    }

    /// Writes the volumes that its image declares into `dir`.
    pub fn save_volumes(&self, user: &User, dir: &Path, cancel: &Cancel) -> Result<()> {
        self.anonymous_volumes()?.iter().try_for_each(|name| {
            let archive = dir.join(format!("{name}.tar"));
            save(&self.dir.join(name), None, Some(rules(false, user)), &archive, cancel)
                .context("save a VOLUME of the image")
        })
    }

    fn anonymous_volumes(&self) -> Result<BTreeSet<String>> {
        let all = usage::entries(&self.dir, ANONYMOUS)?;
        Ok(all.iter().filter_map(|path| Some(text(path.file_name()?.as_ref()))).collect())
    }

    /// Gives a prepared root the files of the checkpoint's container with this number.
    pub fn restore(&self, from: &Checkpoint, number: usize, prepared: &Prepared) -> Result<()> {
        let Prepared { user, project, label, .. } = prepared;
        let (layer, root) = (format!("{number}/{LAYER}"), self.bundle.join(spec::ROOT));
        from.unpack(&layer, &root, rules(true, user))?;

        let (volumes, dir) = (self.anonymous_volumes()?, format!("{number}/"));
        let saved = from.names_in(&dir).filter_map(|name| name.strip_suffix(".tar"));
        require!(
            BTreeSet::from_iter(saved.filter(|name| name.starts_with(ANONYMOUS)))
                .into_iter()
                .eq(&volumes),
            FailedPrecondition,
            "the request covers other VOLUMEs of the image than the checkpoint's container did"
        );
        for name in volumes {
            let volume = self.dir.join(&name);
            davit_rootdir::remove_tree(&volume).and_then(|()| std::fs::create_dir(&volume))?;
            project.iter().try_for_each(|project| project.add(&volume))?;
            from.unpack(&format!("{dir}{name}.tar"), &volume, rules(false, user))?;
            label.iter().try_for_each(|label| relabel::relabel(&volume, label))?;
        }
        Ok(())
    }

    /// Keeps a copy of that container's images, since the checkpoint may change before the start.
    pub fn keep_images(&self, from: &Checkpoint, number: usize) -> Result<()> {
        from.copy(&format!("{number}/{IMAGES}/"), &self.images())
    }

    /// Where it keeps them. It does not block.
    pub fn images(&self) -> PathBuf {
        self.dir.join(IMAGES)
    }
}

/// Writes a pod's `/dev/shm` into `dir`.
pub fn save_shm(shm: &Path, dir: &Path, cancel: &Cancel) -> Result<()> {
    save(shm, None, Some(SHM_RULES), &dir.join(SHM), cancel).context("save /dev/shm")
}

pub fn restore_shm(from: &Checkpoint, shm: &Path) -> Result<()> {
    from.unpack(SHM, shm, SHM_RULES)
}

fn rules(is_layer: bool, user: &User) -> Rules {
    Rules { is_layer, user: (user.uid != 0).then_some((user.uid, user.gid)) }
}

fn save(
    tree: &Path,
    merged: Option<Merged<'_>>,
    rules: Option<Rules>,
    archive: &Path,
    cancel: &Cancel,
) -> Result<()> {
    let out = BufWriter::with_capacity(BUFFER, cancel.guard(draft::create(archive)?));
    Ok(snapshot::pack(tree, merged, rules, out)?)
}
