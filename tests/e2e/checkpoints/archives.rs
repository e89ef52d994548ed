//! CheckpointContainer, as checkpointctl and tar read it.

use serde_json::Value;

use super::*;

#[test]
fn an_archive_has_containerds_members_and_the_container_goes_on() {
    with_criu(async |node| {
        let name = node.provide("server", &server_image()).await;
        let pod = node.run_pod(pod("web")).await;
        let (id, ip) = (node.launch(&pod, server(&name)).await, node.pod_ip(&pod).await);
        node.wait_for_log(&id, "listening").await;
        node.sh(&id, "echo evidence >/tmp/clue; rm /gone; ln -s /etc/shadow /tmp/link").await;
        let connection = TcpStream::connect((&*ip, 80)).unwrap();
        assert_eq!(ask_on(&connection), 1);

        // It replaces a longer file that others could read.
        let archive = scratch().join("out/web.tar");
        shell("mkdir $SCRATCH/out; truncate -s 1G $SCRATCH/out/web.tar");
        node.try_checkpoint(&id, &archive, 0).await.unwrap();
        assert_eq!(ask_on(&connection), 2);
        assert_eq!(node.status(&id).await.state(), ContainerState::ContainerRunning);
        assert_eq!(
            shell("cd $SCRATCH/out; find . -type f -size -100M -printf '%p %m'; ls -A | wc -l"),
            "./web.tar 6001\n"
        );

        let members = shell(&format!(
            "tar -tf {archive:?} | grep -v '^checkpoint/.' | LC_ALL=C sort | xargs"
        ));
        assert_eq!(
            members,
            "checkpoint/ config.dump container.log dump.log rootfs-diff.tar spec.dump stats-dump status status.dump\n"
        );
        let member = |name: &str| format!("tar -xOf {archive:?} {name}");
        let layer = member("rootfs-diff.tar");
        assert_eq!(shell(&format!("{layer} | tar -xzO tmp/clue")), "evidence\n");
        let changes = shell(&format!("{layer} | tar -tvz"));
        assert!(
            changes.contains(" .wh.gone\n") && changes.contains("tmp/link -> /etc/shadow"),
            "{changes}"
        );
        assert!(shell(&member("container.log")).contains("stdout F listening"));
        let status: Value = shell(&member("status.dump")).parse().unwrap();
        assert_eq!((&status["id"], &status["state"]), (&json!(id), &json!(1)));

        let judge = davit_tests::criu_dir().join("checkpointctl");
        let report = shell(&format!("{judge:?} inspect --format json --all {archive:?}"));
        let report = &report.parse::<Value>().unwrap()[0];
        let seen = ["container_name", "id", "image", "engine", "runtime"]
            .map(|key| report[key].as_str().unwrap());
        assert_eq!(seen, ["server", &id, &name, "containerd", "davit"]);
        assert_eq!(report["process_tree"]["command"], "probe");
        assert!(report["statistics"]["pages_written"].as_u64() > Some(0), "{report}");
    });
}

#[test]
fn runc_checkpoints_too_but_may_not_restore() {
    with_criu(async |node| {
        let original = node.try_run_pod_with(host_pod("web"), "runc").await.unwrap();
        let id = node.launch(&original, sleeper("a")).await;
        until("its root to leave", async || !shell("cat /proc/self/mounts").contains(&id)).await;
        node.try_checkpoint(&id, &scratch().join("web.tar"), 0).await.unwrap();
        assert!(shell("tar -tf $SCRATCH/web.tar").contains("checkpoint/pstree.img"));
        assert_eq!(node.sh(&id, "echo thawed").await, "thawed\n");

        let dir = saved(node, sleeper("a")).await;
        let request = cri::RestorePodRequest {
            checkpoint_path: dir.to_str().unwrap().into(),
            config: Some(pod("copy")),
            container_configs: vec![sleeper("a")],
            runtime_handler: "runc".into(),
            ..Default::default()
        };
        let refused = node.runtime().restore_pod(davit_tests::client::with_deadline(request)).await;
        assert_refused(refused, Code::Unimplemented, "handler \"runc\" cannot restore a pod");
    });
}
