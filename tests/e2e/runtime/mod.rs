//! `davit-runtime` alone, through runc's command line. All but `beyond_runc`, `checkpoints`, `hold`,
//! `pod` and `rdt` also pass on runc.

mod beyond_runc;
mod checkpoints;
mod command_line;
mod filesystem;
mod guarantees;
mod hold;
mod lifecycle;
mod mounts;
mod namespaces;
mod pod;
mod process;
mod rdt;
pub mod rootless;
mod seccomp;
mod service;
