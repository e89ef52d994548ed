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
        assert_eq!(output.unwrap().stdout, b"1:3\n");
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
            let line = format!(
                "cd {}; {} --root /run/oci {arguments} 3</etc/passwd 7</ 2>&1 || echo refused",
                bundle.dir.display(),
                bundle.runtime.display()
            );
            shell(&line)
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
    });
}
