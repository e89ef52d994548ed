//! Whatever happens, a container gets the right bytes, a wait or an error.

use super::*;

async fn kill(role: &str) {
    let pid = helper(role).unwrap();
    process::signal(pid, Signal::KILL);
    until("its successor", async || helper(role).is_some_and(|new| new != pid)).await;
}

async fn hindered_again() {
    let before = valve().hindered;
    until("another try", async || valve().hindered > before).await;
}

async fn with_failure_points(node: &mut Node) -> std::path::PathBuf {
    std::fs::create_dir_all(node::failure_points()).unwrap();
    node.build = davit_tests::debug_build();
    node.restart().await;
    node::failure_points()
}

/// Has the index say that `/data/a` is a set-id program.
fn set_id(entries: &mut [serde_json::Value]) {
    entries[1]["mode"] = 0o4755.into();
}

async fn pull_with(node: &Node, password: &str) -> String {
    let auth =
        cri::AuthConfig { username: "me".into(), password: password.into(), ..Default::default() };
    let request =
        cri::PullImageRequest { image: Some(image(NAME)), auth: Some(auth), sandbox_config: None };
    node.images().pull_image(request).await.unwrap().into_inner().image_ref
}

#[test]
fn files_arrive_while_the_daemon_is_down_and_the_next_one_finishes_the_image() {
    lazy_story(async |node| {
        let app = App::chunked().await;
        valve().password = Some("secret");
        pull_with(node, "secret").await;
        let id = app.launch(node, "a").await;
        let (root, helpers) =
            (format!("/proc/{}/root", node.pid(&id).await), [helper("gate"), helper("fetcher")]);
        let cgroup = |pid| davit_linux::cgroup::name_of(pid).unwrap();
        until("their cgroup", async || {
            helpers.iter().all(|it| cgroup(it.unwrap()) != cgroup(node.daemon_pid()))
        })
        .await;
        assert_eq!(
            shell(&format!("grep -c : /proc/{}/net/dev", helpers[0].unwrap())),
            shell("unshare -n grep -c : /proc/self/net/dev")
        );
        assert_eq!(
            shell(&format!(
                "grep -rsl secret {0}/lazy/*/*.* /proc/{1}/cmdline /proc/{1}/environ || true",
                node.root.join("images").display(),
                helpers[1].unwrap()
            )),
            ""
        );

        node.restart().await;
        assert_eq!(node.image(NAME).await.unwrap().id, app.provisional_id);
        assert_eq!([helper("gate"), helper("fetcher")], helpers);
        let second = app.launch(node, "b").await;
        node.crash();
        valve().token += 1;
        turn(Flow::Open);
        assert!(std::fs::read(format!("{root}/data/a")).unwrap() == content('a'));

        node.restart().await;
        app.arrive(node).await;
        assert_reads(node, &id, 'b').await;
        assert_reads(node, &second, 'c').await;
        node.restart().await;
        assert_eq!(node.status(&id).await.image_id, app.id);
    });
}

#[test]
fn the_daemon_can_crash_at_every_step_of_the_landing() {
    lazy_story(async |node| {
        let points = with_failure_points(node).await;
        let app = App::estargz(&base().estargz_layer(data())).await;
        for step in [
            "move the arrived layer into place",
            "record the layer",
            "record the image",
            "forget the image",
        ] {
            for when in ["before", "after"] {
                turn(Flow::Held);
                let (id, daemon) = (app.run(node).await, node.daemon.as_mut().unwrap());
                std::fs::write(points.join(format!("{when} '{step}'.crash")), "").unwrap();
                turn(Flow::Open);
                until(step, async || daemon.0.try_wait().unwrap().is_some()).await;

                node.restart().await;
                app.arrive(node).await;
                assert_reads(node, &id, 'a').await;
                assert_eq!(operator("davit image ls -q | wc -l"), "2\n", "{when} {step}");
                node.delete_all_pods().await;
                node.remove_image(NAME).await;
            }
        }
    });
}

#[test]
fn an_open_outwaits_a_killed_fetcher_whose_successor_has_the_login() {
    lazy_story(async |node| {
        let app = App::chunked().await;
        valve().password = Some("secret");
        pull_with(node, "secret").await;
        let id = app.launch(node, "a").await;
        let reader = waiting_read(node, &id, 'a').await;
        kill("fetcher").await;
        app.arrive(node).await;
        assert_eq!(reader.await.unwrap(), Ok(()));
    });
}

#[test]
fn without_its_gate_a_container_gets_errors_until_the_layer_has_landed() {
    lazy_story(async |node| {
        let app = App::chunked().await;
        let id = app.run(node).await;
        let reader = waiting_read(node, &id, 'a').await;
        kill("gate").await;
        assert!(reader.await.unwrap().unwrap_err().contains("not connected"));
        assert!(read(node, &id, 'b').await.unwrap().is_err());

        let second = app.launch(node, "b").await;
        let reader = read(node, &second, 'a');
        app.arrive(node).await;
        assert_eq!(reader.await.unwrap(), Ok(()));
        assert_reads(node, &id, 'a').await;
    });
}

#[test]
fn an_open_outwaits_an_outage_and_wrong_bytes_and_the_trace_says_why() {
    lazy_story(async |node| {
        let app = App::chunked().await;
        let id = app.run(node).await;
        let reader = waiting_read(node, &id, 'a').await;
        turn(Flow::Refused(501));
        let says_why = async || operator("davit trace default/a").contains("501 Not Implemented");
        until("the reason", says_why).await;
        turn(Flow::Spoilt);
        for _ in 0..3 {
            hindered_again().await;
        }
        assert!(!reader.is_finished());
        app.arrive(node).await;
        assert_eq!(reader.await.unwrap(), Ok(()));
    });
}

#[test]
fn an_open_that_makes_no_progress_fails_in_the_end_and_the_next_may_work() {
    lazy_story_with(Host::Private, "lazy_timeout_ms = 3000", async |node| {
        let app = App::estargz(&Image::busybox().estargz_layer(data())).await;
        turn(Flow::Refused(503));
        let id = app.run(node).await;
        assert!(read(node, &id, 'a').await.unwrap().unwrap_err().contains("Input/output error"));
        until("the count", async || metric(r#"davit_lazy_waits_total{result="failure"}"#) == 1.0)
            .await;
        app.arrive(node).await;
        assert_reads(node, &id, 'a').await;
    });
}

#[test]
fn an_image_whose_login_has_expired_is_absent_until_a_pull_brings_a_new_one() {
    lazy_story_with(Host::Private, "max_downloads = 1", async |node| {
        let app = App::chunked().await;
        valve().password = Some("old");
        pull_with(node, "old").await;
        let id = app.launch(node, "a").await;
        let reader = waiting_read(node, &id, 'a').await;

        valve().password = Some("new");
        valve().token += 1;
        turn(Flow::Open);
        until("it to be withdrawn", async || node.image(NAME).await.is_none()).await;
        assert!(!reader.is_finished());

        assert_eq!(pull_with(node, "new").await, app.provisional_id);
        app.arrive(node).await;
        assert_eq!(reader.await.unwrap(), Ok(()));
    });
}

#[test]
fn an_image_whose_index_lies_fails_and_leaves_its_twin_alone() {
    lazy_story(async |node| {
        let app = App::estargz(&base().lying_layer(data(), set_id)).await;
        let id = app.run(node).await;
        assert_eq!(node.sh(&id, "stat -c %a /data/a").await, "4755\n");

        // Another image with the same layers gets nothing of the liar's.
        let twin = base().lying_layer(data(), set_id).with("User", json!("0"));
        let twin = Image { annotations: Default::default(), ..twin };
        node.registry.push("twin:1", &twin).await;
        assert_eq!(node.pull("127.0.0.1:5000/twin:1").await, twin.id());
        let config = sleeper("b").with(|it| it.image = Some(image(&twin.id())));
        let other = node.launch(&node.run_pod(host_pod("b")).await, config).await;
        assert_eq!(node.sh(&other, "stat -c %a /data/a").await, "644\n");

        turn(Flow::Open);
        let status = node.exit_of(&id).await;
        assert_shows(
            &status.message,
            &["its image has failed", "disagree: /data/a differs in its mode"],
        );
        no_trace_of_helpers(node).await;
        assert!(node.image(NAME).await.is_none());
        assert_reads(node, &other, 'a').await;
        assert_eq!(metric(r#"davit_lazy_pulls_total{result="failure"}"#), 1.0);
        assert_eq!(node.pull(NAME).await, app.id, "the next pull goes by the tar alone");
    });
}

#[test]
fn a_container_whose_image_can_no_longer_arrive_is_stopped_at_a_restart() {
    lazy_story(async |node| {
        let id = App::chunked().await.run(node).await;
        node.crash();
        shell(&format!("rm {}/images/lazy/*/plan.json", node.root.display()));
        node.restart().await;
        assert_shows(&node.exit_of(&id).await.message, &["its download ended before it was whole"]);
        no_trace_of_helpers(node).await;
        assert!(node.image(NAME).await.is_none());
    });
}

#[test]
fn a_daemon_that_is_killed_while_it_probes_the_kernel_leaves_no_process() {
    lazy_story(async |node| {
        let points = with_failure_points(node).await;
        node.crash();
        std::fs::write(points.join("during the probe of lazy pulls.stall"), "").unwrap();
        node.restart().await;
        let stalled = points.join("during the probe of lazy pulls.stalled");
        until("the probe", async || stalled.exists() && helper("trial").is_some()).await;
        node.crash();
        until("its gate to go", async || helper("trial").is_none()).await;
        node.restart().await;
        no_trace_of_helpers(node).await;
    });
}

#[test]
fn a_container_that_shares_a_landed_layer_of_a_liar_outlives_it_across_a_restart() {
    lazy_story(async |node| {
        let points = with_failure_points(node).await;
        let middle = base().estargz_layer(Layer::default().file("middle", "m"));
        let liars = App::estargz(&middle.lying_layer(data(), set_id)).await.run(node).await;
        let stall = async |point: &str, then: &dyn Fn()| {
            std::fs::write(points.join(format!("{point}.stall")), "").unwrap();
            then();
            until(point, async || points.join(format!("{point}.stalled")).exists()).await;
        };
        stall("after 'record the layer'", &|| turn(Flow::Open)).await;
        let go_on =
            || std::fs::remove_file(points.join("after 'record the layer'.stalled")).unwrap();
        stall("before 'move the arrived layer into place'", &go_on).await;
        node.registry.push("base:1", &base()).await;
        assert_eq!(node.pull("127.0.0.1:5000/base:1").await, base().id());
        let config = sleeper("b").with(|it| it.image = Some(image(&base().id())));
        let other = node.launch(&node.run_pod(host_pod("b")).await, config).await;

        node.restart().await;

        node.exit_of(&liars).await;
        no_trace_of_helpers(node).await;
        assert_eq!(node.sh(&other, "cat /mark").await, "lazy");
    });
}

#[test]
fn a_creation_does_not_wait_long_for_a_file_as_its_pod_cannot_be_stopped_meanwhile() {
    lazy_story(async |node| {
        let app = App::estargz(&base()).await;
        node.pull(NAME).await;
        let (pod, config) = (
            node.run_pod(host_pod("a")).await,
            sleeper("a").with(|it| it.image = Some(image(NAME))),
        );
        let refusal = node.try_create(&pod, config).await.unwrap_err();
        assert_shows(&refusal.message().to_lowercase(), &["/etc/passwd", "input/output error"]);
        app.arrive(node).await;
    });
}
