//! How a container's state moves. `docs/architecture.md` has the diagram.

use super::Change;
use crate::sandbox::{Exit, State};

/// The one transition function. It returns what a move amounts to, or `None` if the news is stale
/// and nothing may move: a start, a wait and a teardown can all report on one container.
pub fn transition(from: &State, to: &State) -> Option<&'static [Change]> {
    use State::{Created, Exited, Running, Unknown};
    Some(match (from, to) {
        (Created, Unknown) | (Unknown, Created) => &[],
        (Created | Unknown, Running(_)) => &[Change::Started],
        (Created | Unknown, Exited(Exit { run: Some(_), .. })) => {
            &[Change::Started, Change::Stopped]
        }
        (Created | Unknown | Running(_), Exited(_)) => &[Change::Stopped],
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sandbox::{Cause, Run};

    #[test]
    fn a_container_starts_once_and_an_exit_is_final() {
        let exit = |run| State::Exited(Exit { run, code: 0, finished_at: 0, cause: Cause::Ended });
        let run = Run::default();
        let states =
            [State::Created, State::Unknown, State::Running(run), exit(None), exit(Some(run))];
        let show = |from, to| transition(from, to).map_or("-".into(), |all| format!("{all:?}"));
        let moves =
            states.each_ref().map(|from| states.each_ref().map(|to| show(from, to)).join(" "));
        let from_created = "- [] [Started] [Stopped] [Started, Stopped]";
        let from_unknown = "[] - [Started] [Stopped] [Started, Stopped]";
        assert_eq!(
            moves,
            [from_created, from_unknown, "- - - [Stopped] [Stopped]", "- - - - -", "- - - - -"]
        );
    }
}
