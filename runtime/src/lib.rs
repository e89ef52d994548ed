//! An OCI runtime with runc's command line. One thread, no async.
//!
//! A container starts in three stages. `plan` validates `config.json` and turns it into plain
//! data. `commands::create` prepares the cgroup and the state, and forks. In the child, `init`
//! builds the root and sheds privileges until `execve`, asking its parent over a `channel` for
//! the few things that can only be done from outside.

mod channel;
mod checkpoint;
mod cli;
mod commands;
mod config;
mod criu;
mod device_filter;
mod foreground;
mod fork;
mod hold;
mod hooks;
mod init;
mod launch;
mod log;
mod netlink;
mod placement;
mod plan;
mod procfs;
mod rdt;
mod rootless;
mod scope;
mod seccomp;
mod service;
mod state;
mod streams;
mod sys;

/// Runs the command in this process's arguments, and returns the exit code.
pub fn main() -> u8 {
    let mut heading = cli::program_name();
    let ready = sys::fill_standard_streams().and_then(|()| sys::survive_broken_pipes());
    ready.map_err(Into::into).and_then(|()| cli::run(&mut heading)).unwrap_or_else(|error| {
        log::error(&heading, &davit_linux::error::describe(&error));
        if error.is::<commands::exec::ExecFailed>() { 255 } else { 1 }
    })
}
