//! What comes out of a layer, seen through a real overlay mount.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use davit_image::ErrorKind;
use serde_json::json;

use crate::harness::image::gzip;
use crate::harness::mount::xattrs;
use crate::harness::scripted::{Gate, Trouble};
use crate::harness::tar::MTIME;
use crate::harness::{Fixture, Mount, Node, Scripted, Tar, Tree, run};

/// `cap_dac_override,cap_fowner+ep`, whose mask is the byte of a newline.
pub const CAPABILITY: &[u8] = b"\x01\0\0\x02\x0a\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0";

async fn unpack(layers: &[Tar]) -> (Mount, Node) {
    let node = Node::new();
    (node.mount(&node.pull_layers(layers).await.unwrap()), node)
}

#[tokio::test]
async fn every_entry_type_keeps_its_owner_mode_and_time() {
    let device = |header: &mut tar::Header| {
        header.set_device_major(7).unwrap();
        header.set_device_minor(300).unwrap();
    };
    let layer = Tar::new()
        .dir("./d/")
        .owned(0o2750, 5)
        .pax(&[("mtime", b"1234.5"), ("uid", b"4000000000")])
        .file("d/setuid", "x")
        .owned(0o4755, 6)
        .symlink("d/link", "nowhere")
        .owned(0o777, 7)
        .entry(b'3', "d/char", b"", b"")
        .edit(device)
        .entry(b'4', "d/block", b"", b"")
        .edit(device)
        .entry(b'6', "d/fifo", b"", b"")
        .entry(b'7', "d/contiguous", b"", b"c")
        .entry(0, "old-style-dir/", b"", b"")
        .file("d/before-1970", "")
        .edit(|header| header.as_old_mut().mtime = [0xff; 12])
        .file(b"caf\xe9", "latin-1")
        .file("n".repeat(255), "long");
    let (root, _node) = unpack(&[layer]).await;

    assert_eq!((root.owned("d"), root.stat("d").mtime()), ((0o2750, 5), MTIME));
    assert_eq!(root.owned("d/setuid"), (0o4755, 4_000_000_000));
    assert_eq!(root.tree().0["d/setuid"].mtime, (1234, 500_000_000));
    assert_eq!((root.stat("d/link").gid(), root.stat("d/link").mtime()), (7, MTIME));
    assert!(root.stat("d/char").file_type().is_char_device());
    assert!(root.stat("d/block").file_type().is_block_device());
    assert_eq!(root.stat("d/block").rdev(), rustix::fs::makedev(7, 300));
    assert!(root.stat("d/fifo").file_type().is_fifo());
    assert!(root.stat("old-style-dir").is_dir());
    assert_eq!((root.read("d/contiguous"), root.stat("d/before-1970").mtime()), ("c".into(), 0));
    assert!(root.paths().starts_with("caf\\xe9 "));
    assert_eq!(root.read(&"n".repeat(255)), "long");
}

#[tokio::test]
async fn extended_attributes_are_set_where_they_can_be_and_never_steer_the_overlay() {
    let lower = Tar::new().dir("d").file("d/kept", "");
    let upper = Tar::new()
        .entry(b'g', "global", b"", b"18 comment=ignore\n")
        .pax(&[
            ("SCHILY.xattr.security.capability", CAPABILITY),
            ("SCHILY.xattr.user.empty", b""),
            ("SCHILY.xattr.com.apple.provenance", b"x"),
        ])
        .file("ping", "")
        .owned(0o755, 9)
        .pax(&[("SCHILY.xattr.user.on-a-link", b"x")])
        .symlink("link", "ping")
        .pax(&[("SCHILY.xattr.trusted.overlay.opaque", b"y")])
        .dir("d");
    let (root, _node) = unpack(&[lower, upper]).await;

    let expected =
        [("security.capability".into(), CAPABILITY.into()), ("user.empty".into(), vec![])];
    assert_eq!(xattrs(&root.root.join("ping")), expected.into());
    assert_eq!(root.paths(), "d d/kept link ping");
}

#[tokio::test]
async fn whiteouts_hide_lower_files_and_never_their_own_layers() {
    let lower =
        ["a", "b", "c"].iter().fold(Tar::new(), |tar, d| tar.dir(d).file(format!("{d}/old"), ""));
    let lower =
        lower.file("gone", "").file("redone", "1").dir("alone").file("alone/.wh.nothing", "");
    let upper = Tar::new()
        .file(".wh.gone", "")
        .file(".wh.a", "")
        .dir("b")
        .file("b/new", "")
        .file("b/.wh..wh..opq", "")
        .file("b/.wh.old", "")
        .dir("c")
        .file("c/new", "")
        .file(".wh.c", "")
        .file("redone", "2")
        .file(".wh.redone", "");
    let (root, _node) = unpack(&[lower, upper]).await;

    assert_eq!(root.paths(), "alone b b/new c c/new redone");
    assert_eq!(root.read("redone"), "2");
}

#[tokio::test]
async fn an_unlisted_directory_is_like_the_one_beneath_whichever_layer_comes_first() {
    let upper = Tar::new().file("tmp/a/b", "").file("new/file", "").file(".wh.gone", "");
    for (mode, late) in [(0o1777, 0), (0o700, 1)] {
        let lower = Tar::new().pax(&[("SCHILY.xattr.user.x", b"y")]).dir("tmp").owned(mode, 3);
        let fixture = Fixture::of(&[lower.file("gone", ""), upper.clone()]);
        let (node, gate) = (Node::new(), Gate::default());
        let (held, digest) = (gate.clone(), fixture.layers[late].clone());
        let registry = Scripted::serving(&fixture).script(move |request, reply| {
            if request.is_for(&digest) {
                reply.after(0, Trouble::Wait(held.clone()))
            } else {
                reply
            }
        });
        let early = fixture.layers[1 - late].clone();
        let progress = davit_image::Progress::new(move |event| {
            if event.layer.to_string() == early && event.phase != davit_image::Phase::Waiting {
                gate.open();
            }
        });
        let name = registry.name().parse().unwrap();
        let root =
            node.mount(&node.store.pull(&name, &Default::default(), &progress).await.unwrap());

        assert_eq!(root.paths(), "new new/file tmp tmp/a tmp/a/b");
        assert_eq!((root.owned("tmp"), root.stat("tmp").mtime()), ((mode, 3), MTIME));
        assert_eq!(xattrs(&root.root.join("tmp")), [("user.x".into(), b"y".into())].into());
        assert_eq!([root.owned("tmp/a"), root.owned("new")], [(0o755, 0); 2]);
        assert_eq!(xattrs(&root.root.join("new")), [].into());
    }
}

#[tokio::test]
async fn a_layer_is_shared_between_bases_unless_it_leans_on_them() {
    let node = Node::new();
    let leaning = Tar::new().file("tmp/x", "");
    let listed_late = Tar::new().file("opt/x", "").dir("opt");
    for mode in [0o1777, 0o700] {
        let base = Tar::new().dir("tmp").owned(mode, 0);
        let image = node.pull_layers(&[base, leaning.clone(), listed_late.clone()]).await.unwrap();
        assert_eq!(node.mount(&image).owned("tmp"), (mode, 0));
    }
    assert_eq!(node.dirs_on_disk().await, 2 + 2 + 1);
}

#[tokio::test]
async fn hard_links_join_inodes_within_a_layer_and_copy_up_from_beneath() {
    let lower = Tar::new()
        .dir("bin")
        .owned(0o750, 2)
        .pax(&[("SCHILY.xattr.security.capability", CAPABILITY)])
        .file("bin/tool", "tool")
        .owned(0o4711, 2)
        .file("moved", "moved")
        .file("changed", "old")
        .symlink("dangling", "nowhere");
    let upper = Tar::new()
        .file("own", "own")
        .file("taken", "x")
        .link("taken", "./own")
        .link("own", "own")
        .symlink("symlink", "own")
        .link("unlisted/to-symlink", "/symlink")
        .link("up", "bin/tool")
        .link("up-again", "up")
        .link("to-dangling", "dangling")
        .link("new-name", "moved")
        .file(".wh.moved", "")
        .link("backup", "changed")
        .file("changed", "new");
    let (root, _node) = unpack(&[lower, upper]).await;
    let tree = root.tree().0;

    assert_eq!((tree["taken"].first_name.as_str(), root.read("own").as_str()), ("own", "own"));
    assert_eq!(tree["unlisted/to-symlink"], tree["symlink"]);
    assert_eq!([&tree["up"], &tree["up-again"]], [&tree["bin/tool"]; 2]);
    assert_eq!((root.owned("up"), root.owned("bin")), ((0o4711, 2), (0o750, 2)));
    assert_eq!(tree["up"].xattrs["security.capability"], CAPABILITY);
    assert_eq!(tree["to-dangling"], tree["dangling"]);
    assert_eq!(
        ["new-name", "backup", "changed"].map(|path| root.read(path)),
        ["moved", "old", "new"]
    );
    assert!(!tree.contains_key("moved"));
}

#[tokio::test]
async fn sparse_files_keep_their_holes_in_all_of_gnu_tars_formats() {
    let work = tempfile::tempdir().unwrap();
    let holes = "for n in $(seq 40); do echo $n | dd of=s/f bs=64K seek=$n conv=notrunc; done";
    run(&format!("mkdir s; {holes}; truncate -s 8M s/f; echo after >s/g"), work.path());
    for format in ["-H gnu", "-H pax --sparse-version=0.0", "-H pax --sparse-version=0.1", "-H pax"]
    {
        run(&format!("touch -d @5 s/f s/g; tar -cSf layer {format} -C s f g"), work.path());
        let tar = fs::read(work.path().join("layer")).unwrap();
        let node = Node::new();
        let image = node.pull_fixture(&Fixture::from_blobs(&[(tar.clone(), tar)], json!({}))).await;
        let image = image.unwrap();
        assert_eq!(node.mount(&image).tree(), Tree::of(&work.path().join("s")), "{format}");
        assert!(image.size < 1 << 20, "{format} takes {} bytes", image.size);
    }
}

#[tokio::test]
async fn compression_is_told_by_content_and_read_to_its_end() {
    let tar =
        [Tar::new().file("hello", "world").finish(), vec![0; 9000], b"trailer".into()].concat();
    let (front, back) = tar.split_at(515);
    let zstd = |part| zstd::encode_all(part, 1).unwrap();
    let skippable = b"\x50\x2a\x4d\x18\x03\0\0\0toc".to_vec();
    let unpadded = tar[..517].to_vec();
    for (blob, tar) in [
        (tar.clone(), &tar),
        ([gzip(front), gzip(back), gzip(b"")].concat(), &tar),
        ([skippable.clone(), zstd(front), zstd(back), skippable].concat(), &tar),
        ([gzip(front), gzip(back), vec![0; 512]].concat(), &tar),
        (gzip(&unpadded), &unpadded),
    ] {
        let node = Node::new();
        let image =
            node.pull_fixture(&Fixture::from_blobs(&[(blob, tar.clone())], json!({}))).await;
        assert_eq!(node.mount(&image.unwrap()).read("hello"), "world");
    }
}

#[tokio::test]
async fn a_repeated_layer_is_fetched_once_and_counts_where_it_is_highest() {
    let (a, b) = (Tar::new().file("f", "a"), Tar::new().file("f", "b").file("g", ""));
    let fixture = Fixture::of(&[a.clone(), Tar::new(), b, Tar::new(), a]);
    let (node, registry) = (Node::new(), Scripted::serving(&fixture));
    let root = node.mount(&node.pull(&registry.name()).await.unwrap());

    assert_eq!((root.read("f").as_str(), root.paths().as_str()), ("a", "f g"));
    assert!(fixture.layers.iter().all(|layer| registry.requests(layer).len() == 1));
}

#[tokio::test]
async fn images_of_no_layers_and_of_500_can_be_mounted() {
    assert_eq!(unpack(&[]).await.0.paths(), "");
    let layers: Vec<_> = (0..500).map(|n| Tar::new().file(format!("{n}"), "")).collect();
    assert_eq!(unpack(&layers).await.0.tree().0.len(), 500);
}

#[tokio::test]
async fn nothing_in_an_archive_reaches_outside_its_layer() {
    let node = Node::new();
    run("mkdir outside; echo secret >outside/file", node.home.path());
    let before = Tree::of(&node.path("outside"));
    let outside = node.path("outside").display().to_string();
    let climb = "../../../../outside";
    for layer in [
        Tar::new().file(format!("{climb}/file"), "x").file(format!("{outside}/new"), "x"),
        Tar::new().symlink("s", &outside).file("s/file", "x").dir("s/new"),
        Tar::new().symlink("s", climb).file("s/.wh.file", "").file("s/.wh..wh..opq", ""),
        Tar::new().symlink("s", &outside).dir("s").owned(0o777, 9),
        Tar::new().symlink("s", &format!("{outside}/file")).file("s", "x").owned(0o777, 9),
        Tar::new().symlink("s", &format!("{outside}/file")).link("l", "s").owned(0o777, 9),
        Tar::new().symlink("s", &outside).link("l", "s/file").owned(0o777, 9),
        Tar::new().link("l", &format!("{climb}/file")).owned(0o777, 9),
        Tar::new().dir("d").symlink("d", &outside).dir("..").owned(0o777, 9),
        Tar::new().file("s/new", "").link("l", "s/file"),
    ] {
        let base = Tar::new().symlink("s", &outside);
        match node.pull_layers(&[base, layer]).await {
            Ok(image) => assert!(
                !node
                    .mount(&image)
                    .tree()
                    .0
                    .values()
                    .any(|f| f.content == before.0["file"].content)
            ),
            Err(error) => assert!(error.to_string().contains("a hard link names"), "{error}"),
        }
        assert_eq!(Tree::of(&node.path("outside")), before);
        let stat = |path| fs::metadata(node.path(path)).unwrap();
        assert_eq!((stat("outside").uid(), stat("outside/file").nlink()), (0, 1));
        assert_eq!(xattrs(&node.path("outside")), [].into());
    }
}

#[tokio::test]
async fn a_malformed_layer_is_refused_naming_the_entry() {
    let node = Node::new();
    let file = || Tar::new().file("f", "x");
    for (layer, words) in [
        (file().file("f/below", ""), "f/below: f is not a directory"),
        (file().link("l", "missing"), "a hard link names /missing"),
        (file().dir("d").link("l", "d"), "l: a hard link names /d"),
        (file().file("d/f", "").link("d", "d/f"), "the directory of its own target"),
        (file().file("d/.wh...", ""), "d/.wh...: the whiteout names no file"),
        (file().entry(b'M', "m", b"", b""), "m: unknown tar entry type 'M'"),
        (file().owned(0o644, u32::MAX.into()), "f: a tar header has an invalid uid"),
        (file().pax(&[("gid", b"4294967296")]).file("g", ""), "invalid gid"),
        (file().pax(&[("path", b"a\0b")]).file("g", ""), "NUL"),
        (file().entry(b'x', "pax", b"", b"99 path=x\n").file("g", ""), "invalid PAX record"),
        (file().edit(|header| header.set_size(99_999)), "cut short"),
        (file().file("n".repeat(256), ""), "File name too long"),
        (file().symlink("s", ""), "s: the symlink has no target"),
    ] {
        node.refused(node.pull_layers(&[layer]).await, ErrorKind::Corrupt, words).await;
    }
    for (blob, words) in [(&[b'x'; 600][..], "no valid tar header"), (b"\xfd7zXZ\0..", "xz is not")]
    {
        let fixture = Fixture::from_blobs(&[(blob.into(), blob.into())], json!({}));
        node.refused(node.pull_fixture(&fixture).await, ErrorKind::Corrupt, words).await;
    }
}
