use crate::prelude::*;

pub fn refusal(command: &mut std::process::Command) -> String {
    let output = command.output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    String::from_utf8_lossy(&output.stderr).into_owned()
}

#[test]
fn the_daemon_answers_what_a_kubelet_asks_at_start() {
    story(async |node| {
        let mut runtime = node.runtime();
        let version = runtime.version(cri::VersionRequest::default()).await.unwrap().into_inner();
        assert_eq!(
            (&*version.version, &*version.runtime_name, &*version.runtime_api_version),
            ("0.1.0", "davit", "v1")
        );
        let config =
            runtime.runtime_config(cri::RuntimeConfigRequest {}).await.unwrap().into_inner();
        let is_systemd = config.linux.unwrap().cgroup_driver() == cri::CgroupDriver::Systemd;
        assert_eq!(is_systemd, davit_linux::systemd::is_running());
        runtime.update_runtime_config(cri::UpdateRuntimeConfigRequest::default()).await.unwrap();

        let status =
            runtime.status(cri::StatusRequest { verbose: true }).await.unwrap().into_inner();
        let conditions: Vec<_> = status
            .status
            .unwrap()
            .conditions
            .into_iter()
            .map(|condition| (condition.r#type, condition.status))
            .collect();
        assert_eq!(conditions, [("RuntimeReady".into(), true), ("NetworkReady".into(), true)]);
        let default = &status.runtime_handlers[0];
        assert!(default.name.is_empty() && default.features.unwrap().recursive_read_only_mounts);
        assert!(status.runtime_handlers.is_sorted_by_key(|handler| &handler.name));
        assert_eq!(
            status.info["config"].parse::<serde_json::Value>().unwrap()["listen"],
            node::SOCKET
        );
    });
}

#[test]
fn sockets_and_state_are_closed_to_other_users() {
    story(async |node| {
        node.launch(&node.run_pod(pod("web")).await, sleeper("a")).await;
        let open = shell(&format!(
            "find {0} {1} -maxdepth 1 -perm /077; find {1} -type s -perm /077 || true",
            node.root.display(),
            node::STATE
        ));
        assert_eq!(open, "");
        assert!(!shell("cat /proc/net/unix").contains('@'), "an abstract socket");
    });
}

#[test]
fn a_second_daemon_needs_directories_and_a_socket_of_its_own() {
    story(async |node| {
        let other = scratch().join("other");
        assert!(refusal(&mut node::daemon_command(&node.root, "")).contains("already using"));
        assert!(
            refusal(node::daemon_command(&other, "").args(["--state", "/run/other"]))
                .contains("another daemon is listening")
        );
        let mut second = node::daemon_command(&other, "");
        let _second = process::Service::start(second.args([
            "--state",
            "/run/other",
            "--listen",
            "unix:///run/other.sock",
        ]));
        let client = eventually("the second daemon", async || {
            davit_tests::client::Client::connect("/run/other.sock".as_ref()).await
        })
        .await;
        node.run_pod(pod("web")).await;
        client.delete_pod(&client.run_pod(pod("web")).await).await;
    });
}

#[test]
fn a_bad_configuration_stops_the_daemon_with_its_cause() {
    story(async |node| {
        node.crash();
        for (settings, words) in [
            ("volatile_root = true", "volatile_roots"),
            ("default_handler = 'kata'", "default_handler"),
            ("stream_address = \"0.0.0.0:0\"", "loopback"),
        ] {
            let message = refusal(&mut node::daemon_command(&node.root, settings));
            assert!(message.contains(words), "{message}");
        }
        node.restart().await;
    });
}

#[test]
fn large_requests_are_taken_and_long_lists_are_streamed() {
    story(async |node| {
        for name in ["a", "b", "c", "d"] {
            node.run_pod(
                host_pod(name).with(|config| {
                    config.annotations = [("big".into(), "x".repeat(5 << 20))].into()
                }),
            )
            .await;
        }
        let mut batches = node
            .runtime()
            .stream_pod_sandboxes(cri::StreamPodSandboxesRequest::default())
            .await
            .unwrap()
            .into_inner();
        let mut ids = Vec::new();
        while let Some(batch) = batches.message().await.unwrap() {
            ids.extend(batch.pod_sandboxes.into_iter().map(|pod| pod.id));
        }
        assert_eq!(ids.len(), 4);
        for id in ids {
            node.delete_pod(&id).await;
        }
    });
}

#[test]
fn text_from_a_pod_stays_on_one_line_of_the_daemons_log() {
    story(async |node| {
        let name = "a\n\u{1b}[31mforged";
        let pod = node
            .run_pod(
                host_pod("web").with(|config| config.metadata.as_mut().unwrap().name = name.into()),
            )
            .await;
        node.try_create(&pod, sleeper("a").with(|config| config.mounts = vec![volume(name, "/a")]))
            .await
            .unwrap_err();
        let log = node::daemon_log();
        assert!(
            log.matches("forged").count() == 4
                && !log.contains('\u{1b}')
                && log.lines().all(|line| line.starts_with("20")),
            "{log}"
        );
    });
}

#[test]
fn a_client_may_give_the_sockets_path_as_its_authority() {
    story(async |_| {
        use std::io::{Read, Write};
        let frame = |kind: u8, flags: u8, stream: u8, payload: &[u8]| {
            [&[0, 0, payload.len() as u8, kind, flags, 0, 0, 0, stream], payload].concat()
        };
        let fields = [
            (":method", "POST"),
            (":scheme", "http"),
            (":path", "/runtime.v1.RuntimeService/Version"),
            (":authority", node::SOCKET),
            ("content-type", "application/grpc"),
        ];
        let literal = |text: &str| [&[text.len() as u8], text.as_bytes()].concat();
        let block: Vec<u8> = fields
            .iter()
            .flat_map(|(name, value)| [vec![0x40], literal(name), literal(value)].concat())
            .collect();
        let mut socket = std::os::unix::net::UnixStream::connect(node::SOCKET).unwrap();
        socket.set_read_timeout(Some(davit_tests::PATIENCE)).unwrap();
        socket
            .write_all(&[&b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..], &frame(4, 0, 0, b"")].concat())
            .unwrap();
        // The first call's headers come in two frames; the second's refer to the first's by index.
        socket
            .write_all(
                &[
                    frame(1, 0, 1, &block[..20]),
                    frame(9, 4, 1, &block[20..]),
                    frame(0, 1, 1, &[0; 5]),
                ]
                .concat(),
            )
            .unwrap();
        socket
            .write_all(
                &[frame(1, 4, 3, &[0xc2, 0xc1, 0xc0, 0xbf, 0xbe]), frame(0, 1, 3, &[0; 5])]
                    .concat(),
            )
            .unwrap();
        let mut answers = Vec::new();
        while answers.windows(5).filter(|bytes| bytes == b"davit").count() < 2 {
            let mut header = [0; 9];
            socket.read_exact(&mut header).unwrap();
            assert!(!matches!(header[3], 3 | 7), "the call was reset");
            (&socket)
                .take(u64::from(header[1]) << 8 | u64::from(header[2]))
                .read_to_end(&mut answers)
                .unwrap();
        }
    });
}

#[test]
fn selinux_labels_are_passed_over_unless_it_enforces_and_the_operator_has_not_allowed_that() {
    story(async |node| {
        node.crash();
        let fake = scratch().join("fs");
        shell(&format!(
            "mkdir -p {0}/selinux {0}/cgroup; echo 1 >{0}/selinux/enforce; mount --make-private /sys; mount --bind {0} /sys/fs; mount -t cgroup2 cgroup2 /sys/fs/cgroup",
            fake.display()
        ));
        assert!(
            refusal(&mut node::daemon_command(&node.root, ""))
                .contains("allow_unlabelled_containers")
        );
        let label = || Some(cri::SeLinuxOption { r#type: "spc_t".into(), ..Default::default() });
        let labelled =
            |name| host_pod(name).with(|config| config.security().selinux_options = label());
        let app =
            || container("app", "true").with(|config| config.security().selinux_options = label());
        node.settings = "allow_unlabelled_containers = true".into();
        node.restart().await;
        node.output(&node.run_pod(labelled("allowed")).await, app()).await;

        shell("echo 0 >/sys/fs/selinux/enforce");
        node.settings.clear();
        node.restart().await;
        let pod = node.run_pod(labelled("permissive")).await;
        node.output(&pod, app()).await;

        shell("echo 1 >/sys/fs/selinux/enforce");
        assert_refused(
            node.try_run_pod(labelled("late")).await,
            Code::Unimplemented,
            "selinux_options",
        );
        assert_refused(node.try_create(&pod, app()).await, Code::Unimplemented, "selinux_options");
        node.delete_all_pods().await;
        node.crash();
        shell("umount /sys/fs/cgroup; umount /sys/fs");
        node.restart().await;
    });
}

#[test]
fn each_streamed_list_holds_what_its_plain_form_does() {
    story(async |node| {
        let pod = node.run_pod(host_pod("web")).await;
        let id = node.launch(&pod, sleeper("a")).await;
        macro_rules! only_batch {
            ($client:ident . $call:ident, $request:ident) => {{
                let mut batches =
                    node.$client().$call(cri::$request::default()).await.unwrap().into_inner();
                let batch = batches.message().await.unwrap().unwrap();
                assert!(batches.message().await.unwrap().is_none());
                batch
            }};
        }
        assert_eq!(
            only_batch!(runtime.stream_containers, StreamContainersRequest).containers,
            node.containers(Default::default()).await
        );
        assert_eq!(
            only_batch!(images.stream_images, StreamImagesRequest).images,
            [node.image(BUSYBOX).await.unwrap()]
        );
        assert_eq!(
            only_batch!(runtime.stream_container_stats, StreamContainerStatsRequest)
                .container_stats
                .remove(0)
                .attributes
                .unwrap()
                .id,
            id
        );
        assert_eq!(
            only_batch!(runtime.stream_pod_sandbox_stats, StreamPodSandboxStatsRequest)
                .pod_sandbox_stats
                .remove(0)
                .attributes
                .unwrap()
                .id,
            pod
        );
        assert_eq!(
            only_batch!(runtime.stream_pod_sandbox_metrics, StreamPodSandboxMetricsRequest)
                .pod_sandbox_metrics[0]
                .container_metrics[0]
                .container_id,
            id
        );

        let resize = async |id: &str| {
            node.runtime()
                .update_pod_sandbox_resources(cri::UpdatePodSandboxResourcesRequest {
                    pod_sandbox_id: id.into(),
                    resources: Some(cri::LinuxContainerResources {
                        cpu_shares: 7,
                        ..Default::default()
                    }),
                    overhead: None,
                })
                .await
        };
        resize(&pod).await.unwrap();
        assert_refused(resize(&id).await, Code::NotFound, &id);
        node.restart().await;
        assert_eq!(node.pod_details(&pod).await["resources"]["linux"]["cpu_shares"], 7);
    });
}
