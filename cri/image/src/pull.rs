//! A pull, from a name to an image in the store.

use std::collections::BTreeSet;

use crate::error::Result;
use crate::import::{descend, import};
use crate::registry::Registry;
use crate::{Image, Login, Progress, Reference, Store};

impl Store {
    /// Fetches an image, or the layers of it that the store lacks. The registry is always asked,
    /// with this caller's credentials. Dropping the future deletes what no other image needs.
    pub async fn pull(
        &self,
        reference: &Reference,
        login: &Login,
        progress: &Progress,
    ) -> Result<Image> {
        // Boxed, because callers would otherwise inherit a future of many kilobytes.
        let pull = Box::pin(self.fetch(reference, login, progress));
        pull.await.map_err(|error| error.during(format!("cannot pull {reference}")))
    }

    async fn fetch(
        &self,
        reference: &Reference,
        login: &Login,
        progress: &Progress,
    ) -> Result<Image> {
        let registry = Registry::new(reference, login, &self.options()).await?;

        if let Some((_, layers)) = self.lease(&reference.to_string()) {
            self.notice_missing(layers).await?;
            // Docker Hub's rate limit counts a GET of a manifest, but not a HEAD.
            if let Some(digest) = registry.peek().await?
                && let Some(image) = self.confirm(&reference.at(digest), reference).await?
            {
                return Ok(image);
            }
        }

        let (digest, document) = registry.resolve().await?;
        let manifest = descend(&registry, document).await?;
        let names = BTreeSet::from([reference.to_string(), reference.at(digest).to_string()]);
        import(self, &registry, manifest, names, progress).await
    }
}
