//! Exec and attach over SPDY.

use davit_stream::{Kind, Process, Size, Streams, client, limits};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::mpsc;

use crate::harness::*;

async fn run(url: &str, input: &[u8]) -> (Vec<u8>, Vec<u8>, Result<i32, String>) {
    let process = client::command(url, ALL).await.unwrap();
    let stdout = round_trip(process.stdout.unwrap(), process.stdin.unwrap(), input);
    tokio::join!(stdout, read_all(process.stderr.unwrap()), process.exit)
}

/// A session with the error stream 1, stdin 3, stdout 5 and stderr 7, all accepted.
async fn raw_session(url: &str, protocol: &str) -> TcpStream {
    let headers = ["error", "stdin", "stdout", "stderr"].map(|role| [("streamtype", role)]);
    let frames = open_streams(&headers.each_ref().map(|headers| &headers[..]));
    let (_, mut socket) = request(url, &spdy_upgrade(protocol), &frames).await;
    for _ in headers {
        assert_eq!(read_frame(&mut socket).await.0, SYN_REPLY);
    }
    socket
}

/// What `stream` carries from here to the end of the session.
async fn rest_of(stream: u32, socket: &mut TcpStream) -> Vec<u8> {
    let mut content = Vec::new();
    loop {
        match read_frame(socket).await {
            (GOAWAY, ..) => return content,
            (id, _, data) if id == stream => content.extend(data),
            _ => {}
        }
    }
}

#[tokio::test]
async fn output_continues_after_a_half_close_and_ends_with_the_exit_code() {
    let server = server().await;
    for code in [0, 1, 255] {
        let url = exec(&server, &format!("cat; echo out; echo err >&2; exit {code}"));
        assert_eq!(run(&url, b"in\n").await, (b"in\nout\n".into(), b"err\n".into(), Ok(code)));
    }
}

#[tokio::test]
async fn bulk_data_arrives_intact_in_both_directions() {
    let (server, input) = (server().await, pattern(BULK));
    let (stdout, _, exit) = run(&exec(&server, "cat"), &input).await;
    assert!(stdout == input);
    assert_eq!(exit, Ok(0));
}

#[tokio::test]
async fn attach_hides_the_exit_code() {
    let server = server().await;
    let url = server.command(ALL, |_| Box::pin(async { Ok(shell("exit 3")) }), Kind::Attach);
    let url = url.unwrap();
    assert!(url.contains("/attach/"));
    assert_eq!(run(&url, b"").await.2, Ok(0));
}

#[tokio::test]
async fn a_failure_to_start_or_to_wait_is_reported() {
    let server = server().await;
    let url = server.command(ALL, |_| Box::pin(async { Err("no \"sh\"".into()) }), Kind::Exec);
    assert_eq!(run(&url.unwrap(), b"").await.2, Err("no \"sh\"".into()));
    assert_eq!(run(&exec(&server, "kill -9 $$"), b"").await.2, Err("killed".into()));
}

#[tokio::test]
async fn output_that_breaks_off_is_no_success() {
    let (server, (listener, port)) = (server().await, listener().await);
    let output = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
    listener.accept().await.unwrap().0.set_zero_linger().unwrap();
    let url = offer(&server, ALL, Process { stdout: Some(Box::new(output)), ..shell("true") });
    assert!(run(&url, b"").await.2.unwrap_err().contains("cannot read the process's stdout"));
}

#[tokio::test]
async fn input_that_the_process_refuses_is_discarded() {
    let server = server().await;
    let (mut release, gate) = tokio::io::duplex(1);
    let url = offer(&server, ALL, Process { stderr: Some(Box::new(gate)), ..shell("exit 4") });
    let process = client::command(&url, ALL).await.unwrap();
    process.stdin.unwrap().write_all(&pattern(BULK)).await.unwrap();
    release.shutdown().await.unwrap();
    assert_eq!(process.exit.await, Ok(4));
}

#[tokio::test]
async fn output_that_nobody_asked_for_does_not_block_the_process() {
    let server = server().await;
    let streams = Streams { stdin: true, ..Streams::default() };
    let url = offer(&server, streams, shell("head -c 1000000 /dev/zero && exit 5"));
    assert_eq!(client::command(&url, streams).await.unwrap().exit.await, Ok(5));
}

#[tokio::test]
async fn every_size_reaches_the_terminal() {
    let server = server().await;
    let (seen, mut sizes) = mpsc::unbounded_channel();
    let start = move |first: Option<Size>| {
        first.inspect(|size| seen.send(*size).unwrap());
        let resize = Box::new(move |size| seen.send(size).unwrap());
        Box::pin(async { Ok(Process { resize: Some(resize), ..shell("cat") }) }) as _
    };
    let url = server.command(TERMINAL, start, Kind::Exec).unwrap();
    let process = client::command(&url, TERMINAL).await.unwrap();
    for size in [Size { width: 80, height: 24 }, Size { width: 132, height: 50 }] {
        process.resize.as_ref().unwrap()(size);
        assert_eq!(sizes.recv().await, Some(size));
    }
}

#[tokio::test]
async fn the_status_opens_before_the_command_has_even_started() {
    let server = server().await;
    let url = server.command(ALL, |_| Box::pin(std::future::pending()), Kind::Exec).unwrap();
    let mut socket = raw_session(&url, "v4.channel.k8s.io").await;
    assert_eq!(read_frame(&mut socket).await, (1, 0, b"{".into()));
}

#[tokio::test]
async fn a_server_that_dies_gives_the_client_an_error() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (urls, mut url) = mpsc::unbounded_channel();
    let (kill, killed) = tokio::sync::oneshot::channel::<()>();
    let thread = std::thread::spawn(move || {
        runtime.block_on(async {
            let server = server().await;
            urls.send(exec(&server, "echo started; exec cat")).unwrap();
            _ = killed.await;
        });
    });
    let mut process = client::command(&url.recv().await.unwrap(), ALL).await.unwrap();
    process.stdout.as_mut().unwrap().read_u8().await.unwrap();
    drop(kill);
    thread.join().unwrap();
    assert!(process.exit.await.unwrap_err().contains("cut"));
}

#[tokio::test]
async fn old_versions_get_plain_text() {
    let server = server().await;
    for protocol in ["v3.channel.k8s.io", "v2.channel.k8s.io", "channel.k8s.io", ""] {
        for (script, text) in [("true", ""), ("exit 2", "command terminated with exit code 2")] {
            let mut socket = raw_session(&exec(&server, script), protocol).await;
            assert_eq!(rest_of(1, &mut socket).await, text.as_bytes());
        }
    }
}

#[tokio::test]
async fn a_slow_reader_that_pings_after_the_exit_loses_nothing() {
    let server = server().await;
    let (url, released) = watched_exec(&server, "head -c 200000 /dev/zero");
    let mut socket = raw_session(&url, "v4.channel.k8s.io").await;
    released.await;
    for _ in 0..3 {
        skip(limits::LINGER).await;
        socket.write_all(&[0x80, 3, 0, 6, 0, 0, 0, 4, 0, 0, 0, 1]).await.unwrap();
    }
    assert_eq!(rest_of(5, &mut socket).await.len(), 200_000);
}

#[tokio::test]
async fn pings_are_echoed_and_surplus_streams_refused() {
    let server = server().await;
    let roles = ["error", "error", "nonsense"].map(|role| [("streamtype", role)]);
    let mut frames = open_streams(&roles.each_ref().map(|headers| &headers[..]));
    frames.extend([0x80, 3, 0, 6, 0, 0, 0, 4, 0, 0, 0, 9]);
    let (_, mut socket) = request(&exec(&server, "cat"), &spdy_upgrade(""), &frames).await;
    for (kind, id) in [(SYN_REPLY, 1), (RST_STREAM, 3), (RST_STREAM, 5), (PING, 9)] {
        let (first, _, body) = read_frame(&mut socket).await;
        assert_eq!((first, body[3]), (kind, id));
    }
}

#[tokio::test]
async fn a_client_that_leaves_releases_the_process() {
    let server = server().await;
    for script in ["echo; exec sleep 1000", "exec yes"] {
        let (url, released) = watched_exec(&server, script);
        let mut process = client::command(&url, ALL).await.unwrap();
        process.stdout.as_mut().unwrap().read_u8().await.unwrap();
        drop(process);
        released.await;
    }
}

#[tokio::test]
async fn a_client_that_leaves_behind_unread_input_is_noticed() {
    let server = server().await;
    let (url, released) = watched_exec(&server, "exec sleep 1000");
    let mut socket = raw_session(&url, "v4.channel.k8s.io").await;
    let (mut reader, mut writer) = socket.split();
    let frame = [&[0, 0, 0, 3, 0, 0xff, 0xff, 0xff][..], &vec![0; 0xff_ffff]].concat();
    // A probe shows that the server has stopped reading. With nothing left unread here, closing
    // sends no reset, only a FIN that cannot get through.
    tokio::select! {
        () = async { loop { writer.write_all(&frame).await.unwrap() } } => {}
        () = async { while read_frame(&mut reader).await.0 != SETTINGS {} } => {}
    }
    drop(socket);
    released.await;
}

#[tokio::test]
async fn a_bad_frame_or_a_stalled_client_harms_no_other_session() {
    let server = server().await;
    let bystander = client::command(&exec(&server, "cat"), ALL).await.unwrap();
    let _stalled = raw_session(&exec(&server, "exec yes"), "v4.channel.k8s.io").await;
    let oversized = [0x80, 3, 0, 1, 0, 0xff, 0xff, 0xff];
    let wrong_version = [0x80, 2, 0, 6, 0, 0, 0, 0];
    for frame in [oversized, wrong_version, [0; 8]] {
        let (url, released) = watched_exec(&server, "cat");
        let mut socket = raw_session(&url, "v4.channel.k8s.io").await;
        assert_eq!(read_frame(&mut socket).await.2, b"{");
        socket.write_all(&frame).await.unwrap();
        released.await;
        assert_eq!(read_all(socket).await, b"");
    }
    assert_eq!(round_trip(bystander.stdout.unwrap(), bystander.stdin.unwrap(), b"hi").await, b"hi");
    assert_eq!(bystander.exit.await, Ok(0));
}

#[tokio::test]
async fn a_client_that_opens_too_few_streams_is_dropped() {
    let server = server().await;
    let frames = open_streams(&[&[("streamtype", "error")]]);
    let (_, mut socket) = request(&exec(&server, "cat"), &spdy_upgrade(""), &frames).await;
    read_frame(&mut socket).await;
    skip(limits::SETUP).await;
    assert_eq!(read_all(socket).await, b"");
}

#[tokio::test]
async fn only_an_idle_session_times_out() {
    let server = server().await;
    let mut process = client::command(&exec(&server, "cat"), ALL).await.unwrap();
    for _ in 0..4 {
        process.stdin.as_mut().unwrap().write_u8(7).await.unwrap();
        assert_eq!(process.stdout.as_mut().unwrap().read_u8().await.unwrap(), 7);
        skip(limits::IDLE / 2).await;
    }
    let (url, released) = watched_exec(&server, "cat");
    let mut socket = raw_session(&url, "v4.channel.k8s.io").await;
    read_frame(&mut socket).await;
    skip(limits::IDLE).await;
    released.await;
    assert_eq!(read_all(socket).await, b"");
}
