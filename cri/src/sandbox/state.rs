//! The state of a container, as far as its sandbox has told.

use davit_proto::shim;

use crate::fault::{Diagnosis, Reason};

/// A state as a container's record holds it.
pub type StoredState = shim::Status;

#[derive(Clone, Debug, PartialEq)]
pub enum State {
    Created,
    /// An earlier daemon may have asked for its start, and its sandbox does not say.
    Unknown,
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
    /// Why its true exit code is unknown, or why the node has ended it.
    Lost(String),
}

impl Exit {
    /// As the CRI's clients know it.
    pub fn reason(&self) -> &'static str {
        match self.cause {
            Cause::Lost(_) => "Unknown",
            Cause::StartFailed(_) => "StartError",
            Cause::OutOfMemory => "OOMKilled",
            Cause::Ended if self.code == 0 => "Completed",
            Cause::Ended => "Error",
        }
    }
}

impl Cause {
    pub fn message(&self) -> &str {
        if let Self::StartFailed(why) | Self::Lost(why) = self { why } else { "" }
    }

    /// Runtimes have only words for why a start failed. All use runc's, since engines match them.
    pub fn diagnosis(&self) -> Option<Diagnosis> {
        let Self::StartFailed(message) = self else { return None };
        let words = &message[message.find("exec")?..];
        let known = [
            ("not found", Reason::ProgramNotFound),
            ("no such file", Reason::ProgramNotFound),
            ("permission denied", Reason::ProgramCannotRun),
            ("format error", Reason::ProgramCannotRun),
        ];
        let (_, reason) = known.into_iter().find(|(phrase, _)| words.contains(phrase))?;
        Some(Diagnosis { reason, words: words.into() })
    }
}

impl State {
    /// Its run, while that lasts.
    pub fn running(&self) -> Option<Run> {
        if let Self::Running(run) = self { Some(*run) } else { None }
    }

    /// Its run, present or past.
    pub fn run(&self) -> Option<Run> {
        self.running().or(self.exit().and_then(|exit| exit.run))
    }

    pub fn exit(&self) -> Option<&Exit> {
        if let Self::Exited(exit) = self { Some(exit) } else { None }
    }

    /// As the CRI's clients know it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Created => "CONTAINER_CREATED",
            Self::Unknown => "CONTAINER_UNKNOWN",
            Self::Running(_) => "CONTAINER_RUNNING",
            Self::Exited(_) => "CONTAINER_EXITED",
        }
    }

    /// `lost` is the text of [`Cause::Lost`], which a record keeps apart.
    pub fn from_stored(stored: Option<StoredState>, lost: String) -> Self {
        let Some(StoredState { pid, started_at, dropped_log_bytes, exit, .. }) = stored else {
            return Self::Created;
        };
        let run = Run { started_at, dropped_log_bytes, pid };
        let Some(shim::Exit { code, finished_at, oom_killed, start_error, lost: by_guest, .. }) =
            exit
        else {
            return Self::Running(run);
        };
        let lost = if lost.is_empty() { by_guest } else { lost };
        let cause = match (lost.is_empty(), start_error.is_empty(), oom_killed) {
            (false, ..) => Cause::Lost(lost),
            (_, false, _) => Cause::StartFailed(start_error),
            (.., true) => Cause::OutOfMemory,
            _ => Cause::Ended,
        };
        Self::Exited(Exit { run: (pid != 0).then_some(run), code, finished_at, cause })
    }

    /// A doubt is not stored, as each daemon asks afresh.
    pub fn to_stored(&self) -> (Option<StoredState>, String) {
        let Run { started_at, dropped_log_bytes, pid } = self.run().unwrap_or_default();
        let stored = StoredState { pid, started_at, dropped_log_bytes, ..Default::default() };
        let Some(&Exit { code, finished_at, ref cause, .. }) = self.exit() else {
            return (self.running().map(|_| stored), String::new());
        };
        let (mut exit, mut lost) = (shim::Exit { code, finished_at, ..Default::default() }, "");
        match cause {
            Cause::Ended => {}
            Cause::OutOfMemory => exit.oom_killed = true,
            Cause::StartFailed(why) => exit.start_error = why.clone(),
            Cause::Lost(why) => lost = why,
        }
        (Some(StoredState { exit: Some(exit), ..stored }), lost.into())
    }
}

/// A shim has no status for a container that was never started.
impl From<Option<shim::Status>> for State {
    fn from(status: Option<shim::Status>) -> Self {
        Self::from_stored(status, String::new())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_gives_back_the_state_that_went_in() {
        let run = Run { started_at: 1, dropped_log_bytes: 2, pid: 3 };
        let exit = |run, cause| State::Exited(Exit { run, code: 4, finished_at: 5, cause });
        let ran = [Cause::Ended, Cause::OutOfMemory, Cause::Lost("why".into())];
        let others =
            [State::Created, State::Running(run), exit(None, Cause::StartFailed("a".into()))];
        for state in ran.map(|cause| exit(Some(run), cause)).into_iter().chain(others) {
            let (stored, lost) = state.to_stored();
            assert_eq!(State::from_stored(stored, lost), state);
        }
    }
}
