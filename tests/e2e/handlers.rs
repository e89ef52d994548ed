//! What runtime handlers and OCI hooks are given, and where they run.

use crate::prelude::*;

/// Configures the handler `wrapper`, which runs a script in the scratch directory and then a runtime.
/// `$command` and `$bundle` are taken from its arguments.
pub async fn wrap(node: &mut Node, runtime: &str, script: &str) {
    let (dir, runtime) = (scratch(), process::on_path(runtime).unwrap());
    let script = format!(
        "#!/bin/sh\ncd {}\nfor word; do\n[ \"$last\" != --bundle ] || bundle=$word\nlast=$word\n\
         case $word in create|start|run|exec|update|delete) command=$word;; esac\ndone\n\
         {script}\nexec {} \"$@\"\n",
        dir.display(),
        runtime.display()
    );
    davit_linux::file::replace(&dir.join("wrapper"), script.as_bytes(), 0o755).unwrap();
    node.settings = format!("[handlers]\nwrapper = {:?}", dir.join("wrapper"));
    node.restart().await;
}

/// Makes crun the handler `wrapper`. Debian 12's refuses any version of the specification but 1.0.
pub async fn wrap_crun(node: &mut Node) {
    let edit = r#"sed -i 's/"ociVersion":"[^"]*"/"ociVersion":"1.0.2"/' $bundle/config.json"#;
    wrap(node, "crun", &format!("[ $command != create ] || {edit}")).await;
}

/// A container with a CDI device that has a hook at each of these stages, which runs a script.
pub fn hooked(stages: &[&str], script: &str) -> cri::ContainerConfig {
    let hook = |stage: &&str| json!({"hookName": stage, "path": "/bin/sh", "args": ["sh", "-ec", script, stage]});
    let edits = json!({"hooks": stages.iter().map(hook).collect::<Vec<_>>()});
    let file = json!({"cdiVersion": "0.6.0", "kind": "test.io/hook", "devices": [{"name": "a", "containerEdits": edits}]});
    std::fs::create_dir_all(scratch().join("cdi")).unwrap();
    std::fs::write(scratch().join("cdi/hook.json"), file.to_string()).unwrap();
    let device = cri::CdiDevice { name: "test.io/hook=a".into() };
    sleeper("hooked").with(|config| config.cdi_devices = vec![device])
}

pub fn in_user_namespace<C: Config>(config: C) -> C {
    let range = vec![cri::IdMapping { host_id: 200_000, container_id: 0, length: 65536 }];
    let user =
        cri::UserNamespace { mode: NamespaceMode::Pod.into(), uids: range.clone(), gids: range };
    config.with(|config| config.namespaces().userns_options = Some(user))
}

pub async fn limit_depth(node: &Node, id: &str) {
    let unified = [("cgroup.max.depth".into(), "5".into())].into();
    let request = cri::UpdateContainerResourcesRequest {
        container_id: id.into(),
        linux: Some(cri::LinuxContainerResources { unified, ..Default::default() }),
        ..Default::default()
    };
    node.runtime().update_container_resources(request).await.unwrap();
}

#[test]
fn a_handlers_edit_of_the_bundle_at_create_takes_effect_and_stays() {
    story(async |node| {
        let edit = r#"sed -i 's/"env":\[/&"GPU=0",/' $bundle/config.json"#;
        wrap(node, "runc", &format!("[ $command != create ] || {edit}")).await;
        let pod = node.try_run_pod_with(pod("web"), "wrapper").await.unwrap();
        for tty in [false, true] {
            let config = container(&tty.to_string(), "echo gpu $GPU; exec sleep 1000000");
            let id = node.launch(&pod, config.with(|config| config.tty = tty)).await;
            node.wait_for_log(&id, "gpu 0").await;
            limit_depth(node, &id).await;
            shell(&format!("grep -q GPU=0 {}/containers/{id}/config.json", node::STATE));
            // As on containerd, an exec starts from the process that was asked for.
            assert_eq!(node.sh(&id, "echo gpu $GPU").await, "gpu\n");
        }
    });
}

#[test]
fn a_handler_gets_containerds_command_lines() {
    story(async |node| {
        wrap(node, "runc", "[ -z \"$command\" ] || echo \"$*\" >>calls").await;
        let pod = node.try_run_pod_with(pod("web"), "wrapper").await.unwrap();
        let id = node.launch(&pod, sleeper("a")).await;
        node.sh(&id, "true").await;
        limit_depth(node, &id).await;
        node.try_remove(&id).await.unwrap();

        let calls = std::fs::read_to_string(scratch().join("calls")).unwrap();
        let calls = calls.replace(&format!("{}/containers/{id}", node::STATE), "B");
        let scope = if davit_linux::systemd::is_running() { " --systemd-cgroup" } else { "" };
        let expected = [
            ("log.json", "create --bundle B --pid-file B/init.pid"),
            ("log.json", "start"),
            ("call-1.log", "exec --process B/call-1.json --detach --pid-file B/call-1.pid"),
            ("log.json", "update --resources=-"),
            ("log.json", "delete --force"),
        ];
        let expected = expected.map(|(log, command)| {
            let root = format!("{}/runtimes/wrapper", node::STATE);
            format!("--root {root} --log B/{log} --log-format json{scope} {command} {id}")
        });
        assert_eq!(calls.lines().collect::<Vec<_>>(), expected);
    });
}

#[test]
fn a_handler_that_fails_at_either_call_leaves_nothing_running() {
    story(async |node| {
        wrap(node, "runc", "[ ! -e fail-$command ] || { echo no driver >&2; exit 3; }").await;
        let pod = node.try_run_pod_with(pod("web"), "wrapper").await.unwrap();
        for (command, words) in [("start", "exited with code 3"), ("create", "code 3: no driver")] {
            std::fs::write(scratch().join(format!("fail-{command}")), "").unwrap();
            let id = node.try_create(&pod, sleeper(command)).await.unwrap();
            assert_refused(node.try_start(&id).await, Code::Unknown, words);
            assert_eq!(node.status(&id).await.reason, "StartError");
            assert!(!process::all().iter().any(|process| process.name.contains("INIT")));
        }
    });
}

#[test]
fn the_runtimes_hooks_see_the_hosts_network_while_the_shim_stays_in_the_pods() {
    story(async |node| {
        let network = |pid: &str| shell(&format!("readlink /proc/{pid}/ns/net"));
        let stages = ["prestart", "createRuntime", "createContainer", "poststart"];
        for handler in ["", "runc"] {
            let pod = node.try_run_pod_with(pod(&format!("web{handler}")), handler).await.unwrap();
            let script = format!("readlink /proc/self/ns/net >{}/$0", scratch().display());
            let pid = node.pid(&node.launch(&pod, hooked(&stages, &script)).await).await;
            let (hosts, pods) = (network("self"), network(&pid.to_string()));
            let seen = stages.map(|stage| std::fs::read_to_string(scratch().join(stage)).unwrap());
            assert_eq!(seen.each_ref(), [&hosts, &hosts, &pods, &hosts], "{handler}");
            assert_eq!(network(&process::find(pid).unwrap().parent.to_string()), pods);
            assert_ne!(hosts, pods);
            assert!(!shell(&format!("ls -l /proc/{pid}/fd")).contains("net:"));
        }
    });
}

#[test]
fn a_handler_runs_pods_with_user_namespaces_if_its_features_say_so() {
    story(async |node| {
        let config = || in_user_namespace(pod("web"));
        let own = davit_tests::program("davit-runtime").display().to_string();
        wrap(node, &own, "[ -e installed ] || exit 1").await;
        let refusal = node.try_run_pod_with(config(), "wrapper").await.unwrap_err();
        assert!(refusal.message().contains("\"wrapper\" has no user namespaces"), "{refusal}");

        shell("touch $SCRATCH/installed");
        let pod = node.try_run_pod_with(config(), "wrapper").await.unwrap();
        let reader = in_user_namespace(container("a", "echo $(cat /proc/self/uid_map)"));
        assert_eq!(node.output(&pod, reader).await, "0 200000 65536\n");
    });
}

#[test]
fn a_hook_in_a_user_namespace_can_read_the_bundle_and_no_other_user_can() {
    story(async |node| {
        let pod = node.run_pod(in_user_namespace(pod("web"))).await;
        let script = r#"cd $(sed 's/.*"bundle":"\([^"]*\)".*/\1/'); grep -q ociVersion config.json
            ls rootfs/bin/sh; if (: >>config.json) || touch other; then exit 1; fi"#;
        let id = node.launch(&pod, in_user_namespace(hooked(&["createContainer"], script))).await;
        let reads = |user: u32| {
            succeeds_as(user, &format!("cat {}/containers/{id}/config.json", node::STATE))
        };
        limit_depth(node, &id).await;
        assert_eq!([reads(200_000), reads(200_001), reads(1000)], [true, false, false]);
        let open = shell(&format!("find {} -maxdepth 2 -perm /066 ! -type l", node::STATE));
        assert_eq!(open, "");
    });
}

/// Whether a shell line succeeds for the user and group with this id.
fn succeeds_as(id: u32, line: &str) -> bool {
    use std::os::unix::process::CommandExt;
    let mut command = std::process::Command::new("sh");
    command.args(["-c", line]).uid(id).gid(id).output().unwrap().status.success()
}

#[test]
fn network_sysctls_follow_the_plugins_and_win_over_them() {
    story(async |node| {
        let theirs =
            json!({"net.ipv4.ip_default_ttl": "9", "net.ipv4.ip_unprivileged_port_start": "9"});
        node::set_network(&json!([node::bridge(), {"type": "tuning", "sysctl": theirs}]));
        let with = |config: cri::PodSandboxConfig, sysctls: &[(&str, &str)]| {
            let sysctls = sysctls.iter().map(|(key, value)| ((*key).into(), (*value).into()));
            config.with(|config| config.linux.as_mut().unwrap().sysctls = sysctls.collect())
        };
        let script = "cd /proc/sys/net/ipv4; cat conf/eth0/arp_ignore ip_default_ttl \
            ip_unprivileged_port_start ping_group_range | xargs";
        let ours = [("net.ipv4.conf.eth0.arp_ignore", "2"), ("net/ipv4/ip_default_ttl", "77")];
        let plain = node.run_pod(with(pod("plain"), &ours)).await;
        assert_eq!(node.output(&plain, container("a", script)).await, "2 77 0 0 2147483647\n");

        let ping = |range| [ours[0], ours[1], ("net.ipv4.ping_group_range", range)];
        let mapped = node.run_pod(with(in_user_namespace(pod("mapped")), &ping("5 1000"))).await;
        let reader = in_user_namespace(container("a", script));
        assert_eq!(node.output(&mapped, reader).await, "2 77 0 5 1000\n");

        let beyond = with(in_user_namespace(pod("beyond")), &ping("0 65536"));
        assert_refused(node.try_run_pod(beyond).await, Code::InvalidArgument, "ping_group_range");
        let escape = with(pod("escape"), &[("net/../kernel/core_pattern", "x")]);
        assert_refused(node.try_run_pod(escape).await, Code::InvalidArgument, "invalid sysctl");
        let absent = with(pod("absent"), &[("net.ipv4.conf.eth7.arp_ignore", "2")]);
        assert_refused(node.try_run_pod(absent).await, Code::Unknown, "conf/eth7/arp_ignore");
    });
}

#[test]
fn the_default_profile_allows_calls_that_are_newer_than_libseccomp() {
    story(async |node| {
        let name = node.provide("probe", &Image::busybox().layer(Layer::default().probe())).await;
        let pod = node.run_pod(host_pod("web")).await;
        // From cachestat to listmount, and from mseal to removexattrat.
        let script = "for call in $(seq 451 458) $(seq 462 466); do probe syscall $call -1; done";
        let confined = container("a", script).with(|config| config.image = Some(image(&name)));
        let free = confined.clone().with(|config| config.security().seccomp = None);
        assert_eq!(node.output(&pod, confined).await, node.output(&pod, free).await);
    });
}

#[test]
fn an_exit_leaves_no_state_in_the_runtime_with_or_without_a_poststop_hook() {
    story(async |node| {
        let pod = node.run_pod(host_pod("web")).await;
        let with_hook = hooked(&["poststop"], &format!("touch {:?}", scratch().join("stopped")));
        for config in [sleeper("plain"), with_hook] {
            let id = node.launch(&pod, config).await;
            let state = Path::new(node::STATE).join("runtimes/davit").join(&id);
            assert!(state.exists());
            node.try_stop(&id, 0).await.unwrap();
            until("the end of the runtime's state", async || !state.exists()).await;
        }
        until("the hook", async || scratch().join("stopped").exists()).await;
    });
}
