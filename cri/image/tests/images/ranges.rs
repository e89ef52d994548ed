//! Large layers come in ranges, side by side.

use davit_image::ErrorKind;
use serde_json::json;

use crate::harness::scripted::{Gate, Trouble};
use crate::harness::{Fixture, Node, Reply, Scripted, Tar, noise};

const MIB: usize = 1 << 20;

/// One layer of 34 MiB.
fn large() -> Fixture {
    let tar = Tar::new().file("large", noise(MIB + 1).repeat(34)).finish();
    Fixture::from_blobs(&[(tar.clone(), tar)], json!({}))
}

fn ranges(registry: &Scripted, fixture: &Fixture) -> Vec<String> {
    let requests = registry.requests(&fixture.layers[0]);
    requests.iter().map(|request| request.header("range").to_owned()).collect()
}

#[tokio::test]
async fn later_ranges_are_fetched_while_the_first_is_held_up_but_only_three() {
    let (node, fixture, gate) = (Node::new(), large(), Gate::default());
    let own = gate.clone();
    let registry =
        Scripted::serving(&fixture).script(move |request, reply| match request.header("range") {
            "bytes=0-4194303" => reply.after(9, Trouble::Wait(own.clone())),
            "bytes=8388608-12582911" => reply.after(MIB, Trouble::Cut),
            _ => reply,
        });
    let release = async {
        // The first, three more, and the rest of the one that was cut.
        registry.has_seen(5, &fixture.layers[0]).await;
        let seen = ranges(&registry, &fixture);
        gate.open();
        seen
    };

    let name = registry.name();
    let (image, mut seen) = tokio::join!(node.pull(&name), release);

    seen.sort();
    let expected = [
        "0-4194303",
        "12582912-16777215",
        "4194304-8388607",
        "8388608-12582911",
        "9437184-12582911",
    ];
    assert_eq!(seen, expected.map(|range| format!("bytes={range}")));
    assert_eq!(node.store.verify(image.unwrap().id.hex()).await.unwrap(), []);
}

#[tokio::test]
async fn a_registry_that_ignores_a_range_is_asked_for_no_more() {
    for (honoured, at_most) in [(0, 1), (1, 6)] {
        let (node, fixture) = (Node::new(), large());
        let (layer, blob) = (fixture.layers[0].clone(), fixture.blobs[&fixture.layers[0]].clone());
        let registry = Scripted::serving(&fixture).script(move |request, reply| {
            let is_ignored = request.is_for(&layer) && request.repeat >= honoured;
            if is_ignored { Reply::new(200, blob.clone()) } else { reply }
        });
        node.pull(&registry.name()).await.unwrap();
        assert!(ranges(&registry, &fixture).len() <= at_most);
    }
}

#[tokio::test]
async fn a_later_range_is_tried_again_when_it_gets_no_connection() {
    let (node, fixture) = (Node::new(), large());
    let closed = Scripted::serving(&fixture).url().replace("127.0.0.1", "127.0.0.2");
    let registry = Scripted::serving(&fixture).script(move |request, reply| match request.repeat {
        2 => Reply::new(307, "").with("Location", &closed),
        _ => reply,
    });
    node.pull(&registry.name()).await.unwrap();
}

#[tokio::test]
async fn ranges_go_straight_to_a_redirects_target_until_that_expires() {
    let (node, fixture) = (Node::new(), large());
    let storage =
        Scripted::serving(&fixture).script(|request, reply| match request.header("range") {
            "bytes=33554432-" if request.is_for("signed=0") => Reply::new(403, ""),
            _ => reply,
        });
    let (layer, url) = (fixture.layers[0].clone(), storage.url());
    let registry =
        Scripted::serving(&fixture).script(move |request, reply| match request.is_for(&layer) {
            true => Reply::new(307, "")
                .with("Location", format!("{url}/{layer}?signed={}", request.repeat)),
            false => reply,
        });
    node.pull(&registry.name()).await.unwrap();
    assert_eq!(ranges(&registry, &fixture), ["bytes=0-4194303", "bytes=33554432-"]);
}

#[tokio::test]
async fn a_wrong_byte_in_one_range_fails_the_pull() {
    let (node, fixture) = (Node::new(), large());
    let registry = Scripted::serving(&fixture).script(|request, mut reply| {
        reply.body[0] ^= u8::from(request.header("range").starts_with("bytes=8388608-"));
        reply
    });
    node.refused(node.pull(&registry.name()).await, ErrorKind::Corrupt, "wrong digest").await;
}

#[tokio::test]
async fn the_largest_layer_starts_first() {
    let node = Node::with(|options| options.parallel_layers = 1);
    let fixture = Fixture::of(&[100, 9000, 4000].map(|size| Tar::new().file("file", noise(size))));
    let registry = Scripted::serving(&fixture);
    node.pull(&registry.name()).await.unwrap();
    let number =
        |request: crate::harness::Request| fixture.layers.iter().position(|it| request.is_for(it));
    assert_eq!(
        Vec::from_iter(registry.requests("/blobs/").into_iter().filter_map(number)),
        [1, 2, 0]
    );
}
