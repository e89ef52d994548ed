//! Pulls on a node that is short of something, and pulls whose caller has gone.

use std::fs::{self, File};
use std::io::Read;
use std::time::Duration;

use davit_image::{Error, ErrorKind, Login, Options, Progress, Store};
use serde_json::json;

use crate::harness::{Fixture, Node, Scripted, Tar};
use crate::harness::{assert_fails, assert_passes, rerun, rerun_argument};

/// With one blocking thread, work there that waited for more such work would hang.
fn with_one_blocking_thread(work: impl Future<Output = ()>) {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.enable_all().max_blocking_threads(1).thread_stack_size(2 << 20);
    builder.build().unwrap().block_on(work);
}

async fn with_free_descriptors<T>(free: usize, work: impl Future<Output = T>) -> T {
    let mut taken: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
    taken.truncate(taken.len() - free);
    work.await
}

fn unless_short<T>(outcome: Result<T, Error>) -> Option<T> {
    let check = |error: &Error| assert!(error.to_string().contains("Too many open"), "{error}");
    outcome.inspect_err(check).ok()
}

#[test]
fn with_few_descriptors_each_call_is_right_or_names_the_cause() {
    let Some(name) = rerun_argument() else {
        let layers = [Tar::new().file("a/b/c", "lower"), Tar::new().link("a/b/d", "a/b/c")];
        let registry = Scripted::serving(&Fixture::of(&layers));
        return assert_passes(&mut rerun("ulimit -n 128", &registry.name()));
    };
    with_one_blocking_thread(async {
        let (node, mut successes) = (Node::new(), Vec::new());
        let (store, tag) = (&node.store, "other".parse().unwrap());
        for free in (0..12).chain([60]) {
            let pulled = unless_short(with_free_descriptors(free, node.pull(&name)).await);
            successes.extend(pulled.map(|_| free));
            let id = node.pull(&name).await.unwrap().id;
            let damage = unless_short(with_free_descriptors(free, store.verify(&name)).await);
            assert_eq!(damage.unwrap_or_default(), [], "{free}");
            unless_short(with_free_descriptors(free, store.tag(&name, &tag)).await);
            assert!(store.configuration(&id).is_some(), "{free}");
            let removed = unless_short(with_free_descriptors(free, store.remove(&name)).await);
            assert_eq!(removed.is_some(), store.list().is_empty(), "{free}");
            store.remove(&name).await.unwrap();
        }
        assert!(successes.contains(&60) && !successes.contains(&0), "{successes:?}");
        for _ in 0..6000 {
            if node.dirs_on_disk().await > 0 {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        }
        assert_eq!(node.dirs_on_disk().await, 0);
    });
}

#[test]
fn with_no_new_thread_a_pull_says_so_and_images_can_be_removed() {
    with_one_blocking_thread(async {
        let Some(argument) = rerun_argument() else {
            let (node, registry) = (Node::new(), Scripted::serving(&Fixture::hello("new")));
            node.pull_fixture(&Fixture::hello("old")).await.unwrap();
            let argument = format!("{} {}", registry.name(), node.path("store").display());
            // No thread gets a stack of this size, unless it asks for another.
            assert_passes(rerun("", &argument).env("RUST_MIN_STACK", (1_u64 << 60).to_string()));
            return assert_eq!(fs::read_dir(node.path("store/l")).unwrap().count(), 0);
        };
        let (name, dir) = argument.split_once(' ').unwrap();
        let store = Store::open(dir.as_ref(), Options::default()).unwrap();
        let pulled =
            store.pull(&name.parse().unwrap(), &Login::default(), &Progress::default()).await;
        assert_fails(pulled, ErrorKind::Storage, "cannot start a thread: Resource temporarily");
        let old = store.list().remove(0).id;
        assert!(store.show_configuration(&old, |whole| whole.is_some()).await.unwrap());
        store.remove(old.hex()).await.unwrap();
    });
}

/// What this process has read from files so far.
fn bytes_read() -> u64 {
    let counts = fs::read_to_string("/proc/self/io").unwrap();
    counts.split_whitespace().nth(1).unwrap().parse().unwrap()
}

#[tokio::test]
async fn a_hole_is_never_read_nor_filled() {
    if rerun_argument().is_none() {
        return assert_passes(&mut rerun("", "in a process of its own"));
    }
    let sparse = [("GNU.sparse.map", &b"5000,4"[..]), ("GNU.sparse.size", b"1073741824")];
    let layers = [Tar::new().pax(&sparse).file("holes", "data"), Tar::new().link("copy", "holes")];
    let (node, before) = (Node::new(), bytes_read());
    let image = node.pull_layers(&layers).await.unwrap();
    assert_eq!(node.store.verify(&image.tags[0]).await.unwrap(), []);
    assert!(bytes_read() - before < 1 << 20 && image.size < 1 << 20, "{image:?}");
}

/// Empty zstd frames without end. It tells when it is first read, and when it is dropped.
struct Endless(tokio::sync::mpsc::Sender<()>, std::iter::Cycle<std::vec::IntoIter<u8>>);

impl Read for Endless {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        self.0.try_send(()).ok();
        buffer.iter_mut().zip(&mut self.1).for_each(|(to, from)| *to = from);
        Ok(buffer.len())
    }
}

#[tokio::test]
async fn input_that_decodes_to_nothing_is_not_read_on_once_the_caller_has_gone() {
    let (node, (sender, mut reads)) = (Node::new(), tokio::sync::mpsc::channel(1));
    let frame = zstd::encode_all(&b""[..], 1).unwrap();
    let (stream, progress) = (Endless(sender, frame.into_iter().cycle()), Progress::default());
    tokio::select! {
        outcome = node.store.load_from(stream, &progress) => panic!("{outcome:?}"),
        _ = async { (reads.recv().await, reads.recv().await) } => {}
    }
    for _ in 0..3 {
        if reads.recv().await.is_none() {
            return;
        }
    }
    panic!("the stream is still being read");
}

/// A zstd frame that declares a window of 2 to this power, and holds `content` as it is.
fn frame(window_log: u8, content: &[u8]) -> Vec<u8> {
    let block = u32::try_from(content.len() << 3 | 1).unwrap().to_le_bytes();
    [&[0x28, 0xb5, 0x2f, 0xfd, 0, (window_log - 10) << 3], &block[..3], content].concat()
}

#[tokio::test(flavor = "multi_thread")]
async fn layers_whose_windows_grow_and_that_lean_on_one_another_all_get_their_turn() {
    let layer = |name: String| {
        let tar = Tar::new().file(format!("unlisted/{name}"), "content").finish();
        ([frame(26, &tar[..1]), frame(27, &tar[1..600]), frame(12, &tar[600..])].concat(), tar)
    };
    let image = |image| Vec::from_iter((0..12).map(|number| layer(format!("{image}-{number}"))));
    let fixtures = [0, 1, 2].map(|number| Fixture::from_blobs(&image(number), json!({})));
    let node = Node::new();
    for image in
        futures_util::future::join_all(fixtures.iter().map(|it| node.pull_fixture(it))).await
    {
        assert_eq!(node.mount(&image.unwrap()).paths().split(' ').count(), 13);
    }

    let tar = Tar::new().file("other", "").finish();
    for (blob, kind, words) in [
        (frame(28, &tar), ErrorKind::LimitExceeded, "134217728 bytes in a zstd window"),
        (frame(20, &tar)[..100].into(), ErrorKind::Corrupt, "cut short"),
    ] {
        let fixture = Fixture::from_blobs(&[(blob, tar.clone())], json!({}));
        assert_fails(node.pull_fixture(&fixture).await, kind, words);
    }
}

#[tokio::test]
async fn large_documents_take_turns_beside_a_single_download() {
    let node = Node::with(|options| options.max_downloads = Some(1.try_into().unwrap()));
    let fixture = |number: u32| {
        let tar = Tar::new().file(number.to_string(), "").finish();
        let run = json!({"Labels": {"large": "x".repeat(200_000)}});
        Fixture::from_blobs(&[(tar.clone(), tar)], run).edit(|it| it["config"]["size"] = 1.into())
    };
    let fixtures = [0, 1, 2, 3].map(fixture);
    for image in
        futures_util::future::join_all(fixtures.iter().map(|it| node.pull_fixture(it))).await
    {
        assert_eq!(image.unwrap().config.labels["large"].len(), 200_000);
    }
}
