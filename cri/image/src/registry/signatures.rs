//! Finding the signatures that a repository holds for a manifest.

use super::Registry;
use crate::Digest;
use crate::error::Result;
use crate::trust::Signature;

impl Registry {
    /// Every signature that claims to be of `subject`, in either format. None has been checked.
    pub async fn signatures(&self, _subject: &Digest) -> Result<Vec<Signature>> {
        unimplemented!()
    }
}
