//! Names, leases, restarts, and what is left after things go wrong.

use std::fs;
use std::process::Stdio;
use std::sync::{Arc, Mutex};

use davit_image::{Error, ErrorKind, Image, Login, Options, Phase, Progress, Store, Usage};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use crate::auth::basic;
use crate::harness::scripted::{Gate, Trouble};
use crate::harness::{Fixture, Mount, Node, Scripted, Tar};
use crate::harness::{assert_fails, noise, password, rerun, rerun_argument, run};

fn on_base(name: &str) -> Fixture {
    Fixture::of(&[Tar::new().dir("d").file("d/base", noise(50_000)), Tar::new().file(name, name)])
}

/// Starts a pull, and waits until one of its layers has come to `phase`.
async fn pull_until(
    store: &Store,
    name: &str,
    login: Login,
    phase: fn(Phase) -> bool,
) -> JoinHandle<Result<Image, Error>> {
    let (sender, mut phases) = mpsc::unbounded_channel();
    let progress = Progress::new(move |event| sender.send(event.phase).unwrap_or(()));
    let (store, name) = (store.clone(), name.parse().unwrap());
    let pull = tokio::spawn(async move { store.pull(&name, &login, &progress).await });
    while !phase(phases.recv().await.expect("the pull ended early")) {}
    pull
}

/// An image of a small layer and a large one, which stops part of the way through the large one.
fn halting(gate: &Gate) -> (Fixture, Scripted) {
    let fixture =
        Fixture::of(&[Tar::new().file("small", ""), Tar::new().file("large", noise(2 << 20))]);
    let (gate, large) = (gate.clone(), fixture.layers[1].clone());
    let registry = Scripted::serving(&fixture).script(move |request, reply| {
        let halt = Trouble::Wait(gate.clone());
        basic(request, if request.is_for(&large) { reply.after(3 << 19, halt) } else { reply })
    });
    (fixture, registry)
}

fn alice() -> Login {
    password("alice", "secret")
}

fn is_under_way(phase: Phase) -> bool {
    matches!(phase, Phase::Unpacking(1..))
}

#[tokio::test]
async fn an_image_is_found_by_any_of_its_names_and_removed_with_them_all() {
    let fixture = Fixture::hello("x");
    let (one, two) = (Scripted::serving(&fixture), Scripted::serving(&fixture));
    let mut node = Node::with(|options| options.pinned = vec!["pause".parse().unwrap()]);
    node.pull(&one.name()).await.unwrap();
    assert!(!node.pull(&two.name()).await.unwrap().pinned);
    let image = node.store.tag(&one.name(), &"pause".parse().unwrap()).await.unwrap();
    node.restart().await;

    assert_eq!((image.tags.len(), image.digests.len(), image.pinned), (3, 2, true));
    let (id, hex) = (image.id.to_string(), image.id.hex());
    for name in [
        &one.name(),
        &image.digests[1],
        "pause",
        "library/pause:latest",
        &id,
        hex,
        &hex[..3],
        &id[..12],
    ] {
        assert_eq!(node.store.find(name).as_ref(), Some(&image), "{name}");
    }
    for name in ["", "sha256:", "pause:1", "Not A Name"] {
        assert_eq!(node.store.find(name), None, "{name}");
    }
    assert_fails(
        node.store.tag("other", &"a".parse().unwrap()).await,
        ErrorKind::NotFound,
        "other",
    );
    let by_digest = image.digests[0].parse().unwrap();
    assert_fails(
        node.store.tag("pause", &by_digest).await,
        ErrorKind::InvalidReference,
        "not a tag",
    );

    let (first, second) = tokio::join!(node.store.remove("pause"), node.store.remove(hex));
    first.and(second).unwrap();
    assert_eq!(fs::read_dir(node.path("store/l")).unwrap().count(), 0);
    node.restart().await;
    assert_eq!((node.store.list(), node.store.usage()), (vec![], Usage::default()));
}

#[tokio::test]
async fn an_id_prefix_that_two_images_share_finds_neither() {
    let first = Fixture::hello("");
    let prefix = &first.id.hex()[..1];
    let mut others = (0..).map(|n| Fixture::hello(n.to_string()));
    let node = Node::new();
    node.pull_fixture(&first).await.unwrap();
    node.pull_fixture(&others.find(|it| it.id.hex().starts_with(prefix)).unwrap()).await.unwrap();
    assert_eq!(node.store.find(prefix), None);
}

#[tokio::test]
async fn a_moved_tag_leaves_the_old_image_its_digest_even_after_a_crash() {
    let (mut node, registry) = (Node::new(), Scripted::serving(&on_base("old")));
    let old = node.pull(&registry.name()).await.unwrap();
    let record = node.path(&format!("store/images/{}.json", old.id.hex()));
    let before = fs::read(&record).unwrap();
    registry.replace(&on_base("new"));

    let new = node.pull(&registry.name()).await.unwrap();

    for _ in ["as it is", "with the old record never rewritten"] {
        assert_eq!(node.store.find(&registry.name()).as_ref(), Some(&new));
        assert_eq!(node.store.find(&old.digests[0]).unwrap().tags, [""; 0]);
        fs::write(&record, &before).unwrap();
        node.restart().await;
    }
}

#[tokio::test]
async fn shared_layers_are_kept_and_counted_once() {
    let node = Node::new();
    let one = node.pull_fixture(&on_base("one")).await.unwrap();
    let events = Arc::new(Mutex::new(Vec::new()));
    let (seen, registry) = (events.clone(), Scripted::serving(&on_base("two")));
    let progress = Progress::new(move |event| seen.lock().unwrap().push(event.phase));
    let two = node
        .store
        .pull(&registry.name().parse().unwrap(), &Login::default(), &progress)
        .await
        .unwrap();

    let expected =
        [Phase::Waiting, Phase::Waiting, Phase::Reused, Phase::Unpacking(0), Phase::Done];
    assert_eq!(*events.lock().unwrap(), expected);
    assert_eq!(node.dirs_on_disk().await, 3);
    let du = |unit| {
        run(
            &format!("du -cs {unit} l/* images/* blobs/*/* | tail -1 | cut -f1"),
            &node.path("store"),
        )
    };
    let Usage { bytes, inodes } = node.store.usage();
    assert_eq!([format!("{bytes}\n"), format!("{inodes}\n")], [du("-B1"), du("--inodes")]);

    node.store.remove(&one.tags[0]).await.unwrap();
    assert_eq!(node.dirs_on_disk().await, 2);
    assert_eq!(node.mount(&two).paths(), "d d/base two");
}

#[tokio::test]
async fn a_lease_outlives_its_image_and_a_restart() {
    let mut node = Node::new();
    let mut keys = Vec::new();
    for name in ["restored", "forgotten"] {
        let image = node.pull_fixture(&on_base(name)).await.unwrap();
        let (_, lease) = node.store.lease(&image.tags[0]).unwrap();
        node.store.remove(&image.tags[0]).await.unwrap();
        assert!(node.store.lease(&image.tags[0]).is_none());
        keys.push(lease.keys());
        std::mem::forget(lease);
    }
    node.restart().await;
    node.pull_fixture(&Fixture::hello("before any lease is restored")).await.unwrap();
    assert_eq!(node.dirs_on_disk().await, 4);

    let lease = node.store.restore_lease(&keys[0]);
    node.store.collect_garbage();

    assert_eq!(node.dirs_on_disk().await, 3);
    assert_eq!(Mount::overlay(&node.path("store"), &lease.dirs()).paths(), "d d/base restored");
    assert!(node.store.usage().bytes > 50_000);
    drop(lease);
    assert_eq!(node.dirs_on_disk().await, 1);
}

#[tokio::test]
async fn pulls_share_a_download_but_not_their_credentials() {
    let (node, gate) = (Node::new(), Gate::default());
    let (fixture, registry) = halting(&gate);
    let first = pull_until(&node.store, &registry.name(), alice(), is_under_way).await;
    let second =
        pull_until(&node.store, &registry.name(), alice(), |it| it == Phase::Waiting).await;

    assert_fails(node.pull(&registry.name()).await, ErrorKind::Denied, "401");
    gate.open();

    assert_eq!(first.await.unwrap().unwrap(), second.await.unwrap().unwrap());
    assert!(fixture.layers.iter().all(|layer| registry.requests(layer).len() == 1));
}

#[tokio::test]
async fn a_cancelled_pull_leaves_nothing_and_hands_over_to_one_that_waited() {
    let (node, gate) = (Node::new(), Gate::default());
    let (fixture, registry) = halting(&gate);
    let alone = pull_until(&node.store, &registry.name(), alice(), is_under_way).await;
    alone.abort();
    assert!(alone.await.unwrap_err().is_cancelled());
    assert_eq!((node.dirs_on_disk().await, node.store.usage()), (0, Usage::default()));

    let first = pull_until(&node.store, &registry.name(), alice(), is_under_way).await;
    let second =
        pull_until(&node.store, &registry.name(), alice(), |it| it == Phase::Waiting).await;
    first.abort();
    registry.has_seen(3, &fixture.layers[1]).await;
    gate.open();
    assert_eq!(node.mount(&second.await.unwrap().unwrap()).paths(), "large small");
    assert_eq!(node.dirs_on_disk().await, 2);
}

#[tokio::test]
async fn removing_an_image_spares_the_layers_that_a_pull_is_reusing() {
    let (node, gate) = (Node::new(), Gate::default());
    let old = node.pull_layers(&[Tar::new().file("small", "")]).await.unwrap();
    let (_, registry) = halting(&gate);
    let pull = pull_until(&node.store, &registry.name(), alice(), |it| it == Phase::Reused).await;

    node.store.remove(&old.tags[0]).await.unwrap();
    gate.open();

    assert_eq!(node.mount(&pull.await.unwrap().unwrap()).paths(), "large small");
}

#[tokio::test(flavor = "multi_thread")]
async fn pulls_and_removals_of_entangled_images_all_finish() {
    let node = Node::new();
    let layers = ["a/x", "b/x", "c"].map(|path| Tar::new().file(path, path));
    let orders = [[0, 1, 2], [1, 0, 2], [2, 1, 0], [0, 1, 0]];
    let fixtures = orders.map(|order| Fixture::of(&order.map(|index| layers[index].clone())));
    let mut all = fixtures[0].clone();
    all.blobs.extend(fixtures.iter().flat_map(|fixture| fixture.blobs.clone()));
    let registry = Scripted::serving(&all);
    let mut workers = tokio::task::JoinSet::new();
    for fixture in fixtures.iter().chain(&fixtures) {
        let (store, name) =
            (node.store.clone(), format!("{}@{}", registry.name(), fixture.digest()));
        workers.spawn(async move {
            for _ in 0..5 {
                store
                    .pull(&name.parse().unwrap(), &Login::default(), &Progress::default())
                    .await
                    .unwrap();
                if let Some((_, lease)) = store.lease(&name) {
                    assert_eq!(lease.dirs().iter().filter(|dir| dir.is_dir()).count(), 3);
                }
                store.remove(&name).await.unwrap();
            }
        });
    }
    workers.join_all().await;
    assert_eq!(node.dirs_on_disk().await, 0);
}

#[tokio::test]
async fn a_killed_pull_leaves_no_image_and_its_remains_are_collected() {
    if let Some(argument) = rerun_argument() {
        let (name, dir) = argument.split_once(' ').unwrap();
        let store = Store::open(dir.as_ref(), Options::default()).unwrap();
        let _pull = pull_until(&store, name, alice(), is_under_way).await;
        run(&format!("kill -KILL {}", std::process::id()), dir.as_ref());
    }
    let (mut node, gate) = (Node::new(), Gate::default());
    let (_, registry) = halting(&gate);
    let argument = format!("{} {}", registry.name(), node.path("store").display());
    assert_eq!(rerun("", &argument).stdout(Stdio::null()).status().unwrap().code(), None);

    node.restart().await;
    assert_eq!(node.store.list(), []);
    assert!(node.dirs_on_disk().await > 0);
    node.store.collect_garbage();
    assert_eq!(node.dirs_on_disk().await, 0);
    gate.open();
    assert_eq!(
        node.mount(&node.pull_as(&registry.name(), &alice()).await.unwrap()).paths(),
        "large small"
    );
}

#[tokio::test]
async fn a_full_disk_fails_a_pull_but_not_opening_or_removal() {
    let (mut node, disk) = (Node::new(), Mount::tmpfs("1M"));
    let open = || Store::open(&disk.root.join("store"), Options::default()).unwrap();
    node.store = open();
    let small = node.pull_fixture(&on_base("small")).await.unwrap();

    let large = node.pull_fixture(&Fixture::hello(vec![1; 2 << 20])).await;
    assert_fails(large, ErrorKind::Storage, "No space left on device");
    node.store.settle().await;
    assert_eq!(fs::read_dir(disk.root.join("store/tmp")).unwrap().count(), 0);

    fs::write(disk.root.join("filler"), vec![1; 1 << 20]).unwrap_err();
    node.store = open();
    assert_fails(
        node.store.tag(&small.tags[0], &"a".parse().unwrap()).await,
        ErrorKind::Storage,
        "No space",
    );
    assert_eq!(node.store.list(), std::slice::from_ref(&small));
    node.store.remove(&small.tags[0]).await.unwrap();
    assert_eq!(node.pull_fixture(&on_base("small")).await.unwrap().id, small.id);
}

#[tokio::test]
async fn a_torn_record_costs_only_its_own_image_until_the_next_pull() {
    for harm in
        ["truncate -s 9 images/*", ": >l/0.json", "rm -r l/0", "sed -i s/:2,/:xx,/ images/*"]
    {
        let mut node = Node::new();
        let harmed = node.pull_fixture(&Fixture::hello("harmed")).await.unwrap();
        run(harm, &node.path("store"));
        let spared = node.pull_fixture(&Fixture::hello("spared")).await.unwrap();

        node.restart().await;
        node.store.collect_garbage();

        assert_eq!((node.store.list(), node.dirs_on_disk().await), (vec![spared], 1), "{harm}");
        assert!(node.path(&format!("store/images/{}.torn", harmed.id.hex())).exists());
        let again = node.pull_fixture(&Fixture::hello("harmed")).await.unwrap();
        assert_eq!(node.mount(&again).read("hello"), "harmed");
    }
}

#[tokio::test]
async fn a_pull_notices_a_vanished_layer_by_itself() {
    let (node, registry) = (Node::new(), Scripted::serving(&Fixture::hello("back")));
    node.pull(&registry.name()).await.unwrap();
    run("rm -r store/l", node.home.path());
    assert_eq!(node.mount(&node.pull(&registry.name()).await.unwrap()).read("hello"), "back");
}

#[tokio::test]
async fn verify_finds_damage_and_a_pull_repairs_it_for_every_image() {
    let flip = "printf x | dd of=d/base bs=1 seek=9 conv=notrunc";
    for (harm, words) in
        [(flip, "content"), ("rm d/base", "missing"), ("chmod 0 d", "mode"), ("rm -r $PWD", "read")]
    {
        let (mut node, registry) = (Node::new(), Scripted::serving(&on_base("one")));
        let other = node.pull_fixture(&on_base("two")).await.unwrap();
        let (name, sound) = (registry.name(), node.mount(&other).tree());
        node.pull(&name).await.unwrap();
        assert_eq!(node.store.verify(&name).await.unwrap(), []);
        let base = node.store.lease(&name).unwrap().1.dirs().remove(1);
        run(harm, &base);

        let damage = node.store.verify(&name).await.unwrap();
        assert!(
            damage.len() == 1 && damage[0].dir == base && damage[0].reason.contains(words),
            "{damage:?}"
        );
        if base.exists() {
            node.restart().await;
        }
        let in_use = node.store.lease(&name).unwrap();
        node.pull(&name).await.unwrap();

        assert_eq!(node.store.verify(&name).await.unwrap(), []);
        assert_eq!(node.mount(&other).tree(), sound);
        assert_eq!(in_use.1.dirs()[1], base);
        drop(in_use);
        assert_eq!(node.dirs_on_disk().await, 3);
    }
}
