//! Images made in memory.

use std::collections::HashMap;
use std::fs;
use std::io::Write;
use std::path::Path;

use davit_image::Digest;
use serde_json::{Value, json};

use super::Tar;

pub const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub const INDEX: &str = "application/vnd.oci.image.index.v1+json";
pub const ARCHITECTURE: &str = if cfg!(target_arch = "x86_64") { "amd64" } else { "arm64" };

#[derive(Clone)]
pub struct Fixture {
    pub blobs: HashMap<String, Vec<u8>>,
    pub id: Digest,
    /// The digests of the layers' blobs.
    pub layers: Vec<String>,
    /// The descriptor of the manifest or index that the tag stands for.
    pub top: Value,
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

impl Fixture {
    /// An image of one file, `/hello`.
    pub fn hello(content: impl AsRef<[u8]>) -> Self {
        Self::of(&[Tar::new().file("hello", content)])
    }

    pub fn of(layers: &[Tar]) -> Self {
        let layers = layers.iter().map(Tar::finish).map(|tar| (gzip(&tar), tar));
        Self::from_blobs(&layers.collect::<Vec<_>>(), json!({}))
    }

    /// Takes each layer's blob with the tar that the configuration says is in it.
    pub fn from_blobs(layers: &[(Vec<u8>, Vec<u8>)], run: Value) -> Self {
        let diff_ids: Vec<_> = layers.iter().map(|(_, tar)| Digest::of(tar)).collect();
        let rootfs = json!({"type": "layers", "diff_ids": diff_ids});
        let config =
            json!({"os": "linux", "architecture": ARCHITECTURE, "config": run, "rootfs": rootfs});
        let config = config.to_string().into_bytes();
        let mut this = Self {
            blobs: HashMap::new(),
            id: Digest::of(&config),
            layers: layers.iter().map(|(blob, _)| Digest::of(blob).to_string()).collect(),
            top: Value::Null,
        };
        let config = this.add("application/vnd.oci.image.config.v1+json", config);
        let add = |(blob, _): &(Vec<u8>, _)| {
            this.add("application/vnd.oci.image.layer.v1.tar+gzip", blob.clone())
        };
        let layers: Vec<_> = layers.iter().map(add).collect();
        this.topped(
            json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers}),
        )
    }

    pub fn add(&mut self, media_type: &str, blob: Vec<u8>) -> Value {
        let digest = Digest::of(&blob).to_string();
        let descriptor = json!({"mediaType": media_type, "digest": digest, "size": blob.len()});
        self.blobs.insert(digest, blob);
        descriptor
    }

    /// An image without layers, whose configuration is this text.
    pub fn configured(config: &[u8]) -> Self {
        let mut this = Self { id: Digest::of(config), ..Self::of(&[]) };
        let config = this.add("application/vnd.oci.image.config.v1+json", config.into());
        this.edit(|manifest| manifest["config"] = config)
    }

    fn topped(mut self, document: Value) -> Self {
        let media_type = document["mediaType"].as_str().unwrap_or(MANIFEST);
        self.top = self.add(media_type, document.to_string().into_bytes());
        self
    }

    pub fn digest(&self) -> &str {
        self.top["digest"].as_str().unwrap()
    }

    /// Changes the manifest or index.
    pub fn edit(self, change: impl FnOnce(&mut Value)) -> Self {
        let mut document = serde_json::from_slice(&self.blobs[self.digest()]).unwrap();
        change(&mut document);
        self.topped(document)
    }

    /// An index of images, each for an architecture. Its id and layers are those of the last.
    pub fn index(images: &[(&str, &Self)]) -> Self {
        let mut this = images.last().unwrap().1.clone();
        let entry = |(architecture, image): &(&str, &Self)| {
            this.blobs.extend(image.blobs.clone());
            let mut entry = image.top.clone();
            entry["platform"] = json!({"os": "linux", "architecture": architecture});
            entry
        };
        let entries: Vec<_> = images.iter().map(entry).collect();
        this.topped(json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": entries}))
    }

    /// Writes an OCI layout in which the image has the tag `v1`.
    pub fn write_layout(&self, dir: &Path) {
        fs::create_dir_all(dir.join("blobs/sha256")).unwrap();
        for (digest, blob) in &self.blobs {
            fs::write(dir.join("blobs").join(digest.replace(':', "/")), blob).unwrap();
        }
        let mut entry = self.top.clone();
        entry["annotations"] = json!({"org.opencontainers.image.ref.name": "v1"});
        let index = json!({"schemaVersion": 2, "manifests": [entry]});
        fs::write(dir.join("index.json"), index.to_string()).unwrap();
        fs::write(dir.join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#).unwrap();
    }
}
