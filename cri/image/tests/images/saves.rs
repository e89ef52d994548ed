//! Saved archives, as skopeo and another store read them.

use std::fs::{self, File};

use davit_image::{Digest, Error, ErrorKind, Image, Loading, Progress};
use serde_json::{Value, json};

use crate::harness::image::{ARCHITECTURE, gzip};
use crate::harness::{Fixture, Mount, Node, Scripted, Tar, assert_fails, noise, run};

/// Its second layer leans on the first, which it has twice.
fn app() -> Fixture {
    let base = Tar::new().dir("d").file("d/base", noise(50_000)).file("gone", "x");
    let top = Tar::new().file("d/own", "own").link("link", "d/base").file(".wh.gone", "");
    Fixture::of(&[base.clone(), top, base])
}

pub async fn save(node: &Node, names: &[&str], file: &str) -> Result<(), Error> {
    let names = names.iter().map(ToString::to_string).collect();
    node.store.save(names, File::create(node.path(file)).unwrap()).await
}

pub async fn load(node: &Node, from: &Node, file: &str) -> Vec<Image> {
    node.store.load(&from.path(file), &Progress::default()).await.unwrap()
}

fn member(node: &Node, name: &str) -> Value {
    serde_json::from_str(&run(&format!("tar -xOf a.tar {name}"), node.home.path())).unwrap()
}

#[tokio::test]
async fn skopeo_reads_both_tables_and_finds_the_same_id() {
    for keeps in [false, true] {
        let (node, fixture) = (Node::with(|options| options.keep_layer_blobs = keeps), app());
        let image = node.pull_fixture(&fixture).await.unwrap();
        save(&node, &[&image.tags[0]], "a.tar").await.unwrap();

        for transport in ["oci-archive", "docker-archive"] {
            let script = format!(
                "rm -rf out; skopeo --insecure-policy copy -q {transport}:a.tar dir:out; cat out/manifest.json"
            );
            let manifest = run(&script, node.home.path());
            let is_unchanged = Digest::of(manifest.as_bytes()).to_string() == fixture.digest();
            assert_eq!(is_unchanged, keeps && transport == "oci-archive");
            let manifest: Value = serde_json::from_str(&manifest).unwrap();
            assert_eq!(manifest["config"]["digest"], json!(fixture.id));
        }
        assert_eq!(member(&node, "manifest.json")[0]["RepoTags"], json!(image.tags));
    }
}

#[tokio::test]
async fn another_store_gets_the_same_image_with_its_repo_digest() {
    let index = Fixture::index(&[("s390x", &Fixture::hello("other")), (ARCHITECTURE, &app())]);
    for (sender_keeps, receiver_keeps) in [(false, false), (false, true), (true, true)] {
        let [from, to, third] = [sender_keeps, receiver_keeps, false]
            .map(|keeps| Node::with(|options| options.keep_layer_blobs = keeps));
        let image = from.pull_fixture(&index).await.unwrap();
        save(&from, &[&image.tags[0]], "a.tar").await.unwrap();

        let loaded = load(&to, &from, "a.tar").await.remove(0);
        assert_eq!(Image { size: image.size, ..loaded.clone() }, image);
        assert_eq!(to.mount(&loaded).tree(), from.mount(&image).tree());
        save(&to, &[&image.tags[0]], "a.tar").await.unwrap();
        assert!(fs::read(to.path("a.tar")).unwrap() == fs::read(from.path("a.tar")).unwrap());
        assert_eq!(load(&third, &to, "a.tar").await[0].digests, image.digests);
    }
}

#[tokio::test]
async fn an_origin_that_leads_to_another_image_than_other_tools_see_is_not_followed() {
    let (node, shown, hidden) = (Node::new(), Fixture::hello("shown"), Fixture::hello("hidden"));
    hidden.write_layout(&node.path("layout"));
    shown.write_layout(&node.path("layout"));
    let mut entry = shown.top.clone();
    entry["annotations"] =
        json!({"io.containerd.image.name": "a.test/app:1", "davit.image.origin": hidden.digest()});
    fs::write(node.path("layout/index.json"), json!({"manifests": [entry]}).to_string()).unwrap();

    let image = load(&node, &node, "layout").await.remove(0);

    assert_eq!(
        (image.id, image.digests),
        (shown.id.clone(), vec![format!("a.test/app@{}", shown.digest())])
    );
}

#[tokio::test]
async fn images_share_blobs_and_an_id_stands_for_all_its_tags() {
    let (node, to) = (Node::new(), Node::new());
    let base = Tar::new().file("base", noise(300_000));
    let fixture = |name| Fixture::of(&[base.clone(), Tar::new().file(name, name)]);
    let (one, two) =
        (node.pull_fixture(&fixture("1")).await, node.pull_fixture(&fixture("2")).await);
    let (one, two) = (one.unwrap(), two.unwrap());
    let one = node.store.tag(&one.tags[0], &"a.test/one:1".parse().unwrap()).await.unwrap();
    for name in two.tags.iter().chain(&two.digests) {
        node.store.untag(name).await.unwrap();
    }

    save(&node, &[one.id.hex(), "a.test/one:1", &two.id.hex()[..12]], "a.tar").await.unwrap();

    assert!(node.path("a.tar").metadata().unwrap().len() < 400_000);
    assert_eq!(member(&node, "index.json")["manifests"].as_array().unwrap().len(), 3);
    load(&to, &node, "a.tar").await;
    let tags = |image: &Image| to.store.find(image.id.hex()).unwrap().tags;
    assert_eq!([tags(&one), tags(&two)], [one.tags.clone(), Vec::new()]);
}

#[tokio::test]
async fn what_docker_saved_and_what_has_odd_bytes_keeps_its_id() {
    let (node, to) = (Node::new(), Node::new());
    let odd = b"{ \"os\":\"linux\",\r\n \"Comment\":\"\xff\", \"rootfs\":{\"diff_ids\":[]}}";
    let odd = node.pull_fixture(&Fixture::configured(odd)).await.unwrap();
    app().write_layout(&node.path("layout"));
    run(
        "skopeo --insecure-policy copy -q oci:layout:v1 docker-archive:d.tar:a.test/app:1",
        node.home.path(),
    );
    let saved = load(&node, &node, "d.tar").await.remove(0);

    save(&node, &[odd.id.hex(), "a.test/app:1"], "a.tar").await.unwrap();

    let ids = |node: &Node| node.store.list().into_iter().map(|it| it.id).collect::<Vec<_>>();
    load(&to, &node, "a.tar").await;
    assert_eq!(ids(&to), ids(&node));
    assert_eq!(to.mount(&saved).tree(), node.mount(&saved).tree());
}

#[tokio::test]
async fn digests_of_sha512_are_saved_too() {
    let (node, to, tar) = (Node::new(), Node::new(), Tar::new().file("f", "x").finish());
    fs::write(node.path("layer"), &tar).unwrap();
    let diff_id = format!("sha512:{}", &run("sha512sum layer", node.home.path())[..128]);
    let config = json!({"os": "linux", "rootfs": {"diff_ids": [diff_id]}}).to_string();
    let with_layer = Fixture::from_blobs(&[(gzip(&tar), tar)], json!({}));
    let layers = serde_json::from_slice::<Value>(&with_layer.blobs[with_layer.digest()]).unwrap();
    let mut fixture =
        Fixture::configured(config.as_bytes()).edit(|it| it["layers"] = layers["layers"].clone());
    fixture.blobs.extend(with_layer.blobs);
    let image = node.pull_fixture(&fixture).await.unwrap();

    save(&node, &[&image.tags[0]], "a.tar").await.unwrap();

    assert_eq!(to.mount(&load(&to, &node, "a.tar").await[0]).read("f"), "x");
}

#[tokio::test]
async fn a_failed_save_lists_no_image() {
    let (node, registry) = (Node::new(), Scripted::serving(&app()));
    let name = registry.name();
    node.pull(&name).await.unwrap();
    assert_fails(save(&node, &[&name, "absent"], "a.tar").await, ErrorKind::NotFound, "absent");
    assert_eq!(node.path("a.tar").metadata().unwrap().len(), 0);

    let disk = Mount::tmpfs("32k");
    let full = node.store.save(vec![name.clone()], File::create(disk.root.join("a.tar")).unwrap());
    assert_fails(full.await, ErrorKind::Storage, "cannot write the archive: No space left");

    run("printf x | dd of=$(ls store/l/*/d/own) conv=notrunc", node.home.path());
    assert_fails(save(&node, &[&name], "a.tar").await, ErrorKind::Corrupt, "is damaged");
    assert!(!run("tar -tf a.tar || true", node.home.path()).contains(".json"));
    node.store.verify(&name).await.unwrap();
    assert_fails(save(&node, &[&name], "a.tar").await, ErrorKind::Corrupt, "will mend that");
    node.pull(&name).await.unwrap();
    save(&node, &[&name], "a.tar").await.unwrap();
}

#[tokio::test]
async fn an_image_that_is_removed_during_its_save_is_saved_whole() {
    let (node, to) = (Node::with(|options| options.keep_layer_blobs = true), Node::new());
    let image = node.pull_fixture(&Fixture::hello(noise(2 << 20))).await.unwrap();
    let (mut reader, writer) = std::io::pipe().unwrap();
    let (store, name) = (node.store.clone(), image.tags.clone());
    let saving = tokio::spawn(async move { store.save(name, writer).await });
    let begun = tokio::task::spawn_blocking(|| {
        let mut first = vec![0; 512];
        std::io::Read::read_exact(&mut reader, &mut first).unwrap();
        std::io::Read::chain(std::io::Cursor::new(first), reader)
    });
    let archive = begun.await.unwrap();

    node.store.remove(&image.tags[0]).await.unwrap();

    let loaded = to.store.load_from(archive, &Progress::default()).await.unwrap();
    saving.await.unwrap().unwrap();
    assert_eq!((&loaded[0].id, node.dirs_on_disk().await), (&image.id, 0));
    assert_eq!(node.store.usage().bytes, 0);
}

#[tokio::test]
async fn a_pin_lasts_until_a_newer_image_takes_the_tag() {
    let (from, mut node) = (Node::new(), Node::new());
    let registry = Scripted::serving(&Fixture::hello("old"));
    let old = from.pull(&registry.name()).await.unwrap();
    save(&from, &[&registry.name()], "a.tar").await.unwrap();
    let how = Loading { pin: true, ..Loading::default() };
    node.store.load_path(&from.path("a.tar"), how, &Progress::default()).await.unwrap();
    node.restart().await;
    assert!(node.pull(&registry.name()).await.unwrap().pinned);

    registry.replace(&Fixture::hello("new"));
    assert!(!node.pull(&registry.name()).await.unwrap().pinned);
    assert!(!node.store.find(old.id.hex()).unwrap().pinned);
}
