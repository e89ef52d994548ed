//! What the daemon takes for the registry. It passes requests on to docker-registry, but can hold
//! back, refuse or spoil the content of one layer, and can ask for tokens.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Condvar, LazyLock, Mutex, MutexGuard};

use davit_tests::registry::ADDRESS as REGISTRY;

use crate::signatures::server::{Request, read, response};

pub const ADDRESS: &str = "127.0.0.1:5001";
/// The fetcher's ranges start at multiples of this, and an index does not.
const BLOCK: u64 = 256 << 10;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Flow {
    #[default]
    Open,
    Held,
    Refused(u16),
    Spoilt,
}

#[derive(Default)]
pub struct Valve {
    /// The digest of the layer that `flow` is about.
    pub layer: String,
    flow: Flow,
    /// How many of its ranges have not been let through as they are.
    pub hindered: usize,
    /// If set, it is the only one that gets a token.
    pub password: Option<&'static str>,
    /// The only token that counts. Adding to it makes all earlier ones expire.
    pub token: u32,
    pub blob_requests: usize,
}

static CHANGED: Condvar = Condvar::new();

/// Each test is a process, and so has one of its own.
pub fn valve() -> MutexGuard<'static, Valve> {
    static VALVE: LazyLock<Mutex<Valve>> = LazyLock::new(Mutex::default);
    VALVE.lock().unwrap()
}

pub fn turn(flow: Flow) {
    valve().flow = flow;
    CHANGED.notify_all();
}

pub fn start() {
    let listener = TcpListener::bind(ADDRESS).unwrap();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            std::thread::spawn(move || read(&stream).map(|it| stream.write_all(&answer(&it))));
        }
    });
}

fn answer(request: &Request) -> Vec<u8> {
    let header = |name| request.headers.get(name).map_or("", String::as_str);
    let start = header("range").trim_start_matches("bytes=").split('-').next().unwrap();
    let mut valve = valve();
    let is_content =
        start.parse().unwrap_or(0) % BLOCK == 0 && request.target.contains(&valve.layer);
    valve.blob_requests += usize::from(request.target.contains("/blobs/"));
    valve.hindered += usize::from(is_content && valve.flow != Flow::Open);
    let valve = CHANGED.wait_while(valve, |valve| is_content && valve.flow == Flow::Held).unwrap();

    match (valve.password, request.target.starts_with("/token")) {
        (Some(password), true) if String::from_utf8_lossy(&request.body).contains(password) => {
            return response(200, &[], &format!(r#"{{"access_token": "t{}"}}"#, valve.token));
        }
        (_, true) => return response(401, &[], ""),
        (Some(_), _) if header("authorization") != format!("Bearer t{}", valve.token) => {
            return response(
                401,
                &[&format!(r#"WWW-Authenticate: Bearer realm="http://{ADDRESS}/token""#)],
                "",
            );
        }
        _ => {}
    }
    let flow = if is_content { valve.flow } else { Flow::Open };
    drop(valve);
    if let Flow::Refused(status) = flow {
        return response(status, &[], "");
    }
    let (mut registry, mut reply) = (TcpStream::connect(REGISTRY).unwrap(), Vec::new());
    let (accept, range) = (header("accept"), header("range"));
    write!(
        registry,
        "{} {} HTTP/1.0\r\nAccept: {accept}\r\nRange: {range}\r\n\r\n",
        request.method, request.target
    )
    .unwrap();
    registry.read_to_end(&mut reply).unwrap();
    if flow == Flow::Spoilt {
        reply.iter_mut().skip(5000).step_by(5000).for_each(|byte| *byte ^= 1);
    }
    reply
}
