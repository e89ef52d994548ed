//! A log that is slow, or takes nothing at all.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::time::Duration;

use super::hangs::{hung_mount_of, unmount};
use crate::prelude::*;

/// The length of a record that holds one of the probe's lines.
const RECORD: u64 = 140;

/// Where the container of this name in the pod `web` logs.
fn log_of(name: &str) -> PathBuf {
    std::fs::create_dir_all(scratch().join("logs/web")).unwrap();
    scratch().join(format!("logs/web/{name}.log"))
}

fn make_fifo(path: &Path) {
    shell(&format!("mkfifo {}", path.display()));
}

/// A container that puts so many lines in a pipe of 1 MiB, touches `/written`, and goes on with `then`.
async fn flooder(node: &Node, name: &str, lines: u64, then: &str) -> cri::ContainerConfig {
    let probe = node.provide("probe", &Image::busybox().layer(Layer::default().probe())).await;
    let grow = format!("probe syscall {} 3 {} 1048576", libc::SYS_fcntl, libc::F_SETPIPE_SZ);
    let script = format!("{grow} 3>&1 >/dev/null; probe lines {lines}; touch /written; {then}");
    container(name, &script).with(|config| config.image = Some(image(&probe)))
}

async fn dropped(node: &Node, id: &str) -> u64 {
    node.details(id).await["droppedLogBytes"].as_u64().unwrap_or(0)
}

/// Another container of the pod starts, logs, is probed and stops.
async fn assert_sibling_works(node: &Node, pod: &str) {
    let id = node.launch(pod, container("sibling", "echo up; exec sleep 1000000")).await;
    node.wait_for_log(&id, "up").await;
    assert_eq!(node.sh(&id, "echo alive").await, "alive\n");
    node.try_stop(&id, 0).await.unwrap();
}

async fn until_only_one_thread_is_left(shim: i32) {
    let threads = || std::fs::read_dir(format!("/proc/{shim}/task")).unwrap().count();
    until("the logs' threads to end", async || threads() == 1).await;
}

#[test]
fn a_slow_log_gets_every_line_that_an_exit_leaves_in_the_pipe() {
    story(async |node| {
        let path = log_of("app");
        make_fifo(&path);
        // At about 300 kB/s.
        let reader = std::thread::spawn(move || {
            let (log, mut read) = (File::open(path).unwrap(), String::new());
            while (&log).take(3000).read_to_string(&mut read).unwrap() > 0 {
                std::thread::sleep(Duration::from_millis(10));
            }
            read
        });
        let config = flooder(node, "app", 10_000, "echo fatal; exit 3").await;
        let id = node.launch(&node.run_pod(host_pod("web")).await, config).await;
        assert_eq!(node.exit_of(&id).await.exit_code, 3);
        let read = reader.join().unwrap();
        assert_eq!((read.lines().count(), dropped(node, &id).await), (10_001, 0));
        assert!(read.ends_with("stdout F fatal\n"));
    });
}

#[test]
fn a_log_that_nobody_reads_holds_up_no_probe_or_stop_and_its_loss_is_counted() {
    story(async |node| {
        make_fifo(&log_of("app"));
        let mut options = File::options();
        let mut log =
            options.read(true).custom_flags(libc::O_NONBLOCK).open(log_of("app")).unwrap();
        let pod = node.run_pod(host_pod("web")).await;
        let id = node.launch(&pod, flooder(node, "app", 9000, "exec sleep 1000000").await).await;
        node.sh(&id, "until [ -e /written ]; do sleep 0.01; done").await;
        assert_sibling_works(node, &pod).await;

        let shim = process::find(node.pid(&id).await).unwrap().parent;
        node.try_stop(&id, 0).await.unwrap();
        assert_eq!(node.status(&id).await.exit_code, 137);
        until_only_one_thread_is_left(shim).await;
        let whole_records = log.read_to_end(&mut Vec::new()).unwrap() as u64 / RECORD;
        assert_eq!(dropped(node, &id).await, (9000 - whole_records) * RECORD);
        assert!(node::daemon_log().contains("app.log was too slow for the last"));
    });
}

#[test]
fn a_log_that_does_not_open_holds_up_nothing_else() {
    story(async |node| {
        let pod = node.run_pod(host_pod("web")).await;
        let script = "until [ -e /go ]; do sleep 0.01; done; echo later";
        let rotated = node.launch(&pod, container("rotated", script)).await;
        let shim = process::find(node.pid(&rotated).await).unwrap().parent;
        let (path, old) = (log_of("rotated"), log_of("old"));
        std::fs::rename(&path, &old).unwrap();
        [path, log_of("app")].iter().for_each(|path| make_fifo(path));
        let id = node.try_create(&pod, sleeper("app")).await.unwrap();

        let mut runtime = node.runtime();
        let request = cri::ReopenContainerLogRequest { container_id: rotated.clone() };
        let (started, ()) = tokio::join!(node.try_start(&id), async {
            let (reopened, ()) = tokio::join!(
                runtime.reopen_container_log(request),
                assert_sibling_works(node, &pod)
            );
            assert_refused(reopened, Code::Unknown, "rotated.log has not answered");
            node.try_stop(&id, 0).await.unwrap();
        });
        assert_refused(started, Code::Unknown, "stopped while it was starting");

        node.try_exec(&rotated, &["touch", "/go"], 0).await.unwrap();
        node.exit_of(&rotated).await;
        assert_eq!(davit_tests::client::read_log(&old), b"later\n");
        until_only_one_thread_is_left(shim).await;
    });
}

/// Plays a FUSE server up to the first open of its one file, and then answers nothing more.
fn serve_until_opened(mut device: &File) {
    const GETATTR: u32 = 3;
    const OPEN: u32 = 14;
    const INIT: u32 = 26;
    let mut request = vec![0; 1 << 20];
    loop {
        assert!(device.read(&mut request).unwrap() >= 16);
        let operation = u32::from_ne_bytes(request[4..8].try_into().unwrap());
        let (error, body) = match operation {
            INIT => (0, vec![7, 31, 0, 0, 0, 4096]),
            GETATTR => (0, [&[0; 19][..], &[0o100640, 1], &[0; 5]].concat()),
            OPEN => (0, vec![0; 4]),
            _ => (-libc::ENOSYS, Vec::new()),
        };
        let length = u32::try_from(16 + 4 * body.len()).unwrap();
        let mut reply = [&length.to_ne_bytes(), &error.to_ne_bytes(), &request[8..16]].concat();
        reply.extend(body.into_iter().flat_map(u32::to_ne_bytes));
        device.write_all(&reply).unwrap();
        if operation == OPEN {
            return;
        }
    }
}

/// On such a file system even closing a copy of the log's descriptor hangs.
#[test]
fn a_log_on_a_file_system_that_hangs_holds_up_no_probe_or_stop() {
    story(async |node| {
        let path = log_of("app");
        File::create(&path).unwrap();
        let device = hung_mount_of(&path);
        let server = std::thread::spawn(move || {
            serve_until_opened(&device);
            device
        });
        let pod = node.run_pod(host_pod("web")).await;
        let id = node.launch(&pod, flooder(node, "app", 9000, "exec sleep 1000000").await).await;
        let device = server.join().unwrap();
        node.sh(&id, "until [ -e /written ]; do sleep 0.01; done").await;
        assert_sibling_works(node, &pod).await;
        node.try_stop(&id, 0).await.unwrap();
        assert_eq!(dropped(node, &id).await, 9000 * RECORD);
        drop(device);
        unmount(&path);
    });
}
