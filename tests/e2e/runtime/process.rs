use davit_tests::bundle::{Bundle, bundle_story};

use crate::prelude::*;

fn status(bundle: &mut Bundle, fields: &str) -> String {
    bundle
        .run(&format!("awk '/^({fields}):/ {{ $1 = \"\"; printf \"%s\", $0 }}' /proc/self/status"))
        .ok()
}

#[test]
fn the_process_has_the_identity_and_limits_that_were_asked_for() {
    bundle_story(async |bundle| {
        let process = &mut bundle.config["process"];
        process["user"] = json!({"uid": 1000, "gid": 33, "additionalGids": [5, 6], "umask": 0o27});
        process["rlimits"] = json!([{"type": "RLIMIT_NOFILE", "soft": 100, "hard": 200}]);
        process["oomScoreAdj"] = json!(321);
        process["cwd"] = json!("/made/for/us");
        let script = "echo $(id -u) $(id -G) $(umask) $(ulimit -Sn) $(ulimit -Hn) $(cat /proc/self/oom_score_adj) $PWD $HOME";
        assert_eq!(
            bundle.run(script).ok(),
            "1000 33 5 6 0027 100 200 321 /made/for/us /home/app\n"
        );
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
fn capabilities_are_exactly_those_listed() {
    bundle_story(async |bundle| {
        let (kill, none) = (" 0000000000000020", " 0000000000000000");
        bundle.config["process"]["capabilities"] = json!({});
        bundle.grant("CAP_KILL");
        assert_eq!(
            status(bundle, "Cap(Inh|Eff|Bnd|Amb)|NoNewPrivs"),
            [none, kill, kill, none, " 1"].concat()
        );
        bundle.config["process"]["user"]["uid"] = json!(1000);
        bundle.config["process"]["noNewPrivileges"] = json!(false);
        assert_eq!(status(bundle, "CapEff|NoNewPrivs"), [none, " 0"].concat());
        bundle.push("/process/capabilities/inheritable", json!("CAP_KILL"));
        bundle.push("/process/capabilities/ambient", json!("CAP_KILL"));
        assert_eq!(status(bundle, "CapEff"), kill);
    });
}

#[test]
fn a_directory_that_only_root_or_only_the_user_can_enter_is_entered() {
    bundle_story(async |bundle| {
        bundle.config["process"]["user"]["uid"] = json!(1000);
        bundle.config["process"]["cwd"] = json!("/root");
        assert_eq!(bundle.run("readlink /proc/self/cwd").ok(), "/root\n");
    });
}

#[test]
fn seccomp_binds_the_first_process_and_execs_with_or_without_no_new_privs() {
    bundle_story(async |bundle| {
        let rule = json!({"names": ["getpgid", "no_such_call"], "action": "SCMP_ACT_ERRNO", "errnoRet": 42, "args": [{"index": 0, "value": 1, "op": "SCMP_CMP_EQ"}]});
        bundle.config["linux"]["seccomp"] =
            json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]});
        let script = format!(
            "probe syscall {0} 1; probe syscall {0} 0; grep CapEff /proc/self/status",
            libc::SYS_getpgid
        );
        let expected = "42\n0\nCapEff:\t0000000020000420\n";
        for no_new_privs in [true, false] {
            bundle.config["process"]["noNewPrivileges"] = json!(no_new_privs);
            assert_eq!(bundle.run(&script).ok(), expected);
            bundle.run_sleeper();
            assert_eq!(bundle.exec(&script).ok(), expected);
            bundle.call(&["delete", "-f", "box"]).ok();
        }
    });
}

#[test]
fn a_seccomp_listener_goes_to_its_agent() {
    bundle_story(async |bundle| {
        let path = scratch().join("agent");
        let agent = davit_linux::socket::listen(&path).unwrap();
        let rules = json!([{"names": ["sethostname"], "action": "SCMP_ACT_NOTIFY"}]);
        bundle.config["linux"]["seccomp"] = json!({"defaultAction": "SCMP_ACT_ALLOW", "listenerPath": path, "listenerMetadata": "hello", "syscalls": rules});
        let pid = bundle.run_sleeper();
        let mut buffer = [0; 4096];
        let (length, fds) =
            davit_linux::socket::receive(agent.accept().unwrap().0, &mut buffer).unwrap();
        let message: serde_json::Value = serde_json::from_slice(&buffer[..length]).unwrap();
        assert_eq!(
            (&message["pid"], &message["metadata"], &message["state"]["id"]),
            (&json!(pid), &json!("hello"), &json!("box"))
        );
        assert!(
            davit_linux::spawn::path_of(&fds[0])
                .read_link()
                .unwrap()
                .to_str()
                .unwrap()
                .contains("seccomp notify")
        );
    });
}

#[test]
fn scheduling_settings_are_applied() {
    bundle_story(async |bundle| {
        bundle.config["process"]["scheduler"] = json!({"policy": "SCHED_BATCH", "nice": 7});
        bundle.config["process"]["ioPriority"] = json!({"class": "IOPRIO_CLASS_BE", "priority": 6});
        bundle.config["linux"]["personality"] = json!({"domain": "LINUX32"});
        let shown = bundle
            .run("cut -d' ' -f19,41 /proc/self/stat; ionice; cat /proc/self/personality")
            .ok();
        assert_eq!(shown, "7 3\nbest-effort: prio 6\n00000008\n");
    });
}
