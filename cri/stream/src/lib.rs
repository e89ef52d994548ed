//! The HTTP server behind the URLs that CRI's Exec, Attach and PortForward return.
//!
//! A request waits under a token (`tickets`) until its client connects (`server`) and picks a
//! protocol (`handshake`). Both transports (`spdy`, `websocket`) are reduced to the same frames
//! (`wire`), so each kind of session (`command`, `forward`) is written once, on top of a `link`.

#[cfg(feature = "client")]
pub mod client;
mod command;
mod forward;
mod handshake;
mod inlet;
pub mod limits;
mod link;
mod process;
#[cfg(feature = "replay")]
pub mod replay;
mod resize;
mod server;
mod spdy;
mod status;
mod tickets;
mod websocket;
mod wire;

pub use self::forward::{Connection, Socket, promptly};
pub use futures_util::future::BoxFuture;
pub use process::{Kind, Process, Size, Streams};
pub use server::{Error, Server};
