//! What is particular to gVisor.

use davit_tests::sandboxed::Kind;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::prelude::*;

const OWN_STACK: &str = "netstack";

/// Adds a handler with runsc's default flags.
///
/// Debian's runsc takes a network namespace for the host's if that has `net.core.rmem_default`, as
/// every one has on kernels after Linux 6.10. There that file is hidden from a sandbox's start.
async fn add_own_stack(node: &mut Node) {
    let mut path = Kind::Runsc.program();
    if shell("unshare --net ls /proc/sys/net/core").contains("rmem_default") {
        let script = format!(
            r#"#!/bin/sh
            for id; do :; done
            case "$*" in *" start $id") [ -d {STATE}/pods/$id ] &&
                exec unshare --mount sh -c 'mount -t tmpfs none /proc/sys && mkdir /proc/sys/vm &&
                    echo 65536 >/proc/sys/vm/mmap_min_addr && exec "$@"' sh {path:?} "$@"
            esac
            exec {path:?} "$@""#,
            STATE = node::STATE
        );
        path = scratch().join("runsc");
        davit_linux::file::replace(&path, script.as_bytes(), 0o755).unwrap();
    }
    node.settings = format!("handlers.{OWN_STACK} = {{ kind = 'runsc', path = {path:?} }}");
    node.restart().await;
}

#[test]
fn a_container_runs_on_gvisors_kernel() {
    Kind::Runsc.run(|| {
        story(async |node| {
            let pod = node.run_pod(pod("web")).await;
            assert!(node.output(&pod, container("a", "dmesg")).await.contains("Starting gVisor"));
        });
    });
}

#[test]
fn a_container_outlives_the_runsc_that_waits_for_it() {
    Kind::Runsc.run(|| {
        story(async |node| {
            let config = container("a", "until [ -e /go ]; do sleep 0.01; done; exit 6");
            let id = node.launch(&node.run_pod(pod("web")).await, config).await;
            let find = || shell(&format!("pgrep -f ' [w]ait {id}' || true")).trim().parse().ok();
            let waiter = eventually("runsc wait", async || find()).await;
            process::signal(waiter, Signal::KILL);
            until("another", async || find().is_some_and(|pid| pid != waiter)).await;
            let _ = node.try_exec(&id, &["touch", "/go"], 0).await;
            assert_eq!(node.exit_of(&id).await.exit_code, 6);
        });
    });
}

#[test]
fn its_own_network_stack_takes_the_pods_address_and_ports_are_forwarded_into_it() {
    story(async |node| {
        add_own_stack(node).await;
        let name = node.provide("probe", &Image::busybox().layer(Layer::default().probe())).await;
        let pod = node.try_run_pod_with(pod("web"), OWN_STACK).await.unwrap();
        for (server, address) in [("outer", "0.0.0.0:80"), ("inner", "127.0.0.1:81")] {
            let config = container(server, &format!("probe echo {address}"));
            let id = node.launch(&pod, config.with(|it| it.image = Some(image(&name)))).await;
            node.wait_for_log(&id, "listening").await;
        }
        let ip = node.pod_ip(&pod).await;
        assert!(!shell(&format!("ip -n davit-{pod} addr")).contains(&ip));
        let mut direct = tokio::net::TcpStream::connect((&*ip, 80)).await.unwrap();
        direct.write_all(b"a").await.unwrap();
        assert_eq!(direct.read_u8().await.unwrap(), b'a');

        let session = crate::streaming::forward(node, &pod).await;
        let mut forwarded = session.open(81).await.unwrap().stream;
        forwarded.write_all(b"b").await.unwrap();
        assert_eq!(forwarded.read_u8().await.unwrap(), b'b');
        session.open(82).await.unwrap().outcome.await.unwrap_err();
    });
}

#[test]
fn what_gvisor_would_pass_over_is_refused_by_name() {
    story(async |node| {
        add_own_stack(node).await;
        let sysctl = [("net.ipv4.ip_default_ttl".into(), "7".into())];
        for (config, words) in [
            (host_pod("a"), "host network"),
            (pod("b").with(|it| it.namespaces().set_pid(NamespaceMode::Node)), "host PID"),
            (pod("c").with(|it| it.namespaces().set_ipc(NamespaceMode::Node)), "host IPC"),
            (pod("d").with(|it| it.linux.as_mut().unwrap().sysctls = sysctl.into()), "default_ttl"),
        ] {
            let refused = node.try_run_pod_with(config, OWN_STACK).await;
            assert_refused(refused, Code::InvalidArgument, words);
        }
        let pod = node.try_run_pod_with(pod("e"), OWN_STACK).await.unwrap();
        let masked = sleeper("a").with(|it| {
            it.security().masked_paths = ["/proc/kcore", "/etc/shadow"].map(Into::into).into()
        });
        assert_refused(node.try_create(&pod, masked).await, Code::InvalidArgument, "/etc/shadow");
    });
}

#[test]
fn a_seccomp_profile_is_refused_unless_gvisor_is_told_to_apply_it() {
    Kind::Runsc.run(|| {
        story(async |node| {
            let table = Kind::Runsc.table("").replace("host'", "host', '--oci-seccomp'");
            node.settings = format!("handlers.filtering = {table}");
            node.restart().await;
            let (path, rule) = (
                scratch().join("profile"),
                json!({"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO"}),
            );
            let profile = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]});
            std::fs::write(&path, profile.to_string()).unwrap();
            let config = container("a", "mkdir /a 2>&1; true").with(|config| {
                let profile = config.security().seccomp.insert(Default::default());
                profile.set_profile_type(cri::security_profile::ProfileType::Localhost);
                profile.localhost_ref = path.to_str().unwrap().into();
            });
            let refused = node.try_create(&node.run_pod(pod("a")).await, config.clone()).await;
            assert_refused(refused, Code::InvalidArgument, "--oci-seccomp");
            let pod = node.try_run_pod_with(pod("b"), "filtering").await.unwrap();
            assert!(node.output(&pod, config).await.contains("not permitted"));
        });
    });
}
