//! The daemon's task for one arriving image. It keeps the helpers running, lands the layers once
//! they are downloaded, and then makes the image an ordinary one or withdraws it.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use davit_linux::process::Process;
use serde::de::DeserializeOwned;
use tokio::sync::{Notify, watch};

use super::arrival::Ground;
use super::helper::{self, Claim, Helper};
use super::site::Plan;
use super::{Arrival, News, Role, fetcher, gate, landing};
use crate::error::{ErrorKind, Result};
use crate::store::lock;
use crate::work::{Pauses, on_own_thread};
use crate::{Digest, Lease, Login, Store};

/// So many manifests that have failed are remembered.
const FAULTY: usize = 64;

pub(super) struct Steward {
    pub store: Store,
    pub ground: Arc<Ground>,
    /// The fetcher's latest.
    report: watch::Sender<fetcher::Report>,
    /// For a fetcher that has to be started again. An earlier daemon's is lost.
    login: Mutex<Login>,
    new_login: Notify,
    _claim: Arc<Claim>,
    _layers: Lease,
}

impl Steward {
    pub fn new(store: &Store, ground: Arc<Ground>, claim: Arc<Claim>, login: Login) -> Arc<Self> {
        ground.claim.set(Arc::downgrade(&claim)).ok();
        Arc::new(Self {
            store: store.clone(),
            _layers: store.lease_slots(ground.arrival().keys()),
            ground,
            report: watch::Sender::default(),
            login: login.into(),
            new_login: Notify::new(),
            _claim: claim,
        })
    }

    /// Starts both helpers. Blocks.
    pub fn launch(store: &Store, claim: Arc<Claim>, plan: Plan, login: Login) -> Result<Arc<Self>> {
        let steward = Self::new(store, Ground::new(&claim.site, plan), claim, login);
        steward.start(Role::Fetcher).and_then(|_| steward.start(Role::Gate)).map(|_| steward)
    }

    /// `download` is its place among the downloads, if it has one.
    pub fn take_office(self: Arc<Self>, download: impl Send + 'static) -> Arrival {
        let arrival = self.ground.arrival();
        lock(&self.store.arrivals().stewards).insert(self.plan().manifest.clone(), self.clone());
        tokio::spawn(self.run(download));
        arrival
    }

    /// For a further pull, whose login the registry has just accepted.
    pub fn join(&self, login: &Login) -> Arrival {
        *lock(&self.login) = login.clone();
        if self.report.borrow().is_refused {
            self.new_login.notify_one();
        }
        self.ground.arrival()
    }

    pub fn plan(&self) -> &Plan {
        &self.ground.plan
    }

    async fn run(self: Arc<Self>, download: impl Send) {
        let image = &self.plan().reference;
        let end = tokio::select! {
            end = self.finish(download) => end,
            () = self.abandon() => return tracing::info!(image, "nothing needs the rest of the image"),
            never = self.tend_gate() => match never {},
            never = self.tend_fetcher() => match never {},
        };
        match end {
            Ok(id) => tracing::info!(image, %id, "the image has arrived"),
            Err(error) => tracing::error!(image, %error, "the image has failed"),
        }
    }

    async fn finish(self: &Arc<Self>, download: impl Send) -> Result<Digest> {
        // A download that is held up may last for ever, and may need another pull to go on.
        let mut report = self.report.subscribe();
        report.wait_for(|report| report.is_done || report.trouble.is_some()).await.ok();
        drop(download);
        report.wait_for(|report| report.is_done).await.ok();
        let landed = self.persevere(|| landing::land(self)).await;
        let arrivals = self.store.arrivals();
        if let Err(error) = &landed {
            let mut faulty = lock(&arrivals.faulty);
            faulty.push_front((self.plan().manifest.clone(), error.to_string()));
            faulty.truncate(FAULTY);
        }
        let _turn = self.persevere(|| self.conclude(landed.is_ok())).await?;
        let end = landed.map(|()| self.plan().config.clone());
        let mut figures = lock(&arrivals.figures);
        *(if end.is_ok() { &mut figures.completed } else { &mut figures.failed }) += 1;
        self.ground.news.send_replace(News { end: Some(end.clone()), ..News::default() });
        lock(&arrivals.stewards).remove(&self.plan().manifest);
        end
    }

    /// Takes the provisional image off the list, and returns the manifest's turn. If there is no room
    /// to list the whole one, its containers are none the worse.
    async fn conclude(self: &Arc<Self>, has_landed: bool) -> Result<impl Send + use<>> {
        let turn = self.store.turn_of(&self.plan().manifest).await;
        match if has_landed { landing::commit(self).await } else { Ok(()) } {
            Err(error) if error.kind() == ErrorKind::Storage => return Err(error),
            Err(error) => tracing::warn!(%error, "an image that has arrived cannot be listed"),
            Ok(()) => {}
        }
        self.store.withdraw(&self.plan().manifest).await.map(|()| turn)
    }

    /// Returns when the image has been removed, and no container has it.
    async fn abandon(&self) {
        loop {
            self.ground.news.closed().await;
            let _turn = self.store.turn_of(&self.plan().manifest).await;
            if self.ground.news.is_closed() {
                lock(&self.store.arrivals().stewards).remove(&self.plan().manifest);
                return;
            }
        }
    }

    /// What the node's disk or its shortages fail is tried again, as the containers need it.
    async fn persevere<T, F: Future<Output = Result<T>>>(&self, work: impl Fn() -> F) -> Result<T> {
        let mut pauses = Pauses::up_to(Duration::from_secs(60));
        loop {
            let outcome = work().await;
            match &outcome {
                Err(error) if error.kind() == ErrorKind::Storage => {
                    self.tell(Some(error.to_string()))
                }
                _ => return outcome,
            }
            pauses.wait().await;
        }
    }

    /// Containers that were made under a gate that has died get errors for what has not arrived.
    /// A new one serves those that are made from then on.
    async fn tend_gate(self: &Arc<Self>) -> Infallible {
        struct Tally<'a>(&'a Steward, gate::Report);
        impl Tally<'_> {
            fn take(&mut self, new: gate::Report) {
                let (old, mut figures) = (&self.1, lock(&self.0.store.arrivals().figures));
                figures.waiting = figures.waiting + new.waiting() - old.waiting();
                figures.waits += new.ended.saturating_sub(old.ended);
                figures.failed_waits += new.failed.saturating_sub(old.failed);
                figures.waited += new.waited.saturating_sub(old.waited);
                self.0.ground.news.send_if_modified(|news| {
                    std::mem::replace(&mut news.waits, new.listed.clone()) != new.listed
                });
                self.1 = new;
            }
        }
        impl Drop for Tally<'_> {
            fn drop(&mut self) {
                self.take(gate::Report::default());
            }
        }
        let mut pauses = Pauses::up_to(Duration::from_secs(10));
        loop {
            let mut tally = Tally(self, gate::Report::default());
            self.follow(Role::Gate, std::future::pending(), |report| tally.take(report)).await;
            drop(tally);
            pauses.wait().await;
        }
    }

    /// A kubelet pulls no image that is listed. So one that the registry refuses is withdrawn, and
    /// the next container's pull brings a new login.
    async fn tend_fetcher(self: &Arc<Self>) -> Infallible {
        let follow = async {
            let mut pauses = Pauses::up_to(Duration::from_secs(10));
            loop {
                let heard = |report: fetcher::Report| {
                    self.tell(report.trouble.clone());
                    self.report.send_replace(report);
                };
                self.follow(Role::Fetcher, self.new_login.notified(), heard).await;
                pauses.wait().await;
            }
        };
        let withdraw = async {
            let mut report = self.report.subscribe();
            loop {
                report.wait_for(|report| report.is_refused).await.ok();
                if let Err(error) = self.store.withdraw(&self.plan().manifest).await {
                    tracing::warn!(%error, "an image that cannot arrive is still listed");
                }
                report.changed().await.ok();
            }
        };
        tokio::select! { never = follow => never, never = withdraw => never }
    }

    /// Starts a helper unless it runs, and hears it until it has ended or is `dismissed`.
    async fn follow<T: DeserializeOwned>(
        self: &Arc<Self>,
        role: Role,
        dismissed: impl Future<Output = ()>,
        mut heard: impl FnMut(T),
    ) {
        let (own, helper) = (self.clone(), Helper(&self.ground.site, role));
        let process = on_own_thread("image-helper", move || {
            let helper = Helper(&own.ground.site, role);
            let process = helper.find()?.map_or_else(|| own.start(role), Ok)?;
            helper.move_out(&process, own.store.options().lazy.cgroups);
            Ok(process)
        });
        let process = match process.await {
            Ok(process) => process,
            Err(error) => return self.tell(Some(error.to_string())),
        };
        let hear = async {
            loop {
                helper.hear(&mut heard).await.ok();
                tokio::time::sleep(helper::PAUSE).await;
            }
        };
        tokio::select! {
            () = process.exited() => self.tell(Some(format!("the {role} has ended"))),
            () = dismissed => {}
            () = hear => {}
        }
        tokio::task::spawn_blocking(move || helper::end(&process)).await.ok();
    }

    /// Blocks.
    fn start(&self, role: Role) -> Result<Process> {
        let (site, options) = (&self.ground.site, self.store.options());
        let (helper, program) = (Helper(site, role), &options.lazy.program);
        match role {
            Role::Gate => helper.start(
                program,
                gate::mount(site)?,
                &gate::Orders { patience: options.lazy.patience, probe_of: None },
            ),
            Role::Fetcher => {
                let orders = fetcher::Orders::new(lock(&self.login).clone(), &options);
                helper.start(program, helper::listen(&site.wants())?, &orders)
            }
        }
    }

    fn tell(&self, trouble: Option<String>) {
        self.ground.news.send_if_modified(|news| {
            if let Some(trouble) = trouble.as_ref().filter(|_| news.trouble.is_none()) {
                tracing::warn!(image = self.plan().reference, trouble, "the image is held up");
            }
            std::mem::replace(&mut news.trouble, trouble) != news.trouble
        });
    }
}
