//! How a pod finds other things: the cluster's DNS, and the API server.

use serde_json::{Value, json};

use crate::cluster::until;
use crate::namespace::{IDLE, Namespace, one_container};

#[test]
#[ignore = "needs a cluster: make e2e"]
fn a_pod_resolves_a_service_and_reaches_the_api_server_with_its_token() {
    let namespace = Namespace::shared("discovery");
    let script = format!("echo hello >/tmp/page; httpd -p 80 -h /tmp; {IDLE}");
    namespace.run_pod("server", one_container(&script, json!({})));
    namespace.kubectl("label pod server app=server");
    namespace.kubectl("expose pod server --name greeter --port 80");
    namespace.run_pod("client", one_container(IDLE, json!({"image": "curl:latest"})));

    // The short name resolves only through the search list in the pod's resolv.conf.
    let address = namespace.get("service greeter")["spec"]["clusterIP"].take();
    let expected = format!("hello\n{}", address.as_str().unwrap());
    let fetch = "curl -sS --max-time 20 -w '%{remote_ip}' http://greeter/page 2>&1 || true";
    until("page from the Service", || namespace.sh("client", fetch), |page| *page == expected);

    let who_am_i = r#"
        cd /var/run/secrets/kubernetes.io/serviceaccount
        curl -sS --max-time 60 --cacert ca.crt -H "Authorization: Bearer $(cat token)" \
            -H 'Content-Type: application/json' -d '{}' \
            https://kubernetes.default.svc/apis/authentication.k8s.io/v1/selfsubjectreviews"#;
    let review: Value = serde_json::from_str(&namespace.sh("client", who_am_i)).unwrap();
    let account = format!("system:serviceaccount:{}:default", namespace.name);
    assert_eq!(review["status"]["userInfo"]["username"], account, "{review}");
}
