//! `davit`: the daemon that serves the CRI, and the operator's commands.
//!
//! To follow a pod: `api` translates a call, and `node` takes the pod through its life. It has
//! `storage` prepare a root, `spec` describe the container, and `sandbox` run it.
//!
//! A module imports only those in the paragraphs beneath its own, which a test checks.

mod cli;
mod serve;

mod api;

mod node;

mod nri;
mod sandbox;

mod cdi;
mod network;
mod storage;

mod spec;

mod host;

mod config;
mod log;
mod request;
mod trace;

mod counts;
mod layout;

mod fault;
mod id;
mod record;
mod task;
mod text;

mod memory;
mod threads;

fn main() -> std::process::ExitCode {
    cli::main(serve::serve)
}
