//! CheckpointContainer and CheckpointPod. The containers are frozen only while their processes and
//! files are copied, and whatever happens they are thawed before the answer.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::sync::Semaphore;

use super::intent::{self, Intent};
use super::{Claim, likeness};
use crate::fault::{fault, report, require};
use crate::node::files::root_layers;
use crate::node::{Container, Pod};
use crate::request::Cancel;
use crate::spec::Spec;
use crate::storage::checkpoint::{self, Documents, Draft, IMAGES, Manifest, Place, SavedContainer};
use crate::{id, task};

/// Each takes a thread, and memory for the names of hard links. Others wait, not yet frozen.
static AT_ONCE: Semaphore = Semaphore::const_new(2);

struct Dump {
    pod: Arc<Pod>,
    containers: Vec<Arc<Container>>,
    /// Whether it is to be restored, and so needs the volumes and `/dev/shm`.
    is_of_pod: bool,
    cancel: Cancel,
}

/// `documents` makes the archive's members that describe the container, and may block.
pub async fn checkpoint_container(
    container: Arc<Container>,
    location: PathBuf,
    documents: fn(&Container) -> Result<Documents>,
    cancel: Cancel,
) -> Result<()> {
    let (pod, containers) = (container.pod.clone(), vec![container.clone()]);
    let dump = Dump { pod, containers, is_of_pod: false, cancel };
    let finish = move |draft: &Draft, cancel: &Cancel| {
        let (dir, log) = (draft.path().join("0"), container.record().log_path.clone());
        let archive =
            checkpoint::write_archive(&dir, &documents(&container)?, log.as_ref(), cancel)?;
        draft.publish_file(&archive, cancel)
    };
    dump.run(move |mark| Place::of_archive(&location, mark), finish).await
}

pub async fn checkpoint_pod(
    pod: Arc<Pod>,
    containers: Vec<Arc<Container>>,
    dir: PathBuf,
    cancel: Cancel,
) -> Result<()> {
    pod.require_ready()?;
    likeness::require_restorable(&pod.request)?;
    check_selection(&pod, &containers)?;
    let (config, chosen) = (pod.request.config.clone(), containers.clone());
    let finish = move |draft: &Draft, cancel: &Cancel| {
        let saved = chosen.iter().map(|one| describe(one)).collect::<Result<_>>()?;
        draft.publish_pod(Manifest::new(config, saved), cancel)
    };
    let dump = Dump { pod, containers, is_of_pod: true, cancel };
    dump.run(move |mark| Place::of_pod(&dir, mark), finish).await
}

fn check_selection(pod: &Pod, containers: &[Arc<Container>]) -> Result<()> {
    require!(!containers.is_empty(), InvalidArgument, "the request names no container");
    let mut names = BTreeSet::new();
    for container in containers {
        let (id, record) = (&container.id, container.record());
        let name = record.config.metadata.clone().unwrap_or_default().name;
        require!(container.pod.id == pod.id, InvalidArgument, "container {id} is in another pod");
        require!(!container.is_debugger, InvalidArgument, "container {id} is a debugger");
        require!(!names.contains(&name), InvalidArgument, "the container {name:?} is named twice");
        names.insert(name);
        likeness::require_own_processes(&record.config)?;
        // Until then its id is not final.
        let image = pod.node.storage.images.find(&record.image_id);
        require!(
            !image.is_some_and(|image| image.is_arriving),
            FailedPrecondition,
            "the image of container {id} is still arriving; try again later"
        );
    }
    Ok(())
}

/// Blocks.
fn describe(container: &Container) -> Result<SavedContainer> {
    container.note_true_image_id();
    let (config, traits) = (container.config()?, likeness::traits(&container.task.spec()?)?);
    let record = container.record();
    let (image_id, image_name) = (record.image_id.clone(), record.image_ref.clone());
    Ok(SavedContainer { config, image_id, image_name, traits })
}

impl Dump {
    /// `place` and `finish` may block. The second makes the checkpoint out of the draft.
    async fn run(
        self,
        place: impl FnOnce(&str) -> Result<Place> + Send + 'static,
        finish: impl FnOnce(&Draft, &Cancel) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let (node, trace, cancel) = (self.pod.node, &self.pod.trace, &self.cancel);
        self.pod.sandbox.require_native("a checkpoint")?;
        self.require_running()?;
        let mark = id::random_hex()?;
        let own_mark = mark.clone();
        let place = task::blocking(move || place(&own_mark)).await?;
        node.sandboxes.require_criu(self.pod.request.labels.is_some()).await?;
        let _turn = tokio::select! {
            turn = AT_ONCE.acquire() => turn?,
            why = cancel.raised() => return Err(why),
        };
        let claims = self.containers.iter().map(|one| Claim::take(one, cancel));
        let claims = claims.collect::<Result<Vec<_>>>()?;

        let intent = Intent {
            containers: self.containers.iter().map(|one| one.id.to_string()).collect(),
            draft: place.draft.as_os_str().as_bytes().into(),
            ..Intent::default()
        };
        let recorded = task::blocking(move || intent.record(node, &mark)).await?;
        let write = async {
            let draft = Arc::new(task::blocking(move || Draft::create(place)).await?);
            let captured = self.capture(&draft).await;
            intent::thaw(&self.containers).await;
            drop(claims);
            captured?;
            let cancel = cancel.clone();
            trace.blocking_step("write the checkpoint", move || finish(&draft, &cancel)).await
        };
        let outcome = cancel.explain(write.await);
        // If this fails, the record stays for the next daemon.
        report(&self.pod.id, "remove the checkpoint's draft", recorded.undo(None).await);
        outcome.inspect(|()| tracing::info!(pod = &*self.pod.id, "checkpoint written"))
    }

    fn require_running(&self) -> Result<()> {
        self.containers.iter().try_for_each(|one| one.running_task().map(drop))
    }

    /// All are frozen before any is copied, so the checkpoint shows them at one instant.
    async fn capture(&self, draft: &Arc<Draft>) -> Result<()> {
        let (own, count) = (draft.clone(), self.containers.len());
        let make = move || (0..count).map(|number| own.add_container(number)).collect();
        let dirs: Vec<_> = task::blocking(make).await?;
        for container in &self.containers {
            self.cancel.check()?;
            container.running_task()?.freeze().await?;
        }
        for (container, dir) in self.containers.iter().zip(dirs) {
            let captured = self.capture_one(container, dir).await;
            captured.with_context(|| format!("checkpoint container {}", container.id))?;
        }
        if self.is_of_pod && self.pod.request.isolation.ipc {
            let (pod, dir, cancel) = (self.pod.clone(), draft.path(), self.cancel.clone());
            let save = move || checkpoint::save_shm(pod.files.shm(&pod.request), &dir, &cancel);
            self.outlast(self.pod.trace.blocking_step("save the shared memory", save)).await?;
        }
        // Otherwise its files may have been deleted while they were read.
        let exited = |_| fault!(Aborted, "a container exited during the checkpoint");
        self.cancel.check().and(self.require_running().map_err(exited))
    }

    async fn capture_one(&self, container: &Arc<Container>, dir: PathBuf) -> Result<()> {
        self.cancel.check()?;
        self.mind_strays(container).await?;
        container.blocking(|own| own.prepare_for_criu_log(&own.task.work_dir())).await?;
        container.task.dump(&dir.join(IMAGES), &self.cancel).await?;
        let (own, cancel, is_of_pod) = (container.clone(), self.cancel.clone(), self.is_of_pod);
        let save = move || {
            own.task.keep_dump_log(&dir)?;
            let (record, spec): (_, Spec) = (own.record().clone(), own.task.spec()?);
            let user = is_of_pod.then_some(&spec.process().user);
            own.root.save_layer(root_layers(&record)?, user, &dir, &cancel)?;
            user.map_or(Ok(()), |user| own.root.save_volumes(user, &dir, &cancel))
        };
        self.outlast(container.trace.blocking_step("save the container's files", save)).await
    }

    /// An archive without them is still worth examining, but a restored pod would lack them.
    async fn mind_strays(&self, container: &Arc<Container>) -> Result<()> {
        let strays = container.blocking(|own| own.task.strays()).await?;
        let Some(pid) = strays.first() else { return Ok(()) };
        let why = format!(
            "process {pid} has lost its parent in a shared PID namespace, and CRIU cannot save it"
        );
        require!(!self.is_of_pod, FailedPrecondition, "{why}");
        tracing::warn!(container = &*container.id, why, "the checkpoint lacks a process");
        Ok(())
    }

    /// Waits for a copy. If that is cancelled, the thaw does not wait for a disk that may hang.
    async fn outlast(&self, copy: impl Future<Output = Result<()>>) -> Result<()> {
        let mut copy = pin!(copy);
        tokio::select! {
            copied = &mut copy => return copied,
            _ = self.cancel.raised() => intent::thaw(&self.containers).await,
        }
        copy.await.and(self.cancel.check())
    }
}
