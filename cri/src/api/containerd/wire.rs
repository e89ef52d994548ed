//! How a call's messages come and go. To gRPC every call here is a stream of bytes in each
//! direction, so that the daemon holds one copy of tonic's server for them all.

use std::task::{Context, Poll};

use anyhow::Result;
use bytes::{Buf, BufMut, Bytes};
use davit_image::Store;
use davit_proto::bounded;
use davit_proto::containerd::{self as api, NAMESPACE_HEADER};
use davit_proto::cri::MAX_MESSAGE;
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use prost::Message;
use tonic::body::Body;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::codegen::Service;
use tonic::{Request, Response, Status, Streaming};

use super::NAMESPACE;
use super::filter::Filter;
use crate::api::allowance::MAX_AGENT_MESSAGE;
use crate::api::{Answer, Items, Reply, reply, status_of};
use crate::fault::{Code, Fault, WithCode, fault, require};
use crate::memory::{CLIENTS, Need};
use crate::node::Node;

/// Encoded messages. Most calls have one.
pub type Replies = BoxStream<'static, Result<Bytes>>;
pub type Work = BoxFuture<'static, Result<Replies>>;

/// The client's side of a call.
pub struct Caller {
    pub node: &'static Node,
    namespace: String,
    messages: Streaming<Bytes>,
}

impl Caller {
    pub async fn request<M: Message + Default>(&mut self) -> Result<M> {
        decode(&self.next().await?.ok_or_else(|| fault!(InvalidArgument, "the call is empty"))?)
    }

    /// The request of a Get.
    pub async fn key(&mut self) -> Result<String> {
        Ok(self.request::<api::Key>().await?.key)
    }

    /// The request of a list.
    pub async fn filter(&mut self) -> Result<Filter> {
        Filter::parse(&self.request::<api::Filters>().await?.filters)
    }

    /// `None` once the client has no more to send.
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        self.messages.message().await.map_err(|status| match status.code() {
            Code::OutOfRange => {
                fault!(
                    ResourceExhausted,
                    "a message is over the limit of {MAX_AGENT_MESSAGE} bytes"
                )
            }
            code => Fault::error(code, None, status.message().into()),
        })
    }

    pub fn images(&self) -> &'static Store {
        &self.node.storage.images
    }

    /// Whether it asks in the namespace that holds anything.
    pub fn sees_all(&self) -> bool {
        self.namespace == NAMESPACE
    }

    /// Any other namespace is empty, so `code` is NotFound for one who reads there.
    pub fn require_namespace(&self, code: Code) -> Result<()> {
        if self.sees_all() {
            return Ok(());
        }
        let other = &self.namespace;
        let why = format!("davit keeps everything in the namespace {NAMESPACE}, and not {other:?}");
        Err(Fault::error(code, None, why))
    }
}

pub fn decode<M: Message + Default>(bytes: &[u8]) -> Result<M> {
    bounded::decode(bytes).code(Code::InvalidArgument)
}

pub fn message(message: &impl Message) -> Replies {
    only(message.encode_to_vec().into())
}

/// An empty message, which is also an empty list.
pub fn nothing() -> Replies {
    only(Bytes::new())
}

/// The reply of a Get.
pub fn item(item: &impl Message) -> Replies {
    only(as_item(item))
}

fn only(message: Bytes) -> Replies {
    stream::iter([Ok(message)]).boxed()
}

/// A list of one. Such lists make a longer one when they are put end to end.
pub fn as_item(item: &impl Message) -> Bytes {
    let mut list = Vec::new();
    prost::encoding::message::encode(1, item, &mut list);
    list.into()
}

/// Joins what [`as_item`] has made into one reply.
pub async fn whole(mut items: Replies) -> Result<Replies> {
    let (mut list, mut share) = (Vec::new(), CLIENTS.seize(0));
    while let Some(item) = items.try_next().await? {
        let size = list.len() + item.len();
        require!(
            size <= MAX_MESSAGE,
            ResourceExhausted,
            "the list is over the limit of {MAX_MESSAGE} bytes for a reply; filter it"
        );
        // A vector grows by doubling.
        share.grow_to(Need::List, 2 * size)?;
        list.extend_from_slice(&item);
    }
    Ok(only(share.tie_to(list)))
}

/// Takes an item as [`as_item`] has made it.
type Add<'a> = &'a mut dyn FnMut(Bytes) -> Result<()>;

/// Collects the items that `make` finds, away from the threads that serve: it may read files, and a
/// filter over thousands of names takes its time. They are counted until they have been sent.
pub fn gather(make: impl FnOnce(Add<'_>) -> Result<()> + Send + 'static) -> Work {
    gather_boxed(Box::new(make))
}

type Make = Box<dyn FnOnce(Add<'_>) -> Result<()> + Send>;

/// Not generic, so that the daemon holds it once.
fn gather_boxed(make: Make) -> Work {
    let collect = || {
        let (mut items, mut share, mut size) = (Vec::new(), CLIENTS.seize(0), 0);
        make(&mut |item| {
            size += 2 * (item.len() + size_of::<Bytes>());
            share.grow_to(Need::List, size)?;
            items.push(Ok(item));
            Ok(())
        })?;
        Ok(stream::iter(items).inspect(move |_| _ = &share).boxed())
    };
    crate::task::blocking(collect).boxed()
}

type Handle = Box<dyn FnOnce(Caller) -> Work + Send>;

pub fn serve(node: &'static Node, request: hyper::Request<Body>, handle: Handle) -> Answer {
    let mut server = tonic::server::Grpc::new(Raw).max_decoding_message_size(MAX_AGENT_MESSAGE);
    Box::pin(async move { Ok(server.streaming(Handler(node, Some(handle)), request).await) })
}

/// One call's handler, in the shape that tonic wants.
struct Handler(&'static Node, Option<Handle>);

impl Service<Request<Streaming<Bytes>>> for Handler {
    type Response = Response<Items<Bytes>>;
    type Error = Status;
    type Future = BoxFuture<'static, Reply<Items<Bytes>>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Status>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Streaming<Bytes>>) -> Self::Future {
        let named = request.metadata().get(NAMESPACE_HEADER);
        let namespace = named.map_or(NAMESPACE, |name| name.to_str().unwrap_or_default()).into();
        let caller = Caller { node: self.0, namespace, messages: request.into_inner() };
        let work = self.1.take().map(|handle| handle(caller));
        Box::pin(async {
            let replies = work.ok_or_else(|| Status::internal("a call was answered twice"))?.await;
            reply(replies.map(|replies| replies.map_err(status_of).boxed()))
        })
    }
}

/// Leaves messages as they are.
struct Raw;

impl Codec for Raw {
    type Encode = Bytes;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Raw {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, message: Bytes, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        if message.len() > MAX_MESSAGE {
            let why = format!("a reply is over the limit of {MAX_MESSAGE} bytes");
            return Err(Status::resource_exhausted(why));
        }
        buffer.put_slice(&message);
        Ok(())
    }
}

impl Decoder for Raw {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, bytes: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(bytes.copy_to_bytes(bytes.remaining())))
    }
}
