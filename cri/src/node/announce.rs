//! Pods and containers as NRI plugins are told of them, and the telling of their ends.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use davit_proto::cri::UpdatePodSandboxResourcesRequest as Size;
use davit_proto::nri::{self, ContainerState, Event, Subject};
use prost::Message;

use super::records::Phase;
use super::{Container, Pod, State, plugins};
use crate::fault::report;
use crate::memory::{Need, RECORDS};
use crate::nri::{Turn, View, fit_container, fit_pod, require_fit, resources};
use crate::spec::{Namespace, NamespaceKind};
use crate::task::lock;
use crate::text::text;
use crate::{cdi, sandbox};

/// How much of a life the plugins have been told, or would have been if there were any.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Told {
    #[default]
    Nothing,
    Made,
    Stopped,
    Removed,
}

/// It moves on only within a turn, so nothing is told twice.
#[derive(Default)]
pub struct Progress(Mutex<Told>);

impl Progress {
    pub fn get(&self) -> Told {
        *lock(&self.0)
    }

    pub fn reach(&self, stage: Told) {
        let mut present = lock(&self.0);
        *present = stage.max(*present);
    }

    /// What is left to tell on the way to a stage. Of what they never knew there is nothing.
    fn way_to(&self, goal: Told) -> Vec<Told> {
        let from = self.get();
        let is_ahead = |stage: &Told| from != Told::Nothing && from < *stage && *stage <= goal;
        [Told::Stopped, Told::Removed].into_iter().filter(is_ahead).collect()
    }
}

impl Pod {
    pub(super) fn describe(&self) -> nri::PodSandbox {
        let (config, metadata) = (&self.request.config, &self.request.metadata);
        let (linux, resized) = (config.linux.as_ref(), self.resized());
        let (overhead, size) = match &resized {
            Some(size) => (size.overhead.as_ref(), size.resources.as_ref()),
            None => {
                linux.map_or((None, None), |own| (own.overhead.as_ref(), own.resources.as_ref()))
            }
        };
        let (mut namespaces, cgroup) = self.sandbox.as_spec();
        // Their pins go soon after the stop.
        namespaces.retain(|_| self.told.get() < Told::Stopped);
        let namespace = |Namespace { kind, path }| nri::LinuxNamespace {
            r#type: serde_json::json!(kind).as_str().unwrap_or_default().into(),
            path: match kind {
                NamespaceKind::Network => self.link.namespace_as_plugins_know_it(),
                _ => path,
            }
            .as_deref()
            .map_or_else(String::new, text),
        };
        let pid = self.sandbox.details().pid.filter(|_| self.phase() != Phase::NotReady);
        nri::PodSandbox {
            id: self.id.to_string(),
            name: metadata.name.clone(),
            uid: metadata.uid.clone(),
            namespace: metadata.namespace.clone(),
            labels: with_kind(&config.labels, "sandbox"),
            annotations: config
                .annotations
                .clone()
                .into_iter()
                .chain(self.oci_annotations())
                .collect(),
            runtime_handler: self.request.asked_handler(),
            linux: Some(nri::LinuxPodSandbox {
                pod_overhead: overhead.map(resources::describe),
                pod_resources: size.map(resources::describe),
                cgroup_parent: self.request.cgroup_parent().into(),
                cgroups_path: text(&cgroup),
                namespaces: namespaces.into_iter().map(namespace).collect(),
                resources: Some(resources::describe(&Default::default())),
            }),
            pid: pid.map_or(0, i32::cast_unsigned),
            ips: self.last_ips.get().cloned().unwrap_or_else(|| self.link.ips()),
        }
    }

    pub(super) fn subject(&self) -> Subject {
        Subject { pod: Some(fit_pod(self.describe())), container: None }
    }

    /// For a decision.
    pub(super) fn whole_subject(&self) -> Result<Subject> {
        let pod = self.describe();
        require_fit("pod", &pod, self.told.get() == Told::Nothing)
            .map(|()| Subject { pod: Some(pod), container: None })
    }

    pub(super) async fn tell(&self, event: Event, turn: &Turn<'_>) {
        if turn.wants(event) {
            Box::pin(async { turn.tell(event, &self.subject(), &self.trace).await }).await;
        }
    }

    pub(super) async fn ask_to_run(&self, turn: &Turn<'_>) -> Result<()> {
        if !turn.wants(Event::RunPodSandbox) {
            self.told.reach(Told::Made);
            return Ok(());
        }
        let subject = self.whole_subject()?;
        self.told.reach(Told::Made);
        turn.ask(Event::RunPodSandbox, &subject, &self.trace).await
    }

    pub(super) async fn ask_to_resize(&self, size: &Size, turn: &Turn<'_>) -> Result<()> {
        if !turn.wants(Event::UpdatePodSandbox) {
            return Ok(());
        }
        let request = nri::UpdatePodSandboxRequest {
            pod: self.whole_subject()?.pod,
            overhead_linux_resources: size.overhead.as_ref().map(resources::describe),
            linux_resources: size.resources.as_ref().map(resources::describe),
        };
        turn.ask(Event::UpdatePodSandbox, &request, &self.trace).await
    }

    /// Tells the plugins that it has stopped, or has been removed too, unless they know.
    pub(super) async fn announce(&self, goal: Told) {
        if self.told.way_to(goal).is_empty() {
            return;
        }
        self.last_ips.get_or_init(|| self.link.ips());
        let turn = self.node.plugins.turn().await;
        for stage in self.told.way_to(goal) {
            let event = if stage == Told::Stopped {
                Event::StopPodSandbox
            } else {
                Event::RemovePodSandbox
            };
            self.tell(event, &turn).await;
            self.told.reach(stage);
        }
    }
}

impl Container {
    /// Without what its spec says.
    pub(super) fn describe_barely(&self) -> nri::Container {
        let (state, record) = (self.state(), self.record());
        let (config, exit) = (&record.config, state.exit());
        let security = config.linux.as_ref().and_then(|linux| linux.security_context.as_ref());
        let seccomp_profile =
            security.and_then(|own| own.seccomp.clone()).map(|own| nri::SecurityProfile {
                profile_type: own.profile_type,
                localhost_ref: own.localhost_ref,
            });
        let digest = record.image_ref.split_once('@').map_or("", |(_, digest)| digest);
        nri::Container {
            id: self.id.to_string(),
            pod_sandbox_id: record.pod_id.clone(),
            name: config.metadata.clone().unwrap_or_default().name,
            state: match state {
                State::Created => ContainerState::ContainerCreated,
                State::Unknown => ContainerState::ContainerUnknown,
                State::Running(_) => ContainerState::ContainerRunning,
                State::Exited(_) => ContainerState::ContainerStopped,
            }
            .into(),
            labels: with_kind(&config.labels, "container"),
            annotations: config.annotations.clone(),
            linux: Some(nri::LinuxContainer { seccomp_profile, ..Default::default() }),
            pid: self.task.details(state.running()).pid.map_or(0, i32::cast_unsigned),
            created_at: record.created_at,
            started_at: state.run().map_or(0, |run| run.started_at),
            finished_at: exit.map_or(0, |exit| exit.finished_at),
            exit_code: exit.map_or(0, |exit| exit.code),
            status_reason: exit.map_or("", sandbox::Exit::reason).into(),
            status_message: exit.map_or("", |exit| exit.cause.message()).into(),
            cdi_devices: cdi::names(config)
                .into_iter()
                .map(|name| nri::CdiDevice { name })
                .collect(),
            image: Some(nri::Image {
                name: record.image_name.clone(),
                digest: digest.into(),
                config_digest: record.image_id.clone(),
            }),
            ..Default::default()
        }
    }

    /// Spares the three events that follow a creation from reading the bundle, if there is room.
    pub(super) fn keep_view(&self, view: View) {
        let size = 2 * view.clone().complete(Default::default()).encoded_len() + (8 << 10);
        *lock(&self.view) = RECORDS.take(Need::Bulk, size).ok().map(|share| (view, share).into());
    }

    pub(super) fn forget_view(&self) {
        lock(&self.view).take();
    }

    pub(super) async fn describe(self: &Arc<Self>) -> Result<nri::Container> {
        let kept = lock(&self.view).as_ref().map(|kept| kept.0.clone());
        if let Some(view) = kept {
            return Ok(view.complete(self.describe_barely()));
        }
        let view = match self.blocking(|own| own.task.spec::<View>()).await {
            // There is no bundle after a creation that failed, nor after a reboot.
            Err(error) if error.downcast_ref().is_some_and(is_missing) => View::default(),
            view => view?,
        };
        Ok(view.complete(self.describe_barely()))
    }

    /// As [`Self::describe`], for what must be told even if the spec cannot be read.
    pub(super) async fn described(self: &Arc<Self>) -> nri::Container {
        fit_container(self.describe().await.unwrap_or_else(|error| {
            report::<()>(&self.id, "tell NRI plugins of the container's spec", Err(error));
            View::default().complete(self.describe_barely())
        }))
    }

    /// For a decision.
    pub(super) async fn whole_subject(self: &Arc<Self>) -> Result<Subject> {
        let container = self.describe().await?;
        require_fit("container", &container, false)?;
        Ok(Subject { container: Some(container), ..self.pod.whole_subject()? })
    }

    async fn subject(self: &Arc<Self>) -> Subject {
        Subject { container: Some(self.described().await), ..self.pod.subject() }
    }

    pub(super) async fn tell(self: &Arc<Self>, event: Event, turn: &Turn<'_>) {
        if turn.wants(event) {
            // Boxed, or every running container's task would carry the room for it.
            Box::pin(self.tell_those_who_want(event, turn)).await;
        }
    }

    async fn tell_those_who_want(self: &Arc<Self>, event: Event, turn: &Turn<'_>) {
        let subject = self.subject().await;
        if event == Event::StopContainer {
            let (node, updates) = (self.pod.node, turn.tell_of_stop(&subject, &self.trace).await);
            plugins::apply(node, plugins::vet(node, updates).await).await;
        } else {
            turn.tell(event, &subject, &self.trace).await;
        }
    }

    /// As [`Pod::announce`].
    pub(super) async fn announce(self: &Arc<Self>, goal: Told) {
        if self.told.way_to(goal).is_empty() {
            return;
        }
        let turn = self.pod.node.plugins.turn().await;
        for stage in self.told.way_to(goal) {
            let event =
                if stage == Told::Stopped { Event::StopContainer } else { Event::RemoveContainer };
            self.tell(event, &turn).await;
            self.told.reach(stage);
        }
    }

    /// Asks whether its program may run, and notes how many plugins had joined by then.
    pub(super) async fn ask_to_start(self: &Arc<Self>, pid: i32, arrivals: &mut u64) -> Result<()> {
        let turn = self.pod.node.plugins.turn().await;
        *arrivals = turn.arrivals;
        let mut subject = self.whole_subject().await?;
        subject.container.get_or_insert_default().pid = pid.cast_unsigned();
        turn.ask(Event::StartContainer, &subject, &self.trace).await
    }

    /// Takes the state that a start has led to. A plugin that has joined since `arrivals` was shown
    /// the container as only created, and has yet to hear of the start.
    pub(super) async fn conclude_start(self: &Arc<Self>, state: State, arrivals: u64) {
        let (turn, ran) = (self.pod.node.plugins.turn().await, state.run().is_some());
        self.advance(state);
        if ran && turn.arrivals > arrivals {
            let subject = self.subject().await;
            turn.tell_newcomers(arrivals, Event::StartContainer, &subject, &self.trace).await;
        }
        if ran {
            self.tell(Event::PostStartContainer, &turn).await;
        }
        self.forget_view();
    }
}

fn is_missing(error: &std::io::Error) -> bool {
    error.kind() == std::io::ErrorKind::NotFound
}

/// With the label by which containerd tells its two kinds of container apart.
fn with_kind(labels: &BTreeMap<String, String>, kind: &str) -> BTreeMap<String, String> {
    labels.clone().into_iter().chain([("io.cri-containerd.kind".into(), kind.into())]).collect()
}
