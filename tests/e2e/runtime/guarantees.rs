//! What a hostile image or workload must not be able to do to the host.

use std::os::unix::fs::symlink;

use davit_tests::bundle::bundle_story;

use crate::prelude::*;

#[test]
fn symlinks_in_the_root_cannot_steer_mounts_or_devices_outside_it() {
    bundle_story(async |bundle| {
        let outside = scratch().join("outside");
        std::fs::create_dir(&outside).unwrap();
        symlink(&outside, bundle.rootfs().join("absolute")).unwrap();
        symlink("../../outside", bundle.rootfs().join("relative")).unwrap();
        for link in ["absolute", "relative"] {
            bundle.bind("/etc/passwd".as_ref(), &format!("/{link}/file"), &["bind", "ro"]);
            bundle.push(
                "/mounts",
                json!({"destination": format!("/{link}/dir"), "type": "tmpfs", "source": "tmpfs"}),
            );
            bundle.push(
                "/linux/devices",
                json!({"path": format!("/{link}/node"), "type": "c", "major": 1, "minor": 3}),
            );
        }
        bundle.run("test -f /absolute/file -a -d /relative/dir -a -c /relative/node").ok();
        assert_eq!(outside.read_dir().unwrap().count(), 0);
    });
}

#[test]
fn a_volume_that_changes_during_set_up_cannot_steer_them_either() {
    bundle_story(async |bundle| {
        use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
        let (volume, outside) = (scratch().join("volume"), scratch().join("outside"));
        shell(&format!("mkdir -p {0}/a {1}; ln -s {1} {0}/b", volume.display(), outside.display()));
        bundle.bind(&volume, "/mnt", &["bind"]);
        bundle.bind("/etc/passwd".as_ref(), "/mnt/a/file", &["bind", "ro"]);
        let done = AtomicBool::new(false);
        let started = std::thread::scope(|scope| {
            scope.spawn(|| {
                use rustix::fs::{CWD, RenameFlags, renameat_with};
                while !done.load(Relaxed) {
                    let _ = renameat_with(
                        CWD,
                        volume.join("a"),
                        CWD,
                        volume.join("b"),
                        RenameFlags::EXCHANGE,
                    );
                }
            });
            let started = (0..50).filter(|_| bundle.run("true").code == 0).count();
            done.store(true, Relaxed);
            started
        });
        assert!(started > 0);
        assert_eq!(outside.read_dir().unwrap().count(), 0);
    });
}

#[test]
fn proc_and_sys_must_be_plain_directories_and_proc_cannot_be_covered() {
    bundle_story(async |bundle| {
        for name in ["proc", "sys"] {
            let path = bundle.rootfs().join(name);
            shell(&format!("rmdir {0}; ln -s /mnt {0}", path.display()));
            bundle.run("true").fails_with("ordinary directory");
            shell(&format!("rm {0}; mkdir {0}", path.display()));
        }
        bundle.bind(&scratch(), "/proc/sys", &["bind"]);
        bundle.run("true").fails_with("inside /proc");
    });
}

#[test]
fn a_mask_is_the_real_null_device_whatever_the_container_calls_dev_null() {
    bundle_story(async |bundle| {
        let forged = scratch().join("forged");
        std::fs::write(&forged, "forged").unwrap();
        bundle.bind(&forged, "/dev/null", &["bind"]);
        bundle.config["linux"]["maskedPaths"] = json!(["/etc/group"]);
        bundle.set_script("stat -c %t:%T /etc/group");
        let output = bundle.command(&["run", "box"]).stdin(std::process::Stdio::piped()).output();
        // To refuse such a bundle is as good.
        let output = output.unwrap();
        assert_eq!(output.stdout, if output.status.success() { &b"1:3\n"[..] } else { b"" });
    });
}

#[test]
fn a_forged_terminal_multiplexer_is_not_opened() {
    bundle_story(async |bundle| {
        let _console = davit_linux::socket::listen(&bundle.dir.join("console")).unwrap();
        bundle.config["process"]["terminal"] = json!(true);
        bundle.bind("/dev/zero".as_ref(), "/dev/pts/ptmx", &["bind"]);
        bundle.call(&["run", "-d", "--console-socket", "console", "box"]).fails_with("ptmx");
    });
}

#[test]
fn no_descriptor_of_the_host_reaches_a_process_unless_it_is_preserved() {
    bundle_story(async |bundle| {
        bundle.run_sleeper();
        let run = |arguments: &str| {
            bundle.shell(&format!("$OCI {arguments} 3</etc/passwd 7</ || echo refused"))
        };
        // The last is the directory that `ls` itself has open.
        assert_eq!(run("exec box ls /proc/self/fd"), "0\n1\n2\n3\n");
        assert_eq!(run("exec --preserve-fds 1 box ls /proc/self/fd"), "0\n1\n2\n3\n4\n");
        for fd in 3..20 {
            assert!(
                run(&format!("exec --cwd /proc/self/fd/{fd} box true")).ends_with("refused\n"),
                "{fd}"
            );
            assert!(
                run(&format!("exec box /proc/self/fd/{fd}/bin/true")).ends_with("refused\n"),
                "{fd}"
            );
        }
    });
}

#[test]
fn the_runtimes_binary_cannot_be_written_through_a_containers_process() {
    bundle_story(async |bundle| {
        let copy = scratch().join("runtime");
        std::fs::copy(&bundle.runtime, &copy).unwrap();
        bundle.runtime = copy.clone();
        bundle.call(&["create", "box"]).ok();
        // What a process in the container could hold on to, until the binary is no longer busy.
        let held = std::fs::File::open(format!("/proc/{}/exe", bundle.state()["pid"])).unwrap();
        bundle.call(&["delete", "-f", "box"]).ok();
        let before = std::fs::read(&copy).unwrap();
        std::fs::write(davit_linux::spawn::path_of(&held), "overwritten").unwrap_err();
        davit_linux::mount::Attributes { set: 0, clear: libc::MOUNT_ATTR_RDONLY }
            .apply(&held, false)
            .unwrap_err();
        assert!(std::fs::read(&copy).unwrap() == before);
    });
}

#[test]
fn an_id_out_of_range_is_an_error_and_never_root() {
    bundle_story(async |bundle| {
        for uid in [json!(u32::MAX), json!(1u64 << 32), json!(-1)] {
            bundle.config["process"]["user"]["uid"] = uid;
            let outcome = bundle.run("id -u");
            assert!(outcome.code != 0 && outcome.stdout.is_empty(), "{outcome:?}");
        }
    });
}

#[test]
fn the_state_is_closed_to_other_users() {
    bundle_story(async |bundle| {
        bundle.run_sleeper();
        assert_eq!(shell("stat -c %a /run/oci"), "700\n");
        let as_nobody = "setpriv --reuid 65534 --regid 65534 --clear-groups";
        assert!(
            bundle
                .shell(&format!("{as_nobody} cat /run/oci/box/state.json || true"))
                .contains("denied")
        );
    });
}

#[test]
fn a_gap_among_the_preserved_descriptors_is_not_filled_with_the_runtimes_own() {
    bundle_story(async |bundle| {
        bundle.run_sleeper();
        let shown = bundle.shell("$OCI exec --preserve-fds 30 box echo ran || echo refused");
        assert!(shown.ends_with("refused\n"), "{shown}");
    });
}

#[test]
fn a_first_process_cannot_start_in_a_directory_or_from_a_program_of_the_host() {
    bundle_story(async |bundle| {
        std::fs::copy("/bin/true", scratch().join("on-host")).unwrap();
        let host = scratch().display().to_string();
        for fd in 3..16 {
            let way_out = format!("/proc/self/fd/{fd}/../../../../../../../..{host}");
            for (cwd, program) in [(&*way_out, "./on-host"), ("/", &format!("{way_out}/on-host"))] {
                bundle.config["process"]["cwd"] = json!(cwd);
                bundle.config["process"]["args"] = json!([program]);
                let shown = bundle.shell("$OCI run box 7</ || echo refused");
                assert!(shown.ends_with("refused\n"), "{cwd} {program}: {shown}");
            }
        }
    });
}

#[test]
fn a_user_is_never_a_name_nor_an_id_that_is_not_mapped() {
    bundle_story(async |bundle| {
        bundle.add_user_namespace();
        bundle.run_sleeper();
        for user in ["root", "70000", "0:70000"] {
            let outcome = bundle.call(&["exec", "--user", user, "box", "id"]);
            assert!(outcome.code == 255 && outcome.stdout.is_empty(), "{user}: {outcome:?}");
        }
    });
}

#[test]
fn nothing_of_the_callers_groups_or_inheritable_capabilities_is_passed_on() {
    bundle_story(async |bundle| {
        let show = "grep -E '^(Groups|CapInh)' /proc/self/status";
        let caller = "setpriv --groups 77 --inh-caps +kill $OCI";
        let expected = "Groups: 33 CapInh: 0000000000000000\n";
        bundle.config["process"]["user"] = json!({"uid": 1000, "gid": 33, "additionalGids": [33]});
        bundle.set_script(show);
        assert_eq!(bundle.shell(&format!("{caller} run box | xargs")), expected);
        bundle.run_sleeper();
        assert_eq!(
            bundle.shell(&format!("{caller} exec --cap CAP_KILL box {show} | xargs")),
            expected
        );
    });
}

#[test]
fn a_waiting_container_listens_on_no_socket() {
    bundle_story(async |bundle| {
        bundle.set_namespace("network", None);
        bundle.call(&["create", "box"]).ok();
        // A socket that has an address shows it in an eighth column.
        assert_eq!(shell("awk 'NR > 1 && NF > 7' /proc/net/unix"), "");
    });
}

#[test]
fn annotations_and_home_stay_data() {
    bundle_story(async |bundle| {
        let home = "/root\nintruder::0:0::/:/bin/sh";
        let annotations = json!({
            "--root": "/elsewhere", "run.oci.keep_original_groups": "1", "odd\"key": "\"}\n{\"pid\": 1",
        });
        bundle.config["annotations"] = annotations.clone();
        bundle.config["root"]["readonly"] = json!(false);
        bundle.push("/process/env", json!(format!("HOME={home}")));
        let passwd = std::fs::read_to_string(bundle.rootfs().join("etc/passwd")).unwrap();
        assert_ne!(bundle.run_sleeper(), 1);
        assert_eq!(bundle.state()["annotations"], annotations);
        assert_eq!(
            bundle.exec("printf %s \"$HOME\"; cat /etc/passwd").ok(),
            format!("{home}{passwd}")
        );
    });
}

#[test]
fn a_sysctls_name_or_value_cannot_smuggle_in_another() {
    bundle_story(async |bundle| {
        // The target belongs to the test's own namespace, so a failure harms nothing.
        let (target, shown) = ("kernel.shmmni", "cat /proc/sys/kernel/shmmni");
        let before = shell(shown);
        bundle.set_namespace("ipc", None);
        for (name, value) in [
            ("net.ipv4.ip_default_ttl", format!("17+{target}=99")),
            ("net.ipv4.ip_default_ttl", format!("17\n{target}=99")),
            ("net/../kernel/shmmni", "99".into()),
            ("net.//.kernel.shmmni", "99".into()),
        ] {
            bundle.config["linux"]["sysctl"] = json!({name: value});
            bundle.run("true");
            assert_eq!(shell(shown), before, "{name}={value}");
        }
    });
}

#[test]
fn a_standard_stream_that_the_caller_closed_is_the_null_device() {
    bundle_story(async |bundle| {
        bundle.set_script("exec sleep 1000");
        bundle.shell("$OCI --log log run -d box <&- >&- 2>&-");
        assert_eq!(bundle.exec("stat -Lc %t:%T /proc/1/fd/* | xargs").ok(), "1:3 1:3 1:3\n");
    });
}
