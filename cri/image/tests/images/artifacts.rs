//! Artifacts, whose layers are files and trees that nobody runs.

use davit_image::{Digest, ErrorKind};
use serde_json::{Value, json};

use crate::harness::image::gzip;
use crate::harness::{Fixture, Node, Tar, noise, run};
use crate::saves::{load, save};

pub const TAR: &str = "application/vnd.oci.image.layer.v1.tar";
pub const BYTES: &str = "application/octet-stream";

/// Each layer is a media type, a title or nothing, and a blob.
pub fn artifact(layers: &[(&str, &str, &[u8])]) -> Fixture {
    let mut fixture = Fixture::of(&[]);
    let config = fixture.add("application/vnd.oci.empty.v1+json", b"{}".into());
    let describe = |(media_type, title, blob): &(&str, &str, &[u8])| {
        let mut layer = fixture.add(media_type, blob.to_vec());
        layer["annotations"] = json!({"org.opencontainers.image.title": title});
        layer
    };
    let layers: Value = layers.iter().map(describe).collect();
    fixture.edit(|manifest| {
        manifest["artifactType"] = "application/vnd.example.model".into();
        (manifest["config"], manifest["layers"]) = (config, layers);
    })
}

#[tokio::test]
async fn tars_become_trees_and_other_blobs_files() {
    let (tar, table) = (Tar::new().dir("data").file("data/a", "a").finish(), gzip(b"1,2"));
    let other = zstd::encode_all(&Tar::new().file("data/b", "b").finish()[..], 1).unwrap();
    let fixture = artifact(&[
        (&format!("{TAR}+gzip"), "data", &gzip(&tar)),
        ("application/vnd.cncf.model.weight.v1.tar+zstd", "", &other),
        (BYTES, "./models/small/weights.bin", &noise(400_000)),
        // What ORAS calls a tar unless it is told otherwise.
        (TAR, "notes.txt", b"notes"),
        (TAR, "table.csv.gz", &table),
        (BYTES, "backup.tar", &tar),
        (BYTES, ".wh.notes.txt", b""),
        (BYTES, "", b"nameless"),
    ]);
    let node = Node::new();

    let image = node.pull_fixture(&fixture).await.unwrap();

    assert_eq!((image.id.to_string(), image.is_artifact), (fixture.digest().into(), true));
    let (root, nameless) = (node.mount(&image), Digest::of(b"nameless"));
    let listed =
        run("find . -mindepth 1 -printf '%P:%m ' | xargs -n1 | LC_ALL=C sort | xargs", &root.root);
    let expected = format!(
        ".wh.notes.txt:644 backup.tar:644 data/a:644 data/b:644 data:755 models/small/weights.bin:644 \
         models/small:755 models:755 notes.txt:644 sha256-{}:644 table.csv.gz:644\n",
        nameless.hex()
    );
    assert_eq!(listed, expected);
    for (path, content) in [
        ("models/small/weights.bin", &noise(400_000)),
        ("table.csv.gz", &table),
        ("backup.tar", &tar),
    ] {
        assert!(std::fs::read(root.root.join(path)).unwrap() == *content, "{path}");
    }
    assert_eq!(node.store.configuration(&image.id), None);
}

#[tokio::test]
async fn an_empty_configuration_makes_an_artifact_whatever_its_type() {
    let node = Node::new();
    let fixture = artifact(&[(BYTES, "f", b"x")])
        .edit(|it| it["config"]["mediaType"] = "application/vnd.oci.image.config.v1+json".into());
    assert_eq!(node.mount(&node.pull_fixture(&fixture).await.unwrap()).read("f"), "x");
}

#[tokio::test]
async fn artifacts_with_one_configuration_stay_apart_and_share_their_files() {
    let (mut node, weights) = (Node::new(), noise(10_000));
    let mut images = Vec::new();
    for (title, version) in [("w", b"1"), ("w", b"2"), ("renamed", b"2")] {
        let fixture = artifact(&[(BYTES, "version", version), (BYTES, title, &weights)]);
        images.push(node.pull_fixture(&fixture).await.unwrap());
    }
    node.restart().await;
    let seen =
        images.iter().map(|image| node.mount(image)).map(|it| it.paths() + &it.read("version"));
    assert_eq!(seen.collect::<Vec<_>>(), ["version w1", "version w2", "renamed version2"]);
    assert_eq!(node.dirs_on_disk().await, 4);
    assert!(node.store.list().iter().all(|image| image.is_artifact));
}

#[tokio::test]
async fn a_title_stays_inside_the_volume_and_names_one_file() {
    let node = Node::new();
    for title in ["../out", "/etc/passwd", "a/../../out", "a/..", ".", "nul\0"] {
        let pulled = node.pull_fixture(&artifact(&[(BYTES, title, b"x")])).await;
        node.refused(pulled, ErrorKind::Corrupt, "names no file inside the volume").await;
    }
    for second in ["./a", "a/b"] {
        let pulled =
            node.pull_fixture(&artifact(&[(BYTES, "a", b"1"), (BYTES, second, b"2")])).await;
        node.refused(pulled, ErrorKind::Corrupt, "claim the name \"a\"").await;
    }
    let deep = node.pull_fixture(&artifact(&[(BYTES, &"a/".repeat(257), b"x")])).await;
    node.refused(deep, ErrorKind::LimitExceeded, "nested directories").await;
    node.refused(node.pull_fixture(&artifact(&[])).await, ErrorKind::Corrupt, "without files")
        .await;

    let trap = Tar::new().symlink("out", node.home.path().to_str().unwrap()).finish();
    let image = node.pull_fixture(&artifact(&[(TAR, "", &trap), (BYTES, "out/f", b"x")])).await;
    assert_eq!(node.mount(&image.unwrap()).paths(), "out out/f");
    assert!(!node.path("f").exists());
}

#[tokio::test]
async fn an_artifacts_blobs_are_checked_in_an_archive_too() {
    let (node, fixture) = (Node::new(), artifact(&[(BYTES, "f", b"right")]));
    for (content, words) in [("wrong", "wrong digest"), ("rightly", "wrong size")] {
        fixture.write_layout(&node.path("layout"));
        let blob = node.path("layout/blobs/sha256").join(Digest::of(b"right").hex());
        std::fs::write(blob, content).unwrap();
        let loaded = node.store.load(&node.path("layout"), &Default::default()).await;
        node.refused(loaded, ErrorKind::Corrupt, words).await;
    }
}

#[tokio::test]
async fn an_artifacts_manifest_cannot_pass_for_an_images_configuration() {
    let (node, fixture) = (Node::new(), artifact(&[(BYTES, "f", b"x")]));
    let pulled = node.pull_fixture(&Fixture::configured(&fixture.blobs[fixture.digest()])).await;
    node.refused(pulled, ErrorKind::Corrupt, "both a configuration and a manifest").await;
}

#[tokio::test]
async fn a_saved_artifact_keeps_its_files_and_its_id_unless_a_tar_was_inflated() {
    let tar = Tar::new().file("data/a", "a").finish();
    let (zipped, gzip_type) = (gzip(&tar), format!("{TAR}+gzip"));
    for (tree, keeps_id) in
        [((TAR, "data", &tar[..]), true), ((&gzip_type, "data", &zipped), false)]
    {
        let (from, to) = (Node::new(), Node::new());
        let image = from.pull_fixture(&artifact(&[(BYTES, "f", b"x"), tree])).await.unwrap();
        save(&from, &[&image.tags[0]], "a.tar").await.unwrap();

        let loaded = load(&to, &from, "a.tar").await.remove(0);

        assert_eq!((loaded.id == image.id, &loaded.tags), (keeps_id, &image.tags));
        assert_eq!(to.mount(&loaded).paths(), "data data/a f");
    }
}
