//! RuntimeReady tells whether a container could run.

use super::{install, install_as, live};
use crate::prelude::*;

async fn assert_unready(node: &Node, reason: &str, words: &str) {
    let ready = node.runtime_ready().await;
    assert!(!ready.status && ready.reason == reason && ready.message.contains(words), "{ready:?}");
}

#[test]
fn a_missing_or_wrong_program_is_reported_until_it_is_mended_and_costs_no_pod() {
    story(async |node| {
        let id = node.launch(&node.run_pod(pod("web")).await, sleeper("a")).await;
        node.build = scratch().join("bin");
        let (nothing, text) = (process::on_path("true").unwrap(), scratch().join("config.toml"));
        for (name, stand_in, reason, words) in [
            ("davit-shim", None, "ShimMissing", "davit-shim is neither beside davit nor on PATH"),
            ("davit-shim", Some(&nothing), "ShimUnusable", "does not speak davit.shim.v1"),
            ("davit-runtime", None, "RuntimeMissing", "davit-runtime is neither"),
            ("davit-runtime", Some(&nothing), "ContainerFailed", "ran no trial container"),
            ("davit-runtime", Some(&text), "ContainerFailed", "ermission denied"),
        ] {
            install(&davit_tests::build(), &node.build);
            match stand_in {
                Some(program) => install_as(program, &node.build.join(name)),
                None => std::fs::remove_file(node.build.join(name)).unwrap(),
            }
            node.restart().await;
            assert_unready(node, reason, words).await;
            assert_eq!(node.sh(&id, "hostname").await, "web\n");

            install(&davit_tests::build(), &node.build);
            assert!(node.runtime_ready().await.status);
            live(node, host_pod("new")).await;
        }
        std::fs::remove_file(node.build.join("davit-shim")).unwrap();
        assert_unready(node, "ShimMissing", "davit-shim").await;
    });
}

#[test]
fn a_root_that_cannot_hold_an_overlay_and_cgroups_that_cannot_be_made_are_reported() {
    story(async |node| {
        let usual = std::mem::replace(&mut node.root, scratch().join("stacked"));
        shell(
            "cd $SCRATCH; mkdir l u w stacked; mount -t overlay -o lowerdir=l,upperdir=u,workdir=w,volatile o stacked",
        );
        node.restart().await;
        assert_unready(node, "OverlayUnusable", "stacked").await;

        node.root = usual;
        shell("mount -o remount,bind,ro /sys/fs/cgroup");
        node.restart().await;
        assert_unready(node, "ContainerFailed", "ead-only file system").await;
        shell("mount -o remount,bind,rw /sys/fs/cgroup; umount $SCRATCH/stacked");
        assert!(node.runtime_ready().await.status);
    });
}
