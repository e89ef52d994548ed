//! What pods and containers have on disk: images, roots, volumes and the files of `/etc`.

pub mod checkpoint;
mod files;
mod overlay;
mod quota;
mod relabel;
mod usage;
mod user;
pub mod view;
mod volumes;
mod waits;

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use davit_image::{Arrival, Image, Lease, Store};
use davit_rootdir::{RootDir, Usage};
use futures_util::FutureExt;
use tokio::sync::{Semaphore, oneshot};
use tokio_util::task::AbortOnDropHandle;

pub use self::files::PodFiles;
pub use self::overlay::try_overlay;
use self::overlay::{Layers, Overlay, UPPER, WORK};
use self::quota::Project;
pub use self::quota::Quotas;
use self::usage::DiskUsage;
pub use self::usage::{empty_dir_bytes, log_bytes};
pub use self::user::resolve as resolve_user;
pub use self::view::Hold;
use self::view::Holds;
pub use self::volumes::check_propagation;
use crate::config::{Config, DiskLimit};
use crate::fault::{Code, WithCode, fault, require};
use crate::id::ContainerId;
use crate::layout::{self, Layout};
use crate::memory::{CLIENTS, Need, Share};
use crate::request::{ContainerRequest, Volume};
use crate::spec::{self, User};
use crate::task::lock;
use crate::trace::Tracer;

/// How many kibibytes of images' settings are being made into specs at one time.
const SPEC_ROOM: usize = 512;

/// A container that takes longer to make, as on a volume that hangs, lets the next one go ahead.
const LONGEST_TURN: Duration = Duration::from_secs(5);

pub struct Storage {
    pub images: Store,
    pub holds: Holds,
    /// Or why there are none.
    quotas: Result<Quotas>,
    layout: &'static Layout,
}

impl Storage {
    pub fn open(config: &Config, layout: &'static Layout) -> Result<Self> {
        let images = Store::open(&layout.images(), config.image_options()?)?;
        let own =
            Self { images, holds: Holds::default(), quotas: Quotas::open(&layout.root), layout };
        own.require_quotas(config.container_disk_limit, "container_disk_limit").map(|()| own)
    }

    fn quotas(&self) -> Option<&Quotas> {
        self.quotas.as_ref().ok()
    }

    /// Refuses a limit that would not hold. `name` says who asks for it. With a limit, it blocks.
    pub fn require_quotas(&self, limit: Option<DiskLimit>, name: &str) -> Result<()> {
        let held = match (limit, &self.quotas) {
            (None, _) => Ok(()),
            (_, Ok(quotas)) => quotas.require_enforcement(),
            (_, Err(why)) => Err(anyhow!("{why:#}")).code(Code::FailedPrecondition),
        };
        held.with_context(|| format!("{name} cannot be enforced"))
    }

    /// Waits until there is memory to make a container of this image, which holds until the result
    /// is dropped. A spec takes many times what the image's variables and volumes do.
    pub async fn admit(&self, image: &str) -> Result<Option<(oneshot::Sender<()>, Share)>> {
        static KIBIBYTES: Semaphore = Semaphore::const_new(SPEC_ROOM);
        let weight = self.images.find(image).map_or(0, |image| image.config.weight_in_spec() >> 10);
        if weight <= 8 {
            return Ok(None);
        }
        let turn = KIBIBYTES.acquire_many(weight.min(SPEC_ROOM).try_into()?).await?;
        let (at_work, ended) = oneshot::channel();
        tokio::spawn(tokio::time::timeout(LONGEST_TURN, ended).map(|_| drop(turn)));
        Ok(Some((at_work, CLIENTS.take(Need::Work, (16 * weight) << 10)?)))
    }

    /// Images and writable layers share one file system, and the kubelet must see them as one.
    pub fn mount_point(&self) -> PathBuf {
        self.layout.images()
    }

    /// Its directory, and the file system that holds it.
    pub fn disk(&self) -> Result<(&Path, rustix::fs::StatVfs)> {
        let root = &self.layout.root;
        Ok((root, rustix::fs::statvfs(root).with_context(|| format!("examine {root:?}"))?))
    }

    /// Tries a container's root. A full disk is no fault, or the kubelet would stop evicting pods.
    pub fn check(&self) -> Result<()> {
        let root = &self.layout.root;
        let full = || {
            self.disk()
                .is_ok_and(|(_, fs)| fs.f_bavail < 64 || (fs.f_files > 0 && fs.f_favail < 64))
        };
        try_overlay(&root.join("trial"))
            .or_else(|error| if full() { Ok(()) } else { Err(error) })
            .with_context(|| format!("make a container's root in {}", root.display()))
    }
}

/// A container's root and its volumes. All methods that touch them block.
pub struct Root {
    storage: &'static Storage,
    /// Holds the writable layer and the anonymous volumes.
    dir: PathBuf,
    /// Holds the mounts.
    bundle: PathBuf,
    /// Keeps its images' layers on disk.
    leases: Mutex<Vec<Lease>>,
    /// What follows its images while they arrive.
    followers: Mutex<Vec<AbortOnDropHandle<()>>>,
    trace: Tracer,
    usage: DiskUsage,
}

/// Whose files a container's are, and how much they may hold.
pub struct Owner {
    pub user_namespace: Option<PathBuf>,
    /// The host's uid and gid of the container's root.
    pub root_ids: (u32, u32),
    /// Their SELinux label.
    pub label: Option<String>,
    /// Whether the volumes that ask for that label get it.
    pub relabels: bool,
    pub limit: Option<DiskLimit>,
}

/// What a root turned out to hold.
pub struct Prepared {
    pub image: Image,
    pub volumes: Vec<Volume>,
    pub user: User,
    project: Option<Project>,
    label: Option<String>,
}

impl Root {
    /// It makes nothing yet. `layers` are those that an earlier daemon leased for it.
    pub fn new(
        storage: &'static Storage,
        id: &ContainerId,
        created_at: i64,
        layers: &[String],
        trace: Tracer,
    ) -> Self {
        let (dir, bundle) = (storage.layout.container_dir(id), storage.layout.bundle(id));
        let (leases, followers) = Default::default();
        let usage = DiskUsage::new(dir.clone(), storage.quotas(), created_at);
        let root = Self { storage, dir, bundle, leases, followers, trace, usage };
        if !layers.is_empty() {
            root.keep(storage.images.restore_lease(layers), root.id());
        }
        root
    }

    pub fn prepare(
        &self,
        request: &ContainerRequest,
        owner: &Owner,
        volatile: bool,
    ) -> Result<Prepared> {
        let (name, target, trace) = (&request.image, self.bundle.join(spec::ROOT), &self.trace);
        let absent = || fault!(NotFound, "image {name:?} not found; pull it first");
        let (image, layers) = self.lease(name)?.ok_or_else(absent)?;
        require!(
            !image.is_artifact,
            InvalidArgument,
            "{name:?} is an artifact, which cannot be run; mount it as an image volume"
        );
        layout::create(&self.dir).and_then(|()| layout::create(&self.bundle))?;
        let project = self.make_writable_layer(owner.limit)?;
        trace.step_here("mount the root", || self.mount(layers, Some(volatile), owner, &target))?;
        let root = RootDir::open(target)?;
        let prepare =
            || self.prepare_volumes(&request.volumes, &image.config.volumes, &root, owner, project);
        let volumes = trace.step_here("prepare the volumes", prepare)?;
        let user = user::resolve(&request.security, &image.config.user, &root)?;
        self.usage.measure_now();
        Ok(Prepared { image, volumes, user, project, label: owner.label.clone() })
    }

    /// The record stays outside the project, so that a container at its limit can still be recorded.
    fn make_writable_layer(&self, limit: Option<DiskLimit>) -> Result<Option<Project>> {
        overlay::make_writable_layer(&self.dir)?;
        let Some(quotas) = self.storage.quotas() else { return Ok(None) };
        let project = quotas.begin(&self.dir.join(WORK), limit)?;
        project.add(&self.dir.join(UPPER)).map(|()| Some(project))
    }

    /// The image, and its layers.
    fn lease(&self, name: &str) -> Result<Option<(Image, Layers)>> {
        let Some((image, lease)) = self.storage.images.lease(name) else { return Ok(None) };
        let view = format!("{}-{:04}", self.id(), lock(&self.leases).len());
        let gated = lease.gated(&view).with_context(|| format!("image {name:?} has failed"))?;
        let layers = gated.map_or_else(|| Layers::Stored(lease.dirs()), Layers::Gated);
        self.keep(lease, view);
        Ok(Some((image, layers)))
    }

    fn keep(&self, lease: Lease, views: String) {
        for arrival in lease.arrivals() {
            self.while_kept(waits::trace(arrival.clone(), views.clone(), self.trace.clone()));
        }
        lock(&self.leases).push(lease);
    }

    fn id(&self) -> String {
        self.dir.file_name().unwrap_or_default().to_string_lossy().into()
    }

    /// Those of its images that were still arriving when it took them.
    pub fn arrivals(&self) -> Vec<Arrival> {
        lock(&self.leases).iter().flat_map(Lease::arrivals).cloned().collect()
    }

    /// Runs a task that ends with the root's removal at the latest.
    pub fn while_kept(&self, task: impl Future<Output = ()> + Send + 'static) {
        lock(&self.followers).push(AbortOnDropHandle::new(tokio::spawn(task)));
    }

    /// Without `volatile` the overlay has no writable layer.
    fn mount(
        &self,
        layers: Layers,
        volatile: Option<bool>,
        owner: &Owner,
        target: &Path,
    ) -> Result<()> {
        let store = self.storage.layout.images();
        let id_map = owner.user_namespace.as_deref().map(|namespace| (namespace, store.as_path()));
        let writable = volatile.map(|_| self.dir.as_path());
        let label = owner.label.as_deref();
        Overlay { layers, writable, volatile: volatile == Some(true), id_map, label }.mount(target)
    }

    /// The keys of the layers under the root, and then under each image volume.
    pub fn layers(&self) -> Vec<Vec<String>> {
        lock(&self.leases).iter().map(Lease::keys).collect()
    }

    /// The latest figure of all that it has written, and when that was measured. It does not block.
    pub fn usage(&self) -> (i64, Usage) {
        self.usage.latest()
    }

    /// The bytes in the writable layer and in the anonymous volumes, measured now.
    pub fn measure(&self) -> Result<(u64, u64)> {
        let volumes = usage::entries(&self.dir, volumes::ANONYMOUS)?;
        let volumes = volumes.iter().map(|dir| usage::bytes_in(dir)).sum::<Result<_>>()?;
        let layer = match self.usage.charged_bytes()? {
            Some(all) => all.saturating_sub(volumes),
            None => usage::bytes_in(&self.dir.join(UPPER))?,
        };
        Ok((layer, volumes))
    }

    /// Takes the mounts out of the host's table. A running container has copies of its own.
    pub fn detach(&self) -> Result<()> {
        layout::unmount_entries(&self.bundle)
    }

    /// After a reboot. A volatile overlay's files cannot be trusted then, and no one can use them.
    pub fn discard_writes(&self) -> Result<()> {
        Ok(davit_rootdir::remove_tree(&self.dir.join(UPPER))?)
    }

    /// The layers are let go last, as they may be mounted until then.
    pub fn remove(&self) -> Result<()> {
        davit_linux::failure::point("before 'delete the writable layer'")?;
        self.storage.quotas().iter().try_for_each(|quotas| quotas.end(&self.dir.join(WORK)))?;
        if !self.storage.holds.put_off_deletion(&self.dir) {
            davit_rootdir::remove_tree(&self.dir).context("delete the writable layer")?;
        }
        lock(&self.followers).clear();
        lock(&self.leases).clear();
        Ok(())
    }
}
