//! The ttrpc service. The crate deals in bytes here, and `prost` gives them their types.

use std::os::unix::net::UnixListener;
use std::sync::Arc;

use anyhow::{Context, Result};
use davit_linux::signal::Signal;
use davit_proto::shim::{Answer, Question, SandboxRequest};
use davit_proto::shim::{HOLD, PROCEED, RELAY, SERVICE, START_IN_SCOPE, START_SANDBOX};
use davit_proto::shim::{SignalRequest, StartRequest, Status, Target, Verdict};
use prost::Message;
use ttrpc::asynchronous::transport::Listener;
use ttrpc::asynchronous::{MethodHandler, Server, Service, TtrpcContext};
use ttrpc::{Code, Request, Response, get_status};

use crate::hold::Hold;
use crate::pod::Pod;
use crate::spare;

const METHODS: [&str; 10] = [
    "Start",
    START_IN_SCOPE,
    HOLD,
    PROCEED,
    "State",
    "Wait",
    "Signal",
    "ReopenLog",
    START_SANDBOX,
    RELAY,
];

pub async fn serve(listener: UnixListener, pod: &Arc<Pod>) -> Result<Server> {
    let methods = METHODS.map(|name| (name.to_owned(), Box::new(Handler(pod.clone())) as _));
    start(listener, SERVICE, Service { methods: methods.into(), streams: Default::default() }).await
}

pub async fn start(listener: UnixListener, name: &str, service: Service) -> Result<Server> {
    listener.set_nonblocking(true)?;
    let listener = tokio::net::UnixListener::from_std(listener)?;
    // The crate's own loop would spin while there are no descriptors.
    let connections = futures_util::stream::unfold(listener, |listener| async {
        Some((Ok(spare::accept(&listener).await), listener))
    });
    let mut server = Server::new()
        .add_listener(Listener::new(connections))
        .register_service([(name.to_owned(), service)].into());
    server.start().await?;
    Ok(server)
}

struct Handler(Arc<Pod>);

#[async_trait::async_trait]
impl MethodHandler for Handler {
    async fn handler(&self, _: TtrpcContext, request: Request) -> ttrpc::Result<Response> {
        let mut response = Response::new();
        let status = match call(&self.0, &request.method, &request.payload).await {
            Ok(Some(payload)) => {
                response.payload = payload;
                get_status(Code::OK, "")
            }
            Ok(None) => get_status(Code::NOT_FOUND, "the container was never started"),
            Err(error) => {
                get_status(Code::FAILED_PRECONDITION, davit_linux::error::describe(&error))
            }
        };
        response.set_status(status);
        Ok(response)
    }
}

/// Returns the encoded reply, or `None` for an unknown container.
async fn call(pod: &Arc<Pod>, method: &str, payload: &[u8]) -> Result<Option<Vec<u8>>> {
    let encoded = |status: Option<Status>| status.map(|status| status.encode_to_vec());
    let done = Some(Vec::new());
    Ok(match method {
        "Start" | START_IN_SCOPE => {
            let request = StartRequest::decode(payload)?;
            let bundle = request.bundle.clone();
            pod.start(request, None)?;
            encoded(inquire(pod, &bundle, |_| true).await?)
        }
        HOLD => {
            let request = StartRequest::decode(payload)?;
            let bundle = request.bundle.clone();
            pod.start(request, Some(Hold::default()))?;
            // Boxed, or every Wait would carry room for it as long as its container runs.
            encoded(Box::pin(pod.held(&bundle)).await?)
        }
        PROCEED => {
            let Verdict { bundle, refusal } = Verdict::decode(payload)?;
            pod.decide(&bundle, if refusal.is_empty() { Ok(()) } else { Err(refusal) });
            encoded(pod.status(&bundle, |_| true).await?)
        }
        "State" => encoded(inquire(pod, &Target::decode(payload)?.bundle, |_| true).await?),
        "Wait" => encoded(
            inquire(pod, &Target::decode(payload)?.bundle, |status| status.exit.is_some()).await?,
        ),
        "Signal" => {
            let request = SignalRequest::decode(payload)?;
            let signal = Signal::from_number(request.signal).context("no such signal")?;
            if let Some(container) = pod.find(&request.bundle) {
                Box::pin(container.signal(pod, signal)).await?;
            }
            done
        }
        "ReopenLog" => {
            let container =
                pod.find(&Target::decode(payload)?.bundle).context("container not running")?;
            container.reopen_log().await?;
            done
        }
        START_SANDBOX => encoded(Box::pin(start_sandbox(pod, payload)).await?),
        RELAY => Some(Box::pin(relay(pod, payload)).await?.encode_to_vec()),
        other => anyhow::bail!("unknown method {other}"),
    })
}

async fn start_sandbox(pod: &Arc<Pod>, payload: &[u8]) -> Result<Option<Status>> {
    let request = SandboxRequest::decode(payload)?;
    let bundle = request.container.as_ref().context("no container was named")?.bundle.clone();
    pod.start_sandbox(request)?;
    pod.status(&bundle, |_| true).await
}

async fn relay(pod: &Pod, payload: &[u8]) -> Result<Answer> {
    let Question { bundle, method, request } = Question::decode(payload)?;
    let (guest, container) = pod.guest().zip(pod.find(&bundle)).context("container not running")?;
    Ok(Answer { reply: guest.relay(&container.request, &method, request).await? })
}

/// The daemon that holds a start gives its verdict before it asks anything else. So if the verdict
/// is still missing, the caller is a later daemon and it will never come.
fn inquire(
    pod: &Pod,
    bundle: &str,
    wanted: fn(&Status) -> bool,
) -> impl Future<Output = Result<Option<Status>>> {
    let why = "the daemon stopped while it held the container's start, so the program was not run";
    pod.decide(bundle, Err(why.into()));
    pod.status(bundle, wanted)
}
