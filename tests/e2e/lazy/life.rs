use davit_tests::operator::{assert_fails, attempt, in_background, shown};

use super::*;
use crate::security::user_namespace;

async fn starts_early_and_ends_ordinary(node: &Node, app: App) {
    let id = app.run(node).await;
    assert_eq!(node.sh(&id, "stat -c '%s %a' /data/a; ls /data").await, "400000 644\na\nb\nc\n");
    assert_eq!(node.status(&id).await.image_id, app.provisional_id);
    assert!(node.image(&app.id).await.is_none(), "its configuration is only a claim so far");
    assert_fails(&format!("davit image save {NAME} >/dev/null"), 1, "still arriving");
    assert_shows(
        &operator(&format!("davit image inspect {NAME}")),
        &["\"arriving\": true", "diff_ids"],
    );

    let reader = waiting_read(node, &id, 'a').await;
    assert_eq!((metric("davit_lazy_images"), metric("davit_lazy_waits")), (1.0, 1.0));
    app.arrive(node).await;
    assert_eq!(reader.await.unwrap(), Ok(()));

    // The first container goes on without helpers, and a second has plain layers.
    assert_reads(node, &id, 'b').await;
    assert_eq!(node.sh(&id, "chmod 600 /data/c; echo >>/data/c; wc -c </data/c").await, "400001\n");
    until("the true id", async || node.status(&id).await.image_id == app.id).await;
    let second = app.launch(node, "b").await;
    assert!(!node.sh(&second, "grep overlay /proc/mounts").await.contains("metacopy=on"));
    assert_reads(node, &second, 'c').await;
    operator(&format!("davit image save {NAME} >/dev/null"));
    assert_eq!(metric(r#"davit_lazy_pulls_total{result="success"}"#), 1.0);
    assert!(metric("davit_lazy_waits") == 0.0 && metric("davit_lazy_wait_seconds_total") > 0.0);

    node.delete_all_pods().await;
    node.remove_image(&app.provisional_id).await;
    assert_eq!(entries(&node.root.join("images/trees")), Vec::<std::path::PathBuf>::new());
}

#[test]
fn a_container_of_a_zstd_chunked_image_starts_before_its_layers_are_there() {
    lazy_story(async |node| starts_early_and_ends_ordinary(node, App::chunked().await).await);
}

#[test]
fn so_does_one_of_an_estargz_image() {
    lazy_story(async |node| {
        starts_early_and_ends_ordinary(
            node,
            App::estargz(&base().lossless_estargz_layer(data())).await,
        )
        .await;
    });
}

#[test]
fn a_user_namespace_and_an_image_volume_see_an_arriving_image_over_a_stored_layer() {
    lazy_story(async |node| {
        let top = data().file("etc/group", "root:x:0:\n").owned_by(7).file("seven", "7");
        let app = App::estargz(&Image::busybox().estargz_layer(top).estargz_layer(data())).await;
        assert_eq!(node.pull(NAME).await, app.provisional_id);
        let pod = node
            .run_pod(pod("a").with(|it| it.namespaces().userns_options = user_namespace()))
            .await;
        let config = sleeper("a").with(|config| {
            config.image = Some(image(NAME));
            config.namespaces().userns_options = user_namespace();
            config.mounts =
                vec![cri::Mount { image: Some(image(NAME)), readonly: true, ..volume("", "/v") }];
        });
        let id = node.launch(&pod, config).await;

        let script = "stat -c %u /seven /v/seven /data/a /bin/sh; cat /seven /v/etc/group /etc/group; echo 8 >/seven";
        assert_eq!(node.sh(&id, script).await, "7\n7\n0\n0\n7root:x:0:\nroot:x:0:\n");
        let reader = waiting_read(node, &id, 'a').await;
        app.arrive(node).await;
        assert_eq!(reader.await.unwrap(), Ok(()));
        node.sh(&id, "cmp /data/b /v/data/b").await;
    });
}

#[test]
fn a_container_that_waits_can_be_stopped_even_behind_anothers_wait() {
    lazy_story(async |node| {
        let app = App::chunked().await;
        let (first, second) = (app.run(node).await, app.launch(node, "b").await);
        let readers =
            [waiting_read(node, &first, 'a').await, waiting_read(node, &second, 'a').await];

        node.try_stop(&second, 0).await.unwrap();

        app.arrive(node).await;
        let [first, second] = readers;
        assert!(first.await.unwrap().is_ok() && second.await.unwrap().is_err());
    });
}

#[test]
fn a_removed_image_goes_on_arriving_only_while_a_container_has_it() {
    lazy_story(async |node| {
        let (app, stored) = (App::chunked().await, entries(&node.root.join("images")));
        node.pull(NAME).await;
        node.remove_image(NAME).await;
        no_trace_of_helpers(node).await;

        let id = app.run(node).await;
        node.remove_image(NAME).await;
        let reader = waiting_read(node, &id, 'a').await;
        turn(Flow::Open);
        no_trace_of_helpers(node).await;
        assert_eq!(reader.await.unwrap(), Ok(()));
        assert_reads(node, &id, 'b').await;
        assert!(node.image(NAME).await.is_none());

        node.delete_all_pods().await;
        let files = || {
            entries(&node.root.join("images"))
                .into_iter()
                .filter(|it| !it.is_dir() || it.is_symlink())
        };
        until("its layers to go", async || files().all(|file| stored.contains(&file))).await;
    });
}

#[test]
fn kept_blobs_are_kept_of_a_lazy_pull_too() {
    lazy_story_with(Host::Private, "keep_layer_blobs = true", async |node| {
        let app = App::chunked().await;
        node.pull(NAME).await;
        app.arrive(node).await;
        let saved = operator(&format!("davit image save {NAME} | tar -xO index.json"));
        assert!(saved.contains(&app.provisional_id), "{saved}");
    });
}

#[test]
fn an_operators_pull_waits_for_all_of_the_image() {
    lazy_story(async |node| {
        let app = App::chunked().await;
        turn(Flow::Open);
        operator(&format!("davit image pull {NAME}"));
        assert_eq!(node.image(NAME).await.unwrap().id, app.id);
    });
}

#[test]
fn the_signature_policy_comes_before_any_index() {
    lazy_story(async |node| {
        let policy = scratch().join("policy.json");
        std::fs::write(&policy, json!({"default": [{"type": "reject"}]}).to_string()).unwrap();
        node.settings += &format!("\nimage_policy = {policy:?}");
        node.restart().await;
        let app = App::chunked().await;

        assert!(
            node.try_pull(NAME).await.unwrap_err().message().contains("SignatureValidationFailed")
        );
        assert_eq!(valve().blob_requests, 0);

        std::fs::write(
            &policy,
            json!({"default": [{"type": "insecureAcceptAnything"}]}).to_string(),
        )
        .unwrap();
        app.run(node).await;
        std::fs::write(&policy, json!({"default": [{"type": "reject"}]}).to_string()).unwrap();
        let config = sleeper("b").with(|it| it.image = Some(image(&app.provisional_id)));
        let refusal =
            node.try_create(&node.run_pod(host_pod("b")).await, config).await.unwrap_err();
        assert!(refusal.message().contains("SignatureValidationFailed"), "{refusal}");
        app.arrive(node).await;
    });
}

#[test]
fn the_doctor_says_why_a_pull_is_an_ordinary_one() {
    lazy_story(async |node| {
        let doctor = |name| attempt(&format!("{} {name}", crate::operator::DOCTOR)).1;
        let app = App::chunked().await;
        assert_shows(&doctor(""), &["lazy", "the kernel does all that lazy pulls need"]);
        assert_shows(
            &doctor(NAME),
            &["lazy", "containers would start while 2 of its 2 layers arrive"],
        );
        let plain = "127.0.0.1:5000/plain:gzip";
        assert_shows(
            &doctor(plain),
            &["would be pulled in full", "it has no zstd:chunked or eStargz index"],
        );

        operator(
            "cp $(command -v sh) kubelet; echo 'imagePullCredentialsVerificationPolicy: AlwaysVerify' >strict",
        );
        for (flags, warns) in [("", true), ("--config $PWD/strict", false)] {
            let _kubelet = in_background("out", &format!("./kubelet -c 'echo up; read x' {flags}"));
            shown("out", "up").await;
            assert_eq!(
                attempt("davit doctor").1.contains("lets any pod on this node use it"),
                warns
            );
        }

        // As on a kernel without FUSE.
        shell("mount --bind /dev/null /dev/fuse");
        node.restart().await;
        assert_shows(&doctor(NAME), &["would be pulled in full", "Linux 6.12", "/dev/fuse"]);
        turn(Flow::Open);
        assert_eq!(node.pull(NAME).await, app.id);
        assert_eq!(metric(r#"davit_lazy_pulls_total{result="declined"}"#), 1.0);
        shell("umount /dev/fuse");
    });
}
