//! Habits of containerd's that no specification states, and on which people rely. `make parity`
//! runs these stories on containerd too, which shows that what they expect is what it does.

use davit_proto::cri::MountPropagation;

use crate::prelude::*;

fn privileged_pod(name: &str) -> cri::PodSandboxConfig {
    pod(name).with(|config| config.security().privileged = true)
}

fn privileged_container(name: &str, script: &str) -> cri::ContainerConfig {
    container(name, script).with(|config| config.security().privileged = true)
}

/// A handler that notes each of its calls in `calls`, and leaves the rest to runc.
fn install_wrapper() {
    let dir = scratch().display().to_string();
    let script = format!("#!/bin/sh\necho \"$@\" >>{dir}/calls\nexec runc \"$@\"\n");
    davit_linux::file::replace(&scratch().join("wrapper"), script.as_bytes(), 0o755).unwrap();
}

#[test]
fn a_handler_whose_program_is_missing_fails_only_its_own_pods_until_it_is_installed() {
    story(async |node| {
        node.settings = format!("handlers.gpu = {:?}", scratch().join("wrapper"));
        node.restart().await;
        assert!(node.runtime_ready().await.status);
        assert_eq!(
            node.output(&node.run_pod(pod("web")).await, container("a", "echo up")).await,
            "up\n"
        );
        assert!(node.try_run_pod_with(pod("early"), "gpu").await.is_err());
        install_wrapper();
        let gpu = node.try_run_pod_with(pod("late"), "gpu").await.unwrap();
        assert_eq!(node.output(&gpu, container("a", "echo up")).await, "up\n");
    });
}

#[test]
fn a_pod_that_names_no_handler_gets_the_default_and_keeps_it() {
    story(async |node| {
        install_wrapper();
        let handlers = format!("handlers.gpu = {:?}", scratch().join("wrapper"));
        node.settings = format!("default_handler = 'gpu'\n{handlers}");
        node.restart().await;
        let pod = node.run_pod(pod("web")).await;
        node.settings = handlers;
        node.restart().await;
        let id = node.launch(&pod, sleeper("app")).await;
        assert!(std::fs::read_to_string(scratch().join("calls")).unwrap().contains(&id));
        assert_eq!(node.pod_status(&pod).await.runtime_handler, "");
    });
}

#[test]
fn a_handler_is_told_only_the_annotations_that_it_lists() {
    story(async |node| {
        node.settings = "[handlers.listed]\npath = 'runc'
            pod_annotations = ['pod.test/*']\ncontainer_annotations = ['own.test/a', 'io.*']"
            .into();
        node.restart().await;
        let keys = [
            "pod.test/a",
            "pod.test/a/b",
            "own.test/a",
            "own.test/b",
            "io.kubernetes.cri.sandbox-name",
        ];
        let all = |value: &str| keys.map(|key| (key.to_owned(), value.to_owned())).into();
        let config = pod("web").with(|config| config.annotations = all("pod"));
        let pod = node.try_run_pod_with(config, "listed").await.unwrap();
        let id =
            node.launch(&pod, sleeper("app").with(|config| config.annotations = all("own"))).await;
        let told = &node.details(&id).await["runtimeSpec"]["annotations"];
        assert_eq!(json!(keys.map(|key| &told[key])), json!(["pod", null, "own", null, "web"]));
    });
}

#[test]
fn a_class_of_block_io_or_cache_is_refused_and_not_dropped() {
    story(async |node| {
        for kind in ["blockio", "rdt"] {
            let key = format!("{kind}.resources.beta.kubernetes.io/container.app");
            let annotations = [(key, "gold".into())].into();
            let pod = node.run_pod(pod(kind).with(|config| config.annotations = annotations)).await;
            let refusal = node.try_create(&pod, sleeper("app")).await.unwrap_err();
            assert!(refusal.message().contains("\"gold\""), "{refusal}");
            node.launch(&pod, sleeper("other")).await;
        }
    });
}

#[test]
fn a_handler_can_keep_the_hosts_devices_back_and_open_the_cgroups() {
    story(async |node| {
        node.settings = "[handlers.nested]\npath = 'runc'
            privileged_without_host_devices = true\ncgroup_writable = true"
            .into();
        node.restart().await;
        let devices = "test -e /dev/kmsg && echo present || echo absent";
        let cgroups = "mkdir /sys/fs/cgroup/a 2>/dev/null && echo writable || echo closed";
        for (handler, expected) in
            [("", ["present\n", "closed\n"]), ("nested", ["absent\n", "writable\n"])]
        {
            let config = privileged_pod(&format!("pod-{handler}"));
            let pod = node.try_run_pod_with(config, handler).await.unwrap();
            assert_eq!(node.output(&pod, privileged_container("a", devices)).await, expected[0]);
            assert_eq!(node.output(&pod, container("b", cgroups)).await, expected[1]);
        }
    });
}

#[test]
fn a_device_can_belong_to_the_user_that_the_container_runs_as() {
    story(async |node| {
        let config = container("app", "stat -c %u:%g /dev/card").with(|config| {
            let (host_path, container_path) = ("/dev/null".into(), "/dev/card".into());
            config.devices =
                vec![cri::Device { host_path, container_path, permissions: "rw".into() }];
            (config.security().run_as_user, config.security().run_as_group) = (id(1000), id(2000));
        });
        let pod = node.run_pod(pod("web")).await;
        assert_eq!(node.output(&pod, config.clone()).await, "0:0\n");
        node.settings = "device_ownership_from_security_context = true".into();
        node.restart().await;
        assert_eq!(node.output(&pod, config).await, "1000:2000\n");
    });
}

/// `kubectl debug --profile=sysadmin`.
#[test]
fn a_privileged_container_is_judged_by_the_sandbox_config_that_comes_with_it() {
    story(async |node| {
        let (ordinary, debugger) = (node.run_pod(pod("web")).await, || {
            privileged_container("debugger", "test -e /dev/kmsg")
        });
        let refusal = node.try_create(&ordinary, debugger()).await.unwrap_err();
        assert!(
            refusal.message().contains("no privileged container allowed in sandbox"),
            "{refusal}"
        );
        let id =
            node.try_create_in(&ordinary, debugger(), Some(privileged_pod("web"))).await.unwrap();
        node.try_start(&id).await.unwrap();
        assert_eq!(node.exit_of(&id).await.exit_code, 0);
    });
}

#[test]
fn a_bidirectional_volume_over_standard_mounts_adds_none_to_the_host() {
    story(async |node| {
        let beneath_sys = || shell("findmnt -rn -o TARGET | grep ^/sys");
        let (before, pod) = (beneath_sys(), node.run_pod(privileged_pod("web")).await);
        let mut sys = volume("/sys", "/sys");
        sys.set_propagation(MountPropagation::PropagationBidirectional);
        for _ in 0..4 {
            let config = privileged_container("agent", "test -e /sys/fs/cgroup/cgroup.procs");
            node.output(&pod, config.with(|config| config.mounts = vec![sys.clone()])).await;
        }
        assert_eq!(beneath_sys(), before);
    });
}

#[test]
fn a_program_runs_from_dev_shm_and_from_a_volume_that_the_host_mounts_noexec() {
    story(async |node| {
        let dir = scratch().join("noexec").display().to_string();
        shell(&format!("mkdir {dir}; mount -t tmpfs -o noexec data {dir}"));
        let script =
            "for dir in /dev/shm /data; do cp /bin/busybox $dir/echo; $dir/echo $dir; done";
        let config =
            container("app", script).with(|config| config.mounts = vec![volume(&dir, "/data")]);
        assert_eq!(node.output(&node.run_pod(pod("web")).await, config).await, "/dev/shm\n/data\n");
        shell(&format!("umount {dir}"));
    });
}

#[test]
fn a_pod_on_the_hosts_network_cannot_have_a_hostname() {
    story(async |node| {
        let config = host_pod("web").with(|config| config.hostname = "own".into());
        let refusal = node.try_run_pod(config).await.unwrap_err();
        assert!(refusal.message().contains("hostname"), "{refusal}");
    });
}

#[test]
fn verbose_statuses_have_what_falco_and_jq_recipes_read() {
    story(async |node| {
        let pod = node.run_pod(privileged_pod("web")).await;
        let config = privileged_container("app", "exec sleep 1000").with(|config| {
            config.image.as_mut().unwrap().user_specified_image = "busybox".into();
            config.envs = vec![cri::KeyValue { key: "MODE".into(), value: "fast".into() }];
        });
        let id = node.launch(&pod, config).await;
        node.restart().await;
        let info = node.details(&id).await;
        assert_eq!(info["config"]["linux"]["security_context"]["privileged"], true);
        assert_eq!(info["config"]["image"]["image"], BUSYBOX);
        assert_eq!(info["config"]["envs"], json!([{"key": "MODE", "value": "fast"}]));
        assert_eq!(info["runtimeSpec"]["annotations"]["io.kubernetes.cri.image-name"], "busybox");

        let request = cri::ImageStatusRequest { image: Some(image(BUSYBOX)), verbose: true };
        let info = &node.images().image_status(request).await.unwrap().into_inner().info["info"];
        let (info, config) = (info.parse::<serde_json::Value>().unwrap(), Image::busybox().config);
        assert_eq!(info["chainID"], config["rootfs"]["diff_ids"][0]);
        assert_eq!(info["imageSpec"], config);

        let info = node.pod_details(&pod).await;
        assert_eq!(info["config"]["metadata"]["name"], "web");
        assert_eq!(
            info["cniResult"]["Interfaces"]["eth0"]["IPConfigs"][0]["IP"],
            node.pod_ip(&pod).await
        );
        let mut namespaces = info["runtimeSpec"]["linux"]["namespaces"].as_array().unwrap().iter();
        let network =
            namespaces.find(|one| one["type"] == "network").unwrap()["path"].as_str().unwrap();
        assert!(
            shell(&format!("nsenter --net={network} ip address"))
                .contains(&node.pod_ip(&pod).await)
        );
    });
}

#[test]
fn stats_have_a_cpu_rate_and_count_a_new_containers_inodes() {
    story(async |node| {
        let busy = container("app", "while :; do :; done");
        let id = node.launch(&node.run_pod(pod("web")).await, busy).await;
        let rate = async || node.listed_stats(&id).await?.cpu?.usage_nano_cores;
        until("a rate", async || rate().await.is_some_and(|rate| rate.value > 0)).await;
        // Measured at all: containerd takes its first figure some seconds after the start.
        let measured =
            async || node.listed_stats(&id).await?.writable_layer.filter(|one| one.timestamp > 0);
        assert!(eventually("the layer", measured).await.inodes_used.unwrap().value > 0);
    });
}

#[test]
fn a_line_of_the_log_is_split_at_the_length_that_is_set() {
    story(async |node| {
        for (setting, expected) in
            [(30_000, &["P 30000", "P 30000", "F 10000"][..]), (-1, &["F 70000"])]
        {
            node.settings = format!("max_container_log_line_size = {setting}");
            node.restart().await;
            let pod = node.run_pod(host_pod("web")).await;
            let id = node.launch(&pod, container("app", "printf '%70000s\\n' long")).await;
            let log = std::fs::read_to_string(node.exit_of(&id).await.log_path).unwrap();
            let records = log.lines().map(|line| line.split_once(" stdout ").unwrap().1);
            let shapes = records.map(|record| format!("{} {}", &record[..1], record.len() - 2));
            assert_eq!(shapes.collect::<Vec<_>>(), expected);
            std::fs::remove_file(node.status(&id).await.log_path).unwrap();
            node.delete_pod(&pod).await;
        }
    });
}
