//! Pods where SELinux enforces. `make test-selinux` runs these in a guest with the reference policy.

mod labels;
mod volumes;

use davit_tests::isolation::Host;
use davit_tests::node::story_on;
use davit_tests::operator::{assert_shows, operator};
use davit_tests::sandboxed::{HANDLER, Kind};

use crate::checkpoints::{find_criu, resume};
use crate::prelude::*;
use crate::security::user_namespace;

/// A story in which the policy must deny nothing, but for what [`denials`] has been asked about.
fn enforced(body: impl AsyncFnOnce(&mut Node)) {
    story_on(Host::Systemd, async |node| {
        assert_eq!(shell("getenforce"), "Enforcing\n");
        // The node's /run is new, and has none of the labels that a boot gives.
        node.crash();
        shell("restorecon /run /run/davit");
        denials().await;
        node.restart().await;
        body(node).await;
        node.delete_all_pods().await;
        assert_eq!(denials().await, "");
    });
}

/// Those since the last call. The audit log is in order, so they are all there once a mark is.
async fn denials() -> String {
    let mark = format!("davit-mark-{}", davit_linux::clock::now());
    shell(&format!("auditctl -m {mark}"));
    let read = async || {
        let log = std::fs::read_to_string("/var/log/audit/audit.log").unwrap();
        Some(log.split_once(&mark)?.0.rsplit("davit-mark-").next()?.to_owned())
    };
    let since = eventually("the mark in the audit log", read).await;
    let is_denial = |line: &&str| line.contains(" denied ") || line.contains("SELINUX_ERR");
    since.split_inclusive('\n').filter(is_denial).collect()
}

async fn label_of(node: &Node, id: &str) -> String {
    let label = shell(&format!("tr -d '\\0' </proc/{}/attr/current", node.pid(id).await));
    assert_eq!(node.sh(id, "tr -d '\\0' </proc/self/attr/current").await, label, "that of an exec");
    label
}

fn level_in(label: &str) -> &str {
    label.splitn(4, ':').last().unwrap()
}

fn options(kind: &str, level: &str) -> Option<cri::SeLinuxOption> {
    Some(cri::SeLinuxOption { r#type: kind.into(), level: level.into(), ..Default::default() })
}

fn relabelled(host: impl AsRef<Path>, inside: &str) -> cri::Mount {
    cri::Mount { selinux_relabel: true, ..volume(host, inside) }
}

#[test]
#[ignore = "runs in its own guest: make test-selinux"]
fn a_pods_whole_life_is_denied_nothing() {
    enforced(async |node| {
        let ports = json!({"type": "portmap", "capabilities": {"portMappings": true}});
        let mut bridge = node::bridge();
        bridge["ipMasq"] = true.into();
        node::set_network(&json!([bridge, ports]));
        let with_volume = Image::busybox().layer(Layer::default().file("data/seed", "seed"));
        let app = node.provide("app", &with_volume.with("Volumes", json!({"/data": {}}))).await;
        let mapped = |options: &mut cri::NamespaceOption| options.userns_options = user_namespace();
        let shared = |options: &mut cri::NamespaceOption| options.set_pid(NamespaceMode::Pod);
        let kinds: [&dyn Fn(&mut cri::NamespaceOption); 4] =
            [&|_| (), &shared, &mapped, &|options| (mapped(options), shared(options)).1];
        for (number, kind) in kinds.into_iter().enumerate() {
            let name = format!("web{number}");
            let pod = node.run_pod(pod(&name).with(|it| kind(it.namespaces()))).await;
            let config =
                container("app", "echo ready; exec httpd -f -p 8080 -h /data").with(|it| {
                    kind(it.namespaces());
                    (it.image, it.tty) = (Some(image(&app)), number == 1);
                    it.security().masked_paths = vec!["/sys/firmware".into(), "/proc/keys".into()];
                    let tools = cri::Mount {
                        image: Some(image(BUSYBOX)),
                        readonly: true,
                        ..volume("", "/tools")
                    };
                    it.mounts = vec![tools];
                });
            let id = node.launch(&pod, config).await;
            node.wait_for_log(&id, "ready").await;
            let script = "echo x | tee /new /data/new /dev/shm/new -a /etc/hosts /etc/passwd >/dev/null
                touch /dev/mqueue/queue; ls /sys/firmware; ps >/dev/null; cat /etc/resolv.conf >/dev/null
                /tools/bin/busybox cat /data/seed";
            assert_eq!(node.sh(&id, script).await, "seed");
            let fetch = format!("busybox wget -qO- http://{}:8080/seed", node.pod_ip(&pod).await);
            until("the server", async || shell(&format!("{fetch} || true")) == "seed").await;
            assert_eq!(operator(&format!("echo in | davit exec -i {name} cat")), "in\n");
            assert_eq!(
                operator(&format!("davit debug {name} cat new /proc/1/mounts | head -1")),
                "x\n"
            );
            node.restart().await;
            node.listed_stats(&id).await.unwrap();
            node.try_stop_pod(&pod).await.unwrap();
            let remains = operator(&format!("davit debug {name} cat new data/seed 2>/dev/null"));
            assert_eq!(remains, "x\nseed");
        }
        assert_shows(&operator("davit doctor"), &["ok", "selinux", "enforcing; pods are labelled"]);
    });
}

#[test]
#[ignore = "runs in its own guest: make test-selinux"]
fn a_criu_without_selinux_is_refused_before_it_can_harm_a_container() {
    enforced(async |node| {
        find_criu(node).await;
        let web = node.run_pod(host_pod("web")).await;
        let id = node.launch(&web, sleeper("a")).await;
        // The pod stays confined.
        node.settings = "allow_unlabelled_containers = true".into();
        node.restart().await;
        let refused = node.try_checkpoint_pod(&web, &[&id], &scratch().join("saved")).await;
        assert_refused(refused, Code::FailedPrecondition, "built without SELinux");
        assert_eq!(node.sh(&id, "echo alive").await, "alive\n");
    });
}

#[test]
#[ignore = "needs a CRIU with SELinux on PATH: make test-selinux"]
fn a_restored_pod_has_a_level_of_its_own() {
    enforced(async |node| {
        let app =
            node.provide("app", &Image::busybox().with("Volumes", json!({"/data": {}}))).await;
        let script = "echo kept | tee /file /data/file; echo ready; while :; do sleep 999; done";
        let configs = [container("a", script).with(|it| it.image = Some(image(&app)))];
        let (web, dir) = (node.run_pod(host_pod("web")).await, scratch().join("saved"));
        let id = node.launch(&web, configs[0].clone()).await;
        node.wait_for_log(&id, "ready").await;
        node.try_checkpoint_pod(&web, &[&id], &dir).await.unwrap();

        shell("setsebool container_use_host_all_caps on");
        let (copy, ids) = resume(node, &dir, host_pod("copy"), &configs).await;
        shell("setsebool container_use_host_all_caps off");
        let label = label_of(node, &ids[0]).await;
        assert_ne!(label, label_of(node, &id).await);
        assert_eq!(label, label_of(node, &node.launch(&copy, sleeper("b")).await).await);
        assert_eq!(node.sh(&ids[0], "touch /data/new; cat /file /data/file").await, "kept\nkept\n");
    });
}

#[test]
#[ignore = "runs in its own guest: make test-selinux"]
fn other_runtimes_get_the_labels_if_they_can_take_them() {
    enforced(async |node| {
        let table = |name, kind: Kind| format!("handlers.{name} = {}\n", kind.table(""));
        node.settings = table(HANDLER, Kind::Shim) + &table("gvisor", Kind::Runsc);
        node.restart().await;
        let asking = |name| {
            host_pod(name).with(|it| it.security().selinux_options = options("", "s0:c1,c2"))
        };
        let own = || container("a", "touch /new; tr -d '\\0' </proc/self/attr/current");
        for handler in ["runc", "crun", HANDLER] {
            let pod = node.try_run_pod_with(asking(handler), handler).await.unwrap();
            let label = node.output(&pod, own()).await;
            assert_eq!(label.trim_end(), "system_u:system_r:container_t:s0:c1,c2", "{handler}");
        }
        let refused = node.try_run_pod_with(asking("gvisor"), "gvisor").await;
        assert_refused(refused, Code::Unimplemented, "selinux_options");
        let pod = node.try_run_pod_with(host_pod("gvisor"), "gvisor").await.unwrap();
        assert_eq!(node.output(&pod, container("a", "echo hello")).await, "hello\n");
    });
}
