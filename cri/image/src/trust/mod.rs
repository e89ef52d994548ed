//! Whether an image may come in and run: a signature policy, and verifier programs.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::{Pointer, Reference};

/// Where the rules are. They are read for every judgement. The default has none.
#[derive(Clone, Debug, Default)]
pub struct Trust {
    /// A containers-policy.json.
    pub policy: Option<PathBuf>,
}

/// What the rules make of an image.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict {
    /// Whether it may run.
    pub is_accepted: bool,
    /// Why, in a sentence for each step.
    pub reasons: Vec<String>,
}

/// What is judged.
#[derive(Clone, Debug)]
pub(crate) struct Subject {
    /// The name that it is asked for by, if it has one.
    pub name: Option<Reference>,
    /// What the name stands for, then any further indexes, then this platform's manifest.
    pub path: Vec<Pointer>,
}

/// All that it takes to check one signature without a network.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Signature {}

impl Signature {
    /// Whether this manifest is one of signatures, and if so the blobs that hold them.
    pub fn listed_in(_manifest: &[u8]) -> Result<Option<Vec<Listed>>> {
        unimplemented!()
    }
}

/// A signature whose blob has yet to be read. The reader checks it against `blob`.
pub(crate) struct Listed {
    pub blob: Pointer,
}

impl Listed {
    pub fn with(self, _blob: Vec<u8>) -> Signature {
        unimplemented!()
    }
}

/// The policy of one namespace, and the verifiers.
pub(crate) struct Rules {}

impl Rules {
    /// `None` if there is neither a policy nor a verifier. Blocks.
    pub fn read(_trust: &Trust, _namespace: Option<&str>) -> Result<Option<Self>> {
        Ok(None)
    }

    /// Whether signatures could change the policy's verdict on an image of this name.
    pub fn wants_signatures(&self, _name: Option<&Reference>) -> bool {
        unimplemented!()
    }

    /// The policy's verdict, which accepts if there is no policy. Blocks.
    pub fn judge(&self, _subject: &Subject, _signatures: &[Signature]) -> Verdict {
        unimplemented!()
    }

    /// The verifiers' verdict, which accepts if there are none.
    pub async fn ask_verifiers(&self, _subject: &Subject) -> Verdict {
        unimplemented!()
    }
}
