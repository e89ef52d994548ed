//! A turn with the plugins, and the events that change nothing but resources.

use std::sync::Arc;

use anyhow::{Context, Result};
use davit_proto::cri::LinuxContainerResources;
use davit_proto::nri::{self, Empty, Event, Subject, UpdateContainerResponse};
use futures_util::future::Either;
use prost::Message;
use tokio::sync::{RwLockReadGuard, RwLockWriteGuard};

use super::{Plugin, Plugins, Updates, resources, updates};
use crate::fault::report;
use crate::request;
use crate::task::lock;
use crate::trace::Tracer;

pub struct Turn<'a> {
    plugins: Vec<(u64, Arc<Plugin>)>,
    /// How many plugins had ever joined when it began.
    pub arrivals: u64,
    _guard: Either<RwLockReadGuard<'a, ()>, RwLockWriteGuard<'a, ()>>,
}

impl Plugins {
    pub async fn turn(&self) -> Turn<'_> {
        let shared = self.begin(Either::Left(self.turn.read().await));
        if shared.plugins.is_empty() {
            return shared;
        }
        drop(shared);
        self.turn_alone().await
    }

    /// For a plugin to join in.
    pub async fn turn_alone(&self) -> Turn<'_> {
        self.begin(Either::Right(self.turn.write().await))
    }

    fn begin<'a>(
        &self,
        _guard: Either<RwLockReadGuard<'a, ()>, RwLockWriteGuard<'a, ()>>,
    ) -> Turn<'a> {
        let roster = lock(&self.roster);
        Turn { plugins: roster.joined.clone(), arrivals: roster.arrivals, _guard }
    }
}

impl Turn<'_> {
    /// Whether any plugin does. Only then is it worth describing a pod or a container.
    pub fn wants(&self, event: Event) -> bool {
        self.wanting(event).next().is_some()
    }

    pub(super) fn present(&self) -> impl Iterator<Item = &Plugin> {
        self.present_after(0)
    }

    pub(super) fn wanting(&self, event: Event) -> impl Iterator<Item = &Plugin> {
        self.present().filter(move |plugin| plugin.wants(event))
    }

    fn present_after(&self, arrivals: u64) -> impl Iterator<Item = &Plugin> {
        let later = self.plugins.iter().filter(move |(arrival, _)| *arrival > arrivals);
        later.map(|(_, plugin)| &**plugin).filter(|plugin| plugin.connection.is_open())
    }

    /// An event that a plugin may refuse.
    pub async fn ask(&self, event: Event, request: &impl Message, trace: &Tracer) -> Result<()> {
        for plugin in self.wanting(event) {
            plugin.call::<Empty>(event, request, trace).await?;
        }
        Ok(())
    }

    /// An event that has happened, whatever the plugins say.
    pub async fn tell(&self, event: Event, subject: &Subject, trace: &Tracer) {
        self.tell_newcomers(0, event, subject, trace).await;
    }

    /// As [`Self::tell`], for those that have joined since a turn with so many arrivals.
    pub async fn tell_newcomers(
        &self,
        since: u64,
        event: Event,
        subject: &Subject,
        trace: &Tracer,
    ) {
        for plugin in self.present_after(since).filter(|plugin| plugin.wants(event)) {
            let told = plugin.call::<Empty>(event, subject, trace).await;
            report(id_of(subject), "tell a plugin", told);
        }
    }

    /// StopContainer, whose answers may give the container's share to others.
    pub async fn tell_of_stop(&self, subject: &Subject, trace: &Tracer) -> Updates {
        let mut all = Updates::default();
        for plugin in self.wanting(Event::StopContainer) {
            let told = async {
                let answer = plugin.call(Event::StopContainer, subject, trace).await?;
                let Some((UpdateContainerResponse { update, .. }, step)) = answer else {
                    return Ok(());
                };
                all.add(&plugin.name, update).map(|changed| step.note(&changed))
            };
            report(id_of(subject), "tell a plugin", told.await);
        }
        all
    }

    /// UpdateContainer. Returns the change as the plugins have left it, and their updates of others.
    pub async fn ask_to_update(
        &self,
        Subject { pod, container }: Subject,
        mut change: LinuxContainerResources,
        trace: &Tracer,
    ) -> Result<(LinuxContainerResources, Updates)> {
        let (mut all, present) = (Updates::default(), container.clone().unwrap_or_default());
        let mut request = nri::UpdateContainerRequest { pod, container, linux_resources: None };
        for plugin in self.wanting(Event::UpdateContainer) {
            request.linux_resources = Some(resources::describe(&change));
            let answer = plugin.call(Event::UpdateContainer, &request, trace).await?;
            let Some((UpdateContainerResponse { update, evict }, step)) = answer else { continue };
            let take = || {
                updates::refuse_evictions(&evict)?;
                step.note(&all.add(&plugin.name, update)?);
                for mut own in all.remove(&present.id) {
                    match own.change(&present) {
                        Ok(wanted) => change = request::resources::merge(change.clone(), wanted),
                        failed if own.wire.ignore_failure => own.report(failed),
                        Err(error) => return Err(error),
                    }
                }
                Ok(())
            };
            take().with_context(|| format!("NRI plugin {}", plugin.name))?;
        }
        Ok((change, all))
    }
}

fn id_of(Subject { pod, container }: &Subject) -> &str {
    container.as_ref().map(|own| &*own.id).or(pod.as_ref().map(|own| &*own.id)).unwrap_or_default()
}
