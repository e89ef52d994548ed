//! URLs, tokens and the upgrade.

use std::io::ErrorKind;

use davit_stream::{Error, Kind, Server, Streams, client, limits};

use crate::harness::*;

fn never_started(server: &Server, streams: Streams) -> Result<String, Error> {
    server.command(streams, |_| Box::pin(std::future::pending()), Kind::Exec)
}

async fn status(url: &str) -> String {
    request(url, &spdy_upgrade("v4.channel.k8s.io"), b"").await.0[9..12].to_owned()
}

#[tokio::test]
async fn only_loopback_is_served() {
    for address in ["0.0.0.0:0", "[::]:0"] {
        let error = Server::bind(address.parse().unwrap()).await.err().unwrap();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
    }
}

#[tokio::test]
async fn senseless_requests_get_no_url() {
    let server = server().await;
    for streams in [Streams { tty: true, ..ALL }, Streams { tty: true, ..Streams::default() }] {
        assert!(matches!(never_started(&server, streams), Err(Error::Invalid(_))));
    }
    let port_zero = server.port_forward(vec![0], |_| Box::pin(std::future::pending()));
    assert!(matches!(port_zero, Err(Error::Invalid(_))));
}

#[tokio::test]
async fn a_token_works_once_and_only_under_its_own_path() {
    let server = server().await;
    let url = never_started(&server, ALL).unwrap();
    assert_eq!(status(&url.replace("/exec/", "/attach/")).await, "404");
    assert_eq!(status(&url[..url.len() - 1]).await, "404");
    assert_eq!(status(&format!("{url}?tty=1")).await, "101");
    let error = client::command(&url, ALL).await.err().unwrap().to_string();
    assert!(error.contains("404 Not Found: the token is unknown"), "{error}");
}

#[tokio::test]
async fn tokens_are_limited_and_expire_with_all_they_hold() {
    let server = server().await;
    for _ in 1..limits::TOKENS {
        never_started(&server, ALL).unwrap();
    }
    let (url, released) = watched_exec(&server, "cat");
    assert_eq!(never_started(&server, ALL), Err(Error::TooMany));
    skip(limits::TOKEN_LIFE).await;
    released.await;
    assert_eq!(status(&url).await, "404");
    assert_eq!(status(&never_started(&server, ALL).unwrap()).await, "101");
}

#[tokio::test]
async fn the_first_known_protocol_is_chosen() {
    let server = server().await;
    let repeated = "v5.channel.k8s.io\r\nX-Stream-Protocol-Version: v4.channel.k8s.io";
    for (offer, answer) in [
        (repeated, "x-stream-protocol-version: v4.channel.k8s.io"),
        ("x, v2.channel.k8s.io, v4.channel.k8s.io", "x-stream-protocol-version: v2.channel.k8s.io"),
        ("portforward.k8s.io", "403 Forbidden"),
    ] {
        let url = never_started(&server, ALL).unwrap();
        let (head, _) = request(&url, &spdy_upgrade(offer), b"").await;
        assert!(head.contains(answer), "{head}");
    }
}

#[tokio::test]
async fn a_request_without_a_proper_upgrade_is_refused() {
    let server = server().await;
    for headers in ["", "Upgrade: SPDY/3.1\r\n", "Connection: upgrade\r\nUpgrade: websocket\r\n"] {
        let (head, _) = request(&never_started(&server, ALL).unwrap(), headers, b"").await;
        assert!(head.starts_with("HTTP/1.1 400"), "{head}");
    }
}

#[tokio::test]
async fn a_silent_connection_is_dropped_and_bars_no_other() {
    let server = server().await;
    let url = never_started(&server, ALL).unwrap();
    let (silent, _) = dial(&url).await;
    assert_eq!(status(&url).await, "101");
    skip(limits::HANDSHAKE).await;
    assert_eq!(read_all(silent).await, b"");
}
