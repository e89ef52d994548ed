//! Trying the shim and the runtime, for the node's health.

use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use davit_proto::shim::{SERVICE, START_IN_SCOPE};
use rustix::mount::MountFlags;

use super::Sandboxes;
use crate::config::CgroupDriver;
use crate::fault::require;
use crate::host::{self, trial};
use crate::spec::{self, Spec};
use crate::text::text;
use crate::{id, task};

/// The inode and change time of the shim and of the runtime.
#[derive(Clone, Copy, PartialEq)]
pub struct Programs([Option<(u64, i64, i64)>; 2]);

impl Programs {
    pub async fn installed() -> Self {
        let look = || {
            Ok([host::shim_path(), host::runtime_path()].map(|path| {
                let file = path.ok()?.metadata().ok()?;
                Some((file.ino(), file.ctime(), file.ctime_nsec()))
            }))
        };
        Self(task::blocking(look).await.unwrap_or_default())
    }
}

/// Fails unless the installed shim names each of these among its protocols.
pub(super) async fn require_of_shim(protocols: impl IntoIterator<Item = &str>) -> Result<()> {
    let path = task::blocking(host::shim_path).await?;
    let (program, args) = (path.clone(), ["davit-shim", "--version"].map(Into::into));
    let output = task::aside(async move { task::run_program(&program, &args, b"").await }).await;
    let output = output.with_context(|| format!("ask {} for its version", path.display()))?;
    for needed in protocols {
        require!(
            String::from_utf8_lossy(&output).split_whitespace().any(|word| word == needed),
            FailedPrecondition,
            "{} does not speak {needed}: install all three programs of one release",
            path.display()
        );
    }
    Ok(())
}

impl Sandboxes {
    pub async fn check_shim(&self) -> Result<()> {
        let scopes = (self.driver == CgroupDriver::Systemd).then_some(START_IN_SCOPE);
        require_of_shim([SERVICE].into_iter().chain(scopes)).await
    }

    pub async fn check_runtime(&'static self) -> Result<()> {
        task::blocking(|| self.handlers.own_runtime().map(drop)).await
    }

    /// Otherwise the daemon keeps the runtime that it began with, whatever is installed since.
    pub async fn reopen_runtime(&'static self) {
        let _ = task::blocking(|| self.handlers.reopen_own_runtime()).await;
    }

    /// Runs the trial container from a bundle in memory, in a mount namespace of its own. The
    /// runtime cleans up after a container in the foreground, so nothing is left if we die. Blocks.
    pub fn try_container(&self) -> Result<()> {
        let (id, dir) = (id::random_hex()?, self.layout.state.join("pods"));
        let spec = Spec::trial(format!("/davit-trial-{}", &id[..16]).into(), &trial::mounts()?);
        let (state, bundle) = (text(&dir.join("state")), text(&dir));
        let args =
            ["davit-runtime", "--root", &state, "run", "--bundle", &bundle, &id].map(Into::into);
        let (program, executor) = (self.handlers.own_runtime()?, tokio::runtime::Handle::current());
        let generation = self.handlers.generation();
        let output = task::with_own_mounts(|| {
            rustix::mount::mount("trial", &dir, "tmpfs", MountFlags::empty(), c"mode=700")
                .context("mount a tmpfs")?;
            std::fs::create_dir(dir.join(spec::ROOT))?;
            std::fs::write(dir.join("config.json"), spec::to_json(&spec)?)?;
            executor.block_on(task::run_program(&program, &args, b""))
        });
        trial::check(&output.context("run a trial container with davit-runtime")?)?;
        self.handlers.prove(generation);
        Ok(())
    }
}
