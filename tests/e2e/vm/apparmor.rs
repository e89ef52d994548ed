use cri::security_profile::ProfileType;

use crate::prelude::*;

#[test]
#[ignore = "runs in the VM: make test-vm"]
fn containers_get_the_default_profile_a_named_one_or_none() {
    story(async |node| {
        shell(
            "echo 'profile davit-test flags=(attach_disconnected) { file, signal, deny /tmp/** w, }' | apparmor_parser -r",
        );
        let pod = node.run_pod(host_pod("web")).await;
        let with = |kind: Option<ProfileType>, name: &str| {
            sleeper(&format!("{kind:?}{name}")).with(|config| {
                config.security().apparmor = kind.map(|kind| cri::SecurityProfile {
                    profile_type: kind.into(),
                    localhost_ref: name.into(),
                });
                config.security().capabilities.get_or_insert_default().add_capabilities =
                    vec!["SYS_ADMIN".into()];
            })
        };
        let script = "cat /proc/self/attr/current; for act in 'mount -t tmpfs x /root' 'touch /tmp/x' 'echo 9 >/proc/sys/kernel/msgmni' 'echo 9 >/proc/self/oom_score_adj'; do
            sh -c \"$act\" 2>/dev/null && printf y || printf n; done";
        for (kind, name, expected) in [
            (None, "", "davit-default (enforce)\nnyny"),
            (Some(ProfileType::Unconfined), "", "unconfined\nyyyy"),
            (Some(ProfileType::Localhost), "davit-test", "davit-test (enforce)\nnnyy"),
        ] {
            let id = node.launch(&pod, with(kind, name)).await;
            assert_eq!(node.sh(&id, script).await, expected);
            assert_eq!(
                shell(&format!("cat /proc/{}/attr/current", node.pid(&id).await)).lines().next(),
                expected.lines().next()
            );
        }
        assert_refused(
            node.try_create(&pod, with(Some(ProfileType::Localhost), "absent")).await,
            Code::FailedPrecondition,
            "not loaded",
        );
    });
}

/// Only Linux 6.17 and later would show its absence, by denying Unix sockets.
#[test]
#[ignore = "runs in the VM: make test-vm"]
fn the_default_profile_names_its_abi() {
    story(async |node| {
        shell(
            r#"cd $SCRATCH; parser=$(command -v apparmor_parser); cp $parser parser
            printf '#!/bin/sh\ntee %s/profile | %s/parser "$@"' $PWD $PWD >spy
            chmod +x spy; mount --bind spy $parser"#,
        );
        node.output(&node.run_pod(host_pod("web")).await, container("a", "true")).await;
        let seen = shell("umount $(command -v apparmor_parser); head -n 1 $SCRATCH/profile");
        assert_eq!(seen, "abi <abi/3.0>,\n");
    });
}

#[test]
#[ignore = "runs in the VM: make test-vm"]
fn the_default_profile_comes_back_after_it_is_unloaded() {
    story(async |node| {
        let pod = node.run_pod(host_pod("web")).await;
        for name in ["before", "after"] {
            let label = node.output(&pod, container(name, "cat /proc/self/attr/current")).await;
            assert_eq!(label, "davit-default (enforce)\n");
            shell("printf davit-default >/sys/kernel/security/apparmor/.remove");
        }
    });
}

#[test]
#[ignore = "runs in the VM: make test-vm"]
fn the_default_profile_reaches_stacked_labels_but_not_the_host() {
    story(async |node| {
        node.output(&node.run_pod(host_pod("web")).await, container("a", "true")).await;
        shell(
            "echo 'profile a-runtime flags=(attach_disconnected) { capability, file, signal, ptrace, }' | apparmor_parser -r",
        );
        for (label, expected) in [
            ("davit-default//&unconfined", "yy"),
            ("a-runtime//&davit-default", "yy"),
            ("a-runtime", "nn"),
            ("unconfined", "nn"),
        ] {
            let probe = "kill -CONT $0 && printf y || printf n; cat /proc/$0/environ >/dev/null && printf y || printf n";
            let script = format!(
                "aa-exec -p '{label}' -- sh -c 'echo $$; exec sleep 1000' | {{
                     read pid; aa-exec -p davit-default -- sh -c '{probe}' $pid 2>/dev/null; kill $pid
                 }}"
            );
            assert_eq!(shell(&script), expected, "{label}");
        }
    });
}
