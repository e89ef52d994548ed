//! A container as a systemd service. The tests stand in for systemd.

use std::os::unix::net::UnixDatagram;

use davit_tests::bundle::bundle_story;
use davit_tests::process::Service;

use crate::prelude::*;

#[test]
fn descriptors_that_systemd_passes_come_before_the_preserved_ones() {
    bundle_story(async |bundle| {
        bundle.set_script("echo $LISTEN_FDS $LISTEN_PID; cat <&3; cat <&4");
        let run = |pid: &str, preserved: u32| {
            let line =
                format!("LISTEN_FDS=1 LISTEN_PID={pid} exec $OCI run --preserve-fds {preserved}");
            bundle.shell(&format!("echo a >a; echo b >b; {line} box 3<a 4<b"))
        };
        assert_eq!(run("$$", 1), "1 1\na\nb\n");
        assert_eq!(run("999999", 2), "\na\nb\n", "they were meant for another process");
    });
}

#[test]
fn a_containers_readiness_reaches_systemd_with_the_pid_to_watch() {
    bundle_story(async |bundle| {
        let path = scratch().join("systemd");
        let systemd = UnixDatagram::bind(&path).unwrap();
        systemd.set_read_timeout(Some(davit_tests::PATIENCE)).unwrap();
        let hear = || {
            let mut message = [0; 64];
            let length = systemd.recv(&mut message).unwrap();
            String::from_utf8_lossy(&message[..length]).into_owned()
        };
        bundle.config["process"]["user"] = json!({"uid": 1000, "gid": 1000});
        bundle.set_script("probe notify MAINPID=1; probe notify READY=1; exec sleep 1000000");
        let call = |args: &[&str]| Service::start(bundle.command(args).env("NOTIFY_SOCKET", &path));
        for args in [&["run", "-d", "box"][..], &["start", "box"], &["run", "box"]] {
            if args[0] == "start" {
                assert!(call(&["create", "box"]).0.wait().unwrap().success());
            }
            let (mut runtime, stays) = (call(args), args == ["run", "box"]);
            let heard = [hear(), hear(), hear()];
            let main = if stays { json!(runtime.pid()) } else { bundle.state()["pid"].clone() };
            assert_eq!(heard, ["READY=1\n", &format!("MAINPID={main}\n"), "BARRIER=1"]);
            if stays {
                bundle.call(&["kill", "box", "KILL"]).ok();
            }
            assert_eq!(runtime.0.wait().unwrap().code(), Some(if stays { 137 } else { 0 }));
            bundle.call(&["delete", "--force", "box"]).ok();
        }
    });
}
