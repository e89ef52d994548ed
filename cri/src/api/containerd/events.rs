//! The stream behind Events.Subscribe: the node's changes and the image store's, under containerd's
//! topics. Whoever makes a change only adds it to a ring, and so waits for no subscriber.

use std::sync::{Arc, OnceLock};

use anyhow::Result;
use bytes::Bytes;
use davit_image::Store;
use davit_linux::clock;
use davit_proto::containerd::{self as api, Any, Timestamp};
use futures_util::{StreamExt, stream};
use prost::Message;
use tokio::sync::{Semaphore, SemaphorePermit, broadcast};

use super::containers::{container_outline, pod_outline};
use super::filter::Filter;
use super::wire::{Caller, Replies};
use super::{NAMESPACE, content, images};
use crate::fault::fault;
use crate::memory::{CLIENTS, Share};
use crate::node::{self, Change, Node};
use crate::sandbox::Cause;
use crate::text::text;

const MAX_SUBSCRIBERS: usize = 64;

/// How many events of pods and containers a client may fall behind before its stream ends.
const BACKLOG: usize = 1024;

/// An exit by SIGKILL, which is how a pod's shim is ended.
const KILLED: i32 = 137;

struct Subscriber {
    filter: Filter,
    store: &'static Store,
    of_images: broadcast::Receiver<davit_image::Change>,
    of_containers: broadcast::Receiver<Arc<Event>>,
    _place: SemaphorePermit<'static>,
}

/// As on containerd, the call's namespace does not matter.
pub async fn subscribe(mut caller: Caller) -> Result<Replies> {
    static PLACES: Semaphore = Semaphore::const_new(MAX_SUBSCRIBERS);
    let (filter, store) = (caller.filter().await?, caller.images());
    let _place = PLACES.try_acquire().map_err(|_| {
        fault!(ResourceExhausted, "the subscribers are over the limit of {MAX_SUBSCRIBERS}")
    })?;
    let (of_images, of_containers) = (store.watch(), ring(caller.node).subscribe());
    let subscriber = Subscriber { filter, store, of_images, of_containers, _place };
    Ok(stream::try_unfold(subscriber, Subscriber::next).boxed())
}

impl Subscriber {
    async fn next(mut self) -> Result<Option<(Bytes, Self)>> {
        loop {
            // Images first, as a container that is made from one comes after it.
            let event = tokio::select! {
                biased;
                change = self.of_images.recv() => change.map(|it| of_store(self.store, it).into()),
                event = self.of_containers.recv() => event,
            };
            let event = event.map_err(|_| {
                fault!(ResourceExhausted, "the client missed events, as it fell too far behind")
            })?;
            if self.filter.passes(&|field| event.field(field)) {
                return Ok(Some((event.envelope.clone(), self)));
            }
        }
    }
}

/// It is made for the first subscriber, and filled only while there is one.
fn ring(node: &Node) -> &'static broadcast::Sender<Arc<Event>> {
    static RING: OnceLock<broadcast::Sender<Arc<Event>>> = OnceLock::new();
    RING.get_or_init(|| {
        let ring = broadcast::Sender::new(BACKLOG);
        let sender = ring.clone();
        node.events.subscribe(move |change| {
            if sender.receiver_count() > 0 {
                of_node(change).into_iter().for_each(|event| drop(sender.send(event.into())));
            }
        });
        ring
    })
}

struct Event {
    topic: &'static str,
    /// What a filter can name after `event.`.
    fields: Vec<(String, String)>,
    envelope: Bytes,
    _memory: Share,
}

impl Event {
    fn new(topic: &'static str, event: Any, fields: &[(&str, &str)]) -> Self {
        let envelope = api::Envelope {
            timestamp: Some(Timestamp::at(clock::now())),
            namespace: NAMESPACE.into(),
            topic: topic.into(),
            event: Some(event),
        };
        let envelope = Bytes::from(envelope.encode_to_vec());
        let fields = fields.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        // Room or not, as a change cannot be refused. The ring bounds them.
        Self { topic, fields, _memory: CLIENTS.seize(256 + 2 * envelope.len()), envelope }
    }

    fn field(&self, field: &str) -> Option<&str> {
        match field {
            "topic" => Some(self.topic),
            "namespace" => Some(NAMESPACE),
            _ => {
                let name = field.strip_prefix("event.")?;
                self.fields.iter().find(|(own, _)| own == name).map(|(_, value)| value.as_str())
            }
        }
    }
}

fn pack(name: &str, event: &impl Message) -> Any {
    Any::pack(&format!("containerd.events.{name}"), event)
}

fn of_node(&node::Event { change, pod, container }: &node::Event<'_>) -> Vec<Event> {
    let api::Container { id, image, runtime, snapshot_key, .. } =
        container.map_or_else(|| pod_outline(pod), container_outline);
    let state = container.map(node::Container::state);
    let details = match container.zip(state.as_ref()) {
        Some((container, state)) => container.task.details(state.run()),
        None => pod.sandbox.details(),
    };
    let pid = details.pid.unwrap_or(0).cast_unsigned();
    let runtime_name = runtime.clone().unwrap_or_default().name;
    let fields = [("id", &*id), ("image", &image), ("runtime.name", &runtime_name)];
    let of_container = |topic, event| Event::new(topic, event, &fields);
    let of_task = |topic, event| Event::new(topic, event, &[("container_id", &id), ("id", &id)]);
    let (own, key) = (|| id.clone(), api::Key { key: id.clone() });

    match change {
        Change::Created => {
            let created = api::ContainerCreate { id: own(), image: image.clone(), runtime };
            vec![of_container("/containers/create", pack("ContainerCreate", &created))]
        }
        Change::Updated => {
            let updated = api::ContainerUpdate { id: own(), image: image.clone(), snapshot_key };
            vec![of_container("/containers/update", pack("ContainerUpdate", &updated))]
        }
        Change::Deleted => vec![of_container("/containers/delete", pack("ContainerDelete", &key))],
        Change::Started => {
            let made =
                api::TaskCreate { container_id: own(), bundle: text(&details.directory), pid };
            let started = api::TaskStart { container_id: own(), pid };
            vec![
                of_task("/tasks/create", pack("TaskCreate", &made)),
                of_task("/tasks/start", pack("TaskStart", &started)),
            ]
        }
        // What never ran had no task.
        Change::Stopped if state.as_ref().is_some_and(|state| state.run().is_none()) => Vec::new(),
        Change::Stopped => {
            let exit = state.as_ref().and_then(node::State::exit);
            let (code, time) = exit.map_or((KILLED, clock::now()), |it| (it.code, it.finished_at));
            let (exit_status, exited_at) = (code.cast_unsigned(), Some(Timestamp::at(time)));
            let exited =
                api::TaskExit { container_id: own(), id: own(), pid, exit_status, exited_at };
            let deleted = api::TaskDelete { container_id: own(), pid, exit_status, exited_at };
            let starved = exit.filter(|exit| exit.cause == Cause::OutOfMemory);
            let mut all =
                Vec::from_iter(starved.map(|_| of_task("/tasks/oom", pack("TaskOOM", &key))));
            all.push(of_task("/tasks/exit", pack("TaskExit", &exited)));
            all.push(of_task("/tasks/delete", pack("TaskDelete", &deleted)));
            all
        }
    }
}

fn of_store(store: &Store, change: davit_image::Change) -> Event {
    use davit_image::Change::{Content, Moved, Named, Unnamed};
    let (topic, kind, name) = match change {
        Named(name) => ("/images/create", "ImageCreate", name),
        Moved(name) => ("/images/update", "ImageUpdate", name),
        Unnamed(name) => ("/images/delete", "ImageDelete", name),
        Content(digest, size) => {
            let (digest, size) = (digest.to_string(), content::signed(size));
            let made = api::Content { digest: digest.clone(), size, ..Default::default() };
            return Event::new(
                "/content/create",
                pack("ContentCreate", &made),
                &[("digest", &digest)],
            );
        }
    };
    let is_pinned = || store.name(&name).is_some_and(|name| name.pinned);
    let labels = if kind == "ImageDelete" { [].into() } else { images::labels(is_pinned()) };
    let image = api::Image { name, labels, ..Default::default() };
    let event = Any::pack(&format!("containerd.services.images.v1.{kind}"), &image);
    let mut event = Event::new(topic, event, &[("name", &image.name)]);
    event
        .fields
        .extend(image.labels.into_iter().map(|(key, value)| (format!("labels.{key}"), value)));
    event
}
