//! Loads of archives that skopeo has written.

use std::fs::{self, File};

use davit_image::{Error, ErrorKind, Image, Progress};
use serde_json::json;

use crate::harness::image::ARCHITECTURE;
use crate::harness::{Fixture, Node, Tar, run};

const COPY: &str = "skopeo --insecure-policy copy -q";

/// A node whose home has the image as the OCI layout `layout`.
fn node_with(fixture: &Fixture) -> Node {
    let node = Node::new();
    fixture.write_layout(&node.path("layout"));
    node
}

async fn load(node: &Node, name: &str) -> Result<Vec<Image>, Error> {
    let (store, path) = (node.store.clone(), node.path(name));
    tokio::spawn(async move { store.load(&path, &Progress::default()).await }).await.unwrap()
}

fn stack() -> Fixture {
    let repeated = Tar::new().dir("d").file("d/a", "a");
    Fixture::of(&[repeated.clone(), Tar::new().file("d/b", "b"), repeated])
}

#[tokio::test]
async fn every_kind_of_archive_loads_from_a_file_or_a_stream() {
    for (transport, digests) in [("docker-archive", 0), ("oci-archive", 1)] {
        let node = node_with(&stack());
        let write = format!("{COPY} oci:layout:v1 {transport}:a.tar:example.com/app:1");
        run(
            &format!("{write}; gzip -k a.tar; zstd -q a.tar; mkdir dir; tar -xf a.tar -C dir"),
            node.home.path(),
        );

        let stream = File::open(node.path("a.tar.gz")).unwrap();
        let streamed = node.store.load_from(stream, &Progress::default()).await.unwrap();
        assert_eq!(streamed[0].tags, ["example.com/app:1"]);
        assert_eq!(streamed[0].digests.len(), digests);
        for name in ["a.tar", "a.tar.gz", "a.tar.zst", "dir"] {
            node.store.remove("example.com/app:1").await.unwrap();
            assert_eq!(load(&node, name).await.unwrap(), streamed, "{transport} {name}");
            assert_eq!(node.mount(&streamed[0]).paths(), "d d/a d/b");
            assert_eq!(node.dirs_on_disk().await, 2);
        }
    }
}

#[tokio::test]
async fn a_layout_gives_each_of_its_images_for_this_machine() {
    let (own, other) = (Fixture::hello("own"), Fixture::hello("other"));
    let index = Fixture::index(&[(ARCHITECTURE, &own), ("s390x", &other)]);
    let node = node_with(&index);
    stack().write_layout(&node.path("second"));
    let script =
        format!("{COPY} --all oci:layout:v1 oci:both:app:1; {COPY} oci:second:v1 oci:both:bare");
    run(&script, node.home.path());

    let images = load(&node, "both").await.unwrap();

    assert_eq!((images.len(), &images[0].id, &images[1].id), (2, &own.id, &stack().id));
    assert_eq!(images[0].digests, [format!("docker.io/library/app@{}", index.digest())]);
    assert_eq!((images[0].tags.len(), images[1].tags.len()), (1, 0));
}

#[tokio::test]
async fn an_old_docker_save_with_linked_layers_and_several_tags_loads() {
    let (node, layer) = (Node::new(), Tar::new().file("f", "x").finish());
    let fixture = Fixture::from_blobs(&[(vec![], layer.clone())], json!({}));
    let table = json!([{"Config": "c.json", "RepoTags": ["a:1", "b"], "Layers": ["2/layer.tar"]}]);
    let archive = Tar::new()
        .file("1/layer.tar", layer)
        .symlink("2/layer.tar", "../1/layer.tar")
        .file("c.json", &fixture.blobs[&fixture.id.to_string()])
        .file("./manifest.json", format!("\u{feff}{table}\r\n"));
    fs::write(node.path("a.tar"), archive.finish()).unwrap();

    let images = load(&node, "a.tar").await.unwrap();

    assert_eq!(images[0].tags, ["docker.io/library/a:1", "docker.io/library/b:latest"]);
    assert_eq!(node.mount(&images[0]).read("f"), "x");
}

#[tokio::test]
async fn a_bad_archive_is_refused_saying_why() {
    let fixture = stack();
    let (layer, other) = (&fixture.layers[1][7..], &fixture.layers[0][7..]);
    let blob = format!("layout/blobs/sha256/{layer}");
    for (harm, name, kind, words) in [
        (":", "missing", ErrorKind::NotFound, "No such file"),
        (": >empty", "empty", ErrorKind::Corrupt, "not an OCI or `docker save` archive"),
        ("tar -cf export.tar layout", "export.tar", ErrorKind::Corrupt, "not an OCI"),
        (
            "tar -cf a.tar -C layout .; truncate -s 2000 a.tar",
            "a.tar",
            ErrorKind::Corrupt,
            "cut short",
        ),
        ("tar -czf a.tgz -C layout .; truncate -s 200 a.tgz", "a.tgz", ErrorKind::Corrupt, "a.tgz"),
        ("echo { >layout/index.json", "layout", ErrorKind::Corrupt, "malformed index.json"),
        (
            &format!("cp layout/blobs/sha256/{other} {blob}"),
            "layout",
            ErrorKind::Corrupt,
            "wrong digest",
        ),
        (
            &format!("mv {blob} out; ln -s $PWD/out {blob}"),
            "layout",
            ErrorKind::Corrupt,
            "lacks blobs/",
        ),
        (&format!("rm {blob}; mkfifo {blob}"), "layout", ErrorKind::Corrupt, "lacks blobs/"),
    ] {
        let node = node_with(&fixture);
        run(harm, node.home.path());
        node.refused(load(&node, name).await, kind, words).await;
    }
}

#[tokio::test]
async fn the_id_under_which_containerd_lists_an_image_is_no_tag() {
    let fixture = stack();
    let node = node_with(&fixture);
    let named = |name: &str| {
        let mut entry = fixture.top.clone();
        entry["annotations"] = json!({"io.containerd.image.name": name});
        entry
    };
    let entries = [named(&fixture.id.to_string()), named("a.test/app:1")];
    fs::write(node.path("layout/index.json"), json!({"manifests": entries}).to_string()).unwrap();

    let images = load(&node, "layout").await.unwrap();

    assert_eq!((images.len(), &images[0].tags[..]), (1, &["a.test/app:1".to_owned()][..]));
    assert_eq!(images[0].digests, [format!("a.test/app@{}", fixture.digest())]);
}
