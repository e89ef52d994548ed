//! A checkpoint that fails, or is given up, leaves the container as it was.

use std::fs::File;

use super::*;

#[test]
fn a_missing_unfit_or_old_criu_is_named() {
    bundle_story(async |bundle| {
        start(bundle, "box", "").await;
        // It answers a request for its version as release 3.17 does.
        let old = r"head -c1 <&$2 >/dev/null; printf '\x10\x01\x52\x04\x08\x03\x10\x11' >&$2";
        for (name, script) in [("mute", "exit 1"), ("old", old)] {
            bundle.shell(&format!("install /dev/stdin {name} <<'END'\n#!/bin/bash\n{script}\nEND"));
        }
        for (program, words) in
            [("./absent", "CRIU is missing"), ("./mute", "CRIU is unfit"), ("./old", "is 3.17")]
        {
            call(bundle, &format!("--criu {program} checkpoint box")).fails_with(words);
        }
        assert_eq!(bundle.shell("ls checkpoint"), "");
        call(bundle, "checkpoint box").ok();
        call(bundle, "--criu ./mute restore -d box").fails_with("CRIU is unfit");
        assert_eq!(bundle.shell("$OCI list -q; test ! -e /sys/fs/cgroup/box"), "");
    });
}

#[test]
fn a_dump_that_fails_says_why_and_leaves_only_its_log() {
    bundle_story(async |bundle| {
        start(bundle, "box", "").await;
        bundle.shell("mkdir -p checkpoint/pstree.img");
        call(bundle, "checkpoint box").fails_with("pstree.img: Is a directory");
        assert_eq!(bundle.shell("ls checkpoint"), "dump.log\npstree.img\n");
        assert_counts(bundle, "box", 2).await;
    });
}

#[test]
fn a_signal_in_the_middle_of_a_dump_leaves_the_container_unharmed() {
    bundle_story(async |bundle| {
        // More memory than a pipe holds.
        start(bundle, "box", "ballast=$(seq 200000)").await;
        let criu = davit_tests::criu_dir().join("criu");
        for (signal, count) in [(Signal::TERM, 2), (Signal::KILL, 3)] {
            bundle.shell("rm -rf checkpoint; mkdir checkpoint; mkfifo checkpoint/pages-1.img");
            let mut command =
                bundle.command(&["--criu", criu.to_str().unwrap(), "checkpoint", "box"]);
            let mut runtime = process::Service::start(command.stderr(std::process::Stdio::null()));
            // CRIU now has its code in the container, and waits for room to write the memory.
            let mut pages = File::open(bundle.dir.join("checkpoint/pages-1.img")).unwrap();
            let criu =
                process::all().into_iter().find(|it| it.parent == runtime.pid()).unwrap().pid;
            process::signal(runtime.pid(), signal);
            until("the runtime to react", async || {
                let limits = shell(&format!("grep 'file size' /proc/{criu}/limits | head -1"));
                !limits.contains("unlimited") || runtime.0.try_wait().unwrap().is_some()
            })
            .await;
            std::io::copy(&mut pages, &mut std::io::sink()).unwrap();

            assert!(!runtime.0.wait().unwrap().success());
            if signal == Signal::TERM {
                assert!(process::find(criu).is_none());
                assert_eq!(bundle.shell("ls checkpoint"), "dump.log\npages-1.img\n");
            }
            assert_counts(bundle, "box", count).await;
        }
    });
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    bundle_story(async |bundle| {
        bundle.make_cgroups_writable();
        start(bundle, "box", "cd /sys/fs/cgroup; mkdir own; echo $$ >own/cgroup.procs; cd /").await;
        for (arguments, words) in [
            ("checkpoint", "has made cgroups"),
            ("checkpoint --manage-cgroups-mode strict", "strict is not supported"),
            ("checkpoint --empty-ns ipc", "\"ipc\" is not supported"),
            ("checkpoint --page-server nowhere", "ADDRESS:PORT"),
            ("checkpoint --status-fd 9", "--status-fd"),
            ("restore --no-pivot", "--no-pivot"),
        ] {
            call(bundle, &format!("{arguments} box")).fails_with(words);
        }
        call(bundle, "checkpoint --manage-cgroups-mode ignore box").ok();

        let good = bundle.config.clone();
        bundle.add_user_namespace();
        restore(bundle, "", "box").fails_with("user namespace cannot be restored");
        bundle.config = good;
        bundle.set_namespace("pid", None);
        restore(bundle, "", "box").fails_with("had a PID namespace of its own");
    });
}
