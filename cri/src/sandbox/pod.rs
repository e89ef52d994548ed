//! One pod's namespaces, cgroups and shim.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use davit_linux::error::describe;
use davit_linux::oom;
use tokio::sync::OnceCell;

use super::Details;
use super::handlers::Handler;
use super::interfaces::{self, Interface};
use super::kind::{self, Dialled, Kind};
use super::sample::Sample;
use super::sysctls::NetworkSysctls;
use super::{Placement, Sandboxes, Shim, keeper};
use crate::config::HandlerKind;
use crate::fault::require;
use crate::id::PodId;
use crate::request::{ContainerRequest, IdRanges, Isolation, Labels, PidMode, PodRequest};
use crate::spec::{NEWER_FIELDS, Namespace, NamespaceKind, Spec};
use crate::trace::Tracer;
use crate::{layout, record, task};

pub struct Sandbox {
    pub(super) all: &'static Sandboxes,
    pub(super) id: PodId,
    pub(super) handler: String,
    /// Holds its sockets and the pins of its namespaces.
    pub(super) dir: PathBuf,
    isolation: Isolation,
    pub(super) network: Option<PathBuf>,
    /// A pod that has lost its record has none, unless its shim is found.
    placement: OnceLock<Placement>,
    /// Unknown if the pod has lost its record.
    kind: Option<HandlerKind>,
    /// Set once it has started, or has been found again.
    pub(super) shim: OnceLock<Shim>,
    /// [`Self::ran_out_of_memory`], once that has been asked.
    oom_verdict: OnceCell<bool>,
}

/// What a start will do.
pub struct Launch {
    /// Those of `davit-runtime pod`.
    flags: Vec<OsString>,
    sysctls: NetworkSysctls,
}

impl Sandbox {
    /// The oldest version of the protocol in which a daemon can take over a pod that is placed so.
    pub fn version(placement: Option<&Placement>) -> u32 {
        if placement.is_some_and(Placement::has_scopes) { 2 } else { 1 }
    }

    /// It makes nothing yet. `network` is the pin of the pod's network namespace.
    pub fn new(
        all: &'static Sandboxes,
        id: &PodId,
        pod: &PodRequest,
        placement: Option<Placement>,
        network: Option<&Path>,
    ) -> Self {
        Self {
            all,
            id: id.clone(),
            handler: pod.handler.clone(),
            dir: all.layout.pod_dir(id),
            isolation: pod.isolation,
            network: network.map(Into::into),
            kind: placement.as_ref().map(Placement::kind),
            placement: placement.map_or_else(OnceLock::new, OnceLock::from),
            shim: OnceLock::new(),
            oom_verdict: OnceCell::new(),
        }
    }

    pub fn placement(&self) -> Placement {
        self.placement.get().cloned().unwrap_or_default()
    }

    pub(super) fn handler(&self) -> Result<&'static Handler> {
        self.all.handlers.get(&self.handler)
    }

    pub(super) fn handler_kind(&self) -> HandlerKind {
        self.kind.unwrap_or_default()
    }

    pub(super) fn kind(&self) -> &'static dyn Kind {
        kind::of(self.handler_kind())
    }

    pub(super) fn is_on_record(&self) -> bool {
        self.kind.is_some()
    }

    /// An older davit would take a pod in a sandboxed runtime for one of its own.
    pub fn record_version(&self) -> record::Version {
        if self.has_guest() { record::Version::Second } else { record::Version::First }
    }

    /// Refuses `what` unless the pod's processes are the host's, under a runtime with runc's
    /// command line.
    pub fn require_native(&self, what: &str) -> Result<()> {
        let handler = &self.handler;
        require!(
            !self.has_guest(),
            Unimplemented,
            "{what} is not possible in a sandbox of the runtime handler {handler:?}"
        );
        Ok(())
    }

    pub fn user_namespace(&self) -> Option<PathBuf> {
        self.isolation.user.map(|_| self.dir.join("user"))
    }

    /// The host's id of the group of root, if the pod has a user namespace.
    pub(super) fn root_group(&self) -> Option<u32> {
        self.isolation.user.map(|ids| ids.gids.host_id)
    }

    pub(super) fn pid_namespace(&self) -> Option<PathBuf> {
        (self.isolation.pid == PidMode::Shared).then(|| self.dir.join("pid"))
    }

    /// Those that every container shares, each with its name under `/proc/PID/ns`.
    fn pins(&self) -> impl Iterator<Item = (NamespaceKind, &str, PathBuf)> {
        let pins = [
            (NamespaceKind::User, "user", self.user_namespace()),
            (NamespaceKind::Network, "net", self.network.clone()),
            (NamespaceKind::Uts, "uts", self.isolation.network.then(|| self.dir.join("uts"))),
            (NamespaceKind::Ipc, "ipc", self.isolation.ipc.then(|| self.dir.join("ipc"))),
        ];
        pins.into_iter().filter_map(|(kind, name, path)| Some((kind, name, path?)))
    }

    pub(super) fn shared_namespaces(&self) -> Vec<Namespace> {
        self.pins().map(|(kind, _, path)| Namespace { kind, path: Some(path) }).collect()
    }

    /// Its namespaces and its own cgroup, as an OCI configuration would name them.
    pub fn as_spec(&self) -> (Vec<Namespace>, PathBuf) {
        (self.shared_namespaces(), self.placement().cgroups_path(&self.id))
    }

    /// It changes nothing.
    pub fn plan(&self, pod: &PodRequest) -> Result<Launch> {
        let Isolation { network, user, .. } = self.isolation;
        let mut flags = Vec::from_iter(self.pins().map(|(_, name, path)| match name {
            "net" if user.is_none() => format!("--network={}", path.display()),
            _ => format!("--pin={name}={}", path.display()),
        }));
        flags.extend(self.pid_namespace().map(|path| format!("--pin=pid={}", path.display())));
        if let Some(IdRanges { uids, gids }) = user {
            flags.push(format!("--uid-map=0 {} {}", uids.host_id, uids.length));
            flags.push(format!("--gid-map=0 {} {}", gids.host_id, gids.length));
        }
        if !pod.config.hostname.is_empty() {
            flags.push(format!("--hostname={}", pod.config.hostname));
        }
        if let Some(Labels { process, mount }) = &pod.labels {
            flags.push(format!("--labels={process}={mount}"));
        }
        let mut sysctls = NetworkSysctls::defaults(user);
        for (key, value) in pod.config.linux.iter().flat_map(|linux| &linux.sysctls) {
            let fits = !key.contains(['=', '\0']) && !value.contains('\0');
            require!(fits, InvalidArgument, "invalid sysctl {key:?}");
            // The runtime refuses what would change the host.
            if !(network && sysctls.take(key, value, user)?) {
                flags.push(format!("--sysctl={key}={value}"));
            }
        }
        if let Some(placement) = self.placement.get().filter(|place| !place.has_scopes()) {
            flags.push(format!("--cgroup={}", placement.child(&self.id).display()));
        }
        Ok(Launch { flags: flags.into_iter().map(Into::into).collect(), sysctls })
    }

    pub async fn start(&self, launch: &Launch, trace: &Tracer) -> Result<()> {
        let start = async {
            let (flags, own_network) = (launch.flags.clone(), self.network.is_some());
            let shim =
                Shim::start(&self.all.handlers, &self.dir, &self.id, flags, own_network).await;
            let _ = self.shim.set(shim.context("create the pod's namespaces and shim")?);
            Ok(())
        };
        trace.step("create the namespaces and the shim", start).await
    }

    /// The part of a start that the network need not wait for.
    pub async fn finish_start(&self, trace: &Tracer) -> Result<()> {
        let (id, placement) = (self.id.clone(), self.placement());
        let pids = self.shim.get().filter(|_| placement.has_scopes()).map(Shim::pids);
        let Some(pids) = pids else { return Ok(()) };
        let start = move || placement.start_scope(&id, &pids);
        trace.blocking_step("start the systemd scope", start).await
    }

    /// The part of a start that must wait for the network.
    pub async fn tune_network(&self, launch: Launch, trace: &Tracer) -> Result<()> {
        let Some(namespace) = self.network.clone() else { return Ok(()) };
        trace
            .blocking_step("set the network's sysctls", move || launch.sysctls.set(&namespace))
            .await
    }

    /// Finds again one that an earlier daemon of this boot started. Returns whether it still runs.
    /// Blocks.
    pub fn find(&self) -> Result<bool> {
        let Some(shim) = Shim::find(&self.dir)? else {
            if let Some(log) = keeper::log_tail(&self.dir).ok().filter(|log| !log.is_empty()) {
                tracing::warn!(pod = &*self.id, log, "the pod's shim has ended");
            }
            return Ok(false);
        };
        Ok(self.shim.set(shim).is_ok())
    }

    /// As [`Self::find`], after waiting for a start that the earlier daemon left in flight.
    pub async fn settle(&self) -> Result<()> {
        if let Some(shim) = Shim::find_settled(&self.dir).await? {
            let placement = shim.pid().and_then(|pid| Placement::of_shim(pid, &self.id));
            let _ = (placement.map(|found| self.placement.set(found)), self.shim.set(shim));
        }
        Ok(())
    }

    /// Refuses a container that the pod's runtime could not run as asked.
    pub async fn admit(&self, request: &ContainerRequest) -> Result<()> {
        let (handler, settings) = (&self.handler, &self.handler()?.settings);
        require!(
            settings.kind == self.handler_kind(),
            FailedPrecondition,
            "the runtime handler {handler:?} was of another kind when the pod started"
        );
        self.kind().admit(handler, request)?;
        require!(
            !request.volumes.iter().any(|volume| volume.recursive_read_only)
                || self.handler()?.features().await.recursive_read_only,
            InvalidArgument,
            "the runtime handler {handler:?} has no recursive read-only mounts"
        );
        Ok(())
    }

    /// As [`Self::admit`], for what plugins and devices have added.
    pub async fn admit_spec(&self, spec: &Spec) -> Result<()> {
        let handler = &self.handler;
        self.kind().admit_spec(handler, &self.handler()?.settings, spec)?;
        for (place, _) in spec.newer_fields().iter().enumerate().filter(|(_, used)| **used) {
            let is_known = self.handler()?.recent_features().await.newer_fields[place];
            let (field, _) = NEWER_FIELDS[place];
            require!(
                is_known,
                FailedPrecondition,
                "the runtime handler {handler:?} has no {field}"
            );
        }
        Ok(())
    }

    /// Resolves once it can start nothing more, because its shim, its reaper or its sandbox
    /// container has died.
    pub async fn broken(self: &Arc<Self>) {
        let Some(shim) = self.shim.get() else { return };
        tokio::select! {
            () = shim.broken() => {}
            Some(why) = Box::pin(self.guest_ended()) => {
                return tracing::info!(pod = &*self.id, why, "the pod's sandbox container has ended");
            }
        }
        if let Some(death) = shim.death() {
            let (pod, obituary) = (self.id.clone(), with_log(death, self.dir.clone()));
            tokio::spawn(async move {
                let why = obituary.await;
                tracing::warn!(pod = &*pod, why, "the pod's sandbox has broken");
            });
        }
    }

    /// How its shim or reaper has ended, and the shim's last words, unless we ended them.
    pub(super) async fn obituary(&self) -> Option<String> {
        let death = match self.shim.get() {
            Some(shim) => shim.death()?,
            None => "the shim ended while no daemon ran".into(),
        };
        Some(with_log(death, self.dir.clone()).await)
    }

    /// Whether the OOM killer took its shim, which has died. The shim lives within the pod's limit,
    /// and is next if a victim's memory is not freed at once, or is in a tmpfs. Ask before its
    /// cgroup is removed. If systemd has done that, the kernel's log is left.
    pub(super) async fn ran_out_of_memory(&self) -> bool {
        let (id, cgroup) = (self.id.clone(), self.cgroup_of(&self.id));
        let look = move || match cgroup.as_deref().and_then(oom::kills_in) {
            Some(kills) => Ok(kills > 0),
            None => Ok(oom::logged_victims().iter().any(|victim| victim.contains(&*id))),
        };
        *self.oom_verdict.get_or_init(async || task::blocking(look).await.unwrap_or(false)).await
    }

    /// `ips` are the pod's.
    pub async fn dial(&self, ips: &[String], port: u16) -> Dialled {
        let ips = Vec::from_iter(ips.iter().flat_map(|ip| ip.parse()));
        self.kind().dial(self, &ips, port).await
    }

    pub fn sample(&self) -> Result<Option<Sample>> {
        let path = self.placement.get().map(|place| self.all.tree.path(place.parent.as_ref()));
        Sample::take(path.transpose()?.as_deref())
    }

    /// Of its shim and its reaper alone, without its containers.
    pub fn own_sample(&self) -> Result<Option<Sample>> {
        Sample::take(self.cgroup_of(&self.id).as_deref())
    }

    /// A pod on the host's network has none of its own.
    pub fn interfaces(&self) -> Result<Vec<Interface>> {
        let pid = self.shim.get().and_then(Shim::pid).filter(|_| self.network.is_some());
        pid.map_or(Ok(Vec::new()), interfaces::of_process)
    }

    pub fn details(&self) -> Details {
        let (pid, directory) = (self.shim.get().and_then(Shim::pid), self.dir.clone());
        Details { pid, cgroup: self.placement().parent, directory }
    }

    /// The directory of a container's cgroup.
    pub(super) fn cgroup_of(&self, id: &str) -> Option<PathBuf> {
        self.all.tree.path(&self.placement.get()?.child(id)).ok()
    }

    /// Kills the shim. It takes no lock, so that it can end a start that hangs.
    pub async fn end(self: &Arc<Self>, trace: &Tracer) -> Result<()> {
        let Some(shim) = self.shim.get() else { return Ok(()) };
        self.end_guest(trace).await;
        let end = async {
            shim.kill().await?;
            self.end_runtime_calls().await
        };
        trace.step("end the shim", end).await
    }

    /// Kills the runtimes that a dead shim had in flight, which would go on to start containers, and
    /// the sandbox that it drove.
    pub(super) async fn end_runtime_calls(&self) -> Result<()> {
        let (all, id, placement) = (self.all, self.id.clone(), self.placement.get().cloned());
        let Some(placement) = placement else { return Ok(()) };
        let names = [Some(id.to_string()), self.has_guest().then(|| self.guest_name())];
        let destroy = move |name: String| placement.destroy_child(&all.tree, &name);
        task::blocking(move || names.into_iter().flatten().try_for_each(destroy)).await
    }

    /// Kills what is in a container's cgroup, and removes that. Blocks.
    pub(super) fn destroy_cgroup_of(&self, id: &str) -> Result<()> {
        self.placement.get().map_or(Ok(()), |place| place.destroy_child(&self.all.tree, id))
    }

    /// Kills what is left, and removes its cgroups.
    pub async fn release(self: &Arc<Self>, trace: &Tracer) -> Result<()> {
        self.clear_up_guest(trace).await?;
        let (all, id, placement) = (self.all, self.id.clone(), self.placement.get().cloned());
        let Some(placement) = placement else { return Ok(()) };
        let destroy = move || placement.destroy(&all.tree, &id);
        trace.blocking_step("remove the pod's cgroups", destroy).await
    }

    /// Unpins its namespaces, and deletes its files. Blocks.
    pub fn remove(&self) -> Result<()> {
        layout::remove(&self.dir)
    }
}

async fn with_log(death: String, dir: PathBuf) -> String {
    match task::blocking(move || keeper::log_tail(&dir)).await {
        Ok(words) if words.is_empty() => death,
        Ok(words) => format!("{death}, and the shim's log ends with {words:?}"),
        Err(error) => format!("{death}; cannot {}", describe(&error)),
    }
}
