//! The memory that a call takes, from the first byte of its request to the last of its reply.

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use davit_proto::cri::MAX_MESSAGE;
use futures_util::{FutureExt, StreamExt, stream};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::{Request, Response};
use tonic::body::Body;
use tonic::{Code, Status};

use super::{Answer, call, status_of};
use crate::memory::{CLIENTS, Exhausted, MODEST, Need, Share};
use crate::task::lock;

/// What any call takes: its stream, its buffers and its task. A reply of this size needs no more.
const CALL: usize = 16 << 10;

/// Calls that add to the node's load. The others show or lessen it, and are the last to be refused.
const WORK: [&str; 24] = [
    "RunPodSandbox",
    "CreateContainer",
    "StartContainer",
    "CheckpointContainer",
    "CheckpointPod",
    "RestorePod",
    "ExecSync",
    "Exec",
    "Attach",
    "PortForward",
    "GetContainerEvents",
    "PullImage",
    "Pull",
    "Load",
    "Adopt",
    "Save",
    "Push",
    "Wait",
    "Files",
    "Debug",
    "Content.Read",
    "Events.Subscribe",
    "Streaming.Stream",
    "Transfer.Transfer",
];

/// The largest message that containerd's API takes. A piece of an archive has 32 KiB.
pub const MAX_AGENT_MESSAGE: usize = 128 << 10;

/// Answers a call, or refuses it when its request or its reply finds no room.
pub async fn serve(
    request: Request<Incoming>,
    route: impl FnOnce(Request<Body>) -> Answer,
) -> Response<Body> {
    answer(request, route).await.unwrap_or_else(Status::into_http)
}

async fn answer(
    request: Request<Incoming>,
    route: impl FnOnce(Request<Body>) -> Answer,
) -> Result<Response<Body>, Status> {
    let name = &*call::name(request.uri());
    let (small, large) =
        if WORK.contains(&name) { (Need::Work, Need::Bulk) } else { (Need::Essential, Need::List) };
    // An archive comes in pieces, of which one is held at a time.
    let most = match name {
        "Load" => 4 << 20,
        "Streaming.Stream" => MAX_AGENT_MESSAGE,
        _ => MAX_MESSAGE,
    };
    let share = Arc::new(Mutex::new(CLIENTS.take(small, CALL).map_err(refusal)?));

    let (own, mut received) = (share.clone(), 0);
    let count = move |frame: hyper::Result<Frame<Bytes>>| {
        let frame = frame.map_err(|error| Status::from_error(error.into()))?;
        received = most.min(received + frame.data_ref().map_or(0, Bytes::len));
        // As it came, and decoded.
        let need = if received > MODEST { Need::Work } else { small };
        lock(&own).grow_to(need, CALL + 2 * received).map(|()| frame).map_err(refusal)
    };
    let request = request.map(|body| Body::new(StreamBody::new(BodyStream::new(body).map(count))));
    let Ok(response) = route(request).await;
    // tonic's code for a request that is too long.
    if let Some(status) =
        Status::from_header_map(response.headers()).filter(|it| it.code() == Code::OutOfRange)
    {
        return Err(Status::resource_exhausted(status.message()));
    }
    if response.headers().contains_key(Status::GRPC_STATUS) {
        return Ok(response);
    }

    // The reply is encoded now, as a client that does not read would leave it uncounted for ever.
    let (mut head, mut body) = response.into_parts();
    let first = body.frame().now_or_never().flatten().transpose()?;
    head.extensions.clear();
    let end = first.as_ref().and_then(Frame::trailers_ref).and_then(Status::from_header_map);
    if let Some(failure) = end.filter(|status| status.code() == Code::ResourceExhausted) {
        return Err(failure);
    }
    let first = first.map(|frame| count_reply(frame, large)).transpose()?;
    let rest = BodyStream::new(body).map(move |frame| {
        let _until_the_end = &share;
        count_reply(frame?, large).or_else(|refusal| {
            let mut trailers = hyper::HeaderMap::new();
            refusal.add_header(&mut trailers).map(|()| Frame::trailers(trailers))
        })
    });
    Ok(Response::from_parts(
        head,
        Body::new(StreamBody::new(stream::iter(first.map(Ok)).chain(rest))),
    ))
}

fn count_reply(frame: Frame<Bytes>, need: Need) -> Result<Frame<Bytes>, Status> {
    let size = frame.data_ref().map_or(0, Bytes::len);
    if size <= CALL {
        return Ok(frame);
    }
    let need = if size <= MODEST && need == Need::Bulk { Need::Work } else { need };
    let share = CLIENTS.take(need, size).map_err(refusal)?;
    Ok(frame.map_data(|data| share.tie_to(data)))
}

fn refusal(error: Exhausted) -> Status {
    status_of(error.into())
}

/// A reply whose share lasts until it has been encoded.
pub fn counted<T>(reply: T, share: Share) -> tonic::Response<T> {
    let mut response = tonic::Response::new(reply);
    response.extensions_mut().insert(Arc::new(share));
    response
}
