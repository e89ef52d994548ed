//! One pod's place on the network.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result};
use davit_cni::{Attachment, Cni};
use davit_linux::error::describe;

use super::{Network, NetworkRecord, cache, namespace, orphans};
use crate::fault::{Code, Diagnosis, Fault, Reason, WithCode, fault, is_shortage, report};
use crate::id::PodId;
use crate::request::PodRequest;
use crate::task::{self, lock};
use crate::trace::Tracer;
use crate::{layout, record};

pub struct Link {
    network: &'static Network,
    id: PodId,
    /// The pin of its namespace, or `None` on the host's network.
    pin: Option<PathBuf>,
    /// The attachment with ADD's result, as JSON. It is empty until ADD has ended.
    added: Mutex<Vec<u8>>,
    ips: Mutex<Vec<String>>,
    trace: Tracer,
}

/// What ADD will be asked.
pub struct Plan(Attachment);

/// An attachment that CNI's DEL did not undo.
#[derive(Default)]
pub struct Abandoned {
    /// Addresses that the network may still hold for the pod.
    pub ips: Vec<String>,
    /// Why DEL failed.
    pub cause: String,
}

impl Link {
    /// It makes nothing yet.
    pub fn new(network: &'static Network, id: &PodId, is_own: bool, trace: Tracer) -> Self {
        let pin = is_own.then(|| network.layout.network_namespace(id));
        Self { network, id: id.clone(), pin, added: Mutex::default(), ips: Mutex::default(), trace }
    }

    /// With what an earlier daemon stored of [`Self::added`] and [`Self::ips`].
    pub fn restored(self, added: Vec<u8>, ips: Vec<String>) -> Self {
        Self { added: added.into(), ips: ips.into(), ..self }
    }

    pub fn namespace(&self) -> Option<&Path> {
        self.pin.as_deref()
    }

    pub fn namespace_as_plugins_know_it(&self) -> Option<PathBuf> {
        self.namespace().map(namespace::as_plugins_know_it)
    }

    pub fn added(&self) -> Vec<u8> {
        lock(&self.added).clone()
    }

    pub fn ips(&self) -> Vec<String> {
        lock(&self.ips).clone()
    }

    fn record(&self) -> PathBuf {
        self.network.layout.network_record(&self.id)
    }

    /// `None` on the host's network. It changes nothing.
    pub async fn plan(&self, pod: &PodRequest) -> Result<Option<Plan>> {
        let Some(netns) = self.namespace_as_plugins_know_it() else { return Ok(None) };
        let cni = self.network.cni();
        let network = task::blocking(move || Ok(cni.network())).await?.map_err(|error| {
            let message = format!("the pod network is not ready: {}", describe(&error.into()));
            let diagnosis = Diagnosis { reason: Reason::NetworkNotReady, words: message.clone() };
            Fault::error(Code::FailedPrecondition, Some(diagnosis), message)
        })?;
        let port = |number: i32| {
            u16::try_from(number).map_err(|_| fault!(InvalidArgument, "{number} is not a port"))
        };
        let mappings = pod.config.port_mappings.iter().filter(|mapping| mapping.host_port != 0);
        let mappings = mappings.map(|mapping| {
            Ok(davit_cni::PortMapping {
                host_port: port(mapping.host_port)?,
                container_port: port(mapping.container_port)?,
                protocol: mapping.protocol().as_str_name().to_lowercase(),
                host_ip: mapping.host_ip.clone(),
            })
        });
        let request = davit_cni::Pod {
            id: self.id.to_string(),
            name: pod.metadata.name.clone(),
            namespace: pod.metadata.namespace.clone(),
            uid: pod.metadata.uid.clone(),
            netns,
            port_mappings: mappings.collect::<Result<_>>()?,
            annotations: pod.config.annotations.clone(),
            cgroup_path: pod.cgroup_parent().into(),
            dns: pod.config.dns_config.clone().map(|dns| davit_cni::Dns {
                servers: dns.servers,
                searches: dns.searches,
                options: dns.options,
            }),
        };
        network.attachment(request).map(Plan).map(Some).code(Code::InvalidArgument)
    }

    /// A user namespace must own its pod's network, and no thread of the daemon can enter one. So
    /// for such a pod this only prepares the pin's directory, and the sandbox makes both.
    pub async fn create_namespace(&self, pod: &PodRequest) -> Result<()> {
        let Some(pin) = self.pin.clone() else { return Ok(()) };
        if pod.isolation.user.is_some() {
            return task::blocking(move || namespace::prepare_directory(&pin)).await;
        }
        let create =
            move || namespace::prepare_directory(&pin).and_then(|()| namespace::create(&pin));
        self.trace.blocking_step("create the network namespace", create).await
    }

    /// Blocks.
    pub fn remove_namespace(&self) -> Result<()> {
        self.namespace().map_or(Ok(()), namespace::remove)
    }

    /// Records the intent to attach, durably. From then on a DEL is owed.
    pub async fn announce(&self, plan: Option<&Plan>) -> Result<()> {
        let Some(Plan(attachment)) = plan else { return Ok(()) };
        let record = NetworkRecord { attachment: serde_json::to_vec(attachment)? };
        let path = self.record();
        self.trace
            .blocking_step("record the network", move || record::save_synced(&path, &record))
            .await
    }

    /// Declares that no DEL is owed.
    pub async fn withdraw(&self) -> Result<()> {
        self.forget(self.owed().await.ok().flatten()).await
    }

    async fn forget(&self, attachment: Option<Attachment>) -> Result<()> {
        let (id, path) = (self.id.clone(), self.record());
        task::blocking(move || {
            davit_linux::failure::point("before 'forget the network'")?;
            let uncached = attachment.as_ref().map(cache::remove).transpose();
            report(&id, "take the pod out of CNI's cache", uncached);
            layout::remove_file(&path)
        })
        .await
    }

    pub async fn attach(&self, plan: Option<Plan>) -> Result<()> {
        let Some(Plan(mut attachment)) = plan else { return Ok(()) };
        let (trace, mut own) = (self.trace.clone(), attachment.clone());
        let add = async move |cni: Cni| Ok((cni.add_observed(&mut own, Some(&trace)).await, own));
        let add = async {
            let outcome;
            (outcome, attachment) = self.network.call(add).await?;
            Ok(outcome?)
        };
        let added = self.trace.step("set up the network", add).await;
        let cause = added.as_ref().err().and_then(|error| error.downcast_ref());
        if matches!(cause, Some(davit_cni::Error::MissingPlugin { .. })) {
            // No plugin ran, and DEL would fail for the same reason.
            self.withdraw().await?;
        }
        *lock(&self.added) = serde_json::to_vec(&attachment)?;
        added.context("set up the pod's network")?;
        *lock(&self.ips) = attachment.ips().iter().map(ToString::to_string).collect();
        let cached = task::blocking(move || cache::write(&attachment)).await;
        report(&self.id, "add the pod to CNI's cache", cached);
        Ok(())
    }

    /// Waits for the plugins that an earlier daemon left at work on this pod.
    pub async fn settle(&self) -> Result<()> {
        let id = self.id.clone();
        task::blocking(move || orphans::outwait(&id)).await
    }

    /// Runs DEL if it is still owed, and returns whether the pod had addresses until now. With
    /// `forgive`, a failure is let go if ADD is known to have failed: a broken configuration would
    /// fail it for ever. A shortage passes, and is not forgiven.
    pub async fn detach(&self, forgive: bool) -> Result<bool> {
        if self.pin.is_some() {
            self.trace.step("tear down the network", self.delete(forgive)).await?;
        }
        Ok(!std::mem::take(&mut *lock(&self.ips)).is_empty())
    }

    /// The attachment for which a DEL is owed, with ADD's result if that is known.
    async fn owed(&self) -> Result<Option<Attachment>> {
        let (path, added) = (self.record(), self.added());
        let before = task::blocking(move || record::load::<NetworkRecord>(&path)).await?;
        let Some(before) = before else { return Ok(None) };
        Ok(serde_json::from_slice(if added.is_empty() { &before.attachment } else { &added })?)
    }

    /// The namespace and name of a pod that has lost its own record. Blocks.
    pub fn owner(&self) -> Option<(String, String)> {
        let record = record::read::<NetworkRecord>(&self.record()).ok()??;
        let attachment: Attachment = serde_json::from_slice(&record.attachment).ok()?;
        attachment.pod().map(|(namespace, name)| (namespace.into(), name.into()))
    }

    async fn delete(&self, forgive: bool) -> Result<()> {
        let Some(attachment) = self.owed().await? else { return Ok(()) };
        let (trace, copy, added) = (self.trace.clone(), attachment.clone(), self.added());
        let del = async move |cni: Cni| Ok(cni.del_observed(&copy, Some(&trace)).await?);
        match self.network.call(del).await.context("tear down the pod's network") {
            Err(error)
                if forgive
                    && !added.is_empty()
                    && !attachment.is_complete()
                    && !is_shortage(&error) =>
            {
                report(&self.id, "undo a failed network set-up", Err::<(), _>(error))
            }
            result => result?,
        }
        self.forget(Some(attachment)).await
    }

    /// Gives up on the DEL that has failed with this error.
    pub async fn abandon(&self, error: &anyhow::Error) -> Result<Abandoned> {
        let (cause, ips) = (describe(error), self.ips());
        tracing::warn!(pod = &*self.id, ?ips, error = cause, "giving up on the pod's network");
        self.withdraw().await.map(|()| Abandoned { ips, cause })
    }
}

impl davit_cni::Observer for Tracer {
    fn begin(&self, verb: &str, plugin: &str) -> davit_cni::Ending {
        let span = self.part(&format!("CNI {verb} by {plugin}"));
        Box::new(move |error| span.end(error.map(ToString::to_string).as_deref()))
    }
}
