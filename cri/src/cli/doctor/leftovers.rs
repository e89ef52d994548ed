//! What should have gone, and is still there. It is only named: nothing is deleted.

use anyhow::Result;
use davit_proto::admin::LeftoversRequest;

use super::{Finding, warning};
use crate::cli::daemon::Daemon;
use crate::cli::output::short;
use crate::cli::{pod, run};

pub async fn find(daemon: &Daemon) -> Result<Vec<Finding>> {
    let left = match daemon.admin().leftovers(LeftoversRequest {}).await {
        Err(status) if status.code() == tonic::Code::Unimplemented => {
            return Ok(vec![Finding::Skipped("the daemon is older than this command".into())]);
        }
        reply => reply?.into_inner(),
    };
    let abandoned = pod::list(daemon).await?.into_iter().filter(run::request::is_abandoned);
    let kinds: [(&str, Vec<String>, &str); 5] = [
        (
            "pods of a `davit run` that was killed",
            abandoned.map(|pod| short(&pod.id).into()).collect(),
            "`davit pod rm` them",
        ),
        (
            "pods that are not ready, but still hold their network",
            left.attached_pods.iter().map(|id| short(id).into()).collect(),
            "`davit pod rm` says why; with --force it removes them anyway",
        ),
        (
            "files of no pod or container",
            left.stray_files,
            "`systemctl restart davit` sweeps them up; its log says why if it cannot",
        ),
        (
            "addresses reserved for no pod of davit's",
            left.stray_addresses,
            "delete these files, unless another runtime uses the same network",
        ),
        (
            "damaged records that were set aside",
            left.torn_records,
            "delete them; if there was no power cut, check the disk",
        ),
    ];
    let found = kinds.into_iter().filter(|(_, items, _)| !items.is_empty());
    let mut findings: Vec<_> = found
        .map(|(kind, items, remedy)| warning(format!("{kind}: {}", some_of(&items)), remedy))
        .collect();
    if findings.is_empty() {
        findings.push(Finding::Fine("none".into()));
    }
    Ok(findings)
}

fn some_of(items: &[String]) -> String {
    match items.split_at_checked(5) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(" "), rest.len()),
        _ => items.join(" "),
    }
}
