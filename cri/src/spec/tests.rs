//! Whole specs, against those in `cri/tests/snapshots`. `INSTA_UPDATE=always` rewrites those.

use davit_proto::cri::{self, NamespaceMode};
use serde::Deserialize;
use serde_json::{Value, json};

use super::*;
use crate::host::devices::DeviceNode;
use crate::host::rlimits::Rlimit;

type Security = cri::LinuxContainerSecurityContext;

/// As in a pod with these namespaces, on a host that has everything.
fn build(namespaces: cri::NamespaceOption, security: Security, mounts: Vec<cri::Mount>) -> Spec {
    let host = Host {
        architecture: "x86_64",
        controllers: ["cpu", "memory"].map(String::from).into(),
        capabilities: ["CHOWN", "KILL", "NET_RAW", "SYS_ADMIN"].map(String::from).into(),
        rlimits: vec![Rlimit { kind: "RLIMIT_NOFILE".into(), soft: 1024, hard: 1024 }],
        swap_accounting: true,
        ..Host::default()
    };
    let hostname = if namespaces.network() == NamespaceMode::Node { "" } else { "web" }.into();
    let mut pod = cri::PodSandboxConfig { hostname, ..Default::default() };
    pod.metadata.get_or_insert_default().name = "web".into();
    let context = pod.linux.get_or_insert_default().security_context.get_or_insert_default();
    (context.namespace_options, context.privileged) = (Some(namespaces), security.privileged);
    let pod = PodRequest::parse(pod, String::new(), "davit").unwrap();

    let envs = vec![cri::KeyValue { key: "KEY".into(), value: b"\xff".into() }];
    let mut config = cri::ContainerConfig { envs, mounts, ..Default::default() };
    config.metadata.get_or_insert_default().name = "app".into();
    config.image.get_or_insert_default().image = "app".into();
    let linux = config.linux.get_or_insert_default();
    let limits = linux.resources.get_or_insert_default();
    (limits.cpu_shares, limits.memory_limit_in_bytes, limits.oom_score_adj) = (2, 1 << 20, -997);
    linux.security_context = Some(security);
    let request = ContainerRequest::parse(config, None, &pod).unwrap();

    let network = Namespace { kind: NamespaceKind::Network, path: Some("/pins/net".into()) };
    let shared = Vec::from_iter(pod.isolation.network.then_some(network));
    let (cmd, env) = (vec!["serve".into()], vec!["PATH=/bin".into(), "MODE=image".into()]);
    let facts = Facts {
        host: &host,
        handler: &HandlerSettings::default(),
        image_name: "app:1",
        node_name: "node".into(),
        pod_id: &PodId::parse(&"a".repeat(64)).unwrap(),
        pod: &pod,
        image: &RunConfig { cmd, env, ..Default::default() },
        place: Place { cgroup: "/pod/app".into(), shared, pid: None },
        user: User::new(7, 8, vec![8, 9]).unwrap(),
        volumes: &request.volumes,
        etc: "/pod/etc".as_ref(),
        shm: "/pod/shm".as_ref(),
        devices: vec![device("/dev/fuse", "rw")],
        apparmor: Some("profile".into()),
        labels: None,
        seccomp: Some(json!({"defaultAction": "SCMP_ACT_LOG", "unheardOf": [1], "flags": null})),
    };
    Spec::build(&request, facts).unwrap()
}

fn device(path: &str, permissions: &str) -> Device {
    let node = DeviceNode { path: path.into(), kind: "c".into(), major: 10, ..Default::default() };
    Device::new(node, permissions).unwrap()
}

fn volume(inside: &str) -> cri::Mount {
    cri::Mount { host_path: "/host".into(), container_path: inside.into(), ..Default::default() }
}

fn written(spec: &Spec) -> Value {
    serde_json::from_slice(&to_json(spec).unwrap()).unwrap()
}

fn assert_matches(name: &str, spec: &Spec) {
    insta::with_settings!({
        snapshot_path => "../../tests/snapshots", prepend_module_to_snapshot => false, omit_expression => true
    }, { insta::assert_snapshot!(name, format!("{:#}", written(spec))) });
}

#[test]
fn an_ordinary_container_is_confined() {
    let security = Security {
        seccomp: Some(Default::default()),
        masked_paths: vec!["/proc/kcore".into()],
        readonly_paths: vec!["/proc/sys".into()],
        readonly_rootfs: true,
        no_new_privs: true,
        ..Default::default()
    };
    let secret = cri::Mount { readonly: true, recursive_read_only: true, ..volume("/run/a/b") };
    let spec = build(Default::default(), security, vec![secret, volume("/etc/hosts")]);
    assert_matches("ordinary", &spec);
}

#[test]
fn a_privileged_container_is_not() {
    let masked_paths = vec!["/proc/kcore".into()];
    let seccomp = Some(Default::default());
    let security = Security { privileged: true, seccomp, masked_paths, ..Default::default() };
    let mut dev = volume("/dev");
    dev.set_propagation(cri::MountPropagation::PropagationBidirectional);
    let spec = build(Default::default(), security, vec![dev]);
    assert_matches("privileged", &spec);
}

#[test]
fn a_user_namespace_is_mapped_and_a_users_profile_stays_raw() {
    let range = vec![cri::IdMapping { container_id: 0, host_id: 1 << 16, length: 1 << 16 }];
    let user =
        cri::UserNamespace { uids: range.clone(), gids: range.clone(), ..Default::default() };
    let mut namespaces = cri::NamespaceOption { userns_options: Some(user), ..Default::default() };
    namespaces.set_network(NamespaceMode::Node);
    let mut security =
        Security { seccomp_profile_path: "localhost//p".into(), ..Default::default() };
    security.capabilities.get_or_insert_default().drop_capabilities = vec!["ALL".into()];
    let mapped = cri::Mount { uid_mappings: range.clone(), gid_mappings: range, ..volume("/data") };
    let spec = build(namespaces, security, vec![mapped]);
    assert_matches("user-namespace", &spec);
}

#[test]
fn edits_take_the_place_of_what_was_there() {
    let edits = Edits {
        env: vec!["MODE=edit".into(), "KEY=text".into()],
        groups: vec![9, 44],
        devices: vec![device("/dev/fuse", "none"), device("/dev/gpu", "")],
        mounts: vec![Mount::new("/dev/shm".as_ref(), "tmpfs", "shm".as_ref(), "size=1g")],
        hooks: vec![(Stage::CreateRuntime, Hook::deserialize(json!({"path": "/hook"})).unwrap())],
        resources: Some(Resources::default()),
        ..Edits::default()
    };
    let spec = build(Default::default(), Security::default(), Vec::new()).apply(edits).unwrap();
    assert_matches("edited", &spec);
}

#[test]
fn what_a_handler_has_added_to_a_bundle_is_kept() {
    let mut bundle = written(&build(Default::default(), Security::default(), Vec::new()));
    bundle["hostname"] = json!("theirs");
    bundle["process"]["execCPUAffinity"] = json!({"final": "1"});
    bundle["process"]["user"]["umask"] = json!(63);
    bundle["linux"]["sysctl"] = json!({"a.b": "1"});
    let read = Spec::deserialize(&bundle).unwrap();
    assert_eq!(written(&read.apply(Edits::default()).unwrap()), bundle);
}
