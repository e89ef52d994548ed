//! Containers that start before their image has arrived. A valve holds back the image's top layer.

mod faults;
mod life;
pub mod valve;

use davit_linux::process::Process;
use davit_tests::dice::Dice;
use davit_tests::image::digest;
use davit_tests::isolation::Host;
use davit_tests::leaks::entries;
use davit_tests::operator::{assert_shows, operator};
use davit_tests::{indexed, registry};
use tokio::task::JoinHandle;

use self::valve::{Flow, turn, valve};
use crate::operator::{METRICS_ADDRESS, metric};
use crate::prelude::*;

pub const NAME: &str = "127.0.0.1:5001/app:lazy";

/// The files `/data/a` to `/data/c`.
fn content(name: char) -> Vec<u8> {
    let dice = Dice::new(name.into());
    (0..400_000).map(|_| dice.roll(256) as u8).collect()
}

pub fn data() -> Layer {
    ('a'..='c')
        .fold(Layer::default(), |layer, name| layer.file(&format!("data/{name}"), content(name)))
}

/// No other image has its layers.
pub fn base() -> Image {
    Image::default().estargz_layer(Layer::busybox().file("mark", "lazy"))
}

/// An image behind the valve, which is closed.
pub struct App {
    /// The digest of its manifest.
    pub provisional_id: String,
    pub id: String,
}

impl App {
    pub async fn estargz(image: &Image) -> Self {
        let provisional_id = registry::push(registry::ADDRESS, "app:lazy", image).await;
        Self::hold(&digest(&image.layers.last().unwrap().bytes));
        Self { provisional_id, id: image.id() }
    }

    async fn chunked() -> Self {
        let image = Image::default().layer(Layer::busybox().file("mark", "lazy")).layer(data());
        registry::push(registry::ADDRESS, "plain:gzip", &image).await;
        let text = indexed::chunk(registry::ADDRESS, "plain:gzip", "app:lazy");
        let manifest: serde_json::Value = serde_json::from_str(&text).unwrap();
        Self::hold(manifest["layers"][1]["digest"].as_str().unwrap());
        Self { provisional_id: digest(text.as_bytes()), id: image.id() }
    }

    fn hold(layer: &str) {
        valve().layer = layer.into();
        turn(Flow::Held);
    }

    /// Pulls it, and starts a container that only sleeps.
    pub async fn run(&self, node: &Node) -> String {
        assert_eq!(node.pull(NAME).await, self.provisional_id, "{}", node::daemon_log());
        self.launch(node, "a").await
    }

    /// As a kubelet does, by the id that the pull has given.
    pub async fn launch(&self, node: &Node, name: &str) -> String {
        let pod = node.run_pod(host_pod(name)).await;
        node.launch(&pod, sleeper(name).with(|it| it.image = Some(image(&self.provisional_id))))
            .await
    }

    /// Opens the valve, and waits until the image is an ordinary one.
    pub async fn arrive(&self, node: &Node) {
        turn(Flow::Open);
        until("the true id", async || node.image(NAME).await.is_some_and(|it| it.id == self.id))
            .await;
        no_trace_of_helpers(node).await;
        operator("davit image verify");
    }
}

pub fn lazy_story(body: impl AsyncFnOnce(&mut Node)) {
    lazy_story_with(Host::Private, "", body);
}

pub fn lazy_story_with(host: Host, settings: &str, body: impl AsyncFnOnce(&mut Node)) {
    let settings = format!("lazy_pulls = true\nmetrics_address = '{METRICS_ADDRESS}'\n{settings}");
    node::story_with(host, &settings, async |node| {
        valve::start();
        std::fs::remove_dir_all(scratch().join("certs.d/_default")).unwrap();
        body(node).await;
    });
}

async fn no_trace_of_helpers(node: &Node) {
    until("the site to go", async || entries(&node.root.join("images/lazy")).is_empty()).await;
    // They have exited by now, but those of an earlier daemon are init's to reap.
    let runs = |pid: &i32| Process::open(*pid).is_ok_and(|it| !it.has_exited());
    assert_eq!((helper("gate").filter(runs), helper("fetcher").filter(runs)), (None, None));
    until("the helpers to go", async || helper("gate").or(helper("fetcher")).is_none()).await;
}

pub fn helper(role: &str) -> Option<i32> {
    process::all().into_iter().find(|it| it.name == format!("davit-{role}")).map(|it| it.pid)
}

/// What a container makes of one of the files: whether it has the right bytes, or else the error.
/// Wrong bytes fail the test.
pub fn read(
    client: &davit_tests::client::Client,
    id: &str,
    name: char,
) -> JoinHandle<Result<(), String>> {
    let (client, id) = (client.clone(), id.to_owned());
    tokio::spawn(async move {
        let reply = client.try_exec(&id, &["cat", &format!("/data/{name}")], 0).await;
        let reply = reply.map_err(|status| status.to_string())?;
        if reply.exit_code != 0 {
            assert_eq!(reply.stdout, b"");
            return Err(String::from_utf8_lossy(&reply.stderr).into());
        }
        assert!(reply.stdout == content(name), "/data/{name} has other bytes");
        Ok(())
    })
}

pub async fn assert_reads(client: &davit_tests::client::Client, id: &str, name: char) {
    assert_eq!(read(client, id, name).await.unwrap(), Ok(()));
}

/// Starts a read, and returns once the gate holds it.
pub async fn waiting_read(node: &Node, id: &str, name: char) -> JoinHandle<Result<(), String>> {
    let (pod, reader) = (node.status(id).await.metadata.unwrap().name, read(node, id, name));
    until("the wait", async || {
        assert!(!reader.is_finished());
        operator(&format!("davit trace default/{pod}"))
            .contains(&format!("wait for \"/data/{name}\" to arrive"))
    })
    .await;
    reader
}
