//! The log that `--log` and `--log-format` ask for. Callers read the last error from it.

use std::fmt::Display;
use std::fs::{File, OpenOptions};
use std::io::Write;
use std::path::Path;
use std::sync::OnceLock;

use anyhow::{Context, Result};
use davit_linux::clock;

#[derive(Default)]
struct Log {
    file: Option<File>,
    json: bool,
    debug: bool,
}

static LOG: OnceLock<Log> = OnceLock::new();

/// Sends later messages to `path`, or leaves them on standard error.
pub fn init(path: Option<&Path>, json: bool, debug: bool) -> Result<()> {
    let open = |path: &Path| {
        let file = OpenOptions::new().create(true).append(true).open(path);
        file.with_context(|| format!("open the log {}", path.display()))
    };
    let file = path.map(open).transpose()?;
    LOG.get_or_init(|| Log { file, json, debug });
    Ok(())
}

pub fn debug(message: impl Display) {
    if LOG.get().is_some_and(|log| log.debug) {
        write("debug", &message.to_string());
    }
}

/// With `--debug`, notes that a step of a container's start begins. In JSON the line also has
/// the time as a number, `step`, by which the shim knows it.
pub fn step(name: &'static str) {
    match LOG.get() {
        Some(log) if log.debug && log.json => {
            let now = clock::now();
            let time = clock::rfc3339(now);
            log.append(&format!(
                "{{\"level\":\"debug\",\"msg\":{name:?},\"time\":\"{time}\",\"step\":{now}}}\n"
            ));
        }
        _ => debug(name),
    }
}

/// For `--log-pid`: notes, as JSON, the pid of the process that has been started.
pub fn started(pid: i32) -> Result<()> {
    let time = clock::rfc3339(clock::now());
    let line = format!(
        "{{\"level\":\"info\",\"msg\":\"started\",\"time\":\"{time}\",\"started\":{pid}}}\n"
    );
    let mut file = LOG.get().and_then(|log| log.file.as_ref()).context("--log-pid needs --log")?;
    file.write_all(line.as_bytes()).context("log the pid")
}

pub fn warn(message: impl Display) {
    write("warning", &message.to_string());
}

/// Logs the error that ends this run. It also goes to standard error, as plain text under
/// the heading.
pub fn error(heading: &str, message: &str) {
    let log = LOG.get_or_init(Log::default);
    if log.file.is_some() || log.json {
        write("error", message);
    }
    if log.file.is_some() || !log.json {
        let _ = writeln!(std::io::stderr(), "{heading}: {message}");
    }
}

fn write(level: &str, message: &str) {
    let log = LOG.get_or_init(Log::default);
    let time = clock::rfc3339(clock::now());
    let line = if log.json {
        format!("{}\n", serde_json::json!({"level": level, "msg": message, "time": time}))
    } else {
        format!("time=\"{time}\" level={level} msg={message:?}\n")
    };
    log.append(&line);
}

impl Log {
    fn append(&self, line: &str) {
        // There is nowhere left to report a log that cannot be written.
        let _ = match self.file.as_ref() {
            Some(mut file) => file.write_all(line.as_bytes()),
            None => std::io::stderr().write_all(line.as_bytes()),
        };
    }
}
