//! The socket, and how a plugin comes to know the node.

use std::collections::BTreeSet;
use std::process::Command;

use davit_tests::nri::Call;
use futures_util::future::join_all;

use super::*;

fn ids(snapshot: &nri::SynchronizeRequest) -> Vec<String> {
    let pods = snapshot.pods.iter().map(|pod| pod.id.clone());
    sorted(pods.chain(snapshot.containers.iter().map(|container| container.id.clone())))
}

fn sorted(ids: impl IntoIterator<Item = String>) -> Vec<String> {
    let mut ids = Vec::from_iter(ids);
    ids.sort();
    ids
}

fn ballast(kibibytes: usize) -> std::collections::BTreeMap<String, String> {
    [("ballast".into(), "b".repeat(kibibytes << 10))].into()
}

/// The names of the Unix sockets on which the daemon listens, but for its usual two.
fn further_sockets(node: &Node) -> String {
    let ours = format!("ss -Hlxp | grep pid={},", node.daemon_pid());
    shell(&format!("{ours} | grep -o '[^/]*[.]sock' | sed '/^davit/d; /^containerd/d'"))
}

#[test]
fn a_plugin_is_configured_and_told_of_all_but_the_exited_containers_whoever_restarts() {
    story(async |node| {
        let (pod, stopped) =
            (node.run_pod(pod("web")).await, node.run_pod(host_pod("stopped")).await);
        node.try_stop_pod(&stopped).await.unwrap();
        let running = node.launch(&pod, sleeper("running")).await;
        let created = node.try_create(&pod, sleeper("created")).await.unwrap();
        node.try_stop(&node.launch(&pod, sleeper("exited")).await, 0).await.unwrap();

        let plugin = join("10-a").await;
        let told: nri::ConfigureRequest = plugin.heard("Configure").await.request();
        assert_eq!((&*told.runtime_name, &*told.config), ("davit", ""));
        assert!(
            told.nri_version.starts_with("v0.12.") && !told.runtime_version.is_empty(),
            "{told:?}"
        );
        assert_eq!([told.registration_timeout, told.request_timeout], [120_000; 2]);
        let first = plugin.snapshot().await;
        assert_eq!(ids(&first), sorted([&pod, &stopped, &running, &created].map(String::clone)));
        let told = first.containers.iter().find(|one| one.id == running).unwrap();
        assert_eq!(told.state(), nri::ContainerState::ContainerRunning);
        assert_eq!((told.pid as i32, &*told.args[0]), (node.pid(&running).await, "sh"));
        assert_eq!(plugin.take_names(), "");

        let in_order = |mut snapshot: nri::SynchronizeRequest| {
            snapshot.pods.sort_by_key(|pod| pod.id.clone());
            snapshot.containers.sort_by_key(|container| container.id.clone());
            snapshot
        };
        drop(plugin);
        let plugin = join("10-a").await;
        assert_eq!(in_order(plugin.snapshot().await), in_order(first.clone()));

        // A DaemonSet's mount holds on to the directory.
        let directory = || shell(&format!("stat -c %i $(dirname {SOCKET})"));
        let before = directory();
        node.restart().await;
        plugin.ended().await;
        let plugin = join("10-a").await;
        assert_eq!((in_order(plugin.snapshot().await), directory()), (in_order(first), before));
        node.delete_pod(&stopped).await;
        assert_eq!(plugin.take_names(), "RemovePodSandbox");
        node.try_stop(&running, 0).await.unwrap();
        assert_eq!(plugin.take_names(), "StopContainer");
    });
}

#[test]
fn a_list_beyond_one_message_comes_in_parts() {
    story(async |node| {
        let mut all = Vec::new();
        for name in ["a", "b", "c"] {
            let pod =
                node.run_pod(host_pod(name).with(|config| config.labels = ballast(800))).await;
            let config = sleeper("a").with(|config| config.labels = ballast(800));
            all.extend([node.try_create(&pod, config).await.unwrap(), pod]);
        }
        let plugin = join("10-a").await;
        let snapshot = plugin.snapshot().await;
        assert_eq!(ids(&snapshot), sorted(all));
        assert!(snapshot.containers.iter().all(|one| one.labels["ballast"].len() == 800 << 10));
        assert!(plugin.calls("Synchronize").len() > 1);

        // One that does not answer with `more` has taken the first part for the whole.
        let hasty = Plugin::named("20-hasty");
        hasty.reply("Synchronize", Reply::with(nri::SynchronizeResponse::default()));
        hasty.register(connect(SOCKET)).await.unwrap();
        hasty.ended().await;
        assert_eq!(hasty.calls("Synchronize").len(), 1);
    });
}

#[test]
fn what_is_too_large_to_tell_is_refused_or_told_by_its_names_alone() {
    story(async |node| {
        let large_pod = |name, size| host_pod(name).with(|config| config.labels = ballast(size));
        let large = |name, size| sleeper(name).with(|config| config.labels = ballast(size));
        let earlier = node.run_pod(large_pod("earlier", 2500)).await;
        let pod = node.run_pod(host_pod("web")).await;
        let id = node.try_create(&pod, large("earlier", 2500)).await.unwrap();

        let plugin = join("10-a").await;
        let snapshot = plugin.snapshot().await;
        let told = &snapshot.containers[0];
        assert_eq!([&told.id, &told.pod_sandbox_id, &told.name], [&id, &pod, "earlier"]);
        assert_eq!(
            (told.state(), told.labels.contains_key("ballast")),
            (nri::ContainerState::ContainerCreated, false)
        );
        let told = snapshot.pods.iter().find(|pod| pod.id == earlier).unwrap();
        assert_eq!((&*told.name, told.labels.contains_key("ballast")), ("earlier", false));

        assert_names(node.try_create(&pod, large("later", 1800)).await, &["NRI"]);
        assert_names(node.try_run_pod(large_pod("later", 1800)).await, &["NRI"]);
        assert_names(node.try_start(&id).await, &["NRI"]);
        node.try_remove(&id).await.unwrap();
        assert_eq!(plugin.heard("RemoveContainer").await.container().id, id);
    });
}

#[test]
fn plugins_that_join_amid_creations_learn_of_each_pod_and_container_once() {
    story(async |node| {
        let made = std::cell::RefCell::new(Vec::new());
        let make = join_all(["a", "b", "c", "d"].map(async |name| {
            for round in 0..3 {
                let pod = node.run_pod(host_pod(&format!("{name}{round}"))).await;
                made.borrow_mut().push(pod.clone());
                let id = node.try_create(&pod, sleeper("a")).await.unwrap();
                made.borrow_mut().push(id);
            }
        }));
        let arrive = join_all((0..12).map(async |step| {
            until("progress", async || made.borrow().len() >= step * 2).await;
            join(&format!("{step:02}-late")).await
        }));
        let mut sizes = BTreeSet::new();
        for plugin in tokio::join!(make, arrive).1 {
            let listed = ids(&plugin.snapshot().await);
            sizes.insert(listed.len());
            let pods = plugin.calls("RunPodSandbox").into_iter().map(|call| call.pod().id);
            let containers =
                plugin.calls("CreateContainer").into_iter().map(|call| call.container().id);
            assert_eq!(
                sorted(listed.into_iter().chain(pods).chain(containers)),
                sorted(made.borrow().clone())
            );
        }
        assert!(sizes.len() > 1, "all joined at the same point");
    });
}

#[test]
fn a_container_that_is_created_while_a_plugin_reads_its_list_is_announced() {
    story(async |node| {
        let (pod, plugin) = (node.run_pod(host_pod("web")).await, Plugin::named("10-slow"));
        let hold = plugin.hold("Synchronize");
        plugin.register(connect(SOCKET)).await.unwrap();
        hold.reached().await;
        let release = async {
            let trace = || davit_tests::operator::operator("davit trace web");
            until("the creation", async || trace().contains("\na: ")).await;
            drop(hold);
        };
        let id = tokio::join!(node.try_create(&pod, sleeper("a")), release).0.unwrap();
        let announced = plugin.calls("CreateContainer");
        assert_eq!(
            announced.iter().map(Call::container).map(|one| one.id).collect::<Vec<_>>(),
            [id]
        );
    });
}

#[test]
fn a_plugin_with_a_bad_name_or_unknown_events_is_refused() {
    story(async |node| {
        let longest = format!("10-A_.+-9{}", "n".repeat(122));
        for name in ["1-a", "100-a", "ab-a", "10-", "10-a/b", "10-a b", &format!("{longest}n")] {
            let plugin = Plugin::named(name);
            plugin.register(connect(SOCKET)).await.expect_err(name);
            assert!(plugin.calls("Configure").is_empty(), "{name}");
        }
        for reply in [Reply::with(nri::ConfigureResponse { events: 1 << 14 }), Reply::Error("no")] {
            let plugin = Plugin::named("10-a");
            plugin.reply("Configure", reply);
            plugin.register(connect(SOCKET)).await.unwrap();
            plugin.ended().await;
            assert!(plugin.calls("Synchronize").is_empty());
        }
        // A DaemonSet that is being replaced has two of a name.
        let twins = [join(&longest).await, join(&longest).await];
        node.run_pod(host_pod("web")).await;
        assert_eq!(twins.map(|plugin| plugin.take_names()), ["RunPodSandbox"; 2]);
    });
}

#[test]
fn only_root_can_reach_the_socket_and_none_turns_it_off() {
    story(async |node| {
        assert_eq!(further_sockets(node), "nri.sock\n");
        let access = || shell(&format!("stat -c %a:%u $(dirname {SOCKET}) {SOCKET}"));
        assert_eq!(access(), "700:0\n600:0\n");

        // The kubelet makes a missing hostPath with this mode.
        node.crash();
        shell(&format!("chmod 755 $(dirname {SOCKET})"));
        node.restart().await;
        assert!(access().ends_with("\n600:0\n"), "{}", access());

        // The second is a daemon on directories of its own, which must not take the node's socket.
        for settings in ["nri_socket = 'none'", ""] {
            node.settings = settings.into();
            node.restart().await;
            assert_eq!(further_sockets(node), "");
        }
    });
}

#[test]
fn a_socket_at_which_another_runtime_listens_is_left_alone() {
    story(async |node| {
        node.crash();
        std::fs::remove_file(SOCKET).unwrap();
        let _other = std::os::unix::net::UnixListener::bind(SOCKET).unwrap();
        let inode = || shell(&format!("stat -c %i {SOCKET}"));
        let before = inode();
        node.restart().await;
        logged(&["WARN", SOCKET]).await;
        assert_eq!(
            node.output(&node.run_pod(host_pod("web")).await, container("a", "echo ran")).await,
            "ran\n"
        );
        process::signal(node.daemon_pid(), Signal::TERM);
        node.daemon.as_mut().unwrap().0.wait().unwrap();
        assert_eq!(inode(), before);
        node.restart().await;
    });
}

#[test]
fn a_daemon_on_the_default_directories_serves_the_usual_socket_and_plugins() {
    davit_tests::isolation::test(Host::usual(), async || {
        // The machine's own directories are neither read nor written.
        shell(
            "cd $SCRATCH; mkdir lib; mount --bind lib /var/lib
            for dir in opt etc; do
                mkdir $dir $dir.work
                mount -t overlay $dir -o lowerdir=/$dir,upperdir=$dir,workdir=$dir.work /$dir
                mkdir -p /$dir/nri; mount -t tmpfs nri /$dir/nri
            done
            mkdir -p /opt/nri/plugins /etc/nri/conf.d /etc/davit; mount -t tmpfs davit /etc/davit",
        );
        installed::install("/opt/nri/plugins/20-usual");
        let mut command = Command::new(davit_tests::program("davit"));
        command.args(["serve", "--cni-conf-dir", "/run/net.d"]);
        let (daemon, _) = node::launch_at(command, node::SOCKET).await;

        let plugin = Plugin::named("10-a");
        plugin.register(connect("/var/run/nri/nri.sock")).await.unwrap();
        let told: nri::ConfigureRequest = plugin.heard("Configure").await.request();
        assert_eq!((told.registration_timeout, told.request_timeout), (5000, 2000));
        until("the installed plugin", async || installed::pid_of("20-usual").is_some()).await;
        drop(daemon);
        shell("umount --lazy /opt /etc /var/lib");
    });
}
