//! How long work hears that its request no longer stands.

use std::io::{self, Read, Write};
use std::sync::Arc;

use anyhow::Result;
use tokio::sync::SetOnce;

use crate::fault::Fault;

/// Work looks at it wherever it can stop and undo what it has done.
#[derive(Clone, Default)]
pub struct Cancel(Arc<SetOnce<Fault>>);

/// A file whose every read or write is such a place.
pub struct Cancellable<F>(F, Cancel);

impl Cancel {
    /// The first reason stands.
    pub fn raise(&self, why: anyhow::Error) {
        let _ = self.0.set(Fault::from(&why));
    }

    pub fn check(&self) -> Result<()> {
        self.0.get().map_or(Ok(()), |why| Err(why.clone().into()))
    }

    pub async fn raised(&self) -> anyhow::Error {
        self.0.wait().await.clone().into()
    }

    /// The reason takes the place of whatever error it has led to.
    pub fn explain<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.or_else(|error| self.check().and(Err(error)))
    }

    pub fn guard<F>(&self, file: F) -> Cancellable<F> {
        Cancellable(file, self.clone())
    }
}

impl<F: Read> Read for Cancellable<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.1.check().map_err(io::Error::other)?;
        self.0.read(buffer)
    }
}

impl<F: Write> Write for Cancellable<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.1.check().map_err(io::Error::other)?;
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
