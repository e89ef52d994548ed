//! A container's states, and the moves between them. `docs/architecture.md` has the diagram.

use super::Change;
use crate::sandbox::{Exit, Report, Run};

#[derive(Clone, Debug, PartialEq)]
pub enum State {
    Created,
    /// An earlier daemon may have asked for its start, and its sandbox does not say.
    Unknown,
    Running(Run),
    Exited(Exit),
}

impl State {
    /// The one transition function. It returns what the move amounts to, or `None` if the news is
    /// stale and nothing moves: a start, a wait and a teardown can all report on one container.
    pub(super) fn advance(&mut self, to: Self) -> Option<&'static [Change]> {
        use State::{Created, Exited, Running, Unknown};
        let changes: &[Change] = match (&*self, &to) {
            (Created, Unknown) | (Unknown, Created) => &[],
            (Created | Unknown, Running(_)) => &[Change::Started],
            (Created | Unknown, Exited(Exit { run: Some(_), .. })) => {
                &[Change::Started, Change::Stopped]
            }
            (Created | Unknown | Running(_), Exited(_)) => &[Change::Stopped],
            _ => return None,
        };
        *self = to;
        Some(changes)
    }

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

    /// What a record keeps. A doubt is not stored, as each daemon asks afresh.
    pub(super) fn report(self) -> Option<Report> {
        match self {
            Self::Created | Self::Unknown => None,
            Self::Running(run) => Some(Report::Running(run)),
            Self::Exited(exit) => Some(Report::Exited(exit)),
        }
    }
}

impl From<Report> for State {
    fn from(report: Report) -> Self {
        match report {
            Report::Running(run) => Self::Running(run),
            Report::Exited(exit) => Self::Exited(exit),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sandbox::Cause;

    #[test]
    fn a_container_starts_once_and_an_exit_is_final() {
        let exit = |run| State::Exited(Exit { run, code: 0, finished_at: 0, cause: Cause::Ended });
        let run = Run::default();
        let states =
            [State::Created, State::Unknown, State::Running(run), exit(None), exit(Some(run))];
        let moves = states.clone().map(|from| {
            let each = states.iter().map(|to| {
                let mut state = from.clone();
                let changes = state.advance(to.clone());
                assert_eq!(&state, if changes.is_some() { to } else { &from });
                changes.map_or("-".into(), |changes| format!("{changes:?}"))
            });
            each.collect::<Vec<_>>().join(" ")
        });
        let from_created = "- [] [Started] [Stopped] [Started, Stopped]";
        let from_unknown = "[] - [Started] [Stopped] [Started, Stopped]";
        assert_eq!(
            moves,
            [from_created, from_unknown, "- - - [Stopped] [Stopped]", "- - - - -", "- - - - -"]
        );
    }
}
