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
        let registry = Registry::new(self, reference, login).await?;
        let resolved = registry.resolve().await?;
        let by_digest = reference.at(resolved.digest().clone());

        let known = self.lease(&by_digest.to_string());
        if let Some((_, layers)) = known.or_else(|| self.lease(&reference.to_string())) {
            self.notice_missing(layers).await?;
            if let Some(image) = self.confirm(&by_digest, reference).await? {
                return Ok(image);
            }
        }

        let manifest = descend(&registry, registry.open(resolved).await?).await?;
        let names = BTreeSet::from([reference.to_string(), by_digest.to_string()]);
        import(self, &registry, manifest, names, progress).await
    }
}
