//! RestorePod: a pod and its containers are made from the request alone, as any others are, and
//! then given the checkpoint's files. Each container resumes at its start.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use davit_proto::bounded::weight;
use davit_proto::cri::ContainerConfig;
use futures_util::FutureExt;

use super::intent::{self, Intent, Recorded};
use super::likeness;
use crate::fault::{fault, persevere, report, require};
use crate::id::{self, ContainerId, PodId};
use crate::memory::{CLIENTS, Need};
use crate::node::create::create_from;
use crate::node::{Container, Node, Pod, run_pod};
use crate::request::{Cancel, ContainerRequest, PodRequest};
use crate::spec::Spec;
use crate::storage::Prepared;
use crate::storage::checkpoint::{self, Checkpoint, SavedContainer};
use crate::task::{self, lock};

/// The memory for unpacking and copying files.
const MEMORY: usize = 2 << 20;

/// The names of the pods that are being restored. A second call must not join the first one's pod,
/// which either might remove.
static RESTORING: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

pub struct Restore {
    pub path: PathBuf,
    pub pod: PodRequest,
    pub containers: Vec<ContainerConfig>,
}

/// One of a checkpoint's containers.
#[derive(Clone)]
pub struct Origin {
    checkpoint: Arc<Checkpoint>,
    number: usize,
}

/// Returns the new pod, and each container's name and id.
pub async fn restore_pod(
    node: &'static Node,
    request: Restore,
    cancel: Cancel,
) -> Result<(PodId, Vec<(String, ContainerId)>)> {
    let name = request.pod.name();
    let is_first = lock(&RESTORING).insert(name.clone());
    require!(is_first, Aborted, "the pod {name} is being restored already");
    let restored = cancel.explain(restore(node, request, &cancel).await);
    lock(&RESTORING).remove(&name);
    restored
}

async fn restore(
    node: &'static Node,
    Restore { path, pod, containers }: Restore,
    cancel: &Cancel,
) -> Result<(PodId, Vec<(String, ContainerId)>)> {
    let own_cancel = cancel.clone();
    likeness::require_restorable(&pod)?;
    let checkpoint = Arc::new(task::blocking(move || Checkpoint::open(&path, own_cancel)).await?);
    let saved = checkpoint.manifest.containers.iter().map(|one| &one.config);
    let configs =
        saved.chain(&containers).map(weight).sum::<usize>() + weight(&checkpoint.manifest.pod);
    let _memory = CLIENTS.take(Need::Work, configs + MEMORY)?;
    let containers = pair(&checkpoint, containers, &pod)?;
    node.sandboxes.admit_restore(&pod).await?;

    // Or the next daemon would take that pod for this one, and remove it.
    let name = pod.name();
    if let Some(holder) = intent::pod_named(node, &name) {
        return Err(fault!(AlreadyExists, "the pod name {name} is reserved for {}", holder.id));
    }
    let intent = Intent { pod: name, ..Intent::default() };
    let recorded = task::blocking(move || intent.record(node, &id::random_hex()?)).await?;
    let mut made = None;
    let build = async {
        let pod = made.insert(node.pods.get(&run_pod(node, pod).boxed().await?)?);
        let containers = populate(pod, checkpoint, containers, cancel).await?;
        cancel.check()?;
        recorded.forget().await.map(|()| (pod.id.clone(), containers))
    };
    let built = build.await;
    if built.is_err() {
        roll_back(recorded, made).await;
    }
    built
}

async fn populate(
    pod: &Arc<Pod>,
    checkpoint: Arc<Checkpoint>,
    containers: Vec<(ContainerConfig, Origin)>,
    cancel: &Cancel,
) -> Result<Vec<(String, ContainerId)>> {
    if pod.request.isolation.ipc {
        let own = pod.clone();
        let fill = move || checkpoint::restore_shm(&checkpoint, own.files.shm(&own.request));
        pod.trace.blocking_step("restore the shared memory", fill).await?;
    }
    let mut made = Vec::new();
    for (config, origin) in containers {
        cancel.check()?;
        let request = ContainerRequest::parse(config, None, &pod.request)?;
        let name = request.name.clone();
        let id = create_from(pod.node, pod.clone(), request, Some(origin)).boxed().await;
        let id = id.with_context(|| format!("restore the container {name:?}"))?;
        made.push((name, id));
    }
    Ok(made)
}

/// Matches each of the request's containers with the checkpoint's of the same name.
fn pair(
    checkpoint: &Arc<Checkpoint>,
    configs: Vec<ContainerConfig>,
    pod: &PodRequest,
) -> Result<Vec<(ContainerConfig, Origin)>> {
    let saved = &checkpoint.manifest.containers;
    let (mut unpaired, mut pairs) = (BTreeSet::from_iter(0..saved.len()), Vec::new());
    for config in configs {
        let ContainerRequest { name, config, .. } = ContainerRequest::parse(config, None, pod)?;
        let absent = || fault!(InvalidArgument, "the checkpoint has no container {name:?}");
        let number = saved.iter().position(|one| one.name() == name).ok_or_else(absent)?;
        require!(
            unpaired.remove(&number),
            InvalidArgument,
            "the container {name:?} is named twice"
        );
        likeness::require_own_processes(&config)
            .and_then(|()| likeness::compare_requests(&config, &saved[number].config))
            .with_context(|| format!("restore the container {name:?}"))?;
        pairs.push((config, Origin { checkpoint: checkpoint.clone(), number }));
    }
    match unpaired.first().map(|number| saved[*number].name()) {
        Some(name) => {
            Err(fault!(InvalidArgument, "the request lacks the checkpoint's container {name:?}"))
        }
        None => Ok(pairs),
    }
}

/// If it fails, it goes on in the background.
async fn roll_back(recorded: Recorded, pod: Option<Arc<Pod>>) {
    const WHAT: &str = "remove a half-restored pod";
    if let failed @ Err(_) = recorded.undo(pod.as_ref()).await {
        report("", WHAT, failed);
        tokio::spawn(async move { persevere("", WHAT, || recorded.undo(pod.as_ref())).await });
    }
}

impl Origin {
    fn saved(&self) -> &SavedContainer {
        &self.checkpoint.manifest.containers[self.number]
    }

    /// The user has been looked up by now, so the checkpoint's `/etc/passwd` has no say. Blocks.
    pub fn fill(
        &self,
        container: &Container,
        prepared @ Prepared { image, .. }: &Prepared,
    ) -> Result<()> {
        let (id, saved) = (image.id.to_string(), &self.saved().image_id);
        require!(
            !image.is_arriving,
            FailedPrecondition,
            "its image is still arriving; try again later"
        );
        require!(
            id == *saved,
            FailedPrecondition,
            "the request differs from the checkpoint in its image: it asks for {id}, and that has {saved:.80}"
        );
        let (Container { root, trace, .. }, Self { checkpoint, number }) = (container, self);
        trace.step_here("restore the container's files", || {
            root.restore(checkpoint, *number, prepared)
        })?;
        trace
            .step_here("copy the checkpoint's images", || root.keep_images(checkpoint, *number))?;
        container.prepare_for_criu_log(&root.images())
    }

    /// For the spec as the plugins have left it.
    pub fn admit(&self, spec: &Spec) -> Result<()> {
        likeness::compare(&likeness::traits(spec)?, &self.saved().traits)
    }
}
