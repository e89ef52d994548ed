//! One module per subcommand, or per family of small ones.

pub mod checkpoint;
pub mod create;
pub mod events;
pub mod exec;
pub mod features;
pub mod host;
pub mod inspect;
pub mod lifecycle;
pub mod pod;
pub mod probe;
pub mod reaper;
pub mod restore;
pub mod sandbox;
pub mod spec;
pub mod update;

use std::io::Write;

/// Prints a line. A reader that has gone is an error, not a panic.
pub fn print(text: impl std::fmt::Display) -> anyhow::Result<()> {
    Ok(writeln!(std::io::stdout(), "{text}")?)
}
