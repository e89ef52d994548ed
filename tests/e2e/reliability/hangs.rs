//! A mount or a plugin that never answers.

use std::os::fd::AsRawFd;

use davit_tests::leaks::Census;

use super::{live, look_around};
use crate::prelude::*;

/// A FUSE file system without a server: all that touches it waits, until this is dropped.
fn hung_mount(path: &Path) -> std::fs::File {
    std::fs::create_dir_all(path).unwrap();
    hung_mount_of(path)
}

/// As [`hung_mount`], over a directory or a file that exists.
pub fn hung_mount_of(path: &Path) -> std::fs::File {
    let device = std::fs::File::options().read(true).write(true).open("/dev/fuse").unwrap();
    let mode = if path.is_dir() { libc::S_IFDIR } else { libc::S_IFREG };
    let options = format!("fd={},rootmode={mode:o},user_id=0,group_id=0", device.as_raw_fd());
    let options = std::ffi::CString::new(options).unwrap();
    rustix::mount::mount("hung", path, "fuse", rustix::mount::MountFlags::empty(), &*options)
        .unwrap();
    device
}

pub fn unmount(path: &Path) {
    rustix::mount::unmount(path, rustix::mount::UnmountFlags::DETACH).unwrap();
}

/// Whether a thread of the daemon and one of a shim are both stuck in the kernel.
fn both_hang() -> bool {
    let threads = shell("cat /proc/[0-9]*/task/*/stat || true");
    let stuck = |shim| {
        threads.lines().any(|line| line.contains(") D ") && line.contains("(davit-shim)") == shim)
    };
    stuck(true) && stuck(false)
}

#[test]
fn a_hung_mount_holds_up_only_the_pods_that_use_it() {
    story(async |node| {
        // One each: on a shared one the second to come would wait for a lock, beyond any signal.
        let [path, other] = ["hung", "also-hung"].map(|name| scratch().join(name));
        let devices = [hung_mount(&path), hung_mount(&other)];
        let reader = node.run_pod(host_pod("volume")).await;
        let logs = host_pod("logs")
            .with(|config| config.log_directory = other.join("logs").to_str().unwrap().into());
        let logger = node.run_pod(logs).await;
        let id = node.try_create(&logger, sleeper("a")).await.unwrap();
        // Containers of such an image are made in turn.
        let variables = (0..300).map(|number| format!("V{number}={}", "x".repeat(1000)));
        let heavy = node.provide("heavy", &Image::busybox().with("Env", variables.collect())).await;
        let heavy = sleeper("a").with(|config| config.image = Some(image(&heavy)));
        let with_volume =
            heavy.clone().with(|config| config.mounts = vec![volume(path.join("data"), "/data")]);

        let (created, started, ()) =
            tokio::join!(node.try_create(&reader, with_volume), node.try_start(&id), async {
                until("both calls to hang", async || both_hang()).await;
                look_around(node).await;
                live(node, pod("bystander")).await;
                node.try_create(&node.run_pod(host_pod("heavy")).await, heavy).await.unwrap();
                node.delete_pod(&logger).await;
                drop(devices);
            });
        assert_refused(created, Code::Unknown, "hung/data");
        started.unwrap_err();
        for path in [path, other] {
            unmount(&path);
        }
    });
}

#[test]
fn an_exec_of_a_program_on_a_hung_volume_is_killed_at_its_timeout_or_when_its_client_leaves() {
    story(async |node| {
        let (data, program) = (scratch().join("data"), ["/data/hung/probe"]);
        let device = hung_mount(&data.join("hung"));
        for handler in ["", "runc"] {
            let pod = node.try_run_pod_with(pod(&format!("web{handler}")), handler).await.unwrap();
            let config = sleeper("a").with(|config| config.mounts = vec![volume(&data, "/data")]);
            let id = node.launch(&pod, config).await;
            let pid = node.pid(&id).await;
            let shim = process::find(pid).unwrap().parent;
            let descriptors = || std::fs::read_dir(format!("/proc/{shim}/fd")).unwrap().count();
            let (before, held) = (Census::take(), descriptors());

            assert_refused(
                node.try_exec(&id, &program, 1).await,
                Code::DeadlineExceeded,
                "timed out",
            );
            before.assert_nothing_added().await;

            let (cmd, container_id) = (program.map(Into::into).into(), id.clone());
            let request =
                cri::ExecRequest { container_id, cmd, stdout: true, ..Default::default() };
            let url = node.runtime().exec(request).await.unwrap().into_inner().url;
            let streams =
                davit_stream::Streams { stdin: false, stdout: true, stderr: false, tty: false };
            let client = davit_stream::client::command(&url, streams).await.unwrap();
            let cgroup = davit_linux::cgroup::name_of(pid).unwrap();
            let members = format!("cat /sys/fs/cgroup{}/cgroup.procs", cgroup.display());
            until("the exec's process", async || shell(&members).lines().count() > 1).await;
            drop(client);
            before.assert_nothing_added().await;
            until("the shim to close what it opened", async || descriptors() <= held).await;
            node.delete_pod(&pod).await;
        }
        drop(device);
        unmount(&data.join("hung"));
    });
}

#[test]
fn a_plugin_that_hangs_in_del_holds_up_only_its_pod() {
    story(async |node| {
        let script = r#"case $CNI_COMMAND:$CNI_ARGS in DEL:*=stuck*) touch hangs; until [ -e go ]; do sleep 0.01; done; esac"#;
        node::set_network(&json!([node::script_plugin("slow", script)]));
        let stuck = node.run_pod(pod("stuck")).await;
        tokio::join!(node.delete_pod(&stuck), async {
            until("the plugin to hang", async || scratch().join("hangs").exists()).await;
            look_around(node).await;
            live(node, pod("bystander")).await;
            assert_eq!(node.pod_status(&stuck).await.state(), PodSandboxState::SandboxNotready);
            std::fs::write(scratch().join("go"), "").unwrap();
        });
    });
}
