//! Which labels pods and containers get.

use super::*;

const CONFINED: &str = "system_u:system_r:container_t";
const UNCONFINED: &str = "system_u:system_r:spc_t";

#[test]
#[ignore = "runs in its own guest: make test-selinux"]
fn a_pod_has_a_level_of_its_own_and_keeps_it_through_restarts() {
    enforced(async |node| {
        let (web, other) =
            (node.run_pod(host_pod("web")).await, node.run_pod(host_pod("other")).await);
        let first = node.launch(&web, sleeper("first")).await;
        let label = label_of(node, &first).await;
        let level = level_in(&label);
        assert!(
            label.starts_with(CONFINED) && level.starts_with("s0:c") && level.contains(",c"),
            "{label}"
        );
        let root = node.sh(&first, "grep -F ' / / ' /proc/self/mountinfo").await;
        assert!(
            root.contains(&format!("context=\"system_u:object_r:container_file_t:{level}\"")),
            "{root}"
        );
        assert_ne!(label_of(node, &node.launch(&other, sleeper("a")).await).await, label);

        let record = std::fs::read(node.root.join("pods").join(&web)).unwrap();
        assert!(record.starts_with(b"davit\x03"), "a release without labels must refuse it");
        node.restart().await;
        assert_eq!(label_of(node, &node.launch(&web, sleeper("second")).await).await, label);
        // So does the sandbox with which a kubelet replaces one that has stopped.
        node.try_stop_pod(&web).await.unwrap();
        let again = host_pod("web").with(|it| it.metadata.get_or_insert_default().attempt = 1);
        let again = node.run_pod(again).await;
        assert_eq!(label_of(node, &node.launch(&again, sleeper("third")).await).await, label);
    });
}

#[test]
#[ignore = "runs in its own guest: make test-selinux"]
fn a_containers_options_win_over_its_pods_and_bad_ones_are_refused() {
    enforced(async |node| {
        let config = |options| host_pod("web").with(|it| it.security().selinux_options = options);
        let asking =
            |name, options| sleeper(name).with(|it| it.security().selinux_options = options);
        let web = node.run_pod(config(options("", "s0:c9,c7"))).await;
        let mut ids = Vec::new();
        for (name, asked, expected) in [
            ("plain", None, format!("{CONFINED}:s0:c7,c9")),
            ("typed", options("spc_t", ""), format!("{UNCONFINED}:s0:c7,c9")),
            ("apart", options("", "s0:c3,c5"), format!("{CONFINED}:s0:c3,c5")),
        ] {
            ids.push(node.launch(&web, asking(name, asked)).await);
            assert_eq!(label_of(node, ids.last().unwrap()).await, expected);
        }
        for id in ids {
            node.sh(&id, "cat /etc/resolv.conf /etc/hosts; touch /new /dev/shm/$$$RANDOM").await;
        }

        let smuggled = "system_u:system_r:spc_t:s0\0".into();
        for bad in [
            options("", "s0,c4,c5"),
            options("absent_t", ""),
            options("", &format!("s0:{}c1", "c2,".repeat(100))),
            Some(cri::SeLinuxOption { user: smuggled, ..Default::default() }),
        ] {
            let refused = node.try_create(&web, asking("bad", bad.clone())).await;
            assert_refused(refused, Code::InvalidArgument, "selinux_options");
            let pod = config(bad).with(|it| it.metadata.get_or_insert_default().attempt = 1);
            assert_refused(node.try_run_pod(pod).await, Code::InvalidArgument, "selinux_options");
        }
    });
}

#[test]
#[ignore = "runs in its own guest: make test-selinux"]
fn privileged_containers_and_those_among_the_hosts_processes_are_not_confined() {
    enforced(async |node| {
        let queues = || shell("stat -c %C /dev/mqueue /dev/shm");
        let before = queues();
        let privileged =
            node.run_pod(host_pod("a").with(|it| it.security().privileged = true)).await;
        let pids = host_pod("b").with(|it| it.namespaces().set_pid(NamespaceMode::Node));
        let ipc = host_pod("c").with(|it| it.namespaces().set_ipc(NamespaceMode::Node));
        for (pod, config) in [
            (privileged.clone(), sleeper("a").with(|it| it.security().privileged = true)),
            (
                node.run_pod(pids).await,
                sleeper("a").with(|it| it.namespaces().set_pid(NamespaceMode::Node)),
            ),
            (node.run_pod(ipc).await, sleeper("a")),
        ] {
            let id = node
                .launch(&pod, config.with(|it| it.mounts = vec![volume("/root", "/host")]))
                .await;
            assert_eq!(label_of(node, &id).await, format!("{UNCONFINED}:s0"));
            node.sh(&id, "cat /host/.ssh/authorized_keys /etc/hosts").await;
        }
        let confined = host_pod("d").with(|it| {
            it.namespaces().set_ipc(NamespaceMode::Node);
            it.security().selinux_options = options("container_t", "");
        });
        let id = node.launch(&node.run_pod(confined).await, sleeper("a")).await;
        assert!(label_of(node, &id).await.starts_with(&format!("{CONFINED}:s0:c")));
        let sidecar = node.launch(&privileged, sleeper("sidecar")).await;
        assert!(label_of(node, &sidecar).await.starts_with(CONFINED));
        assert_eq!(queues(), before);
    });
}

#[test]
#[ignore = "runs in its own guest: make test-selinux"]
fn the_operator_can_have_nothing_labelled() {
    enforced(async |node| {
        node.settings = "allow_unlabelled_containers = true".into();
        node.restart().await;
        let (data, asked) = (scratch().join("data"), options("", "s0:c1,c2"));
        let before = shell(&format!("mkdir {data:?}; stat -c %C {data:?}"));
        let pod = node.run_pod(pod("web").with(|it| it.security().selinux_options = asked)).await;
        let config = sleeper("a").with(|it| it.mounts = vec![relabelled(&data, "/data")]);
        let id = node.launch(&pod, config).await;
        node.sh(&id, "touch /new /data/new").await;
        assert!(!label_of(node, &id).await.contains("container_t"));
        assert_eq!(shell(&format!("stat -c %C {data:?}")), before);
    });
}

#[test]
#[ignore = "runs in its own guest: make test-selinux"]
fn a_daemon_that_the_policy_does_not_know_says_so_and_does_not_start() {
    enforced(async |_| {
        let line = "cp $(command -v davit) stray; timeout 100 ./stray serve --root r --state s --listen $PWD/socket";
        davit_tests::operator::assert_fails(line, 1, "run davit-selinux");
    });
}
