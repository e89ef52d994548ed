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
