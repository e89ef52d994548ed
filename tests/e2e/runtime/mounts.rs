//! Flags, propagation and id mappings of mounts.

use std::path::PathBuf;

use davit_tests::bundle::{Bundle, bundle_story};

use crate::prelude::*;

/// A directory with a mount of its own and another at `sub`, until it is dropped.
struct Volume(PathBuf);

impl Volume {
    fn new(flags: &str) -> Self {
        let dir = scratch().join("volume");
        shell(&format!(
            "mkdir -p {0}/sub {0}/later {0}.sub; touch {0}/file {0}.sub/file; mount --bind {0} {0}
            mount --make-private {0}; mount --make-shared {0}; mount --bind {0}.sub {0}/sub; mount -o remount,bind,{flags} {0}",
            dir.display()
        ));
        Self(dir)
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        shell(&format!("umount --lazy {}", self.0.display()));
    }
}

/// The flags of the mount at `point`, once the volume is bound at `/mnt` with these options.
fn flags(bundle: &mut Bundle, volume: &Volume, options: &[&str], point: &str) -> String {
    bundle.bind(&volume.0, "/mnt", options);
    let shown = bundle.run(&format!("awk '$5 == \"{point}\" {{ print $6 }}' /proc/self/mountinfo"));
    bundle.config["mounts"].as_array_mut().unwrap().pop();
    shown.ok().trim().into()
}

#[test]
fn a_bind_keeps_its_sources_flags_until_it_names_one() {
    bundle_story(async |bundle| {
        let volume = Volume::new("ro,nosuid,noatime");
        for (options, expected) in [
            (&["rbind"][..], "ro,nosuid,noatime"),
            (&["rbind", "nodev"], "rw,nodev,noatime"),
            (&["rbind", "ro", "atime"], "ro,noatime"),
            (&["rbind", "nodiratime"], "rw,nodiratime,relatime"),
        ] {
            assert_eq!(flags(bundle, &volume, options, "/mnt"), expected, "{options:?}");
        }
    });
}

#[test]
fn a_user_namespace_cannot_lift_the_flags_of_a_source() {
    bundle_story(async |bundle| {
        let volume = Volume::new("ro,nosuid,noatime");
        bundle.add_user_namespace();
        assert_eq!(flags(bundle, &volume, &["rbind", "nodev"], "/mnt"), "ro,nosuid,nodev,noatime");
        bundle.bind(&volume.0, "/mnt", &["rbind", "rw"]);
        bundle.run("true").fails_with("operation not permitted");
    });
}

#[test]
fn recursive_flags_reach_submounts() {
    bundle_story(async |bundle| {
        let volume = Volume::new("rw");
        let options = ["rbind", "rro", "rnosuid", "rnodev", "rnoexec", "rnoatime", "rnosymfollow"];
        assert_eq!(
            flags(bundle, &volume, &options, "/mnt/sub"),
            "ro,nosuid,nodev,noexec,noatime,nosymfollow"
        );
    });
}

#[test]
fn mounts_spread_only_in_the_directions_that_were_asked_for() {
    bundle_story(async |bundle| {
        let volume = Volume::new("rw");
        let later = volume.0.join("later");
        bundle.grant("CAP_SYS_ADMIN");
        for (propagation, inwards, outwards) in
            [("rprivate", 0, 0), ("rslave", 1, 0), ("rshared", 1, 1)]
        {
            bundle.config["linux"]["rootfsPropagation"] = json!(propagation);
            bundle.bind(&volume.0, "/mnt", &["rbind", propagation]);
            bundle.run_sleeper();
            let count = |name| format!("grep -c ^{name} /proc/mounts || true");
            shell(&format!("mount -t tmpfs from-host {}", later.display()));
            assert_eq!(
                bundle.exec(&count("from-host")).ok().trim(),
                inwards.to_string(),
                "{propagation}"
            );
            shell(&format!("umount {}", later.display()));
            bundle.exec("mount -t tmpfs from-box /mnt/later").ok();
            assert_eq!(shell(&count("from-box")).trim(), outwards.to_string(), "{propagation}");
            bundle.exec("umount /mnt/later").ok();
            bundle.call(&["delete", "-f", "box"]).ok();
            bundle.config["mounts"].as_array_mut().unwrap().pop();
        }
    });
}

/// Prints the root's tags in `mountinfo`, without their numbers.
pub const ROOT_PROPAGATION: &str =
    "awk '$5 == \"/\" { print $7, $8 }' /proc/self/mountinfo | tr -d :0-9";

#[test]
fn the_root_takes_the_propagation_that_was_asked_for() {
    bundle_story(async |bundle| {
        for (propagation, tag) in
            [("shared", "shared -"), ("private", "- "), ("unbindable", "unbindable -")]
        {
            bundle.config["linux"]["rootfsPropagation"] = json!(propagation);
            let shown = bundle.run(ROOT_PROPAGATION).ok();
            assert!(shown.starts_with(tag), "{propagation}: {shown}");
        }
    });
}

#[test]
fn a_mounts_own_id_mappings_reach_submounts_only_when_recursive() {
    bundle_story(async |bundle| {
        let volume = Volume::new("rw");
        let map = |host| json!([{"containerID": 0, "hostID": host, "size": 10}]);
        for option in ["idmap", "ridmap"] {
            bundle.push("/mounts", json!({
                "source": volume.0, "destination": format!("/mnt/{option}"), "options": ["rbind", option],
                "uidMappings": map(500), "gidMappings": map(600),
            }));
        }
        let owners = bundle.run("cd /mnt; stat -c %u:%g idmap/file idmap/sub/file ridmap/sub/file");
        assert_eq!(owners.ok(), "500:600\n0:0\n500:600\n");
    });
}

#[test]
fn a_source_may_be_an_earlier_mount_and_a_destination_a_path_of_the_host() {
    bundle_story(async |bundle| {
        let (volume, root) = (Volume::new("rw"), bundle.rootfs());
        let map = json!([{"containerID": 0, "hostID": 500, "size": 10}]);
        bundle.bind(&volume.0, "/mnt", &["bind"]);
        bundle.push(
            "/mounts",
            json!({
                "source": root.join("mnt"), "destination": root.join("tmp"), "options": ["bind"],
                "uidMappings": map, "gidMappings": map,
            }),
        );
        assert_eq!(bundle.run("stat -c %u /tmp/file").ok(), "500\n");
    });
}

#[test]
fn an_overlay_may_have_a_long_list_of_layers() {
    bundle_story(async |bundle| {
        let layers: Vec<_> =
            (0..20).map(|n| format!("{}/layer-{n}", scratch().display())).collect();
        for (n, layer) in layers.iter().enumerate() {
            shell(&format!("mkdir {layer}; touch {layer}/{n}"));
        }
        let options = [format!("lowerdir={}", layers.join(":"))];
        bundle.push("/mounts", json!({"destination": "/mnt", "type": "overlay", "source": "overlay", "options": options}));
        assert_eq!(bundle.run("ls /mnt | wc -l").ok(), "20\n");
    });
}

#[test]
fn without_a_pivot_the_root_is_still_the_containers() {
    bundle_story(async |bundle| {
        bundle.set_script("grep -c app /../../etc/passwd; grep -c ' - proc ' /proc/self/mountinfo");
        let pivoted = bundle.call(&["run", "box"]).ok();
        assert_eq!(bundle.call(&["run", "--no-pivot", "box"]).ok(), pivoted);
    });
}

#[test]
fn a_user_namespace_gets_sysfs_where_the_hosts_is_read_only() {
    bundle_story(async |bundle| {
        bundle.add_user_namespace();
        // The node's own mount, in its own namespace.
        shell("mount -o remount,bind,ro /sys");
        assert_eq!(bundle.run("ls /sys/class/net").ok(), "lo\n");
    });
}

#[test]
fn the_fips_flag_can_be_covered() {
    bundle_story(async |bundle| {
        const FLAG: &str = "/proc/sys/crypto/fips_enabled";
        std::fs::write(scratch().join("flag"), "7\n").unwrap();
        bundle.bind(&scratch().join("flag"), FLAG, &["bind"]);
        let outcome = bundle.run(&format!("cat {FLAG}"));
        if Path::new(FLAG).exists() {
            assert_eq!(outcome.ok(), "7\n");
        } else {
            outcome.fails_with("no such file");
        }
    });
}
