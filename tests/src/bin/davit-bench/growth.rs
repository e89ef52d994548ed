//! Whether davit's costs grow with the node or the image. No peer takes part.

use davit_tests::registry::Registry;
use davit_tests::request::{host_pod, pod};
use futures_util::{StreamExt, stream};

use crate::pulls::{Sample, time_pull};
use crate::report::{Report, percentile};
use crate::stack::{Stack, app};
use crate::timed;

pub async fn measure(report: &mut Report, registry: &Registry) {
    // A plugin that does nothing, so that pods have namespaces but no plugin's cost can grow.
    davit_tests::node::set_network(&serde_json::json!([davit_tests::node::script_plugin(
        "none", ""
    )]));
    let stack = Stack::start("davit").await.unwrap();
    let (mut pods, mut first) = (Vec::new(), None);
    for place in [1, 250, 1000] {
        while pods.len() + 1 < place {
            pods.push(stack.run(pod(&format!("pod-{}", pods.len())), app()).await.0);
        }
        let times = [median_start(&stack, host_pod).await, median_start(&stack, pod).await];
        let first = *first.get_or_insert(times);
        for ((network, time), first) in ["host network", "own network"].iter().zip(times).zip(first)
        {
            match place {
                1 => report.add_own(format!("Start of the first pod, {network}"), time, "ms"),
                _ => report.add_own(
                    format!("Start of pod {place}, {network}"),
                    time / first,
                    "× the first",
                ),
            }
        }
    }
    stream::iter(&pods).for_each_concurrent(10, |pod| stack.client.delete_pod(pod)).await;
    davit_tests::node::set_network(&serde_json::json!([davit_tests::node::bridge()]));

    let sample = Sample::generate();
    let once = time_pull(&stack, &sample.push(registry, "once", 1).await).await;
    let tenfold = time_pull(&stack, &sample.push(registry, "tenfold", 10).await).await;
    report.add_own("Pull of ten times the image", tenfold.div_duration_f64(once), "× one");
}

/// Of the next pod, in milliseconds.
async fn median_start(
    stack: &Stack,
    config: fn(&str) -> davit_proto::cri::PodSandboxConfig,
) -> f64 {
    let mut times = Vec::new();
    for _ in 0..50 {
        let ((pod, _), time) = timed(stack.run(config("next"), app())).await;
        times.push(time.as_secs_f64() * 1000.0);
        stack.client.delete_pod(&pod).await;
    }
    percentile(&times, 50).unwrap()
}
