//! CRIU's log, which alone says why it failed.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use davit_linux::error::found;

/// How much of the log's end is searched for errors.
const TAIL: u64 = 256 << 10;
/// How many errors are quoted, and how many characters of each.
const MAX_ERRORS: usize = 5;
const MAX_LINE: usize = 240;

pub struct Log {
    pub dir: File,
    pub name: &'static str,
    /// Whether an error should point to it. The daemon deletes it with a checkpoint's images.
    pub is_kept: bool,
    path: PathBuf,
}

impl Log {
    /// Removes an earlier one, whose errors would pass for this run's.
    pub fn new(dir: &Path, name: &'static str) -> Result<Self> {
        let (path, dir) = (dir.join(name), super::open_dir(dir)?);
        found(std::fs::remove_file(&path)).with_context(|| format!("remove {}", path.display()))?;
        Ok(Self { dir, name, is_kept: true, path })
    }

    /// The error for a failure of CRIU, given what it said or did last.
    pub fn explain(&self, last: &str) -> anyhow::Error {
        let tail = self.tail().unwrap_or_default();
        // CRIU first tries out the kernel, and that is where one that does not suit it gives up.
        let unfit = tail.contains("when initializing kerndat");
        let verdict = if unfit { "CRIU is unfit for this kernel" } else { "CRIU failed" };
        let errors = errors(&tail);
        let causes = if errors.is_empty() { shorten(last) } else { errors.join("; ") };
        let place = self.is_kept.then(|| format!(" (its log is {})", self.path.display()));
        anyhow!("{verdict}: {causes}{}", place.unwrap_or_default())
    }

    fn tail(&self) -> std::io::Result<String> {
        let (mut file, mut bytes) = (File::open(&self.path)?, Vec::new());
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(TAIL)))?;
        file.take(TAIL).read_to_end(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }
}

/// The last errors in a log, without their times and places in CRIU's source.
fn errors(log: &str) -> Vec<String> {
    let errors = log.lines().filter_map(|line| line.split_once("Error (")?.1.split_once("): "));
    // Where it may not raise its limit of files, CRIU says so and carries on.
    let errors =
        errors.map(|(_, text)| text).filter(|text| !text.contains("RLIMIT_NOFILE for self"));
    let mut last: Vec<_> = errors.rev().take(MAX_ERRORS).map(shorten).collect();
    last.reverse();
    last
}

/// The text may come from a hostile image.
fn shorten(text: &str) -> String {
    text.trim().chars().filter(|c| !c.is_control()).take(MAX_LINE).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_last_errors_are_quoted_and_only_so_much_of_each() {
        let line = |n| format!("(00.1) fine\n(00.2) 1: Error (criu/a.c:7): {n}\x1b{:900}.\n", "");
        let quoted = errors(&(0..9).map(line).collect::<String>());
        assert_eq!(quoted.iter().map(|text| text.trim()).collect::<String>(), "45678");
        assert!(quoted.iter().all(|text| text.len() == MAX_LINE));
    }
}
