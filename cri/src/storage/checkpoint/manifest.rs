//! What a pod's checkpoint says of itself. None of it is trusted: it can only make a restore fail.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read, Write};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use davit_proto::bounded;
use davit_proto::cri::{ContainerConfig, PodSandboxConfig, RestorePodRequest};
use prost::Message;
use serde::{Deserialize, Serialize};

/// The one entry of the directory that the caller names.
pub(super) const TOP: &str = "pod";
pub(super) const NAME: &str = "manifest.json";
pub(super) const MAX_SIZE: u64 = 4 << 20;

const VERSION: u32 = 1;

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    version: u32,
    /// On disk, the pod's configuration and its containers': a `RestorePodRequest` in base64.
    request: String,
    #[serde(skip)]
    pub pod: PodSandboxConfig,
    /// Each has its files in the directory that is named by its place in this list.
    pub containers: Vec<SavedContainer>,
    /// The CRC-32 of each other file, by its path.
    pub(super) checksums: BTreeMap<String, u32>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct SavedContainer {
    #[serde(skip)]
    pub config: ContainerConfig,
    pub image_id: String,
    /// Only to tell a person what to pull.
    pub image_name: String,
    pub traits: Traits,
}

/// What a restore cannot change about a container, by the words for each thing.
pub type Traits = BTreeMap<String, String>;

impl SavedContainer {
    pub fn name(&self) -> &str {
        self.config.metadata.as_ref().map_or("", |metadata| &metadata.name)
    }
}

impl Manifest {
    pub fn new(pod: PodSandboxConfig, containers: Vec<SavedContainer>) -> Self {
        Self {
            version: VERSION,
            request: String::new(),
            pod,
            containers,
            checksums: BTreeMap::new(),
        }
    }

    pub(super) fn parse(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Head {
            version: u32,
        }
        let Head { version } = serde_json::from_slice(bytes)?;
        ensure!(version == VERSION, "it has version {version}, and this davit reads {VERSION}");
        let mut manifest: Self = serde_json::from_slice(bytes)?;
        let request = BASE64_STANDARD.decode(std::mem::take(&mut manifest.request));
        let RestorePodRequest { config, container_configs: configs, .. } =
            bounded::decode(&request.context("its request")?[..]).context("its request")?;
        ensure!(configs.len() == manifest.containers.len(), "its request has other containers");
        manifest.pod = config.unwrap_or_default();
        manifest
            .containers
            .iter_mut()
            .zip(configs)
            .for_each(|(saved, config)| saved.config = config);
        let names = BTreeSet::from_iter(manifest.containers.iter().map(SavedContainer::name));
        ensure!(!names.is_empty(), "it lists no container");
        ensure!(names.len() == manifest.containers.len(), "it lists a container twice");
        Ok(manifest)
    }

    pub(super) fn write(self, mut file: File) -> Result<()> {
        let request = RestorePodRequest {
            config: Some(self.pod.clone()),
            container_configs: self.containers.iter().map(|one| one.config.clone()).collect(),
            ..Default::default()
        };
        let request = BASE64_STANDARD.encode(request.encode_to_vec());
        let json = serde_json::to_vec_pretty(&Self { request, ..self })?;
        ensure!(json.len() as u64 <= MAX_SIZE, "{NAME} is over the limit of {MAX_SIZE} bytes");
        Ok(file.write_all(&json).and_then(|()| file.sync_all())?)
    }
}

/// A file, and the checksum of what has been read from it.
pub(super) struct Summed<R>(R, crc32fast::Hasher);

impl<R> Summed<R> {
    pub fn new(file: R) -> Self {
        Self(file, crc32fast::Hasher::new())
    }

    pub fn sum(self) -> u32 {
        self.1.finalize()
    }
}

impl<R: Read> Read for Summed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|length| self.1.update(&buffer[..*length]))
    }
}
