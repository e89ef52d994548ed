//! Limits that plugins set and update. These need no controller, and `vm::nri` has those that do.

use super::*;

async fn children_in_status(node: &Node, id: &str) -> String {
    node.status(id).await.resources.unwrap().linux.unwrap().unified[CHILDREN].clone()
}

async fn assert_children(node: &Node, id: &str, count: u64) {
    assert_eq!(
        [children_of(node, id).await, children_in_status(node, id).await],
        [&*count.to_string(); 2]
    );
}

fn limited(name: &str, count: u64) -> cri::ContainerConfig {
    sleeper(name)
        .with(|config| config.resources().unified = [(CHILDREN.into(), count.to_string())].into())
}

fn at_creation(update: Vec<nri::ContainerUpdate>) -> Reply {
    Reply::with(nri::CreateContainerResponse { update, ..Default::default() })
}

/// An answer to UpdateContainer or StopContainer.
fn updating(update: Vec<nri::ContainerUpdate>) -> Reply {
    Reply::with(nri::UpdateContainerResponse { update, evict: Vec::new() })
}

#[test]
fn a_plugins_limit_shows_in_the_status_and_outlasts_a_restart_and_an_unrelated_update() {
    story(async |node| {
        let (plugin, pod) = (join("10-a").await, node.run_pod(host_pod("web")).await);
        let born = node
            .launch(&pod, adjusted(limited("born", 1), json!({"10-a": {"resources": children(2)}})))
            .await;
        let changed = node.launch(&pod, limited("changed", 1)).await;
        let waiting = node.try_create(&pod, limited("waiting", 1)).await.unwrap();
        let failed =
            plugin.update(vec![update(&changed, children(3)), update(&waiting, children(4))]).await;
        assert_eq!(failed, [""; 0]);
        assert_children(node, &born, 2).await;
        assert_children(node, &changed, 3).await;

        node.restart().await;
        node.try_start(&waiting).await.unwrap();
        for (id, count) in [(&born, 2), (&changed, 3), (&waiting, 4)] {
            assert_children(node, id, count).await;
            try_update(node, id, depth(5)).await.unwrap();
            assert_children(node, id, count).await;
        }
        let told = join("10-a").await.snapshot().await.containers;
        let told = told.into_iter().find(|one| one.id == changed).unwrap();
        assert_eq!(told.linux.unwrap().resources.unwrap().unified[CHILDREN], "3");
    });
}

#[test]
fn a_plugin_updates_another_container_in_each_answer_that_can() {
    story(async |node| {
        let pod = node.run_pod(host_pod("web")).await;
        let other = node.launch(&pod, limited("other", 1)).await;
        let (plugin, to) = (Plugin::named("10-a"), |count| vec![update(&other, children(count))]);
        plugin.reply(
            "Synchronize",
            Reply::with(nri::SynchronizeResponse { update: to(2), more: false }),
        );
        plugin.reply("CreateContainer", at_creation(to(3)));
        plugin.reply("UpdateContainer", updating(to(4)));
        plugin.reply("StopContainer", updating(to(5)));
        let _plugin = plugin.join().await;
        until("the first update", async || children_in_status(node, &other).await == "2").await;
        assert_children(node, &other, 2).await;
        let id = node.launch(&pod, sleeper("a")).await;
        assert_children(node, &other, 3).await;
        try_update(node, &id, depth(5)).await.unwrap();
        assert_children(node, &other, 4).await;
        node.try_stop(&id, 0).await.unwrap();
        assert_children(node, &other, 5).await;
    });
}

#[test]
fn plugins_rewrite_the_kubelets_update_in_turn() {
    story(async |node| {
        let (first, second) = (join("10-first").await, join("20-second").await);
        let id = node.launch(&node.run_pod(host_pod("web")).await, limited("a", 1)).await;
        let rewrite = updating(vec![update(&id, json!({"unified": {"cgroup.max.depth": "3"}}))]);
        first.reply("UpdateContainer", rewrite.clone());
        let mut asked = depth(5);
        asked.unified.insert("cgroup.max.descendants".into(), "9".into());
        try_update(node, &id, asked).await.unwrap();
        let limits = async || {
            node.sh(&id, "cd /sys/fs/cgroup; cat cgroup.max.depth cgroup.max.descendants").await
        };
        assert_eq!(limits().await, "3\n9\n");
        for (plugin, depth) in [(&first, "5"), (&second, "3")] {
            let told: nri::UpdateContainerRequest = plugin.heard("UpdateContainer").await.request();
            assert_eq!(told.linux_resources.unwrap().unified["cgroup.max.depth"], depth);
        }
        let after = first.heard("PostUpdateContainer").await.container();
        assert_eq!(after.linux.unwrap().resources.unwrap().unified["cgroup.max.depth"], "3");

        second.reply("UpdateContainer", rewrite);
        assert_names(
            try_update(node, &id, depth(7)).await,
            &["10-first", "20-second", "cgroup.max.depth"],
        );
        assert_eq!(limits().await, "3\n9\n");
    });
}

#[test]
fn a_bad_update_fails_the_call_that_it_came_with_unless_its_failure_may_be_ignored() {
    story(async |node| {
        let (plugin, pod) = (join("10-a").await, node.run_pod(host_pod("web")).await);
        let [other, id] =
            [node.launch(&pod, limited("other", 1)).await, node.launch(&pod, sleeper("a")).await];
        let bad = update(&other, json!({"memory": {"swappiness": 10}}));
        plugin.reply("CreateContainer", at_creation(vec![bad.clone()]));
        plugin.reply("UpdateContainer", updating(vec![bad.clone()]));
        assert_names(node.try_create(&pod, sleeper("b")).await, &["10-a", "swappiness"]);
        assert_names(try_update(node, &id, depth(5)).await, &["10-a", "swappiness"]);

        // The container that is being created is changed by an adjustment.
        plugin.on("CreateContainer", |call| {
            at_creation(vec![update(&call.container().id, children(2))])
        });
        assert_names(node.try_create(&pod, sleeper("b")).await, &["10-a"]);

        let tolerated = nri::ContainerUpdate { ignore_failure: true, ..bad };
        plugin.reply("CreateContainer", at_creation(vec![tolerated.clone()]));
        plugin.reply("UpdateContainer", updating(vec![tolerated]));
        node.try_create(&pod, sleeper("b")).await.unwrap();
        try_update(node, &id, depth(5)).await.unwrap();

        // Only the kernel can tell that this one is bad.
        let nonsense = update(&other, json!({"unified": {"cgroup.max.depth": "nonsense"}}));
        plugin.reply("CreateContainer", at_creation(vec![nonsense]));
        node.try_create(&pod, sleeper("c")).await.unwrap();
        logged(&[&other[..12], "cgroup.max.depth"]).await;
        try_update(node, &other, Default::default()).await.unwrap();
        assert_children(node, &other, 1).await;
    });
}

#[test]
fn unasked_updates_are_answered_with_those_that_failed() {
    story(async |node| {
        let (plugin, pod) = (join("10-a").await, node.run_pod(host_pod("web")).await);
        let (id, other) =
            (node.launch(&pod, limited("a", 1)).await, node.launch(&pod, limited("b", 1)).await);
        let exited = node.exit_of(&node.launch(&pod, container("exited", "true")).await).await.id;
        for (count, bad) in (2..).zip([
            update(&"0".repeat(64), children(2)),
            update(&exited, children(2)),
            update(&other, json!({"unified": {"cgroup.max.depth": "nonsense"}})),
            update(
                &other,
                json!({"devices": [{"allow": true, "type": "c", "major": 4000, "access": "rw"}]}),
            ),
            update(&other, json!({"rdtClass": "gold"})),
            update(&other, json!({"blockioClass": "slow"})),
        ]) {
            let failed = plugin.update(vec![bad.clone(), update(&id, children(count))]).await;
            assert_eq!(failed, [&*bad.container_id], "{bad:?}");
            assert_children(node, &id, count).await;
        }

        let mut with_class = children(20);
        with_class["rdtClass"] = "gold".into();
        assert_eq!(plugin.update(vec![update(&id, with_class)]).await, [&*id]);
        assert_children(node, &id, 20).await;

        let update = vec![update(&id, children(21)); 4097];
        let too_many = nri::UpdateContainersRequest { update, evict: Vec::new() };
        plugin
            .ask::<nri::UpdateContainersResponse>("UpdateContainers", too_many)
            .await
            .unwrap_err();
        assert_children(node, &id, 20).await;
    });
}

#[test]
fn a_plugin_can_update_while_it_holds_a_call_and_a_starting_container_gets_it_afterwards() {
    story(async |node| {
        let (plugin, pod) = (join("10-a").await, node.run_pod(host_pod("web")).await);
        let other = node.launch(&pod, limited("other", 1)).await;
        let meanwhile =
            async |_| assert_eq!(plugin.update(vec![update(&other, children(2))]).await, [""; 0]);
        let creation = node.try_create(&pod, limited("a", 1));
        let id = plugin.hold("CreateContainer").during(creation, meanwhile).await.unwrap();
        assert_children(node, &other, 2).await;

        let meanwhile = async |_| {
            let most = (3..67).rev().map(|count| update(&id, children(count)));
            assert_eq!(plugin.update(most.collect()).await, [""; 0]);
            assert_eq!(plugin.update(vec![update(&id, children(99))]).await, [&*id]);
        };
        plugin.hold("StartContainer").during(node.try_start(&id), meanwhile).await.unwrap();
        until("the update", async || children_in_status(node, &id).await == "3").await;
        assert_children(node, &id, 3).await;
    });
}
