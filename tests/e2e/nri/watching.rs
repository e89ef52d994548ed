//! What the operator sees of plugins.

use davit_tests::operator::{assert_shows, operator};

use super::*;
use crate::operator::{METRICS_ADDRESS, metric};

#[test]
fn the_trace_shows_each_call_and_the_fields_that_it_changed_but_no_values() {
    story(async |node| {
        let (_first, second) = (join("10-first").await, join("20-second").await);
        let pod = node.run_pod(host_pod("web")).await;
        let wishes =
            json!({"10-first": {"env": ["TOKEN=sesame"], "annotations": {"colour": "vermilion"}}});
        let id = node.try_create(&pod, adjusted(sleeper("a"), wishes)).await.unwrap();
        second.reply("StartContainer", Reply::Error("not today"));
        let look = async |_| {
            assert_shows(
                &operator("davit trace web"),
                &["Still at work", "NRI 20-second: StartContainer"],
            );
        };
        second.hold("StartContainer").during(node.try_start(&id), look).await.unwrap_err();

        let (shown, json) = (operator("davit trace web"), operator("davit trace --json web"));
        assert_shows(
            &shown,
            &[
                "NRI 10-first: RunPodSandbox",
                "NRI 20-second: RunPodSandbox",
                "NRI 10-first: CreateContainer",
                "NRI 20-second: CreateContainer",
                "NRI 10-first: StartContainer",
                "Changed: a: NRI 10-first: CreateContainer",
                "TOKEN",
                "Failed: ",
                "not today",
            ],
        );
        assert!(shown.contains("colour") && !shown.contains("run the program"), "{shown}");
        for text in [&shown, &json, &node::daemon_log()] {
            assert!(!text.contains("sesame") && !text.contains("vermilion"), "{text}");
        }
        let trace: Value = json.parse().unwrap();
        let is_call = |step: &&Value| {
            step["name"].as_str().unwrap().starts_with("NRI 10-first: CreateContainer")
        };
        let step = trace["steps"].as_array().unwrap().iter().find(is_call).unwrap();
        assert!(step["took_ns"].as_i64().unwrap() > 0, "{step}");
    });
}

#[test]
fn the_doctor_lists_the_plugins_and_warns_of_one_that_has_not_come_back() {
    story(async |node| {
        let (_steady, frail) = (join("10-steady").await, join("20-frail").await);
        node.run_pod(host_pod("web")).await;
        assert_shows(&diagnosis(), &["ok", "10-steady", "20-frail"]);

        frail.reply("RunPodSandbox", Reply::HangUp);
        node.run_pod(host_pod("next")).await;
        assert_shows(&diagnosis().to_lowercase(), &["warn", "20-frail"]);

        let _back = join("20-frail").await;
        node.run_pod(host_pod("last")).await;
        let report = diagnosis().to_lowercase();
        assert!(report.contains("20-frail") && !report.contains("warn"), "{report}");
    });
}

#[test]
fn metrics_count_plugins_their_calls_and_their_failures() {
    story_with(&format!("metrics_address = '{METRICS_ADDRESS}'"), async |node| {
        let wanting =
            async |name| Plugin::named(name).wanting(&[Event::RunPodSandbox]).join().await;
        let (_steady, moody) = (wanting("10-steady").await, wanting("20-moody").await);
        node.run_pod(host_pod("a")).await;
        assert_eq!(metric("davit_nri_plugins"), 2.0);
        moody.reply("RunPodSandbox", Reply::Error("not today"));
        node.try_run_pod(host_pod("b")).await.unwrap_err();
        moody.reply("RunPodSandbox", Reply::HangUp);
        node.run_pod(host_pod("c")).await;
        until("the drop", async || metric("davit_nri_plugins") == 1.0).await;

        let calls = |plugin, result| {
            metric(&format!(
                r#"davit_nri_calls_total{{plugin="{plugin}",call="RunPodSandbox",result="{result}"}}"#
            ))
        };
        assert_eq!(
            [
                calls("10-steady", "success"),
                calls("20-moody", "success"),
                calls("20-moody", "failure")
            ],
            [3.0, 1.0, 2.0]
        );
        assert_eq!(metric(r#"davit_nri_plugins_dropped_total{plugin="20-moody"}"#), 1.0);
        assert!(metric(r#"davit_nri_call_duration_seconds_count{plugin="10-steady"}"#) >= 3.0);
        assert!(metric(r#"davit_nri_call_duration_seconds_sum{plugin="10-steady"}"#) > 0.0);
    });
}
