//! What a container may hold that is hard to bring back. It comes back, or is refused by name.

use davit_tests::operator::{assert_fails, operator};

use super::*;

/// It runs `preamble`, and then sleeps.
fn after(preamble: &str) -> cri::ContainerConfig {
    container("a", &format!("set -e; {preamble}; echo ready; exec sleep 1000"))
}

async fn start(node: &Node, pod: &str, config: cri::ContainerConfig) -> String {
    let id = node.launch(pod, config).await;
    node.wait_for_log(&id, "ready").await;
    id
}

#[test]
fn deleted_directories_the_pods_own_files_and_the_top_of_a_tmpfs_come_back() {
    with_criu(async |node| {
        let config = after(
            "mkdir -p /tmp/a/b; echo kept >/tmp/a/b/f; echo too >/tmp/a/g
             exec 4</tmp/a/b/f 5</tmp/a/g 6</etc/hosts 7</etc/hostname; rm -r /tmp/a
             chown 70 /scratch; chmod 700 /scratch",
        );
        let config =
            config.with(|it| _ = it.annotations.insert("davit/tmpfs:/scratch".into(), "".into()));
        let (web, dir) = (node.run_pod(pod("web")).await, scratch().join("saved"));
        let id = start(node, &web, config.clone()).await;
        node.try_checkpoint_pod(&web, &[&id], &dir).await.unwrap();

        let (_, ids) = resume(node, &dir, pod("a-longer-name"), &[config]).await;
        let show = "cd /proc/1/fd; cat 4 5 7; ls -A /tmp; stat -c '%u %a' /scratch";
        assert_eq!(node.sh(&ids[0], show).await, "kept\ntoo\na-longer-name\n70 700\n");
    });
}

#[test]
fn what_no_restore_could_take_fails_a_pods_checkpoint_but_not_an_archive() {
    with_criu(async |node| {
        let shared = pod("web").with(|it| it.namespaces().set_pid(NamespaceMode::Pod));
        let (web, dir) = (node.run_pod(shared).await, scratch().join("saved"));
        for (preamble, words) in [
            ("mknod /tmp/null c 1 3", "tmp/null: a checkpoint cannot grant a device"),
            ("(setsid sleep 999 &)", "has lost its parent"),
        ] {
            let config = after(preamble).with(|it| it.namespaces().set_pid(NamespaceMode::Pod));
            let id = start(node, &web, config).await;
            let refusal = node.try_checkpoint_pod(&web, &[&id], &dir).await.unwrap_err();
            assert!(refusal.message().contains(words), "{refusal:?}");
            assert_eq!(listing(&dir), "");
            node.try_checkpoint(&id, &scratch().join("a.tar"), 0).await.unwrap();
            node.try_stop(&id, 0).await.unwrap();
            node.try_remove(&id).await.unwrap();
            std::fs::remove_file(scratch().join("logs/web/a.log")).unwrap();
        }
        assert!(node::daemon_log().contains("the checkpoint lacks a process"));
    });
}

#[test]
fn a_copy_does_not_take_a_socket_from_the_original() {
    with_criu(async |node| {
        let sockets = scratch().join("sockets");
        let config = container("a", "ln -s /sockets/log /dev/log; exec busybox syslogd -n -O /log")
            .with(|it| it.mounts = vec![volume(&sockets, "/sockets")]);
        let (web, dir) = (node.run_pod(pod("web")).await, scratch().join("saved"));
        let id = node.launch(&web, config.clone()).await;
        node.sh(&id, "until [ -s /log ]; do sleep 0.01; done").await;
        node.try_checkpoint_pod(&web, &[&id], &dir).await.unwrap();

        let configs = [config];
        let (_, ids) = node.try_restore_pod(&dir, pod("early"), &configs).await.unwrap();
        assert_refused(node.try_start(&ids[0]).await, Code::Unknown, "a server is using it");
        node.delete_pod(&web).await;
        assert!(sockets.join("log").exists());
        resume(node, &dir, pod("late"), &configs).await;
    });
}

#[test]
fn a_container_that_is_being_stopped_is_not_frozen() {
    with_criu(async |node| {
        let script = "trap 'echo heard' TERM; echo ready; while :; do sleep 99 & wait; done";
        let id = start(node, &node.run_pod(pod("web")).await, container("a", script)).await;
        let late = async {
            node.wait_for_log(&id, "heard").await;
            node.try_checkpoint(&id, &scratch().join("a.tar"), 0).await
        };
        tokio::select! {
            stopped = node.try_stop(&id, 1000) => panic!("{stopped:?}"),
            late = late => assert_refused(late, Code::Aborted, "is being stopped"),
        }
    });
}

#[test]
fn a_restore_that_hangs_is_given_up_at_its_timeout() {
    with_criu(async |node| {
        node.pull(BUSYBOX).await;
        operator(&format!("davit run -d --name web {BUSYBOX} sleep 1000"));
        operator("davit pod checkpoint web saved; davit pod rm web");
        wrap_criu("[ $1 = check ] || exec sleep 1000");
        assert_fails("davit pod restore --timeout 5 saved", 1, "");
        until("the pod to go", async || node.pod_files().is_empty()).await;
    });
}
