//! An add-on that hands out devices through NRI, as those for GPUs do.

use serde_json::json;

use crate::cluster::{on_node, until};
use crate::namespace::{IDLE, Namespace, container, first, is_ready, one_container};

#[test]
#[ignore = "needs a cluster: make e2e"]
fn a_daemon_sets_plugin_gives_a_pod_that_is_not_root_a_cdi_device_with_hooks() {
    // The plugin hears of every pod on the node.
    let namespace = Namespace::alone("nri");
    let mut spec = one_container(IDLE, json!({}));
    spec["securityContext"] = json!({"runAsNonRoot": true, "runAsUser": 1000, "runAsGroup": 2000});
    let annotations = json!({
        "required-plugins.noderesource.dev": r#"["cards"]"#,
        "10-cards": json!({"cdi": ["vendor.test/card=0"]}).to_string(),
    });
    let metadata = json!({"name": "app", "annotations": annotations});
    namespace
        .apply(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}));
    namespace.await_status("app", "wait for the plugin", |status| {
        first(status)["state"]["waiting"]["message"]
            .as_str()
            .is_some_and(|why| why.contains("cards"))
    });

    // The hooks are programs of the node. The first runs in the container's root directory.
    let hook = |stage, script| json!({"hookName": stage, "path": "/bin/sh", "args": ["sh", "-ec", script]});
    let edits = json!({
        "deviceNodes": [{"path": "/dev/card0", "hostPath": "/dev/zero", "fileMode": 0o600}],
        "hooks": [hook("createContainer", "echo linked >driver"), hook("poststop", "touch /run/cdi/released")],
    });
    let devices = json!([{"name": "0", "containerEdits": edits}]);
    let file = json!({"cdiVersion": "0.6.0", "kind": "vendor.test/card", "devices": devices});
    let fields = json!({
        "image": "nri-plugin:latest",
        "env": [{"name": "CARDS", "value": file.to_string()}],
        "volumeMounts": [{"name": "nri", "mountPath": "/var/run/nri"}, {"name": "cdi", "mountPath": "/cdi"}],
    });
    let script =
        r#"echo "$CARDS" >/cdi/cards.json; exec davit-nri-plugin /var/run/nri/nri.sock 10-cards"#;
    let spec = json!({
        "containers": [container("plugin", script, fields)],
        "terminationGracePeriodSeconds": 1,
        "volumes": [
            {"name": "nri", "hostPath": {"path": "/var/run/nri", "type": "Directory"}},
            {"name": "cdi", "hostPath": {"path": "/var/run/cdi", "type": "DirectoryOrCreate"}},
        ],
    });
    let labels = json!({"app": "cards"});
    namespace.apply(&json!({
        "apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "cards"},
        "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": spec}},
    }));

    namespace.await_status("app", "readiness", is_ready);
    let script = "id -u; stat -c '%a %u:%g' /dev/card0; head -c 3 /dev/card0 | wc -c; cat /driver";
    assert_eq!(namespace.sh("app", script), "1000\n600 1000:2000\n3\nlinked");
    assert_eq!(on_node("ls /run/cdi"), "cards.json\n");
    namespace.kubectl("delete pod app");
    until("last hook", || on_node("ls /run/cdi"), |files| files.contains("released"));
    on_node("rm /run/cdi/cards.json /run/cdi/released");
}
