//! `davit run`: a pod of one container, made through the CRI as a kubelet would make it.

mod confinement;
pub mod environment;
pub mod mounts;
mod network;
pub mod request;

use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use davit_proto::admin::{Diagnosis, PullRequest, Reason};
use davit_proto::cri::{self, ContainerState};
use davit_stream::{Process, Streams};

use self::request::Request;
use super::args::{Endpoint, Pull, Run};
use super::attach::{Interrupts, relay, require_terminal};
use super::daemon::Daemon;
use super::output::{ReaderLeft, complain, say, tell};
use super::{image, pod, progress};
use crate::fault;

/// How long the removal waits for a daemon that is restarting.
const RESTART: Duration = Duration::from_secs(10);

pub async fn run(options: Run, endpoint: &Endpoint) -> Result<u8> {
    let request = Request::new(&options)?;
    require_terminal(options.tty && options.interactive && !options.detach)?;
    let daemon = endpoint.connect().await?;
    let mut interrupts = Interrupts::catch()?;
    let left = || format!("the pod may be left; `davit pod rm {}` removes it", request.name());
    let pod = interrupts.outlast(start_pod(&daemon, &request)).await.with_context(left)??;
    let outcome = live(&daemon, &pod, &request, &options, &mut interrupts).await;
    if options.detach && matches!(outcome, Ok(0)) {
        return say(&pod).map(|()| 0);
    }
    interrupts.reset();
    let removed = interrupts.outlast(remove(endpoint, &pod)).await.with_context(left).flatten();
    match (outcome, removed) {
        (outcome, Ok(())) => outcome,
        (outcome, Err(error)) => {
            outcome.err().into_iter().for_each(complain);
            Err(error)
        }
    }
}

pub async fn provide_image(daemon: &Daemon, pod: &str, options: &Run) -> Result<()> {
    let (name, policy) = (&options.words[0], options.pull);
    if policy == Pull::Always || image::find(daemon, name).await?.is_none() {
        ensure!(policy != Pull::Never, "the node has no image {name:?}, and --pull is never");
        tell(&format!("Pulling {name}"));
        let request = PullRequest { image: name.into(), pod: pod.into(), ..Default::default() };
        progress::follow(daemon.admin().pull(request).await?.into_inner()).await?;
    }
    Ok(())
}

pub async fn start_pod(daemon: &Daemon, request: &Request) -> Result<String> {
    let run = cri::RunPodSandboxRequest {
        config: Some(request.pod.clone()),
        runtime_handler: request.handler.clone(),
    };
    match daemon.runtime().run_pod_sandbox(run).await {
        Ok(reply) => Ok(reply.into_inner().pod_sandbox_id),
        Err(status) => match Diagnosis::of(&status) {
            Some(Diagnosis { reason: Reason::NetworkNotReady, words }) => {
                bail!("{words}; use --network host, or see `davit doctor`")
            }
            _ => Err(status.into()),
        },
    }
}

/// Runs the container to its end, or with `-d` only starts it, and returns our exit code.
async fn live(
    daemon: &Daemon,
    pod: &str,
    request: &Request,
    options: &Run,
    interrupts: &mut Interrupts,
) -> Result<u8> {
    let prepare = async {
        check_ports(daemon, pod, &request.pod).await?;
        provide_image(daemon, pod, options).await
    };
    tokio::select! {
        biased;
        code = interrupts.first() => return Ok(code),
        prepared = prepare => prepared?,
    }
    let id = match interrupts.outlast(start_container(daemon, pod, request)).await? {
        Ok(_) if options.detach => return Ok(0),
        Ok(id) => id,
        Err(error) => return failure_to_start(error),
    };
    let mut relaying = pin!(async { relay(attach(daemon, &id, request).await?).await });
    let code = tokio::select! {
        relayed = &mut relaying => return match relayed {
            Ok(()) => exit_code(daemon, &id).await,
            Err(error) if error.is::<ReaderLeft>() => Ok(ReaderLeft::CODE),
            Err(error) => Err(error),
        },
        code = interrupts.first() => code,
    };
    // Its last words are still shown. Another signal cuts this short, and the removal kills it.
    let stop = cri::StopContainerRequest {
        container_id: id.clone(),
        timeout: options.stop_timeout.into(),
    };
    let mut runtime = daemon.runtime();
    let _ =
        interrupts.outlast(async { tokio::join!(runtime.stop_container(stop), relaying) }).await;
    Ok(code)
}

/// A network without a plugin that maps ports would ignore them without a word.
pub async fn check_ports(daemon: &Daemon, pod: &str, config: &cri::PodSandboxConfig) -> Result<()> {
    if config.port_mappings.is_empty() {
        return Ok(());
    }
    let ask = cri::PodSandboxStatusRequest { pod_sandbox_id: pod.into(), verbose: true };
    let details = daemon.runtime().pod_sandbox_status(ask).await?.into_inner().info.remove("info");
    let details: serde_json::Value = serde_json::from_str(&details.unwrap_or_default())?;
    ensure!(
        details["cni"]["capability_args"]["portMappings"].is_array(),
        r#"-p needs this among the CNI network's plugins: {{"type": "portmap", "capabilities": {{"portMappings": true}}}}"#
    );
    Ok(())
}

pub async fn start_container(daemon: &Daemon, pod: &str, request: &Request) -> Result<String> {
    let create = cri::CreateContainerRequest {
        pod_sandbox_id: pod.into(),
        config: Some(request.container.clone()),
        sandbox_config: None,
    };
    let id = daemon.runtime().create_container(create).await?.into_inner().container_id;
    daemon
        .runtime()
        .start_container(cri::StartContainerRequest { container_id: id.clone() })
        .await?;
    Ok(id)
}

pub fn failure_to_start(error: anyhow::Error) -> Result<u8> {
    let known = error.downcast_ref().and_then(Diagnosis::of);
    let known = known.and_then(|known| Some((fault::exit_code(known.reason)?, known.words)));
    let Some((code, words)) = known else { return Err(error) };
    complain(anyhow!(words));
    Ok(code)
}

pub async fn attach(daemon: &Daemon, id: &str, request: &Request) -> Result<Process> {
    let (stdin, tty) = (request.container.stdin, request.container.tty);
    let (stdout, stderr) = (true, !tty);
    let attach = cri::AttachRequest { container_id: id.into(), stdin, stdout, stderr, tty };
    let url = daemon.runtime().attach(attach).await?.into_inner().url;
    let session = davit_stream::client::command(&url, Streams { stdin, stdout, stderr, tty });
    session.await.context("attach to the container")
}

/// An attach ends an instant before the daemon hears of the exit.
pub async fn exit_code(daemon: &Daemon, id: &str) -> Result<u8> {
    loop {
        let ask = cri::ContainerStatusRequest { container_id: id.into(), verbose: false };
        let reply = daemon.runtime().container_status(ask).await?;
        let status = reply.into_inner().status.context("the container has no status")?;
        if status.state() == ContainerState::ContainerExited {
            if status.reason == "OOMKilled" {
                tell("davit: the container ran out of memory");
            }
            return Ok(u8::try_from(status.exit_code).unwrap_or(u8::MAX));
        }
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

/// Over a new connection, as the daemon may have been restarted.
async fn remove(endpoint: &Endpoint, pod: &str) -> Result<()> {
    let deadline = std::time::Instant::now() + RESTART;
    loop {
        match endpoint.connect().await {
            Ok(daemon) => return pod::remove(&daemon, pod).await,
            Err(error) if std::time::Instant::now() > deadline => {
                return Err(
                    error.context(format!("the pod is left; `davit pod rm {pod}` removes it"))
                );
            }
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}
