//! `make integration`: those of containerd's own integration tests that need nothing but the CRI,
//! from PATH, against a node whose registry holds stand-ins for the images that they name.
//!
//! Usage: davit-integration [PART OF A NAME]

use std::process::{Command, ExitCode};

use davit_tests::image::{Image, Layer};
use davit_tests::isolation::{self, Host, scratch};
use davit_tests::node::{self, Node};
use davit_tests::{block_on, containerd, nri};
use serde_json::json;

/// Each without its `Test`. The others use containerd's own client, or start, kill or inspect its
/// programs.
const TESTS: &str = "
    AdditionalGids ContainerConsumedStats ContainerDrainExecIOAfterExit ContainerEvents
    ContainerLifecycleWithoutImageRef ContainerListStats ContainerListStatsWithIdFilter
    ContainerListStatsWithIdSandboxIdFilter ContainerListStatsWithSandboxIdFilter
    ContainerLogWithoutTailingNewLine ContainerRestart ContainerStats ContainerStopCancellation
    ContainerStopSignals ContainerSymlinkVolumes ContainerSysfsStatsWithPrivilegedPod
    CreateContainerWithoutMetadata DefaultContainerStopSignal DuplicateName FailedContainerRestart
    ImageFSInfo ImageVolumeWithUserNamespace Issue10598 LongContainerLog
    NriAnnotationInjection NriEnvironmentInjection NriLinuxCpusetAdjustment
    NriLinuxCpusetAdjustmentUpdate NriLinuxDeviceInjection NriLinuxMemsetAdjustment
    NriLinuxMemsetAdjustmentUpdate NriMountInjection NriPluginNetworkingLifecycle
    NriPluginNetworkingSynchronization NriPluginSetup NriPluginSynchronization NriUpdatePodSandbox
    PodDualStack PodHostname
    PodUserNS PrivilegedContainerCgroupMountOptions RunPodSandboxWithoutMetadata RuntimeHandler
    SharedPidMultiProcessContainerStop TruncIndex UpdateContainerResources_StatusUpdated
    UsernsVolumeCopyUp VolumeCopyUp VolumeOwnership";

/// Those that must fail on davit, each with its one complaint. docs/judges.md has the reasons.
const DIFFERENT: &[(&str, &str)] = &[
    ("ContainerDrainExecIOAfterExit", "An error is expected but got nil"),
    ("ContainerStopCancellation", "get false"),
    ("ContainerSysfsStatsWithPrivilegedPod", "does not contain \"failed to generate spec opts"),
    ("TruncIndex", "An error is expected but got nil"),
];

/// The NRI tests have no flag for it.
const NRI_SOCKET: &str = "/var/run/nri-test.sock";

fn main() -> ExitCode {
    let filter = std::env::args().nth(1).unwrap_or_default();
    let is_well = match isolation::is_inside() {
        true => block_on(judge(&filter)),
        false => isolation::command(Host::Private, [filter]).status().unwrap().success(),
    };
    if is_well { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

async fn judge(filter: &str) -> bool {
    let node = Node::start_with(scratch().join("root"), &nri::settings(NRI_SOCKET)).await;
    // Some skip themselves unless they can map the ids of this directory.
    std::fs::create_dir_all("/var/lib/containerd-test").unwrap();
    for (name, image) in stand_ins() {
        node.registry.push(name, &image).await;
    }
    let (mut passed, mut different, mut failed) = (0, 0, Vec::new());
    for name in TESTS.split_whitespace().filter(|name| name.contains(filter)) {
        let output = run(name);
        node.delete_all_pods().await;
        let listed = DIFFERENT.iter().find(|(test, _)| *test == name && !containerd::is_chosen());
        let says = |verdict| output.contains(&format!("--- {verdict}: Test{name} "));
        let complaints = output.matches("Error Trace:").count();
        match listed {
            None if says("PASS") && !output.contains("--- SKIP") => passed += 1,
            Some((_, words)) if says("FAIL") && complaints == 1 && output.contains(words) => {
                different += 1
            }
            _ => {
                println!("{output}");
                failed.push(name);
            }
        }
    }
    println!("{passed} passed, {different} differ as listed, and these did neither: {failed:?}");
    failed.is_empty() && passed + different > 0
}

/// Each has a process of its own, since one that panics would end the rest.
fn run(name: &str) -> String {
    let output = Command::new("integration.test")
        .args(["-cri-endpoint", &format!("unix://{}", node::SOCKET)])
        .args(["-test.v", "-test.timeout", "10m", "-test.run", &format!("^Test{name}$")])
        .env("TMPDIR", scratch())
        .output()
        .expect("integration.test is not on PATH");
    String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned()
}

fn stand_ins() -> [(&'static str, Image); 7] {
    let accounts = Layer::default()
        .file("etc/passwd", "root:x:0:0::/root:/bin/sh\ndaemon:x:1:1::/:/bin/false\n")
        .file("etc/group", "root:x:0:\ndaemon:x:1:\nwheel:x:10:root\n");
    let busybox = Image::busybox().layer(accounts);
    let with = |layer| busybox.clone().layer(layer);
    let running = |script: &str| {
        let script = format!("#!/bin/sh\ntrap exit TERM\n{script}\nsleep 1000000 & wait\n");
        with(Layer::default().executable("stay", script)).with("Cmd", json!(["/stay"]))
    };
    let stress = "#!/bin/sh\ndd if=/dev/zero bs=110M count=1 | sleep 30\n";
    let volumes = [
        ("/test_dir", "test_file"),
        ("C:/weird_test_dir", "weird_test_file"),
        ("/:colon_prefixed", "colon_prefixed_file"),
    ];
    let seeds = volumes.iter().fold(Layer::default(), |layer, (dir, file)| {
        layer.file(&format!("{}/{file}", dir.trim_start_matches('/')), "test_content\n")
    });
    let declared = serde_json::Value::from_iter(volumes.map(|(dir, _)| (dir, json!({}))));
    let nobodys = Layer::default().owned_by(65534).dir("test_dir", 0o755);
    [
        ("pause:3.10.2", running("").layer(Layer::default().file("pause", ""))),
        ("containerd/nginx:1.27.0", running("echo start worker processes >/dev/stderr")),
        (
            "containerd/alpine:3.14.0",
            with(Layer::default().file("etc/os-release", "NAME=\"Alpine Linux\"\n")),
        ),
        (
            "e2e-test-images/resource-consumer:1.10",
            running("").layer(Layer::default().executable("bin/stress", stress)),
        ),
        ("containerd/volume-copy-up:2.2", with(seeds).with("Volumes", declared)),
        (
            "containerd/volume-ownership:2.1",
            with(nobodys).with("Volumes", json!({"/test_dir": {}})),
        ),
        ("containerd/busybox:1.36", busybox),
    ]
}
