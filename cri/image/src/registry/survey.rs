//! Asking every endpoint about an image, to see what a pull would meet.

use futures_util::future::join_all;

use super::Registry;
use super::session::Session;
use crate::error::{Error, Result};
use crate::{Digest, Login, Reference, Store};

/// One endpoint, and what it says of an image.
#[derive(Debug)]
pub struct Answer {
    /// Its address.
    pub endpoint: String,
    /// The `hosts.toml` that names it, if one does.
    pub source: Option<std::path::PathBuf>,
    /// Whether it is given the credentials, or if none were given, the node's.
    pub gets_login: bool,
    /// The digest of its manifest. `None` if its capabilities keep a pull from asking it.
    pub outcome: Option<Result<Digest, Error>>,
}

impl Store {
    /// Asks each endpoint for the manifest, also those that a pull would not get to. They are
    /// listed in the order in which it tries them. Nothing is stored.
    pub async fn survey(&self, reference: &Reference, login: &Login) -> Result<Vec<Answer>> {
        let registry = Registry::new(self, reference, login).await?;
        let sessions = registry.repository.sessions.iter();
        Ok(join_all(sessions.map(|session| registry.answer_of(session))).await)
    }
}

impl Registry {
    async fn answer_of(&self, session: &Session) -> Answer {
        let ask = async { Ok(self.get(session, false).await?.0) };
        let outcome = if session.serves(self.need()) { Some(ask.await) } else { None };
        Answer {
            endpoint: session.to_string(),
            source: session.source(),
            gets_login: session.has_login(),
            outcome,
        }
    }
}
