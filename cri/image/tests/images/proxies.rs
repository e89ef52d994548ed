//! Registries behind a proxy. Each test sets its variables for a process of its own.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;

use davit_image::ErrorKind;

use crate::harness::{Fixture, Node, Reply, Scripted};
use crate::harness::{assert_fails, assert_passes, rerun, rerun_argument};

/// The names resolve to loopback, by an /etc/hosts that only the child sees.
#[tokio::test]
async fn the_proxy_variables_are_obeyed_except_for_loopback() {
    if let Some(port) = rerun_argument() {
        let node = Node::new();
        for host in ["proxied.test", "a.exempt.test", "127.0.0.1"] {
            node.configure("_default", &format!("server = 'http://{host}:{port}'"));
            node.pull(&format!("{host}/app")).await.unwrap();
        }
        node.configure("_default", "server = 'https://proxied.test'");
        let words = format!(
            "cannot connect through the proxy {} (HTTPS_PROXY)",
            std::env::var("HTTPS_PROXY").unwrap()
        );
        assert_fails(node.pull("secure").await, ErrorKind::Unavailable, &words);
        return;
    }
    let (node, fixture) = (Node::new(), Fixture::hello("x"));
    let (proxy, registry) = (Scripted::serving(&fixture), Scripted::serving(&fixture));
    std::fs::write(node.path("hosts"), "127.0.0.1 proxied.test a.exempt.test\n").unwrap();
    let setup = format!("mount --bind {:?} /etc/hosts", node.path("hosts"));
    let mut child = rerun(&setup, registry.host.split_once(':').unwrap().1);
    child.envs([("ALL_PROXY", proxy.url()), ("HTTPS_PROXY", proxy.url())]);
    assert_passes(child.env("NO_PROXY", "other.test, *.exempt.test"));

    let manifests = |server: &Scripted| {
        let hosts =
            server.requests("/manifests/latest").into_iter().map(|it| it.header("host").to_owned());
        hosts.map(|host| host.split_once(':').unwrap().0.to_owned()).collect::<Vec<_>>()
    };
    assert_eq!(manifests(&proxy), ["proxied.test"]);
    assert_eq!(manifests(&registry), ["a.exempt.test", "127.0.0.1"]);
    // The whole target is compared, since the registry's port may begin with 443.
    let tunnel = proxy.requests("").into_iter().find(|it| it.target == "proxied.test:443");
    assert_eq!(tunnel.unwrap().method, "CONNECT");
}

#[tokio::test]
async fn a_proxy_that_refuses_in_plain_http_is_named_but_not_its_password() {
    if let Some(proxy) = rerun_argument() {
        let node = Node::new();
        node.configure("_default", "server = 'http://proxied.test'");
        let words = format!("Authentication Required through the proxy {proxy} (HTTP_PROXY)");
        let message = assert_fails(node.pull("app").await, ErrorKind::Unavailable, &words);
        assert!(!message.contains("secret"), "{message}");
        return;
    }
    let proxy = Scripted::serving(&Fixture::hello("x")).script(|_, _| Reply::new(407, ""));
    let address = format!("alice:secret@{}", proxy.host);
    assert_passes(rerun("", &proxy.url()).env("HTTP_PROXY", "").env("http_proxy", address));
    assert_eq!(proxy.requests("")[0].header("proxy-authorization"), crate::auth::ALICE);
}

/// Speaks SOCKS 5 to a client that asks for `proxied.test:80` by name, and joins it to `server`.
fn serve_socks(mut client: TcpStream, server: &str) -> io::Result<()> {
    let greeting: &[u8] = b"\x05\x01\0";
    let request: &[u8] = b"\x05\x01\0\x03\x0cproxied.test\0\x50";
    for (expected, reply) in [(greeting, &b"\x05\0"[..]), (request, b"\x05\0\0\x01\0\0\0\0\0\0")] {
        let mut said = vec![0; expected.len()];
        client.read_exact(&mut said)?;
        assert_eq!(said, expected);
        client.write_all(reply)?;
    }
    let server = TcpStream::connect(server)?;
    thread::scope(|scope| {
        scope.spawn(|| io::copy(&mut &client, &mut &server));
        io::copy(&mut &server, &mut &client).and(client.shutdown(Shutdown::Both))
    })
}

#[tokio::test]
async fn a_socks5_proxy_is_given_the_registrys_name() {
    let fixture = Fixture::hello("x");
    if rerun_argument().is_some() {
        let node = Node::new();
        node.configure("_default", "server = 'http://proxied.test'");
        assert_eq!(node.pull("app").await.unwrap().id, fixture.id);
        return;
    }
    let (registry, proxy) =
        (Scripted::serving(&fixture), TcpListener::bind("127.0.0.1:0").unwrap());
    let (address, server) = (proxy.local_addr().unwrap(), registry.host.clone());
    thread::spawn(move || proxy.incoming().flatten().for_each(|to| drop(serve_socks(to, &server))));
    assert_passes(rerun("", "").env("HTTP_PROXY", format!("socks5://{address}")));
    assert_eq!(registry.requests("/blobs/").len(), 2);
}
