//! One repository, reached through its mirrors in order.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;

use super::download::Download;
use super::logins::Logins;
use super::session::Session;
use super::{Need, hosts};
use crate::error::{Error, ErrorKind, Result};
use crate::manifest::Descriptor;
use crate::{Login, Options, Reference};

pub(crate) struct Repository {
    pub reference: Reference,
    pub(super) sessions: Vec<Arc<Session>>,
    /// How many have been put behind the others.
    rotation: AtomicUsize,
}

impl Repository {
    /// Reads the registry's configuration and the node's logins. Blocks.
    pub fn open(reference: Reference, login: &Login, options: &Options) -> Result<Self> {
        let mut logins = Logins::new(&reference, login, options.auth_file.as_deref());
        let mut sessions = Vec::new();
        for endpoint in hosts::endpoints(&options.registry_config_dirs, reference.registry())? {
            let visitor = logins.visitor_of(&endpoint);
            sessions.push(Session::new(endpoint, &reference, visitor, options).into());
        }
        Ok(Self { reference, sessions, rotation: 0.into() })
    }

    /// Hands each piece of a range to `sink`, with its offset. Nothing is checked, and after a
    /// change of endpoint the pieces start again at the front.
    pub async fn read_range<F: Future<Output = Result<()>>>(
        &self,
        blob: &Descriptor,
        range: Range<u64>,
        sink: impl Fn(u64, Bytes) -> F,
    ) -> Result<()> {
        let (range, sink) = (&range, &sink);
        self.ask(Need::Pull, |session, is_last| async move {
            let mut download = Download::new(session, blob, range.clone(), is_last);
            download.begin().await?;
            if !download.is_partial && range.start > 0 {
                return Err(Error::unavailable("it does not serve ranges"));
            }
            while let (offset, Some(chunk)) = (download.left.start, download.chunk().await?) {
                sink(offset, chunk).await?;
            }
            Ok(())
        })
        .await
        .inspect_err(|_| self.forgive())
    }

    /// Names the order in which the endpoints are asked now.
    pub fn order(&self) -> usize {
        self.rotation.load(Relaxed)
    }

    /// Puts the endpoint that was first in an order behind the others, as one has sent wrong bytes.
    pub fn distrust(&self, order: usize) {
        self.rotation.fetch_max(order + 1, Relaxed);
        self.forgive();
    }

    /// What was down long ago says nothing of now.
    fn forgive(&self) {
        self.sessions.iter().for_each(|session| session.note_up());
    }

    /// Puts a question to each endpoint until one answers. One that was down comes last.
    pub(super) async fn ask<'a, T, F>(
        &'a self,
        need: Need,
        question: impl Fn(&'a Arc<Session>, bool) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let mut sessions: Vec<_> = self.sessions.iter().filter(|one| one.serves(need)).collect();
        let behind = self.order().checked_rem(sessions.len());
        sessions.rotate_left(behind.unwrap_or(0));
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
