//! An attachment as the CNI library caches it, for the agents and scripts that read that cache.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use crate::{Attachment, INTERFACE, Network};

impl Attachment {
    /// The name of its file in the cache's directory.
    pub fn cache_name(&self) -> String {
        format!("{}-{}-{INTERFACE}", self.network.name, self.id)
    }

    /// What that file holds once ADD has succeeded.
    pub fn cache_entry(&self) -> String {
        let Network { name, version, plugins, .. } = &self.network;
        let config = json!({ "cniVersion": version, "name": name, "plugins": plugins });
        let args: Vec<_> = self.args.split(';').filter_map(|arg| arg.split_once('=')).collect();
        let entry = json!({
            "kind": "cniCacheV1",
            "containerId": self.id,
            "config": BASE64_STANDARD.encode(config.to_string()),
            "ifName": INTERFACE,
            "networkName": name,
            "netns": self.netns.to_string_lossy(),
            "cniArgs": args,
            "capabilityArgs": self.capability_args,
            "result": self.result.as_ref().map(|result| &result.fields),
        });
        entry.to_string()
    }
}
