use crate::prelude::*;

#[test]
fn a_pod_goes_from_ready_to_gone_and_every_step_can_be_repeated() {
    story(async |node| {
        let config = pod("web").with(|config| {
            config.labels.insert("app".into(), "web".into());
            config.annotations.insert("note".into(), "a\nb".into());
        });
        let id = node.run_pod(config.clone()).await;
        let status = node.pod_status(&id[..12]).await;
        assert_eq!(
            (status.state(), &status.id, id.len()),
            (PodSandboxState::SandboxReady, &id, 64)
        );
        assert_eq!(
            (&status.metadata, &status.labels, &status.annotations),
            (&config.metadata, &config.labels, &config.annotations)
        );
        assert_eq!(
            status.linux.unwrap().namespaces.unwrap().options.unwrap(),
            *config.clone().namespaces()
        );
        let (running, created) = (
            node.launch(&id, sleeper("a")).await,
            node.try_create(&id, sleeper("b")).await.unwrap(),
        );

        for _ in 0..2 {
            node.try_stop_pod(&id).await.unwrap();
            assert_eq!(
                (node.pod_status(&id).await.state(), &*node.pod_ip(&id).await),
                (PodSandboxState::SandboxNotready, "")
            );
        }
        assert_eq!(node.status(&running).await.exit_code, 137);
        assert_refused(
            node.try_start(&created).await,
            Code::FailedPrecondition,
            "cannot be started",
        );
        assert_refused(
            node.try_create(&id, sleeper("c")).await,
            Code::FailedPrecondition,
            "not ready",
        );
        for _ in 0..2 {
            node.delete_pod(&id).await;
        }
        assert_refused(node.try_pod_status(&id).await, Code::NotFound, &id);
        assert_refused(node.try_status(&running).await, Code::NotFound, &running);
    });
}

#[test]
fn a_name_is_taken_until_its_pod_is_removed() {
    story(async |node| {
        let first = node.run_pod(host_pod("web")).await;
        assert_refused(node.try_run_pod(host_pod("web")).await, Code::AlreadyExists, &first);
        node.run_pod(host_pod("web").with(|config| config.metadata.as_mut().unwrap().attempt = 1))
            .await;
        node.delete_pod(&first).await;
        node.run_pod(host_pod("web")).await;
    });
}

#[test]
fn filters_are_all_applied() {
    story(async |node| {
        let labelled = |name, tier: &str| {
            host_pod(name).with(|config| config.labels = [("tier".into(), tier.into())].into())
        };
        let [a, b, c] = [
            node.run_pod(labelled("a", "web")).await,
            node.run_pod(labelled("b", "web")).await,
            node.run_pod(labelled("c", "db")).await,
        ];
        node.try_stop_pod(&b).await.unwrap();
        let ids = async |filter| {
            node.pods(filter).await.into_iter().map(|pod| pod.id).collect::<Vec<_>>()
        };
        let web = cri::PodSandboxFilter {
            label_selector: labelled("", "web").labels,
            ..Default::default()
        };
        let ready = Some(cri::PodSandboxStateValue { state: PodSandboxState::SandboxReady.into() });
        assert_eq!(ids(web.clone()).await.len(), 2);
        assert_eq!(ids(cri::PodSandboxFilter { state: ready, ..web.clone() }).await, [&*a]);
        assert_eq!(
            ids(cri::PodSandboxFilter { id: c[..20].into(), ..Default::default() }).await,
            [&*c]
        );
        assert!(ids(cri::PodSandboxFilter { id: c.clone(), ..web }).await.is_empty());

        let (running, created) =
            (node.launch(&a, sleeper("x")).await, node.try_create(&a, sleeper("y")).await.unwrap());
        node.launch(&c, sleeper("x")).await;
        let ids = async |filter| {
            node.containers(filter)
                .await
                .into_iter()
                .map(|container| container.id)
                .collect::<Vec<_>>()
        };
        let in_a = cri::ContainerFilter { pod_sandbox_id: a[..20].into(), ..Default::default() };
        let state =
            Some(cri::ContainerStateValue { state: ContainerState::ContainerRunning.into() });
        assert_eq!(ids(cri::ContainerFilter { state, ..in_a.clone() }).await, [running]);
        assert_eq!(ids(cri::ContainerFilter { id: created[..9].into(), ..in_a }).await, [created]);
        assert!(
            ids(cri::ContainerFilter { pod_sandbox_id: "f00".repeat(9), ..Default::default() })
                .await
                .is_empty()
        );
    });
}

#[test]
fn containers_share_the_pods_names_files_and_memory() {
    story(async |node| {
        let strings = |words: &[&str]| words.iter().map(ToString::to_string).collect();
        let dns = cri::DnsConfig {
            servers: strings(&["10.0.0.10", "10.0.0.11"]),
            searches: strings(&["a.test", "b.test"]),
            options: strings(&["ndots:5"]),
        };
        let (web, other) = (
            node.run_pod(pod("web").with(|config| config.dns_config = Some(dns))).await,
            node.run_pod(pod("other")).await,
        );
        node.output(&web, container("writer", "echo shared >/dev/shm/file")).await;
        let seen = node
            .output(
                &web,
                container("reader", "hostname; cat /etc/hostname /dev/shm/file /etc/resolv.conf"),
            )
            .await;
        assert_eq!(
            seen,
            "web\nweb\nshared\nsearch a.test b.test\nnameserver 10.0.0.10\nnameserver 10.0.0.11\noptions ndots:5\n"
        );
        let seen = node
            .output(
                &other,
                container("reader", "ls /dev/shm; cat /etc/hosts /etc/resolv.conf | md5sum"),
            )
            .await;
        assert_eq!(seen, shell("cat /etc/hosts /etc/resolv.conf | md5sum"));
    });
}

#[test]
fn a_pod_is_one_shim_with_no_pause_process() {
    story(async |node| {
        let before = process::all().len();
        let id = node.run_pod(pod("web")).await;
        assert_eq!(process::all().len(), before + 1);
        for name in ["a", "b"] {
            let container = node.launch(&id, sleeper(name)).await;
            let shim =
                process::find(process::find(node.pid(&container).await).unwrap().parent).unwrap();
            assert_eq!((&*shim.name, shim.parent), ("davit-shim", node.daemon_pid()));
            assert!(shell(&format!("grep ^0 /proc/{}/cgroup", shim.pid)).contains(&id));
            assert!(
                shell(&format!("grep ^0 /proc/{}/cgroup", node.pid(&container).await))
                    .contains(&container)
            );
        }
        assert_eq!(process::all().len(), before + 3);
    });
}

#[test]
fn a_running_pod_adds_only_its_network_and_its_shared_memory_to_the_hosts_mounts() {
    story(async |node| {
        let id = node.run_pod(pod("web")).await;
        let app = node.launch(&id, sleeper("app")).await;
        let mounts = || {
            let points = davit_linux::mount::table().unwrap().into_iter().map(|mount| mount.point);
            Vec::from_iter(points.filter(|point| point.contains(&id) || point.contains(&app)))
        };
        until("the root to leave the table", async || mounts().len() == 2).await;
        assert!(mounts().contains(&format!("/run/netns/davit-{id}")));
        assert!(mounts().contains(&format!("/run/davit/pods/{id}/shm")));
    });
}

#[test]
fn the_pods_namespaces_outlast_its_containers_and_the_daemon_and_reach_no_container_as_descriptors()
{
    story(async |node| {
        let id = node.run_pod(pod("web")).await;
        let script = "readlink /proc/self/ns/ipc; readlink /proc/self/ns/uts; hostname";
        let first = node.output(&id, container("a", script)).await;
        assert!(first.ends_with("web\n") && !first.contains(&shell("readlink /proc/self/ns/ipc")));
        let shim = node.pod_details(&id).await["pid"].to_string();
        let namespaces = |of: &str| shell(&format!("cd /proc/{of}/ns; readlink ipc uts"));
        assert_eq!(namespaces(&shim), namespaces("self"), "the shim must stay in the host's");
        node.restart().await;
        assert_eq!(node.output(&id, container("b", script)).await, first);
        let open = node.output(&id, container("c", "ls -l /proc/1/fd; true")).await;
        assert!(!open.contains("ipc:") && !open.contains("uts:"), "{open}");
    });
}

#[test]
fn a_shared_pid_namespace_has_a_reaper_that_shows_nothing_of_the_host() {
    story(async |node| {
        let id = node
            .run_pod(pod("web").with(|config| config.namespaces().set_pid(NamespaceMode::Pod)))
            .await;
        let sharing = |config: cri::ContainerConfig| {
            config.with(|config| config.namespaces().set_pid(NamespaceMode::Pod))
        };
        let a = node.launch(&id, debugger("a")).await;
        node.sh(&a, "until pidof sleep; do :; done").await;
        assert_eq!(
            node.output(&id, sharing(container("b", "pidof sleep | wc -w; (sleep 999 &)"))).await,
            "1\n"
        );
        // The orphan died with its container, and was reaped.
        until("the orphan to go", async || {
            node.sh(&a, "ps -o comm | grep -c -e sleep -e '^sh$'").await == "2\n"
        })
        .await;

        let seen = node.sh(&a, "cat /proc/1/comm /proc/1/environ; ls -A /proc/1/root/ /proc/1/cwd/ | grep -v : | xargs; readlink /proc/1/fd/* | cut -d: -f1; grep CapPrm /proc/1/status").await;
        assert_eq!(seen, "davit-reaper\n\npipe\nCapPrm:\t0000000000000000\n");
        assert_ne!(
            node.try_exec(&a, &["sh", "-c", "echo >/proc/1/exe"], 0).await.unwrap().exit_code,
            0
        );
    });
}

#[test]
fn sysctls_are_the_pods_own() {
    story(async |node| {
        let with = |config: cri::PodSandboxConfig, key: &str| {
            config.with(|config| {
                config.linux.as_mut().unwrap().sysctls = [(key.into(), "77".into())].into()
            })
        };
        let id = node.run_pod(with(pod("web"), "net.ipv4.ip_default_ttl")).await;
        assert_eq!(
            node.output(
                &id,
                container(
                    "a",
                    "cd /proc/sys/net/ipv4; cat ip_default_ttl ip_unprivileged_port_start"
                )
            )
            .await,
            "77\n0\n"
        );
        assert_refused(
            node.try_run_pod(with(host_pod("a"), "net.ipv4.ip_default_ttl")).await,
            Code::Unknown,
            "host's network namespace",
        );
        assert_refused(
            node.try_run_pod(with(pod("b"), "kernel.core_pattern")).await,
            Code::Unknown,
            "kernel.core_pattern",
        );
        let sharing = pod("c").with(|config| config.namespaces().set_pid(NamespaceMode::Pod));
        assert_refused(
            node.try_run_pod(with(sharing, "net.no_such_thing")).await,
            Code::Unknown,
            "no_such_thing",
        );
        assert_eq!(node.pods(Default::default()).await.len(), 1);
    });
}

#[test]
fn a_bad_request_is_refused_with_its_cause() {
    story(async |node| {
        type Change = fn(&mut cri::PodSandboxConfig);
        let changes: [(Change, &str); 6] = [
            (|config| config.metadata = None, "metadata"),
            (|config| config.hostname = "a\nb".into(), "control character"),
            (
                |config| config.linux.as_mut().unwrap().cgroup_parent = "/a/../..".into(),
                "cgroup path",
            ),
            (|config| config.namespaces().network = 9, "unknown namespace mode"),
            (
                |config| config.namespaces().userns_options = Some(Default::default()),
                "exactly one uid",
            ),
            (
                |config| {
                    config.port_mappings =
                        vec![cri::PortMapping { host_port: 70_000, ..Default::default() }]
                },
                "70000",
            ),
        ];
        for (change, words) in changes {
            assert_refused(
                node.try_run_pod(pod("web").with(change)).await,
                Code::InvalidArgument,
                words,
            );
        }
        assert_refused(
            node.try_run_pod_with(pod("web"), "kata").await,
            Code::InvalidArgument,
            "kata",
        );
        assert!(node.pod_files().is_empty());
        node.run_pod(pod("web")).await;
    });
}

#[test]
fn a_runtime_class_can_name_runc() {
    story(async |node| {
        let id = node.try_run_pod_with(pod("web"), "runc").await.unwrap();
        let container = node.launch(&id, container("a", "echo started; exec sleep 1000")).await;
        assert!(
            Path::new(node::STATE)
                .join("runtimes/runc")
                .join(&container)
                .join("state.json")
                .exists()
        );
        assert_eq!(
            node.sh(&container, "hostname; grep Seccomp: /proc/self/status").await,
            "web\nSeccomp:\t2\n"
        );
        node.wait_for_log(&container, "started").await;
        assert_eq!(node.pod_status(&id).await.runtime_handler, "runc");
    });
}

#[test]
fn many_pods_start_and_stop_side_by_side() {
    story(async |node| {
        let life = async |index: usize| {
            let id = node.run_pod(pod(&format!("pod-{index}"))).await;
            let container = node.launch(&id, sleeper("a")).await;
            assert_eq!(node.sh(&container, "hostname").await, format!("pod-{index}\n"));
            // Whichever of these comes first, none may fail or hang.
            let (stopped, removed, gone, _) = tokio::join!(
                node.try_stop(&container, 0),
                node.try_remove(&container),
                node.try_remove_pod(&id),
                node.try_exec(&container, &["true"], 0)
            );
            stopped.and(removed).and(gone).unwrap();
        };
        futures_util::future::join_all((0..12).map(life)).await;
    });
}
