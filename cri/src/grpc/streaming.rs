//! Exec, Attach and PortForward: each leaves a request with the streaming server and returns its URL.

use anyhow::Result;
use davit_linux::error::describe;
use davit_proto::{cri, shim};
use davit_stream::{Kind, Streams};
use futures_util::FutureExt;

use super::Cri;
use crate::fault::{fault, require};

fn for_shim(streams: Streams) -> shim::Streams {
    shim::Streams {
        stdin: streams.stdin,
        stdout: streams.stdout,
        stderr: streams.stderr,
        terminal: streams.tty,
    }
}

impl Cri {
    pub fn exec_url(&self, request: cri::ExecRequest) -> Result<String> {
        let cri::ExecRequest { container_id, cmd, tty, stdin, stdout, stderr } = request;
        let (container, streams) =
            (self.0.containers.get(&container_id)?, Streams { stdin, stdout, stderr, tty });
        container.running_shim()?;
        require!(!cmd.is_empty(), InvalidArgument, "no command was given");
        let start = move |size| {
            async move {
                container.exec(cmd, for_shim(streams), size).await.map_err(|error| describe(&error))
            }
            .boxed()
        };
        Ok(self.0.streams.command(streams, start, Kind::Exec)?)
    }

    pub fn attach_url(&self, request: cri::AttachRequest) -> Result<String> {
        let cri::AttachRequest { container_id, tty, stdin, stdout, stderr } = request;
        let (container, streams) =
            (self.0.containers.get(&container_id)?, Streams { stdin, stdout, stderr, tty });
        container.running_shim()?;
        let start = move |size| {
            async move {
                container.attach(for_shim(streams), size).await.map_err(|error| describe(&error))
            }
            .boxed()
        };
        Ok(self.0.streams.command(streams, start, Kind::Attach)?)
    }

    pub fn port_forward_url(&self, request: &cri::PortForwardRequest) -> Result<String> {
        let pod = self.0.pods.get(&request.pod_sandbox_id)?;
        pod.ready_shim()?;
        let ports = request.port.iter().map(|port| {
            u16::try_from(*port).map_err(|_| fault!(InvalidArgument, "{port} is not a port"))
        });
        let dial = move |port| {
            let pod = pod.clone();
            async move { pod.dial(port).await }.boxed()
        };
        Ok(self.0.streams.port_forward(ports.collect::<Result<_>>()?, dial)?)
    }
}
