//! A pull, from a name to an image in the store.

use crate::admit::Admission;
use crate::error::Result;
use crate::import::{Entry, Import};
use crate::registry::Registry;
use crate::trust::Subject;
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
        self.pull_for(None, reference, login, progress).await
    }

    /// As [`Store::pull`], under the signature policy of a pod's namespace.
    pub async fn pull_for(
        &self,
        namespace: Option<&str>,
        reference: &Reference,
        login: &Login,
        progress: &Progress,
    ) -> Result<Image> {
        let pull = async {
            let admission = Admission::new(self, namespace).await?;
            let registry = Registry::new(self, reference, login).await?;
            let start = registry.resolve().await?;
            let by_digest = reference.at(start.descriptor.digest.clone()).to_string();

            let mut import = Import::new(self, &registry, self.name(&by_digest).is_some());
            let manifest = import.resolve(start).await?;
            let subject = Subject { name: Some(reference.clone()), path: import.path.clone() };
            let signatures = admission.admit_from(&registry, subject).await?;
            let fetched = import.fetch(manifest, progress).await?;
            let names = [reference.to_string(), by_digest].into();
            import.commit(fetched, Entry { names, signatures, pin: false }).await
        };
        // Boxed, because callers would otherwise inherit a future of many kilobytes.
        let pulled: Result<_> = Box::pin(pull).await;
        pulled.map_err(|error| error.during(format!("cannot pull {reference}")))
    }
}
