//! The node that both runtimes share: images, volumes, devices, and programs that note their calls.

use davit_tests::image::{Image, Layer};
use davit_tests::isolation::scratch;
use davit_tests::node;
use davit_tests::process::shell;
use davit_tests::registry::Registry;
use serde_json::{Value, json};

pub const IMAGES: [&str; 4] = ["plain", "configured", "numbered", "reset"];
pub const HANDLERS: [&str; 4] = ["", "", "noted", "special"];
pub const CDI_DEVICE: &str = "vendor.test/gpu=0";

/// Every container's program. Its exit code says which signal stopped it.
const STAY: &str = r#"#!/bin/sh
trap 'exit 1' HUP; trap 'exit 3' QUIT; trap 'exit 15' TERM
printf 'out\r\n\n%20000s\npart' long
sleep 1000 &
wait
"#;

/// Each of these adds a line of JSON to `calls`.
const PLUGIN: &str = r#"input=$(cat)
echo "$input" | jq -c --arg ports "$(nsenter --net="$CNI_NETNS" sysctl -n net.ipv4.ip_unprivileged_port_start)" \
    '{caller: "plugin", call: env.CNI_COMMAND, input: ., ports: $ports, env: env | with_entries(select(.key | startswith("CNI_")))}' >>CALLS
[ "$CNI_COMMAND" != ADD ] || echo "$input" | jq .prevResult"#;
const HOOK: &str = r#"jq -c --arg call "$1" --arg network "$(readlink /proc/self/ns/net)" \
    '{caller: "hook", call: $call, state: ., network: $network, env: env.GIVEN}' >>CALLS"#;
const HANDLER: &str = r#"jq -nc '{caller: "handler", args: $ARGS.positional}' --args -- "$@" >>CALLS
exec runc "$@""#;

pub fn path(name: &str) -> String {
    scratch().join(name).display().to_string()
}

pub fn image(name: &str) -> String {
    format!("registry.test/{name}:latest")
}

pub fn cgroup_parent() -> &'static str {
    if davit_linux::systemd::is_running() { "/kubepods.slice" } else { "/kubepods" }
}

/// Lines of davit's `config.toml`, which the harness translates for containerd.
pub fn settings() -> String {
    format!(
        "[handlers]\nnoted = {0:?}\n[handlers.special]\npath = {0:?}
        pod_annotations = ['listed.test/*']\ncontainer_annotations = ['listed.test/*']
        privileged_without_host_devices = true\ncgroup_writable = true",
        path("handler")
    )
}

pub async fn prepare(registry: &Registry) {
    Registry::mirror_everything(&scratch().join("certs.d"));
    for (name, image) in IMAGES.into_iter().zip(images()) {
        registry.push(&format!("{name}:latest"), &image).await;
    }
    shell(&format!(
        "cd {}; mkdir -p plugins cdi devices/more volumes/plain/inner volumes/noexec volumes/sealed
        echo '10.0.0.1 own' >volumes/file; ln -s plain volumes/link
        mknod -m 660 devices/card c 1 3; chown 5:44 devices/card; mknod devices/more/disk b 7 200
        ln -s devices/card link",
        path("")
    ));
    for (name, script) in [("plugins/noted", PLUGIN), ("hook", HOOK), ("handler", HANDLER)] {
        let script = format!("#!/bin/sh\n{}\n", script.replace("CALLS", &path("calls")));
        davit_linux::file::replace(path(name).as_ref(), script.as_bytes(), 0o755).unwrap();
    }
    let capabilities =
        ["portMappings", "bandwidth", "dns", "cgroupPath", "io.kubernetes.cri.pod-annotations"];
    let capabilities = Value::from_iter(capabilities.map(|name| (name, true)));
    node::set_network(&json!([node::bridge(), {"type": "noted", "capabilities": capabilities}]));
    let rule = json!({"names": ["sync"], "action": "SCMP_ACT_ERRNO"});
    let profile = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]});
    std::fs::write(path("seccomp.json"), profile.to_string()).unwrap();
    std::fs::write(path("cdi/gpu.json"), cdi().to_string()).unwrap();
}

/// Makes each run start as the last did, with the same address too. Dropping it also takes away
/// what Bidirectional volumes have spread to the host.
pub struct FreshStart;

impl FreshStart {
    pub fn new() -> Self {
        shell(&format!(
            "cd {}; rm -rf leases logs; mkdir -p logs/app; : >calls; chmod 666 calls
            mount --bind --make-private volumes volumes; mount --make-shared volumes
            mount -t tmpfs -o noexec,nosuid,nodev noexec volumes/noexec
            mount --bind -o ro volumes/sealed volumes/sealed",
            path("")
        ));
        Self
    }
}

impl Drop for FreshStart {
    fn drop(&mut self) {
        shell(&format!("cd {}; umount --lazy volumes; rm -df volumes/absent", path("")));
    }
}

fn images() -> [Image; 4] {
    let files = Layer::default()
        .executable("bin/stay", STAY)
        .file("etc/group", "root:x:0:root\napp:x:1000:app\nextra:x:50000:app\nwheel:x:10:root\n")
        .owned_by(1000)
        .file("declared/seed", "seed");
    let plain = Image::busybox().layer(files).with("Cmd", json!(["/bin/stay", "cmd"]));
    let configured = plain
        .clone()
        .with("Entrypoint", json!(["/bin/stay", "entrypoint"]))
        .with("Env", json!(["PATH=/usr/bin:/bin", "MODE=image", "HOSTNAME=image"]))
        .with("WorkingDir", json!("/root"))
        .with("User", json!("app"))
        .with("StopSignal", json!("SIGQUIT"))
        .with("Labels", json!({"maker": "image"}))
        .with("ExposedPorts", json!({"80/tcp": {}}))
        .with("Volumes", json!({"/declared": {}}));
    let numbered = plain.clone().with("User", json!("1000:33")).with("StopSignal", json!("3"));
    let reset =
        plain.clone().with("Entrypoint", json!([""])).with("Volumes", json!({"absent": {}}));
    [plain, configured, numbered, reset]
}

fn cdi() -> Value {
    let hook = |stage| json!({"hookName": stage, "path": path("hook"), "args": ["hook", stage], "env": ["GIVEN=1", "PATH=/usr/bin"]});
    let stages = ["prestart", "createRuntime", "createContainer", "poststart", "poststop"];
    let library = json!({"hostPath": path("volumes/file"), "containerPath": "/usr/lib/gpu", "options": ["ro", "nosuid", "bind"]});
    let own = json!({
        "env": ["MODE=gpu"],
        "deviceNodes": [{"path": "/dev/gpu0", "hostPath": path("devices/card")}, {"path": "/dev/gpuctl", "type": "c", "major": 1, "minor": 5, "fileMode": 0o660}],
        "additionalGids": [45],
    });
    json!({
        "cdiVersion": "0.7.0",
        "kind": "vendor.test/gpu",
        "devices": [{"name": "0", "containerEdits": own}],
        "containerEdits": {"env": ["DRIVER=1"], "mounts": [library], "hooks": stages.map(hook)},
    })
}
