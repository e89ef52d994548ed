//! Init containers, sidecars, probes, hooks and resizing.

use serde_json::{Value, json};

use crate::namespace::{IDLE, Namespace, container, first, is_ready, one_container};

#[test]
#[ignore = "needs a cluster: make e2e"]
fn init_and_sidecar_containers_run_in_order_and_the_sidecar_ends_with_the_pod() {
    let namespace = Namespace::shared("init");
    let mounts = json!([{"name": "work", "mountPath": "/work"}]);
    let serving = json!({"tcpSocket": {"port": 8080}, "periodSeconds": 2, "failureThreshold": 100});
    let sidecar =
        json!({"volumeMounts": mounts, "restartPolicy": "Always", "startupProbe": serving});
    let spec = json!({
        "restartPolicy": "Never",
        "volumes": [{"name": "work", "emptyDir": {}}],
        "initContainers": [
            container("init", "echo prepared >/work/page", json!({"volumeMounts": mounts})),
            container("sidecar", &format!("httpd -p 8080 -h /work; {IDLE}"), sidecar),
        ],
        "containers": [container("main", "wget -qO- http://127.0.0.1:8080/page", json!({}))],
    });
    namespace.create_pod("app", spec);
    let status = namespace.await_status("app", "success", |status| status["phase"] == "Succeeded");
    assert_eq!(namespace.kubectl("logs app -c main"), "prepared\n");
    assert!(status["initContainerStatuses"][1]["state"]["terminated"].is_object(), "{status}");
}

#[test]
#[ignore = "needs a cluster: make e2e"]
fn exec_http_and_tcp_probes_follow_the_application() {
    let namespace = Namespace::shared("probes");
    let probed = |name, mut probe: Value| {
        (probe["periodSeconds"], probe["timeoutSeconds"]) = (3.into(), 20.into());
        container(name, IDLE, json!({"readinessProbe": probe}))
    };
    let containers = [
        probed("exec", json!({"exec": {"command": ["test", "-e", "/tmp/up"]}})),
        probed("http", json!({"httpGet": {"port": 8080, "path": "/up"}})),
        probed("tcp", json!({"tcpSocket": {"port": 8080}})),
    ];
    namespace.create_pod("app", json!({"containers": containers}));
    let all = |field: &'static str, value: bool| {
        move |status: &Value| (0..3).all(|index| status["containerStatuses"][index][field] == value)
    };
    assert!(all("ready", false)(&namespace.await_status("app", "start", all("started", true))));
    namespace.sh("app -c exec", "touch /tmp/up; httpd -p 8080 -h /tmp");
    namespace.await_status("app", "readiness", is_ready);
    namespace.sh("app -c exec", "rm /tmp/up; killall httpd");
    namespace.await_status("app", "failure of each probe", all("ready", false));
}

#[test]
#[ignore = "needs a cluster: make e2e"]
fn hooks_run_around_a_liveness_restart_and_leave_a_termination_message() {
    let namespace = Namespace::shared("hooks");
    let exec = |script: &str| json!({"exec": {"command": ["sh", "-c", script]}});
    let note = |word| format!("echo {word} >>/dev/termination-log");
    let mut alive = exec("test ! -e /tmp/sick");
    (alive["periodSeconds"], alive["timeoutSeconds"]) = (3.into(), 20.into());
    let hooks = json!({"postStart": exec(&note("postStart")), "preStop": exec(&note("preStop"))});
    let script = format!("trap '{}; exit 3' TERM; sleep 9999 & wait", note("TERM"));
    namespace.run_pod(
        "app",
        one_container(&script, json!({"lifecycle": hooks, "livenessProbe": alive})),
    );
    namespace.sh("app", "touch /tmp/sick");
    let status =
        namespace.await_status("app", "restart", |status| first(status)["restartCount"] == 1);
    let end = &first(&status)["lastState"]["terminated"];
    assert_eq!(end["message"], "postStart\npreStop\nTERM\n");
    assert_eq!(end["exitCode"], 3);
}

#[test]
#[ignore = "needs a cluster: make e2e"]
fn a_resize_changes_the_limits_without_a_restart() {
    let namespace = Namespace::shared("resize");
    let resources = |cpu, memory| json!({"requests": {"cpu": "50m", "memory": "16Mi"}, "limits": {"cpu": cpu, "memory": memory}});
    let limits = || namespace.sh("app", "cd /sys/fs/cgroup; cat cpu.max memory.max");
    let before = namespace
        .run_pod("app", one_container(IDLE, json!({"resources": resources("500m", "64Mi")})));
    assert_eq!(limits(), "50000 100000\n67108864");

    let larger = resources("700m", "128Mi");
    let patch = json!({"spec": {"containers": [{"name": "main", "resources": larger}]}});
    namespace.kubectl(&format!("patch pod app --subresource resize --patch {patch}"));
    let after = namespace.await_status("app", "resize", |status| {
        first(status)["resources"]["limits"] == larger["limits"]
    });
    assert_eq!(limits(), "70000 100000\n134217728");
    assert_eq!(first(&after)["containerID"], first(&before)["containerID"]);
}
