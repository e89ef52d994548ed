//! `make node-conformance`: fills a test cluster's registry with stand-ins for the images that
//! Kubernetes' node conformance specs run, and prints their names.
//!
//! Usage: e2e.test --list-images | davit-e2e-images ADDRESS

use davit_tests::image::{Compression, Image, Layer, probe};
use davit_tests::process::{on_path, shell};
use davit_tests::registry::push;
use serde_json::json;

fn main() {
    let address = std::env::args().nth(1).expect("usage: davit-e2e-images ADDRESS");
    let listed = std::io::read_to_string(std::io::stdin()).unwrap();
    let stand_ins = [
        ("e2e-test-images/agnhost", agnhost()),
        ("e2e-test-images/busybox", busybox()),
        ("e2e-test-images/nonewprivs", nonewprivs()),
        ("pause", pause()),
    ];
    for (repository, image) in stand_ins {
        let prefix = format!("registry.k8s.io/{repository}:");
        let tags: Vec<_> = listed.lines().filter_map(|name| name.strip_prefix(&prefix)).collect();
        assert!(!tags.is_empty(), "e2e.test lists no {repository}");
        for tag in tags {
            davit_tests::block_on(push(&address, &format!("{repository}:{tag}"), &image));
            println!("{prefix}{tag}");
        }
    }
}

/// Debian's busybox, with each of the host's programs at the path beside it. They are not
/// compressed, since an emulated node inflates more slowly than it copies.
fn with_programs(programs: &[(&str, &str)]) -> Image {
    let layer = programs.iter().fold(Layer::default(), |layer, (name, path)| {
        let program = on_path(name).unwrap_or_else(|| panic!("{name} is not on PATH"));
        layer.program(&program, path, 0o755)
    });
    Image::busybox()
        .compressed_layer(layer, Compression::None)
        .with("Env", json!(["PATH=/usr/local/bin:/bin"]))
}

/// Debian's busybox `sh` drops variables with a dash in their names, which two specs look for in
/// the output of `sh -c env`. Another spec matches the wording of `/bin/sh`, so that one stays.
fn busybox() -> Image {
    with_programs(&[("bash", "usr/local/bin/sh")])
}

/// The specs need an `nc` that speaks UDP, and busybox's shell would prefer its own.
fn agnhost() -> Image {
    let programs = [
        ("agnhost", "agnhost"),
        ("bash", "bin/sh"),
        ("curl", "bin/curl"),
        ("nc.openbsd", "bin/nc"),
    ];
    // Each file holds both the key and the certificate, and its reader takes the one that it needs.
    let pem = shell("openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout -");
    let tls = Layer::default().file("localhost.crt", &pem).file("localhost.key", &pem);
    with_programs(&programs)
        .layer(tls.symlink("agnhost-2", "agnhost"))
        .with("Entrypoint", json!(["/agnhost"]))
        .with("Cmd", json!(["pause"]))
}

/// A set-user-ID program that prints its effective uid.
fn nonewprivs() -> Image {
    Image::busybox()
        .layer(Layer::default().program(&probe(), "bin/probe", 0o4755))
        .with("Cmd", json!(["/bin/probe"]))
}

fn pause() -> Image {
    let script = "#!/bin/sh\ntrap 'exit 0' INT TERM\nsleep 1000000 & wait\n";
    Image::busybox()
        .layer(Layer::default().executable("pause", script))
        .with("Entrypoint", json!(["/pause"]))
        .with("Cmd", json!([]))
        .with("User", json!("65535:65535"))
}
