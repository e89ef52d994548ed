//! A client of containerd's API, which names a call as `Images/Get`.

use davit_proto::containerd::{self as api, Any, Codec, NAMESPACE_HEADER, kind};
use futures_util::{Stream, TryStreamExt, stream};
use prost::Message;
use tokio::sync::mpsc;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Status, Streaming};

pub fn key(key: &str) -> api::Key {
    api::Key { key: key.into() }
}

pub fn filters(filters: &[&str]) -> api::Filters {
    api::Filters { filters: filters.iter().map(ToString::to_string).collect() }
}

pub fn unpack<M: Message + Default>(any: &Option<Any>) -> M {
    M::decode(&*any.as_ref().unwrap().value).unwrap()
}

#[derive(Clone)]
pub struct Agent {
    channel: Channel,
    pub namespace: &'static str,
}

impl Agent {
    pub async fn new() -> Self {
        Self::at(davit_tests::node::SOCKET).await
    }

    pub async fn at(socket: &str) -> Self {
        Self::connect(socket, None).await
    }

    /// One that takes no more than a few bytes of a stream until it reads them.
    pub async fn without_buffers() -> Self {
        Self::connect(davit_tests::node::SOCKET, Some(256)).await
    }

    async fn connect(socket: &str, window: Option<u32>) -> Self {
        let endpoint = Endpoint::from_shared(format!("unix://{socket}")).unwrap();
        let endpoint = endpoint.initial_stream_window_size(window).timeout(davit_tests::PATIENCE);
        Self { channel: endpoint.connect().await.unwrap(), namespace: "k8s.io" }
    }

    async fn exchange<Asked: Message + 'static, Told: Message + Default + 'static>(
        &self,
        call: &str,
        messages: impl Stream<Item = Asked> + Send + 'static,
    ) -> Result<Streaming<Told>, Status> {
        let path = match call.split_once('/').unwrap().0.to_lowercase().as_str() {
            "health" => format!("/grpc.health.v1.{call}"),
            package => format!("/containerd.services.{package}.v1.{call}"),
        };
        let mut request = Request::new(messages);
        request.metadata_mut().insert(NAMESPACE_HEADER, self.namespace.parse().unwrap());
        let mut client =
            tonic::client::Grpc::new(self.channel.clone()).max_decoding_message_size(usize::MAX);
        client.ready().await.unwrap();
        Ok(client.streaming(request, path.parse().unwrap(), Codec::default()).await?.into_inner())
    }

    pub async fn stream<Told: Message + Default + 'static>(
        &self,
        call: &str,
        asked: impl Message + 'static,
    ) -> Result<Streaming<Told>, Status> {
        self.exchange(call, stream::iter([asked])).await
    }

    pub async fn call<Told: Message + Default + 'static>(
        &self,
        call: &str,
        asked: impl Message + 'static,
    ) -> Result<Told, Status> {
        let mut replies: Vec<Told> = self.stream(call, asked).await?.try_collect().await?;
        assert_eq!(replies.len(), 1);
        Ok(replies.remove(0))
    }

    /// The items of a list, in however many messages they come.
    pub async fn list<Item: Message + Default>(
        &self,
        call: &str,
        asked: impl Message + 'static,
    ) -> Result<Vec<Item>, Status> {
        let replies: Vec<api::Items> = self.stream(call, asked).await?.try_collect().await?;
        let items = replies.into_iter().flat_map(|reply| reply.items);
        Ok(items.map(|item| Item::decode(&*item).unwrap()).collect())
    }

    pub async fn get<Item: Message + Default>(
        &self,
        call: &str,
        asked: impl Message + 'static,
    ) -> Result<Item, Status> {
        let mut items = self.list(call, asked).await?;
        assert_eq!(items.len(), 1);
        Ok(items.remove(0))
    }

    pub async fn read(&self, digest: &str, offset: i64, size: i64) -> Result<Vec<u8>, Status> {
        let asked = api::ReadRequest { digest: digest.into(), offset, size };
        let (mut pieces, mut all) = (self.stream("Content/Read", asked).await?, Vec::new());
        while let Some(api::ReadResponse { offset: at, data }) = pieces.message().await? {
            assert_eq!(at, offset + all.len() as i64);
            all.extend(data);
        }
        Ok(all)
    }

    pub async fn subscribe(&self, wanted: &[&str]) -> Result<Streaming<api::Envelope>, Status> {
        self.stream("Events/Subscribe", filters(wanted)).await
    }

    pub async fn open(&self, id: &str) -> Result<Pipe, Status> {
        let (outgoing, mut queued) = mpsc::unbounded_channel();
        outgoing.send(Any::pack(kind::STREAM_INIT, &key(id))).unwrap();
        let messages = stream::poll_fn(move |context| queued.poll_recv(context));
        let mut incoming = self.exchange("Streaming/Stream", messages).await?;
        incoming.message().await?.unwrap();
        Ok(Pipe { outgoing: Some(outgoing), incoming })
    }

    /// `progress` is a stream's id, or empty.
    pub async fn transfer(&self, from: Any, to: Any, progress: &str) -> Result<(), Status> {
        let (source, destination, progress) = (Some(from), Some(to), Some(key(progress)));
        self.call("Transfer/Transfer", api::TransferRequest { source, destination, progress }).await
    }

    pub async fn import(&self, stream: &str, progress: &str) -> Result<(), Status> {
        let from = api::ImageImportStream { stream: stream.into(), ..Default::default() };
        self.transfer(Any::pack(kind::IMPORT_STREAM, &from), stored(""), progress).await
    }

    pub async fn export(&self, name: &str, stream: &str) -> Result<(), Status> {
        let to = api::ImageExportStream { stream: stream.into(), ..Default::default() };
        self.transfer(stored(name), Any::pack(kind::EXPORT_STREAM, &to), "").await
    }
}

fn stored(name: &str) -> Any {
    Any::pack(kind::IMAGE_STORE, &api::ImageStore { name: name.into(), ..Default::default() })
}

/// An open stream. It sends whether that was granted or not.
#[derive(Debug)]
pub struct Pipe {
    outgoing: Option<mpsc::UnboundedSender<Any>>,
    pub incoming: Streaming<Any>,
}

impl Pipe {
    pub fn send(&self, kind: &str, message: &impl Message) {
        self.outgoing.as_ref().unwrap().send(Any::pack(kind, message)).unwrap();
    }

    pub fn pour(&self, bytes: &[u8]) {
        bytes
            .chunks(32 << 10)
            .for_each(|data| self.send(kind::DATA, &api::Data { data: data.into() }));
    }

    pub fn grant(&self, update: i32) {
        self.send(kind::WINDOW_UPDATE, &api::WindowUpdate { update });
    }

    pub fn close(&mut self) {
        self.outgoing = None;
    }

    pub async fn next<M: Message + Default>(&mut self) -> Option<M> {
        self.incoming.message().await.unwrap().map(|any| unpack(&Some(any)))
    }
}

/// The next events, which must have these topics.
pub async fn topics<const N: usize>(
    events: &mut Streaming<api::Envelope>,
    expected: [&str; N],
) -> [Option<Any>; N] {
    let mut all = Vec::new();
    for topic in expected {
        let next = tokio::time::timeout(davit_tests::PATIENCE, events.message()).await;
        let envelope = next.expect(topic).unwrap().unwrap();
        assert_eq!((&*envelope.topic, &*envelope.namespace), (topic, "k8s.io"));
        all.push(envelope.event);
    }
    all.try_into().unwrap()
}
