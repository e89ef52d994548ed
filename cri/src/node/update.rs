//! Changing a container's resources, for the kubelet and for NRI plugins.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use anyhow::Result;
use davit_proto::bounded::weight;
use davit_proto::cri::LinuxContainerResources;
use davit_proto::nri::Event;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, OptionFuture, maybe_done};
use tokio::sync::Semaphore;

use super::{Change, Container, State, plugins};
use crate::fault::{fault, require};
use crate::memory::{CLIENTS, Need};
use crate::request::resources;
use crate::spec::{self, Edits, Spec};

/// Updates that may wait for one container. Its removal waits behind them.
pub const MAX_QUEUED: usize = 64;

impl Container {
    pub fn resources(&self) -> LinuxContainerResources {
        let record = self.record();
        record.config.linux.as_ref().and_then(|linux| linux.resources.clone()).unwrap_or_default()
    }

    pub(super) fn require_no_exit(&self) -> Result<()> {
        let id = &self.id;
        require!(self.state().exit().is_none(), FailedPrecondition, "container {id} has exited");
        Ok(())
    }

    /// UpdateContainerResources.
    pub async fn update(self: &Arc<Self>, mut change: LinuxContainerResources) -> Result<()> {
        let node = self.pod.node;
        self.require_no_exit()?;
        let turn = node.plugins.turn().await;
        if turn.wants(Event::UpdateContainer) {
            let others;
            (change, others) =
                turn.ask_to_update(self.whole_subject().await?, change, &self.trace).await?;
            spec::limits(node.host, &resources::merge(self.resources(), change.clone()))?;
            plugins::apply(node, plugins::vet_or_refuse(node, others).await?).await;
        }
        let (_, applied) = self.queue_update(change, None)?;
        drop(turn);
        applied.await?;
        self.tell(Event::PostUpdateContainer, &node.plugins.turn().await).await;
        Ok(())
    }

    /// Takes a place in the queue of the container's lock at once, so that updates land in the
    /// order of their turns. The result must then be awaited, or the lock is never passed on. `at_work`
    /// bounds how many are applied at once.
    ///
    /// Also returns whether that may be done within a turn: a start holds the lock as it waits for one.
    pub(super) fn queue_update(
        self: &Arc<Self>,
        change: LinuxContainerResources,
        at_work: Option<&'static Semaphore>,
    ) -> Result<(bool, BoxFuture<'static, Result<()>>)> {
        self.require_no_exit()?;
        let memory = CLIENTS.take(Need::Work, weight(&change) + (4 << 10))?;
        let place = self.queued_updates.clone().try_acquire_owned().map_err(|_| {
            fault!(ResourceExhausted, "{MAX_QUEUED} updates of container {} are waiting", self.id)
        })?;
        let own = self.clone();
        let update = async move {
            let _while_queued = (memory, place);
            let _alone = own.lifecycle.lock().await;
            own.require_no_exit()?;
            let _at_work = OptionFuture::from(at_work.map(Semaphore::acquire)).await;
            own.change_limits(change).await
        };
        // Unconstrained, or tokio might yield before the lock has been asked for.
        let mut update = Box::pin(maybe_done(update));
        tokio::task::unconstrained(update.as_mut()).now_or_never();
        let finish = async move {
            update.as_mut().await;
            update.as_mut().take_output().unwrap_or(Ok(()))
        };
        let is_starting = self.start_asked.load(SeqCst) && self.state().running().is_none();
        Ok((!is_starting, finish.boxed()))
    }

    async fn change_limits(self: &Arc<Self>, change: LinuxContainerResources) -> Result<()> {
        let merged = resources::merge(self.resources(), change);
        let limits = spec::limits(self.pod.node.host, &merged)?;
        self.make_room(weight(&merged))?;
        if self.state() != State::Created {
            self.task.update(&limits).await?;
        }
        let edits = Edits { resources: Some(limits), ..Edits::default() };
        let stored = self.blocking(move |own| {
            let rewrite = || own.task.write_spec(&own.task.spec::<Spec>()?.apply(edits)?);
            own.trace.step_here("rewrite the bundle", rewrite)?;
            own.forget_view();
            own.record().config.linux.get_or_insert_default().resources = Some(merged);
            own.save("record the limits")
        });
        stored.await?;
        self.pod.emit(Change::Updated, Some(self));
        Ok(())
    }
}
