//! The sockets, and all that renders a wire type. Handlers only translate: the lifecycles are
//! `node`'s.

mod admin;
mod authority;
mod call;
pub mod containerd;
mod cri;
pub mod metrics;
mod socket;

use std::convert::Infallible;
use std::pin::Pin;
use std::time::Duration;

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
pub use self::socket::listen;
use crate::fault::Fault;
use crate::node::Node;

/// Calls in flight on one connection. The kubelet makes all of its calls over one or two.
const MAX_CALLS: u32 = 4096;

type Reply<T> = Result<Response<T>, Status>;
type Items<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

/// Serves for ever. Deadlines are left to the client, whose cancellation drops the handler: a
/// second timer here would race with its own and report another code.
pub async fn serve(listener: UnixListener, node: &'static Node) {
    let cri = Cri::new(node);
    let runtime = RuntimeServiceServer::new(cri.clone())
        .max_decoding_message_size(MAX_MESSAGE)
        .max_encoding_message_size(MAX_MESSAGE);
    let images = ImageServiceServer::new(cri)
        .max_decoding_message_size(MAX_MESSAGE)
        .max_encoding_message_size(MAX_MESSAGE);
    let admin = AdminServer::new(Operator(node));
    accept(listener, move |request| match request.uri().path().split('/').nth(1) {
        Some("runtime.v1.ImageService") => images.clone().call(request),
        Some("davit.admin.v1.Admin") => admin.clone().call(request),
        _ => runtime.clone().call(request),
    })
    .await;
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
        let route = route.clone();
        let logged = hyper::service::service_fn(move |request: hyper::Request<Incoming>| {
            Call::begin(request.uri().clone()).watch(route(request.map(Body::new)))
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
