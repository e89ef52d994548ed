//! Image names, in the grammar that Docker and the kubelet share.

use std::fmt::{self, Display};
use std::net::Ipv6Addr;
use std::str::FromStr;

use crate::digest::{Digest, is_hex};
use crate::error::{Error, ErrorKind, Result, excerpt};

pub(crate) const DOCKER_HUB: &str = "docker.io";
const MAX_NAME: usize = 255;
const MAX_TAG: usize = 128;

/// The full name of an image: a registry, a repository, and either a tag or a digest.
///
/// ```
/// let reference: davit_image::Reference = "busybox".parse()?;
/// assert_eq!(reference.to_string(), "docker.io/library/busybox:latest");
/// # Ok::<(), davit_image::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Reference {
    registry: String,
    repository: String,
    version: Version,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Version {
    Tag(String),
    Digest(Digest),
}

impl Reference {
    /// The registry's host, with its port if one was given.
    pub fn registry(&self) -> &str {
        &self.registry
    }

    /// The path within the registry, such as `library/busybox`.
    pub fn repository(&self) -> &str {
        &self.repository
    }

    /// The digest, unless this names a tag.
    pub fn digest(&self) -> Option<&Digest> {
        match &self.version {
            Version::Tag(_) => None,
            Version::Digest(digest) => Some(digest),
        }
    }

    /// The tag or digest, as a registry's URLs spell it.
    pub(crate) fn version(&self) -> String {
        match &self.version {
            Version::Tag(tag) => tag.clone(),
            Version::Digest(digest) => digest.to_string(),
        }
    }

    /// The same repository at a digest.
    pub(crate) fn at(&self, digest: Digest) -> Self {
        Self { version: Version::Digest(digest), ..self.clone() }
    }
}

impl FromStr for Reference {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse(text).map_err(|why| {
            // `user:password@host/name` is a common slip, and the message ends up in events.
            let shown = match text.rsplit_once('@') {
                Some((_, rest)) if rest.contains('/') => format!("...@{rest}"),
                _ => text.to_owned(),
            };
            let message = format!("invalid image reference {:?}: {why}", excerpt(shown));
            Error::new(ErrorKind::InvalidReference, message)
        })
    }
}

fn parse(text: &str) -> Result<Reference, &'static str> {
    require(!text.is_empty(), "it is empty")?;
    require(!text.contains("://"), "it must not start with a URL scheme")?;
    require(text.len() != 64 || !is_hex(text), "it is an image id, which names no repository")?;
    let (name, digest) = text.split_once('@').map_or((text, None), |(a, b)| (a, Some(b)));
    let bad_digest = "the digest must be sha256: and 64 lowercase hex digits";
    let digest = digest.map(Digest::from_str).transpose().map_err(|_| bad_digest)?;
    let (name, tag) =
        name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, "latest"));
    require(
        is_tag(tag),
        "a tag is 1 to 128 letters, digits, '_', '.' or '-', not led by the last two",
    )?;

    let (registry, path) = match name.split_once('/') {
        Some(("index.docker.io", path)) => (DOCKER_HUB, path),
        Some((first, path)) if names_a_host(first) => (first, path),
        _ => (DOCKER_HUB, name),
    };
    require(is_registry(registry), "the registry must be a host name or address, and a port")?;
    require(!path.contains(char::is_uppercase), "the repository must be lowercase")?;
    require(
        path.split('/').all(is_component),
        "a repository is letters and digits, joined by '/', '.', '_' or '-'",
    )?;
    let prefix = if registry == DOCKER_HUB && !path.contains('/') { "library/" } else { "" };
    let repository = format!("{prefix}{path}");
    require(repository.len() <= MAX_NAME, "the repository is longer than 255 characters")?;

    let version = digest.map_or_else(|| Version::Tag(tag.to_owned()), Version::Digest);
    Ok(Reference { registry: registry.to_owned(), repository, version })
}

fn require(holds: bool, otherwise: &'static str) -> Result<(), &'static str> {
    holds.then_some(()).ok_or(otherwise)
}

fn names_a_host(first: &str) -> bool {
    first == "localhost" || first.contains(['.', ':']) || first.contains(char::is_uppercase)
}

fn is_tag(tag: &str) -> bool {
    (1..=MAX_TAG).contains(&tag.len())
        && !tag.starts_with(['.', '-'])
        && tag.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
}

fn is_registry(registry: &str) -> bool {
    let (host, port) =
        registry.rsplit_once(':').filter(|_| !registry.ends_with(']')).unwrap_or((registry, "443"));
    let is_label = |label: &str| {
        !label.is_empty()
            && label.trim_matches('-') == label
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    let is_host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(address) => address.parse::<Ipv6Addr>().is_ok(),
        None => host.split('.').all(is_label),
    };
    is_host && registry.len() <= MAX_NAME && !port.starts_with('+') && port.parse::<u16>().is_ok()
}

fn is_component(component: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_joint = |run: &str| matches!(run, "." | "_" | "__") || run.bytes().all(|b| b == b'-');
    component.starts_with(is_plain)
        && component.ends_with(is_plain)
        && component.split(is_plain).all(is_joint)
}

impl Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let joint = if self.digest().is_some() { '@' } else { ':' };
        write!(f, "{}/{}{joint}{}", self.registry, self.repository, self.version())
    }
}
