//! What is kept of an image besides its files, for how long, and what a pull mends.

use std::collections::BTreeSet;
use std::fs;

use davit_image::{Change, Digest, ErrorKind, Options};

use crate::harness::image::ARCHITECTURE;
use crate::harness::{Fixture, Node, Scripted, Tar, assert_fails, noise, run};

fn app(name: &str) -> Fixture {
    Fixture::of(&[Tar::new().dir("d").file("d/base", noise(50_000)), Tar::new().file(name, name)])
}

/// The digests of the blobs on disk. Each file must have the content that its name says.
async fn blobs(node: &Node) -> BTreeSet<String> {
    node.store.settle().await;
    let check = |entry: std::io::Result<fs::DirEntry>| {
        let (name, path) = entry.map(|entry| (entry.file_name(), entry.path())).unwrap();
        let digest = Digest::of(&fs::read(path).unwrap());
        assert_eq!(name, digest.hex());
        digest.to_string()
    };
    fs::read_dir(node.store.blob_root().join("blobs/sha256")).unwrap().map(check).collect()
}

fn documents(fixture: &Fixture) -> BTreeSet<String> {
    [fixture.digest().into(), fixture.id.to_string()].into()
}

#[tokio::test]
async fn documents_are_kept_as_they_came_until_their_image_goes() {
    let (own, other) = (app("own"), app("other"));
    let index = Fixture::index(&[("s390x", &other), (ARCHITECTURE, &own)]);
    let (mut node, registry) = (Node::new(), Scripted::serving(&index));
    let image = node.pull(&registry.name()).await.unwrap();
    node.restart().await;
    node.store.collect_garbage();

    assert_eq!(blobs(&node).await, &documents(&own) | &documents(&index));
    let (_, path) = node.store.lineage(&registry.name()).unwrap();
    let path: Vec<_> = path.iter().map(|document| document.digest.to_string()).collect();
    assert_eq!(path, [index.digest(), own.digest()]);
    let before = registry.requests("").len();
    assert_eq!(node.pull(&registry.name()).await.unwrap(), image);
    assert_eq!(registry.requests("").len(), before + 1);

    node.store.remove(&registry.name()).await.unwrap();
    assert_eq!(blobs(&node).await, [].into());
}

#[tokio::test]
async fn a_registry_does_not_get_anothers_image_by_naming_its_digest() {
    let (node, fixture) = (Node::new(), app("private"));
    node.pull_fixture(&fixture).await.unwrap();
    let pretender = Scripted::serving(&fixture).script(|request, reply| match &*request.method {
        "HEAD" => reply,
        _ => crate::harness::Reply::new(404, ""),
    });
    assert_fails(node.pull(&pretender.name()).await, ErrorKind::NotFound, "404");
}

#[tokio::test]
async fn layer_blobs_are_kept_on_request_also_of_layers_that_are_there() {
    let (node, one, two) = (Node::new(), app("one"), app("two"));
    let registry = Scripted::serving(&one);
    let without = node.pull(&registry.name()).await.unwrap();
    assert_eq!(blobs(&node).await, documents(&one));
    let trees = node.store.lease(&registry.name()).unwrap().1.dirs();

    node.store.set_options(Options { keep_layer_blobs: true, ..Options::default() });
    let with = node.pull(&registry.name()).await.unwrap();
    node.pull(&registry.name()).await.unwrap();
    let second = Scripted::serving(&two);
    node.pull(&second.name()).await.unwrap();

    let all = |fixture: &Fixture| fixture.blobs.keys().cloned().collect::<BTreeSet<_>>();
    assert_eq!(blobs(&node).await, &all(&one) | &all(&two));
    assert_eq!(node.store.lease(&registry.name()).unwrap().1.dirs(), trees);
    assert_eq!([&registry, &second].map(|it| it.requests(&one.layers[0]).len()), [2, 0]);
    assert!(with.size > without.size + 50_000);
    let base = node.store.content(&one.layers[0].parse().unwrap()).unwrap();
    assert_eq!(base.repositories.len(), 2);
    node.store.remove(&registry.name()).await.unwrap();
    assert_eq!(blobs(&node).await, all(&two));
}

#[tokio::test]
async fn a_failed_pull_keeps_no_blob_and_a_start_deletes_strays() {
    let mut fixture = app("one");
    fixture.blobs.remove(&fixture.layers[1].clone());
    let mut node = Node::with(|options| options.keep_layer_blobs = true);
    node.pull_fixture(&Fixture::of(&[])).await.unwrap();
    let before = blobs(&node).await;
    assert_fails(node.pull_fixture(&fixture).await, ErrorKind::NotFound, "404");
    assert_eq!(blobs(&node).await, before);

    fs::write(node.path("store/blobs/sha256").join(Digest::of(b"stray").hex()), "stray").unwrap();
    node.restart().await;
    node.store.collect_garbage();
    assert_eq!(blobs(&node).await, before);
}

#[tokio::test]
async fn damage_to_a_blob_or_a_recipe_is_found_and_a_pull_mends_it() {
    let fixture = app("one");
    let place = |digest: &str| format!("blobs/sha256/{}", &digest[7..]);
    let files = [fixture.digest(), &fixture.id.to_string(), &fixture.layers[0]].map(place);
    for file in files.into_iter().chain(["l/0.recipe".into()]) {
        for harm in ["printf xx | dd bs=1 seek=30 conv=notrunc of=", "truncate -s 20 ", "rm "] {
            let node = Node::with(|options| options.keep_layer_blobs = true);
            let registry = Scripted::serving(&fixture);
            node.pull(&registry.name()).await.unwrap();
            run(&format!("{harm}{file}"), &node.path("store"));

            if harm != "rm " {
                let damage = node.store.verify(&registry.name()).await.unwrap();
                assert_eq!(damage.len(), 1, "{harm}{file}");
            }
            node.pull(&registry.name()).await.unwrap();

            assert_eq!(node.store.verify(&registry.name()).await.unwrap(), [], "{harm}{file}");
            assert_eq!(blobs(&node).await.len(), 4);
        }
    }
}

#[tokio::test]
async fn each_name_keeps_the_manifest_that_it_came_with() {
    let first = app("one");
    let second =
        first.clone().edit(|manifest| manifest["annotations"] = serde_json::json!({"a": "b"}));
    let (node, registries) = (Node::new(), [&first, &second].map(Scripted::serving));
    let names = registries.each_ref().map(Scripted::name);
    let image = node.pull(&names[0]).await.unwrap();
    node.pull(&names[1]).await.unwrap();
    node.store.tag(&names[0], &"a.test/copy:1".parse().unwrap()).await.unwrap();

    let target = |name: &str| node.store.name(name).unwrap().target.digest.to_string();
    let targets = [&*names[0], &names[1], "a.test/copy:1"].map(target);
    assert_eq!(targets, [first.digest(), second.digest(), first.digest()]);

    for name in [&*names[0], "a.test/copy:1", &image.digests[0]] {
        assert_eq!(blobs(&node).await.len(), 3);
        node.store.untag(name).await.unwrap();
    }
    assert_eq!(blobs(&node).await, documents(&second));
    let by_id = node.store.untag(image.id.hex()).await;
    assert_fails(by_id, ErrorKind::InvalidReference, "an image's id");
}

#[tokio::test]
async fn a_watcher_hears_of_content_before_the_names_that_need_it() {
    let (node, old, new) = (Node::new(), Fixture::hello("old"), Fixture::hello("new"));
    let registry = Scripted::serving(&old);
    let (mut watcher, name) = (node.store.watch(), registry.name());
    let mut heard = || std::iter::from_fn(|| watcher.try_recv().ok()).collect::<Vec<_>>();

    let image = node.pull(&name).await.unwrap();
    let names = [name.clone(), image.digests[0].clone(), image.id.to_string()];
    let first = heard();
    assert!(matches!(first[..2], [Change::Content(..), Change::Content(..)]));
    assert_eq!(first[2..], names.clone().map(Change::Named));
    node.pull(&name).await.unwrap();
    assert_eq!(heard(), []);

    registry.replace(&new);
    node.pull(&name).await.unwrap();
    assert!(heard().contains(&Change::Moved(name)));
    node.store.remove(&names[2]).await.unwrap();
    assert_eq!(heard(), names.map(Change::Unnamed)[1..]);
}

#[tokio::test]
async fn a_tag_that_is_spelt_as_an_id_does_not_stand_in_for_that_image() {
    let node = Node::new();
    let real = node.pull_fixture(&app("real")).await.unwrap().id.to_string();
    let other = node.pull_fixture(&app("other")).await.unwrap().id;
    let tag = format!("docker.io/{real}");
    node.store.tag(other.hex(), &tag.parse().unwrap()).await.unwrap();

    assert_eq!(node.store.find(&real).unwrap().id.to_string(), real);
    node.store.remove(&real).await.unwrap();
    assert_eq!(node.store.find(&real), None);
    assert_eq!(node.store.find(&tag).unwrap().id, other);
}

#[tokio::test]
async fn a_lost_blob_that_is_no_longer_wanted_is_forgotten_by_the_next_pull() {
    let (node, fixture) = (Node::with(|options| options.keep_layer_blobs = true), app("one"));
    let registry = Scripted::serving(&fixture);
    node.pull(&registry.name()).await.unwrap();
    run(&format!("rm blobs/sha256/{}", &fixture.layers[0][7..]), &node.path("store"));

    node.store.set_options(Options::default());
    node.pull(&registry.name()).await.unwrap();

    assert_eq!(node.store.verify(&registry.name()).await.unwrap(), []);
    assert!(blobs(&node).await.contains(&fixture.layers[1]));
}

#[tokio::test]
async fn a_chain_id_in_the_place_of_a_diff_id_finds_no_stored_layer() {
    let node = Node::new();
    let tars = [Tar::new().dir("d"), Tar::new().file("d/leans", "")];
    node.pull_layers(&tars).await.unwrap();
    let [below, above] = tars.map(|tar| Digest::of(&tar.finish()));

    let chain = format!("{below} {above}").into_bytes();
    let pretender = Fixture::from_blobs(&[(Tar::new().finish(), chain)], serde_json::json!({}));

    assert_fails(node.pull_fixture(&pretender).await, ErrorKind::Corrupt, "uncompressed content");
}

#[tokio::test]
async fn kept_blobs_count_towards_an_images_limit_even_if_its_layers_are_there() {
    let (node, registry) = (Node::new(), Scripted::serving(&app("one")));
    node.pull(&registry.name()).await.unwrap();
    let mut options = Options { keep_layer_blobs: true, ..Options::default() };
    options.limits.unpacked_bytes = 40_000;
    node.store.set_options(options);
    assert_fails(node.pull(&registry.name()).await, ErrorKind::LimitExceeded, "40000");
}
