//! An NRI plugin that does as a story says, and notes what it is told.
//!
//! Left alone it wants every event. It asks for nothing, unless a container or its pod has an
//! annotation under the plugin's name, which holds an [`adjustment`].

mod adjustment;
pub mod wire;

use std::collections::BTreeMap;
use std::io::Write;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

pub use adjustment::{adjustment, update};
use davit_proto::nri::{self, Event};
use prost::Message;

use crate::{eventually, until};

/// Where a test node's daemon listens. A node's `/run` is its own.
pub const SOCKET: &str = "/run/nri-of-tests/nri.sock";
pub const PLUGIN_DIR: &str = "/run/nri-plugins";
pub const CONFIG_DIR: &str = "/run/nri-configs";

/// A node's settings for NRI at this socket. They keep it out of the machine's own `/opt/nri` and
/// `/etc/nri`, and no plugin is dropped for being on a slow machine.
pub fn settings(socket: &str) -> String {
    let patience = crate::PATIENCE.as_millis();
    format!(
        "nri_socket = {socket:?}\nnri_plugin_dir = {PLUGIN_DIR:?}\nnri_plugin_config_dir = {CONFIG_DIR:?}\n\
         nri_registration_timeout_ms = {patience}\nnri_request_timeout_ms = {patience}\n"
    )
}

/// The plugin as a program, which is built beside the probe.
pub fn program() -> std::path::PathBuf {
    crate::image::probe().with_file_name("davit-nri-plugin")
}

/// The events that have no method of their own up to NRI 0.11.
pub const STATE_CHANGES: [Event; 9] = [
    Event::RunPodSandbox,
    Event::PostCreateContainer,
    Event::StartContainer,
    Event::PostStartContainer,
    Event::PostUpdateContainer,
    Event::PostUpdatePodSandbox,
    Event::RemoveContainer,
    Event::StopPodSandbox,
    Event::RemovePodSandbox,
];

fn is_event(method: &str) -> bool {
    (1..=14).any(|number| Event::try_from(number).unwrap().method() == method)
}

fn is_method(method: &str) -> bool {
    is_event(method) || method == "Configure" || method == "Synchronize"
}

/// A call from the daemon. A StateChange is given as the call that it stands for.
#[derive(Clone, Debug)]
pub struct Call {
    pub method: String,
    pub by_state_change: bool,
    payload: Vec<u8>,
}

impl Call {
    pub fn request<M: Message + Default>(&self) -> M {
        M::decode(&self.payload[..]).unwrap()
    }

    pub fn pod(&self) -> nri::PodSandbox {
        match self.method.as_str() {
            "UpdatePodSandbox" => self.request::<nri::UpdatePodSandboxRequest>().pod.unwrap(),
            _ => self.request::<nri::Subject>().pod.unwrap(),
        }
    }

    pub fn container(&self) -> nri::Container {
        self.request::<nri::Subject>().container.unwrap()
    }
}

#[derive(Clone)]
pub enum Reply {
    /// What the plugin does when it is left alone.
    Usual,
    Payload(Vec<u8>),
    Error(&'static str),
    /// These bytes on the connection, in place of an answer.
    Bytes(Vec<u8>),
    Silence,
    HangUp,
}

impl Reply {
    pub fn with(message: impl Message) -> Self {
        Self::Payload(message.encode_to_vec())
    }
}

type Script = Arc<dyn Fn(&Call) -> Reply + Send + Sync>;

/// It hangs up when it is dropped, and then fails the test if the daemon broke the protocol.
pub struct Plugin(Arc<Shared>);

struct Shared {
    name: String,
    state: Mutex<State>,
    /// Apart from the state, since a write may wait for the daemon to read.
    writer: Mutex<Option<UnixStream>>,
}

#[derive(Default)]
struct State {
    events: i32,
    is_old: bool,
    scripts: BTreeMap<String, Script>,
    calls: Vec<Call>,
    own_calls: u32,
    /// The daemon's answers, by stream.
    answers: BTreeMap<u32, wire::Response>,
    has_ended: bool,
    fault: Option<String>,
}

impl Plugin {
    /// A plugin `NN-name` that has not connected yet.
    pub fn named(name: &str) -> Self {
        let (state, writer) = Default::default();
        Self(Arc::new(Shared { name: name.into(), state, writer }))
    }

    pub fn wanting(self, events: &[Event]) -> Self {
        self.0.state().events = events.iter().map(|event| 1 << (*event as i32 - 1)).sum();
        self
    }

    /// As built for NRI 0.11: it takes [`STATE_CHANGES`] through StateChange alone.
    pub fn old(self) -> Self {
        self.0.state().is_old = true;
        self
    }

    /// Answers this method with a script from now on. Each run of it has a thread of its own.
    pub fn on(&self, method: &str, script: impl Fn(&Call) -> Reply + Send + Sync + 'static) {
        assert!(is_method(method), "a plugin has no method {method}");
        self.0.state().scripts.insert(method.into(), Arc::new(script));
    }

    pub fn reply(&self, method: &str, reply: Reply) {
        self.on(method, move |_| reply.clone());
    }

    /// Keeps this method's answers back, until the hold is dropped.
    pub fn hold(&self, method: &str) -> Hold {
        let gate = Arc::new(Gate::default());
        let hold = Hold(gate.clone());
        let script = self.0.state().scripts.get(method).cloned();
        self.on(method, move |call| {
            let mut passage = gate.passage.lock().unwrap();
            passage.first.get_or_insert_with(|| call.clone());
            drop(gate.opened.wait_while(passage, |passage| !passage.is_open));
            script.as_ref().map_or(Reply::Usual, |script| script(call))
        });
        hold
    }

    /// Connects to a test node, and returns once it has been told of the node's pods.
    pub async fn join(self) -> Self {
        self.register(connect(SOCKET)).await.unwrap();
        self.snapshot().await;
        self
    }

    /// Serves this connection, and registers on it.
    pub async fn register(&self, socket: UnixStream) -> Result<(), String> {
        *self.0.writer.lock().unwrap() = Some(socket.try_clone().unwrap());
        let shared = self.0.clone();
        std::thread::spawn(move || {
            let fault = shared.serve(wire::Reader::new(socket)).err();
            let mut state = shared.state();
            (state.fault, state.has_ended) = (fault, true);
            drop(state);
            shared.hang_up();
        });
        let (index, name) = self.0.name.split_once('-').unwrap();
        let request = nri::RegisterPluginRequest {
            plugin_name: name.into(),
            plugin_idx: index.into(),
            nri_version: if self.0.state().is_old { "" } else { "v0.12.0" }.into(),
        };
        self.ask::<nri::Empty>("RegisterPlugin", request).await.map(drop)
    }

    /// Sends a call of its own at once, and returns the wait for its answer.
    pub fn ask<M: Message + Default>(
        &self,
        method: &str,
        request: impl Message,
    ) -> impl Future<Output = Result<M, String>> {
        let stream = {
            let mut state = self.0.state();
            state.own_calls += 1;
            state.own_calls * 2 - 1
        };
        let (service, payload) = (nri::RUNTIME.into(), request.encode_to_vec());
        let request = wire::Request { service, method: method.into(), payload }.encode_to_vec();
        self.send(&wire::framed(wire::TO_DAEMON, stream, wire::REQUEST, &request));
        eventually(method, async move || {
            let mut state = self.0.state();
            let Some(answer) = state.answers.remove(&stream) else {
                return state.has_ended.then(|| Err("the daemon hung up".into()));
            };
            Some(match answer.status.filter(|status| status.code != 0) {
                Some(status) => Err(status.message),
                None => Ok(M::decode(&answer.payload[..]).unwrap()),
            })
        })
    }

    /// Sends updates unasked, and returns the wait for the ids of those that failed.
    pub fn update(&self, update: Vec<nri::ContainerUpdate>) -> impl Future<Output = Vec<String>> {
        let request = nri::UpdateContainersRequest { update, evict: Vec::new() };
        let answer = self.ask::<nri::UpdateContainersResponse>("UpdateContainers", request);
        async { answer.await.unwrap().failed.into_iter().map(|one| one.container_id).collect() }
    }

    pub fn send(&self, bytes: &[u8]) {
        self.0.send(bytes);
    }

    /// Its calls of this method so far.
    pub fn calls(&self, method: &str) -> Vec<Call> {
        assert!(is_method(method), "a plugin has no method {method}");
        self.0.state().calls.iter().filter(|call| call.method == method).cloned().collect()
    }

    /// Waits for a call of this method, and returns the latest.
    pub async fn heard(&self, method: &str) -> Call {
        eventually(method, async || {
            let has_ended = self.has_ended();
            let call = self.calls(method).pop();
            assert!(call.is_some() || !has_ended, "{} was dropped before {method}", self.0.name);
            call
        })
        .await
    }

    /// The events so far, which it then forgets.
    pub fn take_events(&self) -> Vec<Call> {
        self.0.state().calls.extract_if(.., |call| is_event(&call.method)).collect()
    }

    /// The same, as their names with spaces between.
    pub fn take_names(&self) -> String {
        self.take_events().into_iter().map(|call| call.method).collect::<Vec<_>>().join(" ")
    }

    /// Waits for the last part of Synchronize, and returns all the parts as one.
    pub async fn snapshot(&self) -> nri::SynchronizeRequest {
        let is_last = |call: Call| !call.request::<nri::SynchronizeRequest>().more;
        until("the last Synchronize", async || is_last(self.heard("Synchronize").await)).await;
        let parts: Vec<_> =
            self.calls("Synchronize").into_iter().map(|call| call.payload).collect();
        Message::decode(&parts.concat()[..]).unwrap()
    }

    pub fn has_ended(&self) -> bool {
        self.0.state().has_ended
    }

    /// Waits until the connection is over.
    pub async fn ended(&self) {
        until(&format!("the end of {}", self.0.name), async || self.has_ended()).await;
    }
}

impl Drop for Plugin {
    fn drop(&mut self) {
        self.0.hang_up();
        match &self.0.state().fault {
            Some(fault) if std::thread::panicking() => eprintln!("{} got {fault}", self.0.name),
            Some(fault) => panic!("{} got {fault}", self.0.name),
            None => {}
        }
    }
}

/// A connection to a test node's socket.
pub fn connect(socket: &str) -> UnixStream {
    assert!(crate::isolation::is_inside(), "this must not run on the host");
    UnixStream::connect(socket).unwrap_or_else(|error| panic!("cannot reach {socket}: {error}"))
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The daemon may have hung up, which the reader notes.
    fn send(&self, bytes: &[u8]) {
        let _ = self.writer.lock().unwrap().as_ref().unwrap().write_all(bytes);
    }

    fn hang_up(&self) {
        if let Some(socket) = &*self.writer.lock().unwrap() {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

    fn serve(self: &Arc<Self>, mut reader: wire::Reader) -> Result<(), String> {
        let mut last = 0;
        while let Some(wire::Message { channel, stream, kind, body }) = reader.receive()? {
            let garbled = |error| format!("a garbled message: {error}");
            match (channel, kind) {
                (wire::TO_DAEMON, wire::RESPONSE) => {
                    let answer = Message::decode(&body[..]).map_err(garbled)?;
                    self.state().answers.insert(stream, answer);
                }
                (wire::TO_PLUGIN, wire::REQUEST) if stream > last && stream % 2 == 1 => {
                    last = stream;
                    self.dispatch(stream, Message::decode(&body[..]).map_err(garbled)?)?;
                }
                _ => return Err(format!("type {kind} on stream {stream} of channel {channel}")),
            }
        }
        Ok(())
    }

    fn dispatch(self: &Arc<Self>, stream: u32, request: wire::Request) -> Result<(), String> {
        let wire::Request { service, method, payload } = request;
        let mut call = Call { by_state_change: method == "StateChange", method, payload };
        if call.by_state_change {
            let change: nri::StateChangeEvent = call.request();
            call.method = change.event().method().into();
            call.payload =
                nri::Subject { pod: change.pod, container: change.container }.encode_to_vec();
        }
        if service != nri::PLUGIN || !is_method(&call.method) {
            return Err(format!("a call of {service}/{}", call.method));
        }
        let mut state = self.state();
        let is_newer = STATE_CHANGES.iter().any(|event| event.method() == call.method);
        if state.is_old && is_newer && !call.by_state_change {
            drop(state);
            self.respond(stream, tonic::Code::Unimplemented, "no such method", Vec::new());
            return Ok(());
        }
        state.calls.push(call.clone());
        let script = state.scripts.get(&call.method).cloned();
        drop(state);
        match script {
            Some(script) => {
                let shared = self.clone();
                std::thread::spawn(move || shared.answer(stream, &call, script(&call)));
            }
            None => self.answer(stream, &call, Reply::Usual),
        }
        Ok(())
    }

    fn answer(&self, stream: u32, call: &Call, reply: Reply) {
        match reply {
            Reply::Usual => self.respond(stream, tonic::Code::Ok, "", self.usual(call)),
            Reply::Payload(payload) => self.respond(stream, tonic::Code::Ok, "", payload),
            Reply::Error(message) => {
                self.respond(stream, tonic::Code::Unknown, message, Vec::new())
            }
            Reply::Bytes(bytes) => self.send(&bytes),
            Reply::Silence => {}
            Reply::HangUp => self.hang_up(),
        }
    }

    fn usual(&self, call: &Call) -> Vec<u8> {
        match call.method.as_str() {
            "Configure" => nri::ConfigureResponse { events: self.state().events }.encode_to_vec(),
            "Synchronize" => {
                let more = call.request::<nri::SynchronizeRequest>().more;
                nri::SynchronizeResponse { more, update: Vec::new() }.encode_to_vec()
            }
            "CreateContainer" => {
                let subject: nri::Subject = call.request();
                let (pod, container) = (subject.pod.unwrap(), subject.container.unwrap());
                let wishes =
                    container.annotations.get(&self.name).or(pod.annotations.get(&self.name));
                let adjust = wishes.map(|wishes| adjustment(&wishes.parse().unwrap()));
                nri::CreateContainerResponse { adjust, ..Default::default() }.encode_to_vec()
            }
            _ => Vec::new(),
        }
    }

    fn respond(&self, stream: u32, code: tonic::Code, message: &str, payload: Vec<u8>) {
        let status = Some(wire::Status { code: code as i32, message: message.into() });
        let response = wire::Response { status, payload }.encode_to_vec();
        self.send(&wire::framed(wire::TO_PLUGIN, stream, wire::RESPONSE, &response));
    }
}

/// See [`Plugin::hold`].
pub struct Hold(Arc<Gate>);

#[derive(Default)]
struct Gate {
    passage: Mutex<Passage>,
    opened: Condvar,
}

#[derive(Default)]
struct Passage {
    first: Option<Call>,
    is_open: bool,
}

impl Hold {
    /// Waits for the first call that is held.
    pub async fn reached(&self) -> Call {
        eventually("a call to hold", async || self.0.passage.lock().unwrap().first.clone()).await
    }

    /// Does `work`, which must run into the hold, and lets it go on once `meanwhile` is done.
    pub async fn during<T>(
        self,
        work: impl Future<Output = T>,
        meanwhile: impl AsyncFnOnce(Call),
    ) -> T {
        let (mut work, look) =
            (std::pin::pin!(work), async { meanwhile(self.reached().await).await });
        tokio::select! {
            _ = &mut work => panic!("it did not wait for the plugin"),
            () = look => drop(self),
        }
        work.await
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.passage.lock().unwrap().is_open = true;
        self.0.opened.notify_all();
    }
}
