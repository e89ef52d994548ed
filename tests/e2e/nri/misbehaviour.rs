//! Plugins that are slow, frozen, gone or out of their minds.

use std::io::Read;

use davit_tests::nri::wire::{self, REQUEST, RESPONSE, TO_DAEMON, TO_PLUGIN};
use prost::Message;

use super::*;

fn greeted(name: &str) -> cri::ContainerConfig {
    adjusted(container(name, "echo $GREETING"), json!({"90-sound": {"env": ["GREETING=hello"]}}))
}

fn assert_closed(mut socket: std::os::unix::net::UnixStream) {
    socket.set_read_timeout(Some(davit_tests::PATIENCE / 2)).unwrap();
    assert_eq!(socket.read(&mut [0]).unwrap(), 0);
}

#[test]
fn lists_statuses_statistics_and_execs_do_not_wait_for_a_plugin() {
    story(async |node| {
        let pod = node.run_pod(host_pod("web")).await;
        let bystander = node.launch(&pod, sleeper("bystander")).await;
        let look = async |_| {
            assert_eq!(node.pods(Default::default()).await[0].id, pod);
            assert_eq!(node.pod_status(&pod).await.id, pod);
            for container in node.containers(Default::default()).await {
                assert_eq!(node.details(&container.id).await["sandboxID"], pod);
            }
            let stats = node
                .runtime()
                .list_container_stats(cri::ListContainerStatsRequest::default())
                .await;
            let stats = stats.unwrap().into_inner().stats;
            assert!(stats.iter().any(|one| one.attributes.as_ref().unwrap().id == bystander));
            let stats = node
                .runtime()
                .list_pod_sandbox_stats(cri::ListPodSandboxStatsRequest::default())
                .await;
            assert_eq!(stats.unwrap().into_inner().stats.len(), 1);
            assert_eq!(node.sh(&bystander, "echo alive").await, "alive\n");
            assert!(node.runtime_ready().await.status);
        };
        let plugin = Plugin::named("10-slow");
        let hold = plugin.hold("Synchronize");
        plugin.register(connect(SOCKET)).await.unwrap();
        look(hold.reached().await).await;
        drop(hold);

        let id = plugin
            .hold("CreateContainer")
            .during(node.try_create(&pod, sleeper("a")), &look)
            .await
            .unwrap();
        plugin.hold("StartContainer").during(node.try_start(&id), &look).await.unwrap();
        plugin
            .hold("UpdateContainer")
            .during(try_update(node, &bystander, depth(5)), &look)
            .await
            .unwrap();
        plugin.hold("StopContainer").during(node.try_stop(&id, 0), &look).await.unwrap();
        plugin.hold("RemoveContainer").during(node.try_remove(&id), &look).await.unwrap();
    });
}

#[test]
fn a_silent_plugin_is_dropped_and_the_call_goes_on_without_it() {
    impatient_story(async |node| {
        let mute = connect(SOCKET);
        let _sound = join("90-sound").await;
        let joining = Plugin::named("20-joining");
        joining.reply("Synchronize", Reply::Silence);
        let joining = joining.join().await;
        let pod = node.run_pod(host_pod("web")).await;
        joining.ended().await;
        assert_closed(mute);

        for method in ["CreateContainer", "StartContainer"] {
            let frozen = join("10-frozen").await;
            frozen.reply(method, Reply::Silence);
            assert_eq!(node.output(&pod, greeted("a")).await, "hello\n");
            frozen.ended().await;
            assert_eq!(frozen.take_events().pop().unwrap().method, method);
        }
    });
}

#[test]
fn a_plugin_that_hangs_up_at_any_event_costs_no_pod() {
    story(async |node| {
        let _sound = join("90-sound").await;
        let mut plugins = Vec::new();
        // A validator's silence is a rejection.
        for event in (1..Event::ValidateContainerAdjustment as i32)
            .map(|number| Event::try_from(number).unwrap())
        {
            let plugin = Plugin::named("10-frail").wanting(&[event]).join().await;
            plugin.reply(event.method(), Reply::HangUp);
            plugins.push((plugin, event));
        }
        let pod = node.run_pod(host_pod("web")).await;
        assert_eq!(node.output(&pod, greeted("a")).await, "hello\n");
        try_update(node, &node.launch(&pod, sleeper("b")).await, depth(5)).await.unwrap();
        try_update_pod(node, &pod).await.unwrap();
        node.delete_pod(&pod).await;
        for (plugin, event) in plugins {
            assert_eq!(plugin.take_names(), event.method());
        }
    });
}

#[test]
fn a_plugin_that_breaks_the_protocol_is_dropped_at_once() {
    story(async |node| {
        let (_sound, pod) = (join("90-sound").await, node.run_pod(host_pod("web")).await);
        let with_args = |count| {
            let adjust = Some(nri::ContainerAdjustment {
                args: vec!["x".into(); count],
                ..Default::default()
            });
            Reply::with(nri::CreateContainerResponse { adjust, ..Default::default() })
        };
        let too_long = |channel, kind| wire::frame(channel, &wire::header((4 << 20) + 1, 1, kind));
        for (fault, reply) in [
            ("text", Reply::Bytes(b"HTTP/1.1 200 OK\r\n\r\n".to_vec())),
            ("a long answer", Reply::Bytes(too_long(TO_PLUGIN, RESPONSE))),
            ("a long call", Reply::Bytes(too_long(TO_DAEMON, REQUEST))),
            (
                "an answer on another stream",
                Reply::Bytes(wire::framed(TO_PLUGIN, 999, RESPONSE, &[])),
            ),
            ("empty frames", Reply::Bytes(wire::frame(TO_PLUGIN, &[]).repeat(65))),
            ("unknown channels", Reply::Bytes(wire::frame(7, b"x").repeat(65))),
            ("no protobuf", Reply::Payload(vec![0xff; 20])),
            ("too many values", with_args(400_001)),
        ] {
            let babbler = join("10-babbler").await;
            babbler.reply("CreateContainer", reply);
            // Well before the daemon's own timeout, which would hide a fault that it overlooked.
            let output =
                tokio::time::timeout(davit_tests::PATIENCE / 2, node.output(&pod, greeted("a")));
            assert_eq!(output.await.expect(fault), "hello\n", "{fault}");
            babbler.ended().await;
        }

        let unasked = join("10-unasked").await;
        node.try_create(&pod, sleeper("b")).await.unwrap();
        unasked.send(&wire::framed(TO_PLUGIN, 999, RESPONSE, &[]));
        unasked.ended().await;

        let untidy = join("10-untidy").await;
        untidy.send(&[wire::frame(TO_PLUGIN, &[]), wire::frame(7, b"x")].concat().repeat(32));
        untidy.ask::<nri::Empty>("Unheard", nri::Empty {}).await.unwrap_err();
        node.try_create(&pod, sleeper("a")).await.unwrap();
        assert_eq!(untidy.calls("PostCreateContainer").len(), 1);
    });
}

#[test]
fn a_plugin_that_floods_the_daemon_with_calls_is_dropped() {
    story(async |node| {
        let id = node.launch(&node.run_pod(host_pod("web")).await, sleeper("a")).await;
        let plugin = join("10-flood").await;
        let request = nri::UpdateContainersRequest {
            update: vec![update(&id, children(2))],
            evict: Vec::new(),
        };
        let (service, method) = (nri::RUNTIME.into(), "UpdateContainers".into());
        let call =
            wire::Request { service, method, payload: request.encode_to_vec() }.encode_to_vec();
        let calls = (1..500).map(|number| wire::framed(TO_DAEMON, 2 * number + 1, REQUEST, &call));
        plugin.send(&calls.collect::<Vec<_>>().concat());
        plugin.ended().await;
        assert_eq!(node.sh(&id, "echo alive").await, "alive\n");
    });
}

#[test]
fn a_connection_beyond_the_limit_is_closed_and_idle_ones_hold_up_nobody() {
    story(async |node| {
        let idle: Vec<_> = (0..63).map(|_| connect(SOCKET)).collect();
        let _sound = join("90-sound").await;
        assert_closed(connect(SOCKET));
        assert_eq!(
            node.output(&node.run_pod(host_pod("web")).await, greeted("a")).await,
            "hello\n"
        );
        drop(idle);
        until("room", async || Plugin::named("10-a").register(connect(SOCKET)).await.is_ok()).await;
    });
}
