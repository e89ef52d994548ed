//! `davit-runtime` alone, where it needs controllers, systemd or AppArmor.

use davit_tests::bundle::{Bundle, bundle_story, bundle_story_on};
use davit_tests::isolation::Host;
use serde_json::Value;

use crate::prelude::*;

/// The guest's disk, as cgroup files name it.
fn disk() -> (String, u32, u32) {
    let name = shell("cat /sys/block/vda/dev").trim().to_owned();
    let (major, minor) = name.split_once(':').unwrap();
    let (major, minor) = (major.parse().unwrap(), minor.parse().unwrap());
    (name, major, minor)
}

/// Asks for one of each kind of resource, and returns the files that show them.
fn ask_for_everything(bundle: &mut Bundle) -> Vec<(&'static str, String)> {
    let (disk, major, minor) = disk();
    let rate = |rate| json!([{"major": major, "minor": minor, "rate": rate}]);
    bundle.config["linux"]["resources"] = json!({
        "memory": {"limit": 64 << 20, "swap": 80 << 20, "reservation": 8 << 20},
        "cpu": {"shares": 1024, "quota": 40_000, "period": 50_000, "burst": 1000, "cpus": "0", "mems": "0"},
        "pids": {"limit": 30},
        "blockIO": {
            "throttleReadBpsDevice": rate(1 << 30), "throttleWriteBpsDevice": rate(1 << 29),
            "throttleReadIOPSDevice": rate(9000), "throttleWriteIOPSDevice": rate(8000),
        },
        "hugepageLimits": [{"pageSize": "2MB", "limit": 4 << 20}],
        "unified": {"memory.high": "50331648", "io.weight": "default 300"},
    });
    let io = format!("{disk} rbps=1073741824 wbps=536870912 riops=9000 wiops=8000");
    [
        ("memory.max", "67108864"),
        ("memory.swap.max", "16777216"),
        ("memory.low", "8388608"),
        ("memory.high", "50331648"),
        ("cpu.weight", "100"),
        ("cpu.max", "40000 50000"),
        ("cpu.max.burst", "1000"),
        ("cpuset.cpus", "0"),
        ("cpuset.mems", "0"),
        ("pids.max", "30"),
        ("io.max", &io),
        ("io.weight", "default 300"),
        ("hugetlb.2MB.max", "4194304"),
    ]
    .map(|(file, value)| (file, value.to_owned()))
    .into()
}

#[track_caller]
fn assert_limits(bundle: &Bundle, expected: &[(&str, impl AsRef<str>)]) {
    let files: Vec<_> = expected.iter().map(|(file, _)| *file).collect();
    let lines = expected.iter().map(|(file, value)| format!("{file}:{}\n", value.as_ref()));
    let shown = bundle.exec(&format!("cd /sys/fs/cgroup; grep -H . {}", files.join(" "))).ok();
    assert_eq!(shown, lines.collect::<String>());
}

fn update(bundle: &Bundle, flags: &str) {
    bundle.shell(&format!("$OCI update {flags} box"));
}

/// Starts a sleeper in `oci-box.scope`.
fn run_in_scope(bundle: &mut Bundle) {
    bundle.config["linux"]["cgroupsPath"] = json!("test.slice:oci:box");
    bundle.set_script("exec sleep 1000");
    bundle.call(&["--systemd-cgroup", "run", "-d", "box"]).ok();
}

#[test]
#[ignore = "runs in the VM: make test-vm"]
fn every_resource_reaches_its_file_and_an_update_changes_only_what_it_names() {
    bundle_story(async |bundle| {
        let expected = ask_for_everything(bundle);
        bundle.run_sleeper();
        assert_limits(bundle, &expected);

        update(bundle, "--cpu-period 80000 --pids-limit -1 --memory 70M --memory-swap 70M");
        let changed = [("cpu.max", "40000 80000"), ("pids.max", "max"), ("memory.swap.max", "0")];
        assert_limits(bundle, &changed);
        assert_limits(bundle, &expected[2..5]);

        let tiny = json!({"memory": {"limit": 1024, "swap": 2048, "checkBeforeUpdate": true}});
        std::fs::write(bundle.dir.join("tiny"), tiny.to_string()).unwrap();
        bundle.call(&["update", "-r", "tiny", "box"]).fails_with("rejecting memory+swap limit");
    });
}

#[test]
#[ignore = "runs in the VM: make test-vm"]
fn events_report_an_oom_kill() {
    bundle_story(async |bundle| {
        use std::io::BufRead;
        bundle.config["linux"]["resources"]["memory"] =
            json!({"limit": 16 << 20, "swap": 16 << 20});
        bundle.run_sleeper();
        let mut command = bundle.command(&["events", "--interval", "100ms", "box"]);
        let mut events = process::Service::start(command.stdout(std::process::Stdio::piped()));
        let mut lines =
            std::io::BufReader::new(events.0.stdout.take().unwrap()).lines().map(Result::unwrap);
        let first: Value = lines.next().unwrap().parse().unwrap();
        assert_eq!(first["data"]["memory"]["usage"]["limit"], 16 << 20);
        assert_eq!(bundle.exec("exec probe eat 64").code, 137);
        assert!(lines.take(1000).any(|line| line == r#"{"type":"oom","id":"box"}"#));
    });
}

#[test]
#[ignore = "runs in the VM: make test-vm"]
fn every_resource_of_a_scope_outlasts_a_reload() {
    bundle_story_on(Host::Systemd, async |bundle| {
        let expected = ask_for_everything(bundle);
        run_in_scope(bundle);
        shell("systemctl daemon-reload");
        assert_limits(bundle, &expected);

        // systemd keeps whole percents, and takes idleness for a weight.
        for (flags, file, value) in [
            ("--cpu-quota 12345", "cpu.max", "12500 50000"),
            ("--cpu-idle 1 --cpu-share 2000", "cpu.idle", "1"),
            ("--cpu-idle 0", "cpu.idle", "0"),
            ("--cpu-idle 1", "cpu.idle", "1"),
            ("--cpu-share 2000", "cpu.weight", "170"),
        ] {
            update(bundle, flags);
            assert_limits(bundle, &[(file, value)]);
            shell("systemctl daemon-reload");
            assert_limits(bundle, &[(file, value)]);
        }
    });
}

#[test]
#[ignore = "runs in the VM: make test-vm"]
fn a_scope_is_handed_to_a_container_that_manages_cgroups_but_its_limits_are_not() {
    bundle_story_on(Host::Systemd, async |bundle| {
        bundle.add_user_namespace();
        let owners = "cd /sys/fs/cgroup; stat -c %u . cgroup.procs memory.max | xargs";
        run_in_scope(bundle);
        assert_eq!(bundle.exec(owners).ok(), "65534 65534 65534\n");
        bundle.call(&["delete", "-f", "box"]).ok();
        bundle.make_cgroups_writable();
        run_in_scope(bundle);
        assert_eq!(bundle.exec(owners).ok(), "0 0 65534\n");
    });
}

#[test]
#[ignore = "runs in the VM: make test-vm"]
fn a_kill_succeeds_however_soon_systemd_removes_the_scope() {
    bundle_story_on(Host::Systemd, async |bundle| {
        for _ in 0..10 {
            run_in_scope(bundle);
            // At the lowest priority it lets systemd run between any two of its steps.
            bundle.shell("chrt --idle 0 $OCI kill --all box KILL; $OCI kill --all box KILL");
            bundle.call(&["delete", "-f", "box"]).ok();
        }
    });
}

#[test]
#[ignore = "runs in the VM: make test-vm"]
fn beyond_runc_an_annotation_never_becomes_a_property_of_the_scope() {
    bundle_story_on(Host::Systemd, async |bundle| {
        bundle.config["annotations"] = json!({
            "org.systemd.property.Description": "'taken over'",
            "org.systemd.property.Wants": "['rescue-me.service']",
        });
        run_in_scope(bundle);
        let shown = shell("systemctl show -p Description -p Wants oci-box.scope | sort");
        assert_eq!(shown, "Description=davit-runtime container\nWants=\n");
    });
}

#[test]
#[ignore = "runs in the VM: make test-vm"]
fn a_user_gets_a_scope_with_limits_from_their_own_systemd() {
    bundle_story_on(Host::Systemd, async |bundle| {
        use crate::runtime::rootless::{as_nobody, hand_over};
        hand_over(bundle);
        // The manager runs outside the test's mounts, so its directory is bound into them.
        let home = scratch().join("user");
        bundle.shell(&format!(
            "install -d -o nobody -m 700 {0}; mount --bind {0} /run/user
            systemd-run -q -u test-user -p User=nobody -p Type=notify -p Delegate=yes -E XDG_RUNTIME_DIR={0} /lib/systemd/systemd --user",
            home.display()
        ));
        bundle.config["linux"]["cgroupsPath"] = json!("user.slice:oci:box");
        bundle.config["linux"]["resources"] =
            json!({"pids": {"limit": 20}, "memory": {"limit": 32 << 20}});
        bundle.set_script("exec sleep 1000");
        let scope = "/system.slice/test-user.service/user.slice/oci-box.scope";
        let line = format!(
            "oci --systemd-cgroup run -d box >log 2>&1 || cat log; oci update --pids-limit 25 box
            cat /sys/fs/cgroup{scope}/pids.max; oci exec box cat /sys/fs/cgroup/memory.max /proc/self/cgroup
            oci pause box; oci resume box; oci delete -f box; test ! -e /sys/fs/cgroup{scope}"
        );
        let shown = as_nobody(
            bundle,
            &format!("trap 'systemctl stop test-user; umount /run/user' EXIT; {line}"),
        );
        assert_eq!(shown, "25\n33554432\n0::/\n");
    });
}

#[test]
#[ignore = "runs in the VM: make test-vm"]
fn an_apparmor_profile_binds_the_first_process_and_an_exec_that_names_none() {
    bundle_story(async |bundle| {
        bundle.config["process"]["apparmorProfile"] = json!("davit-test-runtime");
        bundle.run("true").fails_with("apparmor");
        let profile = "profile davit-test-runtime flags=(attach_disconnected) { file, signal, deny /etc/group r, }";
        bundle.shell(&format!("echo '{profile}' >profile; apparmor_parser --replace profile"));
        bundle.run("cat /etc/group").fails_with("permission denied");
        bundle.run_sleeper();
        let process = json!({"cwd": "/", "args": ["/bin/cat", "/etc/group"]});
        bundle.exec_process(process).fails_with("permission denied");
        bundle.shell("$OCI delete -f box; apparmor_parser --remove profile");
    });
}

#[test]
#[ignore = "runs in the VM: make test-vm"]
fn a_deadline_scheduler_needs_every_cpu() {
    bundle_story(async |bundle| {
        bundle.config["process"]["scheduler"] = json!({
            "policy": "SCHED_DEADLINE", "flags": ["SCHED_FLAG_RESET_ON_FORK"],
            "runtime": 10_000_000, "deadline": 50_000_000, "period": 50_000_000,
        });
        assert_eq!(bundle.run("cut -d' ' -f41 /proc/1/stat; true").ok(), "6\n");
        bundle.config["linux"]["resources"]["cpu"] = json!({"cpus": "0"});
        bundle.run("true").fails_with("can't be used together with AllowedCPUs");
    });
}
