//! The listener: hands out URLs, and gives each client that presents one a session of its own.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::future::ready;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use davit_budget::{Budget, Need, UNLIMITED};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::command::Command;
use crate::forward::{Forward, Socket, promptly};
use crate::handshake::{self, Refusal};
use crate::limits;
use crate::process::{Kind, Process, Size, Streams};
use crate::tickets::{Ticket, Tickets};

/// Why a request gets no URL.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The request makes no sense.
    #[error("{0}")]
    Invalid(&'static str),
    /// Too many URLs are outstanding.
    #[error(
        "the limit of {} streaming requests that wait for their clients is reached",
        limits::TOKENS
    )]
    TooMany,
}

/// The streaming server. It stops listening when the last clone is dropped; sessions run on.
#[derive(Clone)]
pub struct Server {
    address: SocketAddr,
    tickets: Arc<Tickets>,
    forwards: Arc<Semaphore>,
    _listener: Arc<AbortOnDropHandle<()>>,
}

impl Server {
    /// Listens on `address`, which must be a loopback one: tokens and data travel in the clear.
    pub async fn bind(address: SocketAddr) -> io::Result<Self> {
        Self::bind_within(address, &UNLIMITED).await
    }

    /// As [`Self::bind`], and sessions take their memory from a budget. When that runs short they
    /// slow down, and then new ones are refused.
    pub async fn bind_within(address: SocketAddr, memory: &'static Budget) -> io::Result<Self> {
        if !address.ip().to_canonical().is_loopback() {
            let reason = format!("the streaming address {address} is not a loopback address");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, reason));
        }
        let listener = TcpListener::bind(address).await?;
        let tickets = Tickets::new();
        let sessions = Arc::new(Semaphore::new(limits::SESSIONS));
        let door = Door { tickets: tickets.clone(), sessions, memory };
        Ok(Self {
            address: listener.local_addr()?,
            tickets,
            forwards: Arc::new(Semaphore::new(limits::FORWARDS)),
            _listener: Arc::new(AbortOnDropHandle::new(tokio::spawn(
                door.listen(listener, limits::HANDSHAKES),
            ))),
        })
    }

    /// The address that the server listens on.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The URL of an exec or attach session.
    ///
    /// `start` is called once the client has opened its streams, with the size of its terminal if
    /// that is known by then. Its future is dropped unfinished if the client leaves.
    pub fn command(
        &self,
        streams: Streams,
        start: impl FnOnce(Option<Size>) -> BoxFuture<'static, Result<Process, String>> + Send + 'static,
        kind: Kind,
    ) -> Result<String, Error> {
        if streams.tty && streams.stderr {
            return Err(Error::Invalid("tty and stderr cannot both be set"));
        }
        if !(streams.stdin || streams.stdout || streams.stderr) {
            return Err(Error::Invalid("one of stdin, stdout and stderr must be set"));
        }
        self.url(Ticket::Command(Command { kind, streams, start: Box::new(start) }))
    }

    /// The URL of a port-forward session. `dial` connects to a port in the pod.
    ///
    /// `ports` is for clients of WebSocket channels. Others name any port with each connection.
    pub fn port_forward(
        &self,
        ports: Vec<u16>,
        dial: impl Fn(u16) -> BoxFuture<'static, io::Result<TcpStream>> + Send + Sync + 'static,
    ) -> Result<String, Error> {
        self.port_forward_over(ports, move |port| dial(port).map(|tcp| promptly(tcp?)).boxed())
    }

    /// As [`Self::port_forward`], where the way into the pod need not be TCP.
    pub fn port_forward_over(
        &self,
        ports: Vec<u16>,
        dial: impl Fn(u16) -> BoxFuture<'static, io::Result<Socket>> + Send + Sync + 'static,
    ) -> Result<String, Error> {
        if ports.contains(&0) {
            return Err(Error::Invalid("port 0 cannot be forwarded"));
        }
        let slots = self.forwards.clone();
        self.url(Ticket::Forward(Forward { ports, dial: Box::new(dial), slots }))
    }

    fn url(&self, ticket: Ticket) -> Result<String, Error> {
        let path = self.tickets.issue(ticket).ok_or(Error::TooMany)?;
        Ok(format!("http://{}{path}", self.address))
    }
}

/// Takes connections as far as their upgrade.
#[derive(Clone)]
struct Door {
    tickets: Arc<Tickets>,
    sessions: Arc<Semaphore>,
    memory: &'static Budget,
}

impl Door {
    async fn listen(self, listener: TcpListener, most_handshakes: usize) {
        // Any local user can connect. Evicting the oldest keeps silent ones from barring the rest.
        let mut handshakes = VecDeque::<AbortOnDropHandle<()>>::new();
        loop {
            match listener.accept().await {
                Ok((socket, _)) => {
                    handshakes.retain(|handshake| !handshake.is_finished());
                    if handshakes.len() >= most_handshakes {
                        handshakes.pop_front();
                    }
                    let handshake = tokio::spawn(self.clone().greet(socket));
                    handshakes.push_back(AbortOnDropHandle::new(handshake));
                }
                Err(error) => {
                    // Out of descriptors, most likely, and no event says when one is free.
                    tracing::warn!(%error, "cannot accept a streaming connection");
                    sleep(Duration::from_secs(1)).await;
                }
            }
        }
    }

    async fn greet(self, socket: TcpStream) {
        // Keystrokes must not wait for one another. Without this they are only slower.
        let _ = socket.set_nodelay(true);
        let service = service_fn(|request| {
            ready(Ok::<_, Infallible>(self.admit(request).unwrap_or_else(Refusal::into_response)))
        });
        let connection = http1::Builder::new()
            .max_buf_size(limits::HTTP_HEAD)
            .serve_connection(TokioIo::new(socket), service)
            .with_upgrades();
        if let Ok(Err(error)) = timeout(limits::HANDSHAKE, connection).await {
            tracing::debug!(%error, "a streaming handshake failed");
        }
    }

    fn admit(&self, request: Request<Incoming>) -> Result<Response<String>, Refusal> {
        if ![Method::GET, Method::POST].contains(request.method()) {
            return Err(Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "expected GET or POST"));
        }
        let ticket = self.tickets.redeem(request.uri().path()).ok_or_else(|| {
            Refusal::new(StatusCode::NOT_FOUND, "the token is unknown, used or expired")
        })?;
        let slot = self.sessions.clone().try_acquire_owned().map_err(|_| {
            let reason = format!("the limit of {} streaming sessions is reached", limits::SESSIONS);
            Refusal::new(StatusCode::SERVICE_UNAVAILABLE, reason)
        })?;
        let memory = self.memory;
        let share = memory.take(Need::Stream, limits::SESSION_MEMORY);
        let share = share
            .map_err(|error| Refusal::new(StatusCode::SERVICE_UNAVAILABLE, error.to_string()))?;
        let (session, response) = handshake::negotiate(ticket, request.headers())?;
        tokio::spawn(async move {
            let _held = (slot, share);
            let Ok(io) = hyper::upgrade::on(request).await else { return };
            if let Err(reason) = session.serve(TokioIo::new(io), memory).await {
                tracing::debug!(%reason, "a streaming session ended");
            }
        });
        Ok(response)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;

    use super::*;
    use crate::client::PortForward;

    /// A door with room for one session and two handshakes, and a maker of URLs for it.
    async fn narrow_door() -> (SocketAddr, Arc<Semaphore>, impl Fn() -> String) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, tickets) = (listener.local_addr().unwrap(), Tickets::new());
        let sessions = Arc::new(Semaphore::new(1));
        let door =
            Door { tickets: tickets.clone(), sessions: sessions.clone(), memory: &UNLIMITED };
        let _listener = Arc::new(AbortOnDropHandle::new(tokio::spawn(door.listen(listener, 2))));
        let server = Server { address, tickets, forwards: Arc::new(Semaphore::new(1)), _listener };
        let url =
            move || server.port_forward(vec![], |_| Box::pin(std::future::pending())).unwrap();
        (address, sessions, url)
    }

    #[tokio::test]
    async fn a_session_beyond_the_limit_is_refused_until_another_ends() {
        let (_, sessions, url) = narrow_door().await;
        let first = PortForward::connect(&url()).await.unwrap();
        assert!(PortForward::connect(&url()).await.err().unwrap().to_string().contains("503"));
        drop(first);
        drop(sessions.acquire().await);
        assert!(PortForward::connect(&url()).await.is_ok());
    }

    #[tokio::test]
    async fn a_connection_beyond_the_limit_of_all_sessions_is_refused() {
        let (_, _, url) = narrow_door().await;
        let session = PortForward::connect(&url()).await.unwrap();
        let (a, b) = (session.open(1).await.unwrap(), session.open(1).await.unwrap());
        let (refused, _) = futures_util::future::select(a.outcome, b.outcome).await.factor_first();
        assert_eq!(refused, Err("the connection was reset".into()));
    }

    #[tokio::test]
    async fn a_new_handshake_evicts_the_oldest() {
        let (address, _, url) = narrow_door().await;
        let mut oldest = TcpStream::connect(address).await.unwrap();
        let newer = TcpStream::connect(address).await.unwrap();
        assert!(PortForward::connect(&url()).await.is_ok());
        assert_eq!(oldest.read(&mut [0]).await.unwrap(), 0);
        assert_eq!(newer.try_read(&mut [0]).unwrap_err().kind(), io::ErrorKind::WouldBlock);
    }
}
