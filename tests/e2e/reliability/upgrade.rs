//! Other releases' programs and files.

use std::path::PathBuf;

use davit_tests::counter::Counter;
use davit_tests::isolation::Host;
use davit_tests::nri;
use davit_tests::operator::{assert_fails, assert_shows, attempt, operator};
use davit_tests::sandboxed::Kind;

use super::{install, install_as, live};
use crate::prelude::*;
use crate::recovery::everything;
use crate::stats::stats_of;

#[test]
#[ignore = "needs the programs of the last release: make test-upgrade"]
fn replacing_all_three_programs_disturbs_no_pod() {
    let released = std::env::var_os("DAVIT_RELEASED_BIN").expect("run `make test-upgrade`");
    let (released, present) = (PathBuf::from(released), davit_tests::build());
    story(async |node| {
        // The release starts on an empty root, so that the image is of its making too.
        node.crash();
        (node.root, node.build) = (scratch().join("upgraded"), scratch().join("bin"));
        install(&released, &node.build);
        node.restart().await;
        node.pull(BUSYBOX).await;

        let mut survivors = Vec::new();
        for (from, build) in [("released", &present), ("present", &released)] {
            let old = OldPod::run(node, &format!("{from}-a")).await;
            survivors.push(OldPod::run(node, &format!("{from}-b")).await);
            replace_programs(node, build).await;
            old.use_and_remove(node).await;
            live(node, pod("after")).await;
        }
        // The first of these has been through both changes.
        for pod in survivors {
            pod.use_and_remove(node).await;
        }
        // A shim that is too old to take one refuses it, and that is no fault.
        assert!(!node::daemon_log().contains("the new runtime"));
    });
}

#[test]
#[ignore = "needs the programs of the last release: make test-upgrade"]
fn replacing_the_release_leaves_its_images_to_be_mended_by_a_pull_which_bars_the_way_back() {
    let released =
        PathBuf::from(std::env::var_os("DAVIT_RELEASED_BIN").expect("run `make test-upgrade`"));
    story(async |node| {
        let switch_to = async |node: &mut Node, build: &Path| {
            node.build = build.into();
            node.restart().await;
        };
        node.root = scratch().join("upgraded");
        switch_to(node, &released).await;
        node.pull(BUSYBOX).await;
        switch_to(node, &davit_tests::build()).await;
        let pod = node.run_pod(host_pod("web")).await;
        let running = node.launch(&pod, sleeper("a")).await;
        assert_fails(
            "davit image save -o a.tar busybox",
            1,
            "pulling or loading it again will mend",
        );
        operator("davit image tag busybox other; davit image verify; davit image inspect other");
        operator(r#"echo '{"default": [{"type": "reject"}]}' >policy.json"#);
        node.settings = "image_policy = 'policy.json'".into();
        node.restart().await;
        let refusal = node.try_create(&pod, sleeper("b")).await;
        assert_refused(refusal, Code::Unknown, "an earlier release stored it");
        node.settings.clear();
        switch_to(node, &released).await;
        assert!(node.image("other").await.is_some());

        switch_to(node, &davit_tests::build()).await;
        node.pull(BUSYBOX).await;
        operator("davit image save -o a.tar busybox other; davit image verify");
        assert_eq!(node.sh(&running, "id -u app").await, "1000\n");
        node.delete_all_pods().await;
        until("the old tree to go", async || !node.root.join("images/l/0").exists()).await;

        assert!(refusal_of(&released, node).await.contains("version 2, from a newer davit"));
    });
}

#[test]
#[ignore = "needs the programs of the last release: make test-upgrade"]
fn replacing_this_build_with_the_release_is_refused_while_a_pod_is_sandboxed() {
    let released = std::env::var_os("DAVIT_RELEASED_BIN").expect("run `make test-upgrade`");
    story(async |node| {
        node.root = scratch().join("without-images");
        node.settings = Kind::Shim.settings();
        node.restart().await;
        let pod = node.run_pod(host_pod("web")).await;
        assert_shows(&refusal_of(released.as_ref(), node).await, &[&pod, "newer davit"]);
        assert_eq!(node.pod_status(&pod).await.state(), PodSandboxState::SandboxReady);
    });
}

/// What another build says as it refuses to take over. The node's own daemon then comes back.
async fn refusal_of(build: &Path, node: &mut Node) -> String {
    node.crash();
    let ours = node::daemon_command(&node.root, "");
    let mut theirs = std::process::Command::new(build.join("davit"));
    let output = theirs.args(ours.get_args()).current_dir(scratch()).output().unwrap();
    node.restart().await;
    String::from_utf8_lossy(&output.stderr).into()
}

/// The release's shim cannot hold a start half-way.
#[test]
#[ignore = "needs the programs of the last release: make test-upgrade"]
fn replacing_a_davit_without_nri_lets_plugins_into_its_pods_but_with_no_pid_at_a_start() {
    let released = std::env::var_os("DAVIT_RELEASED_BIN").expect("run `make test-upgrade`");
    story(async |node| {
        (node.root, node.build) = (scratch().join("upgraded"), released.into());
        node.restart().await;
        node.pull(BUSYBOX).await;
        let pod = node.run_pod(host_pod("old")).await;
        (node.build, node.settings) = (davit_tests::build(), nri::settings(nri::SOCKET));
        node.restart().await;

        let plugin = crate::nri::join("10-a").await;
        let greeter =
            crate::nri::adjusted(container("a", "echo $A"), json!({"10-a": {"env": ["A=1"]}}));
        assert_eq!(node.output(&pod, greeter).await, "1\n");
        assert_eq!(plugin.heard("StartContainer").await.container().pid, 0);

        plugin.reply("StartContainer", nri::Reply::Error("not today"));
        let id = node.try_create(&pod, sleeper("refused")).await.unwrap();
        assert!(node.try_start(&id).await.unwrap_err().message().contains("not today"));
        assert_eq!(node.status(&id).await.reason, "StartError");
    });
}

/// The lines in which `davit doctor` tells of programs.
fn programs_report() -> String {
    attempt("davit doctor | grep ' programs '").1
}

#[test]
fn a_new_runtime_reaches_running_pods_and_the_doctor_names_what_stays_old() {
    story(async |node| {
        node.build = scratch().join("bin");
        install(&davit_tests::build(), &node.build);
        node.restart().await;
        let shared = pod("web").with(|config| config.namespaces().set_pid(NamespaceMode::Pod));
        let pods = [node.run_pod(shared).await, node.run_pod(host_pod("other")).await];
        let id = node.launch(&pods[0], sleeper("a")).await;
        shell("cd $SCRATCH; ln bin/davit-runtime old");
        install_as(&davit_tests::program("davit-shim"), &node.build.join("davit-shim"));
        assert_shows(&programs_report(), &["ok    programs"]);

        for name in ["davit-shim", "davit-runtime"] {
            shell(&format!("cd $SCRATCH/bin; cp {name} new; echo fix >>new; mv new {name}"));
        }
        assert_shows(&programs_report(), &["the daemon uses an older runtime"]);
        node.restart().await;
        // Whoever still uses the old one now fails.
        shell("chmod 0 $SCRATCH/old");
        assert_eq!(node.sh(&id, "hostname").await, "web\n");
        assert_eq!(node.output(&pods[1], container("new", "echo started")).await, "started\n");
        let report = programs_report();
        assert_shows(&report, &["older shim: ", "/other", "older reaper: ", "/web"]);
        assert!(!report.contains("older runtime"), "{report}");
    });
}

/// Version 1 had one scope for a whole pod.
#[test]
#[ignore = "needs the programs of the last release, in the VM: make test-upgrade"]
fn under_systemd_old_pods_keep_their_layout_and_new_ones_bar_the_way_back() {
    let released = std::env::var_os("DAVIT_RELEASED_BIN").expect("run `make test-upgrade`");
    node::story_on(Host::Systemd, async |node| {
        (node.root, node.build) = (scratch().join("upgraded"), scratch().join("bin"));
        install(released.as_ref(), &node.build);
        node.restart().await;
        node.pull(BUSYBOX).await;
        let old = OldPod::run(node, "old").await;
        replace_programs(node, &davit_tests::build()).await;

        let cgroup_in = async |pod: &str| {
            let id = node.launch(pod, sleeper("added")).await;
            shell(&format!("cat /proc/{}/cgroup", node.pid(&id).await)).replace(&id, "ID")
        };
        let nested = format!("0::/system.slice/davit-pod-{}.scope/davit-ID.scope\n", &old.id[..32]);
        assert_eq!(cgroup_in(&old.id).await, nested);
        let new = node.run_pod(pod("new")).await;
        assert!(cgroup_in(&new).await.ends_with(".slice/cri-containerd-ID.scope\n"));
        old.use_and_remove(node).await;

        let message = refusal_of(released.as_ref(), node).await;
        assert!(message.contains(&format!("pod {new} speaks version 2")), "{message}");
    });
}

/// Installs a build and restarts the daemon, which must then show everything as it was.
async fn replace_programs(node: &mut Node, build: &Path) {
    let before = (everything(node).await, node.image(BUSYBOX).await.unwrap());
    install(build, &node.build);
    // The old daemon goes on with the new shim, until it is restarted.
    assert!(node.runtime_ready().await.status);
    live(node, pod("between")).await;
    process::signal(node.daemon_pid(), Signal::TERM);
    assert!(node.daemon.as_mut().unwrap().0.wait().unwrap().success());
    node.restart().await;
    assert!(node.runtime_ready().await.status);
    assert_eq!((everything(node).await, node.image(BUSYBOX).await.unwrap()), before);
}

/// A pod with a container in each state, which one build makes for another to take over.
struct OldPod {
    id: String,
    name: String,
    counter: Counter,
    running: String,
    created: String,
    exited: String,
}

impl OldPod {
    async fn run(node: &Node, name: &str) -> Self {
        let shared = pod(name).with(|config| config.namespaces().set_pid(NamespaceMode::Pod));
        let id = node.run_pod(shared).await;
        let limited = |mut config: cri::ContainerConfig| {
            config.namespaces().set_pid(NamespaceMode::Pod);
            config.resources().unified = [("cgroup.max.depth".into(), "3".into())].into();
            config
        };
        let running = node.launch(&id, limited(sleeper("running"))).await;
        let late = limited(container("created", "hostname; exec sleep 1000000"));
        let created = node.try_create(&id, late).await.unwrap();
        let exited = node.launch(&id, container("exited", "echo done; exit 3")).await;
        node.exit_of(&exited).await;
        let counter = Counter::start(node, &id).await;
        Self { id, name: name.into(), counter, running, created, exited }
    }

    async fn use_and_remove(self, node: &Node) {
        let hostname = format!("{}\n", self.name);
        self.counter.wait_for_another_line(node).await;
        assert_eq!(node.output(&self.id, container("new", "hostname")).await, hostname);
        assert_eq!(node.status(&self.exited).await.exit_code, 3);
        assert_eq!(node.log(&self.exited).await, "done\n");

        // These two settings need no controller, so every host has them.
        for id in [&self.running, &self.created] {
            let unified = [("cgroup.max.descendants".into(), "5".into())].into();
            let request = cri::UpdateContainerResourcesRequest {
                container_id: id.clone(),
                linux: Some(cri::LinuxContainerResources { unified, ..Default::default() }),
                ..Default::default()
            };
            node.runtime().update_container_resources(request).await.unwrap();
        }
        node.try_start(&self.created).await.unwrap();
        node.wait_for_log(&self.created, &hostname).await;
        for id in [&self.running, &self.created] {
            let script = "hostname; cd /sys/fs/cgroup; cat cgroup.max.depth cgroup.max.descendants";
            assert_eq!(node.sh(id, script).await, format!("{hostname}3\n5\n"));
            assert_eq!(node.try_exec(id, &["sh", "-c", "exit 4"], 0).await.unwrap().exit_code, 4);
            assert!(stats_of(node, id).await.cpu.is_some());
        }

        self.counter.stop_and_check(node).await;
        node.try_stop(&self.running, 0).await.unwrap();
        assert_eq!(node.status(&self.running).await.exit_code, 137);
        for id in [&self.running, &self.exited] {
            node.try_remove(id).await.unwrap();
            assert_refused(node.try_status(id).await, Code::NotFound, id);
        }
        node.delete_pod(&self.id).await;
        assert_refused(node.try_status(&self.created).await, Code::NotFound, &self.created);
        assert_refused(node.try_pod_status(&self.id).await, Code::NotFound, &self.id);
    }
}

/// `root-v1.tar.gz` is a root as version 1 of the formats left it, and must never be rewritten.
///
/// It has the image `registry.test/notes:v1`, whose second layer deletes `/gone` of the first. In
/// the pod `web`, with an address from the plugin `recorder`, one container had exited with 3, one
/// was running and one had not been started.
fn unpack_version_1(node: &mut Node) {
    node.crash();
    node.root = scratch().join("version-1");
    std::fs::write(scratch().join("fixture"), include_bytes!("../../fixtures/root-v1.tar.gz"))
        .unwrap();
    shell(
        "cd $SCRATCH; mkdir -p version-1; tar -xzpf fixture --xattrs --xattrs-include='*' -C version-1",
    );
}

#[test]
fn what_version_1_stored_opens_whole() {
    story(async |node| {
        unpack_version_1(node);
        node::script_plugin("recorder", "echo $CNI_COMMAND >call; cat >>call");
        node.restart().await;

        let (pods, containers) = everything(node).await;
        let [pod] = &pods[..] else { panic!("{pods:?}") };
        assert_eq!((&*pod.metadata.as_ref().unwrap().name, &*pod.labels["app"]), ("web", "notes"));
        assert_eq!(
            (pod.state(), &*pod.network.as_ref().unwrap().ip),
            (PodSandboxState::SandboxNotready, "10.88.0.250")
        );
        let notes = node.image("registry.test/notes:v1").await.unwrap();
        let mut seen = Vec::new();
        for status in &containers {
            assert_eq!((&status.image_id, &status.image_ref), (&notes.id, &notes.repo_digests[0]));
            assert!(
                status.created_at > pod.created_at
                    && status.log_path.starts_with("/var/log/pods/web/")
            );
            seen.push((
                &*status.metadata.as_ref().unwrap().name,
                status.exit_code,
                status.started_at > 0,
            ));
        }
        seen.sort();
        assert_eq!(seen, [("created", 255, false), ("exited", 3, true), ("running", 255, true)]);

        shell(&format!("{} image verify", node.build.join("davit").display()));
        assert_fails("davit image save -o a.tar registry.test/notes:v1", 1, "an earlier release");
        node.pull(BUSYBOX).await;
        let mount =
            cri::Mount { image: Some(image(&notes.id)), readonly: true, ..volume("", "/notes") };
        let reader =
            container("a", "ls /notes; cat /notes/kept").with(|config| config.mounts = vec![mount]);
        assert_eq!(
            node.output(&node.run_pod(host_pod("reader")).await, reader).await,
            "kept\nversion 1\n"
        );

        node.delete_pod(&pod.id).await;
        let call = std::fs::read_to_string(scratch().join("call")).unwrap();
        assert!(call.starts_with("DEL") && call.contains("10.88.0.250/16"), "{call}");
    });
}

#[test]
fn anything_from_a_newer_release_is_refused_untouched() {
    story(async |node| {
        let newer_record =
            |glob| format!("set -- {glob}; printf 'davit\\004 and what may come' >$1");
        let newer_json =
            |glob| format!("set -- {glob}; echo '{{\"version\": 3, \"other\": 1}}' >$1");
        for change in [
            newer_record("pods/*"),
            newer_record("networks/*"),
            newer_record("containers/*/record"),
            newer_json("images/images/*.json"),
            newer_json("images/l/*.json"),
            String::new(),
        ] {
            unpack_version_1(node);
            if change.is_empty() {
                give_the_pod_a_newer_shim(&node.root);
            }
            // A torn record beside it must not be touched either.
            let in_root = |line: &str| shell(&format!("cd {}; {line}", node.root.display()));
            in_root(&format!("touch pods/{}; {change}", "0".repeat(64)));
            let snapshot = || in_root("find . -type f ! -name lock -exec md5sum {} + | sort");
            let before = snapshot();
            let output = node::daemon_command(&node.root, "").output().unwrap();
            let message = String::from_utf8_lossy(&output.stderr);
            let next = if change.contains("printf") { 4 } else { 3 };
            let words = format!("version {next}, from a newer davit");
            assert!(!output.status.success() && message.contains(&words), "{change}: {message}");
            assert_eq!(snapshot(), before);
            std::fs::remove_dir_all(&node.root).unwrap();
        }
        node.root = scratch().join("root");
        node.restart().await;
    });
}

/// Adds field 9, the shim's version, to the pod's record.
fn give_the_pod_a_newer_shim(root: &Path) {
    let path = std::fs::read_dir(root.join("pods")).unwrap().next().unwrap().unwrap().path();
    let body = [&std::fs::read(&path).unwrap()[10..], &[9 << 3, 3]].concat();
    let mut sum = flate2::Crc::new();
    sum.update(&body);
    std::fs::write(path, [b"davit\x01", &sum.sum().to_le_bytes()[..], &body].concat()).unwrap();
}
