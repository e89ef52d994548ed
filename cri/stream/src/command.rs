//! An exec or attach session: joins a client's streams to a process and reports how it ended.

use std::collections::HashMap;
use std::io;

use futures_util::future::BoxFuture;
use tokio::io::AsyncRead;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::inlet::{self, Inlet, Input};
use crate::limits;
use crate::link::{Link, Outbox, gone};
use crate::process::{Kind, Process, Size, Streams};
use crate::resize::Sizes;
use crate::status::{Format, Outcome};
use crate::wire::{Frame, Role, StreamId};

/// What the daemon asked for.
pub struct Command {
    pub kind: Kind,
    pub streams: Streams,
    pub start: Start,
}

pub type Start =
    Box<dyn FnOnce(Option<Size>) -> BoxFuture<'static, Result<Process, String>> + Send>;

/// How a client's streams come to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opening {
    /// It opens each one. Before version 3 there is none for sizes.
    Spdy { resize: bool },
    /// They have fixed numbers.
    Channels,
}

type Ids = HashMap<Role, StreamId>;

impl Command {
    /// Serves the session to its end. An error means that the client was not told the outcome.
    pub async fn serve(self, link: Link, opening: Opening, format: Format) -> io::Result<()> {
        let outbox = link.outbox.clone();
        let (stdin, input, hangup) = inlet::new(outbox.memory);
        let (size, sizes) = watch::channel(None);
        let mut client =
            Client { link, ids: Ids::new(), stdin: Some(stdin), sizes: Sizes::default(), size };
        let roles = self.streams.roles(opening != Opening::Spdy { resize: false });
        match opening {
            Opening::Spdy { .. } => timeout(limits::SETUP, client.accept(&roles)).await??,
            Opening::Channels => client.greet(&roles).await?,
        }
        let ids = client.ids.clone();
        report(&outbox, &ids, format.opening().to_owned()).await?;
        let run = self.run(&outbox, &ids, input, sizes);
        let departure = async {
            let reason = client.listen().await;
            client.stdin = None;
            hangup.wait().await;
            reason
        };
        let outcome = tokio::select! {
            reason = departure => return Err(reason),
            outcome = run => outcome,
        };
        if client.stdin.is_none() {
            // The process may have ended only because its input was cut short.
            return Err(gone());
        }
        let finish = async {
            report(&outbox, &ids, format.closing(&outcome)).await?;
            for id in ids.values() {
                outbox.send(Frame::End(*id)).await?;
            }
            Ok(())
        };
        client.link.close(finish).await
    }

    async fn run(
        self,
        outbox: &Outbox,
        ids: &Ids,
        input: Input,
        mut sizes: watch::Receiver<Option<Size>>,
    ) -> Outcome {
        if self.streams.tty && ids.contains_key(&Role::Resize) {
            let _ = timeout(limits::FIRST_SIZE, sizes.changed()).await;
        }
        let first_size = sizes.borrow_and_update().filter(|_| self.streams.tty);
        let Process { stdin, stdout, stderr, resize, exit } = (self.start)(first_size).await?;
        let stdin = stdin.filter(|_| self.streams.stdin);
        let resizing = async {
            while sizes.changed().await.is_ok() {
                if let (Some(resize), Some(size)) = (&resize, *sizes.borrow_and_update()) {
                    resize(size);
                }
            }
        };
        let feeding = async move {
            if let Some(stdin) = stdin {
                // A process is free to close its input.
                let _ = input.copy_to(stdin).await;
            }
        };
        let inbound = async {
            // In this order, so that input sent after a size finds the terminal resized.
            tokio::join!(biased; resizing, feeding);
            std::future::pending().await
        };
        let outbound = async {
            tokio::try_join!(
                relay(stdout, outbox, ids, Role::Stdout),
                relay(stderr, outbox, ids, Role::Stderr),
            )?;
            exit.await
        };
        let code = tokio::select! {
            never = inbound => never,
            outcome = outbound => outcome?,
        };
        Ok(if self.kind == Kind::Attach { 0 } else { code })
    }
}

/// Sends one output of the process. If the client has no stream for it, it is read and discarded.
async fn relay(
    output: Option<impl AsyncRead + Unpin>,
    outbox: &Outbox,
    ids: &Ids,
    role: Role,
) -> Result<(), String> {
    let Some(mut output) = output else { return Ok(()) };
    let copied = match ids.get(&role) {
        Some(id) => outbox.copy(output, *id).await,
        None => tokio::io::copy(&mut output, &mut tokio::io::sink()).await.map(drop),
    };
    copied.map_err(|error| format!("cannot read the process's {}: {error}", role.name()))
}

async fn report(outbox: &Outbox, ids: &Ids, text: String) -> io::Result<()> {
    match ids.get(&Role::Error) {
        Some(id) if !text.is_empty() => outbox.data(*id, text).await,
        _ => Ok(()),
    }
}

impl Streams {
    /// The streams of a session, in the order in which clients open them.
    pub(crate) fn roles(self, resize: bool) -> Vec<Role> {
        let wanted = [
            (Role::Error, true),
            (Role::Stdin, self.stdin),
            (Role::Stdout, self.stdout),
            (Role::Stderr, self.stderr),
            (Role::Resize, self.tty && resize),
        ];
        wanted.into_iter().filter_map(|(role, wanted)| wanted.then_some(role)).collect()
    }
}

/// Takes what the client sends to where it belongs.
struct Client {
    link: Link,
    ids: Ids,
    stdin: Option<Inlet>,
    sizes: Sizes,
    size: watch::Sender<Option<Size>>,
}

impl Client {
    /// Accepts SPDY streams until there is one for each of `roles`.
    async fn accept(&mut self, roles: &[Role]) -> io::Result<()> {
        while !roles.iter().all(|role| self.ids.contains_key(role)) {
            let frame = self.link.next().await?;
            if let Frame::Open(id, headers) = &frame
                && let Some(role) = headers.role.filter(|role| *role != Role::Data)
                && !self.ids.contains_key(&role)
                && self.role(*id).is_none()
            {
                self.ids.insert(role, *id);
                self.link.outbox.send(Frame::Accept(*id)).await?;
            } else {
                self.take(frame).await?;
            }
        }
        Ok(())
    }

    /// Numbers the WebSocket channels, and sends the empty message that says they are ready.
    async fn greet(&mut self, roles: &[Role]) -> io::Result<()> {
        let channels = [Role::Stdin, Role::Stdout, Role::Stderr, Role::Error, Role::Resize];
        self.ids = channels.into_iter().zip(0..).filter(|(role, _)| roles.contains(role)).collect();
        let outputs = [Role::Stdout, Role::Stderr, Role::Error];
        match outputs.iter().find_map(|role| self.ids.get(role)) {
            Some(id) => self.link.outbox.data(*id, "").await,
            None => Ok(()),
        }
    }

    /// Returns only when the client has left or broken the protocol.
    async fn listen(&mut self) -> io::Error {
        loop {
            let step = async {
                let frame = self.link.next().await?;
                self.take(frame).await
            };
            if let Err(reason) = step.await {
                return reason;
            }
        }
    }

    async fn take(&mut self, frame: Frame) -> io::Result<()> {
        match frame {
            Frame::Open(id, _) => self.link.outbox.send(Frame::Reset(id)).await?,
            Frame::Data(id, data) => match (self.role(id), &self.stdin) {
                (Some(Role::Stdin), Some(stdin)) => self.link.hold(stdin.data(data)).await?,
                (Some(Role::Resize), _) => {
                    if let Some(size) = self.sizes.push(&data)? {
                        self.size.send_replace(Some(size));
                    }
                }
                _ => {}
            },
            Frame::End(id) | Frame::Reset(id) => match (self.role(id), &self.stdin) {
                (Some(Role::Stdin), Some(stdin)) => self.link.hold(stdin.end()).await?,
                (Some(Role::Stdout | Role::Stderr | Role::Error), _)
                    if frame == Frame::Reset(id) =>
                {
                    return Err(gone());
                }
                _ => {}
            },
            _ => {}
        }
        Ok(())
    }

    fn role(&self, id: StreamId) -> Option<Role> {
        self.ids.iter().find_map(|(role, known)| (*known == id).then_some(*role))
    }
}
