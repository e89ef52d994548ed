//! `checkpoint` and `restore`, with the real CRIU.

mod failures;
mod hostile;

use davit_tests::bundle::{Bundle, Outcome, bundle_story};

use crate::prelude::*;

/// Answers each line that is written to `/dev/ask`, with a count that only its memory holds.
const COUNTER: &str = "mkfifo /dev/ask; exec 3<>/dev/ask; n=0
    while read word <&3; do n=$((n + 1)); echo $n $word; done";

/// The runtime, as a shell line starts it.
fn oci() -> String {
    format!("$OCI --criu {}/criu", davit_tests::criu_dir().display())
}

/// Runs the runtime. A container that this starts has the file `ID.log` for its output.
fn call(bundle: &Bundle, arguments: &str) -> Outcome {
    let log = format!("{}.log", arguments.rsplit(' ').next().unwrap());
    let code = bundle.shell(&format!(
        ": >errors; {} --log errors {arguments} </dev/null >>{log} 2>&1 && echo 0 || echo 1",
        oci()
    ));
    let (code, stderr) = (code.trim().parse().unwrap(), bundle.shell("cat errors"));
    Outcome { code, stdout: String::new(), stderr: stderr.replace("\\\"", "\"") }
}

/// Starts a counter after `preamble`, and has it count to 1.
async fn start(bundle: &mut Bundle, id: &str, preamble: &str) {
    bundle.set_script(&format!("{preamble}\n{COUNTER}"));
    bundle.config["linux"]["cgroupsPath"] = json!(format!("/{id}"));
    call(bundle, &format!("run -d {id}")).ok();
    assert_counts(bundle, id, 1).await;
}

fn restore(bundle: &mut Bundle, flags: &str, id: &str) -> Outcome {
    bundle.config["linux"]["cgroupsPath"] = json!(format!("/{id}"));
    call(bundle, &format!("restore -d {flags} {id}"))
}

fn state(bundle: &Bundle, id: &str) -> serde_json::Value {
    bundle.call(&["state", id]).ok().parse().unwrap()
}

fn exec(bundle: &Bundle, id: &str, script: &str) -> Outcome {
    bundle.call(&["exec", id, "sh", "-ec", script])
}

async fn assert_counts(bundle: &Bundle, id: &str, count: u32) {
    let ask = format!("/proc/{}/root/dev/ask", state(bundle, id)["pid"]);
    until("the counter to start", async || Path::new(&ask).exists()).await;
    std::fs::write(ask, format!("for-{id}-{count}\n")).unwrap();
    let answer = eventually("an answer", async || {
        let log = std::fs::read_to_string(bundle.dir.join(format!("{id}.log"))).ok()?;
        log.lines()
            .find_map(|line| Some(line.strip_suffix(&format!(" for-{id}-{count}"))?.to_owned()))
    });
    assert_eq!(answer.await, count.to_string());
}

#[test]
fn a_container_goes_on_under_a_new_name_with_the_new_configuration() {
    bundle_story(async |bundle| {
        bundle.shell("echo old >old; echo new >new");
        bundle.bind(&bundle.dir.join("old"), "/mnt/hosts", &["ro"]);
        let files = "cd /dev/shm; mkdir d; echo kept >d/a; ln d/a b; ln -s b c; chmod 751 d
            echo deleted >gone; exec 4<gone; rm gone";
        start(bundle, "first", files).await;
        call(bundle, "checkpoint first").ok();
        bundle.call(&["state", "first"]).fails_with("does not exist");

        let mounts = bundle.config["mounts"].as_array_mut().unwrap();
        mounts.last_mut().unwrap()["source"] = json!("new");
        bundle.config["hostname"] = json!("moved");
        bundle.config["linux"]["sysctl"] = json!({"kernel.msgmax": "4242"});
        bundle.config["process"]["oomScoreAdj"] = json!(321);
        for stage in ["prestart", "createRuntime", "poststart", "poststop"] {
            let script = format!("echo {stage} >>{}/hooks", bundle.dir.display());
            bundle.config["hooks"][stage] =
                json!([{"path": "/bin/sh", "args": ["sh", "-c", script]}]);
        }
        restore(bundle, "--confine --pid-file pid", "second").ok();
        assert_counts(bundle, "second", 2).await;
        assert_eq!(
            bundle.shell("cat /sys/fs/cgroup/second/cgroup.procs"),
            bundle.shell("cat pid; echo")
        );
        let seen = "hostname; cd /dev/shm; cat /mnt/hosts c /proc/1/fd/4; stat -c %a:%h d b; ls -A
            cat /proc/sys/kernel/msgmax /proc/1/oom_score_adj; grep ^0: /proc/1/cgroup";
        assert_eq!(
            exec(bundle, "second", seen).ok().replace('\n', " "),
            "moved new kept deleted 751:2 644:2 b c d 4242 321 0::/ "
        );

        call(bundle, "checkpoint --image-path again second").ok();
        assert_eq!(bundle.shell("cat hooks"), "prestart\ncreateRuntime\npoststop\n");
        restore(bundle, "--confine --image-path again", "third").ok();
        assert_counts(bundle, "third", 3).await;
    });
}

#[test]
fn a_paused_container_whose_root_has_left_the_host_is_saved_and_stays_paused() {
    bundle_story(async |bundle| {
        let overlay = "mount -t overlay root -o lowerdir=rootfs,upperdir=up,workdir=work merged";
        bundle.shell(&format!("mkdir up work merged; {overlay}"));
        bundle.config["root"]["path"] = json!("merged");
        start(bundle, "first", "").await;
        bundle.shell("umount -l merged; $OCI pause first");
        call(bundle, "checkpoint --leave-running --work-path logs first").ok();
        assert_eq!(state(bundle, "first")["status"], "paused");
        bundle.shell("$OCI resume first; test -s logs/dump.log");
        assert_counts(bundle, "first", 2).await;

        bundle.config["root"]["path"] = json!("rootfs");
        restore(bundle, "--confine", "copy").ok();
        assert_counts(bundle, "copy", 2).await;
    });
}

#[test]
fn containers_that_shared_a_pod_come_back_in_a_new_one() {
    bundle_story(async |bundle| {
        let join_pod = |bundle: &mut Bundle, name: &str| {
            let kinds = [("network", "net"), ("ipc", "ipc"), ("uts", "uts"), ("pid", "pid")];
            let pins: String =
                kinds.map(|(_, kind)| format!(" --pin {kind}=/run/{name}/{kind}")).concat();
            let keeper = "/bin/sh -c 'exec sleep 1000 >&- 2>&-'";
            bundle.shell(&format!(
                "mkdir /run/{name}; $OCI pod{pins} --hostname {name} {keeper} >>pids 2>pod.log"
            ));
            for (kind, pin) in kinds {
                bundle.set_namespace(kind, Some(&format!("/run/{name}/{pin}")));
            }
        };
        bundle.config["hostname"].take();
        join_pod(bundle, "old");
        for id in ["a", "b"] {
            start(bundle, id, "").await;
        }
        for id in ["a", "b"] {
            call(bundle, &format!("checkpoint --image-path {id}.saved {id}")).ok();
        }

        join_pod(bundle, "new");
        for (old, id) in [("a", "c"), ("b", "d")] {
            restore(bundle, &format!("--confine --image-path {old}.saved"), id).ok();
            assert_counts(bundle, id, 2).await;
            // A new process must not take the pid that the next container needs.
            assert_eq!(exec(bundle, id, "hostname; test $$ -gt 1000").ok(), "new\n");
            for kind in ["net", "ipc", "uts", "pid"] {
                let own = format!("/proc/{}/ns/{kind}", state(bundle, id)["pid"]);
                shell(&format!("test {own} -ef /run/new/{kind}"));
            }
        }
        bundle.shell("$OCI delete -f c; $OCI delete -f d; umount /run/*/net /run/*/pid");
        // Each pod has printed the pids of its keeper and its reaper, which may follow the keeper.
        bundle.shell("kill -9 $(cat pids) || true");
    });
}

#[test]
fn in_the_foreground_pipes_and_a_terminal_are_connected_anew_and_the_exit_code_comes_back() {
    bundle_story(async |bundle| {
        for terminal in [false, true] {
            bundle.config["process"]["terminal"] = json!(terminal);
            let console = if terminal { "test /dev/console -ef /dev/stdin;" } else { "" };
            bundle.set_script(&format!("echo ready; read word; {console} echo got $word; exit 7"));
            let shown = bundle.shell(&format!(
                "rm -rf checkpoint in; mkfifo in; exec 3<>in
                 cat in 3<&- | $OCI run --keep box 2>&1 3<&- | {{ read ready; {0} checkpoint box || touch failed; cat; }} 3<&- &
                 until [ -e checkpoint/stats-dump ] || [ -e failed ]; do sleep 0.01; done
                 exec 3<&-; wait
                 echo it | {{ {0} restore --confine box 2>&1 || echo code $?; }} | cat",
                oci()
            ));
            assert!(shown.ends_with("got it\ncode 7\n"), "{shown}");
        }
    });
}

#[test]
fn a_dump_builds_on_an_earlier_one_where_the_kernel_tracks_memory() {
    bundle_story(async |bundle| {
        start(bundle, "first", "").await;
        call(bundle, "checkpoint --parent-path /early first")
            .fails_with("--parent-path must be relative");
        call(bundle, "checkpoint --parent-path ../early first").fails_with("invalid --parent-path");
        let early = call(bundle, "checkpoint --pre-dump --image-path early first");
        let check =
            format!("{}/criu check --feature mem_dirty_track", davit_tests::criu_dir().display());
        if bundle.shell(&format!("{check} >check.log 2>&1 || echo lacking")) == "lacking\n" {
            early.fails_with("cannot track changes to memory");
            return assert_counts(bundle, "first", 2).await;
        }
        early.ok();
        assert_counts(bundle, "first", 2).await;
        call(bundle, "checkpoint --parent-path ../early first").ok();
        restore(bundle, "--confine", "second").fails_with("\"parent\" is not a plain image");
        restore(bundle, "", "second").ok();
        assert_counts(bundle, "second", 3).await;
    });
}

#[test]
fn the_hosts_null_device_stands_in_for_a_stream_without_being_exposed() {
    bundle_story(async |bundle| {
        start(bundle, "first", "").await;
        call(bundle, "checkpoint first").ok();
        bundle.shell(&format!("{} restore -d --confine quiet >/dev/null 2>&1", oci()));
        exec(bundle, "quiet", "chmod 666 /proc/1/fd/1").fails_with("read-only");
        call(bundle, "checkpoint --image-path again quiet").ok();
        restore(bundle, "--confine --image-path again", "loud").ok();
        assert_counts(bundle, "loud", 2).await;
    });
}
