//! Writes images as an OCI archive, which has Docker's `manifest.json` too.
//!
//! The tables of contents come last, so that an archive which was cut short lists no image.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, BufWriter, Read, Write};
use std::sync::Arc;

use bytes::Bytes;
use serde_json::{Value, json};
use tar::{EntryType, Header};

use crate::error::{Error, ErrorKind, Result, excerpt};
use crate::export::{self, Export};
use crate::layer::stream::CHUNK;
use crate::listing::{NAME_KEYS, ORIGIN_KEY, SIGNATURES_KEY};
use crate::manifest::INDEX_TYPES;
use crate::store::{Held, SOURCE};
use crate::work::{Cancel, CancelOnDrop, on_own_thread};
use crate::{Digest, Store, limits};

impl Store {
    /// Writes an archive of images, on a thread of its own. One that is given by its id is saved
    /// under all its tags. Nothing is written unless all of them can be saved.
    pub async fn save(&self, images: Vec<String>, sink: impl Write + Send + 'static) -> Result<()> {
        let sink = Box::new(sink);
        Box::pin(self.save_to(images, sink)).await
    }

    async fn save_to(&self, images: Vec<String>, sink: Box<dyn Write + Send>) -> Result<()> {
        let (room, mut plan) = (self.memory().admit_import(SOURCE).await, Plan::default());
        for asked in &images {
            let add = async {
                let (record, name) = self.record(asked)?;
                let tags = record.names.iter().filter(|name| !name.contains('@'));
                let names: Vec<_> = match record.names.contains(&name) {
                    true => vec![&name],
                    false if tags.clone().count() > 0 => tags.collect(),
                    false if record.names.is_empty() => vec![&name],
                    false => record.names.iter().collect(),
                };
                for name in names {
                    let export = Export::new(self, &record, name, &room).await?;
                    plan.add(self, &export, record.names.get(name))?;
                    room.make_for(plan.weight).await;
                }
                Ok(())
            };
            let during = |error: Error| error.during(format!("cannot save {}", excerpt(asked)));
            add.await.map_err(during)?;
        }
        let (store, on_drop) = (self.clone(), CancelOnDrop::default());
        let cancel = on_drop.0.clone();
        let write = move || {
            let _room = room;
            plan.write(&store, &mut Writer(BufWriter::with_capacity(CHUNK, sink), &cancel))
        };
        on_own_thread("image-save", write).await.map_err(|error| error.during("cannot save"))
    }
}

#[derive(Default)]
struct Plan {
    blobs: BTreeMap<Digest, Item>,
    index: Vec<Value>,
    /// Docker's entries, by their manifests.
    docker: BTreeMap<Digest, Value>,
    names: HashSet<String>,
    /// The memory that all this takes.
    weight: u64,
}

enum Item {
    Made(Bytes),
    Stored(Arc<Held>),
}

impl Plan {
    fn add(&mut self, store: &Store, export: &Export, name: Option<&String>) -> Result<()> {
        let blobs: Option<Vec<_>> = export.layers.iter().map(|layer| layer.blob.as_ref()).collect();
        let layers = blobs.unwrap_or_else(|| export.layers.iter().map(|it| &it.plain).collect());
        let pointers: Vec<_> = layers.iter().map(|layer| layer.pointer.clone()).collect();
        let (manifest, text) = export.manifest(&pointers);
        if !self.names.insert(name.cloned().unwrap_or_else(|| manifest.digest.to_string())) {
            return Ok(());
        }
        limits::ARCHIVE_IMAGES.check(self.names.len())?;
        if !self.blobs.contains_key(&manifest.digest) {
            self.weight += text.len() as u64 + 512 * layers.len() as u64;
        }
        self.weight += 2048;
        limits::SAVED_DOCUMENTS.check(self.weight)?;
        for part in layers.iter().chain([&&export.config]) {
            self.blobs.insert(part.pointer.digest.clone(), Item::Stored(part.content.clone()));
        }
        self.blobs.insert(manifest.digest.clone(), Item::Made(text));

        let mut notes = self.add_origin(store, export, &manifest.digest);
        notes.extend(name.iter().flat_map(|name| NAME_KEYS.map(|key| (key, name.to_string()))));
        let mut entry = json!(manifest);
        if !notes.is_empty() {
            entry["annotations"] = json!(notes);
        }
        self.index.push(entry);

        if !export.is_artifact {
            let layers: Vec<_> = pointers.iter().map(|layer| layer.digest.place()).collect();
            let config = export.config.pointer.digest.place();
            let new = || json!({"Config": config, "RepoTags": [], "Layers": layers});
            let tags =
                self.docker.entry(manifest.digest).or_insert_with(new)["RepoTags"].as_array_mut();
            let tag = name.filter(|name| !name.contains('@'));
            tags.into_iter().for_each(|tags| tags.extend(tag.map(|tag| json!(tag))));
        }
        Ok(())
    }

    /// Adds what lets another davit give the image its repo digest and check its signatures, and
    /// returns the annotations that lead there.
    fn add_origin(
        &mut self,
        store: &Store,
        export: &Export,
        saved: &Digest,
    ) -> BTreeMap<&'static str, String> {
        let (origin, mut notes) = (&export.origin, BTreeMap::new());
        // No diff id ties an artifact's tar to the blob that its old manifest names.
        if export.is_artifact && origin.path.last().is_some_and(|own| own.digest != *saved) {
            if origin.signatures.is_some() {
                tracing::warn!(%saved, "an artifact is saved under a new manifest, and so unsigned");
            }
            return notes;
        }
        for digest in origin.path.iter().map(|document| &document.digest).chain(&origin.signatures)
        {
            let held = store.hold(digest).map(|held| Item::Stored(held.into()));
            self.blobs.extend(held.map(|held| (digest.clone(), held)));
        }
        let target = origin.target().filter(|target| *target != saved);
        for (key, digest) in [(ORIGIN_KEY, target), (SIGNATURES_KEY, origin.signatures.as_ref())] {
            notes.extend(digest.map(|digest| (key, digest.to_string())));
        }
        notes
    }

    fn write(self, store: &Store, tar: &mut Writer) -> Result<()> {
        tar.document("oci-layout", &json!({"imageLayoutVersion": "1.0.0"}))?;
        let mut dirs = HashSet::new();
        for (digest, item) in self.blobs {
            let place = digest.place().display().to_string();
            for end in place.match_indices('/').map(|(at, _)| at + 1) {
                if dirs.insert(place[..end].to_owned()) {
                    tar.header(&place[..end], EntryType::Directory, 0)?;
                }
            }
            match item {
                Item::Made(text) => tar.file(&place, text.len() as u64, &mut &text[..])?,
                Item::Stored(held) => {
                    tar.file(&place, held.size(), &mut export::open(store, &held)?)?;
                }
            }
        }
        if !self.docker.is_empty() {
            tar.document("manifest.json", &self.docker.into_values().collect())?;
        }
        let index =
            json!({"schemaVersion": 2, "mediaType": INDEX_TYPES[0], "manifests": self.index});
        tar.document("index.json", &index)?;
        tar.put(&[0; 1024])?;
        tar.0.flush().map_err(unwritten)
    }
}

/// Unlike `tar::Builder`, it writes no end marker after a failure.
struct Writer<'a>(BufWriter<Box<dyn Write + Send>>, &'a Cancel);

impl Writer<'_> {
    fn document(&mut self, path: &str, value: &Value) -> Result<()> {
        let text = value.to_string();
        self.file(path, text.len() as u64, &mut text.as_bytes())
    }

    fn file(&mut self, path: &str, size: u64, content: &mut dyn Read) -> Result<()> {
        self.header(path, EntryType::Regular, size)?;
        let mut buffer = vec![0; CHUNK];
        while let length @ 1.. = content.read(&mut buffer)? {
            self.1.check()?;
            self.put(&buffer[..length])?;
        }
        self.pad(size)
    }

    /// A SHA-512 digest is too long for a header's name.
    fn header(&mut self, path: &str, kind: EntryType, size: u64) -> Result<()> {
        if path.len() > 100 {
            self.header("././@LongLink", EntryType::GNULongName, path.len() as u64)?;
            self.put(path.as_bytes())?;
            self.pad(path.len() as u64)?;
        }
        let mut header = Header::new_gnu();
        header.as_old_mut().name.iter_mut().zip(path.bytes()).for_each(|(to, from)| *to = from);
        header.set_entry_type(kind);
        header.set_mode(if kind.is_dir() { 0o755 } else { 0o644 });
        header.set_size(size);
        header.set_uid(0);
        header.set_gid(0);
        header.set_cksum();
        self.put(header.as_bytes())
    }

    fn pad(&mut self, size: u64) -> Result<()> {
        self.put(&[0; 512][..(size.wrapping_neg() % 512) as usize])
    }

    fn put(&mut self, bytes: &[u8]) -> Result<()> {
        self.0.write_all(bytes).map_err(unwritten)
    }
}

fn unwritten(cause: io::Error) -> Error {
    Error::new(ErrorKind::Storage, format!("cannot write the archive: {cause}"))
}
