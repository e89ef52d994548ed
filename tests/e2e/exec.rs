use crate::prelude::*;

async fn running(node: &Node) -> String {
    node.launch(&node.run_pod(host_pod("web")).await, sleeper("app")).await
}

async fn has_sleeping_child(node: &Node, id: &str) -> bool {
    node.sh(id, "ps -o args").await.contains("sleep 999")
}

#[test]
fn exec_sync_returns_both_streams_and_the_code() {
    story(async |node| {
        let id = running(node).await;
        let reply = node
            .try_exec(&id, &["sh", "-c", "cat; echo out; echo err >&2; exit 9"], 0)
            .await
            .unwrap();
        assert_eq!(
            (&*reply.stdout, &*reply.stderr, reply.exit_code),
            (&b"out\n"[..], &b"err\n"[..], 9)
        );
        assert_eq!(
            node.try_exec(&id, &["sh", "-c", "kill -35 $$"], 0).await.unwrap().exit_code,
            128 + 35
        );
        assert_refused(
            node.try_exec(&id, &["nope"], 0).await,
            Code::Unknown,
            "executable file not found",
        );
        assert_refused(node.try_exec(&id, &[], 0).await, Code::InvalidArgument, "no command");
        node.try_stop(&id, 0).await.unwrap();
        assert_refused(
            node.try_exec(&id, &["true"], 0).await,
            Code::FailedPrecondition,
            "not running",
        );
    });
}

#[test]
pub fn a_timeout_or_a_caller_that_leaves_kills_the_whole_command() {
    story(async |node| {
        let id = running(node).await;
        let command = ["sh", "-c", "sleep 999 & sleep 999"];
        assert_refused(node.try_exec(&id, &command, 1).await, Code::DeadlineExceeded, "timed out");
        until("the command to die", async || !has_sleeping_child(node, &id).await).await;
        tokio::select! {
            reply = node.try_exec(&id, &command, 0) => panic!("{reply:?}"),
            () = until("the command", async || has_sleeping_child(node, &id).await) => {}
        }
        until("the command to die", async || !has_sleeping_child(node, &id).await).await;
    });
}

#[test]
fn a_child_left_in_the_background_does_not_hold_the_reply() {
    story(async |node| {
        let id = running(node).await;
        assert_eq!(node.sh(&id, "sleep 999 & echo done").await, "done\n");
        assert!(node.sh(&id, "yes & echo done >&2").await.len() < 16 << 20);
    });
}

#[test]
pub fn a_child_left_in_the_background_can_write_on_even_without_the_daemon() {
    story(async |node| {
        let id = running(node).await;
        // More than a pipe holds, on both streams.
        let child = "read </go; seq 100000 && seq 100000 >&2 && touch /lived";
        assert_eq!(node.sh(&id, &format!("mkfifo /go; ({child}) & echo done")).await, "done\n");
        node.restart().await;
        node.sh(&id, "echo >/go; until [ -e /lived ]; do sleep 0.01; done").await;
    });
}

#[test]
fn endless_output_is_cut_to_fit_the_reply() {
    story(async |node| {
        let id = running(node).await;
        let reply = node
            .try_exec(&id, &["sh", "-c", "head -c 20000000 /dev/zero; echo last >&2"], 0)
            .await
            .unwrap();
        assert_eq!(
            (reply.stdout.len() >> 20, &*reply.stderr, reply.exit_code),
            (15, &b"last\n"[..], 0)
        );
    });
}

#[test]
fn an_exit_is_not_lost_among_execs() {
    story(async |node| {
        let pod = node.run_pod(host_pod("web")).await;
        let id = node
            .launch(&pod, container("app", "until [ -e /go ]; do sleep 0.01; done; exit 8"))
            .await;
        let exec = async |index| {
            node.try_exec(&id, &["touch", if index == 20 { "/go" } else { "/other" }], 0).await
        };
        futures_util::future::join_all((0..40).map(exec)).await;
        assert_eq!(node.exit_of(&id).await.exit_code, 8);
    });
}
