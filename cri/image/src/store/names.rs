//! The names of images: giving them, taking them away, and telling of it.

use std::collections::BTreeMap;

use tokio::sync::broadcast;

use super::{Image, ImageRecord, Origin, Store, no_such_image};
use crate::error::{Error, ErrorKind, Result};
use crate::{Digest, Pointer, Reference};

/// How many changes a watcher may fall behind by.
const BACKLOG: usize = 1024;

/// A tag, a repo digest or an id, and what it stands for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Name {
    /// In full.
    pub name: String,
    /// The index or manifest. It has no size if an earlier release stored the image.
    pub target: Pointer,
    /// The image's id.
    pub id: Digest,
    /// As [`Image::pinned`].
    pub pinned: bool,
    /// When the image was first stored, in nanoseconds since 1970, or 0 if that is not known.
    pub stored_at: i64,
}

/// News of the store.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    /// There is a new name.
    Named(String),
    /// A name stands for something else.
    Moved(String),
    /// A name has gone.
    Unnamed(String),
    /// An image has brought a blob of so many bytes.
    Content(Digest, u64),
}

impl Store {
    /// Every name of every image.
    pub fn names(&self) -> Vec<Name> {
        let catalog = self.catalog();
        let of_image = |record| {
            let pinned = self.is_pinned(record);
            all_names(record).map(move |name| describe(record, name, pinned))
        };
        catalog.images().flat_map(of_image).collect()
    }

    /// One of [`Store::names`], spelt as it is there.
    pub fn name(&self, name: &str) -> Option<Name> {
        let catalog = self.catalog();
        let record = catalog.find(name)?;
        let is_exact = record.names.contains(name) || record.id.to_string() == name;
        is_exact.then(|| describe(record, name.into(), self.is_pinned(record)))
    }

    /// An image, and what this name of it stands for, then any further indexes, then its manifest.
    pub fn lineage(&self, name: &str) -> Result<(Image, Vec<Pointer>)> {
        let (record, name) = self.record(name)?;
        let path = record.target_of(&name).map(|_| record.origin_of(&name).path);
        Ok((self.describe(&record), path.unwrap_or_default()))
    }

    /// The changes from now on.
    pub fn watch(&self) -> broadcast::Receiver<Change> {
        self.0.changes.get_or_init(|| broadcast::Sender::new(BACKLOG)).subscribe()
    }

    /// Gives an image another tag, taking it from any image that has it.
    pub async fn tag(&self, name: &str, tag: &Reference) -> Result<Image> {
        if tag.digest().is_some() {
            let message = format!("{tag} is not a tag: a digest cannot be assigned");
            return Err(Error::new(ErrorKind::InvalidReference, message));
        }
        let (name, tag) = (name.to_owned(), tag.to_string());
        self.write(move |store| {
            let (mut record, name) = store.record(&name)?;
            let target = record.target_of(&name);
            record.name([tag], target.as_ref());
            store.put(record)
        })
        .await
    }

    /// Takes one tag or repo digest from its image, which stays even if it has no other.
    pub async fn untag(&self, name: &str) -> Result<Image> {
        let name = name.to_owned();
        self.write(move |store| {
            let (mut record, name) = store.record(&name)?;
            if !record.names.remove(&name) {
                let message = format!("{name} is an image's id, which cannot be taken from it");
                return Err(Error::new(ErrorKind::InvalidReference, message));
            }
            store.put(record)
        })
        .await
    }

    /// Removes an image, if there is one, with all its names. On return, the layers that nothing
    /// else needs have been deleted.
    pub async fn remove(&self, name: &str) -> Result<()> {
        let name = name.to_owned();
        self.write(move |store| {
            store.record(&name).map_or(Ok(()), |(record, _)| store.forget(&record))
        })
        .await?;
        self.0.janitor.catch_up().await;
        Ok(())
    }

    /// Only for [`Store::write`].
    pub(super) fn forget(&self, record: &ImageRecord) -> Result<()> {
        self.0.disk.remove_image(record)?;
        self.change(|catalog| catalog.remove_image(&record.id));
        self.tell(|| all_names(record).map(Change::Unnamed).collect());
        Ok(())
    }

    /// Adds an origin to a record. Of an earlier one with its target, the blobs and signatures stay.
    pub(crate) fn add_origin(&self, record: &mut ImageRecord, mut origin: Origin) {
        if let Some(earlier) = record.origins.iter().find(|it| it.target() == origin.target()) {
            let is_there = |blob: &&Digest| self.hold_blob(blob).is_some();
            origin.blobs.extend(earlier.blobs.iter().filter(is_there).cloned());
            origin.signatures = origin.signatures.or(earlier.signatures.clone());
        }
        record.set_origin(origin);
    }

    /// A copy of an image's record, and in full the name or id by which it was found.
    pub(crate) fn record(&self, name: &str) -> Result<(ImageRecord, String)> {
        let record = self.catalog().find(name).cloned().ok_or_else(|| no_such_image(name))?;
        let full = name.parse::<Reference>().map(|reference| reference.to_string());
        let full = full.ok().filter(|full| record.names.contains(full));
        let name = full.unwrap_or_else(|| record.id.to_string());
        Ok((record, name))
    }

    /// Stores `record`, and takes its names from other images. Only for [`Store::write`].
    pub(super) fn put(&self, mut record: ImageRecord) -> Result<Image> {
        record.tidy();
        let known = self.catalog().get(&record.id).cloned();
        if let Some(known) = known.as_ref().filter(|known| known.says_the_same(&record)) {
            return Ok(self.describe(known));
        }
        self.catalog().stamp(&mut record)?;
        self.0.disk.write_image(&record)?;
        let (image, changes) = (self.describe(&record), self.changes(known.as_ref(), &record));
        for loser in self.change(|catalog| catalog.insert_image(record)) {
            let Some(loser) = self.catalog().get(&loser).cloned() else { continue };
            // Not fatal: when two records claim a name, the later one gets it.
            if let Err(error) = self.0.disk.write_image(&loser) {
                tracing::warn!(%error, "an image's record still has a name that it lost");
            }
        }
        self.tell(|| changes);
        Ok(image)
    }

    /// What will have happened once `new` has taken the place of `old`.
    fn changes(&self, old: Option<&ImageRecord>, new: &ImageRecord) -> Vec<Change> {
        if self.0.changes.get().is_none() {
            return Vec::new();
        }
        let (catalog, mut changes) = (self.catalog(), Vec::new());
        let is_new = |blob: &&Digest| old.is_none_or(|old| old.blobs().all(|known| known != *blob));
        let blobs = new.origins.iter().flat_map(|origin| origin.contents()).filter(is_new);
        let blobs: BTreeMap<_, _> =
            blobs.filter_map(|blob| Some((blob.clone(), catalog.blobs.size(blob)?))).collect();
        changes.extend(blobs.into_iter().map(|(blob, size)| Change::Content(blob, size)));
        for name in all_names(new) {
            match catalog.find(&name).map(|holder| (&holder.id, holder.target_of(&name))) {
                None => changes.push(Change::Named(name)),
                Some(was) if was != (&new.id, new.target_of(&name)) => {
                    changes.push(Change::Moved(name));
                }
                Some(_) => {}
            }
        }
        let gone = old.into_iter().flat_map(|old| old.names.difference(&new.names));
        changes.extend(gone.cloned().map(Change::Unnamed));
        changes
    }

    fn tell(&self, changes: impl FnOnce() -> Vec<Change>) {
        if let Some(watchers) = self.0.changes.get() {
            changes().into_iter().for_each(|change| drop(watchers.send(change)));
        }
    }

    pub(super) fn is_pinned(&self, record: &ImageRecord) -> bool {
        let options = self.options();
        let fits = |pattern: &String| record.names.iter().any(|name| fits(pattern, name));
        record.pins.iter().any(|pin| record.names.contains(pin) || *pin == record.id.to_string())
            || options.pinned.iter().any(|name| record.names.contains(&name.to_string()))
            || options.pinned_patterns.iter().any(fits)
    }
}

fn all_names(record: &ImageRecord) -> impl Iterator<Item = String> {
    record.names.iter().cloned().chain([record.id.to_string()])
}

fn describe(record: &ImageRecord, name: String, pinned: bool) -> Name {
    let target = record.origin_of(&name).path.swap_remove(0);
    Name { name, target, id: record.id.clone(), pinned, stored_at: record.stored_at }
}

/// A pattern may leave out what a short name does.
fn fits(pattern: &str, name: &str) -> bool {
    let short = ["", "docker.io/", "docker.io/library/"].map(|start| name.strip_prefix(start));
    short.into_iter().flatten().any(|mut rest| {
        let mut parts = pattern.split('*');
        let (first, last) = (parts.next().unwrap_or_default(), parts.next_back());
        let Some(after) = rest.strip_prefix(first) else { return false };
        rest = after;
        parts.all(|part| rest.split_once(part).map(|(_, after)| rest = after).is_some())
            && last.map_or(rest.is_empty(), |last| rest.ends_with(last))
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_star_stands_for_any_text() {
        for (pattern, name, expected) in [
            ("registry.k8s.io/*", "registry.k8s.io/a/b:1", true),
            ("registry.k8s.io/*", "registry.k8s.io.test/a:1", false),
            ("*pause*", "a.test/pause:3", true),
            ("*/pause:3*", "a.test/pause:4", false),
            ("busybox:*", "docker.io/library/busybox:1", true),
            ("busybox:*", "a.test/busybox:1", false),
            ("a.test/a*a:1", "a.test/a:1", false),
        ] {
            assert_eq!(super::fits(pattern, name), expected, "{pattern} {name}");
        }
    }
}
