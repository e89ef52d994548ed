//! The operator's calls, generated from `admin.proto`.

pub use generated::*;
use tonic::metadata::MetadataValue;

#[allow(missing_docs, clippy::all)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/davit.admin.v1.rs"));
    include!(concat!(env!("OUT_DIR"), "/servers/davit.admin.v1.rs"));
}

impl std::fmt::Debug for PullRequest {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("PullRequest").field("image", &self.image).finish_non_exhaustive()
    }
}

/// What a failed call adds to its code and message, for a client that has a remedy.
#[derive(Clone, Debug)]
pub struct Diagnosis {
    /// The kind of failure.
    pub reason: Reason,
    /// The part of the message that tells of it.
    pub words: String,
}

impl Diagnosis {
    const REASON: &str = "davit-reason";
    const WORDS: &str = "davit-words-bin";

    /// That of a failed call.
    pub fn of(status: &tonic::Status) -> Option<Self> {
        let reason = Reason::from_str_name(status.metadata().get(Self::REASON)?.to_str().ok()?)?;
        let words = status.metadata().get_bin(Self::WORDS)?.to_bytes().ok()?;
        Some(Self { reason, words: String::from_utf8(words.into()).ok()? })
    }

    /// Gives it to a failed call. It travels in headers, which clients limit.
    pub fn add_to(&self, status: &mut tonic::Status) {
        let (metadata, words) = (status.metadata_mut(), format!("{:.1000}", self.words));
        metadata.insert(Self::REASON, MetadataValue::from_static(self.reason.as_str_name()));
        metadata.insert_bin(Self::WORDS, MetadataValue::from_bytes(words.as_bytes()));
    }
}
