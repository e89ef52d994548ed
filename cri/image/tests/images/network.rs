//! Registries that are busy, slow or cut off.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use davit_image::ErrorKind;

use crate::harness::scripted::{Gate, Trouble};
use crate::harness::{Fixture, Node, Reply, Request, Scripted, assert_fails, noise};

/// A registry whose one layer of a megabyte is answered by `script`, which also gets the whole
/// blob.
fn troubled(script: fn(&Request, Reply, &[u8]) -> Reply) -> (Scripted, String) {
    let fixture = Fixture::hello(noise(1 << 20));
    let layer = fixture.layers[0].clone();
    let (digest, blob) = (layer.clone(), fixture.blobs[&layer].clone());
    let registry = Scripted::serving(&fixture).script(move |request, reply| {
        if request.is_for(&digest) { script(request, reply, &blob) } else { reply }
    });
    (registry, layer)
}

#[tokio::test]
async fn a_busy_registry_is_asked_again() {
    let registry =
        Scripted::serving(&Fixture::hello("x")).script(|request, reply| match request.repeat {
            0 => Reply::new(429, "").with("Retry-After", 0),
            1 => Reply::new(503, "").with("Retry-After", "Thu, 01 Jan 2015 00:00:00 GMT"),
            2 => Reply::new(500, ""),
            _ => reply,
        });
    Node::new().pull(&registry.name()).await.unwrap();
    assert_eq!(registry.requests("/team/app/").len(), 4 * 4);
}

#[tokio::test]
async fn retries_are_bounded_in_number_and_in_waiting() {
    let node = Node::new();
    for (wait, words, requests) in [
        ("0", "tried 6 times: 429 Too Many Requests", 6),
        ("3600", "told to come back in 3600 s", 1),
        ("Fri, 01 Jan 2100 00:00:00 GMT", "told to come back in", 1),
    ] {
        let registry = Scripted::serving(&Fixture::hello("x"))
            .script(move |_, _| Reply::new(429, "").with("Retry-After", wait));
        node.refused(node.pull(&registry.name()).await, ErrorKind::Unavailable, words).await;
        assert_eq!(registry.requests("/manifests/").len(), requests);
        assert_eq!(node.trouble(&registry.name()).await, Some(davit_image::Trouble::RateLimit));
    }
    let looping = Scripted::serving(&Fixture::hello("x"))
        .script(|request, _| Reply::new(302, "").with("Location", &request.target));
    assert_fails(node.pull(&looping.name()).await, ErrorKind::LimitExceeded, "10 redirects");
}

#[tokio::test]
async fn a_download_that_is_cut_again_and_again_goes_on_from_where_it_was() {
    let (registry, layer) = troubled(|_, reply, _| reply.after(100_000, Trouble::Cut));
    Node::new().pull(&registry.name()).await.unwrap();
    let requests = registry.requests(&layer);
    assert!(requests.len() > 10);
    assert_eq!(requests[2].header("range"), "bytes=200000-");
}

#[tokio::test]
async fn a_server_may_ignore_or_mistake_the_range() {
    let (registry, layer) = troubled(|request, reply, blob| {
        let from = |start: usize| {
            let range = format!("bytes {start}-{}/{}", blob.len() - 1, blob.len());
            Reply::new(206, &blob[start..]).with("Content-Range", range)
        };
        match request.repeat {
            0 => reply.after(1000, Trouble::Cut),
            1 => Reply::new(200, blob).after(300_000, Trouble::Cut),
            2 => from(400_000),
            _ => from(10),
        }
    });
    Node::new().pull(&registry.name()).await.unwrap();
    assert_eq!(registry.requests(&layer).len(), 4);
}

#[tokio::test]
async fn retries_that_gain_nothing_come_to_an_end() {
    let (registry, layer) =
        troubled(|_, _, blob| Reply::new(200, blob).after(200_000, Trouble::Cut));
    let node = Node::new();
    node.refused(node.pull(&registry.name()).await, ErrorKind::Unavailable, "tried 6 times").await;
    assert!(registry.requests(&layer).len() <= 6);
}

#[tokio::test]
async fn a_silent_or_trickling_download_is_given_up_for_a_new_connection() {
    let (registry, layer) = troubled(|request, reply, _| match request.repeat {
        0 => reply.after(100_000, Trouble::Stall),
        1 => reply.after(100_000, Trouble::Trickle),
        _ => reply,
    });
    let node = Node::with(|options| options.stall_timeout = Duration::from_secs(1));
    node.pull(&registry.name()).await.unwrap();
    assert!(registry.requests(&layer).len() >= 3);
}

#[tokio::test]
async fn the_limit_on_downloads_holds_across_pulls() {
    let node = Node::with(|options| options.max_downloads = NonZeroUsize::new(1));
    let (gate, is_open) = (Gate::default(), Arc::new(AtomicBool::new(false)));
    let (slow, quick) = (Fixture::hello("slow"), Fixture::hello("quick"));
    let (layer, held, may_ask) = (slow.layers[0].clone(), gate.clone(), is_open.clone());
    let first = Scripted::serving(&slow).script(move |request, reply| {
        if request.is_for(&layer) { reply.after(1, Trouble::Wait(held.clone())) } else { reply }
    });
    let second = Scripted::serving(&quick).script(move |request, reply| {
        let is_early = request.is_for("/blobs/") && !may_ask.load(SeqCst);
        if is_early { Reply::new(403, "") } else { reply }
    });
    let queue = async {
        first.has_seen(1, &slow.layers[0]).await;
        let name = second.name();
        let release = async {
            // Whole questions to a registry, in which a pull that did not wait would have asked.
            for _ in 0..10 {
                node.store.survey(&name.parse().unwrap(), &Default::default()).await.unwrap();
            }
            is_open.store(true, SeqCst);
            gate.open();
        };
        tokio::join!(node.pull(&name), release).0
    };
    let name = first.name();
    let (one, other) = tokio::join!(node.pull(&name), queue);
    assert_eq!((one.unwrap().id, other.unwrap().id), (slow.id, quick.id));
}
