//! Each limit is refused by name, and leaves nothing behind.

use davit_image::{ErrorKind::LimitExceeded, Limits};
use serde_json::json;

use crate::harness::image::ARCHITECTURE;
use crate::harness::{Fixture, Node, Scripted, Tar, assert_passes, rerun, rerun_argument, run};

#[tokio::test]
async fn documents_are_bounded() {
    let image = || Fixture::hello("x");
    let nested =
        |depth| (0..depth).fold(image(), |inner, _| Fixture::index(&[(ARCHITECTURE, &inner)]));
    let with = |run| Fixture::from_blobs(&[], run);
    let huge_config = Fixture::from_blobs(&[], json!({"User": "x".repeat(8 << 20)}));
    let node = Node::new();
    for (fixture, words) in [
        (
            image().edit(|it| it["padding"] = "x".repeat(4 << 20).into()),
            "4194304 bytes in a manifest",
        ),
        (
            huge_config.edit(|it| it["config"]["size"] = 1.into()),
            "8388608 bytes in an image config",
        ),
        (with(json!({"User": "x".repeat(1025)})), "1024 bytes in an image's user"),
        (with(json!({"Env": vec!["A=1"; 20_000]})), "1048576 bytes in an image's variables"),
        (with(json!({"Volumes": {"v".repeat(4096): {}}})), "4095 bytes in a path"),
        (with(json!({"Other": vec![0; 50_000]})), "50000 values"),
        (Fixture::configured(&[b'['; 128]), "127 levels"),
        (Fixture::configured(&[0xff; 3 << 20]), "once it is made UTF-8"),
        (nested(9), "8 nested indexes"),
        (image().edit(|it| it["layers"] = vec![it["layers"][0].clone(); 501].into()), "500 layers"),
    ] {
        node.refused(node.pull_fixture(&fixture).await, LimitExceeded, words).await;
    }
    node.pull_fixture(&nested(8)).await.unwrap();
}

#[tokio::test]
async fn headers_and_paths_are_bounded() {
    let deep = |depth| "d/".repeat(depth);
    let header = |kind| Tar::new().entry(kind, "x", b"", b"").edit(|it| it.set_size(1 << 40));
    let node = Node::new();
    for (layer, words) in [
        (header(b'x'), "1048576 bytes in a tar extension header"),
        (header(b'L'), "1048576 bytes in a tar extension header"),
        (header(b'0'), "unpacked bytes"),
        (Tar::new().file(format!("{}/", "n".repeat(200)).repeat(21), ""), "4095 bytes in a path"),
        (Tar::new().file(deep(257) + "f", ""), "256 nested directories"),
        (Tar::new().symlink("s", &deep(200)).file(format!("s/{}f", deep(200)), ""), "256 nested"),
        (Tar::new().symlink("s", "s").file("s/f", ""), "40 symlinks"),
        (Tar::new().pax(&[("GNU.sparse.major", b"1")]).file("f", "65537\n"), "65536 extents"),
        (
            Tar::new().pax(&[("GNU.sparse.map", &b"0,".repeat(200_000))]).file("f", ""),
            "65536 extents",
        ),
        (
            Tar::new().pax(&vec![("SCHILY.xattr.user.a", &b"1"[..]); 4097]).file("f", ""),
            "4096 extended",
        ),
    ] {
        node.refused(node.pull_layers(&[layer]).await, LimitExceeded, words).await;
    }
    let image = node.pull_layers(&[Tar::new().file(deep(256) + "f", "deep")]).await.unwrap();
    assert_eq!(node.mount(&image).read(&(deep(256) + "f")), "deep");
    node.store.remove(&image.tags[0]).await.unwrap();
    assert_eq!(node.dirs_on_disk().await, 0);
}

#[tokio::test]
async fn what_an_image_unpacks_to_is_bounded_over_all_its_layers() {
    let node =
        Node::with(|options| options.limits = Limits { unpacked_bytes: 100_000, entries: 10 });
    let zeros = |name| Tar::new().file(name, [0; 60_000]);
    let sparse = [("GNU.sparse.map", &b"0,0"[..]), ("GNU.sparse.size", b"200000")];
    let trailer = [Tar::new().finish(), vec![0; 200_000]].concat();
    let bomb =
        Fixture::from_blobs(&[(zstd::encode_all(&trailer[..], 1).unwrap(), trailer)], json!({}));
    for (fixture, words) in [
        (Fixture::of(&[zeros("a"), zeros("b")]), "100000 unpacked bytes in an image"),
        (Fixture::of(&[zeros("a"), Tar::new().link("copy", "a")]), "unpacked bytes"),
        (Fixture::of(&[Tar::new().pax(&sparse).file("holes", "")]), "unpacked bytes"),
        (bomb, "unpacked bytes"),
        (
            Fixture::of(&[Tar::new().file("a/b/c/d/e/f", ""), Tar::new().file("g/h/i/j/k", "")]),
            "10 entries",
        ),
    ] {
        node.refused(node.pull_fixture(&fixture).await, LimitExceeded, words).await;
    }
}

#[tokio::test]
async fn the_contents_of_an_archive_are_bounded() {
    let files = |count| (0..count).fold(Tar::new(), |tar, n: u32| tar.file(n.to_string(), ""));
    let table = json!(vec![json!({"Config": "c.json"}); 1025]).to_string();
    let node = Node::new();
    for (archive, words) in [
        (files(65_537), "65536 files in an image archive"),
        (Tar::new().file("manifest.json", table), "1024 images"),
        (Tar::new().symlink("index.json", "index.json"), "40 symlinks"),
    ] {
        let stream = std::io::Cursor::new(archive.finish());
        node.refused(node.store.load_from(stream, &Default::default()).await, LimitExceeded, words)
            .await;
    }
}

#[tokio::test]
async fn memory_does_not_grow_with_the_size_of_a_layer() {
    if let Some(name) = rerun_argument() {
        assert!(Node::new().pull(&name).await.unwrap().size > 96 << 20);
        let peak = run(
            &format!("awk '/VmHWM/ {{printf $2}}' {}/status", std::process::id()),
            "/proc".as_ref(),
        );
        assert!(peak.parse::<u64>().unwrap() < 64 << 10, "{peak} KiB");
        return;
    }
    let tar = Tar::new().file("large", vec![1; 96 << 20]).finish();
    let registry = Scripted::serving(&Fixture::from_blobs(&[(tar.clone(), tar)], json!({})));
    assert_passes(&mut rerun("", &registry.name()));
}

#[tokio::test]
async fn a_layer_from_a_bad_mirror_is_not_counted() {
    let fixture = Fixture::hello([0; 60_000]);
    let mut spoilt = fixture.clone();
    spoilt.blobs.get_mut(&fixture.layers[0]).unwrap()[4] ^= 1;
    let (mirror, upstream) = (Scripted::serving(&spoilt), Scripted::serving(&fixture));
    let node = Node::with(|options| options.limits.unpacked_bytes = 100_000);
    node.configure(&upstream.host, &format!("[host.'{}']", mirror.url()));
    assert_eq!(node.pull(&upstream.name()).await.unwrap().id, fixture.id);
}
