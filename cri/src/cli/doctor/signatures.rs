//! The signature policies and the verifiers, and what they make of one image.

use super::{Finding, failure};
use crate::config::Config;

/// A node without any has no finding.
pub fn rules(config: &Config) -> impl Iterator<Item = Finding> {
    config.trust().examine().into_iter().map(|outcome| match outcome {
        Ok(text) => Finding::Fine(text),
        Err(error) => {
            failure(error.to_string(), "mend it; the daemon reads it anew for each image")
        }
    })
}
