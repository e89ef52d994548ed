//! Settings that change what containers get, where containerd has no key to compare them with.

use davit_tests::operator::{assert_shows, attempt};

use crate::prelude::*;

#[test]
fn any_rlimit_has_a_soft_and_a_hard_default_which_an_exec_gets_too() {
    story(async |node| {
        node.settings = "open_files_limit = 99\n[rlimits]\nnofile = { soft = 512, hard = 2048 }
            msgqueue = { soft = 0, hard = 1024 }\ncpu = { soft = 600, hard = -1 }"
            .into();
        node.restart().await;
        let id = node.launch(&node.run_pod(host_pod("web")).await, sleeper("app")).await;
        for process in ["1", "self"] {
            let script = format!("grep -E 'cpu time|msgq|open' /proc/{process}/limits | tr -s ' '");
            assert_eq!(
                node.sh(&id, &script).await,
                "Max cpu time 600 unlimited seconds \nMax open files 512 2048 files \nMax msgqueue size 0 1024 bytes \n"
            );
        }
    });
}

#[test]
fn a_handler_can_be_davits_own_runtime_with_other_settings() {
    story(async |node| {
        node.settings =
            "handlers.nested = { path = 'davit-runtime', cgroup_writable = true }".into();
        node.restart().await;
        let pod = node.try_run_pod_with(pod("web"), "nested").await.unwrap();
        node.output(&pod, container("app", "mkdir /sys/fs/cgroup/a")).await;
    });
}

#[test]
fn a_handlers_missing_program_is_named_to_its_pods_and_by_the_doctor() {
    story(async |node| {
        node.settings = "handlers.gpu = '/absent/runtime'".into();
        node.restart().await;
        let refused = node.try_run_pod_with(pod("web"), "gpu").await;
        assert_refused(refused, Code::FailedPrecondition, "/absent/runtime");
        assert_shows(&attempt("davit doctor").1, &["warn  handler", "/absent/runtime"]);
    });
}

#[test]
fn a_file_of_logins_is_consulted_by_the_kubelets_pulls() {
    story(async |node| {
        let file = scratch().join("config.json");
        node.settings = format!("auth_file = {file:?}\nmax_downloads = 1");
        node.restart().await;
        let refusal = node.try_pull(BUSYBOX).await.unwrap_err();
        assert!(refusal.message().contains(file.to_str().unwrap()), "{refusal}");
        std::fs::write(file, r#"{"auths": {}}"#).unwrap();
        node.provide("two", &Image::busybox().layer(Layer::default().file("a", "b"))).await;
    });
}
