//! From a thread that writes an archive to the call that sends it.

use std::io::{self, Write};

use tokio::sync::mpsc;

/// The thread's end. A write blocks while the client is behind, and fails once the call has ended.
pub struct Pipe {
    sender: mpsc::Sender<Vec<u8>>,
    largest: usize,
}

impl Pipe {
    /// With the other end, which gets pieces of up to so many bytes.
    pub fn new(largest: usize) -> (Self, mpsc::Receiver<Vec<u8>>) {
        let (sender, pieces) = mpsc::channel(2);
        (Self { sender, largest }, pieces)
    }
}

impl Write for Pipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(self.largest)];
        self.sender.blocking_send(piece.into()).map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
