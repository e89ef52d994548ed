//! How a plugin joins: it registers, is configured, and is told of all that exists. Its session
//! then lasts until it hangs up or is dropped.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use davit_proto::bounded::decode;
use davit_proto::nri::{self, SynchronizeRequest, SynchronizeResponse};
use futures_util::future::join_all;
use futures_util::{Stream, StreamExt};
use prost::Message;
use tokio::net::UnixStream;

use super::connection::{Calls, Connection};
use super::installed::{self, Child, Installed};
use super::plugin::{MAX_REQUEST, Plugin, register};
use super::{MAX_CONNECTIONS, Plugins, Turn, Updates, updates};
use crate::config::Config;
use crate::counts;
use crate::memory::{CLIENTS, Need};
use crate::task::{self, lock};
use crate::text::text;

/// What a connection is called until it has given its name.
const NAMELESS: &str = "a new connection";

/// A plugin that has been configured, and its own calls.
pub struct Session {
    all: &'static Plugins,
    plugin: Arc<Plugin>,
    calls: Calls,
    is_installed: bool,
}

impl Plugins {
    /// Registers and configures one that has connected. A failure is noted.
    pub async fn greet(&'static self, socket: UnixStream, config: &Config) -> Option<Session> {
        let registered = self.register(socket, None, config).await;
        let (name, connection, calls) =
            registered.inspect_err(|error| self.note_problem(NAMELESS, error, false)).ok()?;
        let plugin = Plugin::configure(name.clone(), connection, String::new(), config).await;
        let plugin = plugin.inspect_err(|error| self.note_problem(&name, error, false)).ok()?;
        Some(Session { all: self, plugin: plugin.into(), calls, is_installed: false })
    }

    /// Starts, registers and configures those in a directory, side by side. Failures are noted.
    pub async fn start_installed(&'static self, dir: PathBuf, config: &Config) -> Vec<Session> {
        let place = text(&dir);
        let found = task::blocking(move || installed::find(&dir)).await;
        let found = found.inspect_err(|error| self.note_problem(&place, error, true));
        let sessions = found.unwrap_or_default().into_iter().map(async |program| {
            let name = text(program.file_name().unwrap_or_default().as_ref());
            let session = self.start(program, name.clone(), config).await;
            session.inspect_err(|error| self.note_problem(&name, error, true)).ok()
        });
        join_all(sessions).await.into_iter().flatten().collect()
    }

    async fn start(
        &'static self,
        program: PathBuf,
        name: String,
        config: &Config,
    ) -> Result<Session> {
        let (own_name, config_dir) = (name.clone(), config.nri_plugin_config_dir.clone());
        let Installed { config: text, socket, child } =
            task::blocking(move || installed::start(&program, &own_name, &config_dir)).await?;
        let child = Arc::new(child);
        lock(&self.roster).children.push(Arc::downgrade(&child));
        let (name, connection, calls) =
            self.register(UnixStream::from_std(socket)?, Some((&name, child)), config).await?;
        let plugin = Plugin::configure(name, connection, text, config).await?.into();
        Ok(Session { all: self, plugin, calls, is_installed: true })
    }

    async fn register(
        &'static self,
        socket: UnixStream,
        installed: Option<(&str, Arc<Child>)>,
        config: &Config,
    ) -> Result<(String, Connection, Calls)> {
        let place = self.connections.try_acquire().ok();
        let place =
            place.with_context(|| format!("over the limit of {MAX_CONNECTIONS} plugins"))?;
        let (name, child) = installed.unzip();
        let (connection, mut calls) = Connection::open(socket, (place, child)).await?;
        Ok((register(&connection, &mut calls, name, config).await?, connection, calls))
    }
}

impl Session {
    /// Tells the plugin of all that exists, one pod or container to an item, and from then on of
    /// events. Returns the updates that it asks for, or `None` if it has been dropped.
    pub async fn join(
        &self,
        _alone: &Turn<'_>,
        items: impl Stream<Item = SynchronizeRequest>,
    ) -> Option<Updates> {
        let Self { all, plugin, .. } = self;
        let updates = self.synchronize(items).await;
        let updates = updates.inspect_err(|error| self.note_end(error)).ok()?;
        let roster = &mut *lock(&all.roster);
        roster.arrivals += 1;
        roster.joined.push((roster.arrivals, plugin.clone()));
        roster.joined.sort_by(|(_, one), (_, other)| one.name_parts().0.cmp(other.name_parts().0));
        tracing::info!(plugin = plugin.name, "NRI plugin joined");
        Some(updates)
    }

    /// Plugins before 0.8 know nothing of parts, so each is as large as it can be. Only the encoded
    /// items are kept, since protobuf reads messages that are laid end to end as one.
    async fn synchronize(&self, items: impl Stream<Item = SynchronizeRequest>) -> Result<Updates> {
        let more = SynchronizeRequest { more: true, ..Default::default() }.encode_to_vec();
        let (mut part, mut memory, mut left) = (Vec::new(), CLIENTS.seize(0), self.plugin.patience);
        let mut items = std::pin::pin!(items);
        while let Some(item) = items.next().await {
            let item = item.encode_to_vec();
            if part.len() + item.len() + more.len() > MAX_REQUEST {
                part.extend(&more);
                let (full, began) = (std::mem::take(&mut part), Instant::now());
                let reply: SynchronizeResponse =
                    self.plugin.insist("Synchronize", full, left).await?;
                let is_ready = reply.more && reply.update.is_empty();
                ensure!(is_ready, "it cannot take a Synchronize that comes in parts");
                left = left.saturating_sub(began.elapsed());
            }
            memory.grow_to(Need::List, 4 * (part.len() + item.len()))?;
            part.extend(item);
        }
        let reply: SynchronizeResponse = self.plugin.insist("Synchronize", part, left).await?;
        Updates::unchecked(&self.plugin.name, reply.update)
    }

    /// Takes the plugin's own calls, one at a time, until it has gone. `update` returns the updates
    /// that failed.
    pub async fn serve<F>(mut self, update: impl Fn(Updates) -> F)
    where
        F: Future<Output = Vec<nri::ContainerUpdate>>,
    {
        let why = loop {
            let call = tokio::select! {
                biased;
                why = self.plugin.connection.ended() => break why,
                Some(call) = self.calls.recv() => call,
            };
            let outcome = async {
                ensure!(call.method == "UpdateContainers", "the plugin has registered already");
                let request: nri::UpdateContainersRequest = decode(&*call.payload)?;
                updates::refuse_evictions(&request.evict)?;
                // A plugin may hold a lock of its own until we reply, and need it to answer the
                // event whose turn it is. That answer will come later, so the order is kept.
                let _turn = tokio::select! {
                    turn = self.all.turn() => Some(turn),
                    () = self.plugin.connection.is_awaited() => None,
                };
                let failed = update(Updates::unchecked(&self.plugin.name, request.update)?).await;
                Ok(nri::UpdateContainersResponse { failed }.encode_to_vec())
            };
            let outcome = outcome.await;
            call.answer(outcome);
        };
        lock(&self.all.roster).joined.retain(|(_, other)| !Arc::ptr_eq(other, &self.plugin));
        self.note_end(&anyhow!(why));
    }

    fn note_end(&self, error: &anyhow::Error) {
        counts::count_dropped_plugin(&self.plugin.name);
        self.all.note_problem(&self.plugin.name, error, self.is_installed);
    }
}
