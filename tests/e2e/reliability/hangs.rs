//! A mount or a plugin that never answers.

use std::os::fd::AsRawFd;

use super::{live, look_around};
use crate::prelude::*;

/// A FUSE file system without a server: all that touches it waits, until this is dropped.
fn hung_mount(path: &Path) -> std::fs::File {
    let device = std::fs::File::options().read(true).write(true).open("/dev/fuse").unwrap();
    let options = format!("fd={},rootmode=40000,user_id=0,group_id=0", device.as_raw_fd());
    std::fs::create_dir(path).unwrap();
    let options = std::ffi::CString::new(options).unwrap();
    rustix::mount::mount("hung", path, "fuse", rustix::mount::MountFlags::empty(), &*options)
        .unwrap();
    device
}

/// Whether a thread of the daemon and a shim are both stuck in the kernel.
fn both_hang(node: &Node) -> bool {
    let threads =
        shell(&format!("cat /proc/{}/task/*/stat /proc/[0-9]*/stat || true", node.daemon_pid()));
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
        let with_volume =
            sleeper("a").with(|config| config.mounts = vec![volume(path.join("data"), "/data")]);

        let (created, started, ()) =
            tokio::join!(node.try_create(&reader, with_volume), node.try_start(&id), async {
                until("both calls to hang", async || both_hang(node)).await;
                look_around(node).await;
                live(node, pod("bystander")).await;
                node.delete_pod(&logger).await;
                drop(devices);
            });
        assert_refused(created, Code::Unknown, "hung/data");
        started.unwrap_err();
        for path in [path, other] {
            rustix::mount::unmount(&path, rustix::mount::UnmountFlags::DETACH).unwrap();
        }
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
