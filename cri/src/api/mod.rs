//! The sockets, and all that renders a wire type. Handlers only translate: the lifecycles are
//! `node`'s.

mod admin;
mod allowance;
mod authority;
mod call;
mod containerd;
mod cri;
pub mod metrics;
mod socket;

use std::convert::Infallible;
use std::pin::Pin;
use std::time::Duration;

use anyhow::Context;
use davit_proto::admin::admin_server::AdminServer;
use davit_proto::cri::MAX_MESSAGE;
use davit_proto::cri::image_service_server::ImageServiceServer;
use davit_proto::cri::runtime_service_server::RuntimeServiceServer;
use futures_util::Stream;
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::UnixListener;
use tonic::body::Body;
use tonic::codegen::Service;
use tonic::{Response, Status};

use self::admin::Operator;
use self::call::Call;
use self::cri::Cri;
use self::socket::{SocketFile, listen};
use crate::fault::{Fault, report};
use crate::memory::{CLIENTS, Need};
use crate::node::Node;

/// Calls in flight on one connection. The kubelet makes all of its calls over one or two.
const MAX_CALLS: u32 = 4096;

/// The memory that a connection takes.
const CONNECTION: usize = 64 << 10;

type Reply<T> = Result<Response<T>, Status>;
type Items<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

/// Serves in the background, the same on every socket. Their files go when the result is dropped.
///
/// Deadlines are left to the client, whose cancellation drops the handler: a second timer here
/// would race with its own and report another code.
pub fn serve(node: &'static Node) -> anyhow::Result<Vec<SocketFile>> {
    let (config, route) = (node.config(), router(node));
    let (mut sockets, main) = (Vec::new(), &config.listen);
    sockets.push(listen(main).with_context(|| format!("listen on {}", main.display()))?);
    // Before the first call is answered, since cAdvisor looks for its socket only once. One that
    // cannot be had, such as a running containerd's, is left alone: pods matter more than metrics.
    for path in config.further_sockets() {
        let listening = listen(&path).map(|socket| sockets.push(socket));
        report(&path.to_string_lossy(), "listen at containerd_socket", listening);
    }
    let (listeners, files): (Vec<_>, _) = sockets.into_iter().unzip();
    for listener in listeners {
        tokio::spawn(accept(listener, route.clone()));
    }
    Ok(files)
}

fn router(node: &'static Node) -> impl Fn(hyper::Request<Body>) -> Answer + Clone + Send + 'static {
    let cri = Cri::new(node);
    let runtime = RuntimeServiceServer::new(cri.clone())
        .max_decoding_message_size(MAX_MESSAGE)
        .max_encoding_message_size(MAX_MESSAGE);
    let images = ImageServiceServer::new(cri)
        .max_decoding_message_size(MAX_MESSAGE)
        .max_encoding_message_size(MAX_MESSAGE);
    let admin = AdminServer::new(Operator(node));
    move |request| match request.uri().path().split('/').nth(1).unwrap_or_default() {
        "runtime.v1.ImageService" => images.clone().call(request),
        "davit.admin.v1.Admin" => admin.clone().call(request),
        service if service.starts_with("containerd.") => containerd::route(node, request),
        _ => runtime.clone().call(request),
    }
}

type Answer = tonic::codegen::BoxFuture<hyper::Response<Body>, Infallible>;

async fn accept(
    listener: UnixListener,
    route: impl Fn(hyper::Request<Body>) -> Answer + Clone + Send + 'static,
) {
    loop {
        let stream = match listener.accept().await {
            Ok((stream, _)) => stream,
            Err(error) => {
                // Out of descriptors or memory, and no event says when there will be more.
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        let share = match CLIENTS.take(Need::List, CONNECTION) {
            Ok(share) => share,
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                continue;
            }
        };
        let route = route.clone();
        let logged = hyper::service::service_fn(move |request: hyper::Request<Incoming>| {
            let _while_connected = &share;
            Call::begin(request.uri().clone()).watch(allowance::serve(request, route.clone()))
        });
        let mut server = http2::Builder::new(TokioExecutor::new());
        tokio::spawn(
            server
                .max_concurrent_streams(MAX_CALLS)
                .serve_connection(TokioIo::new(authority::tolerant(stream)), logged),
        );
    }
}

fn reply<T>(outcome: anyhow::Result<T>) -> Reply<T> {
    outcome.map(Response::new).map_err(status_of)
}

fn status_of(error: anyhow::Error) -> Status {
    /// The message travels in a header, which clients limit, and may quote the request.
    const MAX_CHARS: usize = 2000;
    let Fault { code, diagnosis, message } = Fault::from(&error);
    let mut status = Status::new(code, format!("{message:.MAX_CHARS$}"));
    diagnosis.inspect(|diagnosis| diagnosis.add_to(&mut status));
    status
}
