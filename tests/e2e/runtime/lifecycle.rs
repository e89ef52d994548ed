use davit_tests::bundle::bundle_story;

use crate::prelude::*;

#[test]
fn run_returns_the_programs_code_and_leaves_no_container() {
    bundle_story(async |bundle| {
        let outcome = bundle.run("echo out; echo err >&2; exit 7");
        assert_eq!((outcome.code, &*outcome.stdout, &*outcome.stderr), (7, "out\n", "err\n"));
        bundle.call(&["state", "box"]).fails_with("does not exist");
    });
}

#[test]
fn a_created_container_waits_for_start() {
    bundle_story(async |bundle| {
        bundle.config["root"]["readonly"] = json!(false);
        bundle.config["annotations"] = json!({"key": "value"});
        bundle.set_script("touch /ran; exec sleep 1000");
        bundle.call(&["create", "--pid-file=pid", "box"]).ok();
        let state = bundle.state();
        assert_eq!(
            (&state["status"], &state["annotations"]["key"]),
            (&json!("created"), &json!("value"))
        );
        assert_eq!(
            state["pid"].to_string(),
            std::fs::read_to_string(bundle.dir.join("pid")).unwrap()
        );
        assert!(!bundle.rootfs().join("ran").exists());
        bundle.call(&["create", "box"]).fails_with("already exists");

        bundle.call(&["start", "box"]).ok();
        until("the program", async || bundle.rootfs().join("ran").exists()).await;
        assert_eq!(bundle.state()["status"], "running");
        bundle.call(&["start", "box"]).fails_with("already running");
        bundle.call(&["delete", "box"]).fails_with("not stopped");

        bundle.call(&["kill", "box", "KILL"]).ok();
        bundle.wait_for_status("stopped").await;
        bundle.call(&["kill", "box", "9"]).fails_with("container not running");
        assert_eq!(bundle.exec("true").code, 255);
        bundle.call(&["delete", "box"]).ok();
        bundle.call(&["delete", "box"]).fails_with("does not exist");
        bundle.call(&["delete", "--force", "box"]).ok();
    });
}

#[test]
fn a_program_that_cannot_run_fails_create_and_leaves_nothing() {
    bundle_story(async |bundle| {
        for (program, words) in [
            ("nope", "executable file not found in $PATH"),
            ("/nope", "no such file or directory"),
            ("/etc/passwd", "permission denied"),
        ] {
            bundle.config["process"]["args"] = json!([program]);
            bundle
                .call(&["--log", "log", "--log-format", "json", "create", "box"])
                .fails_with(words);
            let log = std::fs::read_to_string(bundle.dir.join("log")).unwrap();
            let last: serde_json::Value = log.lines().last().unwrap().parse().unwrap();
            assert!(
                last["level"] == "error" && last["msg"].as_str().unwrap().contains(words),
                "{last}"
            );
            assert_eq!(bundle.call(&["list", "-q"]).ok(), "");
        }
    });
}

#[test]
fn exec_joins_the_container_and_takes_flags() {
    bundle_story(async |bundle| {
        bundle.push("/linux/namespaces", json!({"type": "time"}));
        let pid = bundle.run_sleeper();
        for kind in ["time", "mnt", "pid", "net", "ipc", "uts", "cgroup"] {
            let theirs = std::fs::read_link(format!("/proc/{pid}/ns/{kind}")).unwrap();
            assert_eq!(
                bundle.exec(&format!("readlink /proc/self/ns/{kind}")).ok().trim(),
                theirs.to_str().unwrap()
            );
        }
        assert_eq!(bundle.exec("exit 3").code, 3);
        let flags = "exec --cwd /tmp -e A=b -u 1000:33 --additional-gids 5 box sh -c".split(' ');
        let args: Vec<_> =
            flags.chain(["echo $PWD $A $HOME $(id -u) $(id -G | cut -c-4)"]).collect();
        assert_eq!(bundle.call(&args).ok(), "/tmp b /home/app 1000 33 5\n");

        std::fs::write(
            bundle.dir.join("process.json"),
            json!({"cwd": "/", "args": ["/bin/sleep", "999"]}).to_string(),
        )
        .unwrap();
        bundle
            .call(&["exec", "--process", "process.json", "--detach", "--pid-file", "pid", "box"])
            .ok();
        let second: i32 = std::fs::read_to_string(bundle.dir.join("pid")).unwrap().parse().unwrap();
        assert_eq!(
            bundle.call(&["ps", "--format", "json", "box"]).ok().trim(),
            format!("[{pid},{second}]")
        );
    });
}

#[test]
fn the_foreground_passes_signals_on() {
    bundle_story(async |bundle| {
        bundle.config["root"]["readonly"] = json!(false);
        bundle.set_script("trap 'exit 42' USR1; touch /ready; sleep 1000 & wait");
        let mut runtime = process::Service::start(&mut bundle.command(&["run", "box"]));
        until("the trap", async || bundle.rootfs().join("ready").exists()).await;
        process::signal(runtime.pid(), Signal::USR1);
        assert_eq!(runtime.0.wait().unwrap().code(), Some(42));
    });
}

#[test]
fn a_terminal_goes_to_the_console_socket() {
    bundle_story(async |bundle| {
        let listener = davit_linux::socket::listen(&bundle.dir.join("console")).unwrap();
        bundle.config["process"]["terminal"] = json!(true);
        bundle.config["process"]["consoleSize"] = json!({"height": 11, "width": 77});
        bundle.set_script("tty; stty size; test -c /dev/console; echo end");
        bundle.call(&["run", "-d", "box"]).fails_with("console socket");
        bundle.call(&["run", "-d", "--console-socket", "console", "box"]).ok();
        let (_, mut fds) =
            davit_linux::socket::receive(listener.accept().unwrap().0, &mut [0; 64]).unwrap();
        let mut shown = Vec::new();
        std::io::Read::read_to_end(&mut std::fs::File::from(fds.remove(0)), &mut shown)
            .unwrap_err();
        assert_eq!(String::from_utf8_lossy(&shown), "/dev/pts/0\r\n11 77\r\nend\r\n");
    });
}

#[test]
fn a_paused_container_stands_still_and_can_be_deleted() {
    bundle_story(async |bundle| {
        bundle.run_sleeper();
        bundle.call(&["pause", "box"]).ok();
        assert_eq!(bundle.state()["status"], "paused");
        assert!(shell("cat /sys/fs/cgroup/box/cgroup.events").contains("frozen 1"));
        bundle.exec("true").fails_with("paused");
        bundle.call(&["resume", "box"]).ok();
        bundle.exec("true").ok();
        bundle.call(&["pause", "box"]).ok();
    });
}

#[test]
fn deleting_a_container_in_the_hosts_pid_namespace_kills_all_of_it() {
    bundle_story(async |bundle| {
        bundle.set_namespace("pid", None);
        bundle.set_script("setsid sleep 1000 & setsid sleep 1000 &");
        bundle.call(&["run", "-d", "box"]).ok();
        bundle.wait_for_status("stopped").await;
        assert_eq!(
            shell("wc -l </sys/fs/cgroup/box/cgroup.procs; mkdir -p /sys/fs/cgroup/box/a/b"),
            "2\n"
        );
    });
}

#[test]
fn hooks_run_in_order_with_the_state_and_a_failure_undoes_create() {
    bundle_story(async |bundle| {
        let log = bundle.rootfs().join("tmp/hooks");
        bundle.config["root"]["readonly"] = json!(false);
        for stage in [
            "prestart",
            "createRuntime",
            "createContainer",
            "startContainer",
            "poststart",
            "poststop",
        ] {
            let path = if stage == "startContainer" { "/tmp/hooks" } else { log.to_str().unwrap() };
            let script = format!("echo {stage} $(grep -c '\"id\":\"box\"') >>{path}");
            bundle.config["hooks"][stage] = json!([{"path": "/bin/sh", "args": ["sh", "-c", script], "env": ["PATH=/bin:/usr/bin"]}]);
        }
        bundle.run("true").ok();
        let expected =
            "prestart 1\ncreateRuntime 1\ncreateContainer 1\nstartContainer 1\npoststop 1\n";
        // runc runs poststart earlier than the specification says.
        let log = std::fs::read_to_string(log).unwrap();
        let (poststart, others): (Vec<_>, Vec<_>) =
            log.split_inclusive('\n').partition(|line| line.starts_with("poststart"));
        assert_eq!((poststart.len(), &*others.concat()), (1, expected));

        bundle.config["hooks"] = json!({"createRuntime": [{"path": "/bin/sleep", "args": ["sleep", "1000"], "timeout": 1}]});
        bundle.run("true").fails_with("timeout");
        bundle.config["hooks"] = json!({"createContainer": [{"path": "/bin/false"}]});
        bundle.run("true").fails_with("createContainer hook #0");
    });
}

#[test]
fn a_created_container_obeys_a_plain_kill() {
    bundle_story(async |bundle| {
        bundle.call(&["create", "box"]).ok();
        bundle.exec("true").ok();
        bundle.call(&["kill", "box"]).ok();
        bundle.wait_for_status("stopped").await;
    });
}

#[test]
fn exec_can_name_a_cgroup_beneath_the_containers() {
    bundle_story(async |bundle| {
        bundle.run_sleeper();
        let exec_in = |cgroup| {
            bundle.call(&["exec", "--cgroup", cgroup, "box", "grep", "^0", "/proc/self/cgroup"])
        };
        exec_in("below").fails_with("no such file or directory");
        exec_in("..").fails_with("bad sub cgroup path");
        shell("mkdir /sys/fs/cgroup/box/below");
        assert_eq!(exec_in("below").ok(), "0::/below\n");

        bundle.call(&["exec", "--cgroup", "below", "--detach", "box", "sleep", "999"]).ok();
        let below = shell("cat /sys/fs/cgroup/box/below/cgroup.procs");
        let listed = bundle.call(&["ps", "--format", "json", "box"]).ok();
        assert!(listed.trim().ends_with(&format!(",{}]", below.trim())), "{listed}");
    });
}

#[test]
fn a_first_process_that_has_left_its_cgroup_can_still_be_joined_and_deleted() {
    bundle_story(async |bundle| {
        bundle.set_namespace("cgroup", None);
        let pid = bundle.run_sleeper();
        shell(&format!(
            "cd /sys/fs/cgroup; mkdir other; echo {pid} >other/cgroup.procs; rmdir box"
        ));
        assert_eq!(bundle.exec("grep ^0 /proc/self/cgroup").ok(), "0::/other\n");
        bundle.call(&["delete", "-f", "box"]).ok();
        shell("rmdir /sys/fs/cgroup/other");
    });
}

#[test]
fn events_can_report_usage_once() {
    bundle_story(async |bundle| {
        bundle.run_sleeper();
        let line = bundle.call(&["events", "--stats", "box"]).ok();
        assert!(line.starts_with(r#"{"type":"stats","id":"box","data":{"#), "{line}");
        let stats: serde_json::Value = line.parse().unwrap();
        assert!(stats["data"]["cpu"]["usage"]["total"].as_u64() > Some(0), "{line}");
    });
}
