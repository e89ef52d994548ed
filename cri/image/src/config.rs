//! An image's configuration: how to run it, and the digests of its uncompressed layers.

use std::collections::BTreeMap;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::error::{Error, ErrorKind, Result};
use crate::json::from_json;
use crate::{Digest, limits};

/// The defaults that an image gives its containers. What it leaves out is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct RunConfig {
    /// `user`, `uid`, or either with `:group` or `:gid`.
    pub user: String,
    /// `NAME=value` pairs.
    pub env: Vec<String>,
    /// The program and its fixed arguments.
    pub entrypoint: Vec<String>,
    /// The default arguments.
    pub cmd: Vec<String>,
    /// The directory to start in.
    pub working_dir: String,
    /// The paths of `VOLUME`s, sorted.
    pub volumes: Vec<String>,
    /// A signal's name or number.
    pub stop_signal: String,
    /// The image's labels.
    pub labels: BTreeMap<String, String>,
}

impl RunConfig {
    /// The memory that it takes: each string's bytes, and 80 more for holding it.
    pub fn weight(&self) -> usize {
        self.weight_in_spec() + weight(self.labels.iter().flat_map(|(key, value)| [key, value]))
    }

    /// The same without the labels, which no container gets.
    pub fn weight_in_spec(&self) -> usize {
        let lists = [&self.env, &self.entrypoint, &self.cmd, &self.volumes].into_iter().flatten();
        weight(lists.chain([&self.user, &self.working_dir, &self.stop_signal]))
    }
}

fn weight<'a>(texts: impl Iterator<Item = &'a String>) -> usize {
    texts.map(|text| text.len() + 80).sum()
}

/// All that an image says of itself, for showing.
#[derive(Clone, Debug, PartialEq)]
pub struct Configuration {
    /// The OCI image configuration, with its names spelt as they came.
    pub document: serde_json::Value,
    /// The chain id of its top layer, if it has layers.
    pub chain_id: Option<Digest>,
}

impl Configuration {
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self> {
        let diff_ids = ImageConfig::read(bytes)?.diff_ids.into_iter();
        let chain_id = diff_ids.reduce(|below, diff_id| below.chained(&diff_id));
        Ok(Self { document: from_json(bytes, "image configuration")?, chain_id })
    }
}

pub(crate) struct ImageConfig {
    pub run: RunConfig,
    /// Bottom first.
    pub diff_ids: Vec<Digest>,
}

#[derive(Deserialize)]
struct Fields {
    os: String,
    config: RunFields,
    rootfs: RootFs,
    layers: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Vec<Digest>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct RunFields {
    user: String,
    env: Vec<String>,
    entrypoint: Vec<String>,
    cmd: Vec<String>,
    working_dir: String,
    volumes: BTreeMap<String, IgnoredAny>,
    stop_signal: String,
    labels: BTreeMap<String, String>,
}

impl ImageConfig {
    /// Refuses what is more than the node would keep of a new image.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let config = Self::read(bytes)?;
        limits::LAYERS.check(config.diff_ids.len())?;
        limits::USER.check(config.run.user.len())?;
        limits::RUN_CONFIG.check(config.run.weight())?;
        config.run.volumes.iter().try_for_each(|path| limits::PATH_LENGTH.check(path.len()))?;
        Ok(config)
    }

    fn read(bytes: &[u8]) -> Result<Self> {
        let Fields { os, config, rootfs, layers } = from_json(bytes, "image configuration")?;
        // Its digest would be the id of both an image and an artifact.
        if layers.is_some() {
            return Err(Error::corrupt("the document is both a configuration and a manifest"));
        }
        if os.eq_ignore_ascii_case("windows") {
            return Err(Error::new(ErrorKind::NotFound, "the image is for Windows, not Linux"));
        }
        let RunFields { user, env, entrypoint, cmd, working_dir, volumes, stop_signal, labels } =
            config;
        let volumes = volumes.into_keys().collect();
        let run =
            RunConfig { user, env, entrypoint, cmd, working_dir, volumes, stop_signal, labels };
        Ok(Self { run, diff_ids: rootfs.diff_ids })
    }
}
