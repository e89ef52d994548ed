//! Each limit of `docs/agents.md`, apart from those of a transfer.

use futures_util::future::join_all;

use super::*;

#[test]
fn filters_and_requests_are_bounded() {
    story(async |_| {
        let agent = Agent::new().await;
        let list = async |filter: &str, times| {
            agent.list::<api::Image>("Images/List", filters(&vec![filter; times])).await
        };
        assert_eq!(list("name", 256).await.unwrap().len(), 3);
        assert_eq!(list("name~=busybox", 16).await.unwrap().len(), 2);
        for (filter, times, limit) in [
            ("name", 257, "256 selectors"),
            ("name~=busybox", 17, "16 patterns"),
            (&"a".repeat(16 << 10), 1, "16384 bytes"),
            (&"a".repeat(128 << 10), 1, "131072 bytes"),
        ] {
            assert_refused(list(filter, times).await, Code::ResourceExhausted, limit);
        }
        assert_refused(list("name~=(a{99}){99}", 1).await, Code::InvalidArgument, "32768 bytes");
        assert_refused(agent.subscribe(&["topic=a"]).await, Code::InvalidArgument, "operator");
    });
}

#[test]
fn streams_and_subscribers_are_counted_until_their_clients_leave() {
    story(async |node| {
        let agent = Agent::new().await;
        let first = agent.open("first").await.unwrap();
        assert_refused(agent.open("first").await, Code::AlreadyExists, "open already");
        assert_refused(agent.open(&"a".repeat(257)).await, Code::InvalidArgument, "256 bytes");
        let open = async |number: u8| agent.open(&number.to_string()).await.unwrap();
        let _others = join_all((1..64).map(open)).await;
        assert_refused(agent.open("more").await, Code::ResourceExhausted, "limit of 64");
        drop(first);
        eventually("a free stream", async || agent.open("first").await.ok()).await;

        let mut all = join_all((0..64).map(async |_| agent.subscribe(&[]).await.unwrap())).await;
        assert_refused(agent.subscribe(&[]).await, Code::ResourceExhausted, "limit of 64");
        all.pop();
        eventually("a free place", async || agent.subscribe(&[]).await.ok()).await;

        node.settings = "client_memory_mib = 16".into();
        node.restart().await;
        let agent = Agent::new().await;
        let mut pipes =
            join_all((0..64).map(async |it: u8| agent.open(&it.to_string()).await)).await;
        let refused = pipes.extract_if(.., |pipe| pipe.is_err()).next().unwrap();
        assert_refused(refused, Code::ResourceExhausted, "client_memory_mib");
        let pod = node.run_pod(host_pod("web")).await;
        assert_eq!(node.output(&pod, container("a", "echo up")).await, "up\n");
    });
}

async fn assert_ends_for_missed_events(mut events: tonic::Streaming<api::Envelope>) {
    let end = loop {
        if let Err(status) = events.message().await.map(Option::unwrap) {
            break status;
        }
    };
    assert_refused::<()>(Err(end), Code::ResourceExhausted, "missed events");
}

#[test]
fn clients_that_do_not_read_hold_up_no_change_of_an_image() {
    story_with_blobs(async |node| {
        let (deaf, agent) = (Agent::without_buffers().await, Agent::new().await);
        let unread = deaf.subscribe(&[]).await.unwrap();
        let layer = api::ReadRequest { digest: digest(&app().layers[0].bytes), offset: 0, size: 0 };
        let _blob = deaf.stream::<api::ReadResponse>("Content/Read", layer).await.unwrap();
        let mut events = agent.subscribe(&["event.name~=:550$"]).await.unwrap();

        let tag = |tag| api::ImageReference {
            name: format!("example.test/app:{tag}"),
            ..Default::default()
        };
        let to = api::ImageStore {
            extra_references: (1..=550).map(tag).collect(),
            ..Default::default()
        };
        let from = api::ImageStore { name: BUSYBOX.into(), ..Default::default() };
        let [from, to] = [from, to].map(|end| api::Any::pack(api::kind::IMAGE_STORE, &end));
        agent.transfer(from, to, "").await.unwrap();
        node.remove_image(BUSYBOX).await;
        topics(&mut events, ["/images/create", "/images/delete"]).await;
        assert_ends_for_missed_events(unread).await;
    });
}

#[test]
fn a_subscriber_that_does_not_read_holds_up_no_change_of_a_container() {
    story(async |node| {
        let unread = Agent::without_buffers().await.subscribe(&[]).await.unwrap();
        let mut events = Agent::new().await.subscribe(&["topic==/tasks/exit"]).await.unwrap();
        let id = node
            .try_create(&node.run_pod(host_pod("web")).await, container("a", "true"))
            .await
            .unwrap();
        let update = cri::UpdateContainerResourcesRequest {
            container_id: id.clone(),
            linux: Some(Default::default()),
            ..Default::default()
        };
        for _ in 0..1100 {
            node.runtime().update_container_resources(update.clone()).await.unwrap();
        }
        node.try_start(&id).await.unwrap();
        topics(&mut events, ["/tasks/exit"]).await;
        assert_ends_for_missed_events(unread).await;
    });
}

#[test]
fn a_list_that_is_too_long_for_one_reply_can_be_streamed() {
    story(async |node| {
        // Each label is there twice, the second time in the CRI's request.
        let labels = [("big".to_owned(), "x".repeat(3 << 20))];
        for name in ["a", "b", "c"] {
            node.run_pod(host_pod(name).with(|config| config.labels = labels.clone().into())).await;
        }
        let agent = Agent::new().await;
        let whole = agent.list::<api::Key>("Containers/List", ()).await;
        assert_refused(whole, Code::ResourceExhausted, "16777216 bytes for a reply");
        assert_eq!(agent.list::<api::Key>("Containers/ListStream", ()).await.unwrap().len(), 3);
    });
}
