//! Manifests and indexes, OCI's and Docker's alike, reduced to what a pull needs.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::error::{Error, ErrorKind, Result, excerpt};
use crate::json::from_json;
use crate::layer::Shape;
use crate::lazy::metadata::Locator;
use crate::platform::Platform;
use crate::{Digest, artifact, limits};

pub(crate) const INDEX_TYPES: [&str; 2] = [
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
];
pub(crate) const MANIFEST_TYPES: [&str; 2] = [
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
];

pub(crate) const CONFIG_TYPE: &str = "application/vnd.oci.image.config.v1+json";
pub(crate) const LAYER_TYPE: &str = "application/vnd.oci.image.layer.v1.tar";

/// What it takes to fetch and check a piece of content.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Pointer {
    /// What it is.
    pub media_type: String,
    /// Its address.
    pub digest: Digest,
    /// Its length in bytes.
    pub size: u64,
}

/// A pointer to content. Its `urls` are not read: content comes only from the image's source.
#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Descriptor {
    pub media_type: String,
    pub digest: Digest,
    pub size: u64,
    pub platform: Option<Platform>,
    pub annotations: BTreeMap<String, String>,
    /// The content itself, in base64.
    pub data: String,
}

impl From<Pointer> for Descriptor {
    fn from(Pointer { media_type, digest, size }: Pointer) -> Self {
        Self { media_type, ..Self::new(digest, size) }
    }
}

impl Descriptor {
    pub fn new(digest: Digest, size: u64) -> Self {
        let (media_type, platform, annotations, data) = Default::default();
        Self { media_type, digest, size, platform, annotations, data }
    }

    /// A copy with only what it takes to fetch the content, which is cheap to keep.
    pub fn pointer(&self) -> Self {
        let media_type = Some(&self.media_type).filter(|name| name.len() <= 255);
        let media_type = media_type.cloned().unwrap_or_default();
        Self { media_type, ..Self::new(self.digest.clone(), self.size) }
    }

    pub fn bare(&self) -> Pointer {
        let Self { media_type, digest, size, .. } = self.pointer();
        Pointer { media_type, digest, size }
    }

    /// The same, with the content itself if that is here.
    fn with_content(&self) -> Self {
        let data = Some(&self.data).filter(|data| data.is_ascii());
        Self { data: data.cloned().unwrap_or_default(), ..self.pointer() }
    }

    /// The content, if the descriptor carries it. A registry need not have it as well.
    pub fn embedded(&self) -> Option<Vec<u8>> {
        let content = BASE64_STANDARD.decode(&self.data).ok()?;
        self.digest.verify(&content).ok().map(|()| content)
    }

    pub fn is_layer(&self) -> bool {
        let families = ["application/vnd.oci.image.layer.", "application/vnd.docker.image.rootfs."];
        self.media_type.is_empty() || families.iter().any(|name| self.media_type.starts_with(name))
    }
}

pub(crate) struct Manifest {
    pub config: Descriptor,
    /// Bottom first.
    pub layers: Vec<Descriptor>,
    /// For each, where its index is, or why it has none. Empty if no manifest lists them.
    pub indexes: Vec<Result<Locator>>,
    /// For an artifact, what becomes of each layer.
    pub shapes: Option<Vec<Shape>>,
}

pub(crate) enum Document {
    /// Its entry for this machine.
    Index(Result<Box<Descriptor>>),
    Manifest(Box<Manifest>),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Fields {
    media_type: String,
    manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
    fs_layers: Option<IgnoredAny>,
}

impl Document {
    /// The content alone decides what a document is, so that one digest has one meaning.
    /// Also returns its media type.
    pub fn parse(bytes: &[u8]) -> Result<(Self, &'static str)> {
        let fields: Fields = from_json(bytes, "manifest")?;
        if fields.fs_layers.is_some() {
            let advice = "push the image again with a current tool";
            return Err(Error::corrupt(format!("Docker schema 1 is not supported; {advice}")));
        }
        let media_type = fields.media_type.as_str();
        let is_index = fields.manifests.is_some() || INDEX_TYPES.contains(&media_type);
        let is_manifest = fields.config.is_some()
            || fields.layers.is_some()
            || MANIFEST_TYPES.contains(&media_type);
        let [oci, docker] = if is_index { INDEX_TYPES } else { MANIFEST_TYPES };
        let media_type = if media_type == docker { docker } else { oci };
        let document = match (is_index, is_manifest, fields.config) {
            (true, true, _) => Err(Error::corrupt("the document is both an index and a manifest")),
            (true, false, _) => {
                let entry = choose(fields.manifests.iter().flatten());
                Ok(Self::Index(entry.map(|entry| entry.with_content().into())))
            }
            (false, _, None) => Err(Error::corrupt("the manifest names no configuration")),
            (false, _, Some(config)) => Manifest::new(config, fields.layers.unwrap_or_default())
                .map(|manifest| Self::Manifest(Box::new(manifest))),
        };
        Ok((document?, media_type))
    }
}

impl Manifest {
    fn new(config: Descriptor, mut layers: Vec<Descriptor>) -> Result<Self> {
        let is_image = matches!(
            config.media_type.as_str(),
            "" | "application/octet-stream"
                | CONFIG_TYPE
                | "application/vnd.docker.container.image.v1+json"
        );
        // For registries that know no other type, an empty configuration is given an image's.
        let is_empty = [&b"{}"[..], b""].into_iter().any(|text| config.digest.verify(text).is_ok());
        let is_image = is_image && (!is_empty || layers.is_empty());
        layers.retain(|layer| !is_image || layer.is_layer());
        if layers.iter().any(|layer| layer.media_type.ends_with("+encrypted")) {
            return Err(Error::corrupt("encrypted layers are not supported"));
        }
        limits::LAYERS.check(layers.len())?;
        let shapes = (!is_image).then(|| artifact::shapes(&layers)).transpose()?;
        let indexes = layers.iter().map(|it| Locator::of(&it.annotations, it.size)).collect();
        let layers = layers.iter().map(Descriptor::pointer).collect();
        Ok(Self { config: config.with_content(), layers, indexes, shapes })
    }
}

/// The entry of an index that suits this machine best. One that names no platform comes last.
pub(crate) fn choose<'a>(
    entries: impl Iterator<Item = &'a Descriptor> + Clone,
) -> Result<&'a Descriptor> {
    let host = Platform::host();
    let rank = |entry: &Descriptor| match &entry.platform {
        Some(platform) => host.rank(platform),
        None => Some((u32::MAX, 0, 0)),
    };
    let runnable = entries.clone().filter(|entry| rank(entry).is_some());
    runnable.min_by_key(|entry| rank(entry)).ok_or_else(|| {
        let offered = entries.flat_map(|entry| &entry.platform).map(Platform::to_string);
        let offered = excerpt(offered.collect::<Vec<_>>().join(", "));
        Error::new(ErrorKind::NotFound, format!("no image for {host} in an index of [{offered}]"))
    })
}
