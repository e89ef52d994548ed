//! Lets pulls that need the same layer take turns, so that the second finds what the first made.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use tokio::sync::{Mutex as Gate, OwnedMutexGuard};

use super::{Identity, lock};

/// A source is part of the key, or a slow registry could hold up pulls from all others.
type Key = (String, Identity);

#[derive(Default)]
pub(crate) struct Turns(Mutex<HashMap<Key, Weak<Gate<()>>>>);

impl Turns {
    pub async fn take(&self, source: &str, layer: &Identity) -> OwnedMutexGuard<()> {
        self.gate((source.to_owned(), layer.clone())).lock_owned().await
    }

    fn gate(&self, key: Key) -> Arc<Gate<()>> {
        let mut gates = lock(&self.0);
        gates.retain(|_, gate| gate.strong_count() > 0);
        let gate = gates.get(&key).and_then(Weak::upgrade).unwrap_or_default();
        gates.insert(key, Arc::downgrade(&gate));
        gate
    }
}
