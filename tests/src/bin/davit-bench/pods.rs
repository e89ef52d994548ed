//! One pod at a time. The stacks take short turns, so that a busy moment falls on all alike.

use std::time::Duration;

use davit_proto::cri::{ContainerConfig, PodSandboxConfig};
use davit_tests::request::{Config, host_pod, pod};

use crate::contender::RUNNERS;
use crate::report::Report;
use crate::stack::{Stack, app};
use crate::timed;

/// How long a pod's start took, an exec in it, and its stop and removal.
async fn life(
    stack: &Stack,
    config: PodSandboxConfig,
    container: ContainerConfig,
) -> [Duration; 3] {
    let (ids, start) = timed(stack.run(config, container)).await;
    let (reply, exec) = timed(stack.client.try_exec(&ids.container, &["echo", "hi"], 60)).await;
    assert_eq!(reply.unwrap().stdout, b"hi\n");
    [start, exec, timed(stack.delete(&ids)).await.1]
}

/// A stack lives one pod to warm up, and then `lives` more. `figures` names the times that are kept.
async fn turn(
    report: &mut Report,
    stack: &Stack,
    lives: usize,
    (config, container): &(PodSandboxConfig, ContainerConfig),
    figures: &[&str],
) {
    life(stack, config.clone(), container.clone()).await;
    for _ in 0..lives {
        let times = life(stack, config.clone(), container.clone()).await;
        figures
            .iter()
            .zip(times)
            .for_each(|(figure, time)| report.add_time(figure, stack.contender, time));
    }
}

fn in_turn(stacks: &[Stack], turns: usize) -> impl Iterator<Item = &Stack> {
    stacks.iter().cycle().take(stacks.len() * turns)
}

pub async fn measure(report: &mut Report) {
    let (stacks, host) = (Stack::all(&RUNNERS).await, (host_pod("host"), app()));
    let figures =
        ["Pod start, host network", "ExecSync of `echo`", "Pod stop and remove, host network"];
    for stack in in_turn(&stacks, 10) {
        turn(report, stack, 10, &host, &figures).await;
        if let Some(plugin) = stack.idle_plugin().await {
            turn(report, stack, 10, &host, &["Pod start, host network, one NRI plugin"]).await;
            assert_eq!(plugin.calls("StartContainer").len(), 11, "the plugin was left out");
        }
    }
    for stack in in_turn(&stacks, 3) {
        turn(report, stack, 10, &(pod("bridge"), app()), &["Pod start, bridge network"]).await;
    }
}

/// As real nodes run: under the systemd driver, with limits.
pub async fn measure_under_systemd(report: &mut Report) {
    assert!(davit_linux::systemd::is_running(), "this part runs in the VM: make bench-vm");
    let limited = app().with(|config| {
        let limits = config.resources();
        (limits.cpu_shares, limits.cpu_period, limits.cpu_quota) = (512, 100_000, 200_000);
        limits.memory_limit_in_bytes = 256 << 20;
    });
    let figures = ["Pod start, systemd and limits", "ExecSync, systemd and limits"];
    let (stacks, host) = (Stack::all(&RUNNERS).await, (host_pod("host"), limited));
    for stack in in_turn(&stacks, 3) {
        turn(report, stack, 4, &host, &figures).await;
    }
}
