//! The shim's protocol, generated from `shim.proto`, and the names that both sides agree on.

mod foreign;
pub mod report;
pub mod session;

use std::path::Path;

use prost::Message;

pub use generated::*;

#[allow(missing_docs, clippy::all)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/davit.shim.v1.rs"));
}

/// The protocol's version. A pod's record notes the oldest that can serve the pod.
pub const VERSION: u32 = 2;

/// The call that version 2 added. `davit-shim --version` lists it.
pub const START_IN_SCOPE: &str = "StartInScope";

/// The call that starts a container up to its program. `davit-shim --version` lists it. Not every
/// shim of version 2 has it.
pub const HOLD: &str = "Hold";
/// The call that follows [`HOLD`], with a [`Verdict`].
pub const PROCEED: &str = "Proceed";

/// The call that gives a pod to a sandboxed runtime. `davit-shim --version` lists it.
pub const START_SANDBOX: &str = "StartSandbox";
/// The call that puts a [`Question`] to another runtime's shim.
pub const RELAY: &str = "Relay";

/// What `davit-shim --version` lists if it knows [`StartRequest::restore`].
pub const RESTORE: &str = "Restore";

/// The default of [`StartRequest::max_log_line`].
pub const USUAL_LOG_LINE: u32 = 16 << 10;

/// The ttrpc service.
pub const SERVICE: &str = "davit.shim.v1.Shim";

/// The shim starts with the listening ttrpc socket on this descriptor.
pub const CONTROL_FD: i32 = 3;
/// The shim starts with the listening socket for sessions on this descriptor.
pub const SESSIONS_FD: i32 = 4;
/// The shim starts with a protected view of `davit-runtime` on this descriptor.
pub const RUNTIME_FD: i32 = 5;
/// A shim in a pod's network namespace starts with the host's on this descriptor.
pub const HOST_NETWORK_FD: i32 = 6;

const STATUS_FILE: &str = "status";

impl Status {
    /// What the shim last recorded in a bundle, or `None` if it has recorded nothing.
    pub fn read(bundle: &Path) -> std::io::Result<Option<Self>> {
        let bytes = davit_linux::error::found(std::fs::read(bundle.join(STATUS_FILE)))?;
        Ok(bytes.map(|bytes| Self::decode(bytes.as_slice())).transpose()?)
    }

    /// As [`Self::read`], for a caller that will ask the shim if it learns nothing here.
    pub fn load(bundle: &Path) -> Option<Self> {
        Self::read(bundle).ok()?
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

#[cfg(test)]
mod tests {
    use super::*;

    /// Shims of this version will run under later daemons, so these bytes keep their meaning.
    #[test]
    fn version_1_has_these_bytes() {
        let (start_error, warnings) = ("e".into(), Vec::new());
        let lost = String::new();
        let exit =
            Some(Exit { code: 3, finished_at: 4, oom_killed: true, start_error, warnings, lost });
        let steps = vec![Step { name: "s".into(), began_at: 6 }];
        let status =
            Status { pid: 1, started_at: 2, exit, dropped_log_bytes: 5, steps, warnings: vec![] };
        assert_eq!(
            status.encode_to_vec(),
            b"\x08\x01\x10\x02\x1a\x09\x08\x03\x10\x04\x18\x01\x22\x01e\x20\x05\x2a\x05\x0a\x01s\x10\x06"
        );

        let [id, bundle, runtime, runtime_root, cgroup, log_path] =
            ["i", "b", "r", "o", "c", "l"].map(String::from);
        let start = StartRequest {
            id,
            bundle,
            runtime,
            runtime_root,
            cgroup,
            log_path,
            terminal: true,
            stdin: false,
            stdin_once: true,
            await_client: false,
            scope: false,
            max_log_line: 0,
            rotate_log: false,
            restore: Vec::new(),
        };
        assert_eq!(
            start.encode_to_vec(),
            b"\x0a\x01i\x12\x01b\x1a\x01r\x22\x01o\x2a\x01c\x32\x01l\x38\x01\x48\x01"
        );

        let signal = SignalRequest { bundle: "b".into(), signal: 9 };
        assert_eq!(signal.encode_to_vec(), b"\x0a\x01b\x10\x09");

        let streams = Some(Streams { stdin: true, stdout: false, stderr: true, terminal: true });
        let exec = Some(Exec { process: b"p".into(), kill_on_hangup: true, spare_children: false });
        let session = SessionRequest { bundle: "b".into(), streams, exec, new_runtime: false };
        assert_eq!(
            session.encode_to_vec(),
            b"\x0a\x01b\x12\x06\x08\x01\x18\x01\x20\x01\x1a\x05\x0a\x01p\x10\x01"
        );
        assert_eq!(
            SessionEvent::from(session_event::Event::Exited(7)).encode_to_vec(),
            b"\x10\x07"
        );
    }
}
