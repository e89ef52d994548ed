//! What an agent such as Datadog's learns of containers.

use std::slice::from_ref;

use serde_json::Value;

use super::*;

fn json_in(any: &api::Any) -> Value {
    serde_json::from_slice(&any.value).unwrap()
}

#[test]
fn containers_have_their_labels_spec_and_request_and_are_filtered() {
    story(async |node| {
        let labels = json!({"from": "image", "a.b/c": "image", "io.cri-containerd.x": "forged"});
        let name = node.provide("app", &app().with("Labels", labels)).await;
        let pod = node.run_pod(pod("web")).await;
        let config = sleeper("app").with(|config| {
            config.image = Some(image(&name));
            config.labels.insert("a.b/c".into(), "own".into());
            config.envs.push(cri::KeyValue { key: "COLOUR".into(), value: "red".into() });
        });
        let (id, agent) = (node.launch(&pod, config).await, Agent::new().await);

        let own: api::Container = agent.get("Containers/Get", key(&id)).await.unwrap();
        let labels =
            json!({"from": "image", "a.b/c": "own", "io.cri-containerd.kind": "container"});
        assert_eq!((json!(own.labels), &own.image, &own.sandbox), (labels, &name, &pod));
        let spec = json_in(own.spec.as_ref().unwrap());
        assert!(spec["process"]["env"].as_array().unwrap().contains(&json!("COLOUR=red")));
        let request = &json_in(&own.extensions["io.cri-containerd.container.metadata"])["Metadata"];
        assert_eq!(request["Name"], "app_web_default_uid-web_0");
        assert_eq!(request["Config"]["envs"], json!([{"key": "COLOUR", "value": "red"}]));

        let sandbox: api::Container = agent.get("Containers/Get", key(&pod)).await.unwrap();
        let annotations = &json_in(sandbox.spec.as_ref().unwrap())["annotations"];
        assert_eq!(annotations["io.kubernetes.cri.container-type"], "sandbox");
        let request = json_in(&sandbox.extensions["io.cri-containerd.sandbox.metadata"]);
        assert_eq!(request["Metadata"]["IP"], node.pod_ip(&pod).await);

        for call in ["Containers/List", "Containers/ListStream"] {
            let list =
                async |wanted| agent.list::<api::Container>(call, filters(wanted)).await.unwrap();
            assert_eq!(list(&[]).await.len(), 2);
            assert_eq!(list(&[r#"labels."a.b/c"==own,labels.from"#]).await, from_ref(&own));
            assert_eq!(list(&["id==a", "image!=davit-shim,image~=app"]).await, from_ref(&own));
            assert_eq!(
                list(&["labels.io.\"cri-containerd\".kind==sandbox"]).await,
                std::slice::from_ref(&sandbox)
            );
        }
        assert_shows(&ctr(&format!("containers info {id}")), &["\"Spec\"", "COLOUR=red"]);
        assert_shows(&ctr(&format!("containers ls id=={id}")), &[&id, &name, "davit"]);
    });
}

#[test]
fn a_container_whose_bundle_a_reboot_has_erased_is_still_listed() {
    story(async |node| {
        let id = node.launch(&node.run_pod(host_pod("web")).await, container("a", "true")).await;
        node.exit_of(&id).await;
        std::fs::remove_file(format!("{}/containers/{id}/config.json", node::STATE)).unwrap();
        assert!(ctr("containers ls -q").contains(&id));
    });
}

#[test]
fn tasks_have_their_state_processes_and_figures() {
    story(async |node| {
        let (pod, agent) = (node.run_pod(host_pod("web")).await, Agent::new().await);
        let id =
            node.try_create(&pod, container("a", "sleep 1000000 & echo up; wait")).await.unwrap();
        let task = async || agent.get::<api::Process>("Tasks/Get", key(&id)).await;
        assert_refused(task().await, Code::NotFound, "has not been started");
        node.try_start(&id).await.unwrap();
        node.wait_for_log(&id, "up").await;

        let pid = node.pid(&id).await.to_string();
        let tasks = ctr("tasks ls");
        assert_shows(&tasks, &[&id, &pid, "RUNNING"]);
        assert_shows(&tasks, &[&pod, "RUNNING"]);
        let pids = ctr(&format!("tasks ps {id}"));
        assert!(pids.lines().count() == 3 && pids.contains(&format!("\n{pid} ")), "{pids}");
        assert_eq!(ctr(&format!("tasks ps {pod}")).lines().count(), 2, "only the shim");

        let figures: Value = ctr(&format!("tasks metrics --format json {id}")).parse().unwrap();
        let stats = node.listed_stats(&id).await.unwrap();
        let nanos = stats.cpu.unwrap().usage_core_nano_seconds.unwrap().value;
        assert!((1..=nanos / 1000).contains(&figures["cpu"]["usage_usec"].as_u64().unwrap()));
        assert!(figures["memory"]["usage"].as_u64().unwrap() > 4096, "{figures}");
        assert_eq!(figures["pids"], json!({"current": 2, "limit": u64::MAX}));
        assert_eq!(agent.list::<api::Metric>("Tasks/Metrics", ()).await.unwrap().len(), 2);

        node.try_stop(&id, 0).await.unwrap();
        let stopped = task().await.unwrap();
        assert_eq!((stopped.status(), stopped.exit_status), (api::ProcessStatus::Stopped, 137));
        assert_eq!(ctr("tasks ls -q"), format!("{pod}\n"));
        assert_ctr_fails(&format!("tasks ps {id}"), "is not running");
    });
}

#[test]
fn events_tell_the_life_of_a_pod_and_its_container() {
    story(async |node| {
        let agent = Agent::new().await;
        let mut events = agent.subscribe(&[]).await.unwrap();
        let mut exits =
            agent.subscribe(&[r#"topic=="/tasks/exit",namespace==k8s.io"#]).await.unwrap();
        let pod = node.run_pod(host_pod("web")).await;
        topics(&mut events, ["/containers/create", "/tasks/create", "/tasks/start"]).await;

        let id = node.try_create(&pod, container("a", "exit 3")).await.unwrap();
        let update = cri::UpdateContainerResourcesRequest {
            container_id: id.clone(),
            linux: Some(Default::default()),
            ..Default::default()
        };
        node.runtime().update_container_resources(update).await.unwrap();
        node.try_start(&id).await.unwrap();
        let [made, _] = topics(&mut events, ["/containers/create", "/containers/update"]).await;
        let made: api::ContainerCreate = unpack(&made);
        assert_eq!((&made.id, &*made.image), (&id, BUSYBOX));
        let run = ["/tasks/create", "/tasks/start", "/tasks/exit", "/tasks/delete"];
        let [_, started, exited, _] = topics(&mut events, run).await;
        let (started, exit): (api::TaskStart, api::TaskExit) = (unpack(&started), unpack(&exited));
        assert_eq!((&exit.container_id, exit.pid, exit.exit_status), (&id, started.pid, 3));
        assert_eq!(exit.exited_at, Some(api::Timestamp::at(node.status(&id).await.finished_at)));
        assert_eq!(topics(&mut exits, ["/tasks/exit"]).await, [exited]);

        node.delete_pod(&pod).await;
        let end = ["/tasks/exit", "/tasks/delete", "/containers/delete", "/containers/delete"];
        let [.., first, second] = topics(&mut events, end).await;
        assert_eq!([unpack::<api::Key>(&first), unpack(&second)], [key(&id), key(&pod)]);
    });
}

#[test]
fn other_namespaces_are_empty_and_take_nothing() {
    story(async |node| {
        let pod = node.run_pod(host_pod("web")).await;
        assert_eq!(ctr("namespaces ls -q"), "k8s.io\n");
        let other = ctr_in("default");
        for list in ["containers", "tasks", "images", "content"] {
            assert_eq!(operator(&format!("{other} {list} ls -q")), "");
            assert_ne!(ctr(&format!("{list} ls -q")), "");
        }
        for command in [
            format!("containers info {pod}"),
            format!("images rm {BUSYBOX}"),
            format!("images tag {BUSYBOX} {APP}"),
            "images import /dev/null".into(),
            "leases delete mine".into(),
        ] {
            assert_fails(&format!("{other} {command}"), 1, "in the namespace k8s.io");
        }
        let mut agent = Agent::new().await;
        agent.namespace = "default";
        assert_refused(agent.import("any", "").await, Code::FailedPrecondition, "k8s.io");
        assert!(node.image(BUSYBOX).await.is_some() && node.image(APP).await.is_none());
    });
}

#[test]
fn the_daemon_says_what_it_is_and_runs_nothing_this_way() {
    story(async |node| {
        let agent = Agent::new().await;
        assert_eq!(agent.call::<api::Health>("Health/Check", ()).await.unwrap().status, 1);
        let server: api::Server = agent.call("Introspection/Server", ()).await.unwrap();
        assert_eq!(server.pid, node.daemon_pid() as u64);
        assert_shows(&ctr("version"), &["Server:", "davit ", &server.uuid]);
        assert_shows(&ctr("plugins ls type~=content"), &["io.containerd.content.v1", "ok"]);
        assert_eq!(ctr("leases create --id mine"), "mine\n");
        assert_eq!(ctr("leases ls -q"), "");

        let pod = node.run_pod(host_pod("web")).await;
        for command in [
            format!("run --rm {BUSYBOX} mine true"),
            format!("tasks kill {pod}"),
            format!("images tag --local {BUSYBOX} {APP}"),
            "snapshots ls".into(),
            "namespaces create mine".into(),
        ] {
            assert_ctr_fails(&command, "containers are run through the CRI");
        }
        assert_ctr_fails(&format!("images pull {ADDRESS}/app:1"), "use `davit image pull`");
        let created = agent.call::<()>("Tasks/Create", key(&pod)).await;
        assert_refused(created, Code::Unimplemented, "has no tasks.v1.Tasks/Create");
    });
}
