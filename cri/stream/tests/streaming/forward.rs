//! Port-forward over SPDY.

use davit_stream::client::{Forwarded, PortForward};
use davit_stream::{Server, limits};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::harness::*;

async fn session(server: &Server) -> PortForward {
    PortForward::connect(&forward(server, &[])).await.unwrap()
}

/// Both ends of a connection that has carried a byte.
async fn established(session: &PortForward, pod: &TcpListener) -> (Forwarded, TcpStream) {
    let mut near = session.open(pod.local_addr().unwrap().port()).await.unwrap();
    let (mut far, _) = pod.accept().await.unwrap();
    far.write_u8(0).await.unwrap();
    near.stream.read_u8().await.unwrap();
    (near, far)
}

async fn assert_echoes(connection: Forwarded, input: &[u8]) {
    let (reader, writer) = tokio::io::split(connection.stream);
    assert!(round_trip(reader, writer, input).await == input);
    assert_eq!(connection.outcome.await, Ok(()));
}

#[tokio::test]
async fn bulk_data_arrives_intact_in_both_directions() {
    let session = session(&server().await).await;
    assert_echoes(session.open(echo().await).await.unwrap(), &pattern(BULK)).await;
}

#[tokio::test]
async fn connections_run_side_by_side_and_free_their_places() {
    let (session, port) = (session(&server().await).await, echo().await);
    for _ in 0..=limits::FORWARDS_PER_SESSION / 50 {
        let connections = (1..=50).map(async |length| {
            assert_echoes(session.open(port).await.unwrap(), &pattern(length * 100)).await;
        });
        futures_util::future::join_all(connections).await;
    }
}

#[tokio::test]
async fn the_pod_may_half_close_first() {
    let (session, (pod, _)) = (session(&server().await).await, listener().await);
    let (mut near, mut far) = established(&session, &pod).await;
    far.shutdown().await.unwrap();
    assert_eq!(read_all(&mut near.stream).await, b"");
    assert_eq!(round_trip(far, near.stream, b"late").await, b"late");
    assert_eq!(near.outcome.await, Ok(()));
}

#[tokio::test]
async fn a_reset_or_refused_connection_is_not_explained_at_the_cost_of_others() {
    let (session, (pod, _)) = (session(&server().await).await, listener().await);
    let (bystander, bystander_far) = established(&session, &pod).await;
    let (near, far) = established(&session, &pod).await;
    far.set_zero_linger().unwrap();
    drop(far);
    let (_held, closed) = closed_port();
    for connection in [near, session.open(closed).await.unwrap()] {
        assert_eq!(connection.outcome.await, Err("the connection was reset".into()));
    }
    assert_eq!(round_trip(bystander_far, bystander.stream, b"alive").await, b"alive");
}

#[tokio::test]
async fn a_lone_refused_connection_is_explained() {
    let (session, (_held, port)) = (session(&server().await).await, closed_port());
    let message = session.open(port).await.unwrap().outcome.await.unwrap_err();
    assert!(message.contains(&format!("port {port}: Connection refused")), "{message}");
}

#[tokio::test]
async fn a_connection_that_the_client_resets_is_closed_in_the_pod() {
    let (session, (pod, _)) = (session(&server().await).await, listener().await);
    let (near, mut far) = established(&session, &pod).await;
    drop(near.stream);
    while far.write_all(&[0; 4096]).await.is_ok() {}
    assert!(near.outcome.await.is_err());
    assert_echoes(session.open(echo().await).await.unwrap(), b"alive").await;
}

#[tokio::test]
async fn a_client_that_leaves_closes_its_connections() {
    let (session, (pod, _)) = (session(&server().await).await, listener().await);
    let (near, far) = established(&session, &pod).await;
    drop(session);
    assert_eq!(read_all(far).await, b"");
    assert!(near.outcome.await.is_err());
}

#[tokio::test]
async fn streams_pair_in_either_order_or_by_adjacent_ids() {
    let (server, (pod, port)) = (server().await, listener().await);
    let port = port.to_string();
    let (error, data, port) = (("streamtype", "error"), ("streamtype", "data"), ("port", &*port));
    let id = ("requestid", "x");
    let frames = open_streams(&[&[data, port, id], &[error, port], &[data, port], &[error, id]]);
    let (_, mut socket) = request(&forward(&server, &[]), &spdy_upgrade(""), &frames).await;
    let mut ended = Vec::new();
    for _ in 0..2 {
        pod.accept().await.unwrap();
    }
    while ended.len() < 2 {
        if let (id, 1, _) = read_frame(&mut socket).await {
            ended.push(id);
        }
    }
    ended.sort_unstable();
    assert_eq!(ended, [1, 5]);
}

#[tokio::test]
async fn streams_beyond_the_limit_or_without_a_port_are_refused() {
    let server = server().await;
    let mut streams = vec![&[("streamtype", "error")][..]; limits::FORWARDS_PER_SESSION + 1];
    streams.insert(0, &[("streamtype", "data"), ("port", "65536")]);
    let frames = open_streams(&streams);
    let (_, mut socket) = request(&forward(&server, &[]), &spdy_upgrade(""), &frames).await;
    assert_eq!(read_frame(&mut socket).await.0, RST_STREAM);
    for _ in 0..limits::FORWARDS_PER_SESSION {
        assert_eq!(read_frame(&mut socket).await.0, SYN_REPLY);
    }
    assert_eq!(read_frame(&mut socket).await.0, RST_STREAM);
}
