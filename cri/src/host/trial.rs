//! The trial container, which shows that this host can run one. The daemon's health check gives it
//! to the runtime alone, and `davit doctor` runs it in a pod.
//!
//! It needs no image: its root is empty, and its program is the runtime, which prints its version.

use std::path::Path;

use anyhow::{Result, ensure};

use crate::text::text;

pub const COMMAND: [&str; 2] = ["/trial", "--version"];

/// What it sees of the host, read-only: each source, with its destination.
pub fn mounts() -> Result<Vec<(String, &'static str)>> {
    // A runtime that `cargo install` built needs the host's libraries.
    let libraries = ["/usr", "/lib", "/lib64", "/etc/ld.so.cache", "/nix/store"].into_iter();
    let present = libraries.filter(|path| Path::new(path).exists()).map(|path| (path.into(), path));
    Ok(present.chain([(text(&super::runtime_path()?), COMMAND[0])]).collect())
}

pub fn check(output: &[u8]) -> Result<()> {
    let said = String::from_utf8_lossy(output);
    ensure!(said.starts_with("davit-runtime"), "davit-runtime ran no trial container: {said:?}");
    Ok(())
}
