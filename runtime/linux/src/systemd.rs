//! Asking systemd for scopes, over as much of D-Bus as that takes.
//!
//! The D-Bus crates bring an async runtime or a C library, and either would outweigh the runtime.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

/// How long systemd may stay silent.
const PATIENCE: Duration = Duration::from_secs(30);
const MAX_MESSAGE: usize = 1 << 20;

// Message types and header fields.
const METHOD_CALL: u8 = 1;
const METHOD_RETURN: u8 = 2;
const ERROR: u8 = 3;
const SIGNAL: u8 = 4;
const PATH: u8 = 1;
const INTERFACE: u8 = 2;
const MEMBER: u8 = 3;
const REPLY_SERIAL: u8 = 5;
const DESTINATION: u8 = 6;
const SIGNATURE: u8 = 8;

/// Whether systemd is this host's init.
pub fn is_running() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

/// The cgroup of a slice: `a-b.slice` is `/a.slice/a-b.slice`.
pub fn slice_path(slice: &str) -> Result<PathBuf> {
    let stem = slice.strip_suffix(".slice").filter(|stem| !stem.contains('/'));
    let stem = stem.filter(|stem| *stem == "-" || stem.split('-').all(|part| !part.is_empty()));
    let stem = stem.with_context(|| format!("{slice:?} is not a valid slice name"))?;
    let ends =
        stem.match_indices('-').map(|(index, _)| index).chain([stem.len()]).filter(|_| stem != "-");
    Ok(ends.fold(PathBuf::from("/"), |path, end| path.join(format!("{}.slice", &stem[..end]))))
}

/// The value of a unit's property.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    /// `b`
    Bool(bool),
    /// `t`
    Number(u64),
    /// `s`
    Text(String),
    /// `au`
    Pids(Vec<u32>),
    /// `ay`
    Bytes(Vec<u8>),
}

/// A property's name and value.
pub type Property = (&'static str, Value);

/// The properties of a scope around these processes, whose subtree systemd leaves to us.
/// They may have any number of threads.
pub fn delegated_scope(description: &str, slice: &str, pids: &[i32]) -> Vec<Property> {
    let unlimited = ("TasksMax", Value::Number(u64::MAX));
    [container_scope(description, slice, pids), vec![unlimited]].concat()
}

/// The same, but under systemd's `DefaultTasksMax`, which keeps a fork bomb from taking the node.
pub fn container_scope(description: &str, slice: &str, pids: &[i32]) -> Vec<Property> {
    vec![
        ("Description", Value::Text(description.into())),
        ("Slice", Value::Text(slice.into())),
        ("PIDs", Value::Pids(pids.iter().map(|pid| pid.unsigned_abs()).collect())),
        ("Delegate", Value::Bool(true)),
        ("DefaultDependencies", Value::Bool(false)),
        ("CollectMode", Value::Text("inactive-or-failed".into())),
    ]
}

/// A connection to systemd's manager.
pub struct Manager {
    socket: BufReader<UnixStream>,
    serial: u32,
}

impl Manager {
    /// Connects to the system's manager, by the private socket that needs no bus daemon.
    pub fn system() -> Result<Self> {
        Self::connect("/run/systemd/private".as_ref())
    }

    /// Connects to a manager's private socket.
    pub fn connect(path: &Path) -> Result<Self> {
        let connect = || {
            let mut socket = UnixStream::connect(path)?;
            socket.set_read_timeout(Some(PATIENCE))?;
            // With no identity given, the peer goes by the socket's credentials.
            socket.write_all(b"\0AUTH EXTERNAL\r\nDATA\r\nBEGIN\r\n")?;
            let (mut socket, mut lines) = (BufReader::new(socket), String::new());
            socket.read_line(&mut lines)?;
            socket.read_line(&mut lines)?;
            ensure!(lines.contains("\nOK "), "it answered {lines:?}");
            Ok(Self { socket, serial: 0 })
        };
        connect().with_context(|| format!("connect to systemd at {}", path.display()))
    }

    /// Starts a scope around the processes in its `PIDs` property, and waits until it stands.
    pub fn start_scope(&mut self, name: &str, properties: &[Property]) -> Result<()> {
        let mut body = Writer::default();
        body.text(name).text("replace").properties(properties).array(8, |_| {});
        self.run_job("StartTransientUnit", "ssa(sv)a(sa(sv))", &body)
            .with_context(|| format!("start {name}"))
    }

    /// Changes a unit's properties until it stops.
    pub fn set_properties(&mut self, name: &str, properties: &[Property]) -> Result<()> {
        let mut body = Writer::default();
        body.text(name).word(1).properties(properties);
        self.call("SetUnitProperties", "sba(sv)", &body)
            .map(drop)
            .with_context(|| format!("update {name}"))
    }

    /// Moves a process into a delegated unit's cgroup, or into the one at `below` beneath it.
    pub fn attach(&mut self, name: &str, below: &str, pid: i32) -> Result<()> {
        let mut body = Writer::default();
        body.text(name).text(below).word(4).word(pid.unsigned_abs());
        self.call("AttachProcessesToUnit", "ssau", &body)
            .map(drop)
            .with_context(|| format!("join {name}"))
    }

    /// Stops a unit, and waits until it has gone. It fails if there is none.
    pub fn stop(&mut self, name: &str) -> Result<()> {
        self.run_job("StopUnit", "ss", Writer::default().text(name).text("replace"))
            .with_context(|| format!("stop {name}"))
    }

    fn run_job(&mut self, method: &str, signature: &str, body: &Writer) -> Result<()> {
        let job = self.call(method, signature, body)?.text()?;
        // A private connection gets every signal without subscribing.
        loop {
            let mut message = self.receive()?;
            if message.kind == SIGNAL && message.member == "JobRemoved" {
                let (_number, path) = (message.body.word()?, message.body.text()?);
                let (_unit, result) = (message.body.text()?, message.body.text()?);
                if path == job {
                    ensure!(result == "done", "systemd's job ended as {result:?}");
                    return Ok(());
                }
            }
        }
    }

    fn call(&mut self, method: &str, signature: &str, body: &Writer) -> Result<Reader> {
        self.serial += 1;
        let mut message = Writer(vec![b'l', METHOD_CALL, 0, 1]);
        message.length(body.0.len()).word(self.serial).array(8, |fields| {
            fields.field(PATH, "o").text("/org/freedesktop/systemd1");
            fields.field(DESTINATION, "s").text("org.freedesktop.systemd1");
            fields.field(INTERFACE, "s").text("org.freedesktop.systemd1.Manager");
            fields.field(MEMBER, "s").text(method);
            fields.field(SIGNATURE, "g").signature(signature);
        });
        message.align(8).0.extend(&body.0);
        self.socket.get_mut().write_all(&message.0)?;
        loop {
            let mut reply = self.receive()?;
            match (reply.kind, reply.answers == self.serial) {
                (METHOD_RETURN, true) => return Ok(reply.body),
                (ERROR, true) => bail!("systemd refused: {}", reply.body.text()?),
                _ => {}
            }
        }
    }

    fn receive(&mut self) -> Result<Message> {
        let mut bytes = vec![0; 16];
        self.socket.read_exact(&mut bytes).context("read systemd's answer")?;
        ensure!(bytes[0] == b'l', "systemd's message is not little-endian");
        let mut reader = Reader { bytes, position: 4 };
        let (body, _serial, fields) =
            (reader.word()? as usize, reader.word()?, reader.word()? as usize);
        let (fields_end, body_start) = (16 + fields, (16 + fields).next_multiple_of(8));
        ensure!(body_start + body <= MAX_MESSAGE, "systemd's message is over {MAX_MESSAGE} bytes");
        reader.bytes.resize(body_start + body, 0);
        self.socket.read_exact(&mut reader.bytes[16..])?;

        let (mut member, mut answers) = (String::new(), 0);
        while reader.position < fields_end {
            // The field's code, then its one-letter signature between a length and a NUL.
            let &[code, _, kind, _] = reader.take(8, 4)? else { break };
            match (code, kind) {
                (MEMBER, _) => member = reader.text()?,
                (REPLY_SERIAL, _) => answers = reader.word()?,
                (_, b's' | b'o') => drop(reader.text()?),
                (_, b'g') => {
                    let length = reader.take(1, 1)?[0];
                    reader.take(1, usize::from(length) + 1)?;
                }
                _ => drop(reader.word()?),
            }
        }
        reader.position = body_start;
        Ok(Message { kind: reader.bytes[1], member, answers, body: reader })
    }
}

struct Message {
    kind: u8,
    member: String,
    answers: u32,
    body: Reader,
}

struct Reader {
    bytes: Vec<u8>,
    position: usize,
}

impl Reader {
    fn take(&mut self, alignment: usize, length: usize) -> Result<&[u8]> {
        let start = self.position.next_multiple_of(alignment);
        self.position = start + length;
        self.bytes.get(start..self.position).context("systemd's message is cut short")
    }

    fn word(&mut self) -> Result<u32> {
        Ok(u32::from_le_bytes(self.take(4, 4)?.try_into()?))
    }

    fn text(&mut self) -> Result<String> {
        let length = self.word()? as usize;
        Ok(String::from_utf8_lossy(&self.take(1, length + 1)?[..length]).into_owned())
    }
}

#[derive(Default)]
struct Writer(Vec<u8>);

impl Writer {
    fn align(&mut self, alignment: usize) -> &mut Self {
        self.0.resize(self.0.len().next_multiple_of(alignment), 0);
        self
    }

    fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend(bytes);
        self
    }

    fn word(&mut self, value: u32) -> &mut Self {
        self.align(4).raw(&value.to_le_bytes())
    }

    fn length(&mut self, length: usize) -> &mut Self {
        self.word(length.try_into().unwrap_or(u32::MAX))
    }

    fn text(&mut self, text: &str) -> &mut Self {
        self.length(text.len()).raw(text.as_bytes()).raw(&[0])
    }

    fn signature(&mut self, signature: &str) -> &mut Self {
        self.raw(&[signature.len().try_into().unwrap_or(u8::MAX)])
            .raw(signature.as_bytes())
            .raw(&[0])
    }

    fn field(&mut self, code: u8, signature: &str) -> &mut Self {
        self.align(8).raw(&[code]).signature(signature)
    }

    /// The length in front counts bytes, without the padding before the first item.
    fn array(&mut self, alignment: usize, items: impl FnOnce(&mut Self)) -> &mut Self {
        let length_end = self.word(0).0.len();
        let start = self.align(alignment).0.len();
        items(self);
        let length = u32::try_from(self.0.len() - start).unwrap_or(u32::MAX);
        self.0[length_end - 4..length_end].copy_from_slice(&length.to_le_bytes());
        self
    }

    fn properties(&mut self, properties: &[Property]) -> &mut Self {
        self.array(8, |writer| {
            for (name, value) in properties {
                writer.align(8).text(name).variant(value);
            }
        })
    }

    fn variant(&mut self, value: &Value) -> &mut Self {
        match value {
            Value::Bool(on) => self.signature("b").word((*on).into()),
            Value::Number(number) => self.signature("t").align(8).raw(&number.to_le_bytes()),
            Value::Text(text) => self.signature("s").text(text),
            Value::Bytes(bytes) => self.signature("ay").length(bytes.len()).raw(bytes),
            Value::Pids(pids) => self.signature("au").array(4, |writer| {
                for pid in pids {
                    writer.word(*pid);
                }
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slice_lies_under_each_of_its_prefixes() {
        assert_eq!(
            slice_path("a-b_c-d.slice").unwrap(),
            Path::new("/a.slice/a-b_c.slice/a-b_c-d.slice")
        );
        assert_eq!(slice_path("-.slice").unwrap(), Path::new("/"));
        for invalid in ["a", ".slice", "a--b.slice", "a-.slice", "../a.slice"] {
            assert!(slice_path(invalid).is_err(), "{invalid}");
        }
    }
}
