//! What a command session is asked for, and the process at its far end.

use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};

/// Whether a session runs a process of its own or joins a container's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The client is told the exit code.
    Exec,
    /// Any exit code counts as success.
    Attach,
}

/// The streams that a client asked for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Streams {
    /// The client sends input.
    pub stdin: bool,
    /// The client takes standard output, or all that a terminal shows.
    pub stdout: bool,
    /// The client takes standard error. A terminal has none.
    pub stderr: bool,
    /// The process has a terminal, and the client may resize it.
    pub tty: bool,
}

/// The size of a terminal, in characters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Size {
    /// Columns.
    #[serde(alias = "width")]
    pub width: u16,
    /// Rows.
    #[serde(alias = "height")]
    pub height: u16,
}

/// The ends of a running process. Dropping them all before `exit` resolves is a hang-up.
pub struct Process {
    /// Shut down and dropped when the client ends its input. After an error, input is discarded.
    pub stdin: Option<Box<dyn AsyncWrite + Send + Unpin>>,
    /// Read to its end. An error fails the session, since output may be missing.
    pub stdout: Option<Box<dyn AsyncRead + Send + Unpin>>,
    /// Read as `stdout` is.
    pub stderr: Option<Box<dyn AsyncRead + Send + Unpin>>,
    /// Sets the size of the terminal. It must not block.
    pub resize: Option<Box<dyn Fn(Size) + Send + Sync>>,
    /// The exit code, or why there is none. Awaited once both outputs have ended.
    pub exit: BoxFuture<'static, Result<i32, String>>,
}
