use davit_tests::bundle::{Bundle, bundle_story};
use serde_json::Value;

use crate::prelude::*;

/// How a shell reports a death by `SIGSYS`.
const KILLED: i32 = 128 + libc::SIGSYS;

fn allow_all_but(bundle: &mut Bundle, rule: Value) {
    bundle.config["linux"]["seccomp"] =
        json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]});
}

/// Denies all but what the runtime and the probe need.
fn allow_just_enough(bundle: &mut Bundle) {
    let names = "access arch_prctl brk capget capset close dup2 dup3 epoll_ctl epoll_pwait execve exit exit_group \
        faccessat faccessat2 fcntl fstat fstatfs futex getcwd getdents64 getegid geteuid getgid getpid getppid \
        getrandom gettid getuid ioctl madvise mmap mprotect munmap nanosleep newfstatat openat poll ppoll prctl \
        pread64 prlimit64 read readlinkat rseq rt_sigaction rt_sigprocmask rt_sigreturn sched_getaffinity \
        sched_yield set_robust_list set_tid_address sigaltstack tgkill write openat2 statx";
    let rule =
        json!({"names": names.split_whitespace().collect::<Vec<_>>(), "action": "SCMP_ACT_ALLOW"});
    bundle.config["linux"]["seccomp"] =
        json!({"defaultAction": "SCMP_ACT_ERRNO", "syscalls": [rule]});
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
fn a_notified_call_fails_once_its_agent_has_gone() {
    bundle_story(async |bundle| {
        let path = scratch().join("agent");
        let agent = davit_linux::socket::listen(&path).unwrap();
        allow_all_but(bundle, json!({"names": ["getsid"], "action": "SCMP_ACT_NOTIFY"}));
        bundle.config["linux"]["seccomp"]["listenerPath"] = json!(path);
        let leaves = std::thread::spawn(move || {
            davit_linux::socket::receive(agent.accept().unwrap().0, &mut [0; 4096]).unwrap();
        });
        let script = format!("probe syscall {}", libc::SYS_getsid);
        assert_eq!(bundle.run(&script).ok(), format!("{}\n", libc::ENOSYS));
        leaves.join().unwrap();
        bundle.run("true").fails_with("failed to connect with seccomp agent");
    });
}

#[test]
fn each_operator_compares_an_argument() {
    bundle_story(async |bundle| {
        let script =
            format!("for n in 4 5 6; do probe syscall {} 0 $n; done | xargs", libc::SYS_getsid);
        for (operator, expected) in [
            ("EQ", "0 42 0"),
            ("NE", "42 0 42"),
            ("LT", "42 0 0"),
            ("LE", "42 42 0"),
            ("GT", "0 0 42"),
            ("GE", "0 42 42"),
            ("MASKED_EQ", "42 0 42"),
        ] {
            let test = json!({"index": 1, "value": 5, "valueTwo": 4, "op": format!("SCMP_CMP_{operator}")});
            allow_all_but(
                bundle,
                json!({"names": ["getsid"], "action": "SCMP_ACT_ERRNO", "errnoRet": 42, "args": [test]}),
            );
            assert_eq!(bundle.run(&script).ok().trim(), expected, "{operator}");
        }
    });
}

#[test]
fn each_action_has_its_effect() {
    bundle_story(async |bundle| {
        bundle.push("/process/rlimits", json!({"type": "RLIMIT_CORE"}));
        let script = format!("probe syscall {} || echo $?", libc::SYS_getsid);
        for (action, expected) in [
            ("LOG", 0),
            ("ERRNO", libc::EPERM),
            ("TRACE", libc::ENOSYS),
            ("TRAP", KILLED),
            ("KILL", KILLED),
            ("KILL_THREAD", KILLED),
            ("KILL_PROCESS", KILLED),
        ] {
            allow_all_but(
                bundle,
                json!({"names": ["getsid"], "action": format!("SCMP_ACT_{action}")}),
            );
            assert_eq!(bundle.run(&script).ok(), format!("{expected}\n"), "{action}");
        }
    });
}

#[test]
fn a_call_newer_than_the_profile_is_unknown_and_an_older_one_denied() {
    bundle_story(async |bundle| {
        allow_just_enough(bundle);
        for (call, errno) in
            [(libc::SYS_getsid, libc::EPERM), (libc::SYS_mount_setattr, libc::ENOSYS)]
        {
            bundle.config["process"]["args"] = json!(["probe", "syscall", call.to_string()]);
            assert_eq!(bundle.call(&["run", "box"]).ok(), format!("{errno}\n"));
        }
    });
}

#[test]
#[cfg(target_arch = "x86_64")]
fn rules_hold_for_each_listed_architecture_and_any_other_is_fatal() {
    bundle_story(async |bundle| {
        const X32: libc::c_long = 0x4000_0000;
        bundle.push("/process/rlimits", json!({"type": "RLIMIT_CORE"}));
        allow_all_but(
            bundle,
            json!({"names": ["getsid"], "action": "SCMP_ACT_ERRNO", "errnoRet": 42}),
        );
        let script = format!("probe syscall {} || echo $?", X32 | libc::SYS_getsid);
        assert_eq!(bundle.run(&script).ok(), format!("{KILLED}\n"));
        bundle.config["linux"]["seccomp"]["architectures"] =
            json!(["SCMP_ARCH_X86_64", "SCMP_ARCH_X86", "SCMP_ARCH_X32", "SCMP_ARCH_AARCH64"]);
        assert_eq!(bundle.run(&script).ok(), "42\n");
    });
}

/// Makes the container's process a 32-bit Arm program that makes one call, and exits with its errno.
#[cfg(target_arch = "aarch64")]
fn call_as_32_bit_arm(bundle: &mut Bundle, call: u32) {
    const BASE: u32 = 0x1_0000;
    const HEADERS: u32 = 52 + 32;
    let code = [
        0xe3a0_0000, // mov r0, #0
        0xe59f_7014, // ldr r7, call
        0xef00_0000, // svc #0
        0xe350_0000, // cmp r0, #0
        0xb260_0000, // neglt r0, r0
        0xa3a0_0000, // movge r0, #0
        0xe3a0_7001, // mov r7, #1, which is exit
        0xef00_0000, // svc #0
        call,
    ];
    let size = HEADERS + size_of_val(&code) as u32;
    let identity = [u32::from_le_bytes(*b"\x7fELF"), 0x01_0101, 0, 0];
    // An executable for Arm's EABI 5, with one segment that holds the whole file.
    let header = [2 | 40 << 16, 1, BASE + HEADERS, 52, 0, 5 << 24, 52 | 32 << 16, 1, 0];
    let segment = [1, 0, BASE, BASE, size, size, 5, BASE];
    let words = [&identity[..], &header, &segment, &code].concat();
    let path = bundle.rootfs().join("call");
    std::fs::write(&path, words.into_iter().flat_map(u32::to_le_bytes).collect::<Vec<_>>())
        .unwrap();
    shell(&format!("chmod 755 {}", path.display()));
    bundle.config["process"]["args"] = json!(["/call"]);
}

#[test]
#[cfg(target_arch = "aarch64")]
#[ignore = "needs a CPU that runs 32-bit Arm programs: make test-arm64"]
fn rules_hold_for_32_bit_arm_if_it_is_listed_and_otherwise_it_is_fatal() {
    bundle_story(async |bundle| {
        let (getpid, getsid, mount_setattr, set_tls) = (20, 147, 442, 0xf_0005);
        let errno = |bundle: &mut Bundle, call| {
            call_as_32_bit_arm(bundle, call);
            bundle.call(&["run", "box"]).code
        };
        let both = json!(["SCMP_ARCH_AARCH64", "SCMP_ARCH_ARM"]);
        bundle.push("/process/rlimits", json!({"type": "RLIMIT_CORE"}));
        assert_eq!(errno(bundle, getsid), 0);

        allow_all_but(
            bundle,
            json!({"names": ["getsid"], "action": "SCMP_ACT_ERRNO", "errnoRet": 42}),
        );
        assert_eq!(errno(bundle, getpid), KILLED);
        bundle.config["linux"]["seccomp"]["architectures"] = both.clone();
        assert_eq!([getpid, getsid].map(|call| errno(bundle, call)), [0, 42]);

        // Arm's private calls have the highest numbers, and yet are old.
        allow_just_enough(bundle);
        bundle.config["linux"]["seccomp"]["architectures"] = both;
        assert_eq!(errno(bundle, set_tls), libc::EPERM);
        let rule = json!({"names": ["set_tls"], "action": "SCMP_ACT_ALLOW"});
        bundle.push("/linux/seccomp/syscalls", rule);
        assert_eq!(
            [set_tls, getsid, mount_setattr].map(|call| errno(bundle, call)),
            [0, libc::EPERM, libc::ENOSYS]
        );
    });
}

#[test]
fn a_filters_flags_reach_the_kernel() {
    bundle_story(async |bundle| {
        allow_all_but(bundle, json!({"names": ["getsid"], "action": "SCMP_ACT_ERRNO"}));
        // The kernel reports only this one of them.
        for (flag, shown) in
            [("LOG", libc::SECCOMP_FILTER_FLAG_LOG), ("TSYNC", 0), ("SPEC_ALLOW", 0)]
        {
            bundle.config["linux"]["seccomp"]["flags"] =
                json!([format!("SECCOMP_FILTER_FLAG_{flag}")]);
            let pid = bundle.run_sleeper();
            let probe = davit_tests::image::probe();
            assert_eq!(
                shell(&format!("{} seccomp-flags {pid}", probe.display())),
                format!("{shown}\n")
            );
            bundle.call(&["delete", "-f", "box"]).ok();
        }
    });
}

#[test]
fn a_start_hook_from_the_image_runs_under_the_filter() {
    bundle_story(async |bundle| {
        bundle.push("/process/rlimits", json!({"type": "RLIMIT_CORE"}));
        allow_all_but(bundle, json!({"names": ["getsid"], "action": "SCMP_ACT_KILL"}));
        let hook = json!({"path": "/bin/probe", "args": ["probe", "syscall", libc::SYS_getsid.to_string()]});
        bundle.config["hooks"] = json!({"startContainer": [hook]});
        bundle.run("true").fails_with("bad system call");
    });
}
