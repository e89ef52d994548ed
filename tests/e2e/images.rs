use davit_tests::image::Compression;
use davit_tests::registry::ADDRESS;

use crate::prelude::*;

async fn used_bytes(node: &Node) -> u64 {
    let reply = node.images().image_fs_info(cri::ImageFsInfoRequest {}).await.unwrap().into_inner();
    let usage = &reply.image_filesystems[0];
    assert!(Path::new(&usage.fs_id.as_ref().unwrap().mountpoint).is_dir());
    usage.used_bytes.unwrap().value
}

fn from(name: &str, script: &str) -> cri::ContainerConfig {
    container("app", script).with(|config| config.image = Some(image(name)))
}

#[test]
fn an_image_has_one_id_under_all_its_names() {
    story(async |node| {
        let fixture = Image::busybox().with("User", json!("1002:7"));
        let digest = node.registry.push("team/app:v1", &fixture).await;
        let direct = format!("{ADDRESS}/team/app:v1");
        for name in [&*direct, "team/app:v1", &format!("mirrored.test/team/app:other@{digest}")] {
            assert_eq!(node.pull(name).await, fixture.id());
        }
        let found = node.image(&fixture.id()[7..19]).await.unwrap();
        assert_eq!(found.repo_tags, [&*direct, "docker.io/team/app:v1"]);
        assert_eq!((found.repo_digests.len(), found.uid, &*found.username), (3, id(1002), ""));
        let all = node
            .images()
            .list_images(cri::ListImagesRequest::default())
            .await
            .unwrap()
            .into_inner()
            .images;
        assert!(all.len() == 2 && all.contains(&found) && found.size > 0);

        for _ in 0..2 {
            node.remove_image("team/app:v1").await;
            assert_eq!(node.image(&direct).await, None);
        }
    });
}

#[test]
fn layers_of_any_compression_stack_with_their_whiteouts() {
    story(async |node| {
        let lower = Layer::default()
            .file("a/gone", "")
            .file("a/kept", "")
            .file("b/hidden", "")
            .file("text", "old");
        let upper = Layer::default()
            .file("a/.wh.gone", "")
            .file("b/.wh..wh..opq", "")
            .file("b/new", "")
            .file("text", "new\n");
        let name = node
            .provide(
                "app",
                &Image::busybox()
                    .compressed_layer(lower, Compression::Zstd)
                    .compressed_layer(upper, Compression::None),
            )
            .await;
        let pod = node.run_pod(host_pod("web")).await;
        assert_eq!(
            node.output(&pod, from(&name, "find /a /b -type f; cat /text; rm /text")).await,
            "/a/kept\n/b/new\nnew\n"
        );
        assert_eq!(node.output(&pod, from(&name, "cat /text")).await, "new\n");
    });
}

#[test]
fn an_image_may_have_as_many_layers_as_the_kernel_stacks() {
    story(async |node| {
        let fixture = (1..500).fold(Image::busybox(), |image, index| {
            image.compressed_layer(
                Layer::default().file(&format!("n/{index}"), ""),
                Compression::None,
            )
        });
        let name = node.provide("tall", &fixture).await;
        assert_eq!(
            node.output(&node.run_pod(host_pod("web")).await, from(&name, "ls /n | wc -l")).await,
            "499\n"
        );
    });
}

#[test]
fn a_shared_layer_is_stored_once_and_outlives_its_images_while_in_use() {
    story(async |node| {
        let alone = used_bytes(node).await;
        let name = node
            .provide("app", &Image::busybox().layer(Layer::default().file("own", "own\n")))
            .await;
        assert!(alone > 1 << 20 && used_bytes(node).await - alone < 1 << 20);
        let pod = node.run_pod(host_pod("web")).await;
        let id = node.try_create(&pod, from(&name, "cat /own")).await.unwrap();
        node.remove_image(&name).await;
        node.remove_image(BUSYBOX).await;

        // A daemon that ends in good order must not take the layers with it either.
        process::signal(node.daemon_pid(), Signal::TERM);
        assert!(node.daemon.as_mut().unwrap().0.wait().unwrap().success());
        node.restart().await;
        node.try_start(&id).await.unwrap();
        node.exit_of(&id).await;
        assert_eq!(node.log(&id).await, "own\n");
        node.try_remove(&id).await.unwrap();
        until("the space to be given back", async || used_bytes(node).await < 1 << 20).await;
    });
}

#[test]
fn a_failed_pull_names_its_cause_and_leaves_no_image() {
    story(async |node| {
        assert_refused(node.try_pull("Not A Name").await, Code::InvalidArgument, "Not A Name");
        assert_refused(node.try_pull("absent:1").await, Code::NotFound, "absent");
        let fixture = Image::default()
            .compressed_layer(Layer::default().file("file", "right"), Compression::None);
        node.registry.push("library/forged:latest", &fixture).await;
        shell(&format!(
            "sed -i s/right/wrong/ {}",
            node.registry.blob_path(&fixture.layers[0]).display()
        ));
        assert_refused(node.try_pull("forged").await, Code::FailedPrecondition, "digest");
        let mut lying = Image::default().layer(Layer::default().file("other", ""));
        lying.config["rootfs"] = fixture.config["rootfs"].clone();
        node.registry.push("library/lying:latest", &lying).await;
        assert_refused(
            node.try_pull("lying").await,
            Code::FailedPrecondition,
            "uncompressed content: wrong digest",
        );
        assert_eq!((node.image("forged").await, node.image("lying").await), (None, None));
    });
}
