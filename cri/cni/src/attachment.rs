//! One pod's place on one network.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use nix::sys::statfs::{NSFS_MAGIC, statfs};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::plugin::{Call, Plugin, Subject, Verb};
use crate::result::AddResult;
use crate::version::Version;
use crate::{Error, INTERFACE, Network, Pod};

/// All that ADD is given and gives back, so that DEL needs nothing else, even after a reboot.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attachment {
    pub(crate) network: Network,
    pub(crate) id: String,
    pub(crate) netns: PathBuf,
    pub(crate) args: String,
    pub(crate) capability_args: Map<String, Value>,
    /// The reply of the last plugin that succeeded.
    pub(crate) result: Option<AddResult>,
    pub(crate) complete: bool,
}

impl Network {
    /// Plans the pod's attachment to this network. Nothing runs yet.
    pub fn attachment(&self, pod: Pod) -> Result<Attachment, Error> {
        let args = pod.args().map_err(Error::InvalidPod)?;
        let mut capability_args = pod.capability_args().map_err(Error::InvalidPod)?;
        capability_args.retain(|name, _| self.plugins.iter().any(|plugin| plugin.declares(name)));
        Ok(Attachment {
            network: self.clone(),
            id: pod.id,
            netns: pod.netns,
            args,
            capability_args,
            result: None,
            complete: false,
        })
    }
}

impl Attachment {
    /// The addresses of the pod's `eth0`, IPv4 first. There is at least one once it is complete.
    pub fn ips(&self) -> Vec<IpAddr> {
        self.result.as_ref().map(|result| result.ips.clone()).unwrap_or_default()
    }

    /// The pod's namespace and name.
    pub fn pod(&self) -> Option<(&str, &str)> {
        let arg = |key| self.args.split(';').find_map(|pair| pair.strip_prefix(key));
        arg("K8S_POD_NAMESPACE=").zip(arg("K8S_POD_NAME="))
    }

    /// Whether ADD succeeded.
    pub fn is_complete(&self) -> bool {
        self.complete
    }

    /// Prepares ADD or DEL for one of the network's plugins.
    pub(crate) fn call<'a>(&'a self, verb: Verb, plugin: &'a Plugin) -> Call<'a> {
        let mut call = Call::new(verb, &self.network, plugin);
        let netns = (verb == Verb::Add || is_namespace(&self.netns)).then_some(&*self.netns);
        call.subject = Subject { id: &self.id, netns, interface: INTERFACE, args: &self.args };

        let mut declared = self.capability_args.clone();
        declared.retain(|name, _| plugin.declares(name));
        if !declared.is_empty() {
            call.set("runtimeConfig", declared);
        }
        if let Some(result) = &self.result
            && (verb == Verb::Add || self.network.version >= Version::V0_4_0)
        {
            call.set("prevResult", result.fields.clone());
        }
        call
    }
}

/// An unmounted namespace leaves a plain file behind, over which plugins fail.
fn is_namespace(path: &Path) -> bool {
    statfs(path).is_ok_and(|fs| fs.filesystem_type() == NSFS_MAGIC)
}
