//! Joining a pod to its CNI network, and leaving it.

use std::path::Path;

use anyhow::{Context, Result};
use davit_cni::Attachment;

use super::Pod;
use crate::fault::{Code, WithCode, fault, report};
use crate::id::Id;
use crate::node::Node;
use crate::record::{self, NetworkRecord};
use crate::{layout, task};

impl Node {
    /// What ADD will be asked, or `None` on the host's network. It changes nothing.
    pub(super) fn plan_network(&self, pod: &Pod) -> Result<Option<Attachment>> {
        let Some(netns) = pod.isolation.network.clone() else { return Ok(None) };
        let network = self
            .cni()
            .network()
            .context("the pod network is not ready")
            .code(Code::FailedPrecondition)?;
        let record = pod.record();
        let config = &record.config;
        let port = |number: i32| {
            u16::try_from(number).map_err(|_| fault!(InvalidArgument, "{number} is not a port"))
        };
        let mappings =
            config.port_mappings.iter().filter(|mapping| mapping.host_port != 0).map(|mapping| {
                Ok(davit_cni::PortMapping {
                    host_port: port(mapping.host_port)?,
                    container_port: port(mapping.container_port)?,
                    protocol: mapping.protocol().as_str_name().to_lowercase(),
                    host_ip: mapping.host_ip.clone(),
                })
            });
        let metadata = config.metadata.clone().unwrap_or_default();
        let request = davit_cni::Pod {
            id: pod.id.to_string(),
            name: metadata.name,
            namespace: metadata.namespace,
            uid: metadata.uid,
            netns,
            port_mappings: mappings.collect::<Result<_>>()?,
            annotations: config.annotations.clone(),
            cgroup_path: config
                .linux
                .as_ref()
                .map(|linux| linux.cgroup_parent.clone())
                .unwrap_or_default(),
            dns: config.dns_config.clone().map(|dns| davit_cni::Dns {
                servers: dns.servers,
                searches: dns.searches,
                options: dns.options,
            }),
        };
        network.attachment(request).map(Some).code(Code::InvalidArgument)
    }

    /// Records the intent to attach, durably.
    pub(super) async fn announce_network(
        &self,
        pod: &Pod,
        attachment: Option<&Attachment>,
    ) -> Result<()> {
        let Some(attachment) = attachment else { return Ok(()) };
        let (path, record) = (
            self.layout.network_record(&pod.id),
            NetworkRecord { attachment: serde_json::to_vec(attachment)? },
        );
        pod.trace
            .blocking_step("record the network", move || record::save_synced(&path, &record))
            .await
    }

    pub(super) async fn attach_network(
        &self,
        pod: &Pod,
        attachment: Option<Attachment>,
    ) -> Result<()> {
        let Some(mut attachment) = attachment else { return Ok(()) };
        let _no_gc = self.network_calls.read().await;
        let add = async { Ok(self.cni().add_observed(&mut attachment, Some(&pod.trace)).await?) };
        let added = pod.trace.step("set up the network", add).await;
        let cause = added.as_ref().err().and_then(|error| error.downcast_ref());
        if matches!(cause, Some(davit_cni::Error::MissingPlugin { .. })) {
            // No plugin ran, and DEL would fail for the same reason.
            layout::remove_file(&self.layout.network_record(&pod.id))?;
        }
        let mut record = pod.record();
        record.attachment = serde_json::to_vec(&attachment)?;
        added.context("set up the pod's network")?;
        record.ips = attachment.ips().iter().map(ToString::to_string).collect();
        Ok(())
    }

    /// Runs DEL if it is still owed, with ADD's result if that is known. With `forgive`, a failure
    /// is let go if ADD is known to have failed: a broken configuration would fail it for ever.
    pub async fn detach_network(&self, id: &Id, after_add: &[u8], forgive: bool) -> Result<()> {
        let path = self.layout.network_record(id);
        let Some(before_add) = record::load::<NetworkRecord>(&path)? else { return Ok(()) };
        let attachment: Attachment = serde_json::from_slice(if after_add.is_empty() {
            &before_add.attachment
        } else {
            after_add
        })?;
        let _no_gc = self.network_calls.read().await;
        let tracer = self.traces.find(|trace| trace.pod == *id);
        let observer = tracer.as_ref().map(|tracer| tracer as _);
        match self
            .cni()
            .del_observed(&attachment, observer)
            .await
            .context("tear down the pod's network")
        {
            failed @ Err(_) if forgive && !after_add.is_empty() && !attachment.is_complete() => {
                report(id, "undo a failed network set-up", failed)
            }
            result => result?,
        }
        task::blocking(move || {
            davit_linux::failure::point("before 'forget the network'")?;
            layout::remove_file(&path)
        })
        .await
    }

    /// Lets CNI 1.1 plugins free what belongs to no pod of ours.
    pub async fn collect_network_garbage(&self) -> Result<()> {
        // Queueing for the lock behind one hung plugin would hold up every later call.
        let _alone = loop {
            match self.network_calls.try_write() {
                Ok(guard) => break guard,
                Err(_) => tokio::time::sleep(std::time::Duration::from_secs(1)).await,
            }
        };
        let attached = layout::Layout::ids(&self.layout.root.join("networks"))?;
        match self.cni().gc(&attached.iter().map(ToString::to_string).collect::<Vec<_>>()).await {
            Err(davit_cni::Error::NoConfig { .. }) => Ok(()),
            result => Ok(result?),
        }
    }
}

/// Makes the directory of network namespaces a shared mount, as `ip netns` does on first use.
/// If `ip` did so later, its recursive bind would hide our pins beneath copies of them.
pub(super) fn prepare_pin_directory(pin: &Path) -> Result<()> {
    static ONCE: std::sync::Mutex<bool> = std::sync::Mutex::new(false);
    let mut prepared = task::lock(&ONCE);
    let Some(dir) = pin.parent().filter(|_| !*prepared) else { return Ok(()) };
    std::fs::create_dir_all(dir)?;
    let share = || {
        rustix::mount::mount_change(
            dir,
            rustix::mount::MountPropagationFlags::SHARED
                | rustix::mount::MountPropagationFlags::REC,
        )
    };
    share()
        .or_else(|_| rustix::mount::mount_bind_recursive(dir, dir).and_then(|()| share()))
        .with_context(|| format!("share {}", dir.display()))?;
    *prepared = true;
    Ok(())
}
