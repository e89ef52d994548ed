//! `--network` and `become`, both hidden: how a shim that lives in its pod's network namespace has
//! a runtime, ours or another, run in the host's.

use std::ffi::OsString;
use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result};
use davit_linux::spawn::{c_strings, own_environment};
use nix::sched::{CloneFlags, setns};

use crate::sys;

pub fn join_network(path: &Path) -> Result<()> {
    let join = || Ok::<_, std::io::Error>(setns(File::open(path)?, CloneFlags::CLONE_NEWNET)?);
    join().with_context(|| format!("join the network namespace {}", path.display()))
}

/// Replaces this process with a program, given by its path and arguments.
pub fn become_program(command: &[OsString]) -> Result<()> {
    let (args, env) = (c_strings(command)?, c_strings(&own_environment())?);
    let program = args.first().context("no program was given")?;
    sys::reset_signals()?;
    let Err(error) = nix::unistd::execve(program, &args, &env);
    Err(std::io::Error::from(error)).with_context(|| format!("run {}", program.to_string_lossy()))
}
