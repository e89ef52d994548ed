//! An archive's table of contents: an OCI layout's `index.json`, or Docker's `manifest.json`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;

use crate::error::Result;
use crate::json::from_json;
use crate::manifest::{self, Descriptor};
use crate::{Digest, Reference, limits};

/// The annotations that name an entry of `index.json`, the first of which counts.
pub const NAME_KEYS: [&str; 2] = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];
/// On an entry that davit has saved: what the image's name stood for in its registry.
pub(crate) const ORIGIN_KEY: &str = "davit.image.origin";
/// Likewise, the blob of its signatures.
pub(crate) const SIGNATURES_KEY: &str = "davit.image.signatures";

/// An image as the table gives it.
pub(crate) struct Listed {
    pub form: Form,
    pub names: Vec<Reference>,
}

pub(crate) enum Form {
    Layout(Box<Descriptor>),
    Saved { config: PathBuf, layers: Vec<PathBuf> },
}

impl Listed {
    /// The digest in one of its annotations.
    pub fn digest_at(&self, key: &str) -> Option<Digest> {
        let Form::Layout(entry) = &self.form else { return None };
        entry.annotations.get(key)?.parse().ok()
    }

    /// Whether it is known to be an image, and not something that cosign has attached to one.
    pub fn has_own_name(&self) -> bool {
        let is_attached = |name: &Reference| name.version().starts_with("sha256-");
        matches!(self.form, Form::Saved { .. }) || !self.names.iter().all(is_attached)
    }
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

pub(crate) fn saved_images(table: &[u8]) -> Result<Vec<Listed>> {
    let saved: Vec<SavedImage> = from_json(table, "manifest.json")?;
    limits::ARCHIVE_IMAGES.check(saved.len())?;
    let list = |SavedImage { config, repo_tags, layers }| {
        let names = repo_tags.iter().filter(|tag| !is_id(tag)).map(|tag| tag.parse());
        Ok(Listed { form: Form::Saved { config, layers }, names: names.collect::<Result<_>>()? })
    };
    saved.into_iter().map(list).collect()
}

/// Entries that share a name are one image for several platforms. Each nameless one stands alone.
pub(crate) fn layout_images(table: &[u8]) -> Result<Vec<Listed>> {
    let LayoutIndex { manifests: entries } = from_json(table, "index.json")?;
    let mut groups: BTreeMap<String, (Option<Reference>, Vec<&Descriptor>)> = BTreeMap::new();
    for entry in &entries {
        let label = NAME_KEYS.into_iter().find_map(|key| entry.annotations.get(key));
        // A layout may give a bare tag, which says nothing of the repository.
        let name = label.filter(|label| label.contains(['/', ':']) && !is_id(label));
        let name = name.map(|name| name.parse()).transpose()?;
        let key = label.cloned().unwrap_or_else(|| entry.digest.to_string());
        groups.entry(key).or_insert((name, Vec::new())).1.push(entry);
        limits::ARCHIVE_IMAGES.check(groups.len())?;
    }
    let mut images = Vec::new();
    for (name, group) in groups.into_values() {
        let Ok(entry) = manifest::choose(group.into_iter()) else { continue };
        let entry = Descriptor { annotations: entry.annotations.clone(), ..entry.pointer() };
        images.push(Listed { form: Form::Layout(entry.into()), names: name.into_iter().collect() });
    }
    if !entries.is_empty() {
        manifest::choose(entries.iter())?;
    }
    Ok(images)
}

/// containerd lists an image under its id too, which would pass for a tag of `library/sha256`.
fn is_id(label: &str) -> bool {
    let full = label.parse::<Reference>().map_or(label.into(), |name| name.to_string());
    full.strip_prefix("docker.io/library/").unwrap_or(&full).parse::<Digest>().is_ok()
}
