//! The hidden `run --hold FD`, by which a caller can act between `create` and `start` without
//! running the runtime twice.
//!
//! The descriptor is a stream socket. Once the container is created, the runtime writes its pid
//! there, as a line. Any byte in answer starts it. If the socket closes instead, it is deleted.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};

use anyhow::{Context, Result, bail};

pub struct Hold(File);

impl Hold {
    /// From now on neither a hook nor the container inherits the descriptor.
    pub fn inherit(fd: i32) -> Result<Self> {
        Ok(Self(davit_linux::spawn::inherit(fd).context("--hold")?.into()))
    }

    /// Returns once the container may start.
    pub fn wait(mut self, pid: i32) -> Result<()> {
        use ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        let told = self.0.write_all(format!("{pid}\n").as_bytes());
        match told.and_then(|()| self.0.read_exact(&mut [0])) {
            Err(error) if matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof) => {
                bail!("the caller gave up the start that it was holding")
            }
            heard => heard.context("hear from the caller that holds the start"),
        }
    }
}
