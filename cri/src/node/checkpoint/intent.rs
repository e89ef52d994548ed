//! The record of a dump or a restore in flight, by which the next daemon undoes it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use futures_util::future::join_all;

use super::Claim;
use crate::fault::{persevere, report};
use crate::node::{Container, Node, Pod};
use crate::request::Cancel;
use crate::{layout, record, task};

#[derive(Clone, PartialEq, prost::Message)]
pub struct Intent {
    /// The ids of the containers that may be frozen.
    #[prost(string, repeated, tag = 1)]
    pub containers: Vec<String>,
    /// The path of the checkpoint's draft.
    #[prost(bytes, tag = 2)]
    pub draft: Vec<u8>,
    /// The name of the pod that is being restored.
    #[prost(string, tag = 3)]
    pub pod: String,
}

/// An intent that is on disk.
#[derive(Clone)]
pub struct Recorded {
    intent: Intent,
    path: PathBuf,
}

fn directory(node: &Node) -> PathBuf {
    node.layout.root.join("checkpoints")
}

impl Intent {
    /// `mark` is unique. Blocks.
    pub fn record(self, node: &Node, mark: &str) -> Result<Recorded> {
        let path = directory(node).join(mark);
        layout::create(&directory(node)).and_then(|()| record::save_synced(&path, &self))?;
        Ok(Recorded { intent: self, path })
    }
}

impl Recorded {
    pub async fn forget(&self) -> Result<()> {
        let path = self.path.clone();
        task::blocking(move || layout::remove_file(&path)).await
    }

    async fn remove_draft(&self) -> Result<()> {
        let draft = PathBuf::from(OsStr::from_bytes(&self.intent.draft));
        let remove =
            move || davit_rootdir::remove_tree(&draft).with_context(|| format!("remove {draft:?}"));
        if self.intent.draft.is_empty() { Ok(()) } else { task::blocking(remove).await }
    }

    /// Undoes all but the freezing. `pod` is the one that was being restored, if it came to be listed.
    pub async fn undo(&self, pod: Option<&Arc<Pod>>) -> Result<()> {
        self.remove_draft().await?;
        if let Some(pod) = pod {
            pod.node.remove_pod(pod).await?;
        }
        self.forget().await
    }
}

pub fn pod_named(node: &Node, name: &str) -> Option<Arc<Pod>> {
    node.pods.all().into_iter().find(|pod| pod.request.name() == name)
}

/// It goes on until each is thawed.
pub async fn thaw(containers: &[Arc<Container>]) {
    let thaw = |one: &Arc<Container>| {
        let one = one.clone();
        async move { persevere(&one.id, "thaw the container", || one.task.thaw()).await }
    };
    join_all(containers.iter().map(thaw)).await;
}

/// Undoes, in the background, what an earlier daemon left in flight.
pub fn recover(node: &'static Node) -> Result<()> {
    for path in layout::entries(&directory(node)) {
        // One that is not whole was followed by no act.
        let Some(intent) = record::read::<Intent>(&path)? else {
            layout::remove_file(&path)?;
            continue;
        };
        let frozen = intent.containers.iter().filter_map(|id| node.containers.get(id).ok());
        let claims = frozen.filter_map(|one| Claim::take(&one, &Cancel::default()).ok()).collect();
        let pod = pod_named(node, &intent.pod);
        tokio::spawn(clear_away(Recorded { intent, path }, claims, pod));
    }
    Ok(())
}

async fn clear_away(recorded: Recorded, claims: Vec<Claim>, pod: Option<Arc<Pod>>) {
    let containers: Vec<_> = claims.iter().map(|claim| claim.0.clone()).collect();
    let release = async {
        for one in &containers {
            report(&one.id, "end the dump of an earlier daemon", one.task.end_dump().await);
        }
        thaw(&containers).await;
        drop(claims);
    };
    // Without its directory, a CRIU that is still at work soon gives up. But that disk may hang.
    let _ = tokio::join!(recorded.remove_draft(), release);
    persevere("", "undo an unfinished checkpoint or restore", || recorded.undo(pod.as_ref())).await;
}
