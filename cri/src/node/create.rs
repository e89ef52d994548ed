//! CreateContainer: the root, the spec, the bundle and the record. No process starts yet.

use std::sync::Arc;

use anyhow::{Context, Result};
use davit_image::{ErrorKind, Image, Reference};
use davit_linux::signal::Signal;
use davit_proto::bounded::weight;
use davit_proto::cri;
use davit_proto::nri::{Event, Subject};
use futures_util::FutureExt;

use super::announce::Told;
use super::checkpoint::Origin;
use super::plugins::{self, Vetted};
use super::records::ContainerRecord;
use super::{Change, Container, Node, Pod, disk_limit};
use crate::config::{DiskLimit, HandlerKind};
use crate::fault::require;
use crate::host::selinux;
use crate::id::ContainerId;
use crate::memory::{CLIENTS, Need, RECORDS};
use crate::nri::{Adjusted, Draft, Surroundings, Turn};
use crate::request::{
    ContainerRequest, ImageVolume, Labels, PidChoice, Target, container_name, host_signal,
};
use crate::spec::{Edits, Facts, Namespace, NamespaceKind, Spec};
use crate::storage::{Owner, Prepared};
use crate::{cdi, host};

pub async fn create_container(
    node: &'static Node,
    pod: Arc<Pod>,
    request: ContainerRequest,
) -> Result<ContainerId> {
    create_from(node, pod, request, None).await
}

/// With an `origin`, the container will resume from that.
pub(super) async fn create_from(
    node: &'static Node,
    pod: Arc<Pod>,
    request: ContainerRequest,
    origin: Option<Origin>,
) -> Result<ContainerId> {
    let name = container_name(&pod.id, &request.config);
    // The request is copied into the spec, the bundle and the record, whether or not its caller stays.
    let copies = 5 * weight(&request.config) + weight(&request.sandbox);
    let share = CLIENTS.take(Need::Work, copies + (64 << 10))?;
    node.container_names
        .claim(name, create(node, pod, request, origin).inspect(|_| drop(share)))
        .await
}

async fn create(
    node: &'static Node,
    pod: Arc<Pod>,
    request: ContainerRequest,
    origin: Option<Origin>,
) -> Result<ContainerId> {
    let _pod_stays = pod.lifecycle.read().await;
    pod.require_ready()?;
    pod.sandbox.admit(&request).await?;
    let record = ContainerRecord {
        pod_id: pod.id.to_string(),
        config: cri::ContainerConfig { envs: Vec::new(), ..request.config.clone() },
        created_at: davit_linux::clock::now(),
        boot_id: node.host.boot_id.clone(),
        log_path: request.log_path.clone(),
        debugs: request.debugs.as_ref().map(|target| target.id.clone()).unwrap_or_default(),
        resumes: origin.is_some(),
        ..Default::default()
    };
    let memory = RECORDS.take(Need::Essential, Container::weight(&record))?;
    let container = Container::new(node, ContainerId::random()?, pod.clone(), record, memory);
    if let Err(error) = assemble(node, &container, request, origin).await {
        container.discard("remove a half-made container").await;
        return Err(error);
    }
    Ok(container.id.clone())
}

/// The record comes last. Recovery removes whatever has none. The plugins' turn lasts until the
/// container is listed, so that they can update it as soon as they have heard of it.
async fn assemble(
    node: &'static Node,
    container: &Arc<Container>,
    mut request: ContainerRequest,
    origin: Option<Origin>,
) -> Result<()> {
    let pod = &container.pod.request;
    let labels = node.host.selinux.label_container(pod, &request)?;
    let limit = disk_limit::of_container(node, [&pod.config, &request.sandbox]).await?;
    // A privileged container can lift any limit, and gVisor hands no such call to the host.
    let needs_guard = limit.is_some()
        && !request.security.privileged
        && node.sandboxes.settings(pod)?.kind != HandlerKind::Runsc;
    admit_images(node, container, &mut request).await?;
    let apparmor = host::apparmor::profile(node.host, &request).await?;
    let devices = cdi::names(&request.config);
    let _memory = node.storage.admit(&request.image).await?;
    let source = origin.clone();
    let built = container.blocking(move |container| {
        let root = prepare_root(node, container, &request, labels.as_ref(), limit)?;
        let build = || build_spec(node, container, &request, &root, apparmor, labels.as_ref());
        let spec = container.trace.step_here("build the spec", build)?;
        source.iter().try_for_each(|source| source.fill(container, &root))?;
        note_image(container, &root.image);
        container.keep_environment(request.config.envs).map(|()| spec)
    });
    let spec = built.await?;
    let user = (spec.process().user.uid, spec.process().user.gid);
    let spec = spec.apply(device_edits(node, container, devices, user).await?)?;

    let turn = node.plugins.turn().await;
    let (spec, updates) = consult(node, container, spec, &turn).await?;
    container.pod.sandbox.admit_spec(&spec).await?;
    let spec = if needs_guard { spec.guard_quota(node.host)? } else { spec };
    origin.iter().try_for_each(|origin| origin.admit(&spec))?;
    let stored = container.blocking(move |container| {
        container.trace.step_here("write the bundle", || container.task.write_spec(&spec))?;
        note_user(container, &spec);
        container.make_room(0)?;
        container.save("record the container")
    });
    stored.await?;
    plugins::apply(node, updates).await;
    container.told.reach(Told::Made);
    node.list_container(container);
    container.pod.emit(Change::Created, Some(container));
    container.tell(Event::PostCreateContainer, &turn).await;
    Ok(())
}

/// Puts the root's image and each volume's before the rules of the pod's namespace. An image that
/// was judged is from then on asked for by its id, as a name could move to another meanwhile.
async fn admit_images(
    node: &Node,
    container: &Container,
    request: &mut ContainerRequest,
) -> Result<()> {
    let (store, namespace) = (&node.storage.images, &container.pod.request.metadata.namespace);
    let written = request.config.image.as_ref().map_or("", |image| &image.user_specified_image);
    if let Some(id) = store.admit(&request.image, written, namespace).await? {
        request.image = id.to_string();
    }
    for volume in request.volumes.iter_mut().filter_map(|volume| volume.image.as_mut()) {
        match store.admit(&volume.name, &volume.written, namespace).await {
            Ok(Some(id)) => volume.name = id.to_string(),
            Ok(None) => {}
            Err(error) if error.kind() == ErrorKind::Untrusted => return Err(error.into()),
            Err(error) => return Err(error).context(ImageVolume::FAILED),
        }
    }
    Ok(())
}

/// Lets the plugins adjust the spec. Also returns the updates of others that they ask for.
async fn consult(
    node: &Node,
    container: &Container,
    spec: Spec,
    turn: &Turn<'_>,
) -> Result<(Spec, Vec<Vetted>)> {
    let (config, pod) = (node.config(), &container.pod);
    let name = container.record().config.metadata.clone().unwrap_or_default().name;
    if !turn.has_a_say(&config, &pod.request.config.annotations, &name) {
        return Ok((spec, Vec::new()));
    }
    let subject = Subject { container: Some(container.describe_barely()), ..pod.whole_subject()? };
    container.told.reach(Told::Made);
    let around = Surroundings { host: node.host, config, trace: &container.trace };
    let draft = Draft { spec, resources: container.resources() };
    let Adjusted { draft: Draft { spec, resources }, view, updates } =
        turn.create(subject, draft, &around).await?;
    container.keep_view(view);
    if resources != container.resources() {
        container.record().config.linux.get_or_insert_default().resources = Some(resources);
    }
    Ok((spec, plugins::vet_or_refuse(node, updates).await?))
}

fn prepare_root(
    node: &Node,
    container: &Container,
    request: &ContainerRequest,
    labels: Option<&Labels>,
    limit: Option<DiskLimit>,
) -> Result<Prepared> {
    let Pod { sandbox, request: pod, files, .. } = &*container.pod;
    let owner = Owner {
        user_namespace: sandbox.user_namespace(),
        root_ids: pod.isolation.root_ids(),
        label: labels.map(|labels| labels.mount.clone()),
        relabels: selinux::relabels_volumes(pod, request),
        limit,
    };
    if let Some(shared) = labels.and_then(|labels| selinux::label_to_share(pod, labels)) {
        files.label(pod, &shared)?;
    }
    let mut root = container.root.prepare(request, &owner, node.config().volatile_roots)?;
    if let Some(Target { files, .. }) = &request.debugs {
        root.volumes.push(container.root.show(files, Target::DIRECTORY.as_ref())?);
    }
    Ok(root)
}

fn build_spec(
    node: &Node,
    container: &Container,
    request: &ContainerRequest,
    root: &Prepared,
    apparmor: Option<String>,
    labels: Option<&Labels>,
) -> Result<Spec> {
    let (pod, target) = (&container.pod, pid_target(node, &container.pod, &request.pid)?);
    let target = target.as_ref().map(|target| (&target.task, target.state().running()));
    let (handler, image) = (node.sandboxes.settings(&pod.request)?, request.config.image.as_ref());
    let written = image.map(|image| &image.user_specified_image).filter(|name| !name.is_empty());
    let mut place = container.task.place(&request.pid, target)?;
    place.shared.extend(pod.is_for_debugging().then(|| Namespace::new(NamespaceKind::Network)));
    let facts = Facts {
        host: node.host,
        handler,
        image_name: written.or(root.image.tags.first()).unwrap_or(&request.image),
        node_name: host::name(),
        pod_id: &pod.id,
        pod: &pod.request,
        image: &root.image.config,
        place,
        user: root.user.clone(),
        volumes: &root.volumes,
        etc: pod.files.etc(),
        shm: pod.files.shm(&pod.request),
        devices: host::devices::find(request, handler, &node.config())?,
        apparmor,
        labels,
        seccomp: host::seccomp::named_profile(request)?,
    };
    Spec::build(request, facts)
}

/// The container whose PID namespace is asked for.
fn pid_target(node: &Node, pod: &Pod, choice: &PidChoice) -> Result<Option<Arc<Container>>> {
    let PidChoice::Target(prefix) = choice else { return Ok(None) };
    let target = node.containers.get(prefix).context("the target of the PID namespace")?;
    let (is_sibling, id) = (target.pod.id == pod.id, &target.id);
    require!(is_sibling, InvalidArgument, "the target container {id} is in another pod");
    Ok(Some(target))
}

async fn device_edits(
    node: &Node,
    container: &Container,
    names: cdi::Names,
    user: (u32, u32),
) -> Result<Edits> {
    if names.is_empty() {
        return Ok(Edits::default());
    }
    let config = node.config();
    let read = move || cdi::edits(&config.cdi_dirs, &names, user);
    container.trace.blocking_step("read the CDI devices", read).await
}

/// Adds to the record what the image has settled.
fn note_image(container: &Container, image: &Image) {
    let (layers, record) = (container.root.layers(), &mut *container.record());
    (record.image_name, record.image_ref) =
        image_names(image, &record.config.image.clone().unwrap_or_default());
    (record.image_id, record.layers) = (image.id.to_string(), layers.concat());
    record.root_layers = layers.first().and_then(|roots| roots.len().try_into().ok());
    record.stop_signal =
        stop_signal(record.config.stop_signal(), &image.config.stop_signal).number();
}

fn note_user(container: &Container, spec: &Spec) {
    let (user, record) = (&spec.process().user, &mut *container.record());
    (record.user.uid, record.user.gid) = (user.uid.into(), user.gid.into());
    record.user.supplemental_groups =
        user.additional_gids.iter().map(|gid| (*gid).into()).collect();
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
    let is_named =
        |digest: &&String| pinned.as_ref().is_some_and(|start| digest.starts_with(start));
    let digest = image.digests.iter().find(is_named).or(image.digests.first()).unwrap_or(&id);
    let name = named.map(|name| name.to_string()).or(image.tags.first().cloned());
    (name.unwrap_or(digest.clone()), digest.clone())
}

/// An image's unknown signal must not keep its containers from stopping.
fn stop_signal(requested: cri::Signal, images: &str) -> Signal {
    let usable = |signal: &Signal| signal.number() != 0;
    host_signal(requested).or(images.parse().ok().filter(usable)).unwrap_or(Signal::TERM)
}
