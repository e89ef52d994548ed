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

#[test]
fn a_capability_that_cannot_be_granted_is_only_a_warning() {
    bundle_story(async |bundle| {
        bundle.push("/process/capabilities/bounding", json!("CAP_FROM_THE_FUTURE"));
        bundle.push("/process/capabilities/ambient", json!("CAP_CHOWN"));
        let outcome = bundle.run("grep CapAmb /proc/self/status");
        for words in ["CAP_FROM_THE_FUTURE", "can't raise ambient capability CAP_CHOWN"] {
            assert!(outcome.stderr.contains(words), "{outcome:?}");
        }
        assert_eq!(outcome.ok(), "CapAmb:\t0000000000000000\n");
    });
}

#[test]
fn an_exec_keeps_the_confinement_that_its_process_leaves_unsaid() {
    bundle_story(async |bundle| {
        let first = &mut bundle.config["process"];
        first["user"]["umask"] = json!(0o77);
        first["oomScoreAdj"] = json!(321);
        first["ioPriority"] = json!({"class": "IOPRIO_CLASS_IDLE"});
        first["scheduler"] = json!({"policy": "SCHED_BATCH", "nice": 7});
        bundle.run_sleeper();
        let script = "echo $(umask) $(cat /proc/self/oom_score_adj) $(ionice) $(cut -d' ' -f19 /proc/self/stat) $(grep CapBnd /proc/self/status)";
        let mut process = json!({"cwd": "/", "env": ["PATH=/bin"], "args": ["sh", "-c", script]});
        assert_eq!(
            bundle.exec_process(process.clone()).ok(),
            "0077 321 idle 7 CapBnd: 0000000020000420\n"
        );
        process["capabilities"] = json!({});
        assert_eq!(bundle.exec_process(process).ok(), "0077 321 idle 7 CapBnd: 0000000000000000\n");
    });
}

#[test]
fn a_process_gets_every_cpu_unless_an_exec_names_some() {
    bundle_story(async |bundle| {
        let show = "grep Cpus_allowed_list /proc/self/status";
        let (all, first) = (shell(show), "Cpus_allowed_list:\t0\n");
        assert_ne!(all, first, "this test needs two CPUs");
        bundle.set_script(show);
        assert_eq!(bundle.shell("taskset -c 0 $OCI run box"), all);
        bundle.run_sleeper();
        assert_eq!(bundle.shell(&format!("taskset -c 0 $OCI exec box {show}")), all);
        let process = json!({"cwd": "/", "args": ["/bin/sh", "-c", show], "execCPUAffinity": {"initial": "1", "final": "0"}});
        assert_eq!(bundle.exec_process(process).ok(), first);
    });
}

#[test]
fn a_memory_policy_binds_the_first_process_and_execs() {
    bundle_story(async |bundle| {
        let show = "head -1 /proc/self/numa_maps | cut -d' ' -f2";
        for (policy, words) in [
            (json!({}), "invalid memory policy mode"),
            (
                json!({"mode": "MPOL_BIND", "nodes": "0", "flags": ["odd"]}),
                "invalid memory policy flag",
            ),
            (json!({"mode": "MPOL_DEFAULT", "nodes": "0-2"}), "requires 0 nodes but got 3"),
        ] {
            bundle.config["linux"]["memoryPolicy"] = policy;
            bundle.run(show).fails_with(words);
        }
        bundle.config["linux"]["memoryPolicy"] =
            json!({"mode": "MPOL_BIND", "nodes": "0", "flags": ["MPOL_F_STATIC_NODES"]});
        assert_eq!(bundle.run(show).ok(), "bind=static:0\n");
        bundle.run_sleeper();
        assert_eq!(bundle.exec(show).ok(), "bind=static:0\n");
    });
}

#[test]
fn a_container_has_a_session_keyring_of_its_own_unless_told_not_to() {
    bundle_story(async |bundle| {
        // Keyrings belong to no namespace that a test has, so the name must be unique.
        let id = scratch().file_name().unwrap().to_str().unwrap().to_owned();
        bundle.config["linux"]["maskedPaths"] = json!([]);
        bundle.set_script(&format!("grep -c _ses.{id}: /proc/keys || true"));
        assert_eq!(bundle.call(&["run", "--no-new-keyring", &id]).ok(), "0\n");
        assert_eq!(bundle.call(&["run", &id]).ok(), "1\n");
    });
}
