//! A container's OCI configuration on disk, and who can read it there.

use std::fs::{File, Permissions};
use std::io::Read;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result};
use davit_linux::error::found;
use davit_linux::file;
use davit_proto::shim::Status;
use serde::de::DeserializeOwned;

use super::Task;
use crate::fault::require;
use crate::memory::{CLIENTS, Need, Share};
use crate::spec::{self, Spec};

const CONFIG: &str = "config.json";

/// What we asked of another's handler, which is free to rewrite [`CONFIG`].
const ORIGINAL: &str = "original.json";

/// See [`Task::spec`]. The share has room for the result, and for writing that out again.
pub(super) fn read_spec<T: DeserializeOwned>(bundle: &Path, need: Need) -> Result<(T, Share)> {
    let read = || {
        let mut file = found(File::open(bundle.join(ORIGINAL)))?
            .map_or_else(|| File::open(bundle.join(CONFIG)), Ok)?;
        let (size, mut bytes) = (usize::try_from(file.metadata()?.len())?, Vec::new());
        let share = CLIENTS.take(need, 4 * size)?;
        file.read_to_end(&mut bytes)?;
        anyhow::Ok((serde_json::from_slice(&bytes)?, share))
    };
    read().with_context(|| format!("read the bundle {}", bundle.display()))
}

impl Task {
    /// Its OCI configuration as we wrote it, which is kept in the bundle and not in memory. Blocks.
    pub fn spec<T: DeserializeOwned>(&self) -> Result<T> {
        self.counted_spec().map(|(spec, _)| spec)
    }

    /// As [`Self::spec`], with a share of the clients' memory that has room for it four times over.
    pub fn counted_spec<T: DeserializeOwned>(&self) -> Result<(T, Share)> {
        read_spec(&self.bundle, Need::List)
    }

    /// Blocks.
    pub fn write_spec(&self, spec: &Spec) -> Result<()> {
        let (own, json) = (self.handler()?.own, spec::to_json(spec)?);
        require!(
            spec.process().env_base64.is_empty() || own,
            InvalidArgument,
            "the handler {:?} cannot pass environment values that are not UTF-8",
            self.sandbox.handler
        );
        self.is_plain.store(own && !spec.outlasts_its_exit(), Ordering::Relaxed);
        let write = |name| {
            file::replace(&self.bundle.join(name), &json, 0o600)
                .with_context(|| format!("write {name}"))
        };
        if !own {
            write(ORIGINAL)?;
        }
        // A handler's edits stay, for its hooks to read.
        if own || Status::read(&self.bundle).context("read the container's status")?.is_none() {
            write(CONFIG)?;
        }
        let shown = self.sandbox.root_group().map(|group| self.show_to(group));
        shown.unwrap_or(Ok(())).context("open the bundle to the pod's user namespace")
    }

    /// A createContainer hook runs as the root of the pod's user namespace, and reads the bundle.
    /// That user's group alone may, and cannot change it.
    fn show_to(&self, group: u32) -> std::io::Result<()> {
        let set_mode =
            |path: &Path, mode| std::fs::set_permissions(path, Permissions::from_mode(mode));
        for (path, mode) in [(&self.bundle.join(CONFIG), 0o640), (&self.bundle, 0o710)] {
            chown(path, None, Some(group))?;
            set_mode(path, mode)?;
        }
        // Anyone may pass through these, in which all else is closed.
        let state = &self.sandbox.all.layout.state;
        let mut above = self.bundle.ancestors().skip(1).take_while(|dir| dir.starts_with(state));
        above.try_for_each(|dir| set_mode(dir, dir.metadata()?.permissions().mode() | 0o011))
    }
}
