//! End-to-end tests. Each runs as a node of its own, and fails if it leaves anything behind.
//! Those under `vm` need what only the test VM is sure to have, and those under `selinux`, `quotas` and
//! `oldest` have guests of their own.

mod agents;
mod artifacts;
mod cdi;
mod chaos;
mod checkpoints;
mod containers;
mod daemon;
mod exec;
mod filters;
mod habits;
mod handlers;
mod image_commands;
mod image_exports;
mod images;
mod kubelet;
mod lazy;
mod logs;
mod manual;
mod migration;
mod network;
mod nri;
mod oldest;
mod operator;
mod pods;
mod quotas;
mod reaper;
mod recovery;
mod reliability;
mod runtime;
mod sandboxed;
mod security;
mod selinux;
mod settings;
mod signatures;
mod starved;
mod stats;
mod streaming;
mod tracing;
mod vm;
mod volumes;

/// What nearly every test needs.
mod prelude {
    pub use std::path::Path;

    pub use davit_proto::cri::{self, ContainerState, NamespaceMode, PodSandboxState};
    pub use davit_tests::client::assert_refused;
    pub use davit_tests::image::{Image, Layer};
    pub use davit_tests::isolation::scratch;
    pub use davit_tests::node::{self, Node, story};
    pub use davit_tests::process::{self, shell};
    pub use davit_tests::request::*;
    pub use davit_tests::{eventually, until};
    pub use rustix::process::Signal;
    pub use serde_json::json;
    pub use tonic::Code;
}
