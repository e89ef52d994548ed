//! Generated stacks of layers give the tree that umoci gives, except where containerd's overlay
//! snapshotter and umoci disagree. Those cases are listed at the end, with containerd's result.
//! A lazy pull gives the tree of an ordinary one, both while it arrives and afterwards.

use std::collections::BTreeMap;

use davit_image::Progress;
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use crate::harness::chunked::is_isolated;
use crate::harness::mount::Facts;
use crate::harness::tar::MTIME;
use crate::harness::{Fixture, Node, Scripted, Tar, Tree, noise, run};
use crate::layers::CAPABILITY;

/// Ours, as an overlay shows it, and umoci's.
async fn both_trees(layers: &[Tar]) -> [Tree; 2] {
    let node = Node::new();
    Fixture::of(layers).write_layout(&node.path("layout"));
    both_trees_of_layout(&node).await
}

async fn both_trees_of_layout(node: &Node) -> [Tree; 2] {
    run("umask 022; umoci raw unpack --image layout:v1 rootfs", node.home.path());
    let images = node.store.load(&node.path("layout"), &Progress::default()).await.unwrap();
    assert_eq!(node.store.verify(images[0].id.hex()).await.unwrap(), []);
    [node.mount(&images[0]).tree(), Tree::of(&node.path("rootfs"))]
}

#[derive(Clone, Copy, PartialEq)]
enum Is {
    Directory,

    /// A file of one name.
    Leaf,
    /// A file with several names in its layer.
    Linked,
}

/// Makes random layers, keeping a model of the tree so as to stay clear of the listed cases.
#[derive(Default)]
struct Generator {
    tree: BTreeMap<String, Is>,
    /// The paths that the current layer has written or deleted.
    touched: Vec<String>,
    /// Directories that have ever been hidden. Nothing unlisted is made where they were.
    buried: Vec<String>,
    /// Whether to stay clear of what makes a pull an ordinary one, too.
    is_for_an_index: bool,
    tar: Tar,
}

fn is_within(path: &str, dir: &str) -> bool {
    path.strip_prefix(dir).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

fn parents(path: &str) -> impl Iterator<Item = &str> {
    path.match_indices('/').map(|(end, _)| &path[..end])
}

/// An action, a path, a second path for links, and a source of attributes.
type Step = (u8, String, String, u16);

impl Generator {
    fn layer(&mut self, steps: &[Step]) -> Tar {
        steps.iter().for_each(|step| self.step(step));
        self.touched.clear();
        std::mem::take(&mut self.tar)
    }

    fn is_dir(&self, path: &str) -> bool {
        self.tree.get(path) == Some(&Is::Directory)
    }

    fn can_hold(&self, path: &str) -> bool {
        let is_new =
            |dir: &str| !self.tree.contains_key(dir) && !self.buried.iter().any(|it| it == dir);
        let is_free = |dir: &str| is_new(dir) && !self.touched.iter().any(|it| it == dir);
        parents(path).all(|dir| self.is_dir(dir) || is_free(dir))
    }

    fn hide(&mut self, dir: &str, keeps_itself: bool) {
        let hidden =
            |path: &String, _: &mut Is| is_within(path, dir) && !(keeps_itself && path == dir);
        self.buried.extend(self.tree.extract_if(.., hidden).map(|(path, _)| path));
    }

    fn step(&mut self, (action, path, other, seed): &Step) {
        let is_touched = self.touched.iter().any(|it| is_within(it, path));
        if !self.can_hold(path)
            || (self.is_for_an_index && is_touched && (*action > 2 || self.touched.contains(path)))
        {
            return;
        }
        let tar = self.tar.clone();
        let xattr = [("SCHILY.xattr.user.seed", &seed.to_be_bytes()[..])];
        let (tar, is) = match action {
            0..=2 if self.is_dir(path) || !is_touched => (tar.pax(&xattr).dir(path), Is::Directory),
            3..=4 => (tar.file(path, other), Is::Leaf),
            5 => (
                tar.pax(&[("SCHILY.xattr.security.capability", CAPABILITY)]).file(path, ""),
                Is::Leaf,
            ),
            6 => (tar.symlink(path, other), Is::Leaf),
            7 => (tar.entry(b'6', path, b"", b""), Is::Leaf),
            8 if !is_touched && self.tree.contains_key(path) => {
                let (dir, name) = path.rsplit_once('/').unwrap_or((".", path));
                self.tar = tar.file(format!("{dir}/.wh.{name}"), "");
                self.hide(path, false);
                return self.touched.push(path.clone());
            }
            9 if !is_touched && self.is_dir(path) => {
                self.tar = tar.file(format!("{path}/.wh..wh..opq"), "");
                self.hide(path, true);
                return self.touched.push(path.clone());
            }
            10.. => return self.link(path, *seed),
            _ => return,
        };
        let mtime = u64::from(*seed);
        self.tar = tar.owned(u32::from(*seed) & 0o5777, mtime % 3).edit(|it| it.set_mtime(mtime));
        self.place(path, is);
    }

    /// Links to a new file, or to one that has had only one name, in this layer or beneath.
    fn link(&mut self, path: &str, seed: u16) {
        let is_apart = |it: &str| !is_within(it, path) && !is_within(path, it);
        let is_lower = |it: &String| !self.touched.contains(it) && !self.is_for_an_index;
        let lower =
            self.tree.iter().filter(|(it, is)| **is == Is::Leaf && is_apart(it) && is_lower(it));
        let lower: Vec<_> = lower.map(|(it, _)| it.clone()).collect();
        let target = lower.get(usize::from(seed % 4)).cloned().unwrap_or_else(|| {
            self.tar = self.tar.clone().file(format!("t{seed}"), path);
            format!("t{seed}")
        });
        self.tar = self.tar.clone().link(path, &target);
        self.place(&target, Is::Linked);
        self.place(path, Is::Linked);
    }

    fn place(&mut self, path: &str, is: Is) {
        if !(is == Is::Directory && self.is_dir(path)) {
            self.hide(path, false);
        }
        for dir in parents(path) {
            self.tree.entry(dir.into()).or_insert(Is::Directory);
        }
        self.tree.insert(path.into(), is);
        self.touched.push(path.into());
    }
}

/// The steps of each layer of so many stacks. `DAVIT_TEST_STACKS=2000` makes a longer run of it.
fn stacks(usual: usize) -> impl Iterator<Item = Vec<Vec<Step>>> {
    let count = std::env::var("DAVIT_TEST_STACKS").map_or(usual, |count| count.parse().unwrap());
    let path = || "[abc](/[abc]){0,2}";
    let strategy = prop::collection::vec(
        prop::collection::vec((0..12u8, path(), path(), any::<u16>()), 0..25),
        1..6,
    );
    let mut runner = TestRunner::deterministic();
    (0..count).map(move |_| strategy.new_tree(&mut runner).unwrap().current())
}

#[tokio::test]
async fn generated_stacks_give_the_same_tree_as_under_umoci() {
    for (number, steps) in stacks(60).enumerate() {
        let mut generator = Generator::default();
        let layers: Vec<_> = steps.iter().map(|steps| generator.layer(steps)).collect();

        let [ours, theirs] = both_trees(&layers).await.map(|Tree(tree)| tree);

        assert!(
            ours.keys().eq(generator.tree.keys()),
            "stack {number} is not as modelled: {steps:?}"
        );
        assert!(ours.keys().eq(theirs.keys()), "stack {number} has other paths: {steps:?}");
        for (path, mut facts) in ours {
            // umoci gives the time of day to an unlisted directory, and to its parent.
            if generator.is_dir(&path) && theirs[&path].mtime.0 > MTIME {
                facts.mtime = theirs[&path].mtime;
            }
            assert_eq!(facts, theirs[&path], "{path} in stack {number}: {steps:?}");
        }
    }
}

/// The lowest `stored` layers are there already. Returns whether the pull was lazy.
async fn assert_lazy_is_ordinary(layers: &[Tar], stored: usize) -> bool {
    // Its content is held back, so that none of the others lands.
    let layers = [layers, &[Tar::new().dir("last")]].concat();
    let (ordinary, lazy) = (Node::new(), Node::lazy());
    let expected = ordinary.mount(&ordinary.pull_layers(&layers).await.unwrap()).tree();
    lazy.pull_layers(&layers[..stored]).await.unwrap();
    let (registry, gate) = Scripted::holding_back(&Fixture::chunked(&layers));
    if lazy.objection(&registry).await.is_some() {
        return false;
    }

    let image = lazy.pull_to_run(&registry).await;
    let (first, second) = (lazy.mount(&image), lazy.mount(&image));
    assert_eq!(first.tree(), expected, "while it arrives");
    let id = lazy.end_of(&image, &gate).await.unwrap();
    lazy.store.settle().await;
    assert_eq!(second.tree(), expected, "once its helpers have gone");
    assert_eq!(
        lazy.mount(&lazy.store.find(id.hex()).unwrap()).tree(),
        expected,
        "as an ordinary image"
    );
    assert_eq!(lazy.store.verify(id.hex()).await.unwrap(), []);
    true
}

#[tokio::test]
async fn generated_stacks_give_the_same_tree_when_they_are_pulled_lazily() {
    if !is_isolated() {
        return;
    }
    let (mut all, mut lazy) = (0, 0);
    for (number, steps) in stacks(24).enumerate() {
        eprintln!("stack {number}: {steps:?}");
        let mut generator = Generator { is_for_an_index: true, ..Generator::default() };
        let layers: Vec<_> = steps.iter().map(|steps| generator.layer(steps)).collect();
        lazy += usize::from(assert_lazy_is_ordinary(&layers, number % layers.len()).await);
        all += 1;
    }
    assert!(lazy * 3 >= all * 2, "only {lazy} of {all} were lazy");
}

#[tokio::test]
async fn so_do_wide_directories_long_links_devices_and_files_of_many_chunks() {
    if !is_isolated() {
        return;
    }
    let name = |number: usize| format!("wide/{}{number}", ["!", "é", &"n".repeat(200)][number % 3]);
    let wide = (0..600).fold(Tar::new(), |tar, number| tar.file(name(number), number.to_string()));
    let device = |header: &mut tar::Header| {
        header.set_device_major(300).and(header.set_device_minor(70_000)).unwrap()
    };
    let special = Tar::new()
        .symlink("link", &"x/".repeat(1000))
        .entry(b'3', "character", b"", b"")
        .edit(device)
        .entry(b'4', "block", b"", b"")
        .edit(device)
        .pax(&[("mtime", b"1500000000.25"), ("SCHILY.xattr.security.capability", CAPABILITY)])
        .file("large", [noise(3 << 20), vec![0; 2 << 20], noise(99)].concat());
    assert!(assert_lazy_is_ordinary(&[wide, special], 0).await);
}

#[tokio::test]
async fn an_image_built_from_this_systems_files_gives_the_tree_it_was_built_from() {
    let node = Node::new();
    let script = "
        umoci init --layout layout; umoci new --image layout:v1; umoci unpack --image layout:v1 b
        commit() { umoci repack --refresh-bundle --image layout:v1 b; }
        tar -c /usr/lib/*/perl-base /usr/bin/perl* /usr/bin/su /usr/bin/sh | tar -xC b/rootfs
        commit
        tar -c /usr/share/dpkg /usr/share/base-files | tar -xC b/rootfs; commit
        rm -r b/rootfs/usr/lib/*/perl-base/unicore b/rootfs/usr/share/dpkg; commit
        mv b/rootfs/usr/bin b/rootfs/bin; ln -s ../bin b/rootfs/usr/bin; commit";
    run(script, node.home.path());

    let [ours, umocis] = both_trees_of_layout(&node).await;

    assert!(ours.0.keys().eq(Tree::of(&node.path("b/rootfs")).0.keys()));
    assert_eq!(ours.0["bin/su"].mode, "104755");
    assert_eq!(ours, umocis);
}

#[tokio::test]
async fn where_umoci_and_containerd_differ_the_tree_is_containerds() {
    let base = || Tar::new().dir("d").file("d/old", "").symlink("s", "d");
    let cases = [
        (
            "a path through a lower symlink makes a directory in its place",
            vec![base(), Tar::new().file("s/new", "")],
            "d:755 d/old:644 s:755 s/new:644",
        ),
        (
            "a directory listed after its own whiteout merges with the one beneath",
            vec![base(), Tar::new().file(".wh.d", "").dir("d")],
            "d:755 d/old:644 s:777",
        ),
        (
            "an opaque whiteout at the root hides nothing",
            vec![base(), Tar::new().file(".wh..wh..opq", "")],
            "d:755 d/old:644 s:777",
        ),
        (
            "a whiteout makes its unlisted parent",
            vec![Tar::new().file("f", ""), Tar::new().file("d/.wh.x", "")],
            "d:755 f:644",
        ),
        (
            "an unlisted directory is like a lower one that is hidden",
            vec![
                Tar::new().dir("d/e").owned(0o700, 0),
                Tar::new().file("d/.wh..wh..opq", "").file("d/e/f", ""),
            ],
            "d:755 d/e:700 d/e/f:644",
        ),
        (
            "a hard link's header sets the mode of its file",
            vec![Tar::new().file("f", "").link("l", "f").owned(0o600, 0)],
            "f:600 l:600",
        ),
    ];
    for (case, layers, containerds) in cases {
        let line = |(path, facts): (String, Facts)| {
            format!("{path}:{}", &facts.mode[facts.mode.len() - 3..])
        };
        let [ours, umocis] =
            both_trees(&layers).await.map(|tree| tree.0.into_iter().map(line).collect::<Vec<_>>());
        assert_eq!(ours.join(" "), containerds, "{case}");
        assert_ne!(ours, umocis, "{case}");
    }
}
