//! Other releases' programs and files.

use super::{install, live};
use crate::prelude::*;
use crate::recovery::everything;

#[test]
fn replacing_all_three_programs_disturbs_no_pod() {
    story(async |node| {
        let builds = [davit_tests::build(), davit_tests::debug_build()];
        node.build = scratch().join("bin");
        install(&builds[0], &node.build);
        node.restart().await;
        let mut counters = Vec::new();
        for (round, build) in [&builds[1], &builds[0]].into_iter().enumerate() {
            let shared = |config: &mut cri::PodSandboxConfig| {
                config.namespaces().set_pid(NamespaceMode::Pod)
            };
            let old = node.run_pod(pod(&format!("old-{round}")).with(shared)).await;
            let script =
                "trap 'exit 7' TERM; n=0; while :; do n=$((n + 1)); echo $n; sleep 0.02; done";
            counters.push(node.launch(&old, container("counter", script)).await);
            let waiting = node.try_create(&old, container("waiting", "hostname")).await.unwrap();
            let before = everything(node).await;

            install(build, &node.build);
            // The old daemon goes on with the new shim, until it is restarted.
            assert!(node.runtime_ready().await.status);
            live(node, pod("between")).await;
            process::signal(node.daemon_pid(), Signal::TERM);
            assert!(node.daemon.as_mut().unwrap().0.wait().unwrap().success());
            node.restart().await;

            assert_eq!(everything(node).await, before);
            node.try_start(&waiting).await.unwrap();
            assert_eq!(node.exit_of(&waiting).await.exit_code, 0);
            assert_eq!(
                node.output(&old, container("new", "hostname")).await,
                node.log(&waiting).await
            );
            live(node, pod("after")).await;
        }
        for counter in counters {
            node.sh(&counter, "true").await;
            node.try_stop(&counter, 600).await.unwrap();
            assert_eq!(node.status(&counter).await.exit_code, 7);
            let log = node.log(&counter).await;
            assert!(!log.is_empty() && log.lines().zip(1..).all(|(line, n)| line == n.to_string()));
        }
    });
}

/// `root-v1.tar.gz` is a root as version 1 of the formats left it, and must never be rewritten.
///
/// It has the image `registry.test/notes:v1`, whose second layer deletes `/gone` of the first. In
/// the pod `web`, with an address from the plugin `recorder`, one container had exited with 3, one
/// was running and one had not been started.
fn unpack_version_1(node: &mut Node) {
    node.crash();
    node.root = scratch().join("version-1");
    std::fs::write(scratch().join("fixture"), include_bytes!("../../fixtures/root-v1.tar.gz"))
        .unwrap();
    shell(
        "cd $SCRATCH; mkdir -p version-1; tar -xzpf fixture --xattrs --xattrs-include='*' -C version-1",
    );
}

#[test]
fn what_version_1_stored_opens_whole() {
    story(async |node| {
        unpack_version_1(node);
        node::script_plugin("recorder", "echo $CNI_COMMAND >call; cat >>call");
        node.restart().await;

        let (pods, containers) = everything(node).await;
        let [pod] = &pods[..] else { panic!("{pods:?}") };
        assert_eq!((&*pod.metadata.as_ref().unwrap().name, &*pod.labels["app"]), ("web", "notes"));
        assert_eq!(
            (pod.state(), &*pod.network.as_ref().unwrap().ip),
            (PodSandboxState::SandboxNotready, "10.88.0.250")
        );
        let notes = node.image("registry.test/notes:v1").await.unwrap();
        let mut seen = Vec::new();
        for status in &containers {
            assert_eq!((&status.image_id, &status.image_ref), (&notes.id, &notes.repo_digests[0]));
            assert!(
                status.created_at > pod.created_at
                    && status.log_path.starts_with("/var/log/pods/web/")
            );
            seen.push((
                &*status.metadata.as_ref().unwrap().name,
                status.exit_code,
                status.started_at > 0,
            ));
        }
        seen.sort();
        assert_eq!(seen, [("created", 255, false), ("exited", 3, true), ("running", 255, true)]);

        shell(&format!("{} image verify", node.build.join("davit").display()));
        node.pull(BUSYBOX).await;
        let mount =
            cri::Mount { image: Some(image(&notes.id)), readonly: true, ..volume("", "/notes") };
        let reader =
            container("a", "ls /notes; cat /notes/kept").with(|config| config.mounts = vec![mount]);
        assert_eq!(
            node.output(&node.run_pod(host_pod("reader")).await, reader).await,
            "kept\nversion 1\n"
        );

        node.delete_pod(&pod.id).await;
        let call = std::fs::read_to_string(scratch().join("call")).unwrap();
        assert!(call.starts_with("DEL") && call.contains("10.88.0.250/16"), "{call}");
    });
}

#[test]
fn anything_from_a_newer_release_is_refused_untouched() {
    story(async |node| {
        let newer_record =
            |glob| format!("set -- {glob}; printf 'davit\\002 and what may come' >$1");
        let newer_json =
            |glob| format!("set -- {glob}; echo '{{\"version\": 2, \"other\": 1}}' >$1");
        for change in [
            newer_record("pods/*"),
            newer_record("networks/*"),
            newer_record("containers/*/record"),
            newer_json("images/images/*.json"),
            newer_json("images/l/*.json"),
            String::new(),
        ] {
            unpack_version_1(node);
            if change.is_empty() {
                give_the_pod_a_newer_shim(&node.root);
            }
            // A torn record beside it must not be touched either.
            let in_root = |line: &str| shell(&format!("cd {}; {line}", node.root.display()));
            in_root(&format!("touch pods/{}; {change}", "0".repeat(64)));
            let snapshot = || in_root("find . -type f ! -name lock -exec md5sum {} + | sort");
            let before = snapshot();
            let output = node::daemon_command(&node.root, "").output().unwrap();
            let message = String::from_utf8_lossy(&output.stderr);
            assert!(
                !output.status.success() && message.contains("version 2, from a newer davit"),
                "{change}: {message}"
            );
            assert_eq!(snapshot(), before);
            std::fs::remove_dir_all(&node.root).unwrap();
        }
        node.root = scratch().join("root");
        node.restart().await;
    });
}

/// Adds field 9, the shim's version, to the pod's record.
fn give_the_pod_a_newer_shim(root: &Path) {
    let path = std::fs::read_dir(root.join("pods")).unwrap().next().unwrap().unwrap().path();
    let body = [&std::fs::read(&path).unwrap()[10..], &[9 << 3, 2]].concat();
    let mut sum = flate2::Crc::new();
    sum.update(&body);
    std::fs::write(path, [b"davit\x01", &sum.sum().to_le_bytes()[..], &body].concat()).unwrap();
}
