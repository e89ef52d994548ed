//! The promises of `docs/reliability.md`, beside those that `chaos` and `recovery` test.

mod causes;
mod hangs;
mod health;
mod load;
mod logs;
mod model;
pub mod points;
mod power;
mod upgrade;

use crate::prelude::*;

/// Puts the three programs of a build into a directory, by rename, as a package manager does.
fn install(build: &Path, dir: &Path) {
    std::fs::create_dir_all(dir).unwrap();
    for name in ["davit", "davit-shim", "davit-runtime"] {
        install_as(&build.join(name), &dir.join(name));
    }
}

fn install_as(program: &Path, path: &Path) {
    // By another process, since a child that we fork meanwhile would hold the copy open for writing.
    shell(&format!("cp '{}' '{1}.new'; mv '{1}.new' '{1}'", program.display(), path.display()));
}

/// A pod's whole life, which must meet no error.
pub async fn live(node: &Node, config: cri::PodSandboxConfig) {
    let pod = node.run_pod(config).await;
    let id = node.launch(&pod, sleeper("a").with(|config| config.log_path.clear())).await;
    assert_eq!(node.sh(&id, "echo alive").await, "alive\n");
    node.delete_pod(&pod).await;
}

/// Everything that a kubelet asks for again and again must be answered.
pub async fn look_around(node: &Node) {
    let (mut runtime, mut images) = (node.runtime(), node.images());
    runtime.status(cri::StatusRequest::default()).await.unwrap();
    runtime.list_pod_sandbox(cri::ListPodSandboxRequest::default()).await.unwrap();
    runtime.list_containers(cri::ListContainersRequest::default()).await.unwrap();
    runtime.list_container_stats(cri::ListContainerStatsRequest::default()).await.unwrap();
    runtime.list_pod_sandbox_stats(cri::ListPodSandboxStatsRequest::default()).await.unwrap();
    images.list_images(cri::ListImagesRequest::default()).await.unwrap();
    images.image_fs_info(cri::ImageFsInfoRequest::default()).await.unwrap();
}
