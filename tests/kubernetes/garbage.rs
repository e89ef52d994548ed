//! The kubelet's collection of images.

use std::time::Duration;

use serde_json::json;

use crate::cluster::{on_node, within};
use crate::namespace::{IDLE, Namespace, one_container};

/// The kubelet collects every five minutes, and may need one round to see that an image is unused.
const TWO_ROUNDS: Duration = Duration::from_secs(12 * 60);

/// Waits until what `look` sees no longer holds these words.
pub fn await_collection(words: &str, look: impl Fn() -> String) {
    within(TWO_ROUNDS, "collection", || {
        let left = look();
        if left.contains(words) {
            std::thread::sleep(Duration::from_secs(9));
            return Err(left);
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs a cluster: make e2e"]
fn the_kubelet_removes_an_unused_image_and_keeps_a_used_one() {
    let namespace = Namespace::shared("garbage");
    namespace.run_pod("stays", one_container(IDLE, json!({})));
    namespace.run_pod("goes", one_container(IDLE, json!({"image": "garbage:v1"})));
    let images = || on_node("davit image list");
    // The file of the image's own layer.
    let layers = || on_node("grep -rlx --include mark garbage /var/lib/davit/images || true");
    assert!(images().contains("library/garbage") && !layers().is_empty());

    namespace.kubectl("delete pod goes");
    await_collection("garbage", || images() + &layers().replace("/mark", "garbage"));
    assert!(images().contains("library/busybox"));
    assert_eq!(namespace.sh("stays", "echo alive"), "alive");
}
