//! Project quotas, judged by the file systems' own tools.

use davit_tests::operator::{assert_shows, operator};

use crate::checkpoints::{find_criu, resume};
use crate::daemon::refusal;
use crate::handlers::wrap_crun;
use crate::prelude::*;
use crate::stats::next_figure;

const ANNOTATION: &str = "davit/container-disk-limit";

const FULL: [&str; 2] = ["No space left", "quota exceeded"];

const XFS: &str = "mkfs.xfs -q image";
const EXT4: &str = "mkfs.ext4 -q -O quota,project image";

/// A story on a node whose root is a new file system. `body` gets an image with a `VOLUME`.
fn on_disk(make: &str, option: &str, body: impl AsyncFnOnce(&mut Node, &str)) {
    story(async |node| {
        operator(&format!(
            "truncate -s 400M image; {make}; mkdir disk; mount -o {option} image disk"
        ));
        let usual = std::mem::replace(&mut node.root, scratch().join("disk/root"));
        node.restart().await;
        let tools = Layer::busybox().program("/usr/bin/chattr".as_ref(), "chattr", 0o755).program(
            "/usr/sbin/xfs_io".as_ref(),
            "xfs_io",
            0o755,
        );
        let app = Image::default().layer(tools).with("Volumes", json!({"/data": {}}));
        body(node, &node.provide("app", &app).await).await;
        node.delete_all_pods().await;
        // XFS frees a deleted file's space in the background.
        until("every project to go", async || projects().is_empty()).await;
        node.crash();
        operator("umount disk");
        (node.root, node.settings) = (usual, String::new());
        node.restart().await;
    });
}

/// The id, the kibibytes and the limit of each project that has any.
fn projects() -> Vec<[u64; 3]> {
    let report = operator("repquota --project --no-names --output=csv disk");
    let row = |line: &str| {
        let cells = Vec::from_iter(line.strip_prefix('#')?.split(','));
        Some([0, 3, 5].map(|place| cells[place].parse::<u64>().unwrap()))
    };
    assert!(
        report.starts_with("Project,BlockStatus,FileStatus,BlockUsed,BlockSoftLimit,BlockHard"),
        "{report}"
    );
    report
        .lines()
        .filter_map(row)
        .filter(|[id, used, limit]| *id != 0 && used + limit > 0)
        .collect()
}

fn app(name: &str, image_name: &str) -> cri::ContainerConfig {
    sleeper(name).with(|it| it.image = Some(image(image_name)))
}

fn asking(name: &str, limit: &str) -> cri::PodSandboxConfig {
    host_pod(name).with(|it| drop(it.annotations.insert(ANNOTATION.into(), limit.into())))
}

async fn assert_stopped(node: &Node, id: &str, script: &str, reasons: &[&str]) {
    let reply = node.try_exec(id, &["sh", "-c", script], 0).await.unwrap();
    let said = String::from_utf8_lossy(&reply.stderr);
    assert!(reasons.iter().any(|reason| said.contains(reason)), "`{script}`: {said}");
}

async fn measured_and_capped(node: &mut Node, name: &str) {
    let free = node.launch(&node.run_pod(host_pod("free")).await, app("free", name)).await;
    // No walk finds a file that is open and deleted.
    let script = "fill() { dd if=/dev/zero bs=1M count=1; }; fill >/file; fill >/data/file
        exec 3>/gone; rm /gone; fill >&3; sync; sleep 1000 >/dev/null 2>&1 &";
    node.sh(&free, script).await;
    let (bytes, [[_, kibibytes, limit]]) =
        (next_figure(node, &free).await, projects()[..].try_into().unwrap());
    assert!((3072..3200).contains(&kibibytes) && limit == 0, "{kibibytes} KiB of {limit}");
    // The pod's three files count too.
    assert!((0..=16).contains(&(bytes / 1024 - kibibytes)), "{bytes} bytes");

    wrap_crun(node).await;
    node.settings.insert_str(0, "container_disk_limit = '8Mi'\n");
    node.restart().await;
    let higher = node.try_run_pod(asking("greedy", "9Mi")).await;
    assert_refused(higher, Code::InvalidArgument, "may only lower the node's limit of 8Mi");
    let (usual, modest) =
        (node.run_pod(host_pod("usual")).await, node.run_pod(asking("modest", "2Mi")).await);
    let unconfined = app("full", name).with(|it| it.security().seccomp = None);
    let (neighbour, full) =
        (node.launch(&usual, app("a", name)).await, node.launch(&modest, unconfined).await);
    let mut limits = Vec::from_iter(projects().iter().map(|[.., limit]| *limit));
    limits.sort_unstable();
    assert_eq!(limits, [0, 2048, 2048, 8192, 8192], "of the containers, and of their pods' files");

    let mut guarded = vec![full.clone(), neighbour.clone()];
    for handler in ["runc", "wrapper"] {
        let pod = node.try_run_pod_with(host_pod(handler), handler).await.unwrap();
        guarded.push(node.launch(&pod, app("a", name)).await);
    }
    for id in &guarded {
        for escape in ["/chattr -P /data", "/chattr -p 7 /", "/xfs_io -c 'chproj 7' /data"] {
            assert_stopped(node, id, escape, &["not permitted"]).await;
        }
    }
    node.sh(&free, "/chattr +d /data").await;
    let many = "mkdir /many; seq 600 | xargs -I {} echo /many/{} | xargs touch; rm -r /many";
    assert_stopped(node, &full, many, &FULL).await;
    for path in ["/etc/hosts", "/data/file", "/file"] {
        assert_stopped(node, &full, &format!("dd if=/dev/zero of={path} bs=1M count=3"), &FULL)
            .await;
    }
    node.sh(&neighbour, "dd if=/dev/zero of=/file bs=1M count=3; ip link").await;
    node.try_stop(&full, 0).await.unwrap();
    node.restart().await;
    assert_eq!(node.status(&full).await.exit_code, 137, "its record is not under its limit");
    assert!(next_figure(node, &neighbour).await >= 3 << 20);
}

#[test]
#[ignore = "runs in the VM: make test-quotas"]
fn xfs_measures_and_caps_containers() {
    on_disk(XFS, "prjquota", measured_and_capped);
}

#[test]
#[ignore = "runs in the VM: make test-quotas"]
fn ext4_measures_and_caps_containers() {
    on_disk(EXT4, "prjquota", measured_and_capped);
}

#[test]
#[ignore = "runs in the VM: make test-quotas"]
fn a_restored_containers_volume_is_under_its_cap() {
    on_disk(XFS, "prjquota", async |node, name| {
        find_criu(node).await;
        let script = "echo ready; while :; do sleep 999; done";
        let configs = [container("a", script).with(|it| it.image = Some(image(name)))];
        let (web, dir) = (node.run_pod(asking("web", "2Mi")).await, scratch().join("saved"));
        let id = node.launch(&web, configs[0].clone()).await;
        node.wait_for_log(&id, "ready").await;
        node.try_checkpoint_pod(&web, &[&id], &dir).await.unwrap();

        let uncapped = node.try_restore_pod(&dir, host_pod("free"), &configs).await;
        assert_refused(uncapped, Code::FailedPrecondition, "a disk limit changes the profile");
        let (_, ids) = resume(node, &dir, asking("copy", "2Mi"), &configs).await;
        assert_stopped(node, &ids[0], "dd if=/dev/zero of=/data/file bs=1M count=3", &FULL).await;
    });
}

#[test]
#[ignore = "runs in the VM: make test-quotas"]
fn a_limit_is_refused_where_containers_lie_on_another_disk_than_the_root() {
    on_disk(XFS, "prjquota", async |node, _| {
        node.crash();
        operator("mount -t tmpfs none disk/root/containers");
        let said = refusal(&mut node::daemon_command(&node.root, "container_disk_limit = '8Mi'"));
        assert_shows(&said, &["cannot be enforced", "on another file system"]);
        operator("umount disk/root/containers");
        node.restart().await;
    });
}

#[test]
#[ignore = "runs in the VM: make test-quotas"]
fn a_limit_is_refused_where_projects_are_only_counted_or_the_root_has_one() {
    on_disk(XFS, "pqnoenforce", async |node, _| {
        let refused = node.try_run_pod(asking("web", "2Mi")).await;
        assert_refused(refused, Code::FailedPrecondition, "does not enforce");
        node.crash();
        operator("xfs_io -c 'chproj 7' disk/root");
        let said = refusal(&mut node::daemon_command(&node.root, "container_disk_limit = '8Mi'"));
        assert_shows(&said, &["container_disk_limit cannot be enforced", "belongs to project 7"]);
        operator("xfs_io -c 'chproj 0' disk/root");
        node.restart().await;
    });
}

#[test]
fn a_limit_is_refused_where_the_root_has_no_project_quotas() {
    story(async |node| {
        node.crash();
        operator("mount -t tmpfs none root");
        node.restart().await;
        assert_refused(
            node.try_run_pod(asking("web", "2Mi")).await,
            Code::FailedPrecondition,
            "prjquota",
        );
        assert_refused(
            node.try_run_pod(asking("web", "2 MB")).await,
            Code::InvalidArgument,
            ANNOTATION,
        );
        assert_shows(
            &operator("davit doctor || true"),
            &["quotas", "by a walk", "cannot be capped"],
        );
        node.crash();
        for (limit, why) in
            [("8Mi", "container_disk_limit cannot be enforced"), ("lots", "no size")]
        {
            let settings = format!("container_disk_limit = '{limit}'");
            assert_shows(&refusal(&mut node::daemon_command(&node.root, &settings)), &[why]);
        }
        operator("umount root");
        node.restart().await;
    });
}
