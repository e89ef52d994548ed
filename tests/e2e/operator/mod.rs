//! The operator's commands, the settings, the log and the metrics.

mod doctor;
mod manners;
mod monitoring;
mod pods;
mod run;
mod settings;
mod trace;

use davit_tests::operator::*;
pub use doctor::DOCTOR;
pub use monitoring::{ADDRESS as METRICS_ADDRESS, metric};

use crate::prelude::*;

/// A name that tries to colour, clear and reorder the terminal, and to forge a line.
const HOSTILE: &str = "evil\n\u{1b}[2J\u{9b}31m\u{202e}\"forged";

fn hostile_pod() -> cri::PodSandboxConfig {
    host_pod("web").with(|config| config.metadata.as_mut().unwrap().name = HOSTILE.into())
}

#[track_caller]
fn assert_inert(text: &str) {
    let on_one_line = text.lines().all(|line| line.contains("evil") || !line.contains("forged"));
    let acts = text.contains(['\u{1b}', '\u{9b}', '\u{202e}']);
    assert!(text.contains("forged") && on_one_line && !acts, "{text:?}");
}

/// Sends SIGHUP, and waits for the daemon's verdict.
async fn reload(node: &Node) {
    let verdicts = || {
        let log = node::daemon_log();
        log.matches("reloaded the settings").count() + log.matches("cannot reload").count()
    };
    let before = verdicts();
    process::signal(node.daemon_pid(), Signal::HUP);
    until("the reload", async || verdicts() > before).await;
}

fn drop_in(text: &str) {
    std::fs::create_dir_all(scratch().join("config.d")).unwrap();
    std::fs::write(scratch().join("config.d/50-test.toml"), text).unwrap();
}
