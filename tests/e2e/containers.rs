use crate::prelude::*;

#[test]
pub fn status_follows_a_container_and_echoes_its_request() {
    story(async |node| {
        let pod = node.run_pod(host_pod("web")).await;
        let image_id = node.image(BUSYBOX).await.unwrap().id;
        let config = container("app", "exit 3").with(|config| {
            config.image =
                Some(cri::ImageSpec { user_specified_image: "busybox".into(), ..image(&image_id) });
            config.mounts = vec![volume(scratch().join("made"), "/data")];
            config.labels.insert("big".into(), "x".repeat(100_000));
        });
        let id = node.try_create(&pod, config.clone()).await.unwrap();
        assert_eq!(node.status(&id).await.state(), ContainerState::ContainerCreated);
        assert_refused(node.try_create(&pod, config.clone()).await, Code::AlreadyExists, &id);
        node.try_start(&id).await.unwrap();

        let status = node.exit_of(&id).await;
        assert_eq!((status.exit_code, &*status.reason), (3, "Error"));
        assert!(
            0 < status.created_at
                && status.created_at < status.started_at
                && status.started_at < status.finished_at
        );
        assert_eq!(
            (status.mounts, status.labels, status.image_id),
            (config.mounts, config.labels, image_id)
        );
        assert_eq!(status.image.unwrap().image, BUSYBOX);
        assert!(status.image_ref.starts_with("docker.io/library/busybox@sha256:"));
        assert_refused(node.try_start(&id).await, Code::FailedPrecondition, "CONTAINER_EXITED");
        for _ in 0..2 {
            node.try_stop(&id, 5).await.unwrap();
            node.try_remove(&id).await.unwrap();
        }
        assert_eq!(
            node.exit_of(&node.launch(&pod, container("app", "true")).await).await.reason,
            "Completed"
        );
    });
}

#[test]
fn the_image_supplies_what_the_request_leaves_out() {
    story(async |node| {
        let script = "echo $0 $(id -u):$(id -g) $PWD $A $B $HOME $HOSTNAME; ulimit -n";
        let fixture = Image::busybox()
            .with("Entrypoint", json!(["sh", "-c", script]))
            .with("Cmd", json!(["cmd"]));
        let fixture = fixture
            .with("User", json!("app:www-data"))
            .with("WorkingDir", json!("/srv"))
            .with("Env", json!(["A=image", "B=image"]));
        let name = node.provide("app", &fixture).await;
        node.settings = "open_files_limit = 4321".into();
        node.restart().await;
        let pod = node.run_pod(pod("web")).await;
        let config = container("app", "")
            .with(|config| (config.image, config.command) = (Some(image(&name)), Vec::new()));
        assert_eq!(
            node.output(&pod, config.clone()).await,
            "cmd 1000:33 /srv image image /home/app web\n4321\n"
        );
        let config = config.with(|config| {
            (config.args, config.working_dir) = (vec!["arg".into()], "/tmp".into());
            config.envs = vec![cri::KeyValue { key: "B".into(), value: "request".into() }];
            config.security().run_as_user = id(77);
        });
        assert_eq!(node.output(&pod, config).await, "arg 77:0 /tmp image request / web\n4321\n");
    });
}

#[test]
fn a_secret_that_is_not_text_arrives_whole_and_stays_off_the_disk() {
    story(async |node| {
        let pod = node.run_pod(host_pod("web")).await;
        let secret = cri::KeyValue { key: "KEY".into(), value: b"hunter2\xff\n".into() };
        let id = node.launch(&pod, sleeper("app").with(|config| config.envs = vec![secret])).await;
        assert_eq!(
            node.try_exec(&id, &["sh", "-c", "printf %s \"$KEY\""], 0).await.unwrap().stdout,
            b"hunter2\xff\n"
        );
        let path = format!("/proc/{}/environ", node.pid(&id).await);
        let holds_it = |environ: Vec<u8>| environ.windows(9).any(|part| part == b"hunter2\xff\n");
        // It reads as empty while the shell turns into `sleep`.
        until("the secret", async || holds_it(std::fs::read(&path).unwrap())).await;
        assert_eq!(
            shell(&format!("grep -rl hunter2 {}/containers || true", node.root.display())),
            ""
        );
    });
}

#[test]
fn stop_sends_the_stop_signal_once_and_then_kills() {
    story(async |node| {
        let name =
            node.provide("app", &Image::busybox().with("StopSignal", json!("SIGRTMIN+3"))).await;
        let pod = node.run_pod(host_pod("web")).await;
        let trapping = |name, traps: &str| {
            container(name, &format!("{traps}; echo ready; while :; do sleep 1000 & wait; done"))
        };
        let from_image =
            trapping("a", "trap 'exit 5' 37").with(|config| config.image = Some(image(&name)));
        let from_request = trapping("b", "trap 'exit 6' USR2")
            .with(|config| config.set_stop_signal(cri::Signal::Sigusr2));
        for (config, code) in
            [(from_image, 5), (from_request, 6), (trapping("c", "trap 'exit 0' TERM"), 0)]
        {
            let id = node.launch(&pod, config).await;
            node.wait_for_log(&id, "ready").await;
            node.try_stop(&id, 1000).await.unwrap();
            assert_eq!(node.status(&id).await.exit_code, code);
        }

        let id = node.launch(&pod, trapping("stubborn", "trap 'echo term' TERM")).await;
        node.wait_for_log(&id, "ready").await;
        let (patient, hasty) = tokio::join!(node.try_stop(&id, 1000), async {
            node.wait_for_log(&id, "term").await;
            node.try_stop(&id, 1).await
        });
        patient.and(hasty).unwrap();
        assert_eq!(
            (node.status(&id).await.exit_code, &*node.log(&id).await),
            (137, "ready\nterm\n")
        );
    });
}

#[test]
fn a_program_that_cannot_run_is_a_start_error_that_says_why() {
    story(async |node| {
        let mut foreign = std::fs::read("/bin/true").unwrap();
        foreign[18] = 243;
        let layer = Layer::default()
            .executable("crlf", "#!/bin/sh\r\ntrue\r\n")
            .executable("foreign", &foreign);
        let name = node.provide("app", &Image::busybox().layer(layer)).await;
        let pod = node.run_pod(host_pod("web")).await;
        for (program, words) in [
            ("nope", "executable file not found"),
            ("/crlf", r#"interpreter "/bin/sh\r" is missing"#),
            ("/foreign", "built for riscv"),
        ] {
            let config = container(program, "").with(|config| {
                (config.image, config.command) = (Some(image(&name)), vec![program.into()])
            });
            let id = node.try_create(&pod, config).await.unwrap();
            assert_refused(node.try_start(&id).await, Code::Unknown, words);
            let status = node.status(&id).await;
            assert_eq!(
                (status.state(), status.exit_code, &*status.reason),
                (ContainerState::ContainerExited, 128, "StartError")
            );
            assert!(status.message.contains(words) && status.finished_at > 0);
        }
    });
}

#[test]
fn a_bad_request_is_refused_with_its_cause_and_leaves_nothing() {
    story(async |node| {
        node.provide("empty", &Image::default().layer(Layer::default().file("a", ""))).await;
        let pod = node.run_pod(host_pod("web")).await;
        let files = node.pod_files();
        type Change = fn(&mut cri::ContainerConfig);
        let changes: [(Change, Code, &str); 9] = [
            (|config| config.image = Some(image("absent")), Code::NotFound, "absent"),
            (|config| config.image = None, Code::InvalidArgument, "needs an image"),
            (
                |config| {
                    (config.image, config.command) =
                        (Some(image("registry.test/empty")), Vec::new())
                },
                Code::InvalidArgument,
                "no command",
            ),
            (
                |config| config.security().run_as_username = "ghost".into(),
                Code::InvalidArgument,
                "ghost",
            ),
            (
                |config| config.security().run_as_user = id(1 << 32),
                Code::InvalidArgument,
                "4294967296",
            ),
            (|config| config.security().privileged = true, Code::InvalidArgument, "privileged"),
            (|config| config.log_path = "../../x".into(), Code::InvalidArgument, "log path"),
            (
                |config| config.envs = vec![cri::KeyValue { key: "A".into(), value: vec![0] }],
                Code::InvalidArgument,
                "NUL",
            ),
            (
                |config| {
                    config.resources().unified = [("../cgroup.kill".into(), "1".into())].into()
                },
                Code::InvalidArgument,
                "not a cgroup setting",
            ),
        ];
        for (change, code, words) in changes {
            assert_refused(node.try_create(&pod, sleeper("app").with(change)).await, code, words);
        }
        assert_refused(node.try_create("f00d", sleeper("app")).await, Code::NotFound, "f00d");
        assert_refused(node.try_start("f00d").await, Code::NotFound, "f00d");
        assert_eq!(node.pod_files(), files);
        node.launch(&pod, sleeper("app")).await;
    });
}

#[test]
fn a_limit_is_enforced_or_refused_and_never_ignored() {
    story(async |node| {
        let pod = node.run_pod(host_pod("web")).await;
        // What the kubelet sends for a pod without limits works on any host.
        let best_effort = container("a", "cat /proc/self/oom_score_adj").with(|config| {
            let resources = config.resources();
            (resources.cpu_shares, resources.cpu_period, resources.oom_score_adj) =
                (2, 100_000, 1000);
            resources.hugepage_limits =
                vec![cri::HugepageLimit { page_size: "2MB".into(), limit: 0 }];
            resources.unified =
                [("memory.oom.group".into(), "1".into()), ("memory.swap.max".into(), "0".into())]
                    .into();
        });
        assert_eq!(node.output(&pod, best_effort).await, "1000\n");

        let limited = container("b", "cat /sys/fs/cgroup/memory.max")
            .with(|config| config.resources().memory_limit_in_bytes = 64 << 20);
        if shell("cat /sys/fs/cgroup/cgroup.controllers").contains("memory") {
            assert_eq!(node.output(&pod, limited).await, "67108864\n");
        } else {
            assert_refused(
                node.try_create(&pod, limited).await,
                Code::FailedPrecondition,
                "controller \"memory\"",
            );
        }
    });
}

#[test]
fn a_running_containers_root_leaves_the_hosts_mount_table() {
    story(async |node| {
        let id = node.launch(&node.run_pod(host_pod("web")).await, sleeper("app")).await;
        until("the unmount", async || !shell("cat /proc/self/mountinfo").contains(&id)).await;
        assert_eq!(
            node.sh(&id, "echo written >/file; cat /file; stat -c %a /").await,
            "written\n755\n"
        );
    });
}

#[test]
pub fn events_tell_a_pods_whole_life() {
    story(async |node| {
        use cri::ContainerEventType::*;
        let mut events = node
            .runtime()
            .get_container_events(cri::GetEventsRequest {})
            .await
            .unwrap()
            .into_inner();
        let pod = node.run_pod(host_pod("web")).await;
        let id = node.launch(&pod, container("app", "exit 4")).await;
        for expected in [
            (&pod, ContainerCreatedEvent),
            (&pod, ContainerStartedEvent),
            (&id, ContainerCreatedEvent),
            (&id, ContainerStartedEvent),
            (&id, ContainerStoppedEvent),
            (&pod, ContainerStoppedEvent),
            (&id, ContainerDeletedEvent),
            (&pod, ContainerDeletedEvent),
        ] {
            if expected == (&pod, ContainerStoppedEvent) {
                node.delete_pod(&pod).await;
            }
            let event = events.message().await.unwrap().unwrap();
            assert_eq!((&event.container_id, event.container_event_type()), expected);
            assert_eq!(event.pod_sandbox_status.unwrap().id, pod);
            assert!(
                expected != (&id, ContainerStoppedEvent)
                    || event.containers_statuses[0].exit_code == 4
            );
        }
    });
}
