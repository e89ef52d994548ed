//! Our end of the socket on which `davit-runtime run --hold` tells the pid and waits for a byte.

use std::convert::Infallible;
use std::io;
use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::hold::Hold;

/// The flag and its value. The runtime's end follows its standard streams.
pub const FLAG: &str = "--hold=3";

pub struct Line(UnixStream);

impl Line {
    /// Also returns the runtime's end.
    pub fn open() -> Result<(Self, OwnedFd)> {
        let open = || {
            let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
            ours.set_nonblocking(true)?;
            io::Result::Ok((Self(UnixStream::from_std(ours)?), theirs.into()))
        };
        open().context("create a socket pair")
    }

    /// It never resolves, since the runtime's exit tells how the start went.
    pub async fn relay(&mut self, hold: &Hold) -> Infallible {
        if self.converse(hold).await.is_err() {
            // If the runtime still waits, this makes it give up.
            let _ = self.0.shutdown().await;
        }
        std::future::pending().await
    }

    async fn converse(&mut self, hold: &Hold) -> Result<()> {
        let mut line = [0; 16];
        let length = self.0.read(&mut line).await?;
        hold.keep(str::from_utf8(&line[..length])?.trim_end().parse()?).await;
        Ok(self.0.write_all(b".").await?)
    }
}
