//! A server whose commands are shell scripts and whose pod is this machine's loopback.

use std::net::Ipv4Addr;
use std::process::Stdio;

use davit_stream::{Kind, Process, Server, Streams};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::oneshot;

pub const ALL: Streams = Streams { stdin: true, stdout: true, stderr: true, tty: false };
pub const TERMINAL: Streams = Streams { stderr: false, tty: true, ..ALL };

/// More than all the queues and socket buffers on the way can hold.
pub const BULK: usize = 48 << 20;

pub async fn server() -> Server {
    Server::bind((Ipv4Addr::LOCALHOST, 0).into()).await.unwrap()
}

pub fn shell(script: &str) -> Process {
    let mut child = tokio::process::Command::new("sh")
        .args(["-c", script])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .unwrap();
    Process {
        stdin: Some(Box::new(child.stdin.take().unwrap())),
        stdout: Some(Box::new(child.stdout.take().unwrap())),
        stderr: Some(Box::new(child.stderr.take().unwrap())),
        resize: None,
        exit: Box::pin(async move { child.wait().await.unwrap().code().ok_or("killed".into()) }),
    }
}

pub fn offer(server: &Server, streams: Streams, process: Process) -> String {
    server.command(streams, |_| Box::pin(async { Ok(process) }), Kind::Exec).unwrap()
}

pub fn exec(server: &Server, script: &str) -> String {
    offer(server, ALL, shell(script))
}

/// Also returns a future that completes when the server lets go of the process.
pub fn watched_exec(server: &Server, script: &str) -> (String, impl Future<Output = ()> + use<>) {
    let (held, released) = oneshot::channel::<()>();
    let mut process = shell(script);
    process.exit = Box::pin(async move {
        let _held = held;
        process.exit.await
    });
    (offer(server, ALL, process), async { _ = released.await })
}

pub fn forward(server: &Server, ports: &[u16]) -> String {
    let dial = |port| Box::pin(TcpStream::connect((Ipv4Addr::LOCALHOST, port))) as _;
    server.port_forward(ports.to_vec(), dial).unwrap()
}

pub async fn listener() -> (TcpListener, u16) {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, port)
}

/// A port that refuses connections for as long as the socket is kept.
pub fn closed_port() -> (TcpSocket, u16) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
    let port = socket.local_addr().unwrap().port();
    (socket, port)
}

/// The port of a service that echoes each connection up to its half-close.
pub async fn echo() -> u16 {
    let (listener, port) = listener().await;
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let (mut reader, mut writer) = socket.into_split();
            tokio::spawn(async move { tokio::io::copy(&mut reader, &mut writer).await });
        }
    });
    port
}

/// Bytes whose period fits no buffer, so that a lost or repeated chunk shows.
pub fn pattern(length: usize) -> Vec<u8> {
    let mut bytes = (0..251).collect::<Vec<u8>>().repeat(length / 251 + 1);
    bytes.truncate(length);
    bytes
}

pub async fn read_all(mut reader: impl AsyncRead + Unpin) -> Vec<u8> {
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes).await.unwrap();
    bytes
}

/// Sends `input` and a half-close, and returns all that comes back.
pub async fn round_trip(
    reader: impl AsyncRead + Unpin,
    mut writer: impl AsyncWrite + Unpin,
    input: &[u8],
) -> Vec<u8> {
    let send = async {
        writer.write_all(input).await.unwrap();
        writer.shutdown().await.unwrap();
    };
    tokio::join!(read_all(reader), send).0
}

/// Connects to the server of `url`, and returns the URL's path too.
pub async fn dial(url: &str) -> (TcpStream, &str) {
    let rest = url.strip_prefix("http://").unwrap();
    let (address, path) = rest.split_at(rest.find('/').unwrap());
    (TcpStream::connect(address).await.unwrap(), path)
}

/// Sends a request with `headers` and, in the same write, `body`. Returns the response's head.
pub async fn request(url: &str, headers: &str, body: &[u8]) -> (String, TcpStream) {
    let (mut socket, path) = dial(url).await;
    let head = format!("POST {path} HTTP/1.1\r\nHost: test\r\n{headers}\r\n");
    socket.write_all(&[head.as_bytes(), body].concat()).await.unwrap();
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        head.push(socket.read_u8().await.unwrap().into());
    }
    (head, socket)
}

pub fn spdy_upgrade(protocols: &str) -> String {
    format!(
        "Connection: Upgrade\r\nUpgrade: SPDY/3.1\r\nX-Stream-Protocol-Version: {protocols}\r\n"
    )
}

/// SPDY frames that open streams 1, 3, 5 and so on with these headers, built without the crate's
/// encoder: the zlib stream is all stored blocks.
pub fn open_streams(streams: &[&[(&str, &str)]]) -> Vec<u8> {
    let word = |n: usize| u32::try_from(n).unwrap().to_be_bytes();
    let mut frames = Vec::new();
    for (index, headers) in streams.iter().enumerate() {
        let mut block = word(headers.len()).to_vec();
        for field in headers.iter().flat_map(|(name, value)| [name, value]) {
            block.extend(word(field.len()).iter().chain(field.as_bytes()));
        }
        let zlib: &[u8] = if index == 0 { &[0x78, 0x01, 0] } else { &[0] };
        let length = u16::try_from(block.len()).unwrap();
        let stored = [zlib, &length.to_le_bytes(), &(!length).to_le_bytes(), &block].concat();
        let body = [&word(2 * index + 1)[..], &[0; 6], &stored].concat();
        frames.extend([&[0x80, 3, 0, 1], &word(body.len()), &body[..]].concat());
    }
    frames
}

/// The first word, the flags and the body of the next SPDY frame.
pub async fn read_frame(socket: &mut (impl AsyncRead + Unpin)) -> (u32, u8, Vec<u8>) {
    let (first, second) = (socket.read_u32().await.unwrap(), socket.read_u32().await.unwrap());
    let mut body = vec![0; second as usize & 0xff_ffff];
    socket.read_exact(&mut body).await.unwrap();
    (first, second.to_be_bytes()[0], body)
}

pub const SYN_REPLY: u32 = 0x8003_0002;
pub const RST_STREAM: u32 = 0x8003_0003;
pub const SETTINGS: u32 = 0x8003_0004;
pub const PING: u32 = 0x8003_0006;
pub const GOAWAY: u32 = 0x8003_0007;

/// Moves the clock on without waiting.
pub async fn skip(time: std::time::Duration) {
    tokio::time::pause();
    tokio::time::advance(time).await;
    tokio::time::resume();
}
