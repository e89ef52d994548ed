//! `run --hold`, by which the shim stops a start between `create` and `start`.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use davit_tests::bundle::{Bundle, bundle_story};

use crate::prelude::*;

/// A `run` whose container has been created.
struct Held {
    run: process::Service,
    socket: UnixStream,
    pid: i32,
}

impl Held {
    /// Each hook and the program add their name to the file `seen`.
    fn new(bundle: &mut Bundle) -> Self {
        let seen = bundle.dir.join("seen");
        std::fs::write(&seen, "").unwrap();
        bundle.bind(&seen, "/seen", &["bind"]);
        for stage in ["createRuntime", "createContainer", "startContainer", "poststop"] {
            let file = if stage == "startContainer" { "/seen".as_ref() } else { seen.as_path() };
            let script = format!("test ! -S /proc/self/fd/3 && echo {stage} >>{}", file.display());
            bundle.config["hooks"][stage] =
                json!([{"path": "/bin/sh", "args": ["sh", "-c", script]}]);
        }
        bundle.save();
        let (socket, theirs) = UnixStream::pair().unwrap();
        let line = "exec $0 --root /run/oci run -d --hold 3 box 3<&0 </dev/null >shown 2>&1";
        let mut shell = std::process::Command::new("sh");
        shell.args(["-c", line]).arg(&bundle.runtime).current_dir(&bundle.dir);
        let run = process::Service(shell.stdin(OwnedFd::from(theirs)).spawn().unwrap());
        drop(shell);
        let mut pid = String::new();
        BufReader::new(&socket).read_line(&mut pid).unwrap();
        Self { run, socket, pid: pid.trim().parse().unwrap() }
    }

    /// Returns whether `run` then succeeds.
    fn answer(mut self, bytes: &[u8]) -> bool {
        self.socket.write_all(bytes).unwrap();
        drop(self.socket);
        self.run.0.wait().unwrap().success()
    }
}

const PROGRAM: &str = "echo program >>/seen; exec sleep 1000";

#[test]
fn a_held_container_is_created_and_runs_once_it_is_let_go() {
    bundle_story(async |bundle| {
        bundle.set_script(PROGRAM);
        let held = Held::new(bundle);
        let state = bundle.state();
        assert_eq!((&state["status"], &state["pid"]), (&json!("created"), &json!(held.pid)));
        assert_eq!(bundle.shell("xargs <seen"), "createRuntime createContainer\n");

        assert!(held.answer(b"."));
        assert_eq!(bundle.state()["status"], "running");
        let all = "createRuntime createContainer startContainer program\n";
        until("the program", async || bundle.shell("xargs <seen") == all).await;
    });
}

#[test]
fn a_hold_that_is_given_up_runs_nothing_and_leaves_nothing() {
    bundle_story(async |bundle| {
        bundle.set_script(PROGRAM);
        let held = Held::new(bundle);
        let process = format!("/proc/{}", held.pid);
        assert!(!held.answer(b""));
        assert!(bundle.shell("cat shown").contains("gave up the start"));
        assert_eq!(bundle.shell("xargs <seen"), "createRuntime createContainer poststop\n");
        assert!(!std::fs::exists(process).unwrap());
        assert_eq!(shell("ls /run/oci; find /sys/fs/cgroup -name box"), "");
    });
}

#[test]
fn a_process_that_is_killed_while_it_is_held_is_a_failed_start() {
    bundle_story(async |bundle| {
        bundle.set_script(PROGRAM);
        let held = Held::new(bundle);
        shell(&format!("kill -9 {}", held.pid));
        assert!(!held.answer(b"."));
        assert!(bundle.shell("cat shown").contains("was killed"));
        assert_eq!(shell("ls /run/oci"), "");
    });
}

#[test]
fn a_program_that_cannot_run_fails_the_start_after_the_hold() {
    bundle_story(async |bundle| {
        bundle.shell("echo '#!/no/shell' >rootfs/program; chmod +x rootfs/program");
        bundle.config["process"]["args"] = json!(["/program"]);
        assert!(!Held::new(bundle).answer(b"."));
        assert!(bundle.shell("cat shown").contains("\"/no/shell\" is missing"));
        assert_eq!(shell("ls /run/oci"), "");
    });
}

#[test]
fn a_hold_needs_its_descriptor() {
    bundle_story(async |bundle| {
        bundle.call(&["run", "--hold", "9", "box"]).fails_with("descriptor 9 was not inherited");
    });
}
