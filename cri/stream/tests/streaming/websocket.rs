//! Every kind of session over WebSocket, with tungstenite as the client.

use std::collections::BTreeMap;

use base64::prelude::*;
use davit_stream::{Kind, Size, limits};
use futures_util::{SinkExt, Stream, StreamExt, TryStreamExt};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::{ClientRequestBuilder, Error, Message};
use tokio_util::io::StreamReader;

use crate::harness::*;

const V4: &str = "v4.channel.k8s.io";
const V5: &str = "v5.channel.k8s.io";

type Socket = WebSocketStream<TcpStream>;

async fn try_connect(url: &str, protocol: &str) -> Result<Socket, Error> {
    let mut request = ClientRequestBuilder::new(url.replace("http:", "ws:").parse().unwrap());
    if !protocol.is_empty() {
        request = request.with_sub_protocol(protocol);
    }
    Ok(tokio_tungstenite::client_async(request, dial(url).await.0).await?.0)
}

async fn connect(url: &str, protocol: &str) -> Socket {
    try_connect(url, protocol).await.unwrap()
}

fn on(channel: u8, data: &[u8]) -> Message {
    Message::binary([&[channel], data].concat())
}

async fn next(socket: &mut Socket) -> Message {
    socket.next().await.unwrap().unwrap()
}

/// The messages of each channel, up to a normal close.
async fn transcript(
    mut socket: impl Stream<Item = Result<Message, Error>> + Unpin,
) -> BTreeMap<u8, Vec<Vec<u8>>> {
    let mut channels = BTreeMap::<_, Vec<_>>::new();
    loop {
        let (channel, data) = match socket.next().await.unwrap().unwrap() {
            Message::Binary(data) => (data[0], data[1..].to_vec()),
            Message::Text(text) => {
                (text.as_bytes()[0] - b'0', BASE64_STANDARD.decode(&text[1..]).unwrap())
            }
            Message::Close(frame) => {
                assert_eq!(frame.unwrap().code, CloseCode::Normal);
                assert!(socket.next().await.is_none());
                return channels;
            }
            _ => continue,
        };
        channels.entry(channel).or_default().push(data);
    }
}

#[tokio::test]
async fn every_version_carries_the_streams_and_one_whole_status() {
    let server = server().await;
    let old = ["channel.k8s.io", "base64.channel.k8s.io", ""];
    for protocol in [V5, V4, "v4.base64.channel.k8s.io"].into_iter().chain(old) {
        let url = exec(&server, "read line; echo $line; echo err >&2; exit 7");
        let mut socket = connect(&url, protocol).await;
        let (ready, input) = match protocol.contains("base64") {
            true => (Message::text("1"), Message::text("0aGkK")),
            false => (on(1, b""), on(0, b"hi\n")),
        };
        assert_eq!(next(&mut socket).await, ready);
        socket.send(input).await.unwrap();
        let channels = transcript(socket).await;
        assert_eq!((channels[&1].concat(), channels[&2].concat()), ("hi\n".into(), "err\n".into()));
        let [status] = &channels[&3][..] else { panic!("{channels:?}") };
        if old.contains(&protocol) {
            assert_eq!(status, b"command terminated with exit code 7");
        } else {
            let status: Value = serde_json::from_slice(status).unwrap();
            assert_eq!(status["reason"], "NonZeroExitCode");
            assert_eq!(
                status["details"]["causes"],
                json!([{"reason": "ExitCode", "message": "7"}])
            );
        }
    }
}

#[tokio::test]
async fn version_5_half_closes_after_bulk_data_in_long_messages() {
    let (server, input) = (server().await, pattern(BULK / 4));
    let (mut sink, messages) = connect(&exec(&server, "cat"), V5).await.split();
    let send = async {
        for piece in input.chunks(5 << 20) {
            sink.send(on(0, piece)).await.unwrap();
        }
        sink.send(on(255, &[0])).await.unwrap();
    };
    let (channels, ()) = tokio::join!(transcript(messages), send);
    assert!(channels[&1].concat() == input);
    assert_eq!(channels[&3], [br#"{"metadata":{},"status":"Success"}"#]);
}

#[tokio::test]
async fn a_size_sent_with_the_request_is_known_at_the_start() {
    let server = server().await;
    let (tell, first) = tokio::sync::oneshot::channel();
    let start = |size| {
        Box::pin(async move { tell.send(size).map(|()| shell("cat")).or(Err("".into())) }) as _
    };
    let url = server.command(TERMINAL, start, Kind::Exec).unwrap();
    let upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\n\
        Sec-WebSocket-Key: a2V5\r\nSec-WebSocket-Version: 13\r\n";
    let message = b"\x82\x98\0\0\0\0\x04{\"Width\":80,\"Height\":9}";
    let _connection = request(&url, upgrade, message).await;
    assert_eq!(first.await.unwrap(), Some(Size { width: 80, height: 9 }));
}

#[tokio::test]
async fn input_sent_just_before_leaving_is_delivered() {
    let server = server().await;
    let (stdin, received) = tokio::io::duplex(1);
    let process =
        davit_stream::Process { stdin: Some(Box::new(stdin)), ..shell("exec sleep 1000") };
    let mut socket = connect(&offer(&server, ALL, process), V4).await;
    socket.feed(on(0, b"last words")).await.unwrap();
    socket.close(None).await.unwrap();
    assert_eq!(read_all(received).await, b"last words");
}

#[tokio::test]
async fn pings_are_answered_and_pongs_go_on_while_input_is_held_up() {
    let server = server().await;
    let (url, released) = watched_exec(&server, "exec sleep 1000");
    let mut socket = connect(&url, V5).await;
    next(&mut socket).await;
    socket.send(Message::Ping("there?".into())).await.unwrap();
    assert_eq!(next(&mut socket).await, Message::Pong("there?".into()));
    socket.send(on(0, &pattern(2 << 20))).await.unwrap();
    assert!(next(&mut socket).await.is_pong());
    drop(socket);
    released.await;
}

#[tokio::test]
async fn a_bad_message_cuts_the_connection_without_a_close_frame() {
    let server = server().await;
    let length = u64::try_from(limits::MESSAGE + 1).unwrap().to_be_bytes();
    let oversized = [&[0x82, 0xff][..], &length, &[0; 4]].concat();
    for (protocol, bytes) in [
        (V4, &oversized[..]),
        (V4, b"\x82\x01\0"),
        (V5, b"\x82\x81\0\0\0\0\xff"),
        ("base64.channel.k8s.io", b"\x81\x82\0\0\0\x000!"),
    ] {
        let (url, released) = watched_exec(&server, "cat");
        let mut socket = connect(&url, protocol).await;
        next(&mut socket).await;
        socket.get_mut().write_all(bytes).await.unwrap();
        released.await;
        assert!(socket.next().await.unwrap().is_err());
    }
}

#[tokio::test]
async fn each_forwarded_port_has_two_channels_and_fails_alone() {
    let (server, (pod, open), (_held, closed)) = (server().await, listener().await, closed_port());
    let mut socket = connect(&forward(&server, &[closed, open]), V4).await;
    for (channel, port) in [(0, closed), (1, closed), (2, open), (3, open)] {
        assert_eq!(next(&mut socket).await, on(channel, &port.to_le_bytes()));
    }
    assert!(next(&mut socket).await.to_text().unwrap().starts_with("\x01cannot forward"));
    socket.send(on(2, b"?")).await.unwrap();
    let (mut far, _) = pod.accept().await.unwrap();
    assert_eq!(far.read_u8().await.unwrap(), b'?');
    far.write_u8(b'!').await.unwrap();
    drop(far);
    assert_eq!(transcript(socket).await, BTreeMap::from([(2, vec![b"!".to_vec()])]));
}

#[tokio::test]
async fn channels_need_ports_that_they_can_number() {
    let server = server().await;
    for (ports, protocol) in [(0, V4), (129, V4), (41, "v4.base64.channel.k8s.io")] {
        let url = server.port_forward(vec![1; ports], |_| Box::pin(std::future::pending()));
        let refusal = try_connect(&url.unwrap(), protocol).await;
        assert!(matches!(refusal, Err(Error::Http(response)) if response.status() == 400));
    }
}

#[tokio::test]
async fn the_tunnel_carries_spdy_cut_at_any_point() {
    let (server, port) = (server().await, echo().await.to_string());
    let mut socket = connect(&forward(&server, &[]), "SPDY/3.1+portforward.k8s.io").await;
    let mut frames =
        open_streams(&[&[("streamtype", "error")], &[("streamtype", "data"), ("port", &port)]]);
    frames.extend([0, 0, 0, 3, 1, 0, 0, 1, b'x']);
    for piece in frames.chunks(5) {
        socket.send(Message::binary(piece.to_vec())).await.unwrap();
    }
    let mut spdy =
        StreamReader::new(socket.map_ok(Message::into_data).map_err(std::io::Error::other));
    for _ in 0..2 {
        assert_eq!(read_frame(&mut spdy).await.0, SYN_REPLY);
    }
    for frame in [(3, 0, b"x".to_vec()), (3, 1, Vec::new()), (1, 1, Vec::new())] {
        assert_eq!(read_frame(&mut spdy).await, frame);
    }
}
