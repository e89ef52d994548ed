//! Whether a pod's cost is linear in each thing that its requests can have many of. No peer takes part.

use davit_proto::cri::{ContainerConfig, Device, KeyValue, PodSandboxConfig, PortMapping};
use davit_tests::isolation::scratch;
use davit_tests::node;
use davit_tests::request::{Config, pod, volume};
use serde_json::json;

use crate::contender::Contender;
use crate::report::{Report, percentile};
use crate::stack::{Stack, app};
use crate::timed;

struct Requests {
    pod: PodSandboxConfig,
    containers: Vec<ContainerConfig>,
}

/// Adds one more of its kind, which has this number.
type Grow = fn(&mut Requests, u16);

const KINDS: [(&str, u16, Grow); 9] = [
    ("variables", 20_000, |it, number| {
        it.containers[0].envs.push(KeyValue { key: format!("V{number}"), value: "x".into() })
    }),
    ("labels and annotations", 10_000, |it, number| {
        let ContainerConfig { labels, annotations, .. } = &mut it.containers[0];
        for map in [labels, annotations, &mut it.pod.labels, &mut it.pod.annotations] {
            map.insert(number.to_string(), "x".into());
        }
    }),
    ("groups", 60_000, |it, number| {
        it.containers[0].security().supplemental_groups.push(number.into())
    }),
    ("mounts", 5_000, |it, number| {
        it.containers[0].mounts.push(volume(scratch().join("volume"), &format!("/v/{number}")))
    }),
    ("masked paths", 5_000, |it, number| {
        it.containers[0].security().masked_paths.push(format!("/proc/{number}/absent"))
    }),
    ("devices", 2_000, |it, number| {
        let (container_path, host_path) = (format!("/dev/d{number}"), "/dev/null".into());
        let device = Device { container_path, host_path, permissions: "rw".into() };
        it.containers[0].devices.push(device)
    }),
    ("host ports", 10_000, |it, number| {
        let (host_port, container_port) = (i32::from(number) + 1, 80);
        it.pod.port_mappings.push(PortMapping { host_port, container_port, ..Default::default() })
    }),
    ("search domains", 10_000, |it, number| {
        it.pod.dns_config.get_or_insert_default().searches.push(format!("{number}.test"))
    }),
    ("containers", 200, |it, number| {
        let name = |config: &mut ContainerConfig| {
            config.metadata.get_or_insert_default().name = number.to_string()
        };
        it.containers.push(app().with(name))
    }),
];

/// A linear cost gives 10 or less.
pub async fn measure(report: &mut Report) {
    node::set_network(&json!([node::script_plugin("none", "")]));
    let stack = Stack::start(Contender::Davit).await.unwrap();
    for (kind, count, grow) in KINDS {
        let tenth = median_life(&stack, count / 10, grow).await;
        let whole = median_life(&stack, count, grow).await;
        let figure = format!("Life of a pod with {count} {kind}");
        report.add_own(&figure, whole, "ms");
        report.add_own(figure, whole / tenth, "× a tenth of them");
    }
    node::set_network(&json!([node::bridge()]));
}

/// In milliseconds.
async fn median_life(stack: &Stack, count: u16, grow: Grow) -> f64 {
    let mut requests = Requests { pod: pod("many"), containers: vec![app()] };
    (0..count).for_each(|number| grow(&mut requests, number));
    let mut times = Vec::new();
    for _ in 0..3 {
        times.push(timed(live(stack, &requests)).await.1.as_secs_f64() * 1000.0);
    }
    percentile(&times, 50).unwrap()
}

async fn live(Stack { client, .. }: &Stack, requests: &Requests) {
    let pod = client.run_pod(requests.pod.clone()).await;
    for config in &requests.containers {
        let id = client.launch(&pod, config.clone()).await;
        client.sh(&id, "true").await;
        client.status(&id).await;
    }
    client.delete_pod(&pod).await;
}
