//! Checkpoints of containers that had more than the new `config.json` gives, and forged ones.

use super::*;

fn set_filter(bundle: &mut Bundle, denied: &str) {
    let rule = json!({"names": [denied], "action": "SCMP_ACT_ERRNO"});
    bundle.config["linux"]["seccomp"] =
        json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]});
}

#[track_caller]
fn assert_refused(bundle: &mut Bundle, words: &str) {
    restore(bundle, "--confine", "new").fails_with(words);
    assert_eq!(bundle.shell("$OCI list -q; test ! -e /sys/fs/cgroup/new"), "");
}

/// Replaces bytes by as many others, wherever an image has them.
fn forge(bundle: &Bundle, image: &str, old: &[u8], new: &[u8]) {
    let path = bundle.dir.join("checkpoint").join(image);
    let mut bytes = std::fs::read(&path).unwrap();
    let places: Vec<_> = (0..bytes.len()).filter(|at| bytes[*at..].starts_with(old)).collect();
    assert!(!places.is_empty(), "{image} lacks {old:?}");
    places.into_iter().for_each(|at| bytes[at..][..old.len()].copy_from_slice(new));
    std::fs::write(path, bytes).unwrap();
}

#[test]
fn threads_keep_nothing_that_the_new_configuration_denies() {
    bundle_story(async |bundle| {
        let modest = bundle.config["process"]["capabilities"].clone();
        bundle.grant("CAP_SYS_NICE");
        bundle.config["process"]["noNewPrivileges"] = json!(false);
        bundle.config["process"]["user"]["additionalGids"] = json!([6]);
        set_filter(bundle, "swapon");
        start(bundle, "old", "").await;
        call(bundle, "checkpoint old").ok();

        let same = bundle.config.clone();
        let rlimits = json!([{"type": "RLIMIT_NOFILE", "soft": 99, "hard": 99}]);
        for (pointer, value, words) in [
            ("/capabilities", modest, "permitted set has CAP_SYS_NICE"),
            ("/noNewPrivileges", json!(true), "lacks no_new_privs"),
            ("/user/uid", json!(1000), "has uid 0"),
            ("/user/additionalGids", json!([]), "has gid 6"),
            ("/rlimits", rlimits, "hard rlimit Nofile is 1024"),
        ] {
            *bundle.config["process"].pointer_mut(pointer).unwrap() = value;
            assert_refused(bundle, words);
            bundle.config = same.clone();
        }
        set_filter(bundle, "swapoff");
        assert_refused(bundle, "not under the seccomp filter");

        bundle.config = same;
        // One more field of the task, by which CRIU would switch seccomp off.
        let core = bundle.dir.join("checkpoint/core-1.img");
        let honest = std::fs::read(&core).unwrap();
        let length = u32::try_from(honest.len() - 8).unwrap().to_ne_bytes();
        std::fs::write(&core, [&honest[..8], &length, &honest[12..], b"\x1a\x02\x58\x00"].concat())
            .unwrap();
        assert_refused(bundle, "its image has an old format");

        std::fs::write(&core, honest).unwrap();
        restore(bundle, "--confine", "new").ok();
        assert_counts(bundle, "new", 2).await;
    });
}

#[test]
fn every_process_is_checked_and_not_only_the_first() {
    bundle_story(async |bundle| {
        bundle.grant("CAP_SYS_NICE");
        start(bundle, "old", "sleep 1000 & renice -n -5 -p $!").await;
        call(bundle, "checkpoint old").ok();
        // Takes CAP_SYS_NICE out of each set, as a varint, so that only its effect is left.
        for core in bundle.shell("cd checkpoint; ls core-*").lines() {
            forge(bundle, core, &[0xa0, 0x88, 0x80, 0x84, 0x02], &[0xa0, 0x88, 0x80, 0x80, 0x02]);
        }
        for set in ["bounding", "effective", "permitted"] {
            bundle.config["process"]["capabilities"][set].as_array_mut().unwrap().pop();
        }
        assert_refused(bundle, "higher scheduling priority");
    });
}

#[test]
fn mounts_devices_and_namespaces_are_the_new_configurations_alone() {
    bundle_story(async |bundle| {
        let strict = bundle.config.clone();
        bundle.shell("mkdir volume");
        bundle.bind(&bundle.dir.join("volume"), "/mnt", &["rw"]);
        bundle.config["root"]["readonly"] = json!(false);
        for list in ["maskedPaths", "readonlyPaths"] {
            bundle.config["linux"][list].take();
        }
        bundle.push(
            "/linux/devices",
            json!({"path": "/dev/extra", "type": "c", "major": 1, "minor": 11}),
        );
        bundle.config["hostname"].take();
        for kind in ["network", "ipc", "uts"] {
            bundle.set_namespace(kind, None);
        }
        start(bundle, "old", "").await;
        call(bundle, "checkpoint old").ok();

        bundle.config = strict;
        assert_refused(bundle, "a mount at \"/mnt\", which config.json does not make");
        bundle.bind(&bundle.dir.join("volume"), "/mnt", &["ro"]);
        restore(bundle, "--confine", "new").ok();
        for path in ["/file", "/mnt/file", "/proc/sys/kernel/domainname"] {
            exec(bundle, "new", &format!("echo >{path}")).fails_with("read-only");
        }
        exec(bundle, "new", "test -c /proc/timer_list; test ! -e /dev/extra").ok();
        for kind in ["net", "ipc", "uts", "mnt", "cgroup"] {
            let own = format!("/proc/{}/ns/{kind}", state(bundle, "new")["pid"]);
            shell(&format!("test -e {own}; test ! {own} -ef /proc/self/ns/{kind}"));
        }
    });
}

#[test]
fn a_checkpoint_opens_only_what_the_container_could() {
    bundle_story(async |bundle| {
        const HELD: &str = "/mnt/a-rather-long-name";
        bundle.shell(&format!(
            "cd rootfs; touch .{HELD}; install -m600 -o5 /dev/null mnt/only-five-may-read
             ln -s /proc/1/fd/1000 mnt/a-link-to-the-host"
        ));
        start(bundle, "old", &format!("exec 4<{HELD}")).await;
        call(bundle, "checkpoint old").ok();

        for (name, words) in [
            ("/mnt/only-five-may-read", "permission denied"),
            ("/mnt/a-link-to-the-host", "symbolic links"),
            ("/proc/1/fd/1000/../host", "not a plain path"),
            ("/proc/1/fd/1000/outside", "may not open"),
            ("/proc/self/root/outside", "may not open"),
        ] {
            forge(bundle, "files.img", HELD.as_bytes(), name.as_bytes());
            assert_refused(bundle, words);
            forge(bundle, "files.img", name.as_bytes(), HELD.as_bytes());
        }
        restore(bundle, "--confine", "new").ok();
        assert_counts(bundle, "new", 2).await;
    });
}

#[test]
fn a_mapping_cannot_open_its_file_for_more_than_the_container_could() {
    bundle_story(async |bundle| {
        bundle.config["root"]["readonly"] = json!(false);
        bundle.shell("find rootfs -type f -exec chown 5 {} +");
        start(bundle, "old", "").await;
        call(bundle, "checkpoint old").ok();
        // The flags of each mapped file, from O_RDONLY to O_RDWR.
        forge(bundle, "mm-1.img", b"\x40\x01\x50\x00", b"\x40\x01\x50\x02");
        assert_refused(bundle, "permission denied");
    });
}

#[test]
fn an_open_device_needs_the_new_configurations_leave() {
    bundle_story(async |bundle| {
        let (path, major, minor) = ("/dev/fuse", 10, 229);
        bundle.push(
            "/linux/devices",
            json!({"path": path, "type": "c", "major": major, "minor": minor}),
        );
        start(bundle, "old", "exec 4</dev/zero").await;
        call(bundle, "checkpoint old").ok();
        forge(bundle, "files.img", b"/dev/zero", path.as_bytes());
        assert_refused(bundle, "dev/fuse on restore: Operation not permitted");
    });
}

#[test]
fn damaged_and_foreign_images_are_named() {
    bundle_story(async |bundle| {
        start(bundle, "old", "").await;
        call(bundle, "checkpoint --image-path good old").ok();
        let victim = bundle.dir.join("victim").display().to_string();
        let escape = format!(
            "ln -s {victim} link; mkdir -p d/link; touch d/link/file
             tar -cf a link; tar -rf a -C d link/file; gzip a; rm -r link d
             for tmpfs in tmpfs-*; do cp a.gz $tmpfs; done"
        );
        bundle.shell("mkdir victim");
        for (damage, words) in [
            ("rm inventory.img", "inventory.img is missing"),
            ("truncate -s 40 core-1.img", "core-1.img is damaged"),
            ("cp pstree.img files.img", "not the image that its name says"),
            (r"printf '\377\377\377\377' >>pstree.img", "larger than the limit"),
            ("echo 1 >descriptors.json", "descriptors.json"),
            ("truncate -s 0 pages-1.img", "pages-1.img is cut short"),
            ("truncate -s 10 fs-1.img", "CRIU failed"),
            ("ln -s ../good parent", "\"parent\" is not a plain image"),
            ("touch creds-1.img", "\"creds-1.img\" is of a kind that is not allowed"),
            ("ln -s ../victim/log restore.log", "\"restore.log\" is not a plain image"),
            (&escape, "make \"link/file\""),
        ] {
            bundle.shell(&format!(
                "rm -rf checkpoint; cp -r good checkpoint; cd checkpoint; {damage}"
            ));
            assert_refused(bundle, words);
        }
        assert_eq!(bundle.shell("ls victim"), "");
    });
}
