//! What a sandbox knows of a container that it was asked to start.

use davit_proto::shim;

use crate::fault::Reason;

/// A report as a container's record holds it.
pub type StoredReport = shim::Status;

pub enum Report {
    Running(Run),
    Exited(Exit),
}

/// Times are Unix nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Run {
    pub started_at: i64,
    /// Output that could not be written to the log.
    pub dropped_log_bytes: u64,
    pub(super) pid: i32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Exit {
    /// `None` if it never ran.
    pub run: Option<Run>,
    pub code: i32,
    pub finished_at: i64,
    pub cause: Cause,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Cause {
    /// Its own exit, or a signal.
    Ended,
    OutOfMemory,
    /// In the runtime's words.
    StartFailed(String),
    /// Why its true exit code is unknown.
    Lost(String),
}

impl Cause {
    pub fn message(&self) -> &str {
        if let Self::StartFailed(why) | Self::Lost(why) = self { why } else { "" }
    }

    /// Runtimes have only words for why a start failed. All use runc's, since engines match them.
    pub fn reason(&self) -> Reason {
        let Self::StartFailed(message) = self else { return Reason::Other };
        let (_, words) = message.split_once("exec").unwrap_or_default();
        if words.contains("not found") || words.contains("no such file") {
            Reason::ProgramNotFound
        } else if words.contains("permission denied") || words.contains("format error") {
            Reason::ProgramCannotRun
        } else {
            Reason::Other
        }
    }
}

impl Report {
    /// `lost` is the text of [`Cause::Lost`], which a record keeps apart.
    pub fn from_stored(status: StoredReport, lost: String) -> Self {
        let StoredReport { pid, started_at, dropped_log_bytes, exit, .. } = status;
        let run = Run { started_at, dropped_log_bytes, pid };
        let Some(shim::Exit { code, finished_at, oom_killed, start_error }) = exit else {
            return Self::Running(run);
        };
        let cause = match (lost.is_empty(), start_error.is_empty(), oom_killed) {
            (false, ..) => Cause::Lost(lost),
            (_, false, _) => Cause::StartFailed(start_error),
            (.., true) => Cause::OutOfMemory,
            _ => Cause::Ended,
        };
        Self::Exited(Exit { run: (pid != 0).then_some(run), code, finished_at, cause })
    }

    pub fn into_stored(self) -> (StoredReport, String) {
        let status = |Run { started_at, dropped_log_bytes, pid }, exit| StoredReport {
            pid,
            started_at,
            exit,
            dropped_log_bytes,
            steps: Vec::new(),
        };
        let Exit { run, code, finished_at, cause } = match self {
            Self::Running(run) => return (status(run, None), String::new()),
            Self::Exited(exit) => exit,
        };
        let (mut exit, mut lost) =
            (shim::Exit { code, finished_at, ..Default::default() }, String::new());
        match cause {
            Cause::Ended => {}
            Cause::OutOfMemory => exit.oom_killed = true,
            Cause::StartFailed(why) => exit.start_error = why,
            Cause::Lost(why) => lost = why,
        }
        (status(run.unwrap_or_default(), Some(exit)), lost)
    }
}

impl From<shim::Status> for Report {
    fn from(status: shim::Status) -> Self {
        Self::from_stored(status, String::new())
    }
}
