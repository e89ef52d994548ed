//! Who still uses other programs than those that are installed, as after a security update.

use anyhow::Result;
use davit_proto::admin::OutdatedRequest;

use super::{Finding, warning};
use crate::cli::daemon::Daemon;

pub async fn find(daemon: &Daemon) -> Result<Vec<Finding>> {
    const RESTART: &str = "`systemctl restart davit`; pods keep running";
    let outdated = match daemon.admin().outdated(OutdatedRequest {}).await {
        Err(status) if status.code() == tonic::Code::Unimplemented => {
            return Ok(vec![warning("the daemon is older than this command", RESTART)]);
        }
        // A program is missing, say, which another check reports.
        Err(status) => return Ok(vec![Finding::Skipped(status.message().into())]),
        Ok(reply) => reply.into_inner(),
    };
    let mut findings = Vec::new();
    if outdated.daemon {
        findings.push(warning("the daemon uses an older runtime than is installed", RESTART));
    }
    for program in ["runtime", "shim", "reaper"] {
        let pods = outdated.pods.iter().filter(|pod| pod.programs.iter().any(|one| one == program));
        let names: Vec<_> = pods.map(|pod| format!("{}/{}", pod.namespace, pod.name)).collect();
        let remedy = if program == "runtime" && outdated.daemon {
            "restart the daemon, which hands the new one on"
        } else {
            "if the update mends it, recreate these pods, or drain the node"
        };
        if !names.is_empty() {
            let problem = format!("pods that use an older {program}: {}", names.join(" "));
            findings.push(warning(problem, remedy));
        }
    }
    if findings.is_empty() {
        findings.push(Finding::Fine("every pod uses those that are installed".into()));
    }
    Ok(findings)
}
