//! What needs a newer kernel than Linux 6.1 is refused there, or done the slow way, and says so.

use davit_tests::bundle::bundle_story;
use davit_tests::operator::{assert_shows, operator};

use crate::lazy::valve::{Flow, turn};
use crate::lazy::{App, NAME, base, data, lazy_story};
use crate::prelude::*;
use crate::security::user_namespace;

#[test]
#[ignore = "runs on Linux 6.1: make test-oldest"]
fn the_doctor_names_what_the_kernel_lacks_and_pulls_are_not_lazy() {
    lazy_story(async |node| {
        let lacks = ["Linux 6.1.", "lacks id-mapped mounts of tmpfs", "lacks overlay layers"];
        let shown = operator("davit doctor");
        assert_shows(&shown, &lacks);
        assert_shows(&shown, &["every image would be pulled in full", "Linux 6.12"]);

        let app = App::estargz(&base().estargz_layer(data())).await;
        turn(Flow::Open);
        assert_eq!(node.pull(NAME).await, app.id);
    });
}

#[test]
#[ignore = "runs on Linux 6.1: make test-oldest"]
fn a_user_namespace_cannot_have_a_volume_in_memory() {
    story(async |node| {
        operator("mkdir secret; mount -t tmpfs none secret");
        let cri::UserNamespace { uids, gids, .. } = user_namespace().unwrap();
        let mount = volume(scratch().join("secret"), "/secret");
        let config = sleeper("a").with(|it| {
            it.mounts = vec![cri::Mount { uid_mappings: uids, gid_mappings: gids, ..mount }]
        });
        let pod = pod("web").with(|it| it.namespaces().userns_options = user_namespace());
        let id = node.try_create(&node.run_pod(pod).await, config).await.unwrap();
        assert_refused(node.try_start(&id).await, Code::Unknown, "of a tmpfs needs Linux 6.3");
        operator("umount secret");
    });
}

#[test]
#[ignore = "runs on Linux 6.1: make test-oldest"]
fn a_bundles_overlay_cannot_have_a_long_list_of_layers() {
    bundle_story(async |bundle| {
        let options = [format!("lowerdir={}/etc", "/usr:".repeat(60))];
        let overlay =
            json!({"destination": "/mnt", "type": "overlay", "source": "x", "options": options});
        bundle.push("/mounts", overlay);
        bundle.run("true").fails_with("needs Linux 6.8");
    });
}
