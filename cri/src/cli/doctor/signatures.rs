//! The signature policies and the verifiers, and what they make of one image.

use anyhow::Result;
use davit_proto::admin::{JudgeRequest, PullRequest};
use tonic::Code;

use super::{Finding, Report, failure};
use crate::cli::args::Doctor;
use crate::cli::daemon::Daemon;
use crate::cli::output::explain;
use crate::config::Config;

/// A node without any has no finding.
pub fn rules(config: &Config) -> impl Iterator<Item = Finding> {
    config.trust().examine().into_iter().map(|outcome| match outcome {
        Ok(text) => Finding::Fine(text),
        Err(error) => {
            failure(error.to_string(), "mend it; the daemon reads it anew for each image")
        }
    })
}

/// On the registry's copy of the image, if `login` gets that, and on the node's, if it has one.
pub async fn verdicts(
    daemon: &Daemon,
    options: &Doctor,
    login: Option<PullRequest>,
    report: &mut Report,
) -> Result<()> {
    let own = options.image.clone().map(|image| PullRequest { image, ..Default::default() });
    for (image, stored, what) in [(login, false, "a pull"), (own, true, "a container")] {
        if image.is_none() {
            continue;
        }
        let namespace = options.namespace.clone().unwrap_or_default();
        let finding = match daemon.admin().judge(JudgeRequest { image, namespace, stored }).await {
            Ok(reply) => {
                let verdict = reply.into_inner();
                let reasons = verdict.reasons.join("; ");
                match verdict.is_accepted {
                    true => Finding::Fine(format!("{what} would be allowed: {reasons}")),
                    false => failure(
                        format!("{what} would be refused: {reasons}"),
                        "sign the image as the policy asks, or change the policy or the verifier",
                    ),
                }
            }
            Err(status) if stored && status.code() == Code::NotFound => continue,
            Err(status) => failure(
                format!("{what} would fail: {}", explain(status.into())),
                "mend the policy or the registry, whichever this names",
            ),
        };
        report.add("verdict", finding)?;
    }
    Ok(())
}
