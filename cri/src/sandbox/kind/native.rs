//! Pods on the host's kernel, under a runtime with runc's command line. Their processes are the
//! shim's children, and their cgroups tell all that there is to know of them.

use anyhow::Result;
use async_trait::async_trait;

use super::Kind;
use crate::fault::report;
use crate::sandbox::Task;
use crate::spec::{self, Resources};
use crate::task;

pub struct Native;

#[async_trait]
impl Kind for Native {
    fn is_on_host(&self, _: &Task) -> bool {
        true
    }

    async fn update(&self, task: &Task, limits: &Resources) -> Result<()> {
        let (args, input) = (["update", "--resources=-", &task.id], spec::to_json(limits)?);
        task.call(task.handler()?, &args, &input).await.map(drop)
    }

    /// The runtime that knows it also runs its poststop hooks. A failure must not keep it from
    /// stopping, unless its cgroup is unknown and only the runtime can kill it.
    async fn clear_up(&self, task: &Task) -> Result<()> {
        let (all, id) = (task.sandbox.all, task.id.clone());
        let handlers = move || all.handlers.all().map(|(_, handler)| handler);
        let knowing = move || Ok(Vec::from_iter(handlers().filter(|handler| handler.knows(&id))));
        for handler in task::blocking(knowing).await? {
            let args = ["delete", "--force", &task.id];
            let delete = task.call(handler, &args, b"");
            match task.trace.step("delete the runtime's state", delete).await {
                Err(error) if task.cgroup.is_none() => return Err(error),
                deleted => report(
                    &task.id,
                    "delete the runtime's state and run any poststop hooks",
                    deleted,
                ),
            }
        }
        Ok(())
    }
}
