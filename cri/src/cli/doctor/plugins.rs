//! The NRI plugins: those that have joined, those that have gone, and those that pods must have.

use davit_proto::admin::{PluginsRequest, PluginsResponse};

use super::{Finding, failure, warning};
use crate::cli::daemon::Daemon;
use crate::config::Config;

pub async fn find(daemon: &Daemon, config: &Config) -> Vec<Finding> {
    let PluginsResponse { joined, problems } = match daemon.admin().plugins(PluginsRequest {}).await
    {
        Ok(reply) => reply.into_inner(),
        Err(status) => {
            return vec![Finding::Skipped(format!("the daemon does not say: {}", status.code()))];
        }
    };
    let mut findings = vec![Finding::Fine(match config.nri_socket() {
        _ if !joined.is_empty() => {
            format!("plugins, in the order of their calls: {}", joined.join(" "))
        }
        Some(socket) => format!("no plugin has joined at {}", socket.display()),
        None => "there is no plugin, and no nri_socket".into(),
    })];
    for (name, why) in problems {
        let remedy =
            "start the plugin again; for an installed one or the socket, restart the daemon";
        findings.push(warning(format!("{name}: {why}"), remedy));
    }
    for name in &config.nri_validator.required_plugins {
        if !joined.iter().any(|full| crate::config::names_plugin(name, full)) {
            let problem =
                format!("{name} is required and has not joined, so containers are refused");
            findings.push(failure(
                problem,
                "start it, or take it out of nri_validator.required_plugins",
            ));
        }
    }
    findings
}
