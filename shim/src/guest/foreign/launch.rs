//! A foreign shim's `start`, which leaves a server behind and prints where that listens.

use std::fs::File;
use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use davit_linux::spawn::own_environment;
use davit_proto::shim::report::shorten;
use davit_proto::shim::{ForeignNote, StartRequest};
use davit_proto::task::{Bootstrap, NAMESPACE};
use prost::Message;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::task::JoinSet;

use super::events::Events;
use super::fifos::make_fifo;
use crate::guest::promptly;
use crate::lock;
use crate::runtime::{Runtime, new_in_memory, start_of};

/// How much is kept of a shim's reply, and of the end of its log.
const KEPT: usize = 2048;

pub struct Listening {
    pub address: String,
    pub version: i32,
    pub log: LogTail,
}

/// The end of what a shim has logged.
pub struct LogTail {
    kept: Arc<Mutex<Vec<u8>>>,
    /// The FIFO has no end to wait for if the shim of an earlier container serves this one too.
    _reader: JoinSet<()>,
}

pub async fn start(
    runtime: &Runtime,
    note: &ForeignNote,
    container: &StartRequest,
    events: &Events,
) -> Result<Listening> {
    let (program, mut args) = runtime.on_host(&note.program, &[]);
    args.extend(note.flags(&container.id).into_iter().chain(["start".into()]));
    let told = [
        format!("TTRPC_ADDRESS={}", events.address.display()),
        format!("GRPC_ADDRESS={}", note.daemon_socket),
        format!("NAMESPACE={NAMESPACE}"),
        "MAX_SHIM_VERSION=2".into(),
        "GOMAXPROCS=2".into(),
    ];
    // Of two with one name, Go and the C library both take the first.
    let env = told.into_iter().map(Into::into).chain(own_environment()).collect();
    let log = LogTail::follow(&Path::new(&container.bundle).join("log"))?;

    // With no input, a shim of any age takes its flags and its environment.
    let (reply, complaints) = (new_in_memory()?, new_in_memory()?);
    let streams = [File::open("/dev/null")?, reply.try_clone()?, complaints.try_clone()?];
    // A shim finds its bundle by its working directory. Nothing of ours uses a relative path.
    std::env::set_current_dir(&container.bundle).context("enter the bundle")?;
    let spawned = runtime.spawn(&program, args, env, streams.map(Into::into).into());
    std::env::set_current_dir("/")?;
    let mut child = spawned.with_context(|| format!("run {}", note.program))?;
    let code = promptly(async { Ok(child.exit().await.code) }).await?;

    let (reply, complaints) = (start_of(&reply, KEPT as u64)?, start_of(&complaints, KEPT as u64)?);
    let words = || shorten(String::from_utf8_lossy(&[&*complaints, &*reply].concat()).trim());
    ensure!(code == 0, "{} start exited with code {code}: {}", note.program, words());
    let (address, version) = parse(&reply).with_context(|| format!("start {}", note.program))?;
    Ok(Listening { address, version, log })
}

/// The address and the protocol's version, from any of the three forms that shims print.
fn parse(reply: &[u8]) -> Result<(String, i32)> {
    #[derive(serde::Deserialize)]
    struct Json {
        version: i32,
        address: String,
        protocol: String,
    }
    let Bootstrap { version, address, protocol } = match serde_json::from_slice(reply) {
        Ok(Json { version, address, protocol }) => Bootstrap { version, address, protocol },
        Err(_) => Bootstrap::decode(reply).ok().filter(|it| it.version > 0).unwrap_or_else(|| {
            let address = String::from_utf8_lossy(reply).trim().into();
            Bootstrap { version: 2, address, protocol: "ttrpc".into() }
        }),
    };
    ensure!(
        protocol == "ttrpc" && matches!(version, 2 | 3),
        "it speaks version {version} over {protocol:?}, and davit speaks 2 and 3 over ttrpc"
    );
    ensure!(address.starts_with("unix:///"), "it printed {address:?}, which names no socket file");
    Ok((address, version))
}

impl LogTail {
    /// A shim waits until this FIFO has a reader, and later whenever it is full.
    fn follow(path: &Path) -> Result<Self> {
        let mut source = pipe::Receiver::from_owned_fd(make_fifo(path)?)?;
        let (kept, mut reader) = (Arc::<Mutex<Vec<u8>>>::default(), JoinSet::new());
        let (shared, mut chunk) = (kept.clone(), vec![0; KEPT]);
        reader.spawn(async move {
            while let Ok(length @ 1..) = source.read(&mut chunk).await {
                let mut kept = lock(&shared);
                kept.extend_from_slice(&chunk[..length]);
                let excess = kept.len().saturating_sub(KEPT);
                kept.drain(..excess);
            }
        });
        Ok(Self { kept, _reader: reader })
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&lock(&self.kept)).trim().into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_of_reply_gives_the_address() {
        let encoded = b"\x08\x03\x12\x09unix:///s\x1a\x05ttrpc";
        let json = br#"{"version":3,"address":"unix:///s","protocol":"ttrpc"}"#;
        for (reply, version) in [(&b"unix:///s\n"[..], 2), (json, 3), (encoded, 3)] {
            assert_eq!(parse(reply).unwrap(), ("unix:///s".into(), version));
        }
    }

    #[test]
    fn a_reply_that_cannot_be_followed_is_named() {
        for (reply, words) in [
            (r#"{"version":4,"address":"unix:///s","protocol":"ttrpc"}"#, "version 4"),
            (r#"{"version":2,"address":"unix:///s","protocol":"grpc"}"#, "\"grpc\""),
            ("vsock://3:1024", "vsock://3:1024"),
            ("", "names no socket"),
        ] {
            let error = parse(reply.as_bytes()).unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
    }
}
