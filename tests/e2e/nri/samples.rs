//! NRI's own sample plugins, from PATH.

use std::path::PathBuf;

use davit_tests::nri::PLUGIN_DIR;
use davit_tests::operator::{assert_shows, in_background};

use super::*;

/// The first program of this name that speaks NRI: util-linux has a `logger` too.
fn sample(name: &str) -> PathBuf {
    let speaks_nri = |path: &PathBuf| {
        let mut grep = std::process::Command::new("grep");
        path.is_file() && grep.args(["-qF", nri::PLUGIN]).arg(path).status().unwrap().success()
    };
    let path = std::env::var_os("PATH").unwrap();
    let found = std::env::split_paths(&path).map(|dir| dir.join(name)).find(speaks_nri);
    found.unwrap_or_else(|| panic!("NRI's {name} is not on PATH; it comes with containerd/nri"))
}

#[test]
#[ignore = "needs NRI's sample plugins: make nri-plugins"]
fn the_device_injector_the_ulimit_adjuster_and_the_logger_run_unchanged() {
    let [injector, adjuster, logger] = ["device-injector", "ulimit-adjuster", "logger"].map(sample);
    // Where they look by default, in the node's own /run.
    node::story_with(Host::usual(), &settings("/var/run/nri/nri.sock"), async |node| {
        shell(&format!("install -D {adjuster:?} {PLUGIN_DIR}/20-ulimit-adjuster"));
        node.restart().await;
        let earlier = node.run_pod(host_pod("earlier")).await;
        let _injector = in_background("injector.log", &format!("{injector:?} -idx 10"));
        let _logger = in_background("logger.log", &format!("{logger:?} -idx 90 -add-env LOGGER"));
        let names = ["10-device-injector", "20-ulimit-adjuster", "90-logger"];
        until("the plugins", async || {
            let report = diagnosis();
            names.iter().all(|name| report.contains(name))
        })
        .await;

        specify("a", json!({"env": ["CARD=a"]}));
        shell("mkdir $SCRATCH/shared; echo mounted >$SCRATCH/shared/file");
        let mount = json!({"source": scratch().join("shared"), "destination": "/shared", "type": "bind", "options": ["bind"]});
        let annotations = [
            ("required-plugins", json!(names)),
            ("devices", json!([{"path": "/dev/injected", "type": "c", "major": 1, "minor": 5}])),
            ("mounts", json!([mount])),
            ("cdi-devices", json!(["vendor.test/card=a"])),
            ("io-priority", json!({"class": "IOPRIO_CLASS_BE", "priority": 6})),
            ("scheduling-policy", json!({"policy": "SCHED_BATCH", "nice": 7})),
            ("ulimits", json!([{"type": "nofile", "soft": 123, "hard": 456}])),
        ];
        let annotations = annotations
            .map(|(key, value)| (format!("{key}.noderesource.dev/container.a"), value.to_string()));
        let config = pod("web").with(|config| config.annotations = annotations.into());
        let pod = node.run_pod(config).await;
        let script =
            "echo $(head -c 3 /dev/injected | wc -c) $(cat /shared/file) $CARD ${LOGGER%-*}
            echo $(ionice) $(cut -d' ' -f19,41 /proc/self/stat) $(ulimit -Sn) $(ulimit -Hn)";
        assert_eq!(
            node.output(&pod, container("a", script)).await,
            "3 mounted a logger-pid\nbest-effort: prio 6 7 3 123 456\n"
        );
        node.delete_pod(&pod).await;

        let events = "RunPodSandbox CreateContainer PostCreateContainer StartContainer \
            PostStartContainer StopContainer RemoveContainer StopPodSandbox RemovePodSandbox";
        let events: Vec<_> = events.split(' ').map(|event| format!("\"{event}: pod:")).collect();
        let parts =
            ["davit", "Synchronize", &earlier].into_iter().chain(events.iter().map(String::as_str));
        assert_shows(&note("logger.log"), &parts.collect::<Vec<_>>());
        installed::uninstall(node).await;
    });
}
