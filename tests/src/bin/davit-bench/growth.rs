//! Whether davit's costs grow with the node or the image. No peer takes part.

use std::time::Duration;

use davit_tests::image::{Image, Layer};
use davit_tests::registry::Registry;
use davit_tests::request::{Config, host_pod, image, pod};
use futures_util::{StreamExt, stream};
use serde_json::json;

use crate::contender::Contender;
use crate::pulls::{Sample, time_pull};
use crate::report::{Report, percentile};
use crate::stack::{Stack, app};
use crate::timed;

pub async fn measure(report: &mut Report, registry: &Registry) {
    // A plugin that does nothing, so that pods have namespaces but no plugin's cost can grow.
    davit_tests::node::set_network(&json!([davit_tests::node::script_plugin("none", "")]));
    let stack = Stack::start(Contender::Davit).await.unwrap();
    let (mut pods, mut first) = (Vec::new(), None);
    for place in [1, 250, 1000] {
        while pods.len() + 1 < place {
            pods.push(stack.run(pod(&format!("pod-{}", pods.len())), app()).await.pod);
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
    davit_tests::node::set_network(&json!([davit_tests::node::bridge()]));

    let sample = Sample::generate();
    let once = time_pull(&stack, &sample.push(registry, "once", 1).await).await;
    let tenfold = time_pull(&stack, &sample.push(registry, "tenfold", 10).await).await;
    report.add_own("Pull of ten times the image", tenfold.div_duration_f64(once), "× one");
}

/// What grows with an image's settings and with the store. A linear cost gives 10 or less.
pub async fn measure_images(report: &mut Report, registry: &Registry) {
    let mut stack = Stack::start(Contender::Davit).await.unwrap();
    let mut add = |what: &str, [usual, tenfold]: [Duration; 2]| {
        report.add_own(what, tenfold.as_secs_f64() * 1000.0, "ms");
        report.add_own(what, tenfold.div_duration_f64(usual), "× a tenth of them");
    };
    let usual = time_volumes(&stack, registry, 500).await;
    let tenfold = time_volumes(&stack, registry, 5000).await;
    add("Create of a container with 5,000 VOLUMEs", [usual[0], tenfold[0]]);
    add("Removal of a container with 5,000 VOLUMEs", [usual[1], tenfold[1]]);

    let (usual, tenfold);
    (stack, usual) = time_store(stack, registry, 100).await;
    (_, tenfold) = time_store(stack, registry, 1000).await;
    for (index, what) in
        ["Pulls of", "Start of the daemon with", "CPU time to remove"].iter().enumerate()
    {
        add(&format!("{what} 1,000 images"), [usual[index], tenfold[index]]);
    }
}

/// Of a container's creation and of its removal.
async fn time_volumes(stack: &Stack, registry: &Registry, count: usize) -> [Duration; 2] {
    let (name, client) = (format!("growth/volumes:{count}"), &stack.client);
    let volumes = (0..count).map(|number| (format!("/v/{number}"), json!({})));
    registry.push(&name, &Image::busybox().with("Volumes", volumes.collect())).await;
    client.pull(&name).await;
    let pod = client.run_pod(host_pod("volumes")).await;
    let config = app().with(|config| config.image = Some(image(&name)));
    let (id, creation) = timed(client.try_create(&pod, config)).await;
    let (removed, removal) = timed(client.try_remove(&id.unwrap())).await;
    removed.unwrap();
    client.delete_pod(&pod).await;
    [creation, removal]
}

/// Of pulling so many images of three layers each, of a start with them, and of removing them.
async fn time_store(stack: Stack, registry: &Registry, count: usize) -> (Stack, [Duration; 3]) {
    let names: Vec<_> = (0..count).map(|number| format!("growth/store:{count}-{number}")).collect();
    for name in &names {
        let layer = |file| Layer::default().file(file, name);
        let fixture = ["a", "b", "c"].map(layer).into_iter().fold(Image::default(), Image::layer);
        registry.push(name, &fixture).await;
    }
    let pull = async |name: &String| drop(stack.client.pull(name).await);
    let ((), pulls) = timed(stream::iter(&names).for_each(pull)).await;
    let (stack, start) = stack.restart().await;
    // The time on the clock is nearly all the disk's syncs, and varies with its other work.
    let before = cpu_time(&stack);
    stream::iter(&names).for_each(|name| stack.client.remove_image(name)).await;
    let removals = cpu_time(&stack) - before;
    (stack, [pulls, start, removals])
}

/// Of the daemon so far, in the kernel's hundredths of a second.
fn cpu_time(stack: &Stack) -> Duration {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", stack.daemon.pid())).unwrap();
    let ticks = stat.split(' ').skip(13).take(2).map(|ticks| ticks.parse::<u64>().unwrap());
    Duration::from_millis(ticks.sum::<u64>() * 10)
}

/// Of the next pod, in milliseconds.
async fn median_start(
    stack: &Stack,
    config: fn(&str) -> davit_proto::cri::PodSandboxConfig,
) -> f64 {
    let mut times = Vec::new();
    for _ in 0..50 {
        let (ids, time) = timed(stack.run(config("next"), app())).await;
        times.push(time.as_secs_f64() * 1000.0);
        stack.client.delete_pod(&ids.pod).await;
    }
    percentile(&times, 50).unwrap()
}
