//! Manifests, indexes and configurations, sound and unsound.

use davit_image::{Digest, ErrorKind};
use serde_json::{Value, json};

use crate::harness::image::{ARCHITECTURE, INDEX, gzip};
use crate::harness::{Fixture, Node, Reply, Scripted, Tar, assert_fails};

#[tokio::test]
async fn an_index_gives_this_machines_image_under_the_digest_of_the_index() {
    let (own, other) = (Fixture::hello("own"), Fixture::hello("other"));
    let inner = Fixture::index(&[("unknown", &other), (ARCHITECTURE, &own), ("s390x", &other)]);
    let outer = Fixture::index(&[(ARCHITECTURE, &inner)])
        .edit(|it| it["manifests"][0]["platform"] = Value::Null);
    let (node, registry) = (Node::new(), Scripted::serving(&outer));

    let image = node.pull(&registry.name()).await.unwrap();

    assert_eq!(image.id, own.id);
    assert_eq!(image.digests, [format!("{}/team/app@{}", registry.host, outer.digest())]);
    let foreign = node.pull_fixture(&Fixture::index(&[("s390x", &other)])).await;
    assert_fails(foreign, ErrorKind::NotFound, "in an index of [linux/s390x]");
}

#[tokio::test]
async fn a_digest_wins_over_a_tag_and_adds_none() {
    let (wanted, mut tagged) = (Fixture::hello("wanted"), Fixture::hello("tagged"));
    tagged.blobs.extend(wanted.blobs.clone());
    let (node, registry) = (Node::new(), Scripted::serving(&tagged));
    let name = format!("{}@{}", registry.name(), wanted.digest());

    let image = node.pull(&name).await.unwrap();

    assert_eq!((&image.id, image.tags.len()), (&wanted.id, 0));
    assert_eq!(node.store.find(&name), Some(image));
    assert_eq!(node.store.find(&registry.name()), None);
}

#[tokio::test]
async fn an_unchanged_image_costs_one_head_request_where_the_registry_allows_it() {
    let (node, registry) = (Node::new(), Scripted::serving(&Fixture::hello("x")));
    let image = node.pull(&registry.name()).await.unwrap();
    assert_eq!(node.pull(&registry.name()).await.unwrap(), image);
    let methods: Vec<_> = registry.requests("/team/").into_iter().map(|it| it.method).collect();
    assert_eq!(methods, ["HEAD", "GET", "GET", "GET", "HEAD"]);

    let registry =
        registry.script(|it, reply| if it.method == "HEAD" { Reply::new(405, "") } else { reply });
    assert_eq!(node.pull(&registry.name()).await.unwrap(), image);
}

#[tokio::test]
async fn a_registry_need_not_answer_a_head_request_or_state_a_digest() {
    let fixture = Fixture::hello("x");
    for status in [200, 400, 403, 404, 405, 501] {
        let registry = Scripted::serving(&fixture).script(move |it, reply| {
            if it.method == "HEAD" { Reply::new(status, "") } else { reply }
        });
        let image = Node::new().pull(&registry.name()).await.unwrap();
        assert_eq!(image.digests, [format!("{}/team/app@{}", registry.host, fixture.digest())]);
    }
}

#[tokio::test]
async fn an_entry_that_needs_a_feature_of_the_host_is_passed_over() {
    let (plain, special) = (Fixture::hello("plain"), Fixture::hello("special"));
    let needy = |it: &mut Value| it["manifests"][0]["platform"]["os.features"] = json!(["erofs"]);
    let index = Fixture::index(&[(ARCHITECTURE, &special), (ARCHITECTURE, &plain)]).edit(needy);
    assert_eq!(Node::new().pull_fixture(&index).await.unwrap().id, plain.id);
    let only = Fixture::index(&[(ARCHITECTURE, &special)]).edit(needy);
    assert_fails(Node::new().pull_fixture(&only).await, ErrorKind::NotFound, "+erofs]");
}

#[tokio::test]
async fn content_that_a_descriptor_carries_is_used_if_it_has_the_digest() {
    for (data, is_fetched) in [("e30=", false), ("e30K", true)] {
        let fixture = Fixture::configured(b"{}").edit(|it| it["config"]["data"] = data.into());
        let registry = Scripted::serving(&fixture);
        assert_eq!(Node::new().pull(&registry.name()).await.unwrap().id, fixture.id);
        assert_eq!(registry.requests("/blobs/").len(), usize::from(is_fetched));
    }
}

#[tokio::test]
async fn names_match_in_any_case_in_an_index_and_a_manifest() {
    let shout = |it: &mut Value| {
        let mut text = it.to_string();
        for key in ["manifests", "platform", "architecture", "layers", "config", "digest", "size"] {
            text = text.replace(&format!("\"{key}\":"), &format!("\"{}\":", key.to_uppercase()));
        }
        *it = text.parse().unwrap();
    };
    let (node, own) = (Node::new(), Fixture::hello("own").edit(shout));
    let index = Fixture::index(&[("s390x", &Fixture::hello("other")), (ARCHITECTURE, &own)]);
    let image = node.pull_fixture(&index.edit(shout)).await.unwrap();
    assert_eq!(node.mount(&image).read("hello"), "own");
}

/// What admitted the image read it in Go, and the user that it saw must be the one that runs.
#[tokio::test]
async fn a_configuration_means_what_it_does_to_go() {
    let node = Node::new();
    for config in [
        &br#"{"CONFIG": {"uSeR": "7"}, "rootfS": {"Diff_IDs": null}}"#[..],
        br#"{"config": {"user": "0", "User": "7"}}"#,
        br#"{"config": {"User": "0", "User": "7", "user": null}}"#,
        br#"{"config": {"User": "7"}, "Config": {"Env": [null]}, "os": null}"#,
        b"{\"config\": {\"User\": \"7\", \"Labels\": {\"by\": \"Ren\xe9 \\udce9\"}}}",
    ] {
        let image = node.pull_fixture(&Fixture::configured(config)).await.unwrap();
        assert_eq!(image.config.user, "7", "{}", config.escape_ascii());
    }
    let layered = json!({"rootfS": {"diff_ids": [Digest::of(b"")]}}).to_string();
    let outcome = node.pull_fixture(&Fixture::configured(layered.as_bytes())).await;
    assert_fails(outcome, ErrorKind::Corrupt, "the configuration 1");
}

#[tokio::test]
async fn the_whole_configuration_outlasts_restarts_and_changes_of_name() {
    let layers = [Tar::new().file("a", ""), Tar::new().file("b", "")];
    let (mut node, fixture) = (Node::new(), Fixture::of(&layers));
    let id = node.pull_fixture(&fixture).await.unwrap().id;
    node.restart().await;
    node.store.tag(&id.to_string(), &"other".parse().unwrap()).await.unwrap();

    let found = node.store.configuration(&id).unwrap();

    assert_eq!(found.document.to_string().as_bytes(), fixture.blobs[&id.to_string()]);
    let chain = layers.map(|layer| Digest::of(&layer.finish()).to_string()).join(" ");
    assert_eq!(found.chain_id, Some(Digest::of(chain.as_bytes())));
}

#[tokio::test]
async fn every_digest_is_checked() {
    let (node, fixture) = (Node::new(), Fixture::hello("x"));
    let index = Fixture::index(&[(ARCHITECTURE, &fixture)]);
    for digest in [fixture.digest(), &fixture.id.to_string(), &fixture.layers[0]] {
        // In a layer, byte 4 is a time that gzip does not check, and byte 20 is one that it does.
        for at in [4, 20] {
            let mut spoilt = index.clone();
            spoilt.blobs.get_mut(digest).unwrap()[at] ^= 1;
            node.refused(
                node.pull_fixture(&spoilt).await,
                ErrorKind::Corrupt,
                &format!("not {digest}"),
            )
            .await;
        }
    }
    let (sent, promised) = (Tar::new().file("a", "").finish(), Tar::new().file("b", "").finish());
    let impostor = Fixture::from_blobs(&[(gzip(&sent), promised)], json!({}));
    let words = format!("uncompressed content: wrong digest: got {}", Digest::of(&sent));
    node.refused(node.pull_fixture(&impostor).await, ErrorKind::Corrupt, &words).await;
}

#[tokio::test]
async fn a_document_that_is_no_image_is_refused_saying_what_it_is() {
    type Change = fn(&mut Value);
    let cases: [(Change, _); 9] = [
        (|it| it["Manifests"] = json!([]), "both an index and a manifest"),
        (|it| it["layers"][0]["size"] = "1".into(), "layers[0].size: expected u64, found a string"),
        (|it| it["manifests"] = json!([]), "both an index and a manifest"),
        (|it| it["mediaType"] = INDEX.into(), "both an index and a manifest"),
        (|it| *it = json!({"schemaVersion": 1, "fsLayers": []}), "schema 1"),
        (|it| it["layers"] = Value::Null, "the manifest has 0 layers, the configuration 1"),
        (|it| it["layers"][0]["digest"] = "sha256:../../x".into(), "invalid digest"),
        (|it| it["layers"][0]["size"] = 1.into(), "wrong size"),
        (
            |it| {
                it["layers"][0]["mediaType"] =
                    "application/vnd.oci.image.layer.v1.tar+encrypted".into()
            },
            "encrypted",
        ),
    ];
    let node = Node::new();
    for (change, words) in cases {
        node.refused(
            node.pull_fixture(&Fixture::hello("x").edit(change)).await,
            ErrorKind::Corrupt,
            words,
        )
        .await;
    }
}

#[tokio::test]
async fn a_configuration_may_be_null_or_lowercase() {
    let node = Node::new();
    for (run, user) in
        [(Value::Null, ""), (json!({"Labels": null, "Env": null}), ""), (json!({"user": "7"}), "7")]
    {
        let image = node.pull_fixture(&Fixture::from_blobs(&[], run)).await.unwrap();
        assert_eq!((image.config.user.as_str(), image.size > 0), (user, true));
    }
}

#[tokio::test]
async fn a_signed_manifest_of_schema_1_is_not_blamed_for_its_digest() {
    let registry = Scripted::serving(&Fixture::hello("x")).script(|_, _| {
        Reply::new(200, r#"{"schemaVersion": 1, "fsLayers": [], "signatures": []}"#)
            .with("Content-Type", "application/vnd.docker.distribution.manifest.v1+prettyjws")
            .with("Docker-Content-Digest", format!("sha256:{}", "0".repeat(64)))
    });
    assert_fails(Node::new().pull(&registry.name()).await, ErrorKind::Corrupt, "schema 1");
}
