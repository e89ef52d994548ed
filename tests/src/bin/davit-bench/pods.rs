//! One pod at a time. The stacks take short turns, so that a busy moment falls on all alike.

use std::time::Duration;

use davit_proto::cri::{ContainerConfig, PodSandboxConfig};
use davit_tests::request::{Config, host_pod, pod};

use crate::report::Report;
use crate::stack::{Stack, app};
use crate::timed;

/// How long a pod's start took, an exec in it, and its stop and removal.
async fn life(
    stack: &Stack,
    config: PodSandboxConfig,
    container: ContainerConfig,
) -> [Duration; 3] {
    let ((pod, container), start) = timed(stack.run(config, container)).await;
    let (reply, exec) = timed(stack.client.try_exec(&container, &["echo", "hi"], 60)).await;
    assert_eq!(reply.unwrap().stdout, b"hi\n");
    [start, exec, timed(stack.client.delete_pod(&pod)).await.1]
}

/// Each stack lives `turns` times `lives` pods. `figures` names the times that are kept.
async fn take_turns(
    report: &mut Report,
    stacks: &[Stack],
    (turns, lives): (usize, usize),
    (config, container): (PodSandboxConfig, ContainerConfig),
    figures: &[&'static str],
) {
    for stack in stacks.iter().cycle().take(stacks.len() * turns) {
        life(stack, config.clone(), container.clone()).await;
        for _ in 0..lives {
            let times = life(stack, config.clone(), container.clone()).await;
            figures
                .iter()
                .zip(times)
                .for_each(|(figure, time)| report.add_time(figure, stack.name, time));
        }
    }
}

pub async fn measure(report: &mut Report) {
    let stacks = Stack::all().await;
    let figures =
        ["Pod start, host network", "ExecSync of `echo`", "Pod stop and remove, host network"];
    take_turns(report, &stacks, (5, 20), (host_pod("host"), app()), &figures).await;
    take_turns(report, &stacks, (3, 10), (pod("bridge"), app()), &["Pod start, bridge network"])
        .await;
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
    take_turns(report, &Stack::all().await, (3, 4), (host_pod("host"), limited), &figures).await;
}
