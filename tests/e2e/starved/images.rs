//! Images that are made to take the daemon's memory.

use davit_tests::image::{Blob, digest};
use futures_util::future::join_all;

use crate::prelude::*;

const MIB: u64 = 1 << 20;

/// The most memory that the daemon has had so far, in bytes.
pub fn peak_memory(node: &Node) -> u64 {
    let line = shell(&format!("grep VmHWM /proc/{}/status", node.daemon_pid()));
    line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() << 10
}

/// The group 7 lists this member for nearly 10 MiB, and then root. A short name is the dearest.
pub fn with_one_huge_group(member: &str) -> Image {
    let members = format!("{member},").repeat(((10 << 20) - 20) / (member.len() + 1));
    let line = format!("huge:x:7:{members}root\n");
    Image::busybox().layer(Layer::default().file("etc/group", line))
}

/// Layers of a few kilobytes, each of which fills a zstd window of 128 MiB. The zeros follow the
/// tar's end, and so take no disk. Images of different names share no layer.
pub fn with_huge_windows(name: &str, layers: usize) -> Image {
    const BLOCK: usize = 128 << 10;
    let header = |size: usize, flags| ((size << 3 | flags) as u32).to_le_bytes()[..3].to_vec();
    let mut image = Image::default();
    for number in 0..layers {
        let mut tar = Layer::default().file(&format!("{name}-{number}"), "").into_tar();
        // The frame's header, the tar as it is, blocks that repeat a zero, and an empty last one.
        let zeros = [header(BLOCK, 2), vec![0]].concat().repeat(1024);
        let start = vec![0x28, 0xb5, 0x2f, 0xfd, 0, 17 << 3];
        let bytes = [start, header(tar.len(), 0), tar.clone(), zeros, header(0, 1)].concat();
        let mut whole = vec![0; tar.len() + BLOCK * 1024];
        whole[..tar.len()].swap_with_slice(&mut tar);
        image.config["rootfs"]["diff_ids"].as_array_mut().unwrap().push(digest(&whole).into());
        let media_type = "application/vnd.oci.image.layer.v1.tar+zstd".into();
        image.layers.push(Blob { media_type, bytes });
    }
    image
}

/// A configuration with nearly as many values as are allowed, of the kind that is dearest to parse.
pub fn with_dense_configuration(name: &str) -> Image {
    let nested = (0..50).fold(json!(0), |inner, _| json!({"a": inner}));
    Image::default().with("User", json!(name)).with("Padding", json!(vec![nested; 950]))
}

pub fn with_volumes(count: usize) -> Image {
    let volumes = (0..count).map(|number| (format!("/v/{number}"), json!({})));
    Image::busybox().with("Volumes", volumes.collect())
}

/// Pushes the images and then pulls them all at once.
pub async fn pull_at_once(node: &Node, images: &[Image]) {
    let names: Vec<_> =
        images.iter().map(|image| format!("at-once/{}:1", &image.id()[7..19])).collect();
    for (name, image) in names.iter().zip(images) {
        node.registry.push(name, image).await;
    }
    join_all(names.iter().map(|name| node.pull(name))).await;
}

fn from(image_name: &str, name: &str) -> cri::ContainerConfig {
    sleeper(name).with(|config| config.image = Some(image(image_name)))
}

#[track_caller]
fn assert_grew_less(node: &Node, before: u64, mebibytes: u64) {
    let growth = (peak_memory(node) - before) / MIB;
    assert!(growth < mebibytes, "the daemon's peak grew by {growth} MiB");
}

#[test]
fn a_huge_line_of_etc_group_takes_no_memory() {
    story(async |node| {
        let name = node.provide("crowded", &with_one_huge_group(&"a".repeat(30))).await;
        let (pod, before) = (node.run_pod(host_pod("web")).await, peak_memory(node));
        for id in join_all(["a", "b"].map(|one| node.try_create(&pod, from(&name, one)))).await {
            let user = node.status(&id.unwrap()).await.user.unwrap().linux.unwrap();
            assert_eq!(user.supplemental_groups, [0, 7]);
        }
        assert_grew_less(node, before, 16);
    });
}

#[test]
fn layers_with_huge_windows_take_turns() {
    story(async |node| {
        let before = peak_memory(node);
        pull_at_once(node, &["a", "b"].map(|name| with_huge_windows(name, 2))).await;
        assert_grew_less(node, before, 201);
    });
}

#[test]
fn dense_configurations_take_turns() {
    story(async |node| {
        let before = peak_memory(node);
        let images = (0..12).map(|number| with_dense_configuration(&number.to_string()));
        pull_at_once(node, &Vec::from_iter(images)).await;
        assert_grew_less(node, before, 80);
    });
}

#[test]
fn an_image_over_a_limit_is_refused_by_its_name_and_the_others_are_listed() {
    story(async |node| {
        let long = Image::default().with("User", json!("u".repeat(1025)));
        node.registry.push("library/long:1", &long).await;
        assert_refused(node.try_pull("long:1").await, Code::ResourceExhausted, "limit of 1024");
        let list = node.images().list_images(cri::ListImagesRequest::default()).await;
        assert_eq!(list.unwrap().into_inner().images.len(), 1);

        let pod = node.run_pod(host_pod("web")).await;
        let groups: String = (1..1026).map(|gid| format!("g{gid}:x:{gid}:root\n")).collect();
        let deep = "d/".repeat(256) + "last";
        for (layer, volumes, words) in [
            (Layer::default().file("etc/group", groups), json!({}), "limit of 1024 groups"),
            (
                Layer::default().file("etc/passwd", vec![0; 11 << 20]),
                json!({}),
                "limit of 10485760",
            ),
            (Layer::default().dir(&deep, 0o755), json!({"/d": {}}), "limit of 256"),
        ] {
            let name =
                node.provide("app", &Image::busybox().layer(layer).with("Volumes", volumes)).await;
            assert_refused(
                node.try_create(&pod, from(&name, "app")).await,
                Code::ResourceExhausted,
                words,
            );
        }
    });
}

#[test]
fn an_image_that_an_earlier_release_stored_opens_whatever_its_size() {
    story(async |node| {
        node.crash();
        let record = shell(&format!("ls {}/images/images/*.json", node.root.display()));
        let mut json: serde_json::Value =
            std::fs::read_to_string(record.trim()).unwrap().parse().unwrap();
        json["record"]["config"]["user"] = "u".repeat(2 << 20).into();
        std::fs::write(record.trim(), json.to_string()).unwrap();
        node.restart().await;
        assert_eq!(node.image(BUSYBOX).await.unwrap().username.len(), 1024);
        let pod = node.run_pod(host_pod("web")).await;
        let config = container("app", "id -u").with(|config| config.security().run_as_user = id(5));
        assert_eq!(node.output(&pod, config).await, "5\n");
    });
}

#[test]
fn each_of_many_volumes_is_mounted_once() {
    story(async |node| {
        let mut fixture = with_volumes(200);
        fixture.config["config"]["Volumes"]["v/./7/"] = json!({});
        let (name, pod) =
            (node.provide("many", &fixture).await, node.run_pod(host_pod("web")).await);
        let count = container("app", "grep -c ' /v/' /proc/mounts");
        assert_eq!(
            node.output(&pod, count.with(|it| it.image = Some(image(&name)))).await,
            "200\n"
        );
    });
}

#[test]
fn images_are_shown_while_the_store_stalls_and_removals_pile_up() {
    story(async |node| {
        std::fs::create_dir(node::failure_points()).unwrap();
        node.build = davit_tests::debug_build();
        node.restart().await;
        let point = |kind| node::failure_points().join(format!("before 'record the image'.{kind}"));
        std::fs::write(point("stall"), "").unwrap();
        let other = Image::default();
        let others = async {
            until("the stall", async || point("stalled").exists()).await;
            let removals = join_all((0..100).map(|_| node.remove_image("absent")));
            let look = async {
                let list = node.images().list_images(cri::ListImagesRequest::default()).await;
                assert_eq!(list.unwrap().into_inner().images.len(), 1);
                let request =
                    cri::ImageStatusRequest { image: Some(image(BUSYBOX)), verbose: true };
                let status = node.images().image_status(request).await.unwrap().into_inner();
                assert!(status.info["info"].contains("diff_ids"));
                std::fs::remove_file(point("stalled")).unwrap();
            };
            tokio::join!(biased; removals, look);
        };
        tokio::join!(node.provide("other", &other), others);
    });
}
