//! `davit-runtime` alone, through runc's command line.

mod filesystem;
mod guarantees;
mod lifecycle;
mod namespaces;
mod process;
mod rootless;
