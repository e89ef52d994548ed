//! containerd's API, as the node's agents and ctr use it.

mod client;
mod containers;
mod ctr;
mod limits;
mod scanners;
mod spegel;
mod transfers;

use davit_proto::containerd as api;
use davit_tests::image::{Blob, digest};
use davit_tests::isolation::Host;
use davit_tests::operator::{assert_fails, assert_shows, operator};
use davit_tests::registry::ADDRESS;

pub use self::client::{Agent, key};
use self::client::{filters, topics, unpack};
use crate::prelude::*;

const APP: &str = "example.test/app:1";

fn story_with_blobs(body: impl AsyncFnOnce(&mut Node)) {
    node::story_with(Host::usual(), "keep_layer_blobs = true", body);
}

/// The start of a command line for ctr on this node.
fn ctr_in(namespace: &str) -> String {
    format!("{} --address {} -n {namespace}", davit_tests::judge("ctr").display(), node::SOCKET)
}

#[track_caller]
fn ctr(arguments: &str) -> String {
    operator(&format!("{} {arguments}", ctr_in("k8s.io")))
}

#[track_caller]
fn assert_ctr_fails(arguments: &str, words: &str) {
    assert_fails(&format!("{} {arguments}", ctr_in("k8s.io")), 1, words);
}

/// An image that has `/own`.
fn app() -> Image {
    Image::busybox().layer(Layer::default().file("own", "imported\n"))
}

/// Has skopeo write an image to a target such as `oci-archive:FILE:NAME`.
async fn write_archive(node: &Node, image: &Image, target: &str) {
    node.registry.push("source:1", image).await;
    let skopeo = "skopeo --insecure-policy copy -q --tmpdir . --src-tls-verify=false";
    operator(&format!("{skopeo} docker://{ADDRESS}/source:1 {target}"));
}

/// Checks that this name stands for [`app`].
async fn assert_runs(node: &Node, name: &str) {
    let pod = node.run_pod(host_pod("proof")).await;
    let config = container("a", "cat /own").with(|config| config.image = Some(image(name)));
    assert_eq!(node.output(&pod, config).await, "imported\n");
    node.delete_pod(&pod).await;
}

/// An OCI archive in which each name stands for `top`, the image's manifest or an index of it.
fn layout(image: &Image, top: &Blob, names: &[String]) -> Vec<u8> {
    let named = |name| {
        let mut entry = top.descriptor();
        entry["annotations"] = json!({"io.containerd.image.name": name});
        entry
    };
    let index = json!({"schemaVersion": 2, "manifests": Vec::from_iter(names.iter().map(named))});
    let mut files = Layer::default().file("oci-layout", r#"{"imageLayoutVersion":"1.0.0"}"#);
    for blob in image.layers.iter().chain([&image.config_blob(), &image.manifest(), top]) {
        files =
            files.file(&format!("blobs/{}", digest(&blob.bytes).replace(':', "/")), &blob.bytes);
    }
    files.file("index.json", index.to_string()).into_tar()
}
