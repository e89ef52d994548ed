use davit_tests::bundle::bundle_story;

use crate::prelude::*;

#[test]
fn the_root_is_read_only_and_the_hosts_mounts_are_gone() {
    bundle_story(async |bundle| {
        bundle.run("touch /tmp/file").fails_with("read-only");
        let points = bundle.run("cut -d' ' -f2 /proc/mounts | cut -d/ -f2 | sort -u | xargs").ok();
        assert_eq!(points, "dev proc sys\n");
    });
}

#[test]
fn masked_paths_are_empty_and_read_only_paths_cannot_be_written() {
    bundle_story(async |bundle| {
        bundle.config["root"]["readonly"] = json!(false);
        bundle.config["linux"]["maskedPaths"] = json!(["/etc/group", "/root", "/missing"]);
        bundle.config["linux"]["readonlyPaths"] = json!(["/tmp", "/missing"]);
        std::fs::write(bundle.rootfs().join("root/secret"), "x").unwrap();
        assert_eq!(bundle.run("cat /etc/group; ls /root; touch /mnt/fine").ok(), "");
        bundle.run("touch /root/file").fails_with("read-only");
        bundle.run("touch /tmp/file").fails_with("read-only");
    });
}

#[test]
fn read_only_binds_reach_submounts_only_when_recursive() {
    bundle_story(async |bundle| {
        let volume = scratch().join("volume");
        shell(&format!("mkdir -p {0}/sub; mount -t tmpfs sub {0}/sub", volume.display()));
        bundle.bind(&volume, "/mnt/plain", &["rbind", "ro"]);
        bundle.bind(&volume, "/mnt/deep", &["rbind", "rro"]);
        bundle.bind(&volume, "/mnt/alone", &["bind"]);
        assert_eq!(bundle.run("touch /mnt/plain/sub/file; ls /mnt/alone/sub").ok(), "");
        bundle.run("touch /mnt/plain/file").fails_with("read-only");
        bundle.run("touch /mnt/deep/sub/other").fails_with("read-only");
        shell(&format!("umount {}/sub", volume.display()));
    });
}

#[test]
fn a_tmpfs_can_start_as_a_copy_of_what_it_covers() {
    bundle_story(async |bundle| {
        bundle.push("/mounts", json!({"destination": "/etc", "type": "tmpfs", "source": "tmpfs", "options": ["tmpcopyup"]}));
        assert_eq!(bundle.run("grep -c app /etc/passwd; echo >/etc/passwd").ok(), "1\n");
        assert!(
            std::fs::read_to_string(bundle.rootfs().join("etc/passwd")).unwrap().contains("app")
        );
    });
}

#[test]
fn a_missing_source_is_named() {
    bundle_story(async |bundle| {
        bundle.bind("/no/such/source".as_ref(), "/mnt", &["bind"]);
        bundle.run("true").fails_with("/no/such/source");
    });
}

#[test]
fn the_device_filter_allows_only_what_the_rules_do() {
    bundle_story(async |bundle| {
        // No driver has this number, so an open that the filter allows fails in another way.
        let (allowed, denied) = ("no such device", "operation not permitted");
        bundle.push("/linux/devices", json!({"path": "/dev/test", "type": "c", "major": 60, "minor": 7, "fileMode": 0o666, "uid": 3, "gid": 4}));
        assert_eq!(bundle.run("stat -c '%t:%T %a %u:%g' /dev/test; echo >/dev/null; head -c1 /dev/zero | wc -c").ok(), "3c:7 666 3:4\n1\n");
        bundle.run(": </dev/test").fails_with(denied);

        let rule = |allow, kind, minor, access| json!({"allow": allow, "type": kind, "major": 60, "minor": minor, "access": access});
        let misses = ["rw", "rwm"].map(|all| [rule(true, "b", 7, all), rule(true, "c", 8, all)]);
        for wrong in misses.concat() {
            bundle.push("/linux/resources/devices", wrong);
            bundle.run(": </dev/test").fails_with(denied);
        }
        bundle.push("/linux/resources/devices", rule(true, "c", 7, "rw"));
        bundle.run(": <>/dev/test").fails_with(allowed);
        bundle.push("/linux/resources/devices", rule(false, "c", 7, "w"));
        bundle.run(": </dev/test").fails_with(allowed);
        bundle.run(": <>/dev/test").fails_with(denied);
        bundle.push("/linux/resources/devices", rule(true, "c", 7, "rwm"));
        bundle.run(": <>/dev/test").fails_with(allowed);
    });
}

#[test]
fn a_container_may_make_and_open_the_tun_device_but_no_other() {
    bundle_story(async |bundle| {
        bundle.grant("CAP_MKNOD");
        // A host without the driver answers ENODEV, which is past the device rules.
        let open = |minor| format!("mknod /dev/node c 10 {minor}; : </dev/node");
        let tun = bundle.run(&open(200));
        assert!(tun.code == 0 || tun.stderr.to_lowercase().contains("no such device"), "{tun:?}");
        bundle.run(&open(201)).fails_with("operation not permitted");
    });
}
