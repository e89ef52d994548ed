//! What a request asks a repository for.

use reqwest::header::{ACCEPT, ACCEPT_ENCODING, HeaderMap, HeaderValue};

use crate::manifest::{Descriptor, INDEX_TYPES, MANIFEST_TYPES};
use crate::{Digest, Reference};

pub(super) struct Wanted {
    /// Beneath the repository.
    pub path: String,
    /// Caches keep a copy for each value of this header, so it is spelt as containerd does.
    accept: HeaderValue,
}

const DOCUMENT_TYPES: [&str; 4] =
    [MANIFEST_TYPES[1], INDEX_TYPES[1], MANIFEST_TYPES[0], INDEX_TYPES[0]];

impl Wanted {
    /// Whatever a tag or a digest stands for.
    pub fn named(reference: &Reference) -> Self {
        Self::new(format!("manifests/{}", reference.version()), &DOCUMENT_TYPES)
    }

    pub fn manifest(descriptor: &Descriptor) -> Self {
        let own = [descriptor.media_type.as_str()];
        let types = if DOCUMENT_TYPES.contains(&own[0]) { &own[..] } else { &DOCUMENT_TYPES };
        Self::new(format!("manifests/{}", descriptor.digest), types)
    }

    pub fn blob(descriptor: &Descriptor) -> Self {
        let own = Some(descriptor.media_type.as_str()).filter(|own| (1..=255).contains(&own.len()));
        Self::new(format!("blobs/{}", descriptor.digest), own.as_slice())
    }

    /// The tag under which something about a manifest is kept, such as `sha256-HEX.sig`.
    pub fn attached(subject: &Digest, suffix: &str) -> Self {
        let stem = subject.to_string().replace(':', "-");
        // A tag has room for only 64 digits.
        Self::new(format!("manifests/{stem:.71}{suffix}"), &DOCUMENT_TYPES)
    }

    /// A page of the list of manifests that refer to this one. A query starts with `?`.
    pub fn referrers(subject: &Digest, query: &str) -> Self {
        Self::new(format!("referrers/{subject}{query}"), &INDEX_TYPES[..1])
    }

    pub fn headers(&self) -> HeaderMap {
        let encoding = (ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        HeaderMap::from_iter([(ACCEPT, self.accept.clone()), encoding])
    }

    fn new(path: String, types: &[&str]) -> Self {
        let accept = [types, &["*/*"]].concat().join(", ").try_into();
        Self { path, accept: accept.unwrap_or(HeaderValue::from_static("*/*")) }
    }
}
