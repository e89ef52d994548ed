//! An operator at a shell: lines run in the scratch directory, with `davit` on PATH.

use std::process::{Command, Stdio};

use crate::isolation::scratch;
use crate::process::{Service, shell};

fn script(line: &str) -> String {
    let bin = crate::program("davit").with_file_name("");
    format!("cd {}; PATH={}:$PATH; exec 2>&1; {line}", scratch().display(), bin.display())
}

/// Runs a line that must succeed. Returns both streams.
#[track_caller]
pub fn operator(line: &str) -> String {
    let (code, shown) = attempt(line);
    assert_eq!(code, 0, "`{line}`: {shown}");
    shown
}

/// Returns the line's exit code, and both streams.
pub fn attempt(line: &str) -> (i32, String) {
    let output = Command::new("sh").args(["-ec", &script(line)]).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Checks that a line ends with this code, and says these words.
#[track_caller]
pub fn assert_fails(line: &str, code: i32, words: &str) {
    let (actual, shown) = attempt(line);
    assert!(actual == code && shown.contains(words), "`{line}` gave {actual}: {shown}");
}

/// Starts one command, which writes to the file `name` and reads from a pipe.
pub fn in_background(name: &str, command: &str) -> Service {
    shell(&script(&format!(": >{name}")));
    let line = script(&format!("exec {command} >{name} 2>&1"));
    Service::start(Command::new("sh").args(["-c", &line]).stdin(Stdio::piped()))
}

/// Waits until the file `name` holds these words, and returns it.
pub async fn shown(name: &str, words: &str) -> String {
    crate::eventually(&format!("{words:?} in {name}"), async || {
        std::fs::read_to_string(scratch().join(name)).ok().filter(|text| text.contains(words))
    })
    .await
}

/// Checks that these parts occur in the text, in this order.
#[track_caller]
pub fn assert_shows(text: &str, parts: &[&str]) {
    let mut rest = text;
    for part in parts {
        rest = rest
            .split_once(part)
            .unwrap_or_else(|| panic!("no {part:?} in its place in:\n{text}"))
            .1;
    }
}
