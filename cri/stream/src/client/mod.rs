//! A SPDY client for the URLs that Exec, Attach and PortForward return.

mod command;
mod forward;

use std::io;
use std::pin::Pin;

use hyper::body::{Body, Incoming};
use hyper::{Request, StatusCode, Uri, header};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

pub use self::command::command;
pub use self::forward::{Forwarded, PortForward};
use crate::handshake::{SPDY, SPDY_PROTOCOL};
use crate::wire::Wire;
use crate::{limits, spdy};

/// Connects to `url` and upgrades to `protocol` over SPDY.
async fn connect(url: &str, protocol: &str) -> io::Result<Wire> {
    let url: Uri = url.parse().map_err(io::Error::other)?;
    let Some(authority) = url.authority().filter(|_| url.scheme_str() == Some("http")) else {
        return Err(io::Error::other("a streaming URL must begin with http://"));
    };
    let socket = TcpStream::connect(authority.as_str()).await?;
    socket.set_nodelay(true)?;
    let request = Request::post(url.path())
        .header(header::HOST, authority.as_str())
        .header(header::CONNECTION, "Upgrade")
        .header(header::UPGRADE, SPDY)
        .header(SPDY_PROTOCOL, protocol)
        .body(String::new())
        .map_err(io::Error::other)?;
    let handshake = hyper::client::conn::http1::handshake(TokioIo::new(socket));
    let (mut sender, connection) = handshake.await.map_err(io::Error::other)?;
    let upgrade = async move {
        let response = sender.send_request(request).await.map_err(io::Error::other)?;
        let status = response.status();
        if status != StatusCode::SWITCHING_PROTOCOLS {
            let reason = first_words(response.into_body()).await.unwrap_or_default();
            return Err(io::Error::other(format!("the server answered {status}: {reason}")));
        }
        hyper::upgrade::on(response).await.map_err(io::Error::other)
    };
    let both = async { tokio::join!(upgrade, connection.with_upgrades()).0 };
    Ok(spdy::wire(TokioIo::new(tokio::time::timeout(limits::HANDSHAKE, both).await??)))
}

async fn first_words(mut body: Incoming) -> Option<String> {
    let frame = std::future::poll_fn(|cx| Pin::new(&mut body).poll_frame(cx)).await?.ok()?;
    Some(String::from_utf8_lossy(frame.data_ref()?).trim().to_owned())
}

/// Adds to what an error stream has said, up to one chunk.
fn collect(said: &mut Vec<u8>, data: &[u8]) {
    said.extend(data.iter().take(limits::CHUNK - said.len()));
}
