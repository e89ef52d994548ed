//! What plugins are told, when, and what their errors do.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use davit_tests::nri::{Call, STATE_CHANGES};
use futures_util::future::join_all;

use super::*;

const LIFE: &str = "RunPodSandbox CreateContainer ValidateContainerAdjustment PostCreateContainer \
    StartContainer PostStartContainer UpdateContainer PostUpdateContainer UpdatePodSandbox \
    PostUpdatePodSandbox StopContainer RemoveContainer StopPodSandbox RemovePodSandbox";

/// Takes a pod through every call.
async fn live(node: &Node) {
    let pod = node.run_pod(host_pod("web")).await;
    let id = node.launch(&pod, sleeper("a")).await;
    try_update(node, &id, depth(5)).await.unwrap();
    try_update_pod(node, &pod).await.unwrap();
    node.try_stop(&id, 0).await.unwrap();
    node.try_remove(&id).await.unwrap();
    node.delete_pod(&pod).await;
}

#[test]
fn new_and_old_plugins_get_the_events_that_they_want_in_order() {
    story(async |node| {
        let (new, old) = (join("10-new").await, Plugin::named("20-old").old().join().await);
        let few = Plugin::named("30-few").wanting(&[Event::RunPodSandbox, Event::StopContainer]);
        let few = few.join().await;
        live(node).await;
        assert_eq!(few.take_names(), "RunPodSandbox StopContainer");

        let (new, old) = (new.take_events(), old.take_events());
        for calls in [&new, &old] {
            let names: Vec<_> = calls.iter().map(|call| call.method.as_str()).collect();
            assert_eq!(names.join(" "), LIFE);
        }
        for (new, old) in new.iter().zip(&old) {
            let is_change = STATE_CHANGES.iter().any(|event| event.method() == old.method);
            assert_eq!((new.by_state_change, old.by_state_change), (false, is_change));
            assert_eq!(new.pod(), old.pod());
            assert!(new.method.contains("Pod") || new.container() == old.container());
        }
    });
}

#[test]
fn a_pods_events_carry_its_names_addresses_and_network_namespace() {
    story(async |node| {
        let plugin = join("10-a").await;
        let config = pod("web").with(|config| {
            config.labels = [("app".into(), "shop".into())].into();
            // Longer than a Go plugin can take in one frame with its header.
            config.annotations = [("note".into(), "n".repeat(5000))].into();
        });
        let mut network = String::new();
        let look = async |call: Call| {
            assert_eq!(node.pods(Default::default()).await, []);
            let namespaces = call.pod().linux.unwrap().namespaces;
            network = namespaces.into_iter().find(|one| one.r#type == "network").unwrap().path;
            let addresses = shell(&format!("nsenter --net={network} ip -brief address show eth0"));
            assert!(addresses.contains(&format!(" {}/16", call.pod().ips[0])), "{addresses}");
        };
        let id = plugin.hold("RunPodSandbox").during(node.run_pod(config.clone()), look).await;
        assert!(network.starts_with("/var/run/netns/"), "{network}");

        let told = plugin.heard("RunPodSandbox").await.pod();
        assert_eq!(
            [&told.id, &told.name, &told.uid, &told.namespace],
            [&id, "web", "uid-web", "default"]
        );
        assert_eq!(
            (&told.labels["app"], &told.annotations["note"]),
            (&config.labels["app"], &config.annotations["note"])
        );
        assert_eq!(told.ips, [node.pod_ip(&id).await]);
        let inode = |path: &str| shell(&format!("stat -Lc %i {path}"));
        assert_eq!(inode(&format!("/proc/{}/ns/net", told.pid)), inode(&network));

        try_update_pod(node, &id).await.unwrap();
        let asked: nri::UpdatePodSandboxRequest = plugin.heard("UpdatePodSandbox").await.request();
        let shares =
            |resources: Option<nri::LinuxResources>| resources?.cpu?.shares.map(|one| one.value);
        assert_eq!(
            [asked.overhead_linux_resources, asked.linux_resources].map(shares),
            [Some(10), Some(200)]
        );
        let after = plugin.heard("PostUpdatePodSandbox").await.pod().linux.unwrap();
        assert_eq!([after.pod_overhead, after.pod_resources].map(shares), [Some(10), Some(200)]);

        // A network plugin frees what it keeps under the addresses, when the namespace has gone.
        node.delete_pod(&id).await;
        for (method, has_network) in [("StopPodSandbox", true), ("RemovePodSandbox", false)] {
            let last = plugin.heard(method).await.pod();
            let is_told = last.linux.unwrap().namespaces.iter().any(|one| one.path == network);
            assert_eq!((&last.ips, is_told), (&told.ips, has_network), "{method}");
        }
    });
}

#[test]
fn a_containers_events_carry_its_spec_image_pid_and_exit_code() {
    story(async |node| {
        let plugin = join("10-a").await;
        let pod = node.run_pod(host_pod("web")).await;
        let script = "trap 'exit 7' TERM; echo up; sleep 1000000 & wait";
        let config = container("a", script).with(|config| {
            config.labels = [("tier".into(), "front".into())].into();
            config.annotations = [("note".into(), "kept".into())].into();
            config.envs = vec![cri::KeyValue { key: "A".into(), value: b"1\xff".to_vec() }];
            config.mounts = vec![volume(scratch(), "/notes")];
            config.security().run_as_user = id(1000);
        });
        let unlisted = async |_| assert_eq!(node.containers(Default::default()).await, []);
        let listed = async |_| assert_eq!(node.containers(Default::default()).await.len(), 1);
        let creation =
            plugin.hold("CreateContainer").during(node.try_create(&pod, config), unlisted);
        let id = plugin.hold("PostCreateContainer").during(creation, listed).await.unwrap();
        node.try_start(&id).await.unwrap();
        node.wait_for_log(&id, "up").await;
        let pid = node.pid(&id).await as u32;
        let cgroup = shell(&format!("grep ^0:: /proc/{pid}/cgroup"));
        node.try_stop(&id, 100).await.unwrap();

        let told = plugin.heard("CreateContainer").await.container();
        assert_eq!([&told.id, &told.pod_sandbox_id, &told.name], [&id, &pod, "a"]);
        assert_eq!([&told.labels["tier"], &told.annotations["note"]], ["front", "kept"]);
        assert_eq!(told.args, ["sh", "-c", script]);
        assert!(told.env.contains(&"A=1\u{fffd}".into()), "{:?}", told.env);
        let notes = told.mounts.iter().find(|mount| mount.destination == "/notes").unwrap();
        assert_eq!(Path::new(&notes.source), scratch());
        let linux = told.linux.unwrap();
        assert!(linux.cgroups_path.contains(&id) && cgroup.contains(&id), "{}", linux.cgroups_path);
        assert!(linux.namespaces.iter().any(|namespace| namespace.r#type == "pid"));
        assert_eq!(linux.seccomp_profile.unwrap().profile_type(), nri::ProfileType::RuntimeDefault);
        let policy: nri::LinuxSeccomp =
            prost::Message::decode(&*linux.seccomp_policy.unwrap()).unwrap();
        assert!(!policy.syscalls.is_empty());
        assert_eq!(told.user.unwrap().uid, 1000);
        let (image, pulled) = (told.image.unwrap(), node.image(BUSYBOX).await.unwrap());
        assert_eq!([&image.name, &image.config_digest], [BUSYBOX, &pulled.id]);
        assert_eq!(Some(&*image.digest), pulled.repo_digests[0].split('@').nth(1));

        use nri::ContainerState::*;
        for (method, state, pid) in [
            ("PostCreateContainer", ContainerCreated, 0),
            ("StartContainer", ContainerCreated, pid),
            ("PostStartContainer", ContainerRunning, pid),
        ] {
            let told = plugin.heard(method).await.container();
            assert_eq!((told.state(), told.pid), (state, pid), "{method}");
        }
        let (told, status) =
            (plugin.heard("StopContainer").await.container(), node.status(&id).await);
        assert_eq!(
            (told.state(), told.exit_code, &*told.status_reason),
            (ContainerStopped, 7, "Error")
        );
        assert_eq!(
            [told.created_at, told.started_at, told.finished_at],
            [status.created_at, status.started_at, status.finished_at]
        );
    });
}

#[test]
fn each_stop_is_told_once_however_it_comes_about() {
    story(async |node| {
        let wanted = [
            Event::StopContainer,
            Event::RemoveContainer,
            Event::StopPodSandbox,
            Event::RemovePodSandbox,
        ];
        let plugin = Plugin::named("10-a").wanting(&wanted).join().await;
        let pod = node.run_pod(pod("web")).await;
        let brief = node.launch(&pod, container("brief", "exit 3")).await;
        assert_eq!(plugin.heard("StopContainer").await.container().exit_code, 3);
        node.try_stop(&brief, 0).await.unwrap();
        node.try_remove(&brief).await.unwrap();
        assert_eq!(plugin.take_names(), "StopContainer RemoveContainer");

        let unstarted = node.try_create(&pod, sleeper("unstarted")).await.unwrap();
        for id in [unstarted, node.launch(&pod, sleeper("running")).await] {
            node.try_remove(&id).await.unwrap();
            assert_eq!(plugin.take_names(), "StopContainer RemoveContainer");
        }

        let last = node.launch(&pod, sleeper("last")).await;
        let lease = scratch().join("leases/test").join(node.pod_ip(&pod).await);
        let look = async |_| {
            assert_eq!(node.status(&last).await.state(), ContainerState::ContainerExited);
            assert_eq!(node.pod_status(&pod).await.id, pod);
            assert!(lease.exists(), "CNI's DEL has come first");
        };
        plugin.hold("StopPodSandbox").during(node.try_stop_pod(&pod), look).await.unwrap();
        assert!(!lease.exists());
        node.delete_pod(&pod).await;
        assert_eq!(
            plugin.take_names(),
            "StopContainer StopPodSandbox RemoveContainer RemovePodSandbox"
        );
    });
}

#[test]
fn plugins_are_called_by_their_digits_and_see_one_event_at_a_time() {
    story(async |node| {
        let (order, is_busy) = (Arc::new(Mutex::new(Vec::new())), Arc::new(AtomicBool::new(false)));
        let mut plugins = Vec::new();
        for name in ["30-a", "09-c", "10-b"] {
            let (plugin, order, is_busy) = (join(name).await, order.clone(), is_busy.clone());
            plugin.on("CreateContainer", move |_| {
                if is_busy.swap(true, Ordering::SeqCst) {
                    return Reply::Error("another call is in flight");
                }
                order.lock().unwrap().push(name);
                // A slow plugin, so that calls which could overlap do.
                std::thread::sleep(std::time::Duration::from_millis(10));
                is_busy.store(false, Ordering::SeqCst);
                Reply::Usual
            });
            plugins.push(plugin);
        }
        join_all(["a", "b", "c", "d"].map(async |name| {
            node.try_create(&node.run_pod(host_pod(name)).await, sleeper("a")).await.unwrap()
        }))
        .await;
        assert_eq!(*order.lock().unwrap(), ["09-c", "10-b", "30-a"].repeat(4));
    });
}

#[test]
fn a_refused_pod_or_container_leaves_nothing_and_can_be_tried_again() {
    story(async |node| {
        let (first, later) = (join("10-first").await, join("20-later").await);
        let before = davit_tests::leaks::Census::take();
        first.reply("RunPodSandbox", Reply::Error("not today"));
        assert_names(node.try_run_pod(pod("web")).await, &["10-first", "not today"]);
        assert_eq!(first.take_names(), "RunPodSandbox StopPodSandbox RemovePodSandbox");
        assert_eq!(later.take_names(), "StopPodSandbox RemovePodSandbox");
        assert_eq!((node.pods(Default::default()).await, node.pod_files()), (vec![], vec![]));
        before.assert_nothing_added().await;

        first.reply("RunPodSandbox", Reply::Usual);
        let pod = node.run_pod(pod("web")).await;
        let (before, files) = (davit_tests::leaks::Census::take(), node.pod_files());
        for (method, heard, heard_later) in [
            ("CreateContainer", "RunPodSandbox CreateContainer", "RunPodSandbox"),
            (
                "ValidateContainerAdjustment",
                "CreateContainer ValidateContainerAdjustment",
                "CreateContainer",
            ),
        ] {
            first.reply(method, Reply::Error("not today"));
            assert_names(node.try_create(&pod, sleeper("a")).await, &["10-first", "not today"]);
            assert_eq!(first.take_names(), format!("{heard} StopContainer RemoveContainer"));
            // Validators are asked side by side, so the later one may or may not have been.
            let names = later.take_names().replace(" ValidateContainerAdjustment", "");
            assert_eq!(names, format!("{heard_later} StopContainer RemoveContainer"));
            assert_eq!(node.containers(Default::default()).await, []);
            assert_eq!(node.pod_files(), files);
            before.assert_nothing_added().await;
            first.reply(method, Reply::Usual);
        }
        assert_eq!(node.output(&pod, container("a", "echo ran")).await, "ran\n");
    });
}

#[test]
fn a_refused_update_changes_nothing_and_skips_the_later_plugins() {
    story(async |node| {
        let pod = node.run_pod(host_pod("web")).await;
        let id = node.launch(&pod, sleeper("a")).await;
        let (first, later) = (join("10-first").await, join("20-later").await);
        first.reply("UpdateContainer", Reply::Error("not today"));
        first.reply("UpdatePodSandbox", Reply::Error("not today"));
        assert_names(try_update(node, &id, depth(5)).await, &["10-first", "not today"]);
        assert_names(try_update_pod(node, &pod).await, &["10-first", "not today"]);
        assert_eq!(node.sh(&id, "cat /sys/fs/cgroup/cgroup.max.depth").await, "max\n");
        assert_eq!(first.take_names(), "UpdateContainer UpdatePodSandbox");
        assert_eq!(later.take_names(), "");
    });
}

#[test]
fn an_error_at_any_other_event_is_only_logged() {
    story(async |node| {
        let (first, later) = (join("10-first").await, join("20-later").await);
        let is_news =
            |name: &&str| ["Post", "Stop", "Remove"].iter().any(|kind| name.starts_with(kind));
        let news: Vec<_> = LIFE.split(' ').filter(is_news).collect();
        news.iter().for_each(|method| first.reply(method, Reply::Error("not today")));
        live(node).await;
        assert_eq!([first.take_names(), later.take_names()], [LIFE; 2]);
        // The log may hold back a message that repeats.
        logged(&["10-first", "PostCreateContainer", "not today"]).await;
    });
}
