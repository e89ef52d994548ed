//! Finding the signatures that a repository holds for a manifest.
//!
//! The old format is one manifest under the tag `sha256-HEX.sig`. A bundle has a manifest of its
//! own, which the referrers API lists, or else an index under the tag `sha256-HEX`.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use reqwest::header::{CONTENT_TYPE, LINK};
use reqwest::{Method, Response};
use serde::Deserialize;

use super::session::Session;
use super::{Need, Registry, Wanted};
use crate::error::{Error, ErrorKind, Result};
use crate::json::from_json;
use crate::limits::{self, Limit};
use crate::manifest::Descriptor;
use crate::trust::{Found, Listed, PREDICATE, SIGNATURE, SIGNED, Signature};
use crate::{Digest, Pointer};

/// A quarter of what an image may have, so that there is room for two formats of two digests.
const SIGNATURES: Limit = Limit::new(64, "signatures of one digest in one format");
const PAGES: Limit = Limit::new(100, "pages of referrers");
const CANDIDATES: Limit = Limit::new(1000, "referrers that may be signatures");

/// An entry in a list of referrers.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Referrer {
    digest: Digest,
    size: u64,
    artifact_type: String,
    annotations: BTreeMap<String, String>,
}

impl Registry {
    /// Every signature, in either format, that claims to be of one of these indexes or manifests.
    pub async fn signatures(&self, path: &[Pointer]) -> Found {
        let mut found = Found::default();
        for Pointer { digest: subject, .. } in path {
            let outcome = self.add_referrers(subject, &mut found).await;
            found.note(outcome);
            let outcome = self.add_tagged(subject, &mut found).await;
            found.note(outcome);
        }
        let what =
            format!("cannot get all signatures from {}", self.repository.reference.registry());
        found.trouble = found.trouble.map(|error| error.during(what));
        found
    }

    async fn add_tagged(&self, subject: &Digest, found: &mut Found) -> Result<()> {
        let Some(manifest) = self.tagged(subject, ".sig").await? else { return Ok(()) };
        let listed = self.room.parse(manifest, newest_in).await?;
        self.add(listed, found.signatures.len(), found).await
    }

    async fn add_referrers(&self, subject: &Digest, found: &mut Found) -> Result<()> {
        let pages = self
            .repository
            .ask(self.listing(), |session, is_last| self.pages(session, subject, is_last));
        // A registry may have gained the API after the tag was written, so either can be empty.
        let mut candidates = found.note(unless_absent(pages.await)).flatten().unwrap_or_default();
        if candidates.is_empty()
            && let Some(index) = self.tagged(subject, "").await?
        {
            candidates = self.room.parse(index, candidates_in).await?;
        }
        found.note(CANDIDATES.check(candidates.len()));
        // Those that say that they are signatures come first, and the newest of each kind.
        candidates.sort_by_key(|(is_labelled, _)| *is_labelled);
        let start = found.signatures.len();
        for (_, candidate) in candidates.iter().rev().take(most(CANDIDATES)) {
            // A list can outlive one of its entries.
            let manifest = unless_absent(self.document(candidate, false, limits::MANIFEST).await);
            if let Some(manifest) = manifest? {
                self.add(self.room.parse(manifest, newest_in).await?, start, found).await?;
            }
        }
        Ok(())
    }

    /// `start` is how many had been found before this digest and format.
    async fn add(&self, listed: Vec<Listed>, start: usize, found: &mut Found) -> Result<()> {
        // Signing again, or with another key, repeats the payload.
        let mut last: Option<(Digest, Vec<u8>)> = None;
        for one in listed {
            SIGNATURES.check(found.signatures.len() - start + 1)?;
            let blob = Descriptor::new(one.blob.digest.clone(), one.blob.size);
            let content = match last.take().filter(|(digest, _)| *digest == blob.digest) {
                Some((_, content)) => content,
                None => self.document(&blob, true, SIGNATURE).await?,
            };
            last = Some((blob.digest, content.clone()));
            let (is_labelled, signature) = (one.is_labelled, one.with(content));
            // One that only poses as a signature is kept, so that the verdict tells of it.
            if is_labelled || !signature.is_attestation() {
                found.add(signature)?;
                self.room.make_for(found.weight()).await;
            }
        }
        Ok(())
    }

    /// Lists change as tags do, so they come from the same endpoints if there are any.
    fn listing(&self) -> Need {
        let resolves = self.repository.sessions.iter().any(|session| session.serves(Need::Resolve));
        if resolves { Need::Resolve } else { Need::Pull }
    }

    async fn tagged(&self, subject: &Digest, suffix: &str) -> Result<Option<Vec<u8>>> {
        let wanted = &Wanted::attached(subject, suffix);
        let answer = self.repository.ask(self.listing(), |session, is_last| {
            self.room
                .read(0, limits::MANIFEST, move |limit| session.document(wanted, limit, is_last))
        });
        unless_absent(answer.await)
    }

    /// What the referrers API lists. It is "not found" if that is nothing, so that a mirror without
    /// the signatures does not hide the registry's.
    async fn pages(&self, session: &Session, of: &Digest, is_last: bool) -> Result<Vec<Candidate>> {
        let (mut all, mut query) = (Vec::new(), String::new());
        for page in 1.. {
            PAGES.check(page)?;
            let (index, next) = self.page(session, &Wanted::referrers(of, &query), is_last).await?;
            all.extend(self.room.parse(index, candidates_in).await?);
            match next {
                Some(next) if all.len() <= most(CANDIDATES) => query = next,
                _ => break,
            }
        }
        if all.is_empty() { Err(no_referrers()) } else { Ok(all) }
    }

    /// One page, and the query that asks for the next.
    async fn page(
        &self,
        session: &Session,
        wanted: &Wanted,
        is_last: bool,
    ) -> Result<(Vec<u8>, Option<String>)> {
        let next = &OnceLock::new();
        let get = move |limit| async move {
            let response = session.request(Method::GET, wanted).await?;
            if !is_json(&response) {
                return Err(no_referrers().into());
            }
            next.get_or_init(|| next_query(&response));
            session.transport.body(response).read(limit).await
        };
        let read = |limit| async move { session.backoff(is_last).run(|| get(limit)).await };
        match self.room.read(0, limits::MANIFEST, read).await {
            // The ways in which registries say that they lack the API.
            Err(error) if matches!(error.status(), Some(400 | 405 | 406 | 501)) => {
                Err(no_referrers())
            }
            index => Ok((index?, next.get().cloned().flatten())),
        }
    }
}

fn no_referrers() -> Error {
    Error::new(ErrorKind::NotFound, "no referrers")
}

/// A referrer's manifest, after whether its entry says that it is a signature.
type Candidate = (bool, Descriptor);

/// Leaves out what is known to be something else. In the fallback index, cosign's entries have
/// neither their type nor their annotations.
fn candidates_in(index: &[u8]) -> Result<Vec<Candidate>> {
    #[derive(Deserialize)]
    struct Index {
        manifests: Vec<Referrer>,
    }
    let candidate = |one: Referrer| {
        let is_labelled = match (one.annotations.get(PREDICATE), one.artifact_type.as_str()) {
            (Some(predicate), _) if predicate != SIGNED => return None,
            (Some(_), _) | (_, "application/vnd.dev.cosign.artifact.sig.v1+json") => true,
            (_, "" | "application/vnd.oci.empty.v1+json") => false,
            (_, kind) if kind.starts_with("application/vnd.dev.sigstore.bundle") => false,
            _ => return None,
        };
        Some((is_labelled, Descriptor::new(one.digest, one.size)))
    };
    let index: Index = from_json(index, "list of referrers")?;
    Ok(index.manifests.into_iter().filter_map(candidate).collect())
}

/// The newest first, and one more than may be taken, so that the limit is noticed.
fn newest_in(manifest: &[u8]) -> Result<Vec<Listed>> {
    let listed = Signature::listed_in(manifest)?.unwrap_or_default();
    Ok(listed.into_iter().rev().take(most(SIGNATURES) + 1).collect())
}

/// Some servers answer an unknown path with their home page.
fn is_json(response: &Response) -> bool {
    let kind = response.headers().get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok());
    kind.is_some_and(|kind| kind.contains("json"))
}

/// Only the query of the link to the next page is taken, so that it cannot lead elsewhere.
fn next_query(response: &Response) -> Option<String> {
    let headers = response.headers().get_all(LINK).iter().filter_map(|value| value.to_str().ok());
    let links = headers.flat_map(|value| value.split('<')).filter_map(|link| link.split_once('>'));
    let mut next = links.filter(|(_, about)| about.replace('"', "").contains("rel=next"));
    let url = response.url().join(next.next()?.0).ok()?;
    // The session adds this again.
    let pairs = url.query()?.split('&').filter(|pair| !pair.starts_with("ns="));
    Some(format!("?{}", pairs.collect::<Vec<_>>().join("&")))
}

fn unless_absent<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

fn most(limit: Limit) -> usize {
    limit.max.try_into().unwrap_or(usize::MAX)
}
