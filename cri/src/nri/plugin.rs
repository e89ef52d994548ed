//! One plugin: how it introduces itself, and a call of it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use davit_linux::error::describe;
use davit_proto::bounded::decode;
use davit_proto::nri::{self, Event};
use prost::Message;
use tokio::time::timeout;

use super::connection::{Calls, Connection};
use super::frames::MAX_BODY;
use crate::config::Config;
use crate::counts;
use crate::fault::require;
use crate::trace::{Span, Tracer};

/// Without it, a plugin guesses from the runtime's name what it may ask for.
const VERSION: &str = "v0.12.2";

const ALL_EVENTS: i32 = 0x3fff;
const MAX_NAME: usize = 128;

/// The largest request, which leaves room for ttrpc's envelope.
pub const MAX_REQUEST: usize = MAX_BODY - 1024;

pub struct Plugin {
    /// Two digits, a dash and its own name.
    pub name: String,
    pub(super) connection: Connection,
    /// How long it has to answer.
    pub(super) patience: Duration,
    events: i32,
    /// Whether it is known to be of 0.11 or earlier, and so takes StateChange.
    is_old: AtomicBool,
}

/// What came of a call.
pub enum Outcome<T> {
    Answered(T),
    /// It answered with an error, and stays.
    Failed(ttrpc::Status),
    /// The work goes on without it.
    Dropped,
}

/// The full name, if these are a valid index and name.
pub fn full_name(index: &str, name: &str) -> Result<String> {
    let is_index = index.len() == 2 && index.bytes().all(|byte| byte.is_ascii_digit());
    ensure!(is_index, "the index \"{index:.8}\" is not two digits");
    let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "_.+-".contains(c));
    ensure!(
        is_plain && (1..=MAX_NAME).contains(&name.len()),
        "the name \"{name:.MAX_NAME$}\" is not 1 to {MAX_NAME} letters, digits, _, ., + or -"
    );
    Ok(format!("{index}-{name}"))
}

/// Waits for a registration that is valid, and returns its name. `given` overrides that.
pub async fn register(
    connection: &Connection,
    calls: &mut Calls,
    given: Option<&str>,
    config: &Config,
) -> Result<String> {
    let (patience, mut refusal) = (config.nri_registration_timeout(), None);
    // The connection outlasts a refusal, so that the plugin hears why.
    let listen = async {
        loop {
            let call = tokio::select! {
                Some(call) = calls.recv() => call,
                why = connection.ended() => return Err(why),
            };
            let name = || {
                ensure!(call.method == "RegisterPlugin", "{} came before it", call.method);
                let request: nri::RegisterPluginRequest = decode(&*call.payload)?;
                let own = || full_name(&request.plugin_idx, &request.plugin_name);
                given.map_or_else(own, |name| Ok(name.into()))
            };
            match name().context("invalid registration") {
                Ok(name) => return Ok((call.answer(Ok(Vec::new())), name).1),
                Err(error) => {
                    refusal = Some(describe(&error));
                    call.answer(Err(error));
                }
            }
        }
    };
    let name = timeout(patience, listen).await;
    let name = name.unwrap_or_else(|_| Err(format!("it did not register within {patience:?}")));
    name.map_err(|why| anyhow!(refusal.unwrap_or(why)))
}

impl Plugin {
    /// Gives it its configuration, and learns which events it wants.
    pub(super) async fn configure(
        name: String,
        connection: Connection,
        text: String,
        config: &Config,
    ) -> Result<Self> {
        let (patience, is_old) = (config.nri_request_timeout(), AtomicBool::new(false));
        let own = Self { name, connection, patience, events: 0, is_old };
        let request = nri::ConfigureRequest {
            config: text,
            runtime_name: "davit".into(),
            runtime_version: concat!("v", env!("CARGO_PKG_VERSION")).into(),
            registration_timeout: config.nri_registration_timeout_ms.get().into(),
            request_timeout: config.nri_request_timeout_ms.get().into(),
            nri_version: VERSION.into(),
        };
        let nri::ConfigureResponse { events } =
            own.insist("Configure", request.encode_to_vec(), patience).await?;
        ensure!(events & !ALL_EVENTS == 0, "it wants unknown events: the mask is {events:#x}");
        Ok(Self { events: if events == 0 { ALL_EVENTS } else { events }, ..own })
    }

    /// Its index and its own name.
    pub fn name_parts(&self) -> (&str, &str) {
        self.name.split_once('-').unwrap_or_default()
    }

    pub fn wants(&self, event: Event) -> bool {
        self.events & event.bit() != 0
    }

    /// A call that it must answer in order to join.
    pub(super) async fn insist<R: Message + Default>(
        &self,
        method: &'static str,
        request: Vec<u8>,
        patience: Duration,
    ) -> Result<R> {
        let began = Instant::now();
        let outcome = self.exchange(method, request, patience).await?;
        self.settle(method, began, outcome).await?.map_err(|why| anyhow!("in {method}: {why}"))
    }

    /// Tells it of an event, as a step of the trace. `None` means that it has been dropped. The step
    /// has ended, but what the plugin changed can still be noted in it.
    pub(super) async fn call<R: Message + Default>(
        &self,
        event: Event,
        request: &impl Message,
        trace: &Tracer,
    ) -> Result<Option<(R, Span)>> {
        let (method, began) = (event.method(), Instant::now());
        let step = trace.span(&format!("NRI {}: {method}", self.name));
        let settled = async {
            let outcome = self.deliver(event, request.encode_to_vec()).await?;
            self.settle(method, began, outcome).await
        };
        let settled = settled.await;
        match &settled {
            Ok(Ok(_)) => step.end(None),
            Ok(Err(why)) => step.end(Some(&format!("the plugin was dropped: {why}"))),
            Err(error) => step.end(Some(&describe(error))),
        }
        let answer = settled.with_context(|| format!("NRI plugin {}", self.name))?;
        Ok(answer.ok().map(|answer| (answer, step)))
    }

    /// Through the event's own method, or else through StateChange if that can carry it.
    async fn deliver<R: Message + Default>(
        &self,
        event: Event,
        request: Vec<u8>,
    ) -> Result<Outcome<R>> {
        if !event.is_state_change() {
            return self.exchange(event.method(), request, self.patience).await;
        }
        if !self.is_old.load(Relaxed) {
            match self.exchange(event.method(), request.clone(), self.patience).await? {
                Outcome::Failed(status) if status.code() == ttrpc::Code::UNIMPLEMENTED => {}
                outcome => return Ok(outcome),
            }
        }
        let nri::Subject { pod, container } = Message::decode(&*request)?;
        let change = nri::StateChangeEvent { event: event.into(), pod, container };
        let outcome = self.exchange("StateChange", change.encode_to_vec(), self.patience).await?;
        self.is_old.fetch_or(matches!(outcome, Outcome::Answered(_)), Relaxed);
        Ok(outcome)
    }

    /// It fails only if the request is too large. A pod could make it so, and must not thereby get
    /// a plugin dropped.
    async fn exchange<R: Message + Default>(
        &self,
        method: &str,
        payload: Vec<u8>,
        patience: Duration,
    ) -> Result<Outcome<R>> {
        let (size, began) = (payload.len(), Instant::now());
        require!(
            size <= MAX_REQUEST,
            ResourceExhausted,
            "{method} would take {size} bytes, which is over the limit of {MAX_REQUEST}"
        );
        let timeout_nano = i64::try_from(patience.as_nanos())?;
        let request =
            ttrpc::Request { method: method.into(), payload, timeout_nano, ..Default::default() };
        let why = match timeout(patience, self.connection.call(request)).await {
            Ok(Ok(response)) => {
                return Ok(self
                    .read(method, &response.payload)
                    .map_or(Outcome::Dropped, Outcome::Answered));
            }
            // The plugin has the same deadline, and so an error may only say that it has passed.
            Ok(Err(ttrpc::Error::RpcStatus(status))) if began.elapsed() < patience => {
                return Ok(Outcome::Failed(status));
            }
            Ok(Err(error)) if began.elapsed() < patience => format!("{method} broke off: {error}"),
            _ => format!("it did not answer {method} within {:?}", self.patience),
        };
        self.connection.close(why);
        Ok(Outcome::Dropped)
    }

    /// Decodes an answer or a part of one, or else drops the plugin.
    pub(super) fn read<R: Message + Default>(&self, method: &str, bytes: &[u8]) -> Option<R> {
        let close =
            |error| self.connection.close(format!("its answer to {method} is unreadable: {error}"));
        decode(bytes).map_err(close).ok()
    }

    /// Counts a call. The inner error says why the plugin was dropped.
    async fn settle<R>(
        &self,
        method: &'static str,
        began: Instant,
        outcome: Outcome<R>,
    ) -> Result<Result<R, String>> {
        let succeeded = matches!(outcome, Outcome::Answered(_));
        counts::count_plugin_call(&self.name, method, succeeded, began.elapsed());
        match outcome {
            Outcome::Answered(answer) => Ok(Ok(answer)),
            Outcome::Failed(status) => Err(anyhow!("{method} failed: {:.1000}", status.message)),
            Outcome::Dropped => Ok(Err(self.connection.ended().await)),
        }
    }
}
