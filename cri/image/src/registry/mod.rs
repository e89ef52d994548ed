//! One repository of a registry, reached through its mirrors in order.
//!
//! Connections and tokens belong to one pull and end with it, so no pull can borrow another's
//! rights.

mod challenge;
mod download;
mod hosts;
mod logins;
mod proxy;
mod push;
mod resolve;
mod retry;
mod session;
mod signatures;
mod survey;
mod tls;
mod token;
mod transport;
mod upload;
mod wanted;

use std::sync::Arc;

use tokio::task::spawn_blocking;

use self::session::Session;
pub use self::survey::Answer;
use self::wanted::Wanted;
use crate::error::{Error, ErrorKind, Result};
use crate::import::Source;
use crate::layer::{Draft, Job};
use crate::limits::{self, Limit};
use crate::manifest::Descriptor;
use crate::memory::Room;
use crate::{Login, Reference, Store};

pub(crate) struct Registry {
    store: Store,
    reference: Reference,
    sessions: Vec<Session>,
    room: Arc<Room>,
}

/// What an endpoint must be trusted with to be asked.
#[derive(Clone, Copy, PartialEq)]
enum Need {
    /// Saying what a tag stands for.
    Resolve,
    /// Serving content that we check against its digest.
    Pull,
    /// Being given an image.
    Push,
}

impl Registry {
    pub async fn new(store: &Store, reference: &Reference, login: &Login) -> Result<Self> {
        let room = store.memory().admit_import(reference.registry()).await;
        Self::within(room.into(), store, reference, login).await
    }

    /// For work that has its share of the memory already, and must not wait for a second.
    pub async fn within(
        room: Arc<Room>,
        store: &Store,
        reference: &Reference,
        login: &Login,
    ) -> Result<Self> {
        let (store, reference, login) = (store.clone(), reference.clone(), login.clone());
        spawn_blocking(move || {
            let options = store.options();
            let mut logins = logins::Logins::new(&reference, &login, options.auth_file.as_deref());
            let mut sessions = Vec::new();
            for endpoint in hosts::endpoints(&options.registry_config_dirs, reference.registry())? {
                let visitor = logins.visitor_of(&endpoint);
                sessions.push(Session::new(endpoint, &reference, visitor, &options));
            }
            Ok(Self { store, reference, sessions, room })
        })
        .await?
    }

    fn need(&self) -> Need {
        if self.reference.digest().is_some() { Need::Pull } else { Need::Resolve }
    }

    /// A blob counts as a download, though not while it waits for room.
    async fn document(&self, of: &Descriptor, is_blob: bool, limit: Limit) -> Result<Vec<u8>> {
        if let Some(content) = of.embedded() {
            return Ok(content);
        }
        let wanted = &if is_blob { Wanted::blob(of) } else { Wanted::manifest(of) };
        self.ask(Need::Pull, |session, is_last| async move {
            let read = |limit| async move {
                let _place = if is_blob { Some(self.store.admit_download().await) } else { None };
                session.document(wanted, limit, is_last).await
            };
            let bytes = self.room.read(of.size, limit, read).await?;
            of.digest.verify(&bytes).map(|()| bytes)
        })
        .await
    }

    /// Puts a question to each endpoint until one answers. One that was down comes last.
    async fn ask<'a, T, F>(
        &'a self,
        need: Need,
        question: impl Fn(&'a Session, bool) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let mut sessions: Vec<_> = self.sessions.iter().filter(|one| one.serves(need)).collect();
        sessions.sort_by_cached_key(|session| session.was_down());
        let last_live = sessions.iter().rposition(|session| !session.was_down()).unwrap_or(0);
        let (mut kind, mut answers) = (ErrorKind::Unavailable, Vec::new());
        for (index, session) in sessions.into_iter().enumerate() {
            let error = match question(session, index == last_live).await {
                Ok(answer) => return Ok(answer),
                Err(error) => error,
            };
            answers.push(format!("{session}: {error}"));
            match error.kind() {
                _ if error.is_of_endpoint() => session.note_down(),
                // No other endpoint can mend these.
                ErrorKind::Storage | ErrorKind::LimitExceeded => {
                    return Err(Error::new(error.kind(), answers.join("; ")));
                }
                ErrorKind::Unavailable => session.note_down(),
                _ => {}
            }
            if index <= last_live && kind != ErrorKind::Corrupt {
                kind = error.kind();
            }
        }
        if answers.is_empty() {
            let need = if need == Need::Resolve { "resolve" } else { "pull" };
            answers.push(format!("hosts.toml gives no endpoint the capability {need:?}"));
        }
        Err(Error::new(kind, answers.join("; ")))
    }
}

impl Source for Registry {
    fn name(&self) -> &str {
        self.reference.registry()
    }

    fn room(&self) -> &Room {
        &self.room
    }

    async fn manifest(&self, descriptor: &Descriptor) -> Result<Vec<u8>> {
        self.document(descriptor, false, limits::MANIFEST).await
    }

    async fn config(&self, descriptor: &Descriptor) -> Result<Vec<u8>> {
        self.document(descriptor, true, limits::CONFIG).await
    }

    async fn layer(&self, descriptor: &Descriptor, job: Job) -> Result<Draft> {
        let _place = self.store.admit_download().await;
        self.ask(Need::Pull, |session, is_last| {
            download::unpack(session, descriptor, job.clone(), session.backoff(is_last))
        })
        .await
    }
}
