//! Judging what the plugins have done to a container: by the node's settings, and by validators.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use davit_proto::nri::{self, Event, Field, OwningPlugins, ProfileType};
use davit_proto::nri::{
    ValidateContainerAdjustmentRequest as Request, ValidateContainerAdjustmentResponse as Verdict,
};
use futures_util::future::join_all;

use super::Turn;
use super::owners::removed;
use crate::config::{NriValidator, names_plugin};
use crate::fault::{Code, WithCode, fault, require};
use crate::trace::Tracer;

const REQUIRED: &str = "required-plugins.noderesource.dev";

/// YAML's aliases let a short text stand for a long one, so a pod's list must stay very short.
const MAX_REQUIRED: usize = 4096;

pub type Annotations = BTreeMap<String, String>;

impl Turn<'_> {
    /// A validator that gives no verdict has not approved.
    pub(super) async fn validate(
        &self,
        request: &Request,
        rules: &NriValidator,
        trace: &Tracer,
    ) -> Result<()> {
        check_adjustment(request, rules)?;
        check_required(request, rules, self)?;
        let event = Event::ValidateContainerAdjustment;
        let verdicts = self.wanting(event).map(async |plugin| {
            let name = &plugin.name;
            match plugin.call::<Verdict>(event, request, trace).await? {
                Some((Verdict { reject: false, .. }, _)) => Ok(()),
                Some((Verdict { reason, .. }, _)) => Err(fault!(
                    PermissionDenied,
                    "NRI plugin {name} rejected the container: {reason:.1000}"
                )),
                None => Err(fault!(
                    FailedPrecondition,
                    "NRI plugin {name} was dropped before it gave its verdict"
                )),
            }
        });
        join_all(verdicts).await.into_iter().collect()
    }
}

fn check_adjustment(request: &Request, rules: &NriValidator) -> Result<()> {
    let Some(container) = &request.container else { return Ok(()) };
    let profile = container.linux.as_ref().and_then(|linux| linux.seccomp_profile.as_ref());
    let seccomp = match profile.map_or(ProfileType::Unconfined, nri::SecurityProfile::profile_type)
    {
        ProfileType::RuntimeDefault => {
            ("runtime_default_seccomp", rules.reject_runtime_default_seccomp_adjustment)
        }
        ProfileType::Unconfined => {
            ("unconfined_seccomp", rules.reject_unconfined_seccomp_adjustment)
        }
        ProfileType::Localhost => ("custom_seccomp", rules.reject_custom_seccomp_adjustment),
    };
    for (field, (rule, is_on)) in [
        (Field::OciHooks, ("oci_hook", rules.reject_oci_hook_adjustment)),
        (Field::Namespace, ("namespace", rules.reject_namespace_adjustment)),
        (Field::Sysctl, ("sysctl", rules.reject_sysctl_adjustment)),
        (Field::SeccompPolicy, seccomp),
    ] {
        let owners = owners_of(request.owners.as_ref(), &container.id, field);
        require!(
            !is_on || owners.is_empty(),
            PermissionDenied,
            "NRI plugin {owners} changed {}, which nri_validator.reject_{rule}_adjustment forbids",
            field.as_str_name()
        );
    }
    Ok(())
}

/// The names of the plugins that have set or removed a field or any of its entries.
pub fn owners_of(all: Option<&OwningPlugins>, id: &str, field: Field) -> String {
    let Some(all) = all.and_then(|all| all.owners.get(id)) else { return String::new() };
    let of_entries =
        all.compound.get(&field.into()).into_iter().flat_map(|one| one.owners.values());
    let names = all.simple.get(&field.into()).into_iter().chain(of_entries);
    let names: BTreeSet<_> = names.map(|name| removed(name).unwrap_or(name)).collect();
    Vec::from_iter(names).join(",")
}

pub fn may_require(rules: &NriValidator, pod: &Annotations, container: &str) -> bool {
    !rules.required_plugins.is_empty() || annotation(pod, REQUIRED, container).is_some()
}

fn check_required(request: &Request, rules: &NriValidator, turn: &Turn<'_>) -> Result<()> {
    let (Some(pod), Some(container)) = (&request.pod, &request.container) else { return Ok(()) };
    let read = |key| annotation(&pod.annotations, key, &container.name);
    let invalid = |key| format!("invalid annotation {key}");
    if let Some((key, value)) = rules.tolerate_missing_plugins_annotation.as_deref().and_then(read)
        && is_true(value).with_context(|| invalid(key)).code(Code::InvalidArgument)?
    {
        return Ok(());
    }
    let mut required = rules.required_plugins.clone();
    if let Some((key, value)) = read(REQUIRED) {
        required.extend(list(value).with_context(|| invalid(key)).code(Code::InvalidArgument)?);
    }
    required.retain(|wanted| !turn.present().any(|plugin| names_plugin(wanted, &plugin.name)));
    require!(
        required.is_empty(),
        FailedPrecondition,
        "required NRI plugins are missing: {required:?}"
    );
    Ok(())
}

/// The most specific key that the pod has, and its value.
fn annotation<'a>(pod: &'a Annotations, key: &str, container: &str) -> Option<(&'a str, &'a str)> {
    let keys = [format!("{key}/container.{container}"), format!("{key}/pod"), key.into()];
    keys.iter().find_map(|key| pod.get_key_value(key)).map(|(key, value)| (&**key, &**value))
}

fn list(yaml: &str) -> Result<Vec<String>> {
    anyhow::ensure!(yaml.len() <= MAX_REQUIRED, "it is over the limit of {MAX_REQUIRED} bytes");
    Ok(serde_norway::from_str::<Option<_>>(yaml)?.unwrap_or_default())
}

/// As Go reads a boolean.
fn is_true(value: &str) -> Result<bool> {
    match &*value.trim().to_lowercase() {
        "1" | "t" | "true" => Ok(true),
        "0" | "f" | "false" => Ok(false),
        _ => anyhow::bail!("\"{value:.40}\" is neither true nor false"),
    }
}
