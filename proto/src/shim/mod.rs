//! The shim's protocol, generated from `shim.proto`, and the names that both sides agree on.

pub mod session;

use std::path::Path;

use prost::Message;

pub use generated::*;

#[allow(missing_docs, clippy::all)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/davit.shim.v1.rs"));
}

/// The ttrpc service.
pub const SERVICE: &str = "davit.shim.v1.Shim";

/// The shim starts with the listening ttrpc socket on this descriptor.
pub const CONTROL_FD: i32 = 3;
/// The shim starts with the listening socket for sessions on this descriptor.
pub const SESSIONS_FD: i32 = 4;
/// The shim starts with a protected view of `davit-runtime` on this descriptor.
pub const RUNTIME_FD: i32 = 5;

const STATUS_FILE: &str = "status";

impl Status {
    /// What the shim last recorded in a bundle.
    pub fn load(bundle: &Path) -> Option<Self> {
        Self::decode(std::fs::read(bundle.join(STATUS_FILE)).ok()?.as_slice()).ok()
    }

    /// Records it, for a daemon that is not there to hear it.
    pub fn save(&self, bundle: &Path) -> std::io::Result<()> {
        davit_linux::file::replace(&bundle.join(STATUS_FILE), &self.encode_to_vec(), 0o600)
    }
}

impl std::fmt::Debug for Exec {
    /// The process holds the container's environment.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Exec").finish_non_exhaustive()
    }
}
