//! A push: an image's blobs, and then its manifest.

use std::io::{self, BufReader};
use std::sync::Arc;

use bytes::Bytes;
use flate2::Compression;
use flate2::write::GzEncoder;
use reqwest::header::{HeaderMap, LOCATION};
use reqwest::{Method, StatusCode, Url};

use super::retry::Fault;
use super::session::Session;
use super::upload::{Open, Upload};
use super::wanted::Wanted;
use super::{Need, Registry};
use crate::error::{Error, ErrorKind, Result};
use crate::export::{self, Export, Layer, Part};
use crate::layer::stream::CHUNK;
use crate::manifest::Descriptor;
use crate::progress::Phase;
use crate::work::{CancelOnDrop, on_own_thread};
use crate::{Digest, Login, Pointer, Progress, Reference, Store};

impl Store {
    /// Sends an image to a registry, and returns the digest of its manifest there. That is the one
    /// it came with if each layer's blob is kept, or is in that registry already.
    pub async fn push(
        &self,
        image: &str,
        to: &Reference,
        login: &Login,
        progress: &Progress,
    ) -> Result<Digest> {
        let push = async {
            let (record, name) = self.record(image)?;
            let Registry { repository, room, .. } = Registry::new(self, to, login).await?;
            let export = Export::new(self, &record, &name, &room).await?;
            let mut sessions = repository.sessions.into_iter().filter_map(Arc::into_inner);
            let session = sessions.find(|session| session.serves(Need::Push));
            let none =
                || Error::unavailable("hosts.toml gives no endpoint the capability \"push\"");
            let names = record.names.iter().filter_map(|name| name.parse::<Reference>().ok());
            let mut beside =
                names.filter(|name| name.digest().is_some() && name.registry() == to.registry());
            let push = Push {
                store: self,
                session: session.ok_or_else(none)?.for_pushing(),
                source: beside.find(|name| name.repository() != to.repository()),
                progress,
            };
            push.image(&export, to).await.map_err(|error| error.during(&push.session))
        };
        let pushed: Result<_> = Box::pin(push).await;
        pushed.map_err(|error| error.during(format!("cannot push to {to}")))
    }
}

struct Push<'a> {
    store: &'a Store,
    session: Session,
    /// Another repository of the registry from which the image has come.
    source: Option<Reference>,
    progress: &'a Progress,
}

impl Push<'_> {
    async fn image(&self, export: &Export, to: &Reference) -> Result<Digest> {
        // One layer at a time is what fits into a push's share of the memory.
        let mut layers = Vec::new();
        for layer in &export.layers {
            layers.push(self.layer(layer).await?);
        }
        let config = &export.config;
        if !self.has(&config.pointer.digest).await? {
            self.send(&config.pointer, self.opener(config), &Progress::default()).await?;
        }
        let (Pointer { media_type, digest, .. }, text) = export.manifest(&layers);
        if to.digest().is_some_and(|wanted| *wanted != digest) {
            let message = format!("its manifest has the digest {digest}; push it to a tag");
            return Err(Error::new(ErrorKind::InvalidReference, message));
        }
        let url = self.session.locate(&format!("manifests/{}", to.version())).await?;
        let body = Upload::Document { media_type, text };
        let put = || self.session.send(Method::PUT, url.clone(), HeaderMap::new(), Some(&body));
        self.session.backoff(true).run(put).await.map_err(|error| error.during("manifest"))?;
        Ok(digest)
    }

    /// Returns the form in which the registry has it.
    async fn layer(&self, layer: &Layer) -> Result<Pointer> {
        let original = &layer.original;
        let provide = async {
            if self.has(&original.digest).await? || self.mount(&original.digest).await {
                self.progress.of_layer(&original.digest, original.size).report(Phase::Reused);
                return Ok(original.clone());
            }
            let (pointer, open) = match &layer.blob {
                Some(blob) => (blob.pointer.clone(), self.opener(blob)),
                None => self.compress(&layer.plain).await?,
            };
            if pointer.digest != original.digest && self.has(&pointer.digest).await? {
                self.progress.of_layer(&pointer.digest, pointer.size).report(Phase::Reused);
            } else {
                self.send(&pointer, open, self.progress).await?;
            }
            Ok(pointer)
        };
        provide.await.map_err(|error: Error| error.during(format!("layer {}", original.digest)))
    }

    async fn has(&self, blob: &Digest) -> Result<bool> {
        let wanted = Wanted::blob(&Descriptor::new(blob.clone(), 0));
        let head = || self.session.request(Method::HEAD, &wanted);
        match self.session.backoff(true).run(head).await {
            // A refusal comes with its reasons only in answer to the upload.
            Err(error) if matches!(error.status(), Some(401 | 403 | 404)) => Ok(false),
            answer => answer.map(|_| true),
        }
    }

    /// Asks the registry to take a blob from the repository that the image came from.
    async fn mount(&self, blob: &Digest) -> bool {
        let Some(source) = &self.source else { return false };
        let query = [("mount", &*blob.to_string()), ("from", source.repository())];
        self.begin(&query).await.is_ok_and(|upload| upload.is_none())
    }

    /// Where to send a blob, unless the registry has mounted it.
    async fn begin(&self, query: &[(&str, &str)]) -> Result<Option<Url>, Fault> {
        let mut url = self.session.locate("blobs/uploads/").await?;
        if !query.is_empty() {
            url.query_pairs_mut().extend_pairs(query);
        }
        let empty =
            Upload::Document { media_type: "application/octet-stream".into(), text: Bytes::new() };
        let answer = self.session.send(Method::POST, url, HeaderMap::new(), Some(&empty)).await?;
        if answer.status() == StatusCode::CREATED && !query.is_empty() {
            return Ok(None);
        }
        let location = answer.headers().get(LOCATION).and_then(|value| value.to_str().ok());
        let url = location.and_then(|location| answer.url().join(location).ok());
        let url =
            url.filter(|url| url.scheme() == "https" || url.scheme() == answer.url().scheme());
        Ok(Some(url.ok_or_else(|| Error::unavailable("the upload has no usable Location"))?))
    }

    async fn send(&self, blob: &Pointer, open: Open, progress: &Progress) -> Result<()> {
        let progress = progress.of_layer(&blob.digest, blob.size);
        let body = Upload::Blob { size: blob.size, open, progress: progress.clone() };
        let attempt = || async {
            let Some(mut url) = self.begin(&[]).await? else { return Ok(()) };
            url.query_pairs_mut().append_pair("digest", &blob.digest.to_string());
            self.session.send(Method::PUT, url, HeaderMap::new(), Some(&body)).await.map(drop)
        };
        self.session.backoff(true).run(attempt).await?;
        progress.report(Phase::Done);
        Ok(())
    }

    fn opener(&self, part: &Part) -> Open {
        let (store, content) = (self.store.clone(), part.content.clone());
        Arc::new(move || export::open(&store, &content))
    }

    /// A registry wants a blob's size first, so the gzip stream goes through a file.
    async fn compress(&self, plain: &Part) -> Result<(Pointer, Open)> {
        let (janitor, open, on_drop) =
            (self.store.janitor().clone(), self.opener(plain), CancelOnDrop::default());
        let (cancel, media_type) =
            (on_drop.0.clone(), format!("{}+gzip", plain.pointer.media_type));
        on_own_thread("image-compress", move || {
            let (scratch, file) = janitor.scratch_file()?;
            let mut gzip = GzEncoder::new(file, Compression::default());
            io::copy(&mut BufReader::with_capacity(CHUNK, cancel.reader(open()?)), &mut gzip)?;
            gzip.finish()?;
            let open: Open = Arc::new(move || Ok(Box::new(std::fs::File::open(scratch.path())?)));
            let (digest, size) = Digest::of_stream(cancel.reader(open()?))?;
            Ok((Pointer { media_type, digest, size }, open))
        })
        .await
    }
}
