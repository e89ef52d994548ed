use davit_tests::operator::{assert_fails, assert_shows, operator};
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
        let shown = operator("davit image rm app:1 2>&1 >/dev/null");
        assert_shows(
            &shown,
            &["also removed example.test/app:2\n", "also removed docker.io/library/app@"],
        );
        assert_eq!((shown.lines().count(), &*operator("davit image ls -q | wc -l")), (2, "1\n"));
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

/// Pushes an image of its own under each of these names.
async fn push_apps(node: &Node, names: &[&str]) {
    for name in names {
        let fixture = Image::busybox().with("Labels", json!({"name": name}));
        node.registry.push(&format!("library/{name}"), &fixture).await;
    }
}

#[test]
fn several_images_are_pulled_or_loaded_although_one_fails() {
    story(async |node| {
        push_apps(node, &["a:1", "b:1"]).await;
        assert_fails("davit image pull a:1 absent b:1", 1, "1 of 3 could not be pulled");
        operator("for it in a b; do davit image save -o $it.tar $it:1; davit image rm $it:1; done");
        assert_fails(
            "davit image load --pin a.tar absent.tar - <b.tar",
            1,
            "1 of 3 could not be loaded",
        );
        node.restart().await;
        for name in ["a:1", "b:1"] {
            assert!(node.image(name).await.unwrap().pinned);
        }
    });
}

#[test]
fn a_prune_spares_what_is_tagged_pinned_or_in_use() {
    story(async |node| {
        node.settings = "pinned_images = [\"keep*\"]".into();
        node.restart().await;
        push_apps(node, &["keeper:1", "used:1", "old:1", "new:1"]).await;
        operator("davit image pull keeper:1 used:1 old:1 new:1");
        let user = container("a", "true").with(|config| config.image = Some(image("used:1")));
        node.launch(&node.run_pod(host_pod("web")).await, user).await;
        let names = || operator("davit image ls | awk -F '[/:@]' 'NR > 1 { print $3 }' | xargs");

        assert_fails("davit image untag old:1 typo", 1, "nothing was untagged");
        assert_fails("davit image untag $(davit image ls -q | head -1)", 1, "a name is needed");
        operator("davit image untag old:1 used:1 keeper:1");
        assert_eq!(operator("davit image prune --dry-run | wc -l"), "1\n");
        assert_eq!(names(), "busybox keeper new old used\n");
        assert!(operator("davit image prune").ends_with(" freed\n"));
        assert_eq!(names(), "busybox keeper new used\n");
        operator("davit image prune --all");
        assert_eq!(names(), "keeper used\n");
    });
}

#[test]
fn inspect_shows_an_images_documents_as_json() {
    story(async |node| {
        let fixture = Image::busybox().with("Labels", json!({"note": "\u{1b}[2J \u{9b} \u{202e}"}));
        let index = node.registry.push_index("library/app:1", &fixture).await;
        node.pull("app:1").await;
        let text = operator("davit image inspect app:1 busybox");
        assert!(!text.contains(['\u{1b}', '\u{9b}', '\u{202e}']));
        let shown: serde_json::Value = serde_json::from_str(&text).unwrap();
        assert_eq!((&shown[0]["digest"], &shown[0]["config"]), (&json!(index), &fixture.config));
        assert_eq!(shown[0]["manifest"]["layers"][0], fixture.layers[0].descriptor());
        assert_eq!(shown[1]["tags"], json!([BUSYBOX]));
    });
}

#[test]
fn a_file_of_logins_opens_a_private_registry_to_pulls_and_pushes() {
    story(async |_| {
        let config = "{version: 0.1, storage: {inmemory: {}}, http: {addr: '127.0.0.1:5001'}, \
                      auth: {htpasswd: {realm: test, path: users}}}";
        operator(&format!("htpasswd -Bbc users alice secret; echo \"{config}\" >private.yml"));
        let _registry = davit_tests::operator::in_background(
            "private.log",
            "docker-registry serve private.yml",
        );
        davit_tests::operator::shown("private.log", "listening on").await;
        let name = "127.0.0.1:5001/app:1";
        operator("mkdir -p certs.d/127.0.0.1:5001");
        let login =
            json!({"auths": {"127.0.0.1:5001": {"username": "alice", "password": "secret"}}});
        std::fs::write(scratch().join("auth.json"), format!("\u{feff}{login}\r\n")).unwrap();

        assert_fails(&format!("davit image push busybox {name}"), 1, "401");
        operator(&format!("davit image push --auth-file auth.json busybox {name}"));
        assert_fails(&format!("davit image pull {name}"), 1, "401");
        let mixed = format!("echo secret | davit image pull -u ci {name} busybox");
        assert_fails(&mixed, 1, "one password would go to each of");
        let shown = operator(&format!("davit image pull --auth-file auth.json {name} busybox"));
        assert_shows(&shown, &[name, "auth.json has no login for docker.io/library/busybox"]);
        operator(&format!("echo secret | davit image push -u alice {name}"));
    });
}
