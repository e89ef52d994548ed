//! The ids of pods and containers: 64 lower-case hex digits, the form that cAdvisor looks for.

use std::fmt;
use std::sync::Arc;

use anyhow::Result;

pub type PodId = Id<'p'>;
pub type ContainerId = Id<'c'>;

/// `KIND` only keeps the two apart.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id<const KIND: char>(Arc<str>);

pub fn random_hex() -> Result<String> {
    let mut bytes = [0; 32];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(bytes.iter().map(|byte| format!("{byte:02x}")).collect())
}

/// Any number under `end`, which is far less than the largest.
pub fn random_below(end: u32) -> Result<u32> {
    Ok(u32::from_str_radix(&random_hex()?[..8], 16)? % end)
}

impl ContainerId {
    /// That of a pod's sandbox container.
    pub fn of_sandbox(pod: &PodId) -> Self {
        Self(pod.0.clone())
    }
}

impl<const KIND: char> Id<KIND> {
    pub fn random() -> Result<Self> {
        Ok(Self(random_hex()?.into()))
    }

    pub fn parse(text: &str) -> Option<Self> {
        let valid =
            text.len() == 64 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        valid.then(|| Self(text.into()))
    }
}

impl<const KIND: char> std::ops::Deref for Id<KIND> {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl<const KIND: char> std::borrow::Borrow<str> for Id<KIND> {
    fn borrow(&self) -> &str {
        self
    }
}

impl<const KIND: char> fmt::Display for Id<KIND> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self)
    }
}
