//! Lazy pulls under a kubelet, which knows an image only by its id.

use std::path::PathBuf;

use davit_tests::image::{Image, Layer};
use davit_tests::{block_on, indexed, registry};
use serde_json::{Value, json};

use crate::cluster::{directory, on_node, until};
use crate::garbage::await_collection;
use crate::namespace::{IDLE, Namespace, first, one_container};

/// A zstd:chunked image that cannot finish arriving, as the registry has a wrong byte of it.
struct Spoilt {
    name: String,
    id: String,
    blob: PathBuf,
}

impl Spoilt {
    fn push(name: &str) -> Self {
        let port = std::fs::read_to_string(directory().join("registry.port")).unwrap();
        let address = format!("127.0.0.1:{}", port.trim());
        let image = Image::default().layer(Layer::busybox().file("name", name));
        let image = image.layer(Layer::default().file("late", name));
        let (plain, chunked) = (format!("plain/{name}:v1"), format!("library/{name}:v1"));
        block_on(registry::push(&address, &plain, &image));
        let manifest: Value =
            serde_json::from_str(&indexed::chunk(&address, &plain, &chunked)).unwrap();
        let hex = &manifest["layers"][1]["digest"].as_str().unwrap()["sha256:".len()..];
        let blob = format!("registry/docker/registry/v2/blobs/sha256/{}/{hex}/data", &hex[..2]);
        let this =
            Self { name: format!("{name}:v1"), id: image.id(), blob: directory().join(blob) };
        this.flip();
        this
    }

    /// The first byte, which is no part of a file or of the index.
    fn flip(&self) {
        let mut bytes = std::fs::read(&self.blob).unwrap();
        bytes[0] ^= 1;
        std::fs::write(&self.blob, bytes).unwrap();
    }

    fn facts(&self) -> Value {
        serde_json::from_str::<Value>(&on_node(&format!("davit image inspect {}", self.name)))
            .unwrap()[0]
            .take()
    }

    fn mend(&self) {
        self.flip();
        // Its pauses have grown to minutes by now, and a new one's have not.
        let site = format!(
            "grep -l library/{} /var/lib/davit/images/lazy/*/plan.json",
            &self.name.replace(":v1", "@")
        );
        on_node(&format!("kill $(cut -d, -f2 $(dirname $({site}))/fetcher.pid)"));
        until("arrival", || self.facts(), |facts| facts["id"] == *self.id);
    }
}

#[test]
#[ignore = "needs a cluster: make e2e"]
fn pods_run_on_arriving_images_and_the_kubelet_collects_only_the_unused_one() {
    let namespace = Namespace::shared("lazy");
    on_node(
        "mkdir -p /etc/davit/config.d; echo 'lazy_pulls = true' >/etc/davit/config.d/lazy.toml; systemctl reload davit",
    );
    until("reload", || on_node("davit config show"), |all| all.contains("lazy_pulls = true"));
    let [arriving, arrived, unused] = ["arriving", "arrived", "unused"].map(Spoilt::push);
    for (pod, image) in [("arriving", &arriving), ("arrived", &arrived), ("unused", &unused)] {
        let mut spec = one_container(IDLE, json!({"image": image.name}));
        spec["hostUsers"] = false.into();
        namespace.run_pod(pod, spec);
        assert_eq!(image.facts()["arriving"], true);
    }
    let script = "cat /late; echo; stat -c %u /late /bin/sh; touch /new; grep -c ' 0 *0 ' /proc/self/uid_map || true";
    assert_eq!(namespace.sh("arriving", script), "arriving\n0\n0\n0");
    arrived.mend();
    namespace.kubectl("delete pod unused");

    await_collection("library/unused", || on_node("davit image list"));

    assert!(arriving.facts()["arriving"] == true && arrived.facts()["arriving"] == false);
    arriving.mend();
    until(
        "end of the helpers",
        || on_node("pgrep 'davit-(gate|fetcher)' || true"),
        String::is_empty,
    );
    for pod in ["arriving", "arrived"] {
        assert_eq!(namespace.sh(pod, "cat /name /late"), pod.repeat(2));
        assert_eq!(first(&namespace.get(&format!("pod {pod}"))["status"])["restartCount"], 0);
    }
}
