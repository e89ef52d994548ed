//! Transfers whose clients stall, hang up or send what they should not.

use std::io::Write;

use davit_proto::containerd::kind;
use davit_tests::operator::in_background;
use futures_util::FutureExt;

use super::client::Pipe;
use super::*;

fn archive() -> Vec<u8> {
    layout(&app(), &app().manifest(), &[APP.into()])
}

/// Waits until the threads that read or write archives have ended, and their files have gone.
async fn assert_nothing_is_left(node: &Node, files: &str) {
    let threads = format!("cat /proc/{}/task/*/comm 2>/dev/null || true", node.daemon_pid());
    until("the transfer's end", async || {
        !shell(&threads).lines().any(|name| ["image-spool", "image-save"].contains(&name))
            && stored_files(node) == files
    })
    .await;
}

fn stored_files(node: &Node) -> String {
    shell(&format!("find {}/images -maxdepth 3 2>/dev/null | sort", node.root.display()))
}

/// Opens the stream `id`, and sends so much of an archive that the store is reading it.
async fn half_import(agent: &Agent, id: &'static str) -> (Pipe, Transfer) {
    let (mut pipe, own) = (agent.open(id).await.unwrap(), agent.clone());
    let transfer = tokio::spawn(async move { own.import(id, "").await });
    pipe.pour(&archive()[..400_000]);
    for _ in 0..3 {
        pipe.next::<api::WindowUpdate>().await.unwrap();
    }
    (pipe, transfer)
}

/// Opens the stream `id`, and takes the first bytes of busybox.
async fn half_export(agent: &Agent, id: &'static str) -> (Pipe, Transfer) {
    let (mut pipe, own) = (agent.open(id).await.unwrap(), agent.clone());
    let transfer = tokio::spawn(async move { own.export(BUSYBOX, id).await });
    pipe.grant(100);
    assert_eq!(pipe.next::<api::Data>().await.unwrap().data.len(), 100);
    (pipe, transfer)
}

type Transfer = tokio::task::JoinHandle<Result<(), tonic::Status>>;

#[test]
fn an_import_tells_its_progress_even_to_a_client_that_ignores_the_window() {
    story(async |node| {
        let agent = Agent::new().await;
        let (mut pipe, mut progress) =
            (agent.open("in").await.unwrap(), agent.open("news").await.unwrap());
        let pour = async {
            pipe.next::<api::WindowUpdate>().await.unwrap();
            pipe.pour(&archive());
            pipe.close();
        };
        tokio::join!(agent.import("in", "news"), pour).0.unwrap();
        let mut told = String::new();
        while let Some(api::Progress { event, name, .. }) = progress.next().await {
            told += &format!("{event} {name}\n");
        }
        let layer = format!("extracted layer-{}", digest(&app().layers[1].bytes));
        assert_shows(&told, &["Importing", &layer, &format!("saved {APP}\n"), "Completed import"]);
        assert_runs(node, APP).await;
        assert_refused(agent.import("in", "").await, Code::NotFound, "no stream \"in\"");
    });
}

#[test]
fn an_import_that_breaks_off_leaves_nothing() {
    story(async |node| {
        let (agent, files) = (Agent::new().await, stored_files(node));
        let (mut pipe, transfer) = half_import(&agent, "cut short").await;
        pipe.close();
        assert!(transfer.await.unwrap().unwrap_err().message().contains("cannot load"));

        let (pipe, transfer) = half_import(&agent, "too large").await;
        pipe.send(kind::DATA, &api::Data { data: vec![0; 128 << 10] });
        assert_refused(transfer.await.unwrap(), Code::ResourceExhausted, "limit of 131072 bytes");

        let (pipe, transfer) = half_import(&agent, "no data").await;
        pipe.grant(1);
        assert_refused(transfer.await.unwrap(), Code::InvalidArgument, "expected containerd.types");

        let (mut pipe, transfer) = half_import(&agent, "given up").await;
        transfer.abort();
        while pipe.next::<api::WindowUpdate>().await.is_some() {}

        // A ctr that is killed as it waits for the rest.
        let mut killed = in_background("ctr.log", &format!("{} images import -", ctr_in("k8s.io")));
        killed.0.stdin.as_mut().unwrap().write_all(&archive()[..600_000]).unwrap();
        drop(killed);

        assert_nothing_is_left(node, &files).await;
        assert!(node.image(APP).await.is_none());
    });
}

#[test]
fn stalled_transfers_hold_up_nothing_else_and_can_go_on() {
    story(async |node| {
        let agent = Agent::new().await;
        let ((mut inward, import), (mut outward, export)) =
            (half_import(&agent, "in").await, half_export(&agent, "out").await);
        let other = node.provide("other", &app().with("User", json!("app"))).await;
        assert_runs(node, &other).await;
        ctr(&format!("images export other.tar {other}"));
        ctr("images import other.tar");
        node.remove_image(&other).await;
        node.remove_image(BUSYBOX).await;

        inward.pour(&archive()[400_000..]);
        inward.close();
        import.await.unwrap().unwrap();
        assert_runs(node, APP).await;
        outward.grant(i32::MAX);
        let mut size = 100;
        while let Some(api::Data { data }) = outward.next().await {
            assert!(data.len() <= 32 << 10);
            size += data.len();
        }
        export.await.unwrap().unwrap();
        assert!(size % 512 == 0 && size > Layer::busybox().into_tar().len(), "{size}");
    });
}

#[test]
fn a_fifth_archive_waits_so_that_stalled_ones_leave_room_for_pulls() {
    story(async |node| {
        let agent = Agent::new().await;
        let mut stalled = vec![half_import(&agent, "a").await, half_import(&agent, "b").await];
        stalled.extend([half_export(&agent, "c").await, half_export(&agent, "d").await]);
        let (mut fifth, own) = (agent.open("e").await.unwrap(), agent.clone());
        let _export = tokio::spawn(async move { own.export(BUSYBOX, "e").await });
        fifth.grant(100);

        assert_runs(node, &node.provide("other", &app()).await).await;
        assert_eq!(fifth.next::<api::Data>().now_or_never(), None);
        stalled.pop();
        assert_eq!(fifth.next::<api::Data>().await.unwrap().data.len(), 100);
    });
}

#[test]
fn progress_that_is_not_read_is_dropped_and_the_import_goes_on() {
    story(async |node| {
        let layer = |image: Image, number: u8| image.layer(Layer::default().file("own", [number]));
        let deep = (0..20).fold(Image::default(), layer);
        let names = Vec::from_iter((1..=40).map(|tag| format!("example.test/app:{tag}")));
        let (agent, deaf) = (Agent::new().await, Agent::without_buffers().await);
        let (mut pipe, mut progress) =
            (agent.open("in").await.unwrap(), deaf.open("news").await.unwrap());
        pipe.pour(&layout(&deep, &deep.manifest(), &names));
        pipe.close();
        agent.import("in", "news").await.unwrap();
        assert_eq!(node.image(APP).await.unwrap().repo_tags.len(), 40);
        let mut told = Vec::new();
        while let Some(api::Progress { event, .. }) = progress.next().await {
            told.push(event);
        }
        assert!(told.len() >= 512 && !told.contains(&"Completed import".into()), "{}", told.len());
    });
}

#[test]
fn an_export_that_breaks_off_fails_and_lets_its_image_go() {
    story(async |node| {
        let agent = Agent::new().await;
        let (mut pipe, transfer) = half_export(&agent, "closed").await;
        pipe.close();
        assert_refused(transfer.await.unwrap(), Code::Cancelled, "closed the archive's stream");

        let (pipe, transfer) = half_export(&agent, "negative").await;
        pipe.grant(-1);
        assert_refused(transfer.await.unwrap(), Code::InvalidArgument, "a window of -1 bytes");

        let (mut pipe, transfer) = half_export(&agent, "given up").await;
        transfer.abort();
        assert_eq!(pipe.next::<api::Data>().await, None);

        node.remove_image(BUSYBOX).await;
        let find = format!("find {}/images -name busybox 2>/dev/null || true", node.root.display());
        until("the layer to go", async || shell(&find).is_empty()).await;
    });
}
