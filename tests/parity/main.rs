//! The differential test: davit and containerd get the same requests, side by side on one node.
//! Whatever then differs fails the test, unless `deliberate` lists it.

mod cases;
mod deliberate;
mod fixtures;
mod inside;
mod life;
mod node_wide;
mod notes;
mod pulls;
mod recorder;
mod spec;
mod verdicts;

use std::collections::{BTreeMap, BTreeSet};

use davit_tests::client::Client;
use davit_tests::containerd::{self, Installation};
use davit_tests::isolation::{self, Host, scratch};
use davit_tests::registry::Registry;
use davit_tests::{dice, node};

use self::notes::Notes;
use self::recorder::Recorder;
use self::verdicts::{Row, Verdicts};

const THEIR_SOCKET: &str = "/run/containerd/containerd.sock";

/// Enough for every listed difference to show.
const CASES: u64 = 60;

struct Pair {
    theirs: Client,
    ours: Client,
}

/// Under systemd in the VM, and otherwise under cgroupfs.
fn side_by_side(body: impl AsyncFnOnce(&Pair, &Registry)) {
    isolation::test(Host::usual(), async || {
        let registry = Registry::start().await;
        let _installation = Installation::new(&registry).await;
        fixtures::prepare(&registry).await;
        let settings = fixtures::settings();
        let (_davit, ours) = node::serve(&scratch().join("davit"), &settings).await;
        let command = containerd::command(&scratch().join("containerd"), THEIR_SOCKET, &settings);
        let (_containerd, theirs) = node::launch_at(command, THEIR_SOCKET).await;
        for name in fixtures::IMAGES.map(fixtures::image) {
            assert_eq!(theirs.pull(&name).await, ours.pull(&name).await);
        }
        body(&Pair { theirs, ours }, &registry).await;
    });
}

#[test]
#[ignore = "needs containerd: make parity"]
fn pods_and_containers_differ_only_on_purpose() {
    side_by_side(async |Pair { theirs, ours }, _| {
        let generator = cases::Generator::new();
        let of_this_host = if generator.has("hugetlb") { deliberate::HUGEPAGES } else { &[] };
        let mut verdicts = Verdicts::new(&[deliberate::PODS, of_this_host].concat());
        let (rounds, mut outcomes) = (dice::rounds(CASES, 1000), BTreeMap::<String, u64>::new());
        for round in 0..rounds {
            let case = generator.case();
            let (expected, their_refusal) = life::observe(theirs, &case).await;
            let (found, our_refusal) = life::observe(ours, &case).await;
            let mut differences = Notes::differences(&expected, &found);
            if expected.get(life::OUTCOME) != found.get(life::OUTCOME) {
                differences.retain(|difference| difference.key == life::OUTCOME);
                differences[0].theirs +=
                    &their_refusal.map_or("".into(), |why| format!(": {}", why.message()));
                differences[0].ours +=
                    &our_refusal.map_or("".into(), |why| format!(": {}", why.message()));
            } else {
                *outcomes.entry(found.get(life::OUTCOME).into()).or_default() += 1;
            }
            verdicts.judge(&format!("case {round}"), Some(&case), differences);
        }
        verdicts.assert_all_deliberate();
        let compared = outcomes.get(life::RAN).copied().unwrap_or(0);
        assert!(compared * 2 > rounds, "too few cases ran on both: {outcomes:?}");
        if rounds >= CASES {
            verdicts.assert_all_seen();
        }
    });
}

#[test]
#[ignore = "needs containerd: make parity"]
fn pulls_differ_only_on_purpose() {
    side_by_side(async |Pair { theirs, ours }, registry| {
        let (recorder, mut verdicts) = (Recorder::default(), Verdicts::new(deliberate::PULLS));
        for pull in pulls::all(registry, &recorder).await {
            let expected = pulls::observe(theirs, &pull, &recorder).await;
            let found = pulls::observe(ours, &pull, &recorder).await;
            verdicts.judge(&pull.name, None, Notes::differences(&expected, &found));
        }
        verdicts.assert_all_deliberate();
        verdicts.assert_all_seen();
    });
}

#[test]
#[ignore = "needs containerd: make parity"]
fn the_nodes_status_differs_only_on_purpose() {
    compare_once(deliberate::STATUS, node_wide::status);
}

#[test]
#[ignore = "needs containerd, and the controllers of the VM: make parity"]
fn figures_differ_only_on_purpose() {
    compare_once(deliberate::FIGURES, node_wide::figures);
}

fn compare_once(rows: &[Row], observe: impl AsyncFn(&Client) -> Notes) {
    side_by_side(async |Pair { theirs, ours }, _| {
        let (expected, found) = (observe(theirs).await, observe(ours).await);
        let mut verdicts = Verdicts::new(rows);
        verdicts.judge("the node", None, Notes::differences(&expected, &found));
        verdicts.assert_all_deliberate();
        verdicts.assert_all_seen();
    });
}

#[test]
fn the_manual_has_a_row_for_each_deliberate_difference_and_no_other() {
    use deliberate::{FIGURES, HUGEPAGES, PODS, PULLS, STATUS};
    let page = include_str!("../../docs/containerd.md");
    let rows = page.lines().filter_map(|line| Some(line.strip_prefix("| **")?.split_once("**")?.0));
    let lists = [PODS, HUGEPAGES, PULLS, STATUS, FIGURES];
    let listed = lists.into_iter().flatten().map(|(name, _)| name).chain(deliberate::UNREACHED);
    assert_eq!(BTreeSet::from_iter(rows), listed.copied().collect());
}
