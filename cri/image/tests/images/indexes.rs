//! A layer's index is hostile input. What is odd in it makes the pull an ordinary one, and what is
//! false in it fails the image.

use std::fs;
use std::os::unix::fs::MetadataExt;

use davit_image::{Digest, ErrorKind, metadata_of_index};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};

use crate::harness::chunked::is_isolated;
use crate::harness::mount::xattrs;
use crate::harness::scripted::Trouble;
use crate::harness::{Fixture, Node, Reply, Scripted, Tar, Tree, assert_fails, run};
use crate::properties::seeded;

/// Its index lists `d`, `d/f`, `d/g`, `l` and `s`, in this order.
fn sample() -> Fixture {
    let top = Tar::new()
        .dir("d")
        .file("d/f", "one")
        .file("d/g", "two")
        .link("l", "d/f")
        .symlink("s", "d");
    Fixture::chunked(&[Tar::new().dir("d").file("d/old", "old").symlink("t", "d"), top])
}

fn add(index: &mut Value, entry: Value) {
    index["entries"].as_array_mut().unwrap().push(entry);
}

fn set(entry: usize, key: &'static str, value: Value) -> Box<dyn FnOnce(&mut Value)> {
    Box::new(move |index| index["entries"][entry][key] = value)
}

fn with(entry: Value) -> Box<dyn FnOnce(&mut Value)> {
    Box::new(move |index| add(index, entry))
}

#[tokio::test]
async fn what_is_odd_in_an_index_makes_the_pull_an_ordinary_one() {
    if !is_isolated() {
        return;
    }
    let (node, sample) = (Node::lazy(), sample());
    let deep = |depth| "a/".repeat(depth) + "z";
    let wide = |index: &mut Value| {
        (0..400).for_each(|it| {
            add(index, json!({"type": "dir", "name": format!("{it}/{}", deep(200))}))
        })
    };
    let changes = [
        (
            "only version 1",
            Box::new(|index: &mut Value| index["version"] = 2.into())
                as Box<dyn FnOnce(&mut Value)>,
        ),
        ("malformed", Box::new(|index| index["entries"] = 7.into())),
        ("bytes in an entry", Box::new(|index| index["version"] = "\"\\".repeat(10_000).into())),
        ("bytes of memory for an image's indexes", Box::new(wide)),
        ("malformed", set(1, "size", json!(-1))),
        ("malformed", set(1, "modtime", json!("yesterday"))),
        ("after 2038", set(1, "modtime", json!("2040-01-01T00:00:00Z"))),
        ("unpacked bytes", set(1, "size", json!(u64::MAX))),
        ("outside the blob", set(1, "offset", json!(1 << 30))),
        ("before a file in its frame", set(1, "innerOffset", json!(1 << 30))),
        ("invalid digest", set(1, "digest", json!(""))),
        ("owner is -1", set(1, "uid", json!(u32::MAX))),
        ("access control list", set(0, "xattrs", json!({"system.posix_acl_default": ""}))),
        ("bytes of extended attributes", set(0, "xattrs", json!({"user.a": "A".repeat(4000)}))),
        ("bytes in an entry", set(0, "padding", json!("A".repeat(40_000)))),
        ("attributes are not its file's", set(3, "mode", json!(0o4755))),
        ("does not list before it", set(3, "linkName", json!("d/old"))),
        ("not a regular file", set(3, "linkName", json!("d"))),
        ("its type is", set(4, "linkName", json!(""))),
        ("its type is", with(json!({"type": "socket", "name": "x"}))),
        ("name twice", with(json!({"type": "reg", "name": "./d/../d/f"}))),
        ("name twice", with(json!({"type": "reg", "name": ".wh.d"}))),
        ("names no file", with(json!({"type": "reg", "name": ".wh.."}))),
        ("not a directory", with(json!({"type": "reg", "name": "s/x"}))),
        ("no directory in a lower layer", with(json!({"type": "reg", "name": "t/x"}))),
        ("not UTF-8", with(json!({"type": "reg", "name": "\u{fffd}"}))),
        ("bytes in a name", with(json!({"type": "reg", "name": "n".repeat(256)}))),
        ("bytes in an index's path", with(json!({"type": "reg", "name": deep(1500)}))),
        ("nested directories", with(json!({"type": "reg", "name": deep(300)}))),
        ("device number is 0:0", with(json!({"type": "char", "name": "x"}))),
        ("follows no file", with(json!({"type": "chunk", "name": "s", "offset": 1}))),
    ];
    let changed = changes.map(|(words, change)| (words, sample.clone().with_index(change)));
    let annotated = [
        ("its index is at", true, "1:2:3"),
        ("its index is at", true, "99999:1:1:1"),
        ("its index is at", true, "18446744073709551615:1:1:1"),
        ("bytes in a layer's index", true, "10:10:99999999999:1"),
        ("wrong digest", true, "10:10:10:1"),
        ("wrong digest", false, &*Digest::of(b"").to_string()),
    ]
    .map(|(words, is_position, text)| (words, sample.clone().with_annotation(is_position, text)));

    assert_eq!(node.objection(&Scripted::serving(&sample)).await, None);
    for (words, fixture) in changed.iter().chain(&annotated) {
        let objection = node.objection(&Scripted::serving(fixture)).await.unwrap_or_default();
        assert!(objection.contains(words), "{words:?} is not in {objection:?}");
    }
    let own = sample.clone();
    let without_ranges = Scripted::serving(&sample).script(move |request, reply| {
        let layer = own.layers.iter().find(|layer| request.is_for(layer));
        layer.map_or(reply, |layer| Reply::new(200, own.blobs[layer].clone()))
    });
    assert!(node.objection(&without_ranges).await.unwrap().contains("does not serve ranges"));

    let image = node.pull_to_run(&Scripted::serving(&changed[0].1)).await;
    assert_eq!((&image.id, image.is_arriving), (&sample.id, false));
    node.store.settle().await;
    assert_eq!(run("find store/lazy store/trees -mindepth 1", node.home.path()), "");
}

#[tokio::test]
async fn an_image_whose_index_and_tar_disagree_fails_and_leaves_no_such_layer() {
    if !is_isolated() {
        return;
    }
    let (node, sample) = (Node::lazy(), sample());
    let both = |key: &'static str, value: Value| -> Box<dyn FnOnce(&mut Value)> {
        Box::new(move |index| {
            [1, 3].into_iter().for_each(|entry| index["entries"][entry][key] = value.clone())
        })
    };
    for (words, change) in [
        ("/d/g differs in its content", set(2, "digest", json!(Digest::of(b"six")))),
        ("/d/g differs in its size", set(2, "size", json!(2))),
        ("/d/g differs in its type", set(2, "type", json!("fifo"))),
        ("/d differs in its owner", set(0, "gid", json!(1))),
        ("/d differs in its time", set(0, "modtime", json!("2001-01-01T00:00:00+02:00"))),
        ("/d differs in its extended attributes", set(0, "xattrs", json!({"user.a": ""}))),
        ("/s differs in its target", set(4, "linkName", json!("/"))),
        ("differs in its mode", both("mode", json!(0o4755))),
        ("differs in its", set(3, "linkName", json!("d/g"))),
        ("/x is only in the index", with(json!({"type": "dir", "name": "x"}))),
        ("/d/old is only in the index", with(json!({"type": "reg", "name": "d/.wh.old"}))),
        (
            "/d differs in its opaque whiteout",
            with(json!({"type": "reg", "name": "d/.wh..wh..opq"})),
        ),
        (
            "/s is only in the tar",
            Box::new(|index| drop(index["entries"].as_array_mut().unwrap().pop())),
        ),
    ] {
        let (registry, gate) = Scripted::holding_back(&sample.clone().with_index(change));
        let image = node.pull_to_run(&registry).await;
        assert_fails(node.end_of(&image, &gate).await, ErrorKind::Corrupt, words);
        assert_eq!(node.store.list(), []);
        assert!(node.objection(&registry).await.unwrap().contains("a lazy pull of it has failed"));
    }
    node.store.settle().await;
    assert_eq!(run("find store/l store/lazy store/trees -mindepth 1", node.home.path()), "");
}

#[tokio::test]
async fn a_tar_cannot_put_the_comparison_off_by_filling_the_disk_or_seeming_to() {
    if !is_isolated() {
        return;
    }
    let node = Node::lazy();
    let large = Tar::new().file("f", vec![0; 9 << 20]);
    let laden = Tar::new().pax(&[("SCHILY.xattr.user.a", &[1; 60_000])]).file("f", "f");
    for (tar, change) in [(large, set(0, "size", json!(1))), (laden, set(0, "xattrs", json!({})))] {
        let (registry, gate) = Scripted::holding_back(&Fixture::chunked(&[tar]).with_index(change));
        let image = node.pull_to_run(&registry).await;
        let error = node.end_of(&image, &gate).await.unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::LimitExceeded | ErrorKind::Corrupt), "{error}");
    }
}

#[tokio::test]
async fn a_mirror_that_sends_wrong_bytes_is_passed_over() {
    if !is_isolated() {
        return;
    }
    let (node, sample) = (Node::lazy(), sample());
    let (registry, gate) = Scripted::holding_back(&sample);
    let mirror = Scripted::serving(&sample).script(|request, mut reply| {
        if request.is_for("/blobs/") && request.header("range").is_empty() {
            reply.body[0] ^= 1;
        }
        reply
    });
    node.configure(&registry.host, &format!("[host.{:?}]", mirror.url()));
    let image = node.pull_to_run(&registry).await;
    assert_eq!(node.end_of(&image, &gate).await.unwrap(), sample.id);
    assert!(mirror.requests(&sample.layers[1]).iter().any(|it| it.header("range").is_empty()));
}

#[tokio::test]
async fn a_registry_that_withholds_an_index_holds_up_no_other_with_that_manifest() {
    if !is_isolated() {
        return;
    }
    let (node, sample) = (Node::lazy(), sample());
    let slow = Scripted::serving(&sample).script(|request, reply| {
        if request.header("range").is_empty() { reply } else { reply.after(0, Trouble::Stall) }
    });
    let (honest, gate) = Scripted::holding_back(&sample);
    let second = async {
        slow.has_seen(1, &sample.layers[1]).await;
        node.pull_to_run(&honest).await
    };
    let image = tokio::select! {
        image = second => image,
        _ = node.pull_to_run(&slow) => panic!("the stalled pull has ended"),
    };
    node.end_of(&image, &gate).await.unwrap();
}

#[tokio::test]
async fn an_arriving_image_that_claims_anothers_configuration_is_never_taken_for_it() {
    if !is_isolated() {
        return;
    }
    let (node, honest) = (Node::lazy(), Fixture::hello("honest"));
    let config =
        serde_json::from_slice::<Value>(&honest.blobs[honest.digest()]).unwrap()["config"].take();
    let mut forged =
        Fixture::chunked(&[Tar::new().file("hello", "forged")]).edit(|it| it["config"] = config);
    forged.blobs.extend(honest.blobs.clone());
    let (registry, gate) = Scripted::holding_back(&forged);

    let arriving = node.pull_to_run(&registry).await;
    assert!(arriving.is_arriving && node.store.find(&honest.id.to_string()).is_none());
    let image = node.pull_to_run(&Scripted::serving(&honest)).await;

    assert_fails(node.end_of(&arriving, &gate).await, ErrorKind::Corrupt, "wrong digest");
    assert_eq!(node.store.list(), std::slice::from_ref(&image));
    assert_eq!(node.mount(&image).read("hello"), "honest");
}

#[tokio::test]
async fn an_images_own_redirects_are_dropped() {
    if !is_isolated() {
        return;
    }
    let redirect: [(&str, &[u8]); 2] = [
        ("SCHILY.xattr.trusted.overlay.redirect", b"/secret"),
        ("SCHILY.xattr.trusted.overlay.metacopy", b"y"),
    ];
    let top = Tar::new()
        .file(".wh.secret", "")
        .pax(&redirect)
        .file("own", "public")
        .pax(&redirect)
        .file("empty", "");
    let layers = [Tar::new().file("secret", "secret"), top, Tar::new().dir("last")];
    let (node, (registry, gate)) =
        (Node::lazy(), Scripted::holding_back(&Fixture::chunked(&layers)));
    node.pull_layers(&layers[..1]).await.unwrap();

    let image = node.pull_to_run(&registry).await;

    let root = node.mount(&image);
    assert_eq!((root.read("own"), root.read("empty")), ("public".into(), String::new()));
    node.end_of(&image, &gate).await.unwrap();
}

fn entry() -> impl Strategy<Value = Value> {
    let path = || "(\\.\\./|/)?(a|b|\\.|\\.\\.|\\.wh\\.a|\\.wh\\.\\.wh\\.\\.opq|!|é|n{250})(/(a|b|\\.\\.|\\.wh\\.c|-{200}[a-z])){0,3}";
    let kind =
        select(&["reg", "reg", "dir", "dir", "symlink", "hardlink", "char", "fifo", "chunk"][..]);
    let size = select(&[0, 0, 1, 4096, 1_u64 << 33][..]);
    let xattr = select(
        &[
            "user.a",
            "user.b",
            "security.x",
            "trusted.overlay.redirect",
            "trusted.overlay.opaque",
            "other",
        ][..],
    );
    (kind, path(), path(), size, xattr, 0..200_usize, any::<u32>()).prop_map(|(kind, name, link, size, xattr, length, number)| {
        json!({
            "type": kind, "name": name, "linkName": link.repeat(1 + length / 50), "size": size, "mode": number,
            "offset": number, "devMajor": number % 5000, "digest": Digest::of(b""), "xattrs": {xattr: "AAAA".repeat(length)},
        })
    })
}

fn metadata(entries: &[Value]) -> Option<Vec<u8>> {
    metadata_of_index("layer", json!({"version": 1, "entries": entries}).to_string().as_bytes())
        .ok()
}

/// The kernel is the judge of the file system.
#[test]
fn whatever_an_index_is_allowed_stays_inside_its_layer_and_can_be_mounted() {
    if !is_isolated() {
        return;
    }
    proptest!(ProptestConfig { cases: 40, ..seeded() }, |(offered in vec(entry(), 0..120))| {
        let mut entries = Vec::new();
        for entry in offered {
            entries.push(entry);
            entries.truncate(entries.len() - usize::from(metadata(&entries).is_none()));
        }
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("image"), metadata(&entries).unwrap()).unwrap();
        let source = dir.path().join("image").display().to_string();
        let mount = davit_linux::mount::new_filesystem("erofs", &source, &["ro"]).unwrap();
        let top = davit_linux::spawn::path_of(&mount);

        prop_assert_eq!(fs::read_dir(&top).unwrap().count(), 1);
        for path in Tree::paths(&top) {
            let (stat, mut found) = (path.symlink_metadata().unwrap(), xattrs(&path));
            if stat.is_file() && stat.len() > 0 {
                let redirect = String::from_utf8(found.remove("trusted.overlay.redirect").unwrap()).unwrap();
                prop_assert_eq!(top.join(&redirect[1..]).symlink_metadata().unwrap().ino(), stat.ino());
            }
            prop_assert!(!found.contains_key("trusted.overlay.redirect"));
            prop_assert!(found.get("trusted.overlay.opaque").is_none_or(|value| value == b"y"));
            prop_assert!(!stat.is_symlink() || fs::read_link(&path).is_ok());
        }
    });
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_damaged_index_is_read_or_refused(entries in vec(entry(), 1..4), damage in vec((any::<usize>(), any::<u8>()), 1..4)) {
        let mut text = json!({"version": 1, "entries": entries}).to_string().into_bytes();
        let length = text.len();
        damage.into_iter().for_each(|(at, byte)| text[at % length] = byte);
        match metadata_of_index("layer", &text) {
            Ok(image) => prop_assert_eq!(image.len() % 4096, 0),
            Err(error) => prop_assert!(matches!(error.kind(), ErrorKind::Corrupt | ErrorKind::LimitExceeded)),
        }
    }
}
