//! `davit image save` and `push`, and the other tools that read what they write.

use davit_tests::image::{Compression, digest};
use davit_tests::judge;
use davit_tests::operator::{assert_fails, assert_shows, in_background, operator};
use davit_tests::registry::ADDRESS;

use crate::prelude::*;

fn app() -> Image {
    Image::busybox().compressed_layer(Layer::default().file("own", "saved\n"), Compression::Zstd)
}

#[test]
fn a_saved_image_is_read_by_skopeo_and_runs_after_a_load() {
    story(async |node| {
        let (index, skopeo) =
            (node.registry.push_index("library/app:1", &app()).await, judge("skopeo"));
        let skopeo = skopeo.display();
        for keeps in [false, true] {
            node.settings = format!("keep_layer_blobs = {keeps}");
            node.restart().await;
            operator("davit image pull app:1; davit image save -o a.tar app:1");
            operator("davit image save app:1 | cmp - a.tar");

            let read = |what| {
                operator(&format!("{skopeo} --tmpdir . inspect --raw {what} oci-archive:a.tar"))
            };
            assert_eq!(digest(read("--config").as_bytes()), app().id());
            assert_eq!(read("").as_bytes() == app().manifest().bytes, keeps);
            operator(&format!(
                "{skopeo} --tmpdir . --insecure-policy copy -q oci-archive:a.tar oci:out:1"
            ));

            operator("davit image rm app:1; davit image load a.tar");
            let pinned = format!("app@{index}");
            let config = container("a", "cat /own").with(|it| it.image = Some(image(&pinned)));
            let pod = node.run_pod(host_pod("web")).await;
            assert_eq!(node.output(&pod, config).await, "saved\n");
            node.delete_pod(&pod).await;
        }
    });
}

#[test]
fn a_failed_save_leaves_no_file_and_spares_the_one_that_was_there() {
    story(async |node| {
        let files = || operator("cd out; grep -r '' . || true");
        operator("mkdir out small; echo earlier >out/a.tar; mount -t tmpfs -o size=64k none small");
        assert_fails(
            "davit image save -o out/a.tar busybox absent",
            1,
            "no image named \"absent\"",
        );
        assert_fails("davit image save -o small/a.tar busybox", 1, "no space left");
        assert_eq!(operator("ls -A small; umount small"), "");
        assert_fails("davit image save -o out busybox", 1, "is a directory");
        assert_fails("script -qec 'davit image save busybox' /dev/null", 1, "name a file with -o");

        // The daemon cannot get past a recipe that is a pipe, so each save stops in its middle.
        operator("cd root/images/l; mv 0.recipe recipe; mkfifo 0.recipe");
        for victim in ["the command", "the daemon"] {
            let mut save = in_background("save.log", "davit image save -o out/a.tar busybox");
            until("the save to begin", async || operator("ls -A out").contains(".partial")).await;
            match victim {
                "the daemon" => node.crash(),
                _ => process::signal(save.0.id().cast_signed(), Signal::INT),
            }
            assert_eq!(save.0.wait().unwrap().code(), Some(1), "{victim}");
            assert_eq!(files(), "./a.tar:earlier\n", "{victim}");
        }
        operator("cd root/images/l; mv recipe 0.recipe");
        node.restart().await;
        operator(
            "davit image verify; davit image save -o out/a.tar busybox; tar -tf out/a.tar index.json",
        );
    });
}

#[test]
fn an_image_is_pushed_under_its_own_name_or_another() {
    story(async |node| {
        node.registry.push("library/app:1", &app()).await;
        operator("davit image pull app:1; davit image save -o a.tar app:1");
        operator("mkdir old; tar -xf a.tar -C old; rm old/index.json; davit image rm app:1");
        operator("davit image load old");

        assert_fails("davit image push app:1", 1, "no endpoint the capability \"push\"");
        operator(
            r#"echo 'capabilities = ["pull", "resolve", "push"]' >>certs.d/_default/hosts.toml"#,
        );
        let shown = operator(&format!("davit image push app:1 {ADDRESS}/copy:2"));

        assert_shows(
            &shown,
            &[" sending (", " done (", "sha256:", &format!(" {ADDRESS}/copy:2\n")],
        );
        assert_eq!(node.pull(&format!("{ADDRESS}/copy:2")).await, app().id());
        assert!(operator("davit image push app:1").ends_with(" docker.io/library/app:1\n"));
        assert_fails(&format!("davit image push {:.12}", &app().id()[7..]), 1, "a name is needed");
    });
}
