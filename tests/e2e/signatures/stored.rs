//! Images that are on the node already, or that come from an archive.

use super::*;

async fn pull_in(node: &Node, namespace: &str, name: &str) -> Result<String, Status> {
    let (image, sandbox_config) = (Some(image(name)), Some(pod_in(namespace)));
    let request = cri::PullImageRequest { image, sandbox_config, ..Default::default() };
    Ok(node.images().pull_image(request).await?.into_inner().image_ref)
}

fn close_registry() {
    front().fails = Some(("/", 403));
}

#[test]
fn an_image_that_is_there_already_is_judged_at_each_pull_and_each_container() {
    guarded_story(async |node| {
        let (image, flags) = (push(node, "1").await, key("ours", P256));
        node.pull(&image.name).await;
        let pod = node.run_pod(pod_in("default")).await;
        let running = node
            .launch(&pod, rooted_in(&image).with(|it| it.metadata = sleeper("b").metadata))
            .await;

        require(signed_by("ours"));
        assert_untrusted(node.try_pull(&image.name).await, "none was found");
        assert_untrusted(try_use(node, &pod, rooted_in(&image)).await, "none was found");
        assert_eq!(node.sh(&running, "cat /tag").await, "1");

        // The kubelet pulls nothing now, so the new signature has to be fetched, and then kept.
        sign(Format::Bundle, &flags, &image);
        try_use(node, &pod, rooted_in(&image)).await.unwrap();
        close_registry();
        try_use(node, &pod, rooted_in(&image)).await.unwrap();
    });
}

#[test]
fn a_signed_image_runs_without_its_registry_after_a_restart_until_its_key_is_dropped() {
    guarded_story(async |node| {
        let flags = key("ours", P256);
        require(signed_by("ours"));
        let images = [push(node, "old").await, push(node, "bundled").await];
        for (format, image) in FORMATS.into_iter().zip(&images) {
            sign(format, &flags, image);
            node.pull(&image.name).await;
        }
        close_registry();
        node.restart().await;
        front().requests.clear();
        let pod = node.run_pod(pod_in("default")).await;
        for image in &images {
            try_use(node, &pod, rooted_in(image)).await.unwrap();
        }
        let config = container("b", "cat /tag").with(|it| it.image = rooted_in(&images[0]).image);
        assert_eq!(node.output(&pod, config).await.trim(), "old");
        assert_eq!(front().requests, [""; 0]);

        public_key("ours", P256);
        for image in &images {
            let outcome = try_use(node, &pod, rooted_in(image)).await;
            assert_untrusted(outcome, "was not made with such a key");
        }
    });
}

#[test]
fn no_way_of_asking_for_an_image_escapes_a_namespaces_policy() {
    guarded_story(async |node| {
        let (good, bad) = (push(node, "good").await, push(node, "bad").await);
        sign(Format::Old, &key("ours", P256), &good);
        write("policies/strict.json", policy(signed_by("ours")));
        assert_untrusted(pull_in(node, "strict", &bad.name).await, "policies/strict.json");
        for image in [&good, &bad] {
            pull_in(node, "lax", &image.name).await.unwrap();
        }

        let (strict, lax) =
            (node.run_pod(pod_in("strict")).await, node.run_pod(pod_in("lax")).await);
        for (image, is_signed) in [(&good, true), (&bad, false)] {
            let (id, by_digest) = (image.image.id(), image.by_digest());
            for spec in [
                looked_up(&id, &image.name),
                looked_up(&id, &id),
                looked_up(&id, &good.name),
                looked_up(&id[7..19], ""),
                looked_up(&by_digest, ""),
                looked_up(&image.name, &good.name),
            ] {
                let mount =
                    cri::Mount { image: spec.clone(), readonly: true, ..volume("", "/data") };
                let as_volume = rooted_in(&good).with(|config| config.mounts = vec![mount]);
                for config in [sleeper("a").with(|config| config.image = spec), as_volume] {
                    try_use(node, &lax, config.clone()).await.unwrap();
                    match try_use(node, &strict, config).await {
                        outcome if is_signed => drop(outcome.unwrap()),
                        outcome => assert_untrusted(outcome, "policies/strict.json"),
                    }
                }
            }
        }

        let absent =
            cri::Mount { image: looked_up("absent:1", ""), readonly: true, ..volume("", "/d") };
        let mounting = rooted_in(&good).with(|config| config.mounts = vec![absent]);
        let refusal = try_use(node, &strict, mounting).await.unwrap_err();
        assert!(refusal.message().starts_with("ImageVolumeMountFailed: "), "{refusal:?}");

        // A namespace's policy replaces the node's, but only from inside the directory.
        std::fs::copy(scratch().join("policy.json"), scratch().join("open.json")).unwrap();
        std::fs::copy(scratch().join("policy.json"), scratch().join("policies/lax.json")).unwrap();
        require(json!({"type": "reject"}));
        pull_in(node, "lax", &bad.name).await.unwrap();
        assert_untrusted(pull_in(node, "../open", &bad.name).await, "it rejects every image");
    });
}

#[test]
fn a_new_name_is_judged_as_that_name() {
    guarded_story(async |node| {
        let (good, bad) = (push(node, "good").await, push(node, "bad").await);
        sign(Format::Old, &key("ours", P256), &good);
        node.pull(&bad.name).await;
        require(signed_by("ours"));
        node.pull(&good.name).await;
        let pod = node.run_pod(pod_in("default")).await;
        let named = |name: &str| sleeper("a").with(|config| config.image = looked_up(name, name));

        let elsewhere = format!("{REGISTRY}/other:1");
        operator(&format!("davit image tag {} {elsewhere}", good.name));
        let outcome = try_use(node, &pod, named(&elsewhere)).await;
        assert_untrusted(outcome, "which signedIdentity does not accept");
        operator(&format!("davit image tag {} {}", bad.name, good.name));
        assert_untrusted(try_use(node, &pod, named(&good.name)).await, "none was found");
    });
}

#[test]
fn a_saved_image_takes_its_signatures_along_and_an_unsigned_one_is_not_loaded() {
    guarded_story(async |node| {
        let flags = key("ours", P256);
        let unsigned = push(node, "unsigned").await;
        node.pull(&unsigned.name).await;
        operator(&format!(
            "davit image save -o unsigned.tar {0}; davit image rm {0}",
            unsigned.name
        ));
        require(signed_by("ours"));
        let pod = node.run_pod(pod_in("default")).await;
        for format in FORMATS {
            front().fails = None;
            let image = push(node, &format!("{format:?}")).await;
            sign(format, &flags, &image);
            node.pull(&image.name).await;
            operator(&format!(
                "davit image save -o signed.tar {0}; davit image rm {0}",
                image.name
            ));
            close_registry();
            operator("davit image load signed.tar");
            try_use(node, &pod, rooted_in(&image)).await.unwrap();
        }
        assert_fails("davit image load unsigned.tar", 1, "it asks for a signature by");
        assert_eq!(node.image(&unsigned.image.id()).await, None);
    });
}

#[test]
fn what_cosign_has_saved_is_loaded_with_its_signatures() {
    guarded_story(async |node| {
        let flags = key("ours", P256);
        public_key("theirs", P256);
        close_registry();
        // Its archives name no image, so the default applies.
        let by_default = |key: &str| {
            let identity =
                json!({"type": "exactRepository", "dockerRepository": format!("{REGISTRY}/app")});
            let rule = signed(json!({"keyPath": key, "signedIdentity": identity}));
            write("policy.json", json!({"default": [rule]}).to_string());
        };
        let image = push(node, "1").await;
        sign(Format::Old, &flags, &image);
        cosign(&format!("save --dir saved {}", image.name));
        by_default("theirs.pub");
        assert_fails("davit image load saved", 1, "was not made with such a key");
        by_default("ours.pub");
        operator("davit image load saved");

        require(signed_by("ours"));
        operator(&format!("davit image tag {} {}", image.image.id(), image.name));
        try_use(node, &node.run_pod(pod_in("default")).await, rooted_in(&image)).await.unwrap();
    });
}

#[test]
fn containers_that_wait_for_a_silent_registry_hold_up_no_other() {
    guarded_story(async |node| {
        let (good, bad) = (push(node, "good").await, push(node, "bad").await);
        sign(Format::Bundle, &key("ours", P256), &good);
        node.pull(&bad.name).await;
        require(signed_by("ours"));
        node.pull(&good.name).await;
        let silent = tokio::net::TcpListener::bind("127.0.0.1:5003").await.unwrap();
        write("certs.d/_default/hosts.toml", "server = 'http://127.0.0.1:5003'");

        let pod = node.run_pod(pod_in("default")).await;
        let stalled = ["b", "c", "d", "e", "f", "g"].map(|name| {
            node.try_create(&pod, sleeper(name).with(|it| it.image = rooted_in(&bad).image))
        });
        let other = async {
            let mut waiting = Vec::new();
            for _ in 0..6 {
                waiting.push(silent.accept().await.unwrap());
            }
            try_use(node, &pod, rooted_in(&good)).await.unwrap();
            drop(silent);
        };
        for outcome in tokio::join!(futures_util::future::join_all(stalled), other).0 {
            assert_untrusted(outcome, "cannot get all signatures from");
        }
    });
}

#[test]
fn a_flood_of_false_signatures_neither_hides_a_new_one_nor_spoils_the_stored_ones() {
    guarded_story(async |node| {
        let (image, flags) = (push(node, "1").await, key("ours", P256));
        sign(Format::Old, &flags, &image);
        require(signed_by("ours"));
        let (tag, pod) = (image.attachment(Format::Old), node.run_pod(pod_in("default")).await);
        let mut manifest = front::document(&tag);
        let good = manifest["layers"][0].clone();
        // Each pull brings others, until there are more than an image may have.
        for (round, padding) in [0, 0, 0, 0, 0, 8000, 8000].into_iter().enumerate() {
            let forged = |number| {
                let (mut layer, text) = (good.clone(), "\u{1}".repeat(padding));
                layer["annotations"] = json!({"dev.cosignproject.cosign/signature": format!("{round}-{number}{text}")});
                layer
            };
            manifest["layers"] = (0..70).map(forged).chain([good.clone()]).collect();
            front::put(&tag, &manifest);
            node.pull(&image.name).await;
        }
        close_registry();
        try_use(node, &pod, rooted_in(&image)).await.unwrap();
    });
}

#[test]
fn a_tag_that_has_moved_since_the_kubelet_looked_is_still_the_name_that_is_judged() {
    guarded_story(async |node| {
        let (first, second) = (push(node, "1").await, push(node, "2").await);
        node.pull(&first.name).await;
        node.registry.push("app:1", &second.image).await;
        node.pull(&first.name).await;
        let pod = node.run_pod(pod_in("default")).await;
        for (default, scoped) in
            [("insecureAcceptAnything", "reject"), ("reject", "insecureAcceptAnything")]
        {
            let transports = json!({"docker": {&first.name: [{"type": scoped}]}});
            write(
                "policy.json",
                json!({"default": [{"type": default}], "transports": transports}).to_string(),
            );
            match try_use(node, &pod, rooted_in(&first)).await {
                outcome if scoped == "reject" => {
                    assert_untrusted(outcome, "it rejects every image")
                }
                outcome => drop(outcome.unwrap()),
            }
        }
    });
}

#[test]
fn a_stored_signature_and_one_from_the_registry_meet_two_requirements_together() {
    guarded_story(async |node| {
        let image = push(node, "1").await;
        sign(Format::Old, &key("builder", P256), &image);
        require(signed_by("builder"));
        node.pull(&image.name).await;
        let approver = key("approver", P256);
        let both = json!({"default": [signed_by("builder"), signed_by("approver")]});
        write("policy.json", both.to_string());
        let pod = node.run_pod(pod_in("default")).await;
        assert_untrusted(try_use(node, &pod, rooted_in(&image)).await, "approver.pub, but");

        sign(Format::Bundle, &approver, &image);
        front().fails = Some((".sig", 404));
        try_use(node, &pod, rooted_in(&image)).await.unwrap();
    });
}
