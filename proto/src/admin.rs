//! The operator's calls, generated from `admin.proto`.

pub use generated::*;

#[allow(missing_docs, clippy::all)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/davit.admin.v1.rs"));
}

impl std::fmt::Debug for PullRequest {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("PullRequest").field("image", &self.image).finish_non_exhaustive()
    }
}

impl Reason {
    const KEY: &str = "davit-reason";

    /// The reason that a failed call gave.
    pub fn of(status: &tonic::Status) -> Self {
        let name = status.metadata().get(Self::KEY).and_then(|name| name.to_str().ok());
        name.and_then(Self::from_str_name).unwrap_or_default()
    }

    /// Gives a failed call this reason.
    pub fn add_to(self, mut status: tonic::Status) -> tonic::Status {
        if self != Self::Other {
            let name = tonic::metadata::MetadataValue::from_static(self.as_str_name());
            status.metadata_mut().insert(Self::KEY, name);
        }
        status
    }
}
