//! RunPodSandbox.

use std::ffi::OsString;
use std::sync::Arc;

use anyhow::{Context, Result};
use davit_cni::Attachment;
use davit_linux::{clock, file};
use davit_proto::cri::{self, ContainerEventType};

use super::{Pod, files, isolation, name_of, network};
use crate::fault::{report, require};
use crate::id::Id;
use crate::node::Node;
use crate::record::{Phase, PodCgroups, PodRecord};
use crate::shim::Shim;

impl Node {
    pub async fn run_pod(
        self: &Arc<Self>,
        config: cri::PodSandboxConfig,
        handler: String,
    ) -> Result<Id> {
        let named = config.metadata.as_ref().is_some_and(|metadata| !metadata.name.is_empty());
        require!(named, InvalidArgument, "a pod sandbox needs metadata with a name");
        let node = self.clone();
        self.pod_names
            .claim(name_of(&config), async move { node.create_pod(config, handler).await })
            .await
    }

    async fn create_pod(
        self: &Arc<Self>,
        config: cri::PodSandboxConfig,
        handler: String,
    ) -> Result<Id> {
        let pod = self.plan_pod(config, handler)?;
        let refused = |error: &_| pod.trace.refusal("check the request", error);
        let flags = pod.isolation.flags(&pod.record().config).inspect_err(refused)?;
        let attachment = self.plan_network(&pod).inspect_err(refused)?;

        if let Err(error) = self.build_pod(&pod, flags, attachment).await {
            tracing::warn!(
                pod = &*pod.id,
                name = name_of(&pod.record().config),
                "pod did not start"
            );
            self.roll_back_pod(&pod).await;
            return Err(error);
        }
        self.pods.insert(pod.id.clone(), pod.clone());
        self.watch_pod(&pod);
        tracing::info!(pod = &*pod.id, name = name_of(&pod.record().config), "pod is ready");
        self.events.publish(ContainerEventType::ContainerCreatedEvent, &pod.id, &pod);
        self.events.publish(ContainerEventType::ContainerStartedEvent, &pod.id, &pod);
        Ok(pod.id.clone())
    }

    /// Checks the request. Nothing exists yet when this returns.
    fn plan_pod(&self, config: cri::PodSandboxConfig, handler: String) -> Result<Arc<Pod>> {
        files::check(&config)?;
        let own_runtime = self.handlers.get(&handler)?.own;
        let selinux = isolation::security_context(&config)
            .and_then(|context| context.selinux_options.as_ref());
        crate::spec::refuse_selinux_options(&self.host, selinux)?;

        let id = Id::random()?;
        let parent = config.linux.as_ref().map_or("", |linux| &linux.cgroup_parent);
        let cgroups =
            PodCgroups::plan(self.config().cgroup_driver, &self.host.cgroups, parent, &id)?;
        let boot_id = self.host.boot_id.clone();
        let record = PodRecord {
            config,
            handler,
            created_at: clock::now(),
            boot_id,
            cgroups,
            shim_version: davit_proto::shim::VERSION,
            ..Default::default()
        };
        let pod = Pod::new(self, id, record)?;
        if pod.isolation.user.is_some() {
            require!(
                own_runtime,
                InvalidArgument,
                "user namespaces need the default runtime handler"
            );
            require!(
                self.host.user_namespaces,
                FailedPrecondition,
                "this host has no user namespaces, or {} has no id-mapped mounts",
                self.layout.root.display()
            );
        }
        Ok(pod)
    }

    /// Steps that do not need each other run side by side. Each runs to its end even if its
    /// neighbour fails, so that a rollback finds nothing still in flight.
    async fn build_pod(
        self: &Arc<Self>,
        pod: &Arc<Pod>,
        flags: Vec<OsString>,
        attachment: Option<Attachment>,
    ) -> Result<()> {
        pod.save("record the pod").await?;
        file::create_private_dir(&pod.dir)
            .with_context(|| format!("create {}", pod.dir.display()))?;
        pod.isolation.network.as_deref().map(network::prepare_pin_directory).transpose()?;

        let (own, etc, config) =
            (pod.clone(), self.layout.etc_dir(&pod.id), pod.record().config.clone());
        let (files, announced, started) = tokio::join!(
            pod.trace
                .blocking_step("write the pod's files", move || files::create(&own, &etc, &config)),
            self.announce_network(pod, attachment.as_ref()),
            pod.trace.step("create the namespaces and the shim", self.start_shim(pod, flags)),
        );
        if let Err(error) = started.and(files).and(announced) {
            // ADD never ran, so no DEL is owed.
            crate::layout::remove_file(&self.layout.network_record(&pod.id))?;
            return Err(error);
        }
        let (attached, scoped) =
            tokio::join!(self.attach_network(pod, attachment), self.start_scope(pod));
        attached.and(scoped)?;

        pod.record().set_phase(Phase::Ready);
        pod.save("record the pod as ready").await
    }

    async fn start_shim(&self, pod: &Pod, mut flags: Vec<OsString>) -> Result<()> {
        let cgroups = pod.record().cgroups.clone();
        if !cgroups.uses_systemd() {
            flags.extend(["--cgroup".into(), cgroups.child(&pod.id).into()]);
        }
        let shim = Shim::start(&self.handlers, &pod.dir, &pod.id, flags)
            .await
            .context("create the pod's namespaces and shim")?;
        pod.shim.get_or_init(|| shim);
        Ok(())
    }

    async fn start_scope(&self, pod: &Pod) -> Result<()> {
        let cgroups = pod.record().cgroups.clone();
        let Some(shim) = pod.shim.get().filter(|_| cgroups.uses_systemd()) else { return Ok(()) };
        let (tree, id, pids) = (self.host.cgroups.clone(), pod.id.clone(), shim.pids());
        pod.trace
            .blocking_step("start the systemd scope", move || {
                cgroups.start_scope(&tree, &id, &pids)
            })
            .await
    }

    /// Undoes a start. If that fails too, the pod is listed as not ready, so that the kubelet
    /// goes on trying to stop it and its address is not forgotten.
    pub async fn roll_back_pod(self: &Arc<Self>, pod: &Arc<Pod>) {
        pod.record().set_phase(Phase::NotReady);
        let undone =
            self.tear_down_pod(pod, false).await.and_then(|()| self.delete_pod_files(&pod.id));
        if undone.is_err() {
            report(
                &pod.id,
                "record a half-made pod",
                pod.save("record the pod as not ready").await,
            );
            self.pods.insert(pod.id.clone(), pod.clone());
        }
        report(&pod.id, "roll the pod back", undone);
    }

    /// Marks the pod not ready if its shim or reaper dies.
    pub fn watch_pod(self: &Arc<Self>, pod: &Arc<Pod>) {
        let (node, pod) = (self.clone(), pod.clone());
        tokio::spawn(async move {
            let Some(shim) = pod.shim.get() else { return };
            shim.broken().await;
            if node.mark_not_ready(&pod) {
                tracing::warn!(pod = &*pod.id, "the pod's shim or reaper has died");
                report(&pod.id, "end the pod's processes", node.end_processes(&pod).await);
            }
        });
    }
}
