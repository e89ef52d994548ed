//! Flags, formats and phrases that callers rely on.

use davit_tests::bundle::bundle_story;
use serde_json::Value;

use crate::prelude::*;

#[test]
fn every_command_has_help_under_the_name_that_it_was_called_by() {
    bundle_story(async |bundle| {
        let alias = scratch().join("runc");
        std::os::unix::fs::symlink(&bundle.runtime, &alias).unwrap();
        bundle.runtime = alias;
        let commands = "create start run exec state kill delete list ps pause resume update events spec features checkpoint restore";
        for command in commands.split(' ') {
            let help = bundle.call(&[command, "--help"]).ok();
            assert!(help.starts_with(&format!("NAME:\n   runc {command} - ")), "{help}");
        }
        bundle.call(&["nope", "-h"]).fails_with("No help topic for 'nope'");
        bundle.bind("/no/such/source".as_ref(), "/mnt", &["bind"]);
        bundle.run("true").fails_with(
            "runc run failed: unable to start container process: error during container init",
        );
    });
}

#[test]
fn list_and_ps_print_tables_and_json() {
    bundle_story(async |bundle| {
        let pid = bundle.run_sleeper().to_string();
        let table = bundle.call(&["list"]).ok();
        let rows: Vec<Vec<_>> = table.lines().map(|row| row.split_whitespace().collect()).collect();
        assert_eq!(rows[0], ["ID", "PID", "STATUS", "BUNDLE", "CREATED", "OWNER"]);
        assert_eq!(
            [&rows[1][..4], &rows[1][5..]].concat(),
            ["box", &pid, "running", bundle.dir.to_str().unwrap(), "root"]
        );
        let listed: Value = bundle.call(&["list", "--format=json"]).ok().parse().unwrap();
        assert_eq!(listed[0]["rootfs"], json!(bundle.rootfs()));
        let shown = bundle.call(&["ps", "box", "-e", "-o", "pid"]).ok();
        assert_eq!(shown.split_whitespace().collect::<Vec<_>>(), ["PID", &pid]);
    });
}

#[test]
fn a_kept_container_stays_until_it_is_deleted() {
    bundle_story(async |bundle| {
        bundle.set_script("exit 3");
        assert_eq!(bundle.call(&["run", "--keep", "box"]).code, 3);
        assert_eq!(bundle.state()["status"], "stopped");
        bundle.call(&["kill", "--all", "box", "0"]).ok();
        bundle.call(&["delete", "box"]).ok();
    });
}

#[test]
fn a_pidfd_goes_to_its_socket() {
    bundle_story(async |bundle| {
        let listener = davit_linux::socket::listen(&bundle.dir.join("pidfd")).unwrap();
        bundle.call(&["create", "--pidfd-socket", "pidfd", "box"]).ok();
        let (_, fds) =
            davit_linux::socket::receive(listener.accept().unwrap().0, &mut [0; 64]).unwrap();
        rustix::process::pidfd_send_signal(&fds[0], Signal::KILL).unwrap();
        bundle.wait_for_status("stopped").await;
    });
}

#[test]
fn a_terminal_in_the_foreground_writes_plain_lines_to_a_pipe_and_takes_our_size() {
    bundle_story(async |bundle| {
        bundle.config["process"]["terminal"] = json!(true);
        // runc changes the terminal only once the program runs, so the program waits for that.
        bundle.set_script("until stty -a | grep -q -- -onlcr && stty size | grep -q 77; do :; done 2>/dev/null; stty size; tty");
        bundle.shell(
            "script -qec \"stty rows 11 cols 77; $OCI run box | cat >shown\" /dev/null </dev/null",
        );
        assert_eq!(bundle.shell("tr -d '^@' <shown"), "11 77\n/dev/pts/0\n");
    });
}

#[test]
fn nulls_empty_strings_unknown_fields_and_any_case_are_accepted() {
    bundle_story(async |bundle| {
        let config = &mut bundle.config;
        config["novel"] = json!({"field": [1]});
        config["hooks"] = json!({"prestart": null});
        config["domainname"] = json!("");
        config["process"]["consoleSize"] = json!(null);
        config["process"]["apparmorProfile"] = json!("");
        config["process"]["user"] = json!({"UID": 5, "gid": null, "additionalGids": null});
        config["linux"]["namespaces"][0]["path"] = json!("");
        config["linux"]["rootfsPropagation"] = json!("");
        config["linux"]["seccomp"] = json!({});
        config["linux"]["resources"] = json!({
            "pids": {"limit": null}, "cpu": {"cpus": ""}, "memory": {}, "unified": null,
            "devices": [{"allow": false, "type": "", "access": "rwm"}, {"type": "c", "major": 60, "access": "ra"}],
        });
        assert_eq!(bundle.run("echo $(id -u) $(id -g)").ok(), "5 0\n");
    });
}

#[test]
fn what_features_lists_can_be_asked_for() {
    bundle_story(async |bundle| {
        let features: Value = bundle.call(&["features"]).ok().parse().unwrap();
        let names = |pointer| {
            let list = features.pointer(pointer).unwrap().as_array().unwrap();
            assert!(!list.is_empty(), "{pointer}");
            list.iter().map(|name| name.as_str().unwrap())
        };
        // Whatever the runtime did not know would go to tmpfs, which would refuse it. runc
        // does just that with `defaults`.
        let left_out = ["bind", "rbind", "idmap", "ridmap", "remount", "defaults"];
        for option in names("/mountOptions").filter(|option| !left_out.contains(option)) {
            bundle.push("/mounts", json!({"destination": format!("/mnt/{option}"), "type": "tmpfs", "source": "tmpfs", "options": [option]}));
        }
        for stage in names("/hooks") {
            bundle.config["hooks"][stage] = json!([{"path": "/bin/true"}]);
        }
        bundle.config["linux"]["namespaces"] = names("/linux/namespaces")
            .filter(|kind| *kind != "user")
            .map(|kind| json!({"type": kind}))
            .collect();
        bundle.config["linux"]["seccomp"] = json!({
            "defaultAction": "SCMP_ACT_ALLOW", "flags": names("/linux/seccomp/supportedFlags").collect::<Vec<_>>(),
            "syscalls": names("/linux/seccomp/operators").enumerate().map(|(index, operator)| {
                json!({"names": ["getsid"], "action": "SCMP_ACT_LOG", "args": [{"index": index % 6, "value": 9, "op": operator}]})
            }).collect::<Vec<_>>(),
        });
        assert_eq!(bundle.run("echo fine").ok(), "fine\n");
    });
}

#[test]
fn flags_are_read_by_gos_rules() {
    bundle_story(async |bundle| {
        bundle.set_script("exec sleep 1000000");
        let run = "-root /run/other -debug=F run -bundle=. --d -pid-file=pid -- box";
        bundle.call(&run.split(' ').collect::<Vec<_>>()).ok();
        assert!(bundle.dir.join("pid").exists());
        assert_eq!(bundle.call(&["-root", "/run/other", "list", "--q=True"]).ok(), "box\n");
        assert_eq!(bundle.call(&["-root", "/run/other", "exec", "box", "echo", "-t"]).ok(), "-t\n");
        assert_eq!(bundle.call(&["-root", "/run/other", "list", "-qf", "json"]).ok(), "box\n");
        let echo = ["-root", "/run/other", "exec", "-eA=b", "box", "sh", "-c", "echo $A"];
        assert_eq!(bundle.call(&echo).ok(), "b\n");
        bundle.call(&["-root", "/run/other", "delete", "-force", "box"]).ok();
        bundle.call(&["list", "-quite"]).fails_with("flag provided but not defined: --quite");
        bundle.call(&["list", "-format"]).fails_with("flag needs an argument");
    });
}
