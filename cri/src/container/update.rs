//! UpdateContainerResources.

use anyhow::{Context, Result};
use davit_proto::cri::{ContainerState, LinuxContainerResources};

use super::{Container, Remains};
use crate::fault::require;
use crate::node::Node;
use crate::spec;

impl Node {
    pub async fn update_container(
        &self,
        container: &Container,
        change: LinuxContainerResources,
    ) -> Result<()> {
        let remains = container.lifecycle.lock().await;
        let state = container.state();
        require!(
            *remains == Remains::All && state != ContainerState::ContainerExited,
            FailedPrecondition,
            "container {} has exited",
            container.id
        );
        let present =
            container.record().config.linux.as_ref().and_then(|linux| linux.resources.clone());
        let merged = merge(present.unwrap_or_default(), change);
        let mut limits = spec::resources::limits(&self.host, &merged)?;

        if state == ContainerState::ContainerRunning {
            let handler = self.handlers.get(&container.pod.record().handler)?;
            let (args, input) =
                (["update", "--resources", "-", &container.id], serde_json::to_vec(&limits)?);
            let updated =
                container.trace.step("change the limits", handler.call(&args, &input)).await;
            updated.context("update the container's limits")?;
        }
        let mut spec: serde_json::Value = container.spec()?;
        limits["devices"] = spec["linux"]["resources"]["devices"].take();
        spec["linux"]["resources"] = limits;
        let (path, spec) = (container.bundle.join("config.json"), serde_json::to_vec(&spec)?);
        let rewrite = move || Ok(davit_linux::file::replace(&path, &spec, 0o600)?);
        container.trace.blocking_step("rewrite the bundle", rewrite).await?;
        container.record.send_modify(|record| {
            record.config.linux.get_or_insert_default().resources = Some(merged)
        });
        container.save("record the limits").await
    }
}

/// Zero and empty mean "leave alone". The OOM score is fixed at the start.
fn merge(old: LinuxContainerResources, new: LinuxContainerResources) -> LinuxContainerResources {
    fn pick<T: Default + PartialEq>(old: T, new: T) -> T {
        if new == T::default() { old } else { new }
    }
    // The swap limit counts memory too, so the allowance of swap itself is what stays.
    let swap = match (old.memory_swap_limit_in_bytes, new.memory_limit_in_bytes) {
        (total @ 1.., limit @ 1..) => {
            limit.saturating_add(total.saturating_sub(old.memory_limit_in_bytes).max(0))
        }
        (total, _) => total,
    };
    LinuxContainerResources {
        cpu_period: pick(old.cpu_period, new.cpu_period),
        cpu_quota: pick(old.cpu_quota, new.cpu_quota),
        cpu_shares: pick(old.cpu_shares, new.cpu_shares),
        memory_limit_in_bytes: pick(old.memory_limit_in_bytes, new.memory_limit_in_bytes),
        memory_swap_limit_in_bytes: pick(swap, new.memory_swap_limit_in_bytes),
        oom_score_adj: old.oom_score_adj,
        cpuset_cpus: pick(old.cpuset_cpus, new.cpuset_cpus),
        cpuset_mems: pick(old.cpuset_mems, new.cpuset_mems),
        hugepage_limits: pick(old.hugepage_limits, new.hugepage_limits),
        unified: old.unified.into_iter().chain(new.unified).collect(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn more_memory_keeps_the_other_limits_and_the_allowance_of_swap() {
        let old = LinuxContainerResources {
            cpu_quota: 5,
            memory_limit_in_bytes: 100,
            memory_swap_limit_in_bytes: 110,
            ..Default::default()
        };
        let merged = merge(
            old,
            LinuxContainerResources { memory_limit_in_bytes: 200, ..Default::default() },
        );
        assert_eq!(
            (merged.cpu_quota, merged.memory_limit_in_bytes, merged.memory_swap_limit_in_bytes),
            (5, 200, 210)
        );
    }
}
