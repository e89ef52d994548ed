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
mod log;
mod metrics;
mod names;
mod node;
mod notify;
mod pod;
mod pull;
mod record;
mod recovery;
mod reload;
mod serve;
mod shim;
mod spec;
mod stats;
mod table;
mod task;
mod text;
mod trace;
mod usage;

fn main() -> std::process::ExitCode {
    cli::main()
}
