//! What davit-runtime promises beyond the specification and runc. Other runtimes may fail these.

use davit_tests::bundle::bundle_story;

use super::rootless::{as_nobody, hand_over, lend_ids};
use crate::prelude::*;

#[test]
fn a_program_that_exists_but_cannot_run_is_explained() {
    bundle_story(async |bundle| {
        let program = std::fs::read("/bin/true").unwrap();
        let (mut foreign, mut orphan) = (program.clone(), program.clone());
        foreign[18] = 243;
        orphan[program.windows(3).position(|name| name == b"ld-").unwrap()] = b'X';
        for (content, words) in [
            (
                &b"#!/no/shell -e\n"[..],
                r#"no such file or directory (its interpreter "/no/shell" is missing)"#,
            ),
            (&orphan, "/Xd-"),
            (&foreign, "exec format error (it is built for riscv"),
            (b"echo\n", "nor a script that starts with #!"),
        ] {
            std::fs::write(bundle.rootfs().join("program"), content).unwrap();
            bundle.shell("chmod +x rootfs/program");
            bundle.config["process"]["args"] = json!(["/program"]);
            bundle.call(&["run", "box"]).fails_with(words);

            // After `create` only the container's own standard error can tell.
            bundle.set_namespace("pid", None);
            bundle.shell("$OCI create box >shown 2>&1; $OCI start box");
            bundle.wait_for_status("stopped").await;
            assert!(bundle.shell("$OCI delete box; cat shown").contains(words), "{words}");
        }
    });
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    bundle_story(async |bundle| {
        let good = bundle.config.clone();
        for (key, value, words) in [
            ("intelRdt", json!({"closID": "../a"}), "invalid linux.intelRdt.closID"),
            ("resources", json!({"network": {"classID": 1}}), "linux.resources.network"),
            ("resources", json!({"cpu": {"realtimeRuntime": 1}}), "cpu.realtimeRuntime"),
            (
                "resources",
                json!({"unified": {"novel.max": "1"}}),
                "controller \"novel\" is not available",
            ),
            (
                "resources",
                json!({"memory": {"limit": "1G"}}),
                "linux.resources.memory.limit: expected i64",
            ),
            ("personality", json!({"domain": "LINUX", "flags": ["X"]}), "linux.personality.flags"),
        ] {
            bundle.config = good.clone();
            bundle.config["linux"][key] = value;
            bundle.run("true").fails_with(words);
        }
    });
}

#[test]
fn the_example_masks_the_power_meter() {
    bundle_story(async |bundle| {
        let masked = bundle.config["linux"]["maskedPaths"].as_array().unwrap();
        assert!(masked.contains(&json!("/sys/devices/virtual/powercap")));
    });
}

#[test]
fn a_mask_beneath_a_file_is_passed_over() {
    bundle_story(async |bundle| {
        bundle.config["linux"]["maskedPaths"] = json!(["/etc/passwd/below"]);
        bundle.run("true").ok();
    });
}

#[test]
fn a_write_to_proc_never_lands_in_a_file_that_was_mounted_there() {
    bundle_story(async |bundle| {
        bundle.config["linux"]["sysctl"] = json!({"kernel.shmmni": "99"});
        bundle.shell(
            "mkdir -p forged/kernel; touch forged/kernel/shmmni; mount --bind forged /proc/sys",
        );
        bundle.run("true").fails_with("/proc/sys/kernel/shmmni");
        assert_eq!(bundle.shell("umount /proc/sys; cat forged/kernel/shmmni"), "");
    });
}

#[test]
fn a_network_devices_new_name_may_be_a_pattern_but_not_taken() {
    bundle_story(async |bundle| {
        shell("ip link add moved type veth peer name stays; ip address add 10.9.8.7/24 dev moved");
        bundle.config["linux"]["netDevices"] = json!({"moved": {"name": "lo"}});
        bundle.run("true").fails_with("already has a lo");
        bundle.config["linux"]["netDevices"] = json!({"moved": {"name": "net%d"}});
        assert!(bundle.run("ip -o address show net0").ok().contains("10.9.8.7/24"));
    });
}

#[test]
fn no_signal_starts_out_blocked_or_ignored() {
    bundle_story(async |bundle| {
        bundle.config["process"]["args"] =
            json!(["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]);
        assert_eq!(
            bundle.call(&["run", "box"]).ok(),
            "SigBlk:\t0000000000000000\nSigIgn:\t0000000000000000\n"
        );
    });
}

#[test]
fn a_create_that_is_killed_leaves_nothing_that_delete_does_not_remove() {
    bundle_story(async |bundle| {
        let script = format!("touch {}/reached; exec sleep 1000", bundle.dir.display());
        bundle.config["hooks"] =
            json!({"createContainer": [{"path": "/bin/sh", "args": ["sh", "-c", script]}]});
        let create = process::Service::start(
            bundle
                .command(&["create", "box"])
                .stdout(std::process::Stdio::null())
                .stderr(std::process::Stdio::null()),
        );
        until("the hook", async || bundle.dir.join("reached").exists()).await;
        drop(create);
        bundle.call(&["delete", "--force", "box"]).ok();
        assert_eq!(shell("ls /run/oci"), "");
    });
}

#[test]
fn events_report_usage_until_the_exit_even_without_the_memory_controller() {
    bundle_story(async |bundle| {
        use std::io::BufRead;
        bundle.run_sleeper();
        let mut events = process::Service::start(
            bundle
                .command(&["events", "--interval", "10ms", "box"])
                .stdout(std::process::Stdio::piped()),
        );
        let mut lines = std::io::BufReader::new(events.0.stdout.take().unwrap()).lines();
        assert!(lines.nth(1).unwrap().unwrap().contains("\"stats\""));
        bundle.call(&["delete", "-f", "box"]).ok();
        lines.for_each(drop);
        assert!(events.0.wait().unwrap().success());
    });
}

#[test]
fn each_hook_runs_when_the_specification_says_and_sees_its_status() {
    bundle_story(async |bundle| {
        let script =
            format!("grep -o '\"status\":\"[a-z]*' | cut -c11- >>{}/seen", bundle.dir.display());
        for stage in ["prestart", "createRuntime", "createContainer", "poststart", "poststop"] {
            bundle.config["hooks"][stage] =
                json!([{"path": "/bin/sh", "args": ["sh", "-c", script]}]);
        }
        bundle.set_script("exec sleep 1000");
        bundle.call(&["create", "box"]).ok();
        assert_eq!(bundle.shell("xargs <seen; rm seen"), "created created created\n");
        assert_eq!(
            bundle.shell("$OCI start box; $OCI delete -f box; xargs <seen"),
            "running stopped\n"
        );
    });
}

#[test]
fn a_bundle_without_a_process_can_be_created_and_entered_but_not_run() {
    bundle_story(async |bundle| {
        bundle.config["process"] = json!(null);
        bundle.call(&["run", "box"]).fails_with("no \"process\"");
        bundle.call(&["create", "box"]).ok();
        let process = json!({"cwd": "/", "args": ["/bin/hostname"]});
        assert_eq!(bundle.exec_process(process).ok(), "davit\n");
    });
}

#[test]
fn a_user_with_subordinate_ids_can_have_further_groups() {
    bundle_story(async |bundle| {
        hand_over(bundle);
        lend_ids(bundle);
        bundle.config["process"]["user"] = json!({"uid": 5, "gid": 6, "additionalGids": [7]});
        bundle.set_script("id -G");
        assert_eq!(as_nobody(bundle, "oci run box; umount /etc/subuid /etc/subgid"), "6 7\n");
    });
}

#[test]
fn an_exec_keeps_the_containers_rlimits_and_no_id_wraps_round_to_root() {
    bundle_story(async |bundle| {
        bundle.run_sleeper();
        let process = json!({"cwd": "/", "args": ["/bin/sh", "-c", "ulimit -Hn"]});
        assert_eq!(bundle.exec_process(process).ok(), "1024\n");
        for user in ["4294967296", "1:4294967296", "4294967295"] {
            let outcome = bundle.call(&["exec", "--user", user, "box", "id"]);
            assert!(outcome.code == 255 && outcome.stdout.is_empty(), "{user}: {outcome:?}");
        }
    });
}

#[test]
fn a_root_that_is_to_be_a_slave_follows_the_hosts_mount() {
    bundle_story(async |bundle| {
        bundle.config["linux"]["rootfsPropagation"] = json!("slave");
        assert_eq!(bundle.run(super::mounts::ROOT_PROPAGATION).ok(), "master -\n");
    });
}

#[test]
fn a_container_that_exits_before_it_is_ready_is_not_waited_for() {
    bundle_story(async |bundle| {
        let path = scratch().join("systemd");
        let systemd = std::os::unix::net::UnixDatagram::bind(&path).unwrap();
        bundle.set_script("exit 1");
        let mut command = bundle.command(&["run", "-d", "box"]);
        assert!(command.env("NOTIFY_SOCKET", &path).status().unwrap().success());
        systemd.set_nonblocking(true).unwrap();
        assert_eq!(systemd.recv(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
    });
}

/// runc's verdicts on these depend on its libseccomp.
#[test]
fn a_profile_binds_calls_that_are_newer_than_libseccomp() {
    bundle_story(async |bundle| {
        let denied = json!({"names": ["mseal"], "action": "SCMP_ACT_ERRNO", "errnoRet": 42});
        let first_is_7 = json!([{"index": 0, "value": 7, "op": "SCMP_CMP_EQ"}]);
        let sometimes = json!({"names": ["statmount"], "action": "SCMP_ACT_ERRNO", "errnoRet": 43, "args": first_is_7});
        bundle.config["linux"]["seccomp"] =
            json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [denied, sometimes]});
        let script =
            "probe syscall 462; probe syscall 457 7; probe syscall 457 0; probe syscall 434 7 9";
        let errors = bundle.run(script).ok();
        let errors: Vec<_> = errors.lines().collect();
        assert_eq!((errors[0], errors[1]), ("42", "43"));
        assert!(errors[2] != "43" && errors[3] != "43", "{errors:?}");
    });
}
