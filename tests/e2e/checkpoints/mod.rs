//! Checkpoints of containers and pods, by the real CRIU.

mod archives;
mod commands;
mod failures;
mod hostile;
mod oddities;
mod pods;

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::path::PathBuf;

use davit_tests::image::Compression;

use crate::prelude::*;

/// A story on a node whose daemon finds CRIU. A `criu` in the scratch directory's `bin` comes first.
fn with_criu(body: impl AsyncFnOnce(&mut Node)) {
    story(async |node| {
        find_criu(node).await;
        body(node).await;
    });
}

pub async fn find_criu(node: &mut Node) {
    node.environment = vec![("PATH", path_with_criu().leak())];
    node.restart().await;
}

fn path_with_criu() -> String {
    let (own, criu) = (scratch().join("bin"), davit_tests::criu_dir());
    format!("{}:{}:{}", own.display(), criu.display(), std::env::var("PATH").unwrap())
}

/// Puts a script before the real CRIU, which runs once that has.
fn wrap_criu(script: &str) {
    let (dir, real) = (scratch(), davit_tests::criu_dir().join("criu"));
    let script = format!("#!/bin/sh\ncd {dir:?}\n{script}\nexec {real:?} \"$@\"\n");
    std::fs::create_dir_all(dir.join("bin")).unwrap();
    davit_linux::file::replace(&dir.join("bin/criu"), script.as_bytes(), 0o755).unwrap();
}

/// busybox and the probe, with a volume and with files to delete.
fn server_image() -> Image {
    let layer =
        Layer::default().probe().file("data/seed", "seed").file("old/a", "a").file("gone", "x");
    Image::busybox()
        .compressed_layer(layer, Compression::None)
        .with("Volumes", json!({"/data": {}}))
}

/// It counts, in its memory, the questions that it gets at port 80.
fn server(image_name: &str) -> cri::ContainerConfig {
    container("server", "exec probe warm 100 0.0.0.0:80")
        .with(|it| it.image = Some(image(image_name)))
}

/// Returns the server's count, with this question.
fn ask_on(mut stream: &TcpStream) -> u32 {
    let mut answer = String::new();
    stream.set_read_timeout(Some(davit_tests::PATIENCE)).unwrap();
    stream.write_all(b"27\n").unwrap();
    BufReader::new(stream).read_line(&mut answer).unwrap();
    answer.trim_end().strip_prefix("111 ").unwrap().parse().unwrap()
}

fn ask(ip: &str) -> u32 {
    ask_on(&TcpStream::connect((ip, 80)).unwrap())
}

/// A pod with one sleeper, checkpointed into the directory that is returned, and removed.
async fn saved(node: &Node, config: cri::ContainerConfig) -> PathBuf {
    let (pod, dir) = (node.run_pod(pod("saved")).await, scratch().join("saved"));
    let id = node.launch(&pod, config).await;
    node.try_checkpoint_pod(&pod, &[&id], &dir).await.unwrap();
    node.delete_pod(&pod).await;
    dir
}

/// Restores a pod, and starts its containers.
pub async fn resume(
    client: &davit_tests::client::Client,
    dir: &Path,
    pod: cri::PodSandboxConfig,
    configs: &[cri::ContainerConfig],
) -> (String, Vec<String>) {
    let (pod, containers) = client.try_restore_pod(dir, pod, configs).await.unwrap();
    for id in &containers {
        client.try_start(id).await.unwrap();
    }
    (pod, containers)
}

/// What a directory holds, hidden files included.
fn listing(dir: &Path) -> String {
    shell(&format!("ls -A {dir:?} 2>/dev/null || true"))
}
