//! Pods that fail, and what their owners are told.

use serde_json::{Value, json};

use crate::cluster::{on_node, until};
use crate::namespace::{IDLE, Namespace, first, one_container};

/// It has signed nothing.
const KEY: &str = "-----BEGIN PUBLIC KEY-----
MFkwEwYHKoZIzj0CAQYIKoZIzj0DAQcDQgAEeFyOhsgfLpTnbg2cuzZ3lUNDeiGe
KhSrfykEgzH5PM+m3HmPwwbAWWg3eOVwevW33c2jh8ozTnvCJZ/r7gCrdQ==
-----END PUBLIC KEY-----";

fn waiting(status: &Value) -> &Value {
    &first(status)["state"]["waiting"]
}

#[test]
#[ignore = "needs a cluster: make e2e"]
fn a_private_image_needs_its_pull_secret() {
    let namespace = Namespace::shared("private");
    let mut spec = one_container(
        IDLE,
        json!({"image": "private.test/private/app:v1", "imagePullPolicy": "Always"}),
    );
    let without = spec.clone();
    let login = "--docker-server private.test --docker-username davit --docker-password secret";
    namespace.kubectl(&format!("create secret docker-registry login {login}"));
    spec["imagePullSecrets"] = json!([{"name": "login"}]);
    namespace.run_pod("with", spec);
    assert_eq!(namespace.sh("with", "cat /mark"), "private");

    // Second, so that it would succeed if the first pod's secret were remembered.
    namespace.create_pod("without", without);
    let status = namespace.await_status("without", "ErrImagePull", |status| {
        waiting(status)["reason"] == "ErrImagePull"
    });
    let message = waiting(&status)["message"].as_str().unwrap();
    assert!(message.contains("private/app") && message.contains("credentials"), "{message}");
}

#[test]
#[ignore = "needs a cluster: make e2e"]
fn an_unsigned_image_is_refused_in_a_namespace_that_wants_signatures() {
    let lenient = Namespace::shared("lenient");
    let strict = Namespace::beside("strict");
    let signed = json!({"default": [{"type": "sigstoreSigned", "keyPath": "/etc/policies/key"}]});
    on_node(&format!(
        "mkdir -p /etc/policies /etc/davit/config.d; cd /etc/policies; echo '{signed}' >{}.json
         echo '{KEY}' >key; echo 'image_policy_dir = \"/etc/policies\"' >/etc/davit/config.d/policy.toml
         systemctl reload davit",
        strict.name
    ));
    until("the reload", || on_node("davit config show"), |it| it.contains("/etc/policies"));
    lenient.run_pod("app", one_container(IDLE, json!({})));

    for (pull, reason, words) in [
        ("Always", "SignatureValidationFailed", "the signature validation failed: cannot pull"),
        ("Never", "CreateContainerError", "SignatureValidationFailed: "),
    ] {
        let name = pull.to_lowercase();
        strict.create_pod(&name, one_container(IDLE, json!({"imagePullPolicy": pull})));
        let status =
            strict.await_status(&name, reason, |status| waiting(status)["reason"] == reason);
        let message = waiting(&status)["message"].as_str().unwrap();
        assert!(message.contains(words) && message.contains("none was found"), "{message}");
    }
}

#[test]
#[ignore = "needs a cluster: make e2e"]
fn a_crashing_container_backs_off_and_keeps_its_previous_log() {
    let namespace = Namespace::shared("crash");
    // It crashes twice, then stays.
    let script = format!(
        "echo >>/work/runs; n=$(wc -l </work/runs); echo run $n; [ $n -gt 2 ] || exit 9; {IDLE}"
    );
    let mut spec =
        one_container(&script, json!({"volumeMounts": [{"name": "work", "mountPath": "/work"}]}));
    spec["volumes"] = json!([{"name": "work", "emptyDir": {}}]);
    namespace.create_pod("app", spec);
    let status = namespace.await_status("app", "CrashLoopBackOff", |status| {
        waiting(status)["reason"] == "CrashLoopBackOff"
    });
    assert_eq!(first(&status)["lastState"]["terminated"]["exitCode"], 9);
    namespace.await_status("app", "third run", |status| first(status)["restartCount"] == 2);
    assert_eq!(namespace.kubectl("logs app --previous"), "run 2\n");
}

#[test]
#[ignore = "needs a cluster: make e2e"]
fn a_container_over_its_memory_limit_is_oom_killed() {
    let namespace = Namespace::shared("oom");
    let limit = json!({"resources": {"limits": {"memory": "32Mi"}}});
    let mut spec = one_container("exec probe eat 128 9999", limit);
    spec["restartPolicy"] = "Never".into();
    namespace.create_pod("app", spec);
    let status = namespace.await_status("app", "failure", |status| status["phase"] == "Failed");
    let end = &first(&status)["state"]["terminated"];
    assert_eq!((&end["reason"], &end["exitCode"]), (&json!("OOMKilled"), &json!(137)));
}

#[test]
#[ignore = "needs a cluster: make e2e"]
fn a_pod_that_fills_its_writable_layer_is_evicted() {
    let namespace = Namespace::shared("evict");
    let script = format!("dd if=/dev/zero of=/big bs=1M count=20; {IDLE}");
    let limit = json!({"resources": {"limits": {"ephemeral-storage": "10Mi"}}});
    namespace.create_pod("app", one_container(&script, limit));
    let status = namespace.await_status("app", "eviction", |status| status["reason"] == "Evicted");
    assert!(status["message"].as_str().unwrap().contains("ephemeral"), "{status}");
}
