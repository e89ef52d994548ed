//! One plugin's socket, with a ttrpc client on one of its channels and a server on the other.
//!
//! The ttrpc crate takes all that it is sent, so the bounds on a plugin are kept here, beneath it.

use std::convert::Infallible;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};
use davit_linux::error::describe;
use davit_proto::nri::{PLUGIN, RUNTIME};
use futures_util::future::try_join3;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, ReadHalf, WriteHalf, duplex, split};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::{Mutex, mpsc, oneshot, watch};
use ttrpc::asynchronous::transport::{Listener, Socket};
use ttrpc::asynchronous::{Client, MethodHandler, Server, Service, TtrpcContext};
use ttrpc::{Code, Request, Response, get_status};

use super::frames::{self, Channel, HEADER, Parser};
use crate::memory::{CLIENTS, Need, Share};

/// A plugin's own calls that have not been answered yet.
const MAX_CALLS: usize = 64;

const BUFFER: usize = 16 << 10;

/// What ties an answer to its call.
type StreamId = [u8; 4];

/// It is closed when it is dropped.
pub struct Connection {
    client: Client,
    /// Why it has ended, once it has.
    ending: watch::Sender<Option<String>>,
    awaited: watch::Sender<Option<StreamId>>,
}

/// A plugin's call of ours.
pub struct Call {
    pub method: String,
    pub payload: Vec<u8>,
    reply: oneshot::Sender<Response>,
    _memory: Share,
}

pub type Calls = mpsc::Receiver<Call>;

impl Connection {
    /// `kept` is dropped when the connection ends.
    pub async fn open(stream: UnixStream, kept: impl Send + 'static) -> Result<(Self, Calls)> {
        let memory = CLIENTS.take(Need::List, 8 * BUFFER)?;
        let ((to_client, of_client), (to_server, of_server)) = (duplex(BUFFER), duplex(BUFFER));
        let (sender, calls) = mpsc::channel(MAX_CALLS);
        let methods = ["RegisterPlugin", "UpdateContainers"]
            .map(|name| (name.to_owned(), Box::new(Handler(sender.clone())) as _));
        let service = Service { methods: methods.into(), streams: Default::default() };
        let mut server = Server::new()
            .add_listener(Listener::new(futures_util::stream::iter([Ok(of_server)])))
            .register_service([(RUNTIME.to_owned(), service)].into());
        server.start().await?;

        let (ending, awaited) = Default::default();
        let own = Self { client: Client::new(Socket::new(of_client)), ending, awaited };
        let (ending, awaited) = (own.ending.clone(), own.awaited.clone());
        tokio::spawn(async move {
            let _while_open = (server, memory, kept);
            tokio::select! {
                Err(error) = relay(stream, to_client, to_server, awaited) => end(&ending, describe(&error)),
                _ = ended(&ending) => {}
            }
        });
        Ok((own, calls))
    }

    pub async fn call(&self, request: Request) -> ttrpc::Result<Response> {
        self.client.request(Request { service: PLUGIN.into(), ..request }).await
    }

    /// The first reason stands.
    pub fn close(&self, why: String) {
        end(&self.ending, why);
    }

    pub fn is_open(&self) -> bool {
        self.ending.borrow().is_none()
    }

    /// Resolves while it has a call of ours to answer.
    pub async fn is_awaited(&self) {
        let _ = self.awaited.subscribe().wait_for(Option::is_some).await;
    }

    /// Resolves to why it has ended.
    pub async fn ended(&self) -> String {
        ended(&self.ending).await
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.close(String::new());
    }
}

fn end(ending: &watch::Sender<Option<String>>, why: String) {
    ending.send_modify(|ending| _ = ending.get_or_insert(why));
}

async fn ended(ending: &watch::Sender<Option<String>>) -> String {
    let why = ending.subscribe().wait_for(Option::is_some).await.map(|why| why.clone());
    why.ok().flatten().unwrap_or_default()
}

impl Call {
    pub fn answer(self, outcome: Result<Vec<u8>>) {
        let _ = self.reply.send(response(outcome));
    }
}

fn response(outcome: Result<Vec<u8>>) -> Response {
    let mut response = Response::new();
    response.set_status(match &outcome {
        Ok(_) => get_status(Code::OK, ""),
        Err(error) => get_status(Code::UNKNOWN, describe(error)),
    });
    Response { payload: outcome.unwrap_or_default(), ..response }
}

struct Handler(mpsc::Sender<Call>);

#[async_trait::async_trait]
impl MethodHandler for Handler {
    async fn handler(&self, _: TtrpcContext, request: Request) -> ttrpc::Result<Response> {
        let (Request { method, payload, .. }, (reply, replied)) = (request, oneshot::channel());
        let passed_on = async {
            let _memory = take_memory(payload.len(), Need::Work)?;
            // A call stays in the queue even if its own deadline has had it answered.
            let queued = self.0.try_send(Call { method, payload, reply, _memory });
            ensure!(queued.is_ok(), "the calls that wait are over the limit of {MAX_CALLS}");
            replied.await.context("the plugin has been dropped")
        };
        Ok(passed_on.await.unwrap_or_else(|error| response(Err(error))))
    }
}

/// For a message of this size, and for its copies as it is decoded. `need` is that of a small one.
fn take_memory(size: usize, need: Need) -> Result<Share> {
    Ok(CLIENTS.take(if size > BUFFER { Need::Bulk } else { need }, 3 * size)?)
}

/// Carries messages between the socket and the two ttrpc connections, until something is wrong.
async fn relay(
    socket: UnixStream,
    client: DuplexStream,
    server: DuplexStream,
    awaited: watch::Sender<Option<StreamId>>,
) -> Result<Infallible> {
    let (reader, writer) = socket.into_split();
    let ((from_client, to_client), (from_server, to_server)) = (split(client), split(server));
    let relay = Relay { writer: Mutex::new(writer), awaited, calls: AtomicUsize::new(0) };
    let (never, ..) = try_join3(
        relay.receive(reader, [to_client, to_server]),
        relay.send(Channel::Plugin, from_client),
        relay.send(Channel::Runtime, from_server),
    )
    .await?;
    Ok(never)
}

struct Relay {
    writer: Mutex<OwnedWriteHalf>,
    /// The stream of the call that it has to answer. It never has two.
    awaited: watch::Sender<Option<StreamId>>,
    /// Its own that have not been answered.
    calls: AtomicUsize,
}

impl Relay {
    async fn receive(
        &self,
        mut socket: OwnedReadHalf,
        mut channels: [WriteHalf<DuplexStream>; 2],
    ) -> Result<Infallible> {
        let (mut parser, mut buffer) = (Parser::default(), vec![0; BUFFER]);
        loop {
            let _memory = take_memory(parser.held(), Need::Essential)?;
            let length = socket.read(&mut buffer).await.context("it hung up")?;
            ensure!(length > 0, "it hung up");
            let mut input = &buffer[..length];
            while let Some((channel, message)) = parser.next(&mut input)? {
                match channel {
                    Channel::Plugin => {
                        ensure!(
                            self.awaited.send_replace(None) == stream_of(&message),
                            "it answered no call of ours"
                        )
                    }
                    Channel::Runtime => ensure!(
                        self.calls.fetch_add(1, Relaxed) < MAX_CALLS,
                        "its calls in flight are over the limit of {MAX_CALLS}"
                    ),
                }
                channels[channel as usize].write_all(&message).await?;
            }
        }
    }

    async fn send(&self, channel: Channel, mut from: ReadHalf<DuplexStream>) -> Result<Infallible> {
        loop {
            let mut message = vec![0; HEADER];
            from.read_exact(&mut message).await.context("it broke the protocol")?;
            message.resize(frames::whole_length(&message)?, 0);
            from.read_exact(&mut message[HEADER..]).await?;
            match channel {
                Channel::Plugin => _ = self.awaited.send_replace(stream_of(&message)),
                Channel::Runtime => _ = self.calls.fetch_sub(1, Relaxed),
            }
            let frames = frames::encode(channel, &message)?;
            self.writer.lock().await.write_all(&frames).await.context("it hung up")?;
        }
    }
}

fn stream_of(message: &[u8]) -> Option<StreamId> {
    message.get(4..)?.first_chunk().copied()
}
