//! Validators, the built-in one, and plugins that a container cannot do without.

use cri::security_profile::ProfileType;

use super::*;

const VALIDATE: &str = "ValidateContainerAdjustment";
const REQUIRED: &str = "required-plugins.noderesource.dev";

async fn validator(name: &str) -> Plugin {
    Plugin::named(name).wanting(&[Event::ValidateContainerAdjustment]).join().await
}

#[test]
fn validators_are_asked_side_by_side_about_all_changes_and_their_owners() {
    story(async |node| {
        let pod = node.run_pod(host_pod("web")).await;
        let other = node.launch(&pod, sleeper("other")).await;
        let (_first, _second, third) =
            (join("10-first").await, join("20-second").await, join("30-third").await);
        let answer = nri::CreateContainerResponse {
            update: vec![update(&other, children(2))],
            ..Default::default()
        };
        third.reply("CreateContainer", Reply::with(answer));
        let (early, late) = (validator("05-early").await, validator("90-late").await);
        let wishes = json!({"10-first": {"env": ["A=1", "B=1"], "oomScoreAdj": 500}, "20-second": {"env": ["-B"]}});
        let creation = node.try_create(&pod, adjusted(sleeper("a"), wishes));
        let meanwhile = async |_| drop(late.heard(VALIDATE).await);
        let id = early.hold(VALIDATE).during(creation, meanwhile).await.unwrap();

        let asked: nri::ValidateContainerAdjustmentRequest = late.heard(VALIDATE).await.request();
        assert!(!asked.container.unwrap().env.contains(&"A=1".into()));
        let adjust = asked.adjust.unwrap();
        let set = adjust.env.iter().filter(|one| !one.key.starts_with('-'));
        assert_eq!(set.map(|one| &one.key).collect::<Vec<_>>(), ["A"]);
        assert_eq!(adjust.linux.unwrap().oom_score_adj.unwrap().value, 500);
        let [changed] = &asked.update[..] else { panic!("{:?}", asked.update) };
        let limits = changed.linux.clone().unwrap().resources.unwrap().unified;
        assert_eq!((&changed.container_id, &*limits[CHILDREN]), (&other, "2"));
        let owners = asked.owners.unwrap().owners;
        let variables = &owners[&id].compound[&nri::Field::Env.into()].owners;
        assert_eq!([&variables["A"], &variables["B"]], ["10-first", "-20-second"]);
        assert_eq!(owners[&id].simple[&nri::Field::OomScoreAdj.into()], "10-first");
        assert_eq!(
            owners[&other].compound[&nri::Field::CgroupsUnified.into()].owners[CHILDREN],
            "30-third"
        );
        let plugins: Vec<_> =
            asked.plugins.iter().map(|one| format!("{}-{}", one.index, one.name)).collect();
        assert_eq!(plugins, ["05-early", "10-first", "20-second", "30-third", "90-late"]);
    });
}

#[test]
fn a_validator_that_rejects_or_fails_in_any_way_fails_that_creation_and_its_updates() {
    impatient_story(async |node| {
        let pod = node.run_pod(host_pod("web")).await;
        let other = node.launch(&pod, sleeper("other")).await;
        let plugin = join("10-a").await;
        let answer = nri::CreateContainerResponse {
            update: vec![update(&other, children(2))],
            ..Default::default()
        };
        plugin.reply("CreateContainer", Reply::with(answer));
        let rejection =
            nri::ValidateContainerAdjustmentResponse { reject: true, reason: "too bold".into() };
        for (reply, reason) in
            [(Reply::with(rejection), "too bold"), (Reply::HangUp, ""), (Reply::Silence, "")]
        {
            let judge = validator("90-judge").await;
            judge.reply(VALIDATE, reply);
            assert_names(node.try_create(&pod, sleeper("a")).await, &["90-judge", reason]);
            assert_eq!(children_of(node, &other).await, "max");
        }
        node.try_create(&pod, sleeper("a")).await.unwrap();
        assert_eq!(children_of(node, &other).await, "2");
    });
}

#[test]
fn each_key_of_the_built_in_validator_rejects_its_own_kind_of_change() {
    story(async |node| {
        let pod = node.run_pod(pod("web")).await;
        let allow = json!({"defaultAction": "SCMP_ACT_ALLOW"});
        std::fs::write(scratch().join("profile.json"), allow.to_string()).unwrap();
        let custom = scratch().join("profile.json").display().to_string();
        let seccomp = json!({"seccomp": allow});
        let changes = [
            (
                "oci_hook",
                "hook",
                json!({"hooks": {"poststop": [hook("true")]}}),
                ProfileType::RuntimeDefault,
            ),
            (
                "namespace",
                "namespace",
                json!({"namespaces": [{"type": "ipc"}]}),
                ProfileType::RuntimeDefault,
            ),
            (
                "sysctl",
                "sysctl",
                json!({"sysctl": {"net.ipv4.ip_default_ttl": "9"}}),
                ProfileType::RuntimeDefault,
            ),
            ("runtime_default_seccomp", "seccomp", seccomp.clone(), ProfileType::RuntimeDefault),
            ("unconfined_seccomp", "seccomp", seccomp.clone(), ProfileType::Unconfined),
            ("custom_seccomp", "seccomp", seccomp, ProfileType::Localhost),
        ];
        for (set, ..) in &changes {
            node.settings =
                format!("{}[nri_validator]\nreject_{set}_adjustment = true", settings(SOCKET));
            node.restart().await;
            let _plugin = join("10-a").await;
            for (key, field, wishes, profile) in &changes {
                let config = adjusted(sleeper(&format!("{set}-{key}")), json!({"10-a": wishes}))
                    .with(|config| {
                        let localhost_ref = if *profile == ProfileType::Localhost {
                            custom.clone()
                        } else {
                            String::new()
                        };
                        config.security().seccomp = Some(cri::SecurityProfile {
                            profile_type: (*profile).into(),
                            localhost_ref,
                        });
                    });
                match node.try_create(&pod, config).await {
                    creation if key == set => assert_names(creation, &["10-a", field]),
                    creation => drop(creation.unwrap()),
                }
            }
        }
    });
}

#[test]
fn a_pod_requires_plugins_by_its_most_specific_annotation() {
    story(async |node| {
        let (for_pod, for_one) =
            (format!("{REQUIRED}/pod"), format!("{REQUIRED}/container.special"));
        let plain = node.run_pod(annotated("plain", &[(REQUIRED, r#"["gpu"]"#)])).await;
        let annotations =
            [(REQUIRED, "[never]"), (&for_pod, "- 10-gpu\n- net\n"), (&for_one, "[]")];
        let layered = node.run_pod(annotated("layered", &annotations)).await;
        let garbled = node.run_pod(annotated("garbled", &[(REQUIRED, "{gpu")])).await;
        assert_names(node.try_create(&plain, sleeper("a")).await, &["gpu"]);
        let long = node
            .run_pod(annotated("long", &[(REQUIRED, &format!("[{}]", " ".repeat(4096)))]))
            .await;
        for pod in [&garbled, &long] {
            assert_names(node.try_create(pod, sleeper("a")).await, &[REQUIRED]);
        }
        node.try_create(&layered, sleeper("special")).await.unwrap();

        let (_other_digits, _net) = (join("11-gpu").await, join("20-net").await);
        node.try_create(&plain, sleeper("a")).await.unwrap();
        assert_names(node.try_create(&layered, sleeper("a")).await, &["10-gpu"]);
        let gpu = join("10-gpu").await;
        node.try_create(&layered, sleeper("a")).await.unwrap();
        gpu.reply("CreateContainer", Reply::HangUp);
        assert_names(node.try_create(&layered, sleeper("b")).await, &["10-gpu"]);

        node.settings = "nri_socket = 'none'".into();
        node.restart().await;
        assert_names(node.try_create(&plain, sleeper("b")).await, &["gpu"]);
    });
}

#[test]
fn the_node_requires_plugins_of_every_pod_that_does_not_tolerate_their_absence() {
    let more = "[nri_validator]\nrequired_plugins = ['gpu']\ntolerate_missing_plugins_annotation = 'tolerant.test'";
    story_with(more, async |node| {
        let tolerant = node.run_pod(annotated("tolerant", &[("tolerant.test", "true")])).await;
        let strict = node.run_pod(annotated("strict", &[("tolerant.test", "false")])).await;
        let plain = node.run_pod(host_pod("plain")).await;
        node.try_create(&tolerant, sleeper("a")).await.unwrap();
        for pod in [&strict, &plain] {
            assert_names(node.try_create(pod, sleeper("a")).await, &["gpu"]);
        }
        let _plugin = join("10-gpu").await;
        assert_eq!(node.output(&plain, container("a", "echo ran")).await, "ran\n");
    });
}
