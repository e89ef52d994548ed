//! The three questions that cAdvisor asks of containerd.
//!
//! The kubelet's cAdvisor labels a cgroup, and reads a pod's network figures, only if a runtime
//! that it knows claims the cgroup. Without this, `/metrics/cadvisor` names no container.

mod lookup;

use std::convert::Infallible;
use std::task::{Context, Poll};

use anyhow::Result;
use davit_proto::bounded::Codec;
use davit_proto::containerd::{self as api};
use futures_util::FutureExt;
use prost::Message;
use tonic::body::Body;
use tonic::codegen::{BoxFuture, Service};
use tonic::{Request, Response, Status};

use super::{Answer, reply};
use crate::node::Node;
use crate::task;

pub fn route(node: &'static Node, request: hyper::Request<Body>) -> Answer {
    match request.uri().path() {
        api::VERSION => unary(request, async |_: api::VersionRequest| {
            Ok(api::VersionResponse {
                version: concat!("davit ", env!("CARGO_PKG_VERSION")).into(),
            })
        }),
        api::GET_CONTAINER => unary(request, async move |asked: api::GetContainerRequest| {
            let container = task::blocking(move || lookup::container(node, &asked.id)).await?;
            Ok(api::GetContainerResponse { container: Some(container) })
        }),
        api::GET_TASK => unary(request, async move |asked: api::GetTaskRequest| {
            let process = lookup::task(node, &asked.container_id).await?;
            Ok(api::GetTaskResponse { process: Some(process) })
        }),
        _ => {
            let refusal = Status::unimplemented(
                "this is davit, which answers only cAdvisor's calls to containerd",
            );
            Box::pin(std::future::ready(Ok::<_, Infallible>(refusal.into_http())))
        }
    }
}

/// Decodes one message, and encodes what `handle` makes of it.
fn unary<Asked, Told, Work>(
    request: hyper::Request<Body>,
    handle: impl FnOnce(Asked) -> Work + Clone + Send + 'static,
) -> Answer
where
    Asked: Message + Default + 'static,
    Told: Message + 'static,
    Work: Future<Output = Result<Told>> + Send + 'static,
{
    let mut server = tonic::server::Grpc::new(Codec::<Told, Asked>::default());
    Box::pin(async move { Ok(server.unary(Handler(handle), request).await) })
}

/// A function, in the shape that tonic calls.
struct Handler<F>(F);

impl<Asked, Told, Work, F> Service<Request<Asked>> for Handler<F>
where
    F: FnOnce(Asked) -> Work + Clone,
    Told: 'static,
    Work: Future<Output = Result<Told>> + Send + 'static,
{
    type Response = Response<Told>;
    type Error = Status;
    type Future = BoxFuture<Response<Told>, Status>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Status>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Asked>) -> Self::Future {
        Box::pin(self.0.clone()(request.into_inner()).map(reply))
    }
}
