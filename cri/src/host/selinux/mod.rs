//! Which SELinux labels pods and containers get.
//!
//! The policy names one type for all containers and one for their files. What keeps pods apart is the
//! level, a pair of categories that no other pod has.

mod levels;
mod policy;

use std::sync::Arc;

use anyhow::{Result, bail};
use davit_linux::selinux;

pub use self::levels::Level;
use self::levels::Levels;
pub use self::policy::Policy;
use crate::config::Config;
use crate::fault::require;
use crate::request::{ContainerRequest, Context, Labels, PidChoice, PidMode, PodRequest};

/// The type that a policy lets do anything.
const UNCONFINED: &str = "spc_t";

#[derive(Default)]
pub struct Selinux {
    /// Without one, new pods get no labels.
    policy: Option<Policy>,
    allow_unlabelled: bool,
    levels: Levels,
}

/// What a pod's runtime is to the host's policy.
#[derive(Clone, Copy, PartialEq)]
pub enum Domain {
    Container,
    /// A hypervisor. The containers inside are its own affair.
    Machine,
}

impl Selinux {
    /// Fails where pods would run without labels although SELinux enforces, unless that is allowed.
    pub fn find(config: &Config) -> Result<Self> {
        let allow_unlabelled = config.allow_unlabelled_containers;
        let mut own = Self { allow_unlabelled, ..Self::default() };
        if allow_unlabelled || !selinux::is_enabled() {
            return Ok(own);
        }
        match Policy::read() {
            Ok(policy) => own.policy = Some(policy),
            Err(error) if selinux::enforces() => bail!(
                "SELinux is enforcing, and containers cannot be labelled: {error:#}; \
                 or set allow_unlabelled_containers = true to run them without"
            ),
            Err(error) => tracing::warn!(why = format!("{error:#}"), "pods get no SELinux labels"),
        }
        Ok(own)
    }

    pub fn labels_pods(&self) -> bool {
        self.policy.is_some()
    }

    /// Gives a new pod its labels, unless its runtime can take none. A level of its own stays reserved
    /// while the result is held.
    pub fn label_pod(
        &self,
        pod: &mut PodRequest,
        domain: Option<Domain>,
    ) -> Result<Option<Arc<Level>>> {
        let Some((policy, domain)) = self.policy.as_ref().zip(domain) else {
            return self.pass_over(&pod.asked_label).map(|()| None);
        };
        let own = pod.asked_label.level.is_empty().then(|| self.levels.choose(pod, policy));
        let own = own.transpose()?;
        let level = own.as_ref().map(|level| level.name.clone()).unwrap_or_default();
        let asked = pod.asked_label.with(&Context { level, ..Context::default() });
        pod.labels = Some(labels(&policy.process(domain).with(&asked), &policy.file, &asked)?);
        Ok(own)
    }

    /// Keeps other pods from being given the level that this one has.
    pub fn reserve(&self, pod: &PodRequest) -> Option<Arc<Level>> {
        Some(self.levels.reserve(pod, Context::of(&pod.labels.as_ref()?.mount).level))
    }

    /// A container has its pod's labels, but for the parts that it asks for. One that is privileged is
    /// not confined. Nor is one that is among the host's processes or shares their memory, unless it
    /// asks for a type.
    pub fn label_container(
        &self,
        pod: &PodRequest,
        request: &ContainerRequest,
    ) -> Result<Option<Labels>> {
        let Some(pods) = &pod.labels else {
            return self.pass_over(&request.asked_label).map(|()| None);
        };
        let (mut process, file) = (Context::of(&pods.process), Context::of(&pods.mount));
        let asked = &request.asked_label;
        if let Some(policy) = &self.policy {
            // The pod's own may be a hypervisor's.
            process.kind = policy.process(Domain::Container).with(&pod.asked_label).kind;
        }
        let level = sensitivity(&process.level).into();
        let unconfined = Context { kind: UNCONFINED.into(), level, ..Context::default() };
        let is_on_host = request.pid == PidChoice::Host
            || pod.isolation.pid == PidMode::Host
            || !pod.isolation.ipc;
        let asked_type = pod.asked_label.with(asked).kind;
        let is_free = is_on_host && (asked_type.is_empty() || asked_type == UNCONFINED);
        let process = match (request.security.privileged, is_free) {
            (true, _) => process.with(asked).with(&unconfined),
            (_, true) => process.with(&unconfined).with(&pod.asked_label).with(asked),
            _ => process.with(asked),
        };
        labels(&process, &file, asked).map(Some)
    }

    /// A label means nothing unless SELinux enforces, which it may have begun to since the start.
    fn pass_over(&self, asked: &Context) -> Result<()> {
        require!(
            asked.is_empty() || self.allow_unlabelled || !selinux::enforces(),
            Unimplemented,
            "selinux_options cannot be honoured: SELinux is enforcing, and this pod has no labels, \
             since its runtime takes none or it began without them"
        );
        Ok(())
    }
}

/// Asking for the unconfined type is the usual way to spare a large volume the wait.
pub fn relabels_volumes(pod: &PodRequest, request: &ContainerRequest) -> bool {
    pod.asked_label.with(&request.asked_label).kind != UNCONFINED
}

/// If a container has a level of its own, the label with which both it and the others can use the
/// pod's files. That one has no categories.
pub fn label_to_share(pod: &PodRequest, own: &Labels) -> Option<String> {
    let (pods, process) = (Context::of(&pod.labels.as_ref()?.mount), Context::of(&own.process));
    let is_apart = process.kind != UNCONFINED && process.level != pods.level;
    let Context { user, role, kind, level } = pods;
    is_apart.then(|| format!("{user}:{role}:{kind}:{}", sensitivity(&level)))
}

/// What a container must ask for to use the files and see the processes of one with these labels.
pub fn options_like(other: &Labels) -> Context {
    Context { level: Context::of(&other.mount).level, ..Context::of(&other.process) }
}

/// A level without its categories.
fn sensitivity(level: &str) -> &str {
    level.split([':', '-']).next().unwrap_or_default()
}

/// Files take the user and the level that are asked for, and keep their role and type.
fn labels(process: &Context, file: &Context, asked: &Context) -> Result<Labels> {
    let Context { user, level, .. } = asked.clone();
    let mount = file.with(&Context { user, level, ..Context::default() });
    Ok(Labels { process: policy::validate(process)?, mount: policy::validate(&mount)? })
}
