//! Which file is read, and what is said when it is wrong.

use davit_cni::Error;
use nix::sys::stat::Mode;
use serde_json::json;

use crate::node::{GIVES_ADDRESS, Node, assert_mentions, pod};

#[test]
fn the_first_file_by_name_is_read_afresh_each_time() {
    let node = Node::new();
    let error = node.cni.network().unwrap_err();
    assert!(matches!(error, Error::NoConfig { .. }));
    assert_mentions(error, node.path("net.d").to_str().unwrap());

    node.write("net.d/00-notes.txt", "not a configuration");
    node.write("net.d/01-directory.conf/file", "");
    node.write("net.d/30.json", json!({ "name": "c", "type": "x" }));
    assert_eq!(node.cni.network().unwrap().name(), "c");
    node.write("net.d/20.conflist", json!({ "name": "b", "plugins": [{ "type": "x" }] }));
    assert_eq!(node.cni.network().unwrap().name(), "b");
    node.write("net.d/10.conf", json!({ "name": "a", "type": "x" }));
    assert_eq!(node.cni.network().unwrap().name(), "a");
}

#[test]
fn a_byte_order_mark_and_crlf_change_nothing() {
    let node = Node::new();
    let text = "{\n\"name\": \"a\",\n\"type\": \"x\"\n}\n";
    node.write("net.d/10.conf", text);
    let clean = node.cni.network().unwrap();
    node.write("net.d/10.conf", format!("\u{feff}{}", text.replace('\n', "\r\n")));
    assert_eq!(node.cni.network().unwrap(), clean);
}

#[test]
fn a_broken_first_file_is_named_with_its_fault() {
    for (file, text, cause) in [
        ("1.conf", "", "EOF while parsing"),
        ("1.conf", "{\n\"name\": oops}", "line 2"),
        ("1.conf", "[]", "expected an object"),
        ("1.conf", r#"{"type": "x"}"#, r#""name" is missing"#),
        ("1.conf", r#"{"name": "../a", "type": "x"}"#, r#""name" is "../a""#),
        ("1.conf", r#"{"name": "a"}"#, r#""type" is missing"#),
        ("1.conf", r#"{"name": "a", "type": "/bin/true"}"#, "not a path"),
        ("1.conf", r#"{"name": "a", "type": "../x"}"#, "not a path"),
        ("1.conf", r#"{"name": "a", "type": "x", "cniVersion": "2.0.0"}"#, "2.0.0"),
        ("1.conf", r#"{"name": "a", "type": "x", "cniVersion": 1}"#, "cniVersion"),
        ("1.conf", r#"{"name": "a", "type": "x", "capabilities": []}"#, "capabilities"),
        ("1.conf", r#"{"name": "a", "plugins": []}"#, "belongs in a .conflist"),
        ("1.conflist", r#"{"name": "a", "plugins": []}"#, "no plugins"),
        ("1.conflist", r#"{"name": "a", "plugins": [{"type": "x"}, {}]}"#, "plugin 2"),
        ("1.conflist", r#"{"name": "a", "disableGC": "perhaps"}"#, "disableGC"),
    ] {
        let node = Node::new();
        node.write("net.d/2.conf", json!({ "name": "good", "type": "x" }));
        node.write(&format!("net.d/{file}"), text);
        let error = node.cni.network().unwrap_err();
        assert_mentions(&error, &format!("net.d/{file}: "));
        assert_mentions(&error, cause);
    }
}

#[test]
fn a_fifo_is_refused_unopened() {
    let node = Node::with_chain("1.0.0", &[("first", "")]);
    nix::unistd::mkfifo(&node.path("net.d/0.conf"), Mode::S_IRWXU).unwrap();
    assert_mentions(node.cni.network().unwrap_err(), "not a regular file");
}

#[tokio::test]
async fn the_latest_version_that_both_sides_know_is_used() {
    for (one, several, chosen) in [
        (json!(null), json!(null), "0.1.0"),
        (json!("0.3.1"), json!(null), "0.3.1"),
        (json!("0.4.0"), json!(["1.1.0", "1.0.0", "7.0.0"]), "1.1.0"),
        (json!("1.0.0"), json!(["0.4.0"]), "1.0.0"),
        (json!("7.0.0"), json!(["0.4.0"]), "0.4.0"),
    ] {
        let node = Node::new();
        node.install("first", GIVES_ADDRESS);
        let config =
            json!({ "name": "a", "type": "first", "cniVersion": one, "cniVersions": several });
        node.write("net.d/1.conf", config);
        node.add(pod()).await;
        assert_eq!(node.calls()[0]["input"]["cniVersion"], chosen);
    }
}

#[tokio::test]
async fn drop_in_plugins_follow_the_list_unless_it_forbids_them() {
    let node = Node::with_chain("1.1.0", &[("first", "")]);
    node.install("extra", "");
    node.write("net.d/pods/1.conf", json!({ "type": "extra" }));
    node.cni.status().await.unwrap();
    assert_eq!(node.order(), ["STATUS first", "STATUS extra"]);

    let closed = json!({
        "cniVersion": "1.1.0", "name": "pods", "plugins": [{ "type": "first" }],
        "loadOnlyInlinedPlugins": true,
    });
    node.write("net.d/10-pods.conflist", closed);
    node.cni.status().await.unwrap();
    assert_eq!(node.order()[2..], ["STATUS first"]);
}

#[tokio::test]
async fn a_missing_plugin_is_reported_before_any_runs() {
    let node = Node::new();
    node.install("first", GIVES_ADDRESS);
    node.write("bin/second", "not executable");
    node.configure("1.0.0", json!([{ "type": "first" }, { "type": "second" }]));
    let error = node.cni.status().await.unwrap_err();
    assert_mentions(&error, r#""second" is not installed"#);
    assert_mentions(&error, node.path("bin").to_str().unwrap());
    assert_eq!(node.failed_add().await, error.to_string());
    assert!(node.calls().is_empty());
}
