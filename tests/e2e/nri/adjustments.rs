//! What one plugin can change in a container, as seen from inside, and what it cannot.

use super::*;

fn asking(script: &str, wishes: Value) -> cri::ContainerConfig {
    adjusted(container("a", script), json!({"10-a": wishes}))
}

#[test]
fn a_plugin_sets_up_the_process() {
    story(async |node| {
        let (_plugin, pod) = (join("10-a").await, node.run_pod(host_pod("web")).await);
        let script = "echo $0 $NEW $CHANGED ${GONE-gone} $KEPT
            echo $(ulimit -Sn) $(ulimit -Hn) $(cat /proc/self/oom_score_adj)
            echo $(ionice) $(cut -d' ' -f19,41 /proc/self/stat)
            head -n 1 /proc/self/numa_maps | cut -d' ' -f2
            mkdir /tmp/new 2>&1 | grep -o 'No space.*'";
        let denial =
            json!({"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO", "errnoRet": 28});
        let wishes = json!({
            "args": ["sh", "-c", script, "replaced"],
            "env": ["NEW=a=b", "CHANGED=after", "-GONE"],
            "rlimits": [{"type": "RLIMIT_NOFILE", "soft": 123, "hard": 456}],
            "oomScoreAdj": 777,
            "ioPriority": {"class": "IOPRIO_CLASS_BE", "priority": 6},
            "scheduler": {"policy": "SCHED_BATCH", "nice": 7},
            "memoryPolicy": {"mode": "MPOL_BIND", "nodes": "0", "flag": "MPOL_F_STATIC_NODES"},
            "seccomp": {"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [denial]},
        });
        let variable = |key: &str| cri::KeyValue { key: key.into(), value: "before".into() };
        let config = asking("exit 1", wishes)
            .with(|config| config.envs = ["CHANGED", "GONE", "KEPT"].map(variable).into());
        assert_eq!(
            node.output(&pod, config).await,
            "replaced a=b after gone before\n123 456 777\nbest-effort: prio 6 7 3\nbind=static:0\nNo space left on device\n"
        );
    });
}

#[test]
fn an_exec_gets_the_plugins_variables_and_rlimits_even_after_a_restart() {
    story(async |node| {
        let (_plugin, pod) = (join("10-a").await, node.run_pod(host_pod("web")).await);
        let wishes = json!({"env": ["A=1"], "rlimits": [{"type": "RLIMIT_NOFILE", "soft": 123, "hard": 456}]});
        let id = node
            .try_create(&pod, asking("echo first $A; exec sleep 1000000", wishes))
            .await
            .unwrap();
        node.restart().await;
        node.try_start(&id).await.unwrap();
        node.wait_for_log(&id, "first 1").await;
        assert_eq!(node.sh(&id, "echo $A $(ulimit -Sn)").await, "1 123\n");
    });
}

#[test]
fn a_plugin_adds_replaces_and_removes_mounts() {
    story(async |node| {
        let (_plugin, pod) = (join("10-a").await, node.run_pod(host_pod("web")).await);
        shell(
            "cd $SCRATCH; mkdir -p outer/inner inner old new; for dir in outer inner old new; do echo $dir >$dir/name; done",
        );
        let bind = |name: &str, destination: &str| json!({"destination": destination, "type": "bind", "source": scratch().join(name), "options": ["rbind", "ro"]});
        // The inner one comes first, and would be hidden if they were not sorted.
        let mounts = json!([
            bind("inner", "/outer/inner"),
            bind("outer", "/outer"),
            bind("new", "/replaced"),
            {"destination": "-/removed"},
            {"destination": "/memory", "type": "tmpfs", "source": "tmpfs", "options": ["size=64k"]},
        ]);
        let script = "cat /outer/name /outer/inner/name /replaced/name; grep -cE ' /(replaced|removed) ' /proc/mounts
            touch /outer/new 2>&1 | grep -o Read-only; grep ' /memory ' /proc/mounts | grep -o size=64k";
        let config = asking(script, json!({"mounts": mounts})).with(|config| {
            config.mounts = ["/replaced", "/removed"]
                .map(|inside| volume(scratch().join("old"), inside))
                .into();
        });
        assert_eq!(node.output(&pod, config).await, "outer\ninner\nnew\n1\nRead-only\nsize=64k\n");
    });
}

#[test]
fn a_mount_propagates_if_its_source_can() {
    story(async |node| {
        let (_plugin, pod) = (join("10-a").await, node.run_pod(host_pod("web")).await);
        shell("cd $SCRATCH; mkdir source; mount -t tmpfs source source; mkdir source/later");
        let with = |propagation: &str| {
            let mount = json!({"destination": "/m", "type": "bind", "source": scratch().join("source"), "options": ["rbind", propagation]});
            adjusted(sleeper(propagation), json!({"10-a": {"mounts": [mount]}}))
        };
        let ids =
            [node.launch(&pod, with("rslave")).await, node.launch(&pod, with("rshared")).await];
        shell("cd $SCRATCH/source; mount -t tmpfs later later; echo seen >later/file");
        for id in ids {
            assert_eq!(node.sh(&id, "cat /m/later/file").await, "seen\n");
            node.try_remove(&id).await.unwrap();
        }
        shell("cd $SCRATCH; umount source/later; mount --make-private source");
        for propagation in ["rslave", "rshared"] {
            assert_names(node.try_create(&pod, with(propagation)).await, &["10-a", "source"]);
        }
        shell("umount $SCRATCH/source");
    });
}

#[test]
fn a_plugins_hooks_run_at_each_stage_and_see_its_annotations() {
    story(async |node| {
        let (_plugin, pod) = (join("10-a").await, node.run_pod(host_pod("web")).await);
        let stages = ["prestart", "createRuntime", "createContainer", "poststart", "poststop"];
        let mut hooks =
            Value::from_iter(stages.map(|stage| {
                (stage, json!([hook(&format!("echo {stage} >>stages; cat >state"))]))
            }));
        hooks["startContainer"] = json!([{"path": "/bin/sh", "args": ["sh", "-c", "echo $WORD >/inside"], "env": ["WORD=hooked"], "timeout": 100}]);
        let annotations = json!({"added": "yes", "-io.kubernetes.cri.image-name": ""});
        let config = asking("cat /inside", json!({"hooks": hooks, "annotations": annotations}));
        assert_eq!(node.output(&pod, config).await, "hooked\n");
        assert_eq!(note("stages").lines().collect::<Vec<_>>(), stages);
        let seen = note("state").parse::<Value>().unwrap()["annotations"].take();
        assert_eq!([&seen["added"], &seen["io.kubernetes.cri.container-name"]], ["yes", "a"]);
        assert_eq!(seen.get("io.kubernetes.cri.image-name"), None);
    });
}

#[test]
fn a_plugin_changes_namespaces_and_sysctls() {
    story(async |node| {
        let (_plugin, pod) = (join("10-a").await, node.run_pod(pod("web")).await);
        shell(
            "cd $SCRATCH; touch ipc; unshare --ipc=ipc sh -c 'echo 4321 >/proc/sys/kernel/msgmax'",
        );
        let wishes = json!({
            "namespaces": [{"type": "ipc", "path": scratch().join("ipc")}, {"type": "-uts"}],
            "sysctl": {"net.ipv4.ip_default_ttl": "77"},
        });
        let script = "cat /proc/sys/kernel/msgmax /proc/sys/net/ipv4/ip_default_ttl; readlink /proc/self/ns/uts";
        let expected = format!("4321\n77\n{}", shell("readlink /proc/self/ns/uts"));
        assert_eq!(node.output(&pod, asking(script, wishes)).await, expected);
        shell("umount $SCRATCH/ipc");

        // Only the kernel can judge a value.
        let nonsense = asking("true", json!({"sysctl": {"net.ipv4.ip_default_ttl": "nonsense"}}));
        let id = node.try_create(&pod, nonsense).await.unwrap();
        assert_names(node.try_start(&id).await, &["ip_default_ttl"]);
    });
}

#[test]
fn what_cannot_be_honoured_fails_the_creation_by_name() {
    story(async |node| {
        let (plugin, pod) = (join("10-a").await, node.run_pod(host_pod("web")).await);
        let resources = |wishes| json!({"resources": wishes});
        let memory = |wishes| resources(json!({"memory": wishes}));
        let mut refusals = vec![
            (json!({"cgroupsPath": "/elsewhere"}), "cgroups_path"),
            (json!({"namespaces": [{"type": "user", "path": "/proc/self/ns/user"}]}), "user"),
            (json!({"namespaces": [{"type": "mount", "path": "/proc/self/ns/mnt"}]}), "mount"),
            (json!({"namespaces": [{"type": "-mount"}]}), "mount"),
            (memory(json!({"kernel": 1 << 20})), "kernel"),
            (memory(json!({"kernelTcp": 1 << 20})), "kernel_tcp"),
            (memory(json!({"swappiness": 10})), "swappiness"),
            (memory(json!({"disableOomKiller": true})), "disable_oom_killer"),
            (memory(json!({"useHierarchy": false})), "use_hierarchy"),
            (resources(json!({"cpu": {"realtimeRuntime": 1000}})), "realtime_runtime"),
            (resources(json!({"cpu": {"realtimePeriod": 1000}})), "realtime_period"),
            (json!({"oomScoreAdj": -1001}), "oom_score_adj"),
            (resources(json!({"blockioClass": "slow"})), "blockio_class"),
            (resources(json!({"unified": {"absent.max": "1"}})), "absent"),
        ];
        if !shell("cat /sys/fs/cgroup/cgroup.controllers").contains("memory") {
            refusals.push((memory(json!({"limit": 64 << 20})), "memory"));
        }
        for (wishes, field) in refusals {
            assert_names(node.try_create(&pod, asking("true", wishes)).await, &["10-a", field]);
        }
        let unknown = asking("true", json!({"cdi": ["vendor.test/card=absent"]}));
        assert_names(node.try_create(&pod, unknown).await, &["vendor.test/card=absent"]);

        let victim = node.launch(&pod, sleeper("victim")).await;
        let evict =
            vec![nri::ContainerEviction { container_id: victim.clone(), reason: "room".into() }];
        let eviction = Reply::with(nri::CreateContainerResponse { evict, ..Default::default() });
        // An adjustment whose field 99 is 1.
        let from_the_future = Reply::Payload(vec![0x0a, 3, 0x98, 0x06, 1]);
        for (reply, field) in [(eviction, "evict"), (from_the_future, "99")] {
            plugin.reply("CreateContainer", reply);
            assert_names(node.try_create(&pod, sleeper("a")).await, &["10-a", field]);
        }
        let left = node.containers(Default::default()).await;
        assert_eq!(
            left.iter().map(|one| (&one.id, one.state())).collect::<Vec<_>>(),
            [(&victim, ContainerState::ContainerRunning)]
        );
    });
}

#[test]
fn a_field_that_the_pods_handler_would_pass_over_fails_the_creation() {
    story(async |node| {
        let old = r#"case " $* " in *" features "*) echo '{"linux": {}}'; exit; esac"#;
        crate::handlers::wrap(node, "runc", old).await;
        node.settings = settings(SOCKET) + &node.settings;
        node.restart().await;
        let _plugin = join("10-a").await;
        let pod = node.try_run_pod_with(pod("web"), "wrapper").await.unwrap();
        let policy = json!({"mode": "MPOL_BIND", "nodes": "0", "flag": "MPOL_F_STATIC_NODES"});
        for (field, wish) in
            [("netDevices", json!({"card0": {"name": "fast0"}})), ("memoryPolicy", policy)]
        {
            assert_names(
                node.try_create(&pod, asking("true", json!({field: wish}))).await,
                &["wrapper", field],
            );
        }
        assert_eq!(node.output(&pod, asking("echo $A", json!({"env": ["A=1"]}))).await, "1\n");
    });
}

#[test]
fn neutral_values_and_the_cgroup_that_the_container_has_anyway_pass() {
    story(async |node| {
        let (plugin, pod) = (join("10-a").await, node.run_pod(host_pod("web")).await);
        plugin.on("CreateContainer", |call| {
            let adjust = Some(davit_tests::nri::adjustment(&json!({
                "env": ["A=1"],
                "cgroupsPath": call.container().linux.unwrap().cgroups_path,
                "resources": {
                    "memory": {"kernel": 0, "kernelTcp": 0, "disableOomKiller": false, "useHierarchy": true},
                    "cpu": {"realtimeRuntime": 0, "realtimePeriod": 0},
                    "blockioClass": "",
                    "rdtClass": "",
                },
            })));
            Reply::with(nri::CreateContainerResponse { adjust, ..Default::default() })
        });
        assert_eq!(node.output(&pod, container("a", "echo $A")).await, "1\n");
    });
}
