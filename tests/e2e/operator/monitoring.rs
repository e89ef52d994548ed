use std::io::{Read, Write};
use std::net::TcpStream;

use super::*;

pub const ADDRESS: &str = "127.0.0.1:9464";

fn get(path: &str) -> String {
    let (mut connection, mut reply) = (TcpStream::connect(ADDRESS).unwrap(), String::new());
    connection.write_all(format!("GET {path} HTTP/1.1\r\nHost: node\r\n\r\n").as_bytes()).unwrap();
    connection.read_to_string(&mut reply).unwrap();
    reply
}

pub fn metric(series: &str) -> f64 {
    let page = get("/metrics");
    let value = page.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
    value.unwrap_or_else(|| panic!("no {series} in {page}")).parse().unwrap()
}

#[test]
fn metrics_are_off_until_an_address_is_set_and_then_count_what_happened() {
    story(async |node| {
        // The registry's, and the streaming server's.
        assert_eq!(operator("ss -Hltn | wc -l"), "2\n");
        drop_in(&format!("metrics_address = '{ADDRESS}'"));
        reload(node).await;
        node.launch(&node.run_pod(hostile_pod()).await, sleeper("a")).await;
        node.try_pull("absent").await.unwrap_err();

        let layer = Image::busybox().layers[0].bytes.len() as f64;
        for (series, expected) in [
            (r#"davit_calls_total{call="RunPodSandbox",code="Ok"}"#, 1.0),
            (r#"davit_calls_total{call="PullImage",code="NotFound"}"#, 1.0),
            (r#"davit_call_duration_seconds_bucket{call="PullImage",le="300"}"#, 2.0),
            (r#"davit_call_duration_seconds_count{call="StartContainer"}"#, 1.0),
            ("davit_calls_in_flight", 0.0),
            (r#"davit_image_pulls_total{result="success"}"#, 1.0),
            (r#"davit_image_pulls_total{result="failure"}"#, 1.0),
            ("davit_image_pull_bytes_total", layer),
            (r#"davit_config_reloads_total{result="success"}"#, 1.0),
            (r#"davit_log_messages_total{level="error"}"#, 0.0),
            (r#"davit_pods{state="ready"}"#, 1.0),
            (r#"davit_containers{state="running"}"#, 1.0),
            ("davit_images", 1.0),
            ("davit_dropped_log_bytes_total", 0.0),
        ] {
            assert_eq!(metric(series), expected, "{series}");
        }
        assert!(metric("process_resident_memory_bytes") > 1e6);
        assert!(!get("/metrics").contains("forged") && get("/").starts_with("HTTP/1.1 404"));

        drop_in("");
        reload(node).await;
        assert!(TcpStream::connect(ADDRESS).is_err());
    });
}

#[test]
fn output_that_a_full_disk_lost_is_counted_even_after_its_pod_has_gone() {
    story(async |node| {
        drop_in(&format!("metrics_address = '{ADDRESS}'"));
        reload(node).await;
        operator("mkdir logs; mount -t tmpfs -o size=4k logs logs");
        let pod = node.run_pod(host_pod("web")).await;
        node.exit_of(&node.launch(&pod, container("a", "seq 10000")).await).await;
        let dropped = metric("davit_dropped_log_bytes_total");
        node.delete_pod(&pod).await;
        assert!(dropped > 40_000.0 && metric("davit_dropped_log_bytes_total") == dropped);
        operator("umount logs");
    });
}

#[test]
fn a_json_log_names_pods_and_containers_and_a_healthy_one_has_no_error() {
    story(async |node| {
        std::fs::remove_file(scratch().join("davit.log")).unwrap();
        node.settings = "log_format = 'json'".into();
        node.restart().await;
        let pod = node.run_pod(hostile_pod()).await;
        let id = node.launch(&pod, container("a", "exit 3")).await;
        node.exit_of(&id).await;
        node.try_start(&id).await.unwrap_err();
        node.try_create(&pod, sleeper("")).await.unwrap_err();

        let log = node::daemon_log();
        assert_inert(&log);
        let lines: Vec<serde_json::Value> = log.lines().map(|line| line.parse().unwrap()).collect();
        let find = |key: &str, value: &str| lines.iter().find(|line| line[key] == value).unwrap();
        let exit = find("message", "container exited");
        assert_eq!(json!([exit["pod"], exit["container"], exit["code"]]), json!([pod, id, 3]));
        assert_eq!(find("call", "StartContainer")["container"], id);
        assert_eq!(find("call", "CreateContainer")["pod"], pod);
        assert_eq!(find("message", "serving")["socket"], node::SOCKET);
        assert!(lines.iter().all(|line| line["level"] != "error"), "{log}");
    });
}
