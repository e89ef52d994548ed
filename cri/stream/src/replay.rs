//! Whole sessions fed from memory, for the fuzz targets and the property tests. The first byte of
//! the input picks a protocol, and the rest is what the client sends after the upgrade.

use std::io;
use std::sync::Arc;

use hyper::header::{self, HeaderMap, HeaderValue};
use tokio::io::{AsyncWriteExt, duplex};
use tokio::sync::Semaphore;
use tokio::time::Instant;

use crate::command::Command;
use crate::forward::Forward;
use crate::handshake::{self, COMMAND_V4, PORT_FORWARD, SPDY, SPDY_PROTOCOL};
use crate::limits;
use crate::process::{Kind, Process, Streams};
use crate::tickets::Ticket;

/// A protocol and the kind of session to use it for.
type Choice = (&'static str, fn() -> Ticket);

/// Serves `input` as SPDY, and returns what the server sent.
///
/// # Errors
/// If the session outlasts its client.
pub fn spdy(input: &[u8]) -> io::Result<Vec<u8>> {
    let choices: [Choice; 3] =
        [(COMMAND_V4, cat), ("v2.channel.k8s.io", cat), (PORT_FORWARD, closed_ports)];
    replay(SPDY, &choices, input)
}

/// Serves `input` as WebSocket frames, and returns what the server sent.
///
/// # Errors
/// If the session outlasts its client.
pub fn websocket(input: &[u8]) -> io::Result<Vec<u8>> {
    let choices: [Choice; 5] = [
        ("v5.channel.k8s.io", cat),
        (COMMAND_V4, cat),
        ("base64.channel.k8s.io", cat),
        (COMMAND_V4, closed_ports),
        ("SPDY/3.1+portforward.k8s.io", closed_ports),
    ];
    replay("websocket", &choices, input)
}

fn replay(upgrade: &'static str, choices: &[Choice], input: &[u8]) -> io::Result<Vec<u8>> {
    let Some((choice, input)) = input.split_first() else { return Ok(Vec::new()) };
    let (protocol, ticket) = choices[usize::from(*choice) % choices.len()];
    let headers = [
        (header::CONNECTION, "upgrade"),
        (header::UPGRADE, upgrade),
        (header::SEC_WEBSOCKET_KEY, "key"),
        (header::SEC_WEBSOCKET_VERSION, "13"),
        (header::SEC_WEBSOCKET_PROTOCOL, protocol),
        (SPDY_PROTOCOL, protocol),
    ];
    let headers = HeaderMap::from_iter(headers.map(|(k, v)| (k, HeaderValue::from_static(v))));
    let (session, _) = handshake::negotiate(ticket(), &headers)
        .map_err(|refusal| io::Error::other(refusal.into_response().into_body()))?;
    // The clock moves only when nothing else can, so every timeout is instant and exact.
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build()?;
    runtime.block_on(async {
        let (near, far) = duplex(4096);
        let (mut from_server, mut to_server) = tokio::io::split(near);
        let send = async {
            // The server is free to hang up on bad input.
            let _ = to_server.write_all(input).await;
            tokio::time::sleep(limits::PROBE).await;
            to_server.shutdown().await
        };
        let (start, mut output) = (Instant::now(), Vec::new());
        let receive = tokio::io::copy(&mut from_server, &mut output);
        let serve =
            tokio::time::timeout(limits::IDLE / 2, session.serve(far, &davit_budget::UNLIMITED));
        match tokio::join!(serve, send, receive) {
            (Ok(_), ..) => Ok(output),
            _ => Err(io::Error::other(format!("still serving after {:?}", start.elapsed()))),
        }
    })
}

/// A command with a terminal that echoes its input.
fn cat() -> Ticket {
    let (stdin, stdout) = duplex(64);
    let process = Process {
        stdin: Some(Box::new(stdin)),
        stdout: Some(Box::new(stdout)),
        stderr: None,
        resize: Some(Box::new(drop)),
        exit: Box::pin(async { Ok(0) }),
    };
    Ticket::Command(Command {
        kind: Kind::Exec,
        streams: Streams { stdin: true, stdout: true, stderr: false, tty: true },
        start: Box::new(|_| Box::pin(async { Ok(process) })),
    })
}

/// A pod that refuses even ports and never answers on odd ones.
fn closed_ports() -> Ticket {
    Ticket::Forward(Forward {
        ports: vec![80, 81],
        dial: Box::new(|port| match port % 2 {
            0 => Box::pin(async { Err(io::ErrorKind::ConnectionRefused.into()) }),
            _ => Box::pin(std::future::pending()),
        }),
        slots: Arc::new(Semaphore::new(limits::FORWARDS)),
    })
}
