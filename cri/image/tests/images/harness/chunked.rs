//! zstd:chunked images, as the real skopeo makes them, and a node that pulls them lazily.

use std::fs;
use std::path::PathBuf;

use davit_image::{Digest, Image, Login, Progress};
use serde_json::{Value, json};

use super::scripted::{Gate, Trouble};
use super::{Fixture, Node, Scripted, Tar, assert_passes, rerun, rerun_argument, run};

const PROJECT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
const PATIENCE: std::time::Duration = std::time::Duration::from_secs(120);
const POSITION: &str = "io.github.containers.zstd-chunked.manifest-position";
const CHECKSUM: &str = "io.github.containers.zstd-chunked.manifest-checksum";

/// Runs the test again in namespaces that end with it, and its mounts and helpers with them.
/// Returns whether this is that run.
pub fn is_isolated() -> bool {
    if rerun_argument().is_none() {
        assert_passes(&mut rerun(
            r#"exec unshare --pid --fork --mount-proc "$0" --exact "$1""#,
            "",
        ));
    }
    rerun_argument().is_some()
}

impl Fixture {
    pub fn chunked(layers: &[Tar]) -> Self {
        let (mut this, dir) = (Self::of(layers), tempfile::tempdir().unwrap());
        this.write_layout(&dir.path().join("plain"));
        let skopeo = format!("{PROJECT}/target/judges/bin/skopeo --insecure-policy");
        let format = "--dest-compress-format zstd:chunked --dest-force-compress-format";
        run(&format!("{skopeo} copy -q {format} oci:plain:v1 oci:chunked:v1"), dir.path());
        for blob in fs::read_dir(dir.path().join("chunked/blobs/sha256")).unwrap() {
            this.add("", fs::read(blob.unwrap().path()).unwrap());
        }
        let index: Value =
            serde_json::from_slice(&fs::read(dir.path().join("chunked/index.json")).unwrap())
                .unwrap();
        this.top = index["manifests"][0].clone();
        this.relisted()
    }

    fn manifest(&self) -> Value {
        serde_json::from_slice(&self.blobs[self.digest()]).unwrap()
    }

    fn relisted(mut self) -> Self {
        let layers = self.manifest()["layers"].as_array().unwrap().clone();
        self.layers = layers.iter().map(|layer| layer["digest"].as_str().unwrap().into()).collect();
        self
    }

    /// Changes the index of the top layer, and keeps every digest right.
    pub fn with_index(mut self, change: impl FnOnce(&mut Value)) -> Self {
        let (top, manifest) = (self.layers.len() - 1, self.manifest());
        let position =
            manifest["layers"][top]["annotations"][POSITION].as_str().unwrap().split(':');
        let numbers: Vec<usize> = position.map(|number| number.parse().unwrap()).collect();
        let (start, blob) = (numbers[0], &self.blobs[&self.layers[top]]);
        let mut index =
            serde_json::from_slice(&zstd::decode_all(&blob[start..][..numbers[1]]).unwrap())
                .unwrap();
        change(&mut index);
        let text = index.to_string();
        let packed = zstd::encode_all(text.as_bytes(), 1).unwrap();
        // It lies in a frame that is to be skipped, after that frame's length.
        let blob =
            [&blob[..start - 4], &u32::try_from(packed.len()).unwrap().to_le_bytes(), &packed]
                .concat();
        let mut layer = self.add("application/vnd.oci.image.layer.v1.tar+zstd", blob);
        let position = format!("{start}:{}:{}:1", packed.len(), text.len());
        layer["annotations"] = json!({POSITION: position, CHECKSUM: Digest::of(&packed)});
        self.edit(|manifest| manifest["layers"][top] = layer).relisted()
    }

    /// Changes where the top layer says that its index is, or what digest it has.
    pub fn with_annotation(self, is_position: bool, text: &str) -> Self {
        let (top, key) = (self.layers.len() - 1, if is_position { POSITION } else { CHECKSUM });
        self.edit(|manifest| manifest["layers"][top]["annotations"][key] = text.into())
    }
}

impl Scripted {
    /// It gives the top layer's index, but its content only once the gate is open.
    pub fn holding_back(fixture: &Fixture) -> (Self, Gate) {
        let (gate, top) = (Gate::default(), fixture.layers.last().unwrap().clone());
        let own = gate.clone();
        let registry = Self::serving(fixture).script(move |request, reply| {
            let is_content = request.header("range").is_empty()
                || request.header("range").starts_with("bytes=0-");
            if request.is_for(&top) && is_content {
                reply.after(0, Trouble::Wait(own.clone()))
            } else {
                reply
            }
        });
        (registry, gate)
    }
}

impl Node {
    pub fn lazy() -> Self {
        let programs = std::env::var_os("DAVIT_BIN")
            .map_or(format!("{PROJECT}/target/bin").into(), PathBuf::from);
        Self::with(|options| {
            (options.lazy.is_on, options.lazy.program) = (true, programs.join("davit"))
        })
    }

    pub async fn pull_to_run(&self, registry: &Scripted) -> Image {
        let name = registry.name().parse().unwrap();
        let (login, progress) = (Login::default(), Progress::default());
        let pull =
            tokio::time::timeout(PATIENCE, self.store.pull_to_run(None, &name, &login, &progress));
        pull.await.expect("the pull waits for a layer that is held back").unwrap()
    }

    /// What becomes of an image that is arriving, once the gate is open.
    pub async fn end_of(&self, image: &Image, gate: &Gate) -> Result<Digest, davit_image::Error> {
        let (_, lease) = self.store.lease(&image.id.to_string()).unwrap();
        gate.open();
        tokio::time::timeout(PATIENCE, lease.arrivals()[0].end())
            .await
            .expect("it goes on arriving")
    }

    /// Why a pull would be an ordinary one.
    pub async fn objection(&self, registry: &Scripted) -> Option<String> {
        let verdict =
            self.store.judge_lazy(&registry.name().parse().unwrap(), &Login::default()).await;
        verdict.err().map(|error| error.to_string())
    }
}
