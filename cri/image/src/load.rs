//! Images from `docker save` archives, OCI archives and OCI layouts.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;
use tokio::task::spawn_blocking;

use crate::archive::{Archive, Opened, Spooler};
use crate::config::ImageConfig;
use crate::error::{Error, Result};
use crate::import::{Source, descend, import};
use crate::json::from_json;
use crate::layer::{Draft, Job};
use crate::limits::{self, Limit};
use crate::manifest::{self, Descriptor, Document, Manifest};
use crate::memory::Room;
use crate::work::{CancelOnDrop, on_own_thread};
use crate::{Digest, Image, Progress, Reference, Store};

/// All archives are one source.
const SOURCE: &str = "an archive";

impl Store {
    /// Stores every image of an archive, compressed or not, or of a directory that holds one
    /// unpacked. An image for which the archive gives no full name gets none; see [`Store::tag`].
    pub async fn load(&self, path: &Path, progress: &Progress) -> Result<Vec<Image>> {
        let owned = path.to_owned();
        let images = self.load_with(move |spooler| spooler.open(&owned), progress).await;
        images.map_err(|error| error.during(format!("cannot load {}", path.display())))
    }

    /// As [`Store::load`], from a stream. It is read on a thread of its own.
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
        open: impl FnOnce(Spooler) -> Result<Opened> + Send + 'static,
        progress: &Progress,
    ) -> Result<Vec<Image>> {
        let (memory, on_drop) = (self.memory(), CancelOnDrop::default());
        let (room, cancel) = (memory.admit_import(SOURCE).await, on_drop.0.clone());
        let spooler = Spooler {
            janitor: self.janitor().clone(),
            limits: self.options().limits,
            lender: memory.lender(&cancel),
            _place: memory.admit_layer(SOURCE).await,
        };
        let opened = on_own_thread("image-spool", move || open(spooler)).await?;
        room.enlarge_for_archive().await;
        let index = move || {
            let (file, copy) = opened;
            Ok((Archive::new(file, &cancel)?.into(), copy))
        };
        let (archive, _copy) = on_own_thread("image-index", index).await?;
        let mut contents = Contents { archive, room, places: HashMap::new() };
        contents.import_all(self, progress).await
    }
}

/// An image as an archive's table of contents gives it.
struct Listed {
    form: Form,
    names: BTreeSet<String>,
}

enum Form {
    Layout(Box<Descriptor>),
    Saved { config: PathBuf, layers: Vec<PathBuf> },
}

struct Contents {
    archive: Arc<Archive>,
    room: Room,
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
    async fn import_all(&mut self, store: &Store, progress: &Progress) -> Result<Vec<Image>> {
        let listed = self.list().await?;
        // An archive that lacks a file is refused before any of it is stored.
        for Listed { form, .. } in &listed {
            self.document_of(form).await?;
        }
        let (mut images, mut seen) = (Vec::new(), BTreeSet::new());
        for Listed { form, names } in listed {
            let document = self.document_of(&form).await?;
            let manifest = descend(self, document).await?;
            let image = Box::pin(import(store, self, manifest, names, progress)).await?;
            if !seen.insert(image.id.clone()) {
                images.retain(|earlier: &Image| earlier.id != image.id);
            }
            images.push(image);
        }
        Ok(images)
    }

    /// Docker writes both tables. The OCI one comes first, because it also gives repo digests.
    async fn list(&self) -> Result<Vec<Listed>> {
        type Parse = fn(&[u8]) -> Result<Vec<Listed>>;
        for (name, parse) in
            [("index.json", layout_images as Parse), ("manifest.json", saved_images)]
        {
            let table = self.with_archive(move |archive| {
                archive.find(name.as_ref())?.map(|it| it.read_all(limits::MANIFEST)).transpose()
            });
            if let Some(table) = table.await?
                && let listed = self.room.parse(table, parse).await?
                && !listed.is_empty()
            {
                return Ok(listed);
            }
        }
        let hint = "it has no index.json or manifest.json that lists an image";
        Err(Error::corrupt(format!("not an OCI or `docker save` archive: {hint}")))
    }

    /// Makes up the manifest that `docker save` leaves out. Its layers go by their diff ids.
    async fn document_of(&mut self, form: &Form) -> Result<Document> {
        let (config, paths) = match form {
            Form::Layout(entry) => return Ok(Document::Index(Ok(entry.clone()))),
            Form::Saved { config, layers } => (config.clone(), layers.clone()),
        };
        let bytes = self.read(config.clone(), limits::CONFIG).await?;
        let parse = |bytes: &[u8]| Ok((Digest::of(bytes), ImageConfig::parse(bytes)?.diff_ids));
        let (id, diff_ids) = self.room.parse(bytes, parse).await?;
        if diff_ids.len() != paths.len() {
            return Err(Error::corrupt("manifest.json and the configuration differ on the layers"));
        }
        let describe = move |archive: &Archive| {
            let mut places = HashMap::new();
            let mut place = |(digest, path): (Digest, PathBuf)| {
                let size = archive.require(&path)?.size;
                places.insert(digest.clone(), path);
                Ok(Descriptor::new(digest, size))
            };
            let config = place((id, config))?;
            let layers = diff_ids.into_iter().zip(paths).map(place).collect::<Result<_>>()?;
            Ok((Manifest { config, layers }, places))
        };
        let manifest;
        (manifest, self.places) = self.with_archive(describe).await?;
        Ok(Document::Manifest(manifest.into()))
    }

    fn place(&self, digest: &Digest) -> PathBuf {
        let in_layout = || Path::new("blobs").join(digest.to_string().replace(':', "/"));
        self.places.get(digest).cloned().unwrap_or_else(in_layout)
    }

    async fn document(&self, digest: &Digest, limit: Limit) -> Result<Vec<u8>> {
        let bytes = self.read(self.place(digest), limit).await?;
        digest.verify(&bytes).map(|()| bytes)
    }

    async fn read(&self, place: PathBuf, limit: Limit) -> Result<Vec<u8>> {
        self.with_archive(move |archive| archive.require(&place)?.read_all(limit)).await
    }

    async fn with_archive<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Archive) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let archive = self.archive.clone();
        spawn_blocking(move || work(&archive)).await?
    }
}

fn saved_images(table: &[u8]) -> Result<Vec<Listed>> {
    let saved: Vec<SavedImage> = from_json(table, "manifest.json")?;
    limits::ARCHIVE_IMAGES.check(saved.len())?;
    let list = |SavedImage { config, repo_tags, layers }| {
        let names = repo_tags.iter().map(|tag| Ok(tag.parse::<Reference>()?.to_string()));
        Ok(Listed { form: Form::Saved { config, layers }, names: names.collect::<Result<_>>()? })
    };
    saved.into_iter().map(list).collect()
}

/// Entries that share a name are one image for several platforms. Each nameless one stands alone.
fn layout_images(table: &[u8]) -> Result<Vec<Listed>> {
    let LayoutIndex { manifests: entries } = from_json(table, "index.json")?;
    let mut groups: BTreeMap<String, (Option<Reference>, Vec<&Descriptor>)> = BTreeMap::new();
    for entry in &entries {
        let label = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];
        let label = label.into_iter().find_map(|key| entry.annotations.get(key));
        // A layout may give a bare tag, which says nothing of the repository.
        let name = label.filter(|label| label.contains(['/', ':'])).map(|name| name.parse());
        let key = label.cloned().unwrap_or_else(|| entry.digest.to_string());
        groups.entry(key).or_insert((name.transpose()?, Vec::new())).1.push(entry);
        limits::ARCHIVE_IMAGES.check(groups.len())?;
    }
    let mut images = Vec::new();
    for (name, group) in groups.into_values() {
        let Ok(entry) = manifest::choose(group.into_iter()) else { continue };
        // The digest in a name is only a claim. The entry's own is checked.
        let names = name.into_iter().flat_map(|name| {
            let by_digest = name.at(entry.digest.clone());
            [name.digest().is_none().then_some(name), Some(by_digest)]
        });
        let names = names.flatten().map(|name| name.to_string()).collect();
        images.push(Listed { form: Form::Layout(entry.pointer().into()), names });
    }
    if !entries.is_empty() {
        manifest::choose(entries.iter())?;
    }
    Ok(images)
}

impl Source for Contents {
    fn name(&self) -> &str {
        SOURCE
    }

    fn room(&self) -> &Room {
        &self.room
    }

    async fn manifest(&self, descriptor: &Descriptor) -> Result<Vec<u8>> {
        self.document(&descriptor.digest, limits::MANIFEST).await
    }

    async fn config(&self, descriptor: &Descriptor) -> Result<Vec<u8>> {
        self.document(&descriptor.digest, limits::CONFIG).await
    }

    /// The diff id vouches for the content, so the blob's own digest has nothing to add.
    async fn layer(&self, descriptor: &Descriptor, job: Job) -> Result<Draft> {
        let place = self.place(&descriptor.digest);
        job.start(self.with_archive(move |archive| archive.require(&place)).await?).await
    }
}
