//! What should have gone, and is still there. It is only named: nothing is deleted.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use davit_proto::cri::{self, PodSandboxState};

use super::{Finding, warning};
use crate::cli::daemon::Daemon;
use crate::cli::output::short;
use crate::cli::{pod, run};
use crate::config::Config;
use crate::id::Id;

/// A pod is not listed while it starts, which a CNI plugin can make take minutes.
const SETTLED: Duration = Duration::from_secs(300);

pub async fn find(daemon: &Daemon, config: &Config) -> Result<Vec<Finding>> {
    let (root, state) = (&config.root, &config.state);
    // Files first: what is removed meanwhile is then gone at the second look, below.
    let places = [
        root.join("pods"),
        root.join("networks"),
        root.join("etc"),
        root.join("containers"),
        state.join("pods"),
        state.join("containers"),
    ];
    let files: Vec<_> = places.iter().flat_map(|dir| entries(dir)).collect();
    let leases = config.cni().network().ok().and_then(|network| network.lease_dir());
    let leases = leases.as_deref().map(entries).unwrap_or_default();

    let pods = pod::list(daemon).await?;
    let containers =
        daemon.runtime().list_containers(cri::ListContainersRequest::default()).await?;
    let containers = containers.into_inner().containers.into_iter().map(|one| one.id);
    let known: BTreeSet<_> = pods.iter().map(|pod| pod.id.clone()).chain(containers).collect();
    let is_stray = |id: &str, path: &Path| {
        let age = || path.symlink_metadata().ok()?.modified().ok()?.elapsed().ok();
        Id::parse(id).is_some() && !known.contains(id) && age().is_some_and(|age| age > SETTLED)
    };
    let pod_ids = |wanted: &dyn Fn(&cri::PodSandbox) -> bool| {
        pods.iter().filter(|pod| wanted(pod)).map(|pod| short(&pod.id).to_owned()).collect()
    };
    let paths = |paths: &[PathBuf], wanted: &dyn Fn(&Path) -> bool| {
        paths.iter().filter(|path| wanted(path)).map(|path| path.display().to_string()).collect()
    };
    let records =
        [&files[..], &entries(&root.join("images/images")), &entries(&root.join("images/l"))]
            .concat();

    let kinds: [(&str, Vec<String>, &str); 5] = [
        (
            "pods of a `davit run` that was killed",
            pod_ids(&run::request::is_abandoned),
            "`davit pod rm` them",
        ),
        (
            "pods that are not ready, but still hold their network",
            pod_ids(&|pod| {
                pod.state() != PodSandboxState::SandboxReady
                    && root.join("networks").join(&pod.id).exists()
            }),
            "`davit pod rm` says why; with --force it removes them anyway",
        ),
        (
            "files of no pod or container",
            paths(&files, &|path| {
                is_stray(&path.file_name().unwrap_or_default().to_string_lossy(), path)
            }),
            "`systemctl restart davit` sweeps them up; its log says why if it cannot",
        ),
        (
            "addresses reserved for no pod of davit's",
            paths(&leases, &|path| {
                let lease = std::fs::read_to_string(path).unwrap_or_default();
                is_stray(lease.lines().next().unwrap_or_default(), path)
            }),
            "delete these files, unless another runtime uses the same network",
        ),
        (
            "damaged records that were set aside",
            paths(&records, &|path| path.extension().is_some_and(|kind| kind == "torn")),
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

fn entries(dir: &Path) -> Vec<PathBuf> {
    std::fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

fn some_of(items: &[String]) -> String {
    match items.split_at_checked(5) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(" "), rest.len()),
        _ => items.join(" "),
    }
}
