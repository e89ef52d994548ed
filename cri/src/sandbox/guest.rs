//! The sandbox container, which a sandboxed runtime needs before any other. It has the pod's id, and
//! the pod's directory is its bundle. It runs a copy of `davit-runtime` that only waits.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use davit_linux::signal::Signal;
use davit_linux::{file, mount, selinux};
use davit_proto::cri::LinuxContainerResources as Size;
use davit_proto::shim::{START_SANDBOX, SandboxRequest, StartRequest, Status};
use davit_rootdir::RootDir;
use tokio::runtime::Handle;
use tokio::time::timeout;

use super::{Cause, Exit, Sandbox, State, Task, kind, sysctls};
use crate::config::HandlerKind;
use crate::fault::{fault, report};
use crate::id::ContainerId;
use crate::request::{PidChoice, PodRequest};
use crate::spec::{self, Resources, SandboxFacts, Spec};
use crate::storage::PodFiles;
use crate::text::text;
use crate::trace::Tracer;
use crate::{layout, task};

/// How long a sandbox may take to boot. Nobody can stop a pod before it is listed.
const BOOT: Duration = Duration::from_secs(120);

/// How long its runtime gets to end it, before its cgroup is killed.
const ENDING: Duration = Duration::from_secs(8);

impl Sandbox {
    pub(super) fn has_guest(&self) -> bool {
        self.handler_kind() != HandlerKind::Runc
    }

    /// What the sandbox container's cgroup is named after. The shim's has the pod's id, and cAdvisor
    /// would take a second one with the whole id for the same container.
    pub(super) fn guest_name(&self) -> String {
        format!("sandbox_{}", &self.id[..32])
    }

    fn own_task(self: &Arc<Self>, trace: &Tracer) -> Task {
        let id = ContainerId::of_sandbox(&self.id);
        let (bundle, cgroup) = (self.dir.clone(), self.cgroup_of(&self.guest_name()));
        Task { bundle, cgroup, ..Task::new(&id, self.clone(), trace.clone()) }
    }

    /// The last part of a start, since these runtimes take over the network as they find it.
    pub async fn start_guest(
        self: &Arc<Self>,
        pod: &PodRequest,
        files: &PodFiles,
        annotations: impl FnOnce() -> BTreeMap<String, String>,
        trace: &Tracer,
    ) -> Result<()> {
        let Some(kind) = self.kind().guest(self).await? else { return Ok(()) };
        let (own, handler) = (self.own_task(trace), self.handler()?);
        let size = pod.config.linux.clone().unwrap_or_default();
        let spec = Spec::sandbox(SandboxFacts {
            host: self.all.host,
            pod,
            // A guest gives one PID namespace to all that name the same path, and this must head it.
            place: own.place(&PidChoice::Pod, None)?,
            etc: files.etc(),
            shm: files.shm(pod),
            annotations: annotations(),
            sysctls: sysctls::for_guest(pod),
            limits: self.limits(size.resources, size.overhead).unwrap_or_default(),
        });
        let (sandbox, json) = (self.clone(), spec::to_json(&spec)?);
        let label = pod.labels.as_ref().map(|labels| selinux::mount_option(&labels.mount));
        let write = move || sandbox.write_bundle(&json, label);
        trace.blocking_step("write the sandbox's bundle", write).await?;

        let container = Some(StartRequest {
            id: self.id.to_string(),
            bundle: text(&self.dir),
            runtime: handler.program_for_shim().await,
            runtime_root: text(&handler.root),
            cgroup: text(own.cgroup.as_ref().context("the pod has no cgroup")?),
            scope: self.placement().has_scopes(),
            ..StartRequest::default()
        });
        let request = SandboxRequest { container, kind: Some(kind) };
        let started = trace.step("start the sandbox container", boot(&own, &request)).await;
        started.with_context(|| format!("start the sandbox of handler {:?}", self.handler))
    }

    /// Its root is a tmpfs of its own, since programs may not be run from the state's. Blocks.
    fn write_bundle(&self, spec: &[u8], label: Option<String>) -> Result<()> {
        file::replace(&self.dir.join("config.json"), spec, 0o600).context("write config.json")?;
        let root = self.dir.join(spec::ROOT);
        layout::create(&root)?;
        let options = Vec::from_iter(["mode=755".into()].into_iter().chain(label));
        let tmpfs = mount::new_filesystem("tmpfs", "sandbox", &options)?;
        mount::attach(tmpfs, RootDir::open(&root)?).context("mount the sandbox's root")?;
        let args = ["davit-runtime".into(), "sandbox-root".into(), root.into()];
        let (program, executor) = (self.all.handlers.own_runtime()?, Handle::current());
        executor.block_on(task::run_program(&program, &args, b"")).map(drop)
    }

    /// Of the whole sandbox, unless the pod's cgroup is the kubelet's. That has the pod's true limits
    /// already, whereas the size that the kubelet sends leaves out containers that have none.
    fn limits(&self, size: Option<Size>, overhead: Option<Size>) -> Option<Resources> {
        let size = spec::with_overhead(size?, &overhead.unwrap_or_default());
        spec::limits(self.all.host, &size).ok().filter(|_| self.placement().is_owned())
    }

    /// Gives the sandbox container its pod's new size.
    pub async fn resize(
        self: &Arc<Self>,
        size: Option<Size>,
        overhead: Option<Size>,
        trace: &Tracer,
    ) -> Result<()> {
        match self.limits(size, overhead).filter(|_| self.has_guest()) {
            Some(limits) => self.own_task(trace).update(&limits).await,
            None => Ok(()),
        }
    }

    /// Resolves to the reason, once the sandbox container has ended.
    pub(super) async fn guest_ended(self: &Arc<Self>) -> Option<String> {
        let trace = Tracer::new(self.id.clone(), Default::default());
        let own = self.has_guest().then(|| self.own_task(&trace))?;
        let Exit { code, cause, .. } = State::from(own.persist("Wait").await?).exit()?.clone();
        Some(match cause {
            Cause::Lost(why) | Cause::StartFailed(why) => why,
            Cause::OutOfMemory => "the sandbox ran out of memory".into(),
            Cause::Ended => format!("the sandbox ended with code {code}"),
        })
    }

    /// Lets the runtime take down what it has made. It may be dead or frozen, and then the kill of
    /// its cgroups and [`Self::clear_up_guest`] do that.
    pub(super) async fn end_guest(self: &Arc<Self>, trace: &Tracer) {
        let own = self.own_task(trace);
        let end = async {
            own.signal(Signal::KILL).await?;
            let ended = timeout(ENDING, own.persist("Wait")).await;
            ended.map(drop).with_context(|| format!("it has not ended within {ENDING:?}"))
        };
        if self.has_guest() && self.shim.get().is_some_and(super::Shim::is_alive) {
            let ended = trace.step("end the sandbox container", end).await;
            report(&self.id, "end the sandbox container through its runtime", ended);
        }
    }

    /// Once nothing of the pod runs. Of a pod without a record, only its files tell the kind.
    pub(super) async fn clear_up_guest(self: &Arc<Self>, trace: &Tracer) -> Result<()> {
        let (own, config) = (self.own_task(trace), self.dir.join("config.json"));
        if !self.has_guest() && self.is_on_record()
            || !task::blocking(move || Ok(config.exists())).await?
        {
            return Ok(());
        }
        let (sandbox, name) = (self.clone(), self.guest_name());
        task::blocking(move || sandbox.destroy_cgroup_of(&name)).await?;
        for kind in kind::ALL {
            kind.clear_up(&own).await?;
        }
        Ok(())
    }
}

async fn boot(own: &Task, request: &SandboxRequest) -> Result<()> {
    let started = timeout(BOOT, own.shim()?.call::<Status>(START_SANDBOX, request)).await;
    let started = started.map_err(|_| fault!(DeadlineExceeded, "it did not start within {BOOT:?}"));
    match own.hear(started??, true) {
        State::Running(_) => Ok(()),
        State::Exited(Exit { cause: Cause::StartFailed(why) | Cause::Lost(why), .. }) => bail!(why),
        _ => bail!("it ended at once"),
    }
}
