//! ExecSync, and the three calls that leave a request with the streaming server and return its URL.

use std::time::Duration;

use anyhow::Result;
use davit_linux::error::describe;
use davit_proto::bounded::weight;
use davit_proto::cri;
use davit_stream::{Kind, Process, Streams};
use futures_util::{FutureExt, TryFutureExt};

use super::Cri;
use crate::fault::{fault, require};
use crate::memory::{CLIENTS, Need};
use crate::sandbox::Finished;
use crate::spec::Overrides;

impl Cri {
    pub async fn run_to_end(
        &self,
        request: cri::ExecSyncRequest,
        limit: Duration,
    ) -> Result<Finished> {
        let container = self.container(&request.container_id)?;
        require!(!request.cmd.is_empty(), InvalidArgument, "no command was given");
        let _command = CLIENTS.take(Need::Work, weight(&request))?;
        let limit = Some(limit).filter(|limit| !limit.is_zero());
        container.task_for_exec()?.exec_sync(request.cmd, limit).await
    }

    /// `failed` says what the client gets in place of a process that could not be started.
    pub fn exec_url(
        &self,
        request: cri::ExecRequest,
        overrides: Overrides,
        failed: fn(String, Streams) -> Result<Process, String>,
    ) -> Result<String> {
        let more = overrides.variables.iter().chain([&overrides.directory]).map(String::len);
        let share = CLIENTS.take(Need::Stream, weight(&request) + more.sum::<usize>())?;
        let cri::ExecRequest { container_id, cmd, tty, stdin, stdout, stderr } = request;
        let (container, streams) =
            (self.container(&container_id)?, Streams { stdin, stdout, stderr, tty });
        container.running_task()?;
        require!(!cmd.is_empty(), InvalidArgument, "no command was given");
        let start = move |size| {
            let exec =
                async move { container.task_for_exec()?.exec(cmd, overrides, streams, size).await };
            exec.map(move |started| started.or_else(|error| failed(describe(&error), streams)))
                .inspect(|_| drop(share))
                .boxed()
        };
        Ok(self.node.streams.command(streams, start, Kind::Exec)?)
    }

    pub fn attach_url(&self, request: cri::AttachRequest) -> Result<String> {
        let cri::AttachRequest { container_id, tty, stdin, stdout, stderr } = request;
        let (container, streams) =
            (self.container(&container_id)?, Streams { stdin, stdout, stderr, tty });
        container.running_task()?;
        let start = move |size| {
            let attach = async move { container.running_task()?.attach(streams, size).await };
            attach.map_err(|error| describe(&error)).boxed()
        };
        Ok(self.node.streams.command(streams, start, Kind::Attach)?)
    }

    pub fn port_forward_url(&self, request: &cri::PortForwardRequest) -> Result<String> {
        let pod = self.pod(&request.pod_sandbox_id)?;
        pod.require_ready()?;
        let ports = request.port.iter().map(|port| {
            u16::try_from(*port).map_err(|_| fault!(InvalidArgument, "{port} is not a port"))
        });
        let share = CLIENTS.take(Need::Stream, size_of_val(&*request.port))?;
        let dial = move |port| {
            let _while_it_can_dial = &share;
            let (sandbox, ips) = (pod.sandbox.clone(), pod.link.ips());
            async move { sandbox.dial(&ips, port).await }.boxed()
        };
        Ok(self.node.streams.port_forward_over(ports.collect::<Result<_>>()?, dial)?)
    }
}
