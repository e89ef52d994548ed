//! hosts.toml: which endpoints are asked, in which order, and with what.

use davit_image::{ErrorKind, Login};

use crate::auth::basic;
use crate::harness::image::{ARCHITECTURE, INDEX, MANIFEST};
use crate::harness::{Fixture, Node, Reply, Request, Scripted, assert_fails, password};

/// An address on loopback where nothing listens.
const DEAD: &str = "http://127.0.0.1:1";

#[tokio::test]
async fn a_short_name_means_docker_hub_and_default_covers_every_registry() {
    let (node, mirror) = (Node::new(), Scripted::serving(&Fixture::hello("x")));
    node.configure("_default", &format!("server = '{}'", mirror.url()));

    let image = node.pull("busybox").await.unwrap();
    node.pull("registry.invalid:5000/a/b:1").await.unwrap();

    assert_eq!(image.tags, ["docker.io/library/busybox:latest"]);
    let asked: Vec<_> = mirror
        .requests("")
        .into_iter()
        .filter(|it| it.method == "HEAD")
        .map(|it| it.target)
        .collect();
    let expected = [
        "/v2/library/busybox/manifests/latest?ns=docker.io",
        "/v2/a/b/manifests/1?ns=registry.invalid%3A5000",
    ];
    assert_eq!(asked, expected);
}

#[tokio::test]
async fn mirrors_are_tried_in_the_order_of_the_file_and_every_answer_is_reported() {
    let fixture = Fixture::hello("x");
    let refusing = |status| Scripted::serving(&fixture).script(move |_, _| Reply::new(status, ""));
    let (node, mirror, upstream) = (Node::new(), refusing(503), refusing(404));
    let (z, a) = (format!("{}/z", mirror.url()), format!("{}/a", mirror.url()));
    node.configure(&upstream.host, &format!("[host.'{z}']\n[host.'{DEAD}']\n[host.'{a}']"));

    let message = assert_fails(node.pull(&upstream.name()).await, ErrorKind::NotFound, "404");

    let busy = "tried 2 times: 503 Service Unavailable";
    let dead = "cannot connect: Connection refused (os error 111)";
    let answers =
        format!("{z}: {busy}; {DEAD}: {dead}; {a}: {busy}; {}: 404 Not Found", upstream.url());
    assert_eq!(message, format!("cannot pull {}: {answers}", upstream.name()));
}

#[tokio::test]
async fn any_wrong_content_from_a_mirror_falls_back_to_the_next_endpoint() {
    let fixture = Fixture::hello("right");
    let spoilers: [fn(&mut Vec<u8>); 4] = [
        Vec::clear,
        |body| body.push(b'x'),
        |body| body[20] ^= 1,
        |body| *body = b"<html>Log in to this network</html>".into(),
    ];
    for spoil in spoilers {
        for part in [fixture.layers[0].clone(), fixture.id.to_string(), fixture.digest().into()] {
            let (node, upstream) = (Node::new(), Scripted::serving(&fixture));
            let spoilt = part.clone();
            let mirror = Scripted::serving(&fixture).script(move |request, mut reply| {
                if request.is_for(&spoilt) {
                    spoil(&mut reply.body);
                }
                reply
            });
            node.configure(&upstream.host, &format!("[host.'{}']", mirror.url()));

            let image = node.pull(&format!("{}@{}", upstream.name(), fixture.digest())).await;

            assert_eq!(image.unwrap().id, fixture.id);
            assert_eq!((upstream.requests(&part).len(), upstream.requests("sha256").len()), (1, 1));
            assert_eq!(node.dirs_on_disk().await, 1);
        }
    }
}

#[tokio::test]
async fn capabilities_paths_and_headers_are_honoured_and_reread() {
    let fixture = Fixture::hello("x");
    let (node, mirror, upstream) =
        (Node::new(), Scripted::serving(&fixture), Scripted::serving(&fixture));
    let host = format!("host.\"{}/v2//cache/\"", mirror.url());
    let file = format!(
        "\u{feff}# From Windows\r\n[{host}]\r\nCapabilities = ['Pull']\r\nOVERRIDE_PATH = true\r\n\
         dial_timeout = '1m1.5s'\r\n[{host}.header]\r\nx-team = ['blue']\r\n"
    );
    node.configure(&format!("{}_", upstream.host.replace(':', "_")), &file);

    node.pull(&upstream.name()).await.unwrap();

    assert_eq!(
        (upstream.requests("/manifests/v1").len(), upstream.requests("/blobs/").len()),
        (1, 0)
    );
    assert_eq!(
        (mirror.requests("/v2/cache/team/app/blobs/").len(), mirror.requests("").len()),
        (2, 3)
    );
    assert!(mirror.requests("").iter().all(|request| request.header("x-team") == "blue"));

    node.configure(&format!("{}_", upstream.host.replace(':', "_")), "capabilities = ['push']");
    assert_fails(
        node.pull(&upstream.name()).await,
        ErrorKind::Unavailable,
        "capability \"resolve\"",
    );
}

#[tokio::test]
async fn a_pull_only_mirror_leaves_the_registry_one_head_request() {
    let image = Fixture::hello("x");
    let index = Fixture::index(&[(ARCHITECTURE, &image)]);
    let (node, mirror) = (Node::new(), Scripted::serving(&index));
    let upstream = Scripted::serving(&index).script(|request, reply| {
        if request.method == "HEAD" { reply } else { Reply::new(429, "") }
    });
    let file = format!(
        "Server = '{}'\n[host.'{}']\ncapabilities = ['pull']",
        upstream.url(),
        mirror.url()
    );
    node.configure("docker.io", &file);

    assert_eq!(node.pull("app:1").await.unwrap().id, image.id);

    let asked = |server: &Scripted| {
        let line = |it: Request| format!("{} {} {}", it.method, it.target, it.header("accept"));
        server.requests("").into_iter().map(line).collect::<Vec<_>>()
    };
    let (docker, oci) =
        ("application/vnd.docker.distribution.manifest", "application/vnd.oci.image");
    let any = format!("{docker}.v2+json, {docker}.list.v2+json, {MANIFEST}, {INDEX}, */*");
    assert_eq!(asked(&upstream), [format!("HEAD /v2/library/app/manifests/1?ns=docker.io {any}")]);
    let get = |kind, digest: &str, accept: &str| {
        format!("GET /v2/library/app/{kind}/{digest}?ns=docker.io {accept}, */*")
    };
    let expected = [
        get("manifests", index.digest(), INDEX),
        get("manifests", image.digest(), MANIFEST),
        get("blobs", &image.id.to_string(), &format!("{oci}.config.v1+json")),
        get("blobs", &image.layers[0], &format!("{oci}.layer.v1.tar+gzip")),
    ];
    assert_eq!(asked(&mirror), expected);
}

#[tokio::test]
async fn a_mirror_that_lacks_a_tag_is_asked_for_it_once() {
    let fixture = Fixture::hello("x");
    let mirror = Scripted::serving(&fixture).script(|_, _| Reply::new(404, ""));
    let (node, upstream) = (Node::new(), Scripted::serving(&fixture));
    node.configure(&upstream.host, &format!("[host.'{}']", mirror.url()));
    assert_eq!(node.pull(&upstream.name()).await.unwrap().id, fixture.id);
    assert_eq!(mirror.requests("/manifests/v1").len(), 1);
}

#[tokio::test]
async fn a_mirror_gets_the_registrys_login_only_when_told_to() {
    let mirror = Scripted::serving(&Fixture::hello("x")).script(basic);
    let (url, alice) = (mirror.url(), password("alice", "secret"));
    let for_mirror = Login { server: Some(url.clone()), ..alice.clone() };
    let for_hub = Login { server: Some("https://index.docker.io/v1/".into()), ..alice.clone() };
    let as_host = format!("capabilities = ['push']\n[host.'{url}']\n");
    for (dir, file, login, works) in [
        ("docker.io", as_host.clone(), &alice, false),
        ("_default", format!("server = '{url}'"), &alice, false),
        ("docker.io", as_host.clone(), &for_mirror, true),
        ("docker.io", format!("{as_host}forward_credentials = true"), &for_hub, true),
        ("docker.io", format!("server = '{url}'"), &alice, true),
    ] {
        let node = Node::new();
        node.configure(dir, &file);
        let outcome = node.pull_as("app", login).await.map(drop).map_err(|error| error.kind());
        assert_eq!(outcome, if works { Ok(()) } else { Err(ErrorKind::Denied) }, "{dir}: {file}");
    }
}

#[tokio::test]
async fn a_broken_hosts_toml_stops_the_pull_and_says_where() {
    let (node, upstream) = (Node::new(), Scripted::serving(&Fixture::hello("x")));
    for (file, words) in [
        ("\n[header]\nauthorization = Bearer hunter2", "hosts.toml: line 3"),
        ("header = 'Authorization: hunter2'", "line 1: expected a table"),
        ("[host.localhost]\ncapabilities = ['fetch']", "host 1: unknown capability \"fetch\""),
        ("[host.localhost]\nskip_verify = 'yes'", "skip_verify"),
        ("server = 'ftp://user:hunter2@localhost'", "must start with https://"),
        ("dial_timeout = '5 minutes'", "dial_timeout"),
        ("server = 'https://127.0.0.1:1'\nca = 'missing.crt'", "missing.crt: No such file"),
        ("server = 'https://127.0.0.1:1'\nca = 'hosts.toml'", "holds no certificate"),
    ] {
        node.configure(&upstream.host, file);
        let message =
            assert_fails(node.pull(&upstream.name()).await, ErrorKind::Unavailable, words);
        assert!(!message.contains("hunter2"), "{message}");
    }
    assert!(upstream.requests("").is_empty());
}
