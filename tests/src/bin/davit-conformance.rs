//! `make conformance`: Kubernetes' `critest`, from PATH, against a node whose registry holds
//! stand-ins for the images that it names.
//!
//! Usage: davit-conformance cgroupfs|systemd [CRITEST FLAGS...]

use std::process::{Command, ExitCode};

use davit_tests::image::{Image, Layer, probe};
use davit_tests::isolation::{self, Host, scratch};
use davit_tests::node::{self, Node};
use davit_tests::{block_on, nri, process};
use serde_json::json;

/// It pins the digest of a public image, which no stand-in can have.
const SKIPPED: &str = "public image with digest should be pulled and removed";

/// Some NRI specs say this and skip themselves where a runtime falls short.
const EXCUSE: &str = "spec discrepancy";

fn main() -> ExitCode {
    let args: Vec<String> = std::env::args().skip(1).collect();
    assert!(
        process::on_path("critest").is_some(),
        "critest is not on PATH; it comes with kubernetes-sigs/cri-tools"
    );
    let is_well = if isolation::is_inside() {
        block_on(judge(&args[1..]))
    } else {
        let host = if args[0] == "systemd" { Host::Systemd } else { Host::Private };
        isolation::command(host, &args).status().unwrap().success()
    };
    if is_well { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

async fn judge(flags: &[String]) -> bool {
    let node = Node::start_with(scratch().join("root"), &nri::settings(nri::SOCKET)).await;
    // Up to 1.36, critest has no NRI specs and refuses their flag.
    let has_nri = process::shell("critest -help 2>&1 || true").contains("-nri-socket");
    let report = scratch().join("report.json");
    node::set_network(
        &json!([node::bridge(), {"type": "portmap", "capabilities": {"portMappings": true}}]),
    );
    for (name, image) in stand_ins() {
        node.registry.push(&name, &image).await;
    }
    let status = Command::new("critest")
        .args([
            "-runtime-endpoint",
            &format!("unix://{}", node::SOCKET),
            "-image-endpoint",
            &format!("unix://{}", node::SOCKET),
        ])
        .args(["-ginkgo.no-color", "-ginkgo.fail-on-empty", "-ginkgo.skip", SKIPPED])
        .args(["-ginkgo.json-report", report.to_str().unwrap()])
        .args(has_nri.then(|| format!("-nri-socket={}", nri::SOCKET)))
        .args(flags)
        .env("TMPDIR", scratch())
        .status();
    node.delete_all_pods().await;
    let is_excused = std::fs::read_to_string(report).unwrap().contains(EXCUSE);
    if is_excused {
        println!("A spec has skipped itself with {EXCUSE:?}, which counts as a failure.");
    }
    status.unwrap().success() && !is_excused
}

fn stand_ins() -> Vec<(String, Image)> {
    let add = |layer: Layer, name| {
        layer.program(&process::on_path(name).unwrap(), &format!("bin/{name}"), 0o755)
    };
    let busybox = Image::default()
        .layer(["pgrep", "ipcs"].into_iter().fold(Layer::busybox(), add))
        .with("Cmd", json!(["sh"]));
    // Images with equal configurations would share an id, and so their tags.
    let distinct = |label: &str| busybox.clone().with("Labels", json!({"stands-in-for": label}));
    let server = |name: &str, port: u16| {
        let script = format!(
            "#!/bin/sh\ntrap exit TERM\necho $$ >/var/run/nginx.pid\necho {name}\nhttpd -p {port} -h /www\nsleep 1000000 & wait\n"
        );
        let layer = Layer::default()
            .executable("bin/nginx", script)
            .file("www/index.html", name)
            .dir("var/run", 0o755);
        busybox.clone().layer(layer).with("Cmd", json!(["nginx", "master process"]))
    };
    let setuid = busybox
        .clone()
        .layer(Layer::default().program(&probe(), "bin/probe", 0o4755))
        .with("Cmd", json!(["probe"]));
    let accounts = Layer::default()
        .file("etc/passwd", "root:x:0:0::/root:/bin/sh\ndefault-user:x:1000:1000::/:/bin/sh\n")
        .file("etc/group", "default-user:x:1000:\ngroup-defined-in-image:x:50000:default-user\n");
    let architecture = busybox.config["architecture"].as_str().unwrap();

    let mut images = vec![
        ("pause:3.9".into(), distinct("pause")),
        ("e2e-test-images/busybox:1.29-2".into(), busybox.clone()),
        ("e2e-test-images/nginx:1.14-2".into(), server("nginx", 80)),
        ("e2e-test-images/httpd:2.4.39-4".into(), server("httpd", 80)),
        ("e2e-test-images/nonewprivs:1.3".into(), setuid),
    ];
    let mut add = |name: &str, image| images.push((format!("k8s-staging-cri-tools/{name}"), image));
    add(&format!("hostnet-nginx-{architecture}:latest"), server("hostnet", 12003));
    add(
        "test-image-predefined-group:latest",
        busybox.clone().layer(accounts).with("User", json!("default-user")),
    );
    for name in ["latest:latest", "tag:test", "tag:all", "1:latest", "2:latest", "3:latest"] {
        add(&format!("test-image-{name}"), distinct(name));
    }
    for tag in 1..=3 {
        add(&format!("test-image-tags:{tag}"), distinct("tags"));
    }
    for (name, user) in [
        ("uid", "1002"),
        ("username", "www-data"),
        ("uid-group", "1003:users"),
        ("username-group", "www-data:users"),
    ] {
        add(&format!("test-image-user-{name}:latest"), busybox.clone().with("User", json!(user)));
    }
    images
}
