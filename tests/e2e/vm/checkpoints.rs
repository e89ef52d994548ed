//! Checkpoints on a node as it is really run: under systemd and AppArmor, with limits, and of a
//! container that is not root's.

use davit_tests::isolation::Host;
use davit_tests::node::story_on;
use davit_tests::operator::operator;

use crate::checkpoints::{find_criu, resume};
use crate::prelude::*;

#[test]
#[ignore = "runs in the VM: make test-vm"]
fn a_users_container_comes_back_as_confined_as_it_was_and_gains_no_set_id_file() {
    story_on(Host::Systemd, async |node| {
        find_criu(node).await;
        let script = "trap 'exec 4</tmp/open/x; rm -f /tmp/open/x; echo held' USR1
            echo ready; while :; do sleep 999 & wait; done";
        let configs = [container("a", script).with(|it| {
            (it.security().run_as_user, it.resources().memory_limit_in_bytes) = (id(1000), 64 << 20)
        })];
        let (web, dir) = (node.run_pod(host_pod("web")).await, scratch().join("saved"));
        let id = node.launch(&web, configs[0].clone()).await;
        node.wait_for_log(&id, "ready").await;
        node.try_checkpoint_pod(&web, &[&id], &dir).await.unwrap();

        let (_, ids) = resume(node, &dir, host_pod("copy"), &configs).await;
        let show = "grep -E '^(Uid|Cap|Seccomp:)' /proc/1/status
            cat /proc/1/attr/current /proc/1/cgroup /sys/fs/cgroup/memory.max";
        let seen = node.sh(&ids[0], show).await;
        assert_eq!(seen, node.sh(&id, show).await);
        assert!(seen.contains("davit-default (enforce)") && seen.ends_with("67108864\n"), "{seen}");

        // The file is in no layer, and comes back from CRIU's images.
        operator(
            "davit exec -u 0 copy sh -c 'mkdir -m 777 /tmp/open; touch /tmp/open/x; chmod 4755 /tmp/open/x'",
        );
        process::signal(node.pid(&ids[0]).await, Signal::USR1);
        node.wait_for_log(&ids[0], "held").await;
        operator("davit pod checkpoint copy again");
        let restored =
            node.try_restore_pod(&scratch().join("again"), host_pod("third"), &configs).await;
        let refused = node.try_start(&restored.unwrap().1[0]).await;
        assert_refused(refused, Code::Unknown, "a set-id file of another user");
    });
}
