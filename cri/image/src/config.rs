//! An image's configuration: how to run it, and the digests of its uncompressed layers.

use std::collections::BTreeMap;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::Digest;
use crate::error::{Error, ErrorKind, Result};
use crate::manifest::from_json;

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

pub(crate) struct ImageConfig {
    pub run: RunConfig,
    /// Bottom first.
    pub diff_ids: Vec<Digest>,
}

#[derive(Deserialize)]
struct Fields {
    os: Option<String>,
    #[serde(alias = "Config")]
    config: Option<RunFields>,
    rootfs: Option<RootFs>,
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Option<Vec<Digest>>,
}

/// Go matches keys in any case, so configurations written by scripts get away with lowercase.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct RunFields {
    #[serde(alias = "user")]
    user: Option<String>,
    #[serde(alias = "env")]
    env: Option<Vec<String>>,
    #[serde(alias = "entrypoint", alias = "EntryPoint")]
    entrypoint: Option<Vec<String>>,
    #[serde(alias = "cmd")]
    cmd: Option<Vec<String>>,
    #[serde(alias = "workingDir")]
    working_dir: Option<String>,
    #[serde(alias = "volumes")]
    volumes: Option<BTreeMap<String, IgnoredAny>>,
    #[serde(alias = "stopSignal")]
    stop_signal: Option<String>,
    #[serde(alias = "labels")]
    labels: Option<BTreeMap<String, Option<String>>>,
}

impl ImageConfig {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let fields: Fields = from_json(bytes, "image configuration")?;
        if fields.os.as_deref() == Some("windows") {
            return Err(Error::new(ErrorKind::NotFound, "the image is for Windows, not Linux"));
        }
        let run = fields.config.unwrap_or_default();
        let labels = run.labels.into_iter().flatten();
        Ok(Self {
            diff_ids: fields.rootfs.and_then(|rootfs| rootfs.diff_ids).unwrap_or_default(),
            run: RunConfig {
                user: run.user.unwrap_or_default(),
                env: run.env.unwrap_or_default(),
                entrypoint: run.entrypoint.unwrap_or_default(),
                cmd: run.cmd.unwrap_or_default(),
                working_dir: run.working_dir.unwrap_or_default(),
                volumes: run.volumes.unwrap_or_default().into_keys().collect(),
                stop_signal: run.stop_signal.unwrap_or_default(),
                labels: labels.map(|(key, value)| (key, value.unwrap_or_default())).collect(),
            },
        })
    }
}
