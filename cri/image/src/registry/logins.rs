//! Which endpoint is given which credentials.

use std::path::Path;

use super::hosts::Endpoint;
use crate::error::{Error, ErrorKind, Result};
use crate::{Credentials, Login, LoginFile, Reference};

/// Who a pull is to one endpoint.
pub(super) struct Visitor {
    pub credentials: Credentials,
    /// Whether the pull has a login that this endpoint is not given.
    pub is_withheld: bool,
    /// How a refusal says so.
    pub words: String,
    /// What is wrong with the node's login for it, which rules out this endpoint and no other.
    pub problem: Option<Error>,
}

pub(super) struct Logins<'a> {
    reference: &'a Reference,
    own: &'a Login,
    /// The node's file, which is read when the first endpoint needs it.
    path: Option<&'a Path>,
    file: Option<LoginFile>,
}

impl<'a> Logins<'a> {
    pub fn new(reference: &'a Reference, own: &'a Login, path: Option<&'a Path>) -> Self {
        Self { reference, own, path, file: None }
    }

    /// The pull's own login if it is meant for this endpoint, or else the node's. Blocks.
    pub fn visitor_of(&mut self, endpoint: &Endpoint) -> Visitor {
        let (own, registry) = (self.own, self.reference.registry());
        let has_own = own.credentials != Credentials::Anonymous;
        let is_meant = own.is_for(endpoint.url.as_str(), registry)
            || (endpoint.stands_in && own.is_for(registry, registry));
        if has_own && is_meant {
            let words = "with the credentials given".into();
            let credentials = own.credentials.clone();
            return Visitor { credentials, is_withheld: false, words, problem: None };
        }
        let (credentials, problem) = match self.of_node(endpoint) {
            Ok(credentials) => (credentials, None),
            Err(error) if error.kind() == ErrorKind::LimitExceeded => {
                (Credentials::Anonymous, Some(error.of_endpoint()))
            }
            Err(error) => (Credentials::Anonymous, Some(error)),
        };
        let words = match self.path.filter(|_| credentials != Credentials::Anonymous) {
            Some(path) => format!("with the login in {}", path.display()),
            None if has_own => "without credentials, as those given are for another host".into(),
            None => "without credentials".into(),
        };
        Visitor { credentials, is_withheld: has_own, words, problem }
    }

    /// A mirror gets only the entry under its own name. A registry's `server` may have either.
    fn of_node(&mut self, endpoint: &Endpoint) -> Result<Credentials> {
        let Some(path) = self.path else { return Ok(Credentials::Anonymous) };
        let file = self.file.take().map_or_else(|| LoginFile::read(path), Ok)?;
        let file = self.file.insert(file);
        let repository = self.reference.repository();
        let found = match file.find(endpoint.url.authority(), repository) {
            Ok(Credentials::Anonymous) if endpoint.stands_in && !endpoint.is_mirror => {
                file.find(self.reference.registry(), repository)
            }
            found => found,
        };
        found.map_err(|error| error.during(format!("cannot use {}", path.display())))
    }
}
