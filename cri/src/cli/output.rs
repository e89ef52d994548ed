//! All that the commands print goes through here, so that no text can act on the terminal.

use std::fmt;
use std::io::{ErrorKind, Write};

use anyhow::Result;
use davit_linux::error::describe;

use super::daemon::unwrap_status;
use crate::text::inert;

/// Standard output has been closed, as by `head`. That needs no message.
#[derive(Debug)]
pub struct ReaderLeft;

impl ReaderLeft {
    /// As if SIGPIPE had ended us.
    pub const CODE: u8 = 141;

    pub fn or(error: std::io::Error) -> anyhow::Error {
        match error.kind() {
            ErrorKind::BrokenPipe => anyhow::Error::msg(Self),
            _ => anyhow::Error::new(error).context("write the output"),
        }
    }
}

impl fmt::Display for ReaderLeft {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("standard output was closed")
    }
}

/// One line on standard output.
pub fn say(line: &str) -> Result<()> {
    writeln!(std::io::stdout(), "{}", inert(line)).map_err(ReaderLeft::or)
}

/// One line on standard error.
pub fn tell(line: &str) {
    let _ = writeln!(std::io::stderr(), "{}", inert(line));
}

pub fn explain(error: anyhow::Error) -> String {
    describe(&unwrap_status(error))
}

pub fn complain(error: anyhow::Error) {
    tell(&format!("davit: {}", explain(error)));
}

pub fn json(value: &serde_json::Value) -> Result<()> {
    format!("{value:#}").lines().try_for_each(say)
}

/// Prints rows under their headings. A heading that starts with `>` sets its column to the right.
pub fn table(headings: &[&str], rows: &[Vec<String>]) -> Result<()> {
    let titles = headings.iter().map(|title| title.trim_start_matches('>').to_owned()).collect();
    let cells = |row: &Vec<String>| row.iter().map(|cell| clip(cell, 100)).collect();
    let rows: Vec<Vec<String>> = [titles].into_iter().chain(rows.iter().map(cells)).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: Vec<usize> = (0..headings.len()).filter_map(width).collect();
    rows.iter().try_for_each(|row| {
        let mut line = String::new();
        for ((cell, heading), width) in row.iter().zip(headings).zip(&widths) {
            line += &if heading.starts_with('>') {
                format!("{cell:>width$}  ")
            } else {
                format!("{cell:width$}  ")
            };
        }
        say(line.trim_end())
    })
}

/// Text as it will be shown, in at most `width` characters.
pub fn clip(text: &str, width: usize) -> String {
    let text = inert(text);
    if text.chars().count() <= width {
        return text;
    }
    text.chars().take(width.saturating_sub(1)).chain(['…']).collect()
}

/// The first twelve digits of an id or a digest.
pub fn short(digest: &str) -> &str {
    let hex = digest.rsplit(':').next().unwrap_or(digest);
    hex.get(..12).unwrap_or(hex)
}

pub fn size(bytes: u64) -> String {
    indicatif::HumanBytes(bytes).to_string()
}
