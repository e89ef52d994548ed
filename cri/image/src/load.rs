//! Images from `docker save` archives, OCI archives and OCI layouts.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;
use tokio::task::spawn_blocking;

use crate::archive::{Archive, Spooler};
use crate::config::ImageConfig;
use crate::error::{Error, Result};
use crate::import::{Source, descend, import};
use crate::layer::{CancelOnDrop, Draft, Job};
use crate::limits::{self, Limit};
use crate::manifest::{self, Descriptor, Document, Manifest, from_json};
use crate::{Digest, Image, Progress, Reference, Store};

impl Store {
    /// Stores every image of an archive, compressed or not, or of a directory that holds one
    /// unpacked. An image for which the archive gives no full name gets none; see [`Store::tag`].
    pub async fn load(&self, path: &Path, progress: &Progress) -> Result<Vec<Image>> {
        let owned = path.to_owned();
        let images = self.load_with(move |spooler| spooler.open(&owned), progress).await;
        images.map_err(|error| error.during(format!("cannot load {}", path.display())))
    }

    /// As [`Store::load`], from a stream. It is read on a blocking thread.
    pub async fn load_from(
        &self,
        stream: impl Read + Send + 'static,
        progress: &Progress,
    ) -> Result<Vec<Image>> {
        let images = self.load_with(move |spooler| spooler.spool(stream), progress).await;
        images.map_err(|error| error.during("cannot load the archive"))
    }

    async fn load_with(
        &self,
        open: impl FnOnce(Spooler) -> Result<Archive> + Send + 'static,
        progress: &Progress,
    ) -> Result<Vec<Image>> {
        let cancel = CancelOnDrop::default();
        let (janitor, limits) = (self.janitor().clone(), self.options().limits);
        let spooler = Spooler { janitor, limits, cancel: cancel.0.clone() };
        let (contents, listed) = spawn_blocking(move || Contents::read(open(spooler)?)).await??;

        let mut images: Vec<Image> = Vec::new();
        for Listed { document, names } in listed {
            let manifest = descend(&contents, document).await?;
            let image = Box::pin(import(self, &contents, manifest, names, progress)).await?;
            images.retain(|earlier| earlier.id != image.id);
            images.push(image);
        }
        // Closing a spooled archive frees its blocks, which takes a while.
        spawn_blocking(move || drop(contents)).await?;
        Ok(images)
    }
}

/// An image as an archive's table of contents gives it.
struct Listed {
    document: Document,
    names: BTreeSet<String>,
}

struct Contents {
    archive: Arc<Archive>,
    /// Where a `docker save` archive keeps what an OCI layout would keep under `blobs`.
    places: HashMap<Digest, PathBuf>,
}

#[derive(Deserialize)]
struct LayoutIndex {
    manifests: Vec<Descriptor>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct SavedImage {
    config: PathBuf,
    repo_tags: Vec<String>,
    layers: Vec<PathBuf>,
}

impl Contents {
    /// Docker writes both tables. The OCI one comes first, because it also gives repo digests.
    fn read(archive: Archive) -> Result<(Self, Vec<Listed>)> {
        let mut contents = Self { archive: Arc::new(archive), places: HashMap::new() };
        let index: Option<LayoutIndex> = contents.table("index.json")?;
        if let Some(index) = index.filter(|index| !index.manifests.is_empty()) {
            return Ok((contents, layout_images(index.manifests)?));
        }
        let saved: Vec<SavedImage> = contents.table("manifest.json")?.unwrap_or_default();
        limits::ARCHIVE_IMAGES.check(saved.len())?;
        if saved.is_empty() {
            let hint = "it has no index.json or manifest.json that lists an image";
            return Err(Error::corrupt(format!("not an OCI or `docker save` archive: {hint}")));
        }
        let listed =
            saved.into_iter().map(|image| contents.saved_image(image)).collect::<Result<_>>()?;
        Ok((contents, listed))
    }

    fn table<T: serde::de::DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let file = self.archive.find(Path::new(name))?;
        file.map(|file| from_json(&file.read_all(limits::MANIFEST)?, name)).transpose()
    }

    /// Makes up the manifest that the format lacks. Its layers go by their diff ids.
    fn saved_image(&mut self, image: SavedImage) -> Result<Listed> {
        let bytes = self.archive.require(&image.config)?.read_all(limits::CONFIG)?;
        let diff_ids = ImageConfig::parse(&bytes)?.diff_ids;
        limits::LAYERS.check(diff_ids.len())?;
        if diff_ids.len() != image.layers.len() {
            return Err(Error::corrupt("manifest.json and the configuration differ on the layers"));
        }
        let mut place = |(digest, path): (Digest, PathBuf)| {
            let size = self.archive.require(&path)?.size;
            self.places.insert(digest.clone(), path);
            Ok(Descriptor::new(digest, size))
        };
        let config = place((Digest::of(&bytes), image.config))?;
        let layers = diff_ids.into_iter().zip(image.layers).map(place).collect::<Result<_>>()?;
        let names = image.repo_tags.iter().map(|tag| Ok(tag.parse::<Reference>()?.to_string()));
        let document = Document::Manifest(Box::new(Manifest { config, layers }));
        Ok(Listed { document, names: names.collect::<Result<_>>()? })
    }

    fn place(&self, digest: &Digest) -> PathBuf {
        let in_layout = || Path::new("blobs").join(digest.to_string().replace(':', "/"));
        self.places.get(digest).cloned().unwrap_or_else(in_layout)
    }

    async fn document(&self, digest: &Digest, limit: Limit) -> Result<Vec<u8>> {
        let (archive, place) = (self.archive.clone(), self.place(digest));
        let bytes = spawn_blocking(move || archive.require(&place)?.read_all(limit)).await??;
        digest.verify(&bytes).map(|()| bytes)
    }
}

/// Entries that share a name are one image for several platforms. Each nameless one stands alone.
fn layout_images(entries: Vec<Descriptor>) -> Result<Vec<Listed>> {
    let mut groups: BTreeMap<String, (Option<Reference>, Vec<Descriptor>)> = BTreeMap::new();
    for entry in &entries {
        let label = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];
        let label = label.into_iter().find_map(|key| entry.annotations.get(key));
        // A layout may give a bare tag, which says nothing of the repository.
        let name = label.filter(|label| label.contains(['/', ':'])).map(|name| name.parse());
        let key = label.cloned().unwrap_or_else(|| entry.digest.to_string());
        groups.entry(key).or_insert((name.transpose()?, Vec::new())).1.push(entry.clone());
    }
    limits::ARCHIVE_IMAGES.check(groups.len())?;
    let mut images = Vec::new();
    for (name, group) in groups.into_values() {
        let Ok(entry) = manifest::choose(&group) else { continue };
        // The digest in a name is only a claim. The entry's own is checked.
        let names = name.into_iter().flat_map(|name| {
            let by_digest = name.at(entry.digest.clone());
            [name.digest().is_none().then_some(name), Some(by_digest)]
        });
        let names = names.flatten().map(|name| name.to_string()).collect();
        images.push(Listed { document: Document::Index(vec![entry.clone()]), names });
    }
    manifest::choose(&entries).map(|_| images)
}

impl Source for Contents {
    fn name(&self) -> &str {
        "an archive"
    }

    async fn manifest(&self, descriptor: &Descriptor) -> Result<Vec<u8>> {
        self.document(&descriptor.digest, limits::MANIFEST).await
    }

    async fn config(&self, descriptor: &Descriptor) -> Result<Vec<u8>> {
        self.document(&descriptor.digest, limits::CONFIG).await
    }

    /// The diff id vouches for the content, so the blob's own digest has nothing to add.
    async fn layer(&self, descriptor: &Descriptor, job: Job) -> Result<Draft> {
        let (archive, place) = (self.archive.clone(), self.place(&descriptor.digest));
        job.start(spawn_blocking(move || archive.require(&place)).await??).await
    }
}
