//! What a runtime has written to its JSON log, as the shim and the daemon both read it. A runtime
//! can write any amount, so only so much is read and kept.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use super::Step;

/// How much of a log's end is read.
const MAX_READ: u64 = 64 << 10;
const MAX_MESSAGE: usize = 4 << 10;

/// The most warnings that are kept of one call.
pub const MAX_WARNINGS: usize = 16;

/// What one call of a runtime has logged.
#[derive(Debug, Default)]
pub struct Report {
    /// Its last error.
    pub error: Option<String>,
    /// Each of them once.
    pub warnings: Vec<String>,
    /// Only `davit-runtime` logs its steps.
    pub steps: Vec<Step>,
    /// That of the process which `davit-runtime` has started with `--log-pid`.
    pub pid: Option<i32>,
}

#[derive(serde::Deserialize)]
struct Line {
    level: String,
    msg: String,
    /// When the step that `msg` names began.
    step: Option<i64>,
    started: Option<i32>,
}

impl Report {
    /// Reads what follows `offset` in a log.
    pub fn read(log: &File, offset: u64) -> io::Result<Self> {
        let end = log.metadata()?.len();
        let start = end.saturating_sub(MAX_READ).max(offset);
        let mut text = vec![0; end.saturating_sub(start).try_into().map_err(io::Error::other)?];
        log.read_exact_at(&mut text, start)?;
        Ok(Self::parse(&text))
    }

    /// Lines that are not a log's are passed over.
    pub fn parse(log: &[u8]) -> Self {
        let (mut report, lines) = (Self::default(), log.split(|byte| *byte == b'\n'));
        for line in lines.filter_map(|line| serde_json::from_slice::<Line>(line).ok()) {
            let (message, warnings) = (shorten(&line.msg), &mut report.warnings);
            report.pid = line.started.or(report.pid);
            match (&*line.level, line.step) {
                (_, Some(began_at)) => report.steps.push(Step { name: message, began_at }),
                ("error", _) => report.error = Some(message),
                ("warning", _) if warnings.len() < MAX_WARNINGS && !warnings.contains(&message) => {
                    warnings.push(message)
                }
                _ => {}
            }
        }
        report
    }
}

/// As much of a runtime's words as an error or a warning holds.
pub fn shorten(message: &str) -> String {
    message[..message.floor_char_boundary(MAX_MESSAGE)].into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_warnings_is_cut_and_does_not_hide_the_error() {
        let line = |level: &str, text: &str| format!("{{\"level\":{level:?},\"msg\":{text:?}}}\n");
        let flood = (0..100).map(|n| line("warning", &format!("{:3}{}", n / 2, "é".repeat(9000))));
        let log = flood.collect::<String>() + "not JSON\n" + &line("error", "the cause");
        let report = Report::parse(log.as_bytes());
        assert_eq!(report.error.as_deref(), Some("the cause"));
        assert_eq!(report.warnings.len(), MAX_WARNINGS);
        assert!(report.warnings[1].starts_with("  1") && report.warnings[1].len() <= MAX_MESSAGE);
    }
}
