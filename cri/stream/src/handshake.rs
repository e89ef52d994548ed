//! The HTTP upgrade: which protocols exist, which of them a client gets, and what each one means.

use std::io;

use davit_budget::Budget;
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::{Response, StatusCode};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;

use crate::command::{Command, Opening};
use crate::forward::Forward;
use crate::status::Format::{self, Json, SplitJson, Text};
use crate::tickets::Ticket;
use crate::websocket::Encoding::{self, Base64, Binary, BinaryWithEnd};
use crate::{link, spdy, websocket};

pub const SPDY: &str = "SPDY/3.1";
pub const SPDY_PROTOCOL: HeaderName = HeaderName::from_static("x-stream-protocol-version");
const SPDY_ACCEPTED: HeaderName = HeaderName::from_static("x-accepted-stream-protocol-versions");

pub const COMMAND_V4: &str = "v4.channel.k8s.io";
pub const PORT_FORWARD: &str = "portforward.k8s.io";

/// What carries the frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    Spdy,
    Tunnel,
    Channels(Encoding),
}

/// Protocols by name. The empty name is for a client that offers none.
type Table<T> = &'static [(&'static str, T)];

const SPDY_COMMANDS: Table<(Transport, Opening, Format)> = &[
    (COMMAND_V4, (Transport::Spdy, Opening::Spdy { resize: true }, SplitJson)),
    ("v3.channel.k8s.io", (Transport::Spdy, Opening::Spdy { resize: true }, Text)),
    ("v2.channel.k8s.io", (Transport::Spdy, Opening::Spdy { resize: false }, Text)),
    ("channel.k8s.io", (Transport::Spdy, Opening::Spdy { resize: false }, Text)),
    ("", (Transport::Spdy, Opening::Spdy { resize: false }, Text)),
];

/// The status is never split here: some clients parse each message by itself, and a cut shows
/// anyway, as a missing close frame.
const WEBSOCKET_COMMANDS: Table<(Transport, Opening, Format)> = &[
    ("v5.channel.k8s.io", (Transport::Channels(BinaryWithEnd), Opening::Channels, Json)),
    (COMMAND_V4, (Transport::Channels(Binary), Opening::Channels, Json)),
    ("v4.base64.channel.k8s.io", (Transport::Channels(Base64), Opening::Channels, Json)),
    ("v3.channel.k8s.io", (Transport::Channels(Binary), Opening::Channels, Text)),
    ("v2.channel.k8s.io", (Transport::Channels(Binary), Opening::Channels, Text)),
    ("channel.k8s.io", (Transport::Channels(Binary), Opening::Channels, Text)),
    ("base64.channel.k8s.io", (Transport::Channels(Base64), Opening::Channels, Text)),
    ("", (Transport::Channels(Binary), Opening::Channels, Text)),
];

const SPDY_FORWARDS: Table<Transport> = &[(PORT_FORWARD, Transport::Spdy), ("", Transport::Spdy)];

const WEBSOCKET_FORWARDS: Table<Transport> = &[
    ("SPDY/3.1+portforward.k8s.io", Transport::Tunnel),
    (COMMAND_V4, Transport::Channels(Binary)),
    ("v4.base64.channel.k8s.io", Transport::Channels(Base64)),
    ("", Transport::Channels(Binary)),
];

/// A ticket and the protocol agreed for it.
pub enum Session {
    Command(Command, (Transport, Opening, Format)),
    Forward(Forward, Transport),
}

impl Session {
    /// Runs the session on the upgraded connection.
    pub async fn serve(
        self,
        io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        memory: &'static Budget,
    ) -> io::Result<()> {
        let (Self::Command(_, (transport, ..)) | Self::Forward(_, transport)) = self;
        let wire = match transport {
            Transport::Spdy => spdy::wire(io),
            Transport::Tunnel => websocket::tunnel(io, memory).await,
            Transport::Channels(encoding) => websocket::channels(io, encoding, memory).await,
        };
        match self {
            Self::Command(command, (_, opening, format)) => {
                link::run(wire, memory, |link| command.serve(link, opening, format)).await
            }
            Self::Forward(forward, Transport::Channels(_)) => {
                link::run(wire, memory, |link| forward.serve_channels(link)).await
            }
            Self::Forward(forward, _) => {
                link::run(wire, memory, |link| forward.serve_spdy(link)).await
            }
        }
    }
}

/// Why a request gets no session.
pub struct Refusal {
    status: StatusCode,
    reason: String,
    /// The protocols to name, if the client offered none of them.
    accepted: Vec<&'static str>,
}

impl Refusal {
    pub fn new(status: StatusCode, reason: impl Into<String>) -> Self {
        Self { status, reason: reason.into(), accepted: Vec::new() }
    }

    pub fn into_response(self) -> Response<String> {
        let mut response = Response::new(self.reason + "\n");
        *response.status_mut() = self.status;
        let headers = response.headers_mut();
        headers.insert(header::CONNECTION, HeaderValue::from_static("close"));
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain"));
        for name in self.accepted {
            headers.append(SPDY_ACCEPTED, HeaderValue::from_static(name));
        }
        response
    }
}

/// Agrees on a protocol for `ticket`, and makes the response that says so.
pub fn negotiate(
    ticket: Ticket,
    request: &HeaderMap,
) -> Result<(Session, Response<String>), Refusal> {
    let mut response = Response::new(String::new());
    *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
    let reply = response.headers_mut();
    reply.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    let has = |name, token: &str| list(request, name).any(|item| item.eq_ignore_ascii_case(token));
    let upgrades_to = |token| has(&header::CONNECTION, "upgrade") && has(&header::UPGRADE, token);
    let (field, commands, forwards) = if upgrades_to(SPDY) {
        reply.insert(header::UPGRADE, HeaderValue::from_static(SPDY));
        (SPDY_PROTOCOL, SPDY_COMMANDS, SPDY_FORWARDS)
    } else if upgrades_to("websocket") {
        reply.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
        reply.insert(header::SEC_WEBSOCKET_ACCEPT, accept_key(request)?);
        (header::SEC_WEBSOCKET_PROTOCOL, WEBSOCKET_COMMANDS, WEBSOCKET_FORWARDS)
    } else {
        return Err(bad_request("expected an upgrade to SPDY/3.1 or WebSocket"));
    };
    let session = match ticket {
        Ticket::Command(command) => {
            Session::Command(command, choose(commands, field, request, reply)?)
        }
        Ticket::Forward(forward) => {
            let transport = choose(forwards, field, request, reply)?;
            if let Transport::Channels(encoding) = transport
                && let most = encoding.channels() / 2
                && !(1..=most).contains(&forward.ports.len())
            {
                return Err(bad_request(format!("this protocol needs 1 to {most} ports")));
            }
            Session::Forward(forward, transport)
        }
    };
    Ok((session, response))
}

/// Takes the first protocol offered in `field` that `table` has, and names it in `reply`.
fn choose<T: Copy>(
    table: Table<T>,
    field: HeaderName,
    request: &HeaderMap,
    reply: &mut HeaderMap,
) -> Result<T, Refusal> {
    let mut offers: Vec<_> = list(request, &field).collect();
    if offers.is_empty() {
        offers.push("");
    }
    let known = |offer: &str| table.iter().find(|(name, _)| *name == offer);
    let Some(&(name, meaning)) = offers.into_iter().find_map(known) else {
        let accepted: Vec<_> = table.iter().map(|row| row.0).filter(|n| !n.is_empty()).collect();
        let reason = format!("no protocol in common; this server speaks {}", accepted.join(", "));
        return Err(Refusal { status: StatusCode::FORBIDDEN, reason, accepted });
    };
    if !name.is_empty() {
        reply.insert(field, HeaderValue::from_static(name));
    }
    Ok(meaning)
}

fn accept_key(request: &HeaderMap) -> Result<HeaderValue, Refusal> {
    request
        .get(header::SEC_WEBSOCKET_KEY)
        .filter(|_| list(request, &header::SEC_WEBSOCKET_VERSION).any(|version| version == "13"))
        .and_then(|key| derive_accept_key(key.as_bytes()).parse().ok())
        .ok_or_else(|| bad_request("expected a WebSocket key and version 13"))
}

/// The items of a header that may be repeated, comma-separated or both.
fn list<'a>(headers: &'a HeaderMap, name: &HeaderName) -> impl Iterator<Item = &'a str> + use<'a> {
    let values = headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
    values.flat_map(|value| value.split(',')).map(str::trim).filter(|item| !item.is_empty())
}

fn bad_request(reason: impl Into<String>) -> Refusal {
    Refusal::new(StatusCode::BAD_REQUEST, reason)
}
