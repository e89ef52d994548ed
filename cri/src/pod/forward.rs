//! Connecting to a port inside a pod.

use std::fs::File;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};

use nix::sched::{CloneFlags, setns};
use tokio::net::{TcpSocket, TcpStream};

use super::Pod;
use crate::task;

impl Pod {
    /// Dials the pod's loopback, over IPv4 and then IPv6.
    pub async fn dial(&self, port: u16) -> io::Result<TcpStream> {
        // A socket stays in the namespace in which it was made, whichever thread then uses it.
        let make = || {
            if let Some(pin) = &self.isolation.network {
                setns(File::open(pin)?, CloneFlags::CLONE_NEWNET)?;
            }
            Ok((TcpSocket::new_v4()?, TcpSocket::new_v6()))
        };
        let (v4, v6) = task::on_own_thread(make)
            .map_err(|error| io::Error::other(format!("enter the pod's network: {error}")))?;
        match v4.connect((Ipv4Addr::LOCALHOST, port).into()).await {
            Ok(stream) => Ok(stream),
            Err(error) => async { v6?.connect((Ipv6Addr::LOCALHOST, port).into()).await }
                .await
                .map_err(|_| error),
        }
    }
}
