//! What davit uses of kernels after Linux 6.1. Distributions add features to old kernels, so each is
//! tried. Lazy pulls have a probe of their own.

use std::process::Command;

use anyhow::{Context, Result, ensure};

pub struct Feature {
    /// Its name for `davit-runtime probe`.
    probe: &'static str,
    pub name: &'static str,
    pub since: &'static str,
    /// What follows without it.
    pub lack: &'static str,
}

pub const MAPPED_TMPFS: Feature = Feature {
    probe: "mapped-tmpfs",
    name: "id-mapped mounts of tmpfs",
    since: "6.3",
    lack: "a pod with a user namespace can have no Secret or service account token",
};

const SINGLE_LAYERS: Feature = Feature {
    probe: "single-layers",
    name: "overlay layers that are named one by one",
    since: "6.8",
    lack: "davit-runtime refuses a bundle's own overlay if its lowerdir is over 255 bytes",
};

pub const FEATURES: [Feature; 2] = [MAPPED_TMPFS, SINGLE_LAYERS];

impl Feature {
    /// Fails unless it works here. Blocks.
    pub fn probe(&self) -> Result<()> {
        let run = Command::new(super::runtime_path()?).args(["probe", self.probe]).output();
        let output = run.context("run davit-runtime")?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(())
    }
}
