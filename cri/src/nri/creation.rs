//! CreateContainer: each plugin in turn adjusts the spec, and the validators then judge the whole.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use davit_proto::cri::LinuxContainerResources;
use davit_proto::nri::{self, ContainerAdjustment, Event, Field, Subject};
use prost::Message;

use super::owners::{Claims, removed};
use super::view::require_fit;
use super::{Turn, Update, Updates, View, adjustment, resources, updates, validation};
use crate::config::Config;
use crate::fault::{Code, WithCode, fault, require};
use crate::host::Host;
use crate::spec::{Edits, Spec};
use crate::trace::Tracer;
use crate::{cdi, storage, task};

/// How long a look at the paths that a plugin names may take. Every other pod waits meanwhile.
const PATIENCE: Duration = Duration::from_secs(3);

/// A container that is being made.
pub struct Draft {
    pub spec: Spec,
    pub resources: LinuxContainerResources,
}

/// What the plugins have made of a draft.
pub struct Adjusted {
    pub draft: Draft,
    /// Of its spec.
    pub view: View,
    /// Of other containers.
    pub updates: Updates,
}

pub struct Surroundings<'a> {
    pub host: &'a Host,
    pub config: Arc<Config>,
    pub trace: &'a Tracer,
}

/// A `CreateContainerResponse` whose adjustment is still encoded.
#[derive(PartialEq, Message)]
struct Answer {
    #[prost(bytes, tag = 1)]
    adjust: Vec<u8>,
    #[prost(message, repeated, tag = 2)]
    update: Vec<nri::ContainerUpdate>,
    #[prost(message, repeated, tag = 3)]
    evict: Vec<nri::ContainerEviction>,
}

/// What the plugins have asked for so far.
struct Creation<'a> {
    draft: Draft,
    /// What the CRI knows of the container.
    bare: nri::Container,
    view: View,
    merged: ContainerAdjustment,
    updates: Updates,
    around: &'a Surroundings<'a>,
}

impl Turn<'_> {
    /// Whether [`Self::create`] has anything to do for a pod with these annotations.
    pub fn has_a_say(&self, config: &Config, pod: &validation::Annotations, name: &str) -> bool {
        self.wants(Event::CreateContainer)
            || self.wants(Event::ValidateContainerAdjustment)
            || validation::may_require(&config.nri_validator, pod, name)
    }

    /// `subject` lacks what the spec says of the container.
    pub async fn create(
        &self,
        Subject { pod, container }: Subject,
        draft: Draft,
        around: &Surroundings<'_>,
    ) -> Result<Adjusted> {
        let Surroundings { config, trace, .. } = around;
        let (bare, view) = (container.unwrap_or_default(), View::of(&draft.spec)?);
        let mut own = Creation {
            draft,
            bare,
            view,
            merged: no_adjustment(),
            updates: Updates::default(),
            around,
        };
        let (mut subject, mut untouched) =
            (Subject { pod, container: Some(own.describe()?) }, None);
        for plugin in self.wanting(Event::CreateContainer) {
            let answer = plugin.call::<Answer>(Event::CreateContainer, &subject, trace).await?;
            let Some((answer, step)) = answer.filter(|(answer, _)| *answer != Answer::default())
            else {
                continue;
            };
            let Some(adjust) = plugin.read(Event::CreateContainer.method(), &answer.adjust) else {
                continue;
            };
            let taken = own.take(&plugin.name, answer, adjust).await;
            let (next, changed) = taken.with_context(|| format!("NRI plugin {}", plugin.name))?;
            step.note(&changed);
            own = next;
            let earlier = subject.container.replace(own.describe()?);
            untouched = untouched.or(earlier);
        }

        let Creation { mut draft, mut view, merged, updates, .. } = own;
        let request = nri::ValidateContainerAdjustmentRequest {
            pod: subject.pod,
            container: untouched.or(subject.container),
            adjust: Some(merged),
            update: updates.all.iter().map(Update::for_validators).collect(),
            owners: Some(updates.owners.clone()),
            plugins: self.instances(),
        };
        self.validate(&request, &config.nri_validator, trace).await?;
        if let Some(edits) = cdi_edits(&draft.spec, request, around).await? {
            draft.spec = draft.spec.apply(edits)?;
            view = View::of(&draft.spec)?;
        }
        Ok(Adjusted { draft, view, updates })
    }

    /// Those that are still there.
    fn instances(&self) -> Vec<nri::PluginInstance> {
        let names = self.present().map(|plugin| plugin.name_parts());
        names
            .map(|(index, name)| nri::PluginInstance { name: name.into(), index: index.into() })
            .collect()
    }
}

impl Creation<'_> {
    fn describe(&self) -> Result<nri::Container> {
        let container = self.view.clone().complete(self.bare.clone());
        require_fit("container", &container, true).map(|()| container)
    }

    /// Takes one plugin's answer, and returns what that changes.
    async fn take(
        mut self,
        plugin: &str,
        answer: Answer,
        mut adjust: ContainerAdjustment,
    ) -> Result<(Self, Vec<String>)> {
        let Answer { adjust: encoded, update, evict } = answer;
        if let Some(field) = ContainerAdjustment::unknown_field(&encoded) {
            return Err(fault!(
                Unimplemented,
                "{field} is unknown to davit, which speaks NRI 0.12"
            ));
        }
        updates::refuse_evictions(&evict)?;
        let updates_itself = update.iter().any(|one| one.container_id == self.bare.id);
        require!(
            !updates_itself,
            InvalidArgument,
            "it asked to update the container being created"
        );

        adjustment::clean_paths(&mut adjust)?;
        let owners = self.updates.owners.owners.entry(self.bare.id.clone()).or_default();
        let mut claims = Claims::new(owners, plugin);
        claims.adjustment(&adjust)?;
        let mut changed = claims.changed;
        changed.extend(self.updates.add(plugin, update)?);

        for key in adjust.annotations.keys().filter_map(|key| removed(key)) {
            self.bare.annotations.remove(key);
        }
        merge(&mut self.merged, &adjust)?;
        let mut wanted = adjust.linux.as_ref().and_then(|linux| linux.resources.clone());
        if let Some(wanted) = &mut wanted {
            // An earlier plugin's limit on swap stays, though this one's on memory implies another.
            let so_far =
                self.merged.linux.as_ref().and_then(|linux| linux.resources.as_ref()?.memory);
            wanted.memory.iter_mut().for_each(|own| own.swap = so_far.and_then(|all| all.swap));
            // Only here does zero lift the quota. In an update it leaves that alone, as in the CRI.
            let quota = wanted.cpu.iter_mut().flat_map(|cpu| &mut cpu.quota);
            let has_quota = self.draft.resources.cpu_quota > 0;
            quota.filter(|quota| quota.value == 0 && has_quota).for_each(|quota| quota.value = -1);
        }
        self.draft = self.draft.adjusted(adjust, wanted, self.around).await?;
        self.view = View::of(&self.draft.spec)?;
        Ok((self, changed))
    }
}

impl Draft {
    async fn adjusted(
        self,
        adjust: ContainerAdjustment,
        wanted: Option<nri::LinuxResources>,
        around: &Surroundings<'_>,
    ) -> Result<Self> {
        let Self { spec, mut resources } = self;
        let mut edits =
            adjustment::edits(adjust, &spec, around.host).code(Code::InvalidArgument)?;
        if let Some(wanted) = wanted {
            let limits;
            (resources, limits) =
                resources::settle(around.host, resources, resources::as_change(wanted)?)?;
            edits.resources = Some(limits);
        }
        resources.oom_score_adj = edits.oom_score_adj.unwrap_or(resources.oom_score_adj);
        let propagates = edits.root_propagation.iter().any(|kind| *kind != Default::default());
        if edits.rdt.is_some() || propagates {
            edits = promptly(move || check_host(&edits).map(|()| edits)).await?;
        }
        Ok(Self { spec: spec.apply(edits)?, resources })
    }
}

/// Blocks.
fn check_host(edits: &Edits) -> Result<()> {
    if edits.rdt.is_some() {
        crate::host::require_rdt()?;
    }
    let mut table = Default::default();
    let check = |mount: &crate::spec::Mount| {
        storage::check_propagation(&mount.source, mount.propagation(), &mut table)
            .with_context(|| format!("the mount at {:?}", mount.destination))
    };
    edits.mounts.iter().try_for_each(check)
}

/// Those of the CDI devices that plugins have added, if there are any. A plugin's own mount or
/// device, or its removal of one, counts for more than a CDI file's.
async fn cdi_edits(
    spec: &Spec,
    request: nri::ValidateContainerAdjustmentRequest,
    around: &Surroundings<'_>,
) -> Result<Option<Edits>> {
    let (adjust, container) =
        (request.adjust.unwrap_or_default(), request.container.unwrap_or_default());
    let had = |name: &String| container.cdi_devices.iter().any(|device| device.name == *name);
    let names = adjust.cdi_devices.into_iter().map(|device| device.name);
    let names = Vec::from_iter(names.filter(|name| !had(name)));
    if names.is_empty() {
        return Ok(None);
    }
    let (config, user) = (around.config.clone(), &spec.process().user);
    let user = (user.uid, user.gid);
    let read = promptly(move || cdi::edits(&config.cdi_dirs, &names, user));
    let mut edits =
        around.trace.step("read the plugins' CDI devices", read).await.with_context(|| {
            let owners =
                validation::owners_of(request.owners.as_ref(), &container.id, Field::CdiDevices);
            format!("the CDI devices of NRI plugin {owners}")
        })?;
    let devices = adjust.linux.iter().flat_map(|linux| &linux.devices).map(|device| &device.path);
    let paths = adjust.mounts.iter().map(|mount| &mount.destination).chain(devices);
    let paths: HashSet<_> = paths.map(|path| removed(path).unwrap_or(path)).collect();
    edits.mounts.retain(|mount| !paths.contains(&*mount.destination.to_string_lossy()));
    edits.devices.retain(|device| !paths.contains(&*device.node.path));
    Ok(Some(edits))
}

async fn promptly<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let done = tokio::time::timeout(PATIENCE, task::blocking(work)).await;
    done.with_context(|| format!("the host's paths did not answer within {PATIENCE:?}"))?
}

/// Validators count on these parts being there.
fn no_adjustment() -> ContainerAdjustment {
    let resources = Some(resources::filled(Default::default()));
    let linux = Some(nri::LinuxContainerAdjustment { resources, ..Default::default() });
    ContainerAdjustment { hooks: Some(Default::default()), linux, ..Default::default() }
}

/// Adds a plugin's adjustment to that of the earlier ones, less what it removes or takes over.
fn merge(all: &mut ContainerAdjustment, next: &ContainerAdjustment) -> Result<()> {
    fn gone<'a>(keys: impl Iterator<Item = &'a String>) -> impl Fn(&String) -> bool {
        let keys: HashSet<_> = keys.filter_map(|key| removed(key)).collect();
        move |key| keys.contains(&**key)
    }
    let is_gone = gone(next.annotations.keys());
    all.annotations.retain(|key, _| !is_gone(key));
    let is_gone = gone(next.env.iter().map(|one| &one.key));
    all.env.retain(|one| !is_gone(&one.key));
    let is_gone = gone(next.mounts.iter().map(|one| &one.destination));
    all.mounts.retain(|one| !is_gone(&one.destination));
    if let (Some(all), Some(next)) = (&mut all.linux, &next.linux) {
        let is_gone = gone(next.devices.iter().map(|one| &one.path));
        all.devices.retain(|one| !is_gone(&one.path));
        let is_gone = gone(next.namespaces.iter().map(|one| &one.r#type));
        all.namespaces.retain(|one| !is_gone(&one.r#type));
        let is_gone = gone(next.sysctl.keys());
        all.sysctl.retain(|key, _| !is_gone(key));
        let is_gone = gone(next.net_devices.keys());
        all.net_devices.retain(|key, _| !is_gone(key));
        all.rdt.take_if(|_| next.rdt.as_ref().is_some_and(|rdt| rdt.remove));
    }
    let args = std::mem::take(&mut all.args);
    all.merge(&*next.encode_to_vec())?;
    all.args = if next.args.is_empty() { args } else { adjustment::args(&next.args) };
    Ok(())
}
