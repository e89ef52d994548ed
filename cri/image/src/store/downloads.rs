//! The limit on downloads that all of a store's pulls share.

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

#[derive(Default)]
pub(crate) struct Downloads(Mutex<Option<(NonZeroUsize, Arc<Semaphore>)>>);

impl Downloads {
    /// Waits for a place. When the limit changes, those who hold or await one under the old limit
    /// go on under it.
    pub async fn enter(&self, limit: Option<NonZeroUsize>) -> Option<OwnedSemaphorePermit> {
        self.places(limit?).acquire_owned().await.ok()
    }

    fn places(&self, limit: NonZeroUsize) -> Arc<Semaphore> {
        let mut current = super::lock(&self.0);
        current.take_if(|(made_for, _)| *made_for != limit);
        let make = || (limit, Arc::new(Semaphore::new(limit.get().min(Semaphore::MAX_PERMITS))));
        current.get_or_insert_with(make).1.clone()
    }
}
