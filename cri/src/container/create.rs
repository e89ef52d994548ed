//! CreateContainer: the root, the volumes, the bundle and the record. No process starts yet.

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use davit_image::{Image, Lease, Reference};
use davit_linux::process::Process;
use davit_linux::signal::Signal;
use davit_linux::{clock, file};
use davit_proto::cri::{self, ContainerEventType, NamespaceMode};
use davit_rootdir::RootDir;

use super::rootfs::Overlay;
use super::volumes::Volumes;
use super::{Container, host_signal, name_of, tracer};
use crate::fault::{fault, report, require};
use crate::id::Id;
use crate::layout::text;
use crate::node::Node;
use crate::pod::Pod;
use crate::pod::isolation::{self, PidMode};
use crate::record::{self, ContainerRecord};
use crate::{spec, task};

impl Node {
    pub async fn create_container(
        self: &Arc<Self>,
        pod: Arc<Pod>,
        config: cri::ContainerConfig,
    ) -> Result<Id> {
        let named = config.metadata.as_ref().is_some_and(|metadata| !metadata.name.is_empty());
        require!(named, InvalidArgument, "a container needs metadata with a name");
        let (node, trace) = (self.clone(), tracer(&pod, &config));
        self.container_names
            .claim(name_of(&pod.id, &config), async move { node.add_container(pod, config).await })
            .await
            .inspect_err(|error| trace.refusal("create the container", error))
    }

    async fn add_container(
        self: &Arc<Self>,
        pod: Arc<Pod>,
        config: cri::ContainerConfig,
    ) -> Result<Id> {
        let _pod_stays = pod.lifecycle.read().await;
        pod.ready_shim()?;
        let handler = pod.record().handler.clone();
        if config.mounts.iter().any(|mount| mount.recursive_read_only) {
            let supported = self.handlers.get(&handler)?.supports_recursive_read_only().await;
            require!(
                supported,
                InvalidArgument,
                "the runtime handler {handler:?} has no recursive read-only mounts"
            );
        }
        let apparmor = self.apparmor_profile(spec::security_context(&config)).await?;

        let (node, own_pod, id) = (self.clone(), pod.clone(), Id::random()?);
        let container = task::blocking(move || {
            // They are dropped only after the clean-up, as the layers may be mounted until then.
            let mut leases = Vec::new();
            match node.assemble(&id, &own_pod, config, apparmor, &mut leases) {
                Ok(record) => Container::new(&node, id, own_pod, record, leases),
                Err(error) => {
                    report(&id, "remove a half-made container", node.delete_container_files(&id));
                    Err(error)
                }
            }
        })
        .await?;
        self.list_container(&container);
        self.events.publish(ContainerEventType::ContainerCreatedEvent, &container.id, &pod);
        Ok(container.id.clone())
    }

    pub fn list_container(&self, container: &Arc<Container>) {
        container.pod.adopt(container);
        self.containers.insert(container.id.clone(), container.clone());
    }

    /// The directory is made first and the record last. Recovery removes one without the other.
    fn assemble(
        &self,
        id: &Id,
        pod: &Pod,
        mut config: cri::ContainerConfig,
        apparmor: Option<String>,
        leases: &mut Vec<Lease>,
    ) -> Result<ContainerRecord> {
        let (created_at, trace) = (clock::now(), tracer(pod, &config));
        let requested = config.image.clone().unwrap_or_default();
        require!(!requested.image.is_empty(), InvalidArgument, "a container needs an image");
        let (image, lease) = self.images.lease(&requested.image).ok_or_else(|| {
            fault!(NotFound, "image {:?} not found; pull it first", requested.image)
        })?;
        let layers = lease.dirs();
        leases.push(lease);
        let log_path = log_path(&pod.record().config.log_directory, &config.log_path)?;

        let (dir, bundle, store) =
            (self.layout.container_dir(id), self.layout.bundle(id), self.layout.images());
        [&dir, &bundle].iter().try_for_each(|dir| {
            file::create_private_dir(dir).with_context(|| format!("create {}", dir.display()))
        })?;
        let user_namespace = pod.isolation.user.as_ref().map(|(pin, _)| pin.as_path());
        let id_map = user_namespace.map(|namespace| (namespace, store.as_path()));
        let overlay = Overlay {
            layers,
            writable: Some(&dir),
            volatile: self.config().volatile_roots,
            id_map,
        };
        trace.step_here("mount the root", || overlay.mount(&bundle.join("rootfs")))?;
        let root = RootDir::open(bundle.join("rootfs"))?;

        let mut volumes = Volumes {
            node: self,
            bundle: &bundle,
            dir: &dir,
            user_namespace,
            root_ids: pod.isolation.root_ids(),
            leases,
        };
        let volumes = trace.step_here("prepare the volumes", || {
            volumes.prepare(&config.mounts, &image.config.volumes, &root)
        })?;
        let pid = self.pid_namespace(pod, &config, &bundle)?;
        let request = spec::Request {
            node: self,
            id,
            pod,
            config: &config,
            image: &image.config,
            root: &root,
            volumes,
            pid,
            apparmor,
        };
        let user = trace.step_here("write the bundle", || {
            let (spec, user) = request.build()?;
            let written =
                file::replace(&bundle.join("config.json"), &serde_json::to_vec(&spec)?, 0o600);
            written.context("write config.json").map(|()| user)
        })?;

        config.envs = Vec::new();
        let (image_name, image_ref) = image_names(&image, &requested);
        let record = ContainerRecord {
            pod_id: pod.id.to_string(),
            created_at,
            boot_id: self.host.boot_id.clone(),
            image_name,
            image_id: image.id.to_string(),
            image_ref,
            layers: leases.iter().flat_map(Lease::keys).collect(),
            user,
            stop_signal: stop_signal(config.stop_signal(), &image.config.stop_signal).number(),
            log_path,
            config,
            ..Default::default()
        };
        trace.step_here("record the container", || {
            record::save(&self.layout.container_record(id), &record)
        })?;
        Ok(record)
    }

    /// A container gets no more of the host than its pod has.
    fn pid_namespace(
        &self,
        pod: &Pod,
        config: &cri::ContainerConfig,
        bundle: &Path,
    ) -> Result<PidMode> {
        let options = spec::security_context(config)
            .and_then(|context| context.namespace_options.clone())
            .unwrap_or_default();
        Ok(match (isolation::mode(options.pid)?, &pod.isolation.pid) {
            (NamespaceMode::Target, _) => {
                PidMode::Shared(self.pin_target(pod, &options.target_id, bundle)?)
            }
            (NamespaceMode::Container, _) | (_, PidMode::PerContainer) => PidMode::PerContainer,
            (_, PidMode::Shared(pin)) => PidMode::Shared(pin.clone()),
            (_, PidMode::Host) => PidMode::Host,
        })
    }

    /// Pins another container's PID namespace. By StartContainer its pid could be a stranger's.
    fn pin_target(&self, pod: &Pod, target: &str, bundle: &Path) -> Result<PathBuf> {
        let target = self.containers.get(target).context("the target of the PID namespace")?;
        require!(
            target.pod.id == pod.id,
            InvalidArgument,
            "the target container {} is in another pod",
            target.id
        );
        let not_running =
            || fault!(FailedPrecondition, "the target container {} is not running", target.id);
        let process =
            target.pid().and_then(|pid| Process::open(pid).ok()).ok_or_else(not_running)?;
        let pin = bundle.join("pid");
        std::fs::File::create(&pin)?;
        rustix::mount::mount_bind(format!("/proc/{}/ns/pid", process.pid()), &pin)
            .map_err(|_| not_running())?;
        let cgroup = self.host.cgroups.path(&davit_linux::cgroup::name_of(process.pid())?)?;
        if cgroup.starts_with(&target.cgroup) && !process.has_exited() {
            Ok(pin)
        } else {
            Err(not_running())
        }
    }
}

/// Empty, which discards the output, unless both parts are given.
fn log_path(directory: &str, name: &str) -> Result<String> {
    if directory.is_empty() || name.is_empty() {
        return Ok(String::new());
    }
    let climbs = Path::new(name).components().any(|part| part == Component::ParentDir);
    require!(!climbs, InvalidArgument, "the log path {name:?} leaves the pod's log directory");
    Ok(text(&std::path::absolute(directory)?.join(name.trim_start_matches('/'))))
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
