//! The operator's commands' connection to the running daemon.

use std::path::PathBuf;
use std::task::{Context as TaskContext, Poll};

use anyhow::{Context, Result, anyhow};
use clap::Args;
use hyper::body::Incoming;
use hyper::client::conn::http2::{self, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tonic::body::Body;
use tonic::codegen::{BoxFuture, Service};

use crate::config::{DEFAULT_SOCKET, socket_path};

#[derive(Args)]
pub struct Endpoint {
    /// The daemon's socket
    #[arg(long, global = true, value_name = "PATH", env = "CONTAINER_RUNTIME_ENDPOINT", default_value = DEFAULT_SOCKET)]
    socket: PathBuf,
}

/// What the generated clients send their calls through.
#[derive(Clone)]
pub struct Daemon(SendRequest<Body>);

impl Endpoint {
    pub async fn connect(&self) -> Result<Daemon> {
        let path = socket_path(&self.socket);
        let stream = davit_linux::socket::connect(&path).map_err(|error| match error.kind() {
            std::io::ErrorKind::PermissionDenied => {
                anyhow!("only root may use {}; try sudo", path.display())
            }
            _ => anyhow!(error).context(format!(
                "no daemon answers at {} (is `davit serve` running?)",
                path.display()
            )),
        })?;
        let stream = TokioIo::new(tokio::net::UnixStream::from_std(stream)?);
        let (sender, connection) =
            http2::handshake(TokioExecutor::new(), stream).await.context("greet the daemon")?;
        tokio::spawn(connection);
        Ok(Daemon(sender))
    }
}

impl Service<hyper::Request<Body>> for Daemon {
    type Response = hyper::Response<Incoming>;
    type Error = hyper::Error;
    type Future = BoxFuture<Self::Response, Self::Error>;

    fn poll_ready(&mut self, cx: &mut TaskContext<'_>) -> Poll<Result<(), Self::Error>> {
        self.0.poll_ready(cx)
    }

    fn call(&mut self, mut request: hyper::Request<Body>) -> Self::Future {
        *request.uri_mut() =
            format!("http://localhost{}", request.uri().path()).parse().unwrap_or_default();
        Box::pin(self.0.send_request(request))
    }
}

/// Text from a pod or an image, with nothing in it that a terminal would act on.
pub fn inert(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() })
        .collect()
}

/// The daemon's own words, without gRPC's wrapping.
pub fn unwrap_status(error: anyhow::Error) -> anyhow::Error {
    match error.downcast::<tonic::Status>() {
        Ok(status) => anyhow!(inert(status.message())),
        Err(other) => other,
    }
}
