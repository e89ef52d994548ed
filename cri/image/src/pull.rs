//! A pull, from a name to an image in the store.

use crate::admit::Admission;
use crate::error::Result;
use crate::fetch::Fetched;
use crate::import::{Contents, Entry, Import};
use crate::lazy::Attempt;
use crate::registry::Registry;
use crate::store::ImageRecord;
use crate::trust::Subject;
use crate::{Arrival, Digest, Image, Login, Progress, Reference, Store};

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
        self.pull_as(false, namespace, reference, login, progress).await
    }

    /// As [`Store::pull_for`], but if the [`LazyOptions`](crate::LazyOptions) and the image allow it,
    /// this returns before the layers are there. The image's id is then the digest of its manifest,
    /// which goes on finding it once it has its true one.
    pub async fn pull_to_run(
        &self,
        namespace: Option<&str>,
        reference: &Reference,
        login: &Login,
        progress: &Progress,
    ) -> Result<Image> {
        self.pull_as(self.options().lazy.is_on, namespace, reference, login, progress).await
    }

    async fn pull_as(
        &self,
        is_lazy: bool,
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
            let entry =
                Entry { names: [reference.to_string(), by_digest].into(), signatures, pin: false };
            let contents = import.configure(manifest).await?;
            if is_lazy {
                let manifest = &import.manifest()?;
                let attempt =
                    Attempt { store: self, registry: &registry, manifest, contents: &contents };
                if let Some((arrival, _turn)) = attempt.run(login).await {
                    return import.commit(provisional(manifest, contents, arrival), entry).await;
                }
            }
            let fetched = import.fetch_layers(contents, progress).await?;
            import.commit(fetched, entry).await
        };
        // Boxed, because callers would otherwise inherit a future of many kilobytes.
        let pulled: Result<_> = Box::pin(pull).await;
        pulled.map_err(|error| error.during(format!("cannot pull {reference}")))
    }
}

fn provisional(manifest: &Digest, contents: Contents, arrival: Arrival) -> Fetched {
    let record = ImageRecord::new(manifest.clone(), Vec::new(), contents.run.unwrap_or_default());
    let record = ImageRecord { arrival: Some(arrival), ..record };
    Fetched { record, leases: Vec::new(), kept: [contents.config].into() }
}
