//! CreateContainer and RemoveContainer: how a container comes to be listed, and ceases to be.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use davit_image::{Image, Reference};
use davit_linux::signal::Signal;
use davit_proto::cri;

use super::container::Remains;
use super::records::ContainerRecord;
use super::teardown::Holdings;
use super::{Change, Container, Node, Pod};
use crate::counts::COUNTS;
use crate::fault::{report, require};
use crate::id::ContainerId;
use crate::request::{ContainerRequest, PidChoice, container_name, host_signal};
use crate::spec::{Edits, Facts, Spec};
use crate::storage::{Owner, Prepared};
use crate::task::{self, lock};
use crate::trace::Tracer;
use crate::{cdi, host, record};

impl Node {
    /// No process starts yet.
    pub async fn create_container(
        &'static self,
        pod: Arc<Pod>,
        request: ContainerRequest,
    ) -> Result<ContainerId> {
        let name = container_name(&pod.id, &request.config);
        self.container_names.claim(name, self.add_container(pod, request)).await
    }

    async fn add_container(
        &'static self,
        pod: Arc<Pod>,
        request: ContainerRequest,
    ) -> Result<ContainerId> {
        let _pod_stays = pod.lifecycle.read().await;
        pod.require_ready()?;
        pod.sandbox.admit(&request).await?;
        let (id, created_at) = (ContainerId::random()?, davit_linux::clock::now());
        let draft = Arc::new(Draft {
            node: self,
            apparmor: host::apparmor::profile(self.host, &request).await?,
            holdings: Holdings::new(self, &id, Some(&pod), created_at, &[]),
            trace: pod.trace.of_container(&request.name),
            pod: pod.clone(),
            created_at,
            request,
        });
        let record = draft.assemble().await;
        if record.is_err() {
            report(&id, "remove a half-made container", draft.holdings.undo().await);
        }
        let container = Container::new(id.clone(), pod.clone(), draft.holdings.clone(), record?);
        self.list_container(&container);
        pod.emit(Change::Created, Some(&container));
        Ok(id)
    }

    pub(super) fn list_container(&self, container: &Arc<Container>) {
        container.pod.adopt(container);
        self.containers.insert(container.id.clone(), container.clone());
    }

    pub async fn remove_container(&self, container: &Container) -> Result<()> {
        report(&container.id, "stop the container", container.stop(Duration::ZERO).await);
        container.release().await?;
        let mut remains = container.lifecycle.lock().await;
        if *remains == Remains::Nothing {
            return Ok(());
        }
        container.holdings.remove(&container.trace).await?;
        *remains = Remains::Nothing;
        let dropped = container.dropped_log_bytes().await;
        lock(&COUNTS).dropped_by_removed += dropped;
        self.container_names.release(&container.name(), &container.id).await;
        self.containers.remove(&container.id);
        container.pod.disown(container);
        container.pod.emit(Change::Deleted, Some(container));
        Ok(())
    }
}

/// A container that is being made.
struct Draft {
    node: &'static Node,
    pod: Arc<Pod>,
    request: ContainerRequest,
    apparmor: Option<String>,
    created_at: i64,
    holdings: Arc<Holdings>,
    trace: Tracer,
}

impl Draft {
    /// The record comes last. Recovery removes whatever has none.
    async fn assemble(self: &Arc<Self>) -> Result<ContainerRecord> {
        let own = self.clone();
        let (spec, image) = task::blocking(move || {
            let root = own.prepare_root()?;
            Ok((own.trace.step_here("build the spec", || own.build_spec(&root))?, root.image))
        })
        .await?;
        let spec = spec.apply(self.device_edits().await?)?;
        let own = self.clone();
        task::blocking(move || {
            own.trace.step_here("write the bundle", || own.holdings.task.write_spec(&spec))?;
            own.trace.step_here("record the container", || own.record(&spec, &image))
        })
        .await
    }

    fn prepare_root(&self) -> Result<Prepared> {
        let user_namespace = self.pod.sandbox.user_namespace();
        let owner = Owner { user_namespace, root_ids: self.pod.request.isolation.root_ids() };
        let volatile = self.node.config().volatile_roots;
        self.holdings.root.prepare(&self.request, &owner, volatile, &self.trace)
    }

    fn build_spec(&self, root: &Prepared) -> Result<Spec> {
        let (Self { pod, request, .. }, target) = (self, self.pid_target()?);
        let target = target.as_ref().map(|target| (target.task(), target.state().running()));
        let facts = Facts {
            host: self.node.host,
            node_name: host::name(),
            pod_id: &pod.id,
            pod: &pod.request,
            image: &root.image.config,
            place: self.holdings.task.place(&request.pid, target)?,
            user: root.user.clone(),
            volumes: &root.volumes,
            etc: pod.files.etc(),
            shm: pod.files.shm(&pod.request),
            devices: host::devices::find(request)?,
            apparmor: self.apparmor.clone(),
            seccomp: host::seccomp::named_profile(request)?,
        };
        Spec::build(request, facts)
    }

    /// The container whose PID namespace this one asks for.
    fn pid_target(&self) -> Result<Option<Arc<Container>>> {
        let PidChoice::Target(prefix) = &self.request.pid else { return Ok(None) };
        let target = self.node.containers.get(prefix).context("the target of the PID namespace")?;
        let (is_sibling, id) = (target.pod.id == self.pod.id, &target.id);
        require!(is_sibling, InvalidArgument, "the target container {id} is in another pod");
        Ok(Some(target))
    }

    async fn device_edits(&self) -> Result<Edits> {
        let (names, config) = (cdi::names(&self.request.config), self.node.config());
        if names.is_empty() {
            return Ok(Edits::default());
        }
        self.trace
            .blocking_step("read the CDI devices", move || cdi::edits(&config.cdi_dirs, &names))
            .await
    }

    fn record(&self, spec: &Spec, image: &Image) -> Result<ContainerRecord> {
        let (request, user) = (&self.request, &spec.process().user);
        let (image_name, image_ref) = image_names(image, &request.image);
        let record = ContainerRecord {
            pod_id: self.pod.id.to_string(),
            config: cri::ContainerConfig { envs: Vec::new(), ..request.config.clone() },
            created_at: self.created_at,
            boot_id: self.node.host.boot_id.clone(),
            image_name,
            image_id: image.id.to_string(),
            image_ref,
            layers: self.holdings.root.layers(),
            user: cri::LinuxContainerUser {
                uid: user.uid.into(),
                gid: user.gid.into(),
                supplemental_groups: user.additional_gids.iter().map(|gid| (*gid).into()).collect(),
            },
            stop_signal: stop_signal(request.config.stop_signal(), &image.config.stop_signal)
                .number(),
            log_path: request.log_path.clone(),
            ..Default::default()
        };
        record::save(&self.holdings.record_path, &record).map(|()| record)
    }
}

/// A readable name and a `repository@digest`, both from the repository that the user named.
fn image_names(image: &Image, requested: &cri::ImageSpec) -> (String, String) {
    let id = image.id.to_string();
    let is_id = |name: &str| {
        id.starts_with(name) || id.split_once(':').is_some_and(|(_, hex)| hex.starts_with(name))
    };
    let named =
        [&requested.user_specified_image, &requested.image].into_iter().find(|name| !is_id(name));
    let named = named.and_then(|name| name.parse::<Reference>().ok());
    let pinned = named.as_ref().map(|name| {
        let digest = name.digest().map(ToString::to_string).unwrap_or_default();
        format!("{}/{}@{digest}", name.registry(), name.repository())
    });
    let digest = image
        .digests
        .iter()
        .find(|digest| pinned.as_ref().is_some_and(|prefix| digest.starts_with(prefix)));
    let digest = digest.or(image.digests.first()).unwrap_or(&id).clone();
    (
        named
            .map(|name| name.to_string())
            .or(image.tags.first().cloned())
            .unwrap_or(digest.clone()),
        digest,
    )
}

/// An image's unknown signal must not keep its containers from stopping.
fn stop_signal(requested: cri::Signal, images: &str) -> Signal {
    let usable = |signal: &Signal| signal.number() != 0;
    host_signal(requested).or(images.parse().ok().filter(usable)).unwrap_or(Signal::TERM)
}
