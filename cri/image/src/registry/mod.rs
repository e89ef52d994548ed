//! One repository of a registry, reached through its mirrors in order.
//!
//! Connections and tokens belong to one pull and end with it, so no pull can borrow another's
//! rights.

mod challenge;
mod download;
mod hosts;
mod retry;
mod session;
mod survey;
mod tls;
mod token;
mod transport;

use reqwest::Method;
use tokio::task::spawn_blocking;

use self::session::Session;
pub use self::survey::Answer;
use crate::error::{Error, ErrorKind, Result};
use crate::import::Source;
use crate::layer::{Draft, Job};
use crate::limits::{self, Limit};
use crate::manifest::{Descriptor, Document};
use crate::{Digest, Login, Options, Reference};

pub(crate) struct Registry {
    reference: Reference,
    sessions: Vec<Session>,
}

/// What an endpoint must be trusted with to be asked.
#[derive(Clone, Copy, PartialEq)]
enum Need {
    /// Saying what a tag stands for.
    Resolve,
    /// Serving content that we check against its digest.
    Pull,
}

impl Registry {
    pub async fn new(reference: &Reference, login: &Login, options: &Options) -> Result<Self> {
        let (dirs, name) = (options.registry_config_dirs.clone(), reference.registry().to_owned());
        let endpoints = spawn_blocking(move || hosts::endpoints(&dirs, &name)).await??;
        let sessions = endpoints.into_iter().map(|to| Session::new(to, reference, login, options));
        Ok(Self { reference: reference.clone(), sessions: sessions.collect() })
    }

    /// The digest that the reference stands for, if the registry tells without sending the
    /// manifest.
    pub async fn peek(&self) -> Result<Option<Digest>> {
        let path = &format!("manifests/{}", self.reference.version());
        let peek = self.ask(self.need(), |session, is_last| async move {
            let head = || session.request(Method::HEAD, path, 0);
            let response = session.backoff(is_last).run(head).await?;
            let stated = response.headers().get("docker-content-digest");
            let stated = stated.and_then(|value| value.to_str().ok()?.parse().ok());
            Ok(self.reference.digest().cloned().or(stated))
        });
        match peek.await {
            // A refusal comes with its reasons only in answer to a GET, and some allow nothing
            // else.
            Err(error) if error.kind() != ErrorKind::Unavailable => Ok(None),
            Err(_) if self.sessions.iter().any(Session::lacks_head) => Ok(None),
            result => result,
        }
    }

    /// The manifest or index that the reference stands for.
    pub async fn resolve(&self) -> Result<(Digest, Document)> {
        let path = &format!("manifests/{}", self.reference.version());
        self.ask(self.need(), |session, is_last| async move {
            let bytes = session.document(path, limits::MANIFEST, is_last).await?;
            Ok((self.digest_of(&bytes)?, Document::parse(&bytes)?))
        })
        .await
    }

    fn digest_of(&self, manifest: &[u8]) -> Result<Digest> {
        match self.reference.digest() {
            Some(digest) => digest.verify(manifest).map(|()| digest.clone()),
            None => Ok(Digest::of(manifest)),
        }
    }

    fn need(&self) -> Need {
        if self.reference.digest().is_some() { Need::Pull } else { Need::Resolve }
    }

    async fn document(&self, kind: &str, digest: &Digest, limit: Limit) -> Result<Vec<u8>> {
        let path = &format!("{kind}/{digest}");
        self.ask(Need::Pull, |session, is_last| async move {
            let bytes = session.document(path, limit, is_last).await?;
            digest.verify(&bytes).map(|()| bytes)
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

    async fn manifest(&self, descriptor: &Descriptor) -> Result<Vec<u8>> {
        self.document("manifests", &descriptor.digest, limits::MANIFEST).await
    }

    async fn config(&self, descriptor: &Descriptor) -> Result<Vec<u8>> {
        self.document("blobs", &descriptor.digest, limits::CONFIG).await
    }

    async fn layer(&self, descriptor: &Descriptor, job: Job) -> Result<Draft> {
        self.ask(Need::Pull, |session, is_last| {
            download::unpack(session, descriptor, job.clone(), session.backoff(is_last))
        })
        .await
    }
}
