//! CheckpointPod and RestorePod.

use davit_tests::client::with_deadline;
use davit_tests::nri::{self, Plugin, Reply};
use rustix::fs::XattrFlags;

use super::*;
use crate::lazy;

const CHANGE_FILES: &str = "
    cd /; rm gone data/seed; rm -r old; mkdir old; echo new >old/b
    echo one >tmp/one; ln tmp/one tmp/two; chmod 4750 tmp/one; chown 7:8 old; ln -s /etc/shadow tmp/link
    mkfifo tmp/fifo; touch -d '2001-02-03 04:05:06' tmp/one; echo long >tmp/$(printf %0200d 1)
    echo volume >data/.wh.kept; echo shared >dev/shm/note
    echo end | dd of=dev/shm/sparse bs=1M seek=900 2>/dev/null";

const SHOW_FILES: &str = "
    cd /; ls -d gone 2>&1; stat -c '%N %A %u:%g %Y' old old/* tmp/* data/.wh* dev/shm/*; stat -c %h tmp/one
    ls -A data; cat old/b tmp/two data/.wh.kept dev/shm/note; tail -c 4 dev/shm/sparse";

/// It counts the signals that it gets, in its memory.
fn tally() -> cri::ContainerConfig {
    let script =
        "trap 'n=$((n+1)); echo signal $n' USR1; echo ready; while :; do sleep 99 & wait; done";
    container("tally", script).with(|config| {
        config.envs = vec![cri::KeyValue { key: "TOKEN".into(), value: "hunter2".into() }];
    })
}

#[test]
fn a_pod_of_two_answers_with_its_state_under_a_new_name_and_on_a_second_daemon() {
    with_criu(async |node| {
        let name = node.provide("server", &server_image()).await;
        let (original, configs) = (node.run_pod(pod("web")).await, [server(&name), tally()]);
        let a = node.launch(&original, configs[0].clone()).await;
        let b = node.launch(&original, configs[1].clone()).await;
        node.wait_for_log(&a, "listening").await;
        node.wait_for_log(&b, "ready").await;
        process::signal(node.pid(&b).await, Signal::USR1);
        node.wait_for_log(&b, "signal 1").await;
        node.sh(&a, CHANGE_FILES).await;
        let marked = async |id: &str| format!("/proc/{}/root/old/b", node.pid(id).await);
        rustix::fs::setxattr(marked(&a).await, "user.mark", b"a\nb", XattrFlags::empty()).unwrap();
        let (files, old_ip) = (node.sh(&a, SHOW_FILES).await, node.pod_ip(&original).await);
        // The server takes one client at a time, so its copies answer only if they see this one end.
        let connection = TcpStream::connect((&*old_ip, 80)).unwrap();
        assert_eq!([ask_on(&connection), ask_on(&connection)], [1, 2]);

        let dir = scratch().join("saved");
        node.try_checkpoint_pod(&original, &[&a, &b], &dir).await.unwrap();
        assert_eq!([ask_on(&connection), ask_on(&connection)], [3, 4]);
        assert_eq!(shell("find $SCRATCH/saved -mindepth 1 -perm /077"), "");

        let (copy, ids) = resume(node, &dir, pod("copy"), &configs).await;
        let ip = node.pod_ip(&copy).await;
        assert_ne!(ip, old_ip);
        assert_eq!((ask(&ip), node.sh(&ids[0], "hostname").await), (3, "copy\n".into()));
        assert_eq!(node.sh(&ids[0], SHOW_FILES).await, files);
        let mut mark = [0; 3];
        rustix::fs::getxattr(marked(&ids[0]).await, "user.mark", &mut mark).unwrap();
        assert_eq!(&mark, b"a\nb");
        assert_eq!(node.sh(&ids[1], "cat /dev/shm/note").await, "shared\n");
        process::signal(node.pid(&ids[1]).await, Signal::USR1);
        node.wait_for_log(&ids[1], "signal 2").await;
        assert_eq!(node.log(&ids[1]).await, "signal 2\n");
        let kept = || shell("grep -rls hunter2 $SCRATCH/root || true");
        until("the images to go, with the secrets in them", async || kept().is_empty()).await;
        drop(connection);
        node.delete_all_pods().await;

        let mut command = node::daemon_command(&scratch().join("second"), "");
        command
            .args(["--state", "/run/second", "--listen", "/run/second.sock"])
            .env("PATH", path_with_criu());
        let (_daemon, second) = node::launch_at(command, "/run/second.sock").await;
        let missing = second.try_restore_pod(&dir, pod("far"), &configs).await;
        assert_refused(missing, Code::NotFound, "pull it first");
        second.pull(&name).await;
        second.pull(BUSYBOX).await;
        let (far, ids) = resume(&second, &dir, pod("far"), &configs).await;
        assert_eq!(ask(&second.pod_ip(&far).await), 3);
        assert_eq!(second.sh(&ids[0], SHOW_FILES).await, files);
        second.delete_pod(&far).await;
    });
}

#[test]
fn a_restored_pod_needs_neither_its_checkpoint_nor_its_daemon_and_can_be_saved_again() {
    with_criu(async |node| {
        let shared = |name| pod(name).with(|it| it.namespaces().set_pid(NamespaceMode::Pod));
        let in_pod = |config: cri::ContainerConfig| {
            config.with(|it| it.namespaces().set_pid(NamespaceMode::Pod))
        };
        let configs = [in_pod(tally()), in_pod(sleeper("quiet"))];
        let (mut pod, mut ids) = (node.run_pod(shared("first")).await, Vec::new());
        for config in &configs {
            ids.push(node.launch(&pod, config.clone()).await);
        }
        node.wait_for_log(&ids[0], "ready").await;
        for (count, name) in [(1, "second"), (2, "third")] {
            let dir = scratch().join(name);
            node.try_checkpoint_pod(&pod, &[&ids[0], &ids[1]], &dir).await.unwrap();
            (pod, ids) = node.try_restore_pod(&dir, shared(name), &configs).await.unwrap();
            std::fs::remove_dir_all(dir).unwrap();
            node.restart().await;
            for id in &ids {
                assert_eq!(node.status(id).await.state(), ContainerState::ContainerCreated);
                node.try_start(id).await.unwrap();
            }
            process::signal(node.pid(&ids[0]).await, Signal::USR1);
            node.wait_for_log(&ids[0], &format!("signal {count}")).await;
            assert!(node.sh(&ids[0], "ps").await.contains("sleep 1000000"));
        }
        process::signal(node.pid(&ids[1]).await, Signal::TERM);
        assert_eq!(node.exit_of(&ids[1]).await.exit_code, 143);
    });
}

#[test]
fn a_restored_container_reads_its_new_input_with_and_without_a_terminal() {
    with_criu(async |node| {
        for tty in [false, true] {
            let script =
                "echo ready; read first; echo got; read second; echo \"$first and $second\"";
            let config = container("reader", script).with(|it| (it.stdin, it.tty) = (true, tty));
            let type_in = async |id: &str, line: &str| {
                let (stdin, stdout, stderr) = (true, true, false);
                let attach =
                    cri::AttachRequest { container_id: id.into(), stdin, stdout, stderr, tty };
                let url = node.runtime().attach(attach).await.unwrap().into_inner().url;
                let streams = davit_stream::Streams { stdin, stdout, stderr, tty };
                let mut session = davit_stream::client::command(&url, streams).await.unwrap();
                let input = session.stdin.as_mut().unwrap();
                tokio::io::AsyncWriteExt::write_all(input, line.as_bytes()).await.unwrap();
                session
            };
            let (original, dir) =
                (node.run_pod(pod(&format!("a-{tty}"))).await, scratch().join(tty.to_string()));
            let id = node.launch(&original, config.clone()).await;
            let _first = type_in(&id, "before\n").await;
            node.wait_for_log(&id, "got").await;
            node.try_checkpoint_pod(&original, &[&id], &dir).await.unwrap();

            let (_, ids) = resume(node, &dir, pod(&format!("b-{tty}")), &[config]).await;
            let _second = type_in(&ids[0], "after\n").await;
            node.wait_for_log(&ids[0], "before and after").await;
        }
    });
}

/// Over such an image, the overlay copies no data when a file is renamed or given away.
#[test]
fn a_container_that_started_before_its_image_had_arrived_is_saved_whole() {
    lazy::lazy_story(async |node| {
        find_criu(node).await;
        let app = lazy::App::estargz(&lazy::base().estargz_layer(lazy::data())).await;
        let id = app.run(node).await;
        let (pod, dir) =
            (node.pods(Default::default()).await.remove(0).id, scratch().join("saved"));
        let early = node.try_checkpoint_pod(&pod, &[&id], &dir).await;
        assert_refused(early, Code::FailedPrecondition, "still arriving");
        app.arrive(node).await;

        node.sh(&id, "chown 7 /mark /data/a; rm /data/c; mv /data /moved").await;
        let show = "stat -c '%n %u' /mark /moved/*; cat /mark /moved/* | md5sum; test ! -e /data";
        node.try_checkpoint_pod(&pod, &[&id], &dir).await.unwrap();
        let config = sleeper("a").with(|it| it.image = Some(image(&app.id)));
        let (_, ids) = resume(node, &dir, host_pod("copy"), &[config]).await;
        assert_eq!(node.sh(&ids[0], show).await, node.sh(&id, show).await);
    });
}

#[test]
fn a_plugin_hears_of_a_restored_container_and_can_refuse_its_start() {
    with_criu(async |node| {
        let dir = saved(node, sleeper("a")).await;
        node.settings = nri::settings(nri::SOCKET);
        node.restart().await;
        let plugin = Plugin::named("10-a").join().await;
        plugin.reply("StartContainer", Reply::Error("not today"));
        let (_, ids) = node.try_restore_pod(&dir, pod("copy"), &[sleeper("a")]).await.unwrap();
        assert_eq!(plugin.heard("CreateContainer").await.container().id, ids[0]);
        assert_refused(node.try_start(&ids[0]).await, Code::Unknown, "not today");
        assert!(process::all().iter().all(|process| process.name != "sleep"));
    });
}

#[test]
fn a_wrong_request_for_a_checkpoint_is_refused_by_name() {
    with_criu(async |node| {
        let (web, other) = (node.run_pod(pod("web")).await, node.run_pod(pod("other")).await);
        let (a, stranger) =
            (node.launch(&web, sleeper("a")).await, node.launch(&other, sleeper("b")).await);
        let (idle, dir) =
            (node.try_create(&web, sleeper("idle")).await.unwrap(), scratch().join("out"));
        for (ids, code, words) in [
            (&[][..], Code::InvalidArgument, "names no container"),
            (&[&*a, &*a], Code::InvalidArgument, "named twice"),
            (&[&a, &stranger], Code::InvalidArgument, "in another pod"),
            (&[&a, &idle], Code::FailedPrecondition, "is not running"),
            (&["0000"], Code::NotFound, "0000"),
        ] {
            assert_refused(node.try_checkpoint_pod(&web, ids, &dir).await, code, words);
        }
        assert_refused(
            node.try_checkpoint_pod(&web, &[&a], &scratch()).await,
            Code::InvalidArgument,
            "not empty",
        );

        let mut request = cri::CheckpointPodRequest {
            pod_sandbox_id: web,
            output_path: dir.to_str().unwrap().into(),
            container_ids: vec![a.clone()],
            ..Default::default()
        };
        let timeless = node.runtime().checkpoint_pod(request.clone()).await;
        assert_refused(timeless, Code::InvalidArgument, "needs a deadline");
        request.options.insert("fast".into(), "yes".into());
        let unknown = node.runtime().checkpoint_pod(with_deadline(request)).await;
        assert_refused(unknown, Code::InvalidArgument, "unknown option \"fast\"");

        for (path, words) in [
            ("web.tar".into(), "not an absolute path"),
            (dir.join("absent/web.tar"), "does not exist"),
            (dir.clone(), "not a regular file"),
        ] {
            assert_refused(node.try_checkpoint(&a, &path, 0).await, Code::InvalidArgument, words);
        }
        let on_host =
            node.run_pod(pod("host").with(|it| it.namespaces().set_pid(NamespaceMode::Node))).await;
        let refused = node.try_checkpoint_pod(&on_host, &[], &dir).await;
        assert_refused(refused, Code::Unimplemented, "the host's PID namespace");
        assert_eq!(listing(&dir), "");
    });
}
