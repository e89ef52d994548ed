//! A layer's tar, written again from its unpacked files. The harness checks this of every fixture
//! that it pulls. Here are the tars that lose most in unpacking.

use std::fs;

use davit_image::{Digest, ErrorKind};
use proptest::collection::vec;
use proptest::prelude::*;
use serde_json::json;

use crate::harness::image::gzip;
use crate::harness::{Fixture, Node, Tar, assert_fails, noise, run};

/// Pulls a layer, and reads it back in pieces of this size. Returns false if it is refused.
async fn comes_back(node: &Node, tar: &[u8], piece: usize) -> bool {
    let fixture = Fixture::from_blobs(&[(gzip(tar), tar.into())], json!({}));
    if node.pull_fixture(&fixture).await.is_err() {
        return false;
    }
    let (digest, mut read) = (Digest::of(tar), Vec::new());
    while read.len() < tar.len() {
        let next = node.store.read_content(&digest, read.len() as u64, piece).await.unwrap();
        assert_eq!(next.len(), piece.min(tar.len() - read.len()));
        read.extend(next);
    }
    assert!(read == tar);
    for offset in [tar.len() + 1, tar.len() / 2, 513.min(tar.len())] {
        let rest = node.store.read_content(&digest, offset as u64, usize::MAX).await.unwrap();
        assert!(rest == tar.get(offset..).unwrap_or_default());
    }
    true
}

#[tokio::test]
async fn what_the_tree_does_not_show_comes_back() {
    let file = || Tar::new().file("f", "first");
    let mut padded = file().finish();
    padded[600] = b'!';
    for (case, tar) in [
        ("no entries", Vec::new()),
        ("a file that is replaced", file().file("f", "second").file("f", "third").finish()),
        ("or by a directory", file().dir("f").file("f/g", "inner").finish()),
        ("a directory that is replaced", Tar::new().file("d/e/f", "x").symlink("d", "e").finish()),
        ("one name of two", file().link("l", "f").file("f", "second").finish()),
        ("both", file().link("l", "f").file("f", "2").file("l", "3").file("new", "4").finish()),
        ("a path through a symlink", file().dir("d").symlink("s", "d").file("s/g", "g").finish()),
        ("which then moves", file().symlink("s", "d").file("s/g", "g").symlink("s", "e").finish()),
        ("a whiteout with content", file().file(".wh.gone", "why not").finish()),
        (
            "an attribute that is left out",
            file().pax(&[("SCHILY.xattr.trusted.a", b"1")]).dir("d").finish(),
        ),
        ("padding that is not zeros", padded),
        ("no end marker", file().finish()[..517].into()),
        ("bytes after the end marker", [file().finish(), noise(300_000)].concat()),
        ("a large file", Tar::new().file("big", noise(700_001)).file("f", "").finish()),
    ] {
        assert!(comes_back(&Node::new(), &tar, 32 << 10).await, "{case}");
    }
}

#[tokio::test]
async fn a_replaced_name_does_not_count_among_a_files_links() {
    let node = Node::new();
    let tar = Tar::new().file("f", "first").link("l", "f").file("f", "second");
    let root = node.mount(&node.pull_layers(&[tar]).await.unwrap());
    assert_eq!(run("stat -c %h l; cat l", &root.root), "1\nfirst");
}

#[tokio::test]
async fn sparse_files_come_back_in_each_of_gnus_formats() {
    let node = Node::new();
    run(
        "for at in 1 70 71 300; do echo $at | dd of=f bs=4k seek=$at conv=notrunc; done",
        node.home.path(),
    );
    for format in ["gnu", "pax --sparse-version=0.0", "pax --sparse-version=0.1", "pax"] {
        run(&format!("tar -cSf a.tar --format={format} f"), node.home.path());
        let tar = fs::read(node.path("a.tar")).unwrap();
        assert!(tar.len() < 100_000 && comes_back(&node, &tar, 1000).await, "{format}");
    }
}

#[tokio::test]
async fn a_store_that_was_copied_still_writes_its_tars() {
    let mut node = Node::new();
    let image = node.pull_layers(&[Tar::new().file("f", "1").file("f", "2")]).await.unwrap();
    node.store.settle().await;
    run("cp -a store copy; rm -r store; mv copy store", node.home.path());
    node.restart().await;
    assert_eq!(node.store.verify(&image.tags[0]).await.unwrap(), []);
}

#[tokio::test]
async fn a_recipe_is_a_small_part_of_its_headers() {
    let add = |tar: Tar, n: usize| {
        tar.file(format!("usr/share/doc/package-{}/file-{n}", n / 20), noise(n % 700))
    };
    let node = Node::new();
    node.pull_layers(&[(0..2200).fold(Tar::new(), add)]).await.unwrap();
    assert!(node.path("store/l/0.recipe").metadata().unwrap().len() < 100_000);
    let absent = node.store.read_content(&Digest::of(b""), 0, 1).await;
    assert_fails(absent, ErrorKind::NotFound, "keep_layer_blobs");
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, ..crate::properties::seeded() })]

    /// With so few names, most entries take the place of earlier ones.
    #[test]
    fn any_tar_that_unpacks_comes_back(
        steps in vec((0..5_u8, "[ab](/[ab])?", "[ab](/[ab])?", 0..900_usize), 1..24),
    ) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let (node, mut tar) = (Node::new(), Tar::new());
        for (kind, path, other, size) in steps {
            let longer = match kind {
                0 => tar.clone().dir(&path),
                1 => tar.clone().symlink(&path, &other),
                2 => tar.clone().link(&path, &other),
                _ => tar.clone().file(&path, noise(size)),
            };
            if runtime.block_on(comes_back(&node, &longer.finish(), 700)) {
                tar = longer;
            }
        }
        prop_assert!(!node.store.list().is_empty() || tar.finish().len() == 1024);
    }
}
