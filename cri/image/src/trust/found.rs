//! The signatures that have been gathered for one image, within its limits.

use super::Signature;
use crate::error::{Error, Result};
use crate::limits::{self, Limit};

const WEIGHT: Limit = Limit::new(1 << 20, "bytes in the signatures of an image");

/// What a search has come to. One that has met trouble may still have found enough.
#[derive(Default)]
pub(crate) struct Found {
    /// None has been checked.
    pub signatures: Vec<Signature>,
    /// The first reason why there may be more.
    pub trouble: Option<Error>,
    /// The bytes that they take in the store, where one may have to be written as six.
    weight: u64,
}

impl Found {
    /// One that is here already is not added again.
    pub fn add(&mut self, signature: Signature) -> Result<()> {
        if !self.signatures.contains(&signature) {
            limits::SIGNATURES.check(self.signatures.len() + 1)?;
            let own = serde_json::to_vec(&signature).map_err(Error::corrupt)?.len() as u64;
            WEIGHT.check(self.weight + own)?;
            self.weight += own;
            self.signatures.push(signature);
        }
        Ok(())
    }

    /// Adds as many as fit, the earlier ones first.
    pub fn and(mut self, more: Vec<Signature>) -> Self {
        more.into_iter().for_each(|signature| drop(self.add(signature)));
        self
    }

    /// Lets the search go on after a part of it has failed.
    pub fn note<T>(&mut self, outcome: Result<T>) -> Option<T> {
        outcome.map_err(|error| self.trouble.get_or_insert(error)).ok()
    }

    pub fn weight(&self) -> u64 {
        self.weight
    }
}
