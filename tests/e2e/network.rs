use davit_tests::node::{bridge, script_plugin, set_network};

use crate::prelude::*;

fn server() -> cri::ContainerConfig {
    container(
        "server",
        "hostname >/tmp/index.html; httpd -p 80 -h /tmp; echo listening; exec sleep 1000",
    )
}

async fn network_ready(node: &Node) -> cri::RuntimeCondition {
    let status = node
        .runtime()
        .status(cri::StatusRequest::default())
        .await
        .unwrap()
        .into_inner()
        .status
        .unwrap();
    status.conditions.into_iter().find(|condition| condition.r#type == "NetworkReady").unwrap()
}

fn calls() -> String {
    std::fs::read_to_string(scratch().join("calls")).unwrap_or_default()
}

#[test]
fn pods_reach_each_other_and_a_host_port_reaches_a_pod() {
    story(async |node| {
        set_network(
            &json!([bridge(), {"type": "portmap", "capabilities": {"portMappings": true}}]),
        );
        let mapping =
            cri::PortMapping { container_port: 80, host_port: 8080, ..Default::default() };
        let web =
            node.run_pod(pod("web").with(|config| config.port_mappings = vec![mapping])).await;
        node.wait_for_log(&node.launch(&web, server()).await, "listening").await;
        let fetch = format!("wget -qO- {}", node.pod_ip(&web).await);
        assert_eq!(
            node.output(&node.run_pod(pod("client")).await, container("a", &fetch)).await,
            "web\n"
        );
        assert_eq!(node.output(&web, container("a", "wget -qO- 127.0.0.1")).await, "web\n");
        assert_eq!(shell("busybox wget -qO- 10.88.0.1:8080"), "web\n");
        node.delete_pod(&web).await;
        assert!(!shell("iptables -t nat -S").contains("8080"));
    });
}

#[test]
fn a_dual_stack_pod_reports_ipv4_first() {
    story(async |node| {
        let mut plugin = bridge();
        plugin["ipam"]["ranges"] = json!([[{"subnet": "fd00::/64"}], [{"subnet": "10.88.0.0/16"}]]);
        set_network(&json!([plugin]));
        let network = node.pod_status(&node.run_pod(pod("web")).await).await.network.unwrap();
        assert_eq!((&*network.ip, &*network.additional_ips[0].ip), ("10.88.0.2", "fd00::2"));
    });
}

#[test]
fn until_a_network_is_configured_only_host_pods_start() {
    story(async |node| {
        std::fs::remove_dir_all(scratch().join("net.d")).unwrap();
        let condition = network_ready(node).await;
        assert!(
            !condition.status
                && condition.reason == "NetworkPluginNotReady"
                && condition.message.contains("net.d")
        );
        assert_refused(node.try_run_pod(pod("web")).await, Code::FailedPrecondition, "net.d");
        let host = node.run_pod(host_pod("agent")).await;
        assert_eq!(node.pod_ip(&host).await, "");
        assert_eq!(
            node.output(&host, container("a", "readlink /proc/self/ns/net; hostname")).await,
            shell("readlink /proc/self/ns/net; uname -n")
        );

        set_network(&json!([{"type": "absent"}]));
        assert_refused(node.try_run_pod(pod("web")).await, Code::Unknown, "absent");
        assert_eq!(node.pods(Default::default()).await.len(), 1);
        set_network(&json!([bridge()]));
        assert!(network_ready(node).await.status);
        node.run_pod(pod("web")).await;
    });
}

#[test]
fn a_failed_add_gives_its_address_back() {
    story(async |node| {
        let failing = script_plugin(
            "failing",
            r#"[ $CNI_COMMAND = DEL ] || { echo '{"code":11,"msg":"no backend"}'; exit 1; }"#,
        );
        set_network(&json!([bridge(), failing]));
        assert_refused(node.try_run_pod(pod("web")).await, Code::Unknown, "no backend");
        assert!(node.pods(Default::default()).await.is_empty());
    });
}

#[test]
fn a_pod_stays_listed_until_del_succeeds_with_the_configuration_it_was_added_by() {
    story(async |node| {
        set_network(&json!([bridge(), script_plugin("moody", "[ ! -e down ] || exit 1")]));
        let id = node.run_pod(pod("web")).await;
        std::fs::remove_dir_all(scratch().join("net.d")).unwrap();
        std::fs::write(scratch().join("down"), "").unwrap();
        assert_refused(node.try_remove_pod(&id).await, Code::Unknown, "moody");
        node.restart().await;
        assert_eq!(node.pod_status(&id).await.state(), PodSandboxState::SandboxNotready);
        std::fs::remove_file(scratch().join("down")).unwrap();
    });
}

#[test]
fn pods_stop_and_free_their_addresses_after_a_chained_plugin_has_gone_or_forgotten_them() {
    story(async |node| {
        let forgetful =
            r#"[ $CNI_COMMAND = ADD ] || { echo '{"code":4,"msg":"pod not found"}'; exit 1; }"#;
        let forgetful = script_plugin("forgetful", forgetful);
        set_network(&json!([bridge(), forgetful, script_plugin("mesh", "")]));
        let id = node.run_pod(pod("web")).await;
        let leases = format!("grep -rl {id} {} || true", bridge()["ipam"]["dataDir"]);
        assert_ne!(shell(&leases), "");

        set_network(&json!([bridge(), forgetful]));
        std::fs::remove_file(scratch().join("plugins/mesh")).unwrap();
        node.delete_pod(&id).await;
        assert_eq!(shell(&leases), "");
    });
}

#[test]
fn what_the_directory_of_namespaces_already_holds_stays_in_sight() {
    story(async |node| {
        shell("mkdir /run/netns; touch /run/netns/other; unshare --net=/run/netns/other true");
        let id = node.run_pod(pod("web")).await;
        shell(&format!("ip netns exec other true; ip netns exec davit-{id} true"));
        shell("umount /run/netns/other; rm /run/netns/other");
    });
}

#[test]
fn an_agent_that_mounts_only_var_run_netns_can_open_what_plugins_are_told() {
    story(async |node| {
        set_network(&json!([bridge(), script_plugin("mesh", "printf %s $CNI_NETNS >calls")]));
        std::fs::create_dir("/var/run/netns").unwrap();
        let mount = cri::Mount {
            container_path: "/var/run/netns".into(),
            host_path: "/var/run/netns".into(),
            propagation: cri::MountPropagation::PropagationHostToContainer.into(),
            ..Default::default()
        };
        let agent = sleeper("agent").with(|config| config.mounts = vec![mount]);
        let agent = node.launch(&node.run_pod(host_pod("agent")).await, agent).await;

        let web = node.run_pod(pod("web")).await;
        assert!(calls().starts_with("/var/run/netns/"), "{}", calls());
        assert_eq!(
            node.sh(&agent, &format!("stat -Lc %i /dev/stdin <{}", calls())).await,
            node.output(&web, container("a", "stat -Lc %i /proc/self/ns/net")).await
        );
    });
}

#[test]
fn cnis_cache_holds_a_pods_result_for_as_long_as_it_is_attached() {
    story(async |node| {
        let id = node.run_pod(pod("web")).await;
        let path = format!("/var/lib/cni/results/test-{id}-eth0");
        let entry: serde_json::Value = std::fs::read_to_string(&path).unwrap().parse().unwrap();
        assert_eq!((&entry["kind"], &entry["containerId"]), (&json!("cniCacheV1"), &json!(id)));
        assert_eq!(entry["result"]["ips"][0]["address"], "10.88.0.2/16");
        assert!(entry["cniArgs"].as_array().unwrap().contains(&json!(["K8S_POD_NAME", "web"])));
        assert!(Path::new(entry["netns"].as_str().unwrap()).exists());
        node.restart().await;
        node.delete_pod(&id).await;
        assert!(!Path::new(&path).exists());
    });
}

#[test]
fn a_retry_joins_a_slow_start_which_delays_nothing_else() {
    story(async |node| {
        set_network(&json!([script_plugin(
            "slow",
            "echo $CNI_COMMAND >>calls; until [ -e go ]; do sleep 0.01; done"
        )]));
        tokio::select! {
            id = node.try_run_pod(pod("web")) => panic!("{id:?}"),
            () = until("the plugin", async || !calls().is_empty()) => {}
        }
        let (retry, ()) = tokio::join!(biased; node.try_run_pod(pod("web")), async {
            node.launch(&node.run_pod(host_pod("other")).await, sleeper("a")).await;
            assert_eq!(node.pods(Default::default()).await.len(), 1);
            std::fs::write(scratch().join("go"), "").unwrap();
        });
        assert_eq!((&*node.pod_ip(&retry.unwrap()).await, &*calls()), ("10.88.0.250", "ADD\n"));
    });
}

#[test]
fn a_start_cut_short_by_a_crash_is_undone() {
    story(async |node| {
        let script =
            "echo $CNI_COMMAND >>calls; until [ -e go ]; do sleep 0.01; done; echo done >>calls";
        set_network(&json!([bridge(), script_plugin("slow", script)]));
        let sharing = pod("web").with(|config| config.namespaces().set_pid(NamespaceMode::Pod));
        tokio::select! {
            id = node.try_run_pod(sharing) => panic!("{id:?}"),
            () = until("the plugin", async || !calls().is_empty()) => {}
        }
        node.crash();
        node.restart().await;
        // A whole pod's life, in which a DEL that did not wait for the orphaned ADD would have begun.
        node.delete_pod(&node.run_pod(host_pod("other")).await).await;
        std::fs::write(scratch().join("go"), "").unwrap();
        until("the rollback", async || node.pod_files().is_empty()).await;
        assert_eq!(calls(), "ADD\ndone\nDEL\ndone\n");
    });
}

#[test]
fn a_cni_1_1_plugin_is_asked_for_status_given_its_capabilities_and_told_what_to_keep() {
    story(async |node| {
        let script = r#"cat >$CNI_COMMAND.new; mv $CNI_COMMAND.new $CNI_COMMAND; [ ! -e down ] || { echo '{"code":50,"msg":"agent is down"}'; exit 1; }"#;
        let mut plugin = script_plugin("recorder", script);
        plugin["capabilities"] = json!({"bandwidth": true});
        let list = json!({"cniVersion": "1.1.0", "name": "test", "plugins": [plugin]});
        std::fs::write(scratch().join("net.d/10-test.conflist"), list.to_string()).unwrap();
        let input = |verb| {
            std::fs::read_to_string(scratch().join(verb)).ok()?.parse::<serde_json::Value>().ok()
        };

        std::fs::write(scratch().join("down"), "").unwrap();
        assert!(network_ready(node).await.message.contains("agent is down"));
        std::fs::remove_file(scratch().join("down")).unwrap();
        let limited = pod("web").with(|config| {
            config.annotations = [("kubernetes.io/ingress-bandwidth".into(), "2M".into())].into()
        });
        let id = node.run_pod(limited).await;
        assert_eq!(input("ADD").unwrap()["runtimeConfig"]["bandwidth"]["IngressRate"], 2_000_000);
        node.restart().await;
        assert_eq!(
            eventually("GC", async || input("GC")).await["cni.dev/valid-attachments"][0]["containerID"],
            id
        );
    });
}
