//! `GET /metrics`, over plain HTTP.

mod page;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;

use crate::node::Node;

/// Anyone who can reach the address may connect, so each gets one answer, and little time.
const MAX_CONNECTIONS: usize = 32;
const PATIENCE: Duration = Duration::from_secs(10);
const MAX_REQUEST: usize = 16 << 10;

/// Listens nowhere until it is given an address.
#[derive(Default)]
pub struct Server(Option<(SocketAddr, JoinHandle<()>)>);

impl Server {
    /// If the new address cannot be had, it stays at the old one.
    pub async fn move_to(
        &mut self,
        address: Option<SocketAddr>,
        node: &'static Node,
    ) -> Result<()> {
        let old = self.0.as_ref().map(|(address, _)| *address);
        if address == old {
            return Ok(());
        }
        // The old one closes first, as the two may share a port.
        if let Some((_, listening)) = self.0.take() {
            listening.abort();
            let _ = listening.await;
        }
        let moved = self.listen(address, node);
        if moved.is_err() {
            self.listen(old, node)?;
        }
        moved
    }

    fn listen(&mut self, address: Option<SocketAddr>, node: &'static Node) -> Result<()> {
        let Some(address) = address else { return Ok(()) };
        let listener = std::net::TcpListener::bind(address)
            .with_context(|| format!("listen for metrics on {address}"))?;
        listener.set_nonblocking(true)?;
        tracing::info!(address = %listener.local_addr()?, "serving metrics");
        let listening = tokio::spawn(accept(TcpListener::from_std(listener)?, node));
        self.0 = Some((address, listening));
        Ok(())
    }
}

async fn accept(listener: TcpListener, node: &'static Node) {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(place) = places.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            // Out of descriptors or memory, and no event says when there will be more.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        tokio::spawn(async move {
            let _ = tokio::time::timeout(PATIENCE, converse(stream, node)).await;
            drop(place);
        });
    }
}

async fn converse(stream: TcpStream, node: &Node) -> hyper::Result<()> {
    let service = hyper::service::service_fn(|request| answer(request, node));
    http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(MAX_REQUEST)
        .serve_connection(TokioIo::new(stream), service)
        .await
}

async fn answer(request: Request<Incoming>, node: &Node) -> Result<Response<String>, Infallible> {
    let (status, body) = match (request.method(), request.uri().path()) {
        (&Method::GET | &Method::HEAD, "/metrics") => (StatusCode::OK, page::render(node).await),
        _ => (StatusCode::NOT_FOUND, "davit serves only GET /metrics here\n".into()),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    let format = HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8");
    response.headers_mut().insert(CONTENT_TYPE, format);
    Ok(response)
}
