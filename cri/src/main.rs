//! `davit`: the daemon that serves the CRI, and the operator's commands.
//!
//! To follow a pod: `grpc` translates a call, `pod` and `container` hold the lifecycles, `spec`
//! turns a request into an OCI bundle, and `shim` talks to the process that runs it.

mod cadvisor;
mod cgroups;
mod cli;
mod config;
mod container;
mod events;
mod fault;
mod grpc;
mod handlers;
mod health;
mod host;
mod id;
mod layout;
mod names;
mod node;
mod notify;
mod pod;
mod record;
mod recovery;
mod serve;
mod shim;
mod spec;
mod stats;
mod table;
mod task;
mod trace;

use std::process::ExitCode;

fn main() -> ExitCode {
    cli::run().unwrap_or_else(|error| {
        eprintln!("davit: {}", davit_linux::error::describe(&error));
        ExitCode::FAILURE
    })
}
