//! A registry on loopback that serves a fixture, except where a test's script says otherwise.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::Duration;

use tokio::sync::watch;

use super::Fixture;

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    /// The path and the query.
    pub target: String,
    headers: HashMap<String, String>,
    pub body: String,
    /// How many earlier requests had the same method and target.
    pub repeat: usize,
}

impl Request {
    /// Empty if it is absent.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", String::as_str)
    }

    pub fn is_for(&self, part: &str) -> bool {
        self.target.contains(part)
    }
}

pub struct Reply {
    status: u16,
    headers: Vec<(&'static str, String)>,
    pub body: Vec<u8>,
    /// What happens in place of the rest of the body, after so many bytes.
    trouble: Option<(usize, Trouble)>,
}

pub enum Trouble {
    Cut,
    /// Nothing more is sent until the client hangs up.
    Stall,
    /// A byte at a time.
    Trickle,
    /// The rest is sent once the gate is open.
    Wait(Gate),
}

#[derive(Clone, Default)]
pub struct Gate(Arc<std::sync::OnceLock<()>>);

impl Gate {
    pub fn open(&self) {
        self.0.get_or_init(|| ());
    }
}

impl Reply {
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { status, headers: Vec::new(), body: body.into(), trouble: None }
    }

    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }

    pub fn after(self, bytes: usize, trouble: Trouble) -> Self {
        Self { trouble: Some((bytes, trouble)), ..self }
    }

    fn send(self, mut stream: &TcpStream, is_head: bool) -> io::Result<()> {
        let headers: String = self.headers.iter().map(|(k, v)| format!("{k}: {v}\r\n")).collect();
        let (status, length) = (self.status, self.body.len());
        let head = format!("HTTP/1.1 {status} X\r\n{headers}Content-Length: {length}\r\n");
        stream.write_all(format!("{head}Connection: close\r\n\r\n").as_bytes())?;
        let body = if is_head { &[] } else { &self.body[..] };
        let Some((at, trouble)) = self.trouble else { return stream.write_all(body) };
        let (first, rest) = body.split_at(at.min(body.len()));
        stream.write_all(first)?;
        match trouble {
            Trouble::Cut => Ok(()),
            Trouble::Stall => stream.read(&mut [0]).map(drop),
            Trouble::Trickle => rest.chunks(1).try_for_each(|byte| {
                thread::sleep(Duration::from_millis(20));
                stream.write_all(byte)
            }),
            Trouble::Wait(gate) => {
                gate.0.wait();
                stream.write_all(rest)
            }
        }
    }
}

/// Gets each request with the reply that an ordinary registry would give.
type Script = Arc<dyn Fn(&Request, Reply) -> Reply + Send + Sync>;

struct State {
    fixture: Mutex<Fixture>,
    script: Mutex<Script>,
    log: watch::Sender<Vec<Request>>,
}

pub struct Scripted {
    /// `127.0.0.1:PORT`.
    pub host: String,
    state: Option<Arc<State>>,
}

impl Scripted {
    pub fn serving(fixture: &Fixture) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let host = listener.local_addr().unwrap().to_string();
        let state = Arc::new(State {
            fixture: Mutex::new(fixture.clone()),
            script: Mutex::new(Arc::new(|_, reply| reply)),
            log: watch::Sender::default(),
        });
        let weak = Arc::downgrade(&state);
        thread::spawn(move || {
            let connections = listener.incoming().map_while(Result::ok);
            for (stream, state) in
                connections.map_while(|stream| Some((stream, Weak::upgrade(&weak)?)))
            {
                thread::spawn(move || state.serve(&stream));
            }
        });
        Self { host, state: Some(state) }
    }

    fn state(&self) -> &State {
        self.state.as_ref().unwrap()
    }

    pub fn script(self, script: impl Fn(&Request, Reply) -> Reply + Send + Sync + 'static) -> Self {
        *self.state().script.lock().unwrap() = Arc::new(script);
        self
    }

    /// Moves every tag to another image.
    pub fn replace(&self, fixture: &Fixture) {
        *self.state().fixture.lock().unwrap() = fixture.clone();
    }

    pub fn name(&self) -> String {
        format!("{}/team/app:v1", self.host)
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.host)
    }

    /// The requests so far whose target holds `part`.
    pub fn requests(&self, part: &str) -> Vec<Request> {
        self.state().log.borrow().iter().filter(|request| request.is_for(part)).cloned().collect()
    }

    pub async fn has_seen(&self, count: usize, part: &str) {
        let seen = |log: &Vec<Request>| log.iter().filter(|one| one.is_for(part)).count() >= count;
        self.state().log.subscribe().wait_for(seen).await.unwrap();
    }
}

impl Drop for Scripted {
    fn drop(&mut self) {
        self.state = None;
        TcpStream::connect(&self.host).ok();
    }
}

impl State {
    fn serve(&self, stream: &TcpStream) -> io::Result<()> {
        stream.set_nodelay(true)?;
        let Some(mut request) = read_request(stream) else { return Ok(()) };
        self.log.send_modify(|log| {
            let is_same =
                |one: &&Request| (&one.method, &one.target) == (&request.method, &request.target);
            request.repeat = log.iter().filter(is_same).count();
            log.push(request.clone());
        });
        let script = self.script.lock().unwrap().clone();
        script(&request, self.ordinary(&request)).send(stream, request.method == "HEAD")
    }

    fn ordinary(&self, request: &Request) -> Reply {
        let fixture = self.fixture.lock().unwrap();
        let name = request.target.split('?').next().unwrap().rsplit('/').next().unwrap();
        let is_tag = request.is_for("/manifests/") && !name.contains(':');
        let digest = if is_tag { fixture.digest() } else { name };
        let Some(blob) = fixture.blobs.get(digest) else { return Reply::new(404, "") };
        let range = request.header("range").strip_prefix("bytes=");
        let range = range.map(|range| range.split_once('-').unwrap());
        let last = |text: &str| text.parse().unwrap_or(blob.len() - 1);
        match range.map(|(start, end)| (start.parse::<usize>().unwrap(), last(end))) {
            None if digest == fixture.digest() => Reply::new(200, &blob[..])
                .with("Docker-Content-Digest", digest)
                .with("Content-Type", fixture.top["mediaType"].as_str().unwrap()),
            None => Reply::new(200, &blob[..]).with("Docker-Content-Digest", digest),
            Some((start, end)) => Reply::new(206, &blob[start..=end])
                .with("Content-Range", format!("bytes {start}-{end}/{}", blob.len())),
        }
    }
}

fn read_request(stream: &TcpStream) -> Option<Request> {
    let mut reader = BufReader::new(stream);
    reader.fill_buf().ok()?.first().filter(|byte| byte.is_ascii_uppercase())?;
    let mut lines =
        reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let first = lines.next()?;
    let (method, rest) = first.split_once(' ')?;
    let header =
        |line: String| line.split_once(": ").map(|(k, v)| (k.to_lowercase(), v.to_owned()));
    let headers: HashMap<_, _> = lines.filter_map(header).collect();
    let length = headers.get("content-length").map_or(0, |length| length.parse().unwrap());
    let body = io::read_to_string(reader.take(length)).ok()?;
    Some(Request {
        method: method.into(),
        target: rest.split(' ').next()?.into(),
        headers,
        body,
        repeat: 0,
    })
}
