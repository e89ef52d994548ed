//! A sandboxed pod's life, where that looks different from the host than a native pod's.

use davit_tests::nri::Reply;
use davit_tests::operator::{assert_fails, assert_shows, operator};
use davit_tests::sandboxed::{HANDLER, Kind};

use super::{on_each_kind, sandbox_spec};
use crate::nri::{adjusted, join};
use crate::prelude::*;
use crate::stats::stats_of;
use crate::streaming::{TERMINAL, attach, hear, say};

on_each_kind! {
    the_sandbox_container_needs_no_image_and_is_told_the_pods_size = sandbox_container,
    a_stop_sends_the_stop_signal_and_then_kills = stops,
    a_start_or_an_exec_that_fails_says_why_and_the_pod_goes_on = failures,
    containers_share_pids_only_as_asked = pids,
    the_sandbox_container_outlasts_its_pods_processes_and_is_known_as_the_pods = first_process,
    a_containers_terminal_can_be_attached_to = terminal,
    each_container_has_its_own_figures = figures,
    plugins_adjust_a_container_and_can_refuse_its_start = plugins,
    what_the_kind_lacks_is_in_the_status_and_is_refused = lacks,
    an_older_davit_would_refuse_the_pods_record = record,
}

fn sandbox_container() {
    story(async |node| {
        let table = Kind::chosen().unwrap().table(", pod_annotations = ['listed.test/*']");
        node.settings = format!("handlers.listing = {table}");
        node.restart().await;
        let config = pod("web").with(|config| {
            let annotations = ["listed.test/a", "other.test/b"].map(|key| (key.into(), "1".into()));
            config.annotations = annotations.into();
            let size = config.resources();
            (size.memory_limit_in_bytes, size.cpu_quota, size.cpu_period) =
                (1 << 30, 200_000, 100_000);
            let overhead =
                cri::LinuxContainerResources { memory_limit_in_bytes: 99, ..Default::default() };
            config.linux.as_mut().unwrap().overhead = Some(overhead);
        });
        let pod = node.try_run_pod_with(config, "listing").await.unwrap();

        let annotations = &sandbox_spec(&pod)["annotations"];
        for (key, value) in [
            ("io.kubernetes.cri.container-type", json!("sandbox")),
            ("io.kubernetes.cri.sandbox-id", json!(pod)),
            ("io.kubernetes.cri.sandbox-memory", json!("1073741824")),
            ("io.kubernetes.cri.sandbox-cpu-quota", json!("200000")),
            ("davit.sandbox-overhead-memory", json!("99")),
            ("listed.test/a", json!("1")),
            ("other.test/b", json!(null)),
        ] {
            assert_eq!(annotations[key], value, "{key}");
        }
        let seen = node.output(&pod, container("a", "hostname; ip -o addr show eth0")).await;
        assert!(seen.starts_with("web\n") && seen.contains(&node.pod_ip(&pod).await), "{seen}");
        let images = node.images().list_images(cri::ListImagesRequest::default()).await.unwrap();
        assert_eq!(images.into_inner().images.len(), 1);
        let steps = ["network", "start the sandbox container", "a: start the container"];
        assert_shows(&operator("davit trace web"), &steps);
    });
}

fn stops() {
    story(async |node| {
        let pod = node.run_pod(pod("web")).await;
        for (name, trap, grace, code) in [("a", "exit 6", 100, 6), ("b", "echo heard", 1, 137)] {
            let script =
                format!("trap '{trap}' USR2; echo ready; while :; do sleep 999 & wait; done");
            let config =
                container(name, &script).with(|it| it.set_stop_signal(cri::Signal::Sigusr2));
            let id = node.launch(&pod, config).await;
            node.wait_for_log(&id, "ready").await;
            node.try_stop(&id, grace).await.unwrap();
            let status = node.status(&id).await;
            assert_eq!((status.exit_code, &*status.reason), (code, "Error"));
        }
    });
}

fn failures() {
    story(async |node| {
        let pod = node.run_pod(pod("web")).await;
        let missing = container("a", "").with(|config| config.command = vec!["nope".into()]);
        let id = node.try_create(&pod, missing).await.unwrap();
        assert_refused(node.try_start(&id).await, Code::Unknown, "\"nope\"");
        assert_eq!(node.status(&id).await.reason, "StartError");

        let id = node.launch(&pod, sleeper("b")).await;
        assert_refused(node.try_exec(&id, &["nope"], 0).await, Code::Unknown, "\"nope\"");
        let reply =
            node.try_exec(&id, &["sh", "-c", "echo a; echo b >&2; exit 3"], 0).await.unwrap();
        assert_eq!(
            (&*reply.stdout, &*reply.stderr, reply.exit_code),
            (&b"a\n"[..], &b"b\n"[..], 3)
        );
    });
}

fn pids() {
    story(async |node| {
        let in_pod =
            |config: &mut cri::ContainerConfig| config.namespaces().set_pid(NamespaceMode::Pod);
        let shared = pod("shared").with(|config| config.namespaces().set_pid(NamespaceMode::Pod));
        let (shared, apart) = (node.run_pod(shared).await, node.run_pod(pod("apart")).await);
        let count = |name| container(name, "ps | grep -c '[s]leep 1000000'; true");
        node.launch(&shared, sleeper("a").with(in_pod)).await;
        let leaver = container("b", "sh -c 'exec sleep 1000000' & sleep 0.1");
        node.exit_of(&node.launch(&shared, leaver.with(in_pod)).await).await;
        assert_eq!(node.output(&shared, count("c").with(in_pod)).await, "1\n");

        let target = node.launch(&apart, sleeper("a")).await;
        assert_eq!(node.output(&apart, count("b")).await, "0\n");
        let joining = count("c").with(|config| {
            config.namespaces().set_pid(NamespaceMode::Target);
            config.namespaces().target_id = target;
        });
        assert_eq!(node.output(&apart, joining).await, "1\n");
    });
}

fn first_process() {
    story(async |node| {
        let in_pod =
            |config: &mut cri::ContainerConfig| config.namespaces().set_pid(NamespaceMode::Pod);
        let shared = pod("shared").with(|config| config.namespaces().set_pid(NamespaceMode::Pod));
        let pod = node.run_pod(shared).await;
        let first = node.launch(&pod, sleeper("a").with(in_pod)).await;
        let second = node.launch(&pod, sleeper("b").with(in_pod)).await;
        node.try_stop(&first, 0).await.unwrap();
        let find = "ps | awk '/[d]avit-runtime sandbox/ { print $1; exit }'";
        let pid = node.sh(&second, &format!("pid=$({find}); kill -HUP $pid; echo $pid")).await;
        assert_eq!(node.sh(&second, find).await, pid);

        if Kind::chosen() == Some(Kind::Shim) {
            let pid = shell("pgrep -f '^/davit-runtime sandbox'");
            assert_shows(&operator(&format!("davit ps --pid {}", pid.trim())), &["shared"]);
        }
    });
}

fn terminal() {
    story(async |node| {
        let config = container("app", "read word; stty size; echo \"got $word\"")
            .with(|config| (config.stdin, config.tty) = (true, true));
        let id = node.launch(&node.run_pod(pod("web")).await, config).await;
        drop(attach(node, &id, TERMINAL).await);
        let mut client = attach(node, &id, TERMINAL).await;
        say(&mut client, "it\r").await;
        hear(&mut client, "got it\r\n").await;
        assert_eq!(node.exit_of(&id).await.exit_code, 0);
        assert!(node.log(&id).await.ends_with("got it\n"));
    });
}

fn figures() {
    story(async |node| {
        let pod = node.run_pod(pod("web")).await;
        let idle = node.launch(&pod, sleeper("idle")).await;
        let busy = node.launch(&pod, container("busy", "while :; do :; done")).await;
        let nanos =
            async |id| stats_of(node, id).await.cpu.unwrap().usage_core_nano_seconds.unwrap().value;
        until("the one to use more", async || {
            nanos(&busy).await > nanos(&idle).await + 200_000_000
        })
        .await;
        node.try_stop(&busy, 0).await.unwrap();

        let linux = eventually("one process to be left", async || {
            let request = cri::ListPodSandboxStatsRequest::default();
            let mut all =
                node.runtime().list_pod_sandbox_stats(request).await.unwrap().into_inner();
            all.stats
                .remove(0)
                .linux
                .filter(|it| it.process.unwrap().process_count.unwrap().value == 1)
        })
        .await;
        assert!(linux.cpu.unwrap().usage_core_nano_seconds.unwrap().value > 200_000_000);
        assert_eq!(linux.network.unwrap().default_interface.unwrap().name, "eth0");
        assert!(linux.containers[0].memory.unwrap().working_set_bytes.unwrap().value > 0);
        assert!(linux.containers[1].cpu.is_none());
    });
}

fn plugins() {
    crate::nri::story(async |node| {
        let (plugin, pod) = (join("10-a").await, node.run_pod(pod("web")).await);
        let config = adjusted(container("a", "echo $A"), json!({"10-a": {"env": ["A=b"]}}));
        assert_eq!(node.output(&pod, config).await, "b\n");
        plugin.heard("StopContainer").await;

        plugin.reply("StartContainer", Reply::Error("not today"));
        let id = node.try_create(&pod, container("b", "echo ran")).await.unwrap();
        assert_refused(node.try_start(&id).await, Code::Unknown, "not today");
        assert_eq!((&*node.exit_of(&id).await.reason, &*node.log(&id).await), ("StartError", ""));
    });
}

fn lacks() {
    story(async |node| {
        let status = node.runtime().status(cri::StatusRequest { verbose: true }).await.unwrap();
        let cri::StatusResponse { info, runtime_handlers, .. } = status.into_inner();
        let offered = runtime_handlers.iter().find(|handler| handler.name == HANDLER).unwrap();
        assert!(!offered.features.unwrap().user_namespaces);
        let lacks: serde_json::Value = serde_json::from_str(&info["handlersLack"]).unwrap();
        assert_eq!(Vec::from_iter(lacks.as_object().unwrap().keys()), [HANDLER]);
        assert!(lacks[HANDLER].as_array().unwrap().contains(&json!("checkpoints")));

        let mapped = pod("mapped")
            .with(|config| config.namespaces().userns_options = crate::security::user_namespace());
        assert_refused(node.try_run_pod(mapped).await, Code::InvalidArgument, "user namespaces");
        let (pod, out) = (node.run_pod(pod("web")).await, scratch().join("out"));
        let id = node.launch(&pod, sleeper("a")).await;
        for saved in [
            node.try_checkpoint_pod(&pod, &[&id], &out).await,
            node.try_checkpoint(&id, &out.join("a.tar"), 0).await,
        ] {
            assert_refused(saved, Code::Unimplemented, "a checkpoint is not possible in a sandbox");
        }
        if Kind::chosen() == Some(Kind::Runsc) {
            assert_fails("davit cp web:/etc/passwd .", 1, "not possible in a sandbox");
        } else {
            assert_shows(&operator("davit cp web:/etc/passwd .; cat passwd"), &["root:"]);
        }
    });
}

fn record() {
    story(async |node| {
        let own = node.try_run_pod_with(pod("own"), "davit").await.unwrap();
        let sandboxed = node.run_pod(pod("web")).await;
        let version = |id| std::fs::read(node.root.join("pods").join(id)).unwrap()[5];
        assert_eq!((version(&own), version(&sandboxed)), (1, 2));
    });
}
