use davit_tests::operator::operator;
use davit_tests::registry::ADDRESS;

use crate::prelude::*;

#[test]
fn archives_load_from_a_file_a_directory_or_a_pipe_and_run() {
    story(async |node| {
        let fixture = Image::busybox().layer(Layer::default().file("own", "loaded\n"));
        node.registry.push("app:1", &fixture).await;
        for target in [
            "docker-archive:docker.tar:example.test/app:1",
            "oci-archive:oci.tar:example.test/app:1",
            "oci:layout:example.test/app:1",
        ] {
            operator(&format!(
                "skopeo --insecure-policy copy -q --tmpdir . --src-tls-verify=false docker://{ADDRESS}/app:1 {target}"
            ));
        }
        let pod = node.run_pod(host_pod("web")).await;
        for load in [
            "davit image load docker.tar",
            "gzip <docker.tar | davit image load",
            "davit image load - <oci.tar",
            "davit image load layout",
        ] {
            let shown = operator(load);
            assert!(
                shown.contains(" done (")
                    && shown.ends_with(" example.test/app:1\n")
                    && !shown.contains('\u{1b}'),
                "{shown}"
            );
            let config = container("a", "cat /own")
                .with(|config| config.image = Some(image("example.test/app:1")));
            assert_eq!(node.output(&pod, config).await, "loaded\n");
            operator("davit image rm example.test/app:1");
        }
        assert!(
            operator("head -c 9000 oci.tar | davit image load || echo code $?")
                .ends_with("code 1\n")
        );
        assert!(
            operator("davit image load absent.tar || true").contains("absent.tar: no such file")
        );
    });
}

#[test]
fn images_are_pulled_tagged_listed_pinned_and_removed() {
    story(async |node| {
        node.settings = "pinned_images = [\"busybox\"]".into();
        node.restart().await;
        let fixture = Image::busybox().layer(Layer::default().file("own", ""));
        node.registry.push("library/app:1", &fixture).await;
        let shown = operator("davit image pull app:1");
        assert!(
            shown.contains(" reused (")
                && shown.ends_with(&format!("{} docker.io/library/app:1\n", fixture.id())),
            "{shown}"
        );
        let listed = operator(
            "davit image tag app:1 example.test/app:2; davit image ls | awk '{ print $1, $5 }'",
        );
        assert_eq!(
            listed,
            "NAME \ndocker.io/library/app:1 \ndocker.io/library/busybox:latest pinned\nexample.test/app:2 \n"
        );
        assert!(node.image(BUSYBOX).await.unwrap().pinned);

        assert!(operator("davit image rm app:1 typo || true").contains("nothing was removed"));
        assert_eq!(operator("davit image rm app:1 >/dev/null; davit image ls -q | wc -l"), "1\n");
        assert!(
            operator("davit image pull absent || true")
                .starts_with("davit: cannot pull docker.io/library/absent")
        );
        assert!(
            operator("CONTAINER_RUNTIME_ENDPOINT=unix:///run/none davit image ls || true")
                .contains("no daemon answers at /run/none")
        );
    });
}

#[test]
fn a_terminal_gets_a_bar_for_each_layer() {
    story(async |node| {
        node.registry
            .push("library/app:1", &Image::busybox().layer(Layer::default().file("own", "")))
            .await;
        let shown = operator(
            "TERM=xterm script -qec 'stty cols 100 rows 20; davit image pull app:1' /dev/null",
        );
        assert!(shown.contains("reused    [====") && shown.contains("done      [===="), "{shown}");
    });
}

#[test]
fn verify_finds_damage_and_a_pull_repairs_it() {
    story(async |node| {
        assert_eq!(operator("davit image verify"), format!("{BUSYBOX}: sound\n"));
        operator("sed -i s/app/bad/ $(find root/images -name passwd -path '*/etc/*')");
        assert!(operator("davit image verify busybox || echo code $?").contains("DAMAGED"));
        operator("davit image pull busybox; davit image verify");
        assert_eq!(
            node.output(&node.run_pod(host_pod("web")).await, container("a", "id -u app")).await,
            "1000\n"
        );
    });
}
