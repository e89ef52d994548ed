//! Finding the manifest that a name stands for.
//!
//! Docker Hub's rate limit counts a GET of a manifest, but not a HEAD. So a tag is resolved by a
//! HEAD, and the manifest is then fetched by its digest, which any mirror may serve.

use bytes::Bytes;
use reqwest::Method;
use reqwest::header::{CONTENT_LENGTH, CONTENT_TYPE};

use super::session::Session;
use super::{Registry, Wanted};
use crate::error::Result;
use crate::import::Start;
use crate::manifest::{Descriptor, Document};
use crate::{Digest, limits};

impl Registry {
    /// What the reference stands for, according to the first endpoint that may say and does.
    pub async fn resolve(&self) -> Result<Start> {
        self.repository
            .ask(self.need(), |session, is_last| async move {
                match self.head(session, is_last).await {
                    Ok(Some(descriptor)) => return Ok(Start { descriptor, content: None }),
                    Ok(None) => {}
                    // A refusal comes with its reasons only in answer to a GET, and some registries
                    // allow nothing else. A mirror that merely lacks the image is not asked twice.
                    Err(error) => match error.status() {
                        Some(400 | 403 | 405 | 501) => {}
                        Some(401 | 404) if is_last => {}
                        _ => return Err(error),
                    },
                }
                let (digest, content) = self.get(session, is_last).await?;
                Ok(Start { descriptor: Descriptor::new(digest, 0), content: Some(content) })
            })
            .await
    }

    async fn head(&self, session: &Session, is_last: bool) -> Result<Option<Descriptor>> {
        let wanted = Wanted::named(&self.repository.reference);
        let head = || session.request(Method::HEAD, &wanted);
        let response = session.backoff(is_last).run(head).await?;
        let header = |name: &str| response.headers().get(name)?.to_str().ok();
        let stated = header("docker-content-digest").and_then(|digest| digest.parse().ok());
        let media_type = header(CONTENT_TYPE.as_str()).and_then(|value| value.split(';').next());
        // A signed manifest of Docker's schema 1 does not have the digest that is stated for it.
        let stated = stated.filter(|_| !media_type.is_some_and(|it| it.ends_with("+prettyjws")));
        let size = header(CONTENT_LENGTH.as_str()).and_then(|size| size.parse().ok());
        Ok(self.repository.reference.digest().cloned().or(stated).map(|digest| Descriptor {
            media_type: media_type.unwrap_or_default().into(),
            ..Descriptor::new(digest, size.unwrap_or(0))
        }))
    }

    /// Fetches the manifest by the reference's own tag or digest.
    pub(super) async fn get(&self, session: &Session, is_last: bool) -> Result<(Digest, Bytes)> {
        let wanted = Wanted::named(&self.repository.reference);
        let read = |limit| session.document(&wanted, limit, is_last);
        let bytes = self.room.read(0, limits::MANIFEST, read).await?;
        let digest = match self.repository.reference.digest() {
            Some(digest) => digest.verify(&bytes).map(|()| digest.clone())?,
            None => Digest::of(&bytes),
        };
        // An endpoint that answers with a login page has not answered.
        let bytes = Bytes::from(bytes);
        self.room.parse(bytes.clone(), Document::parse).await.map(|_| (digest, bytes))
    }
}
