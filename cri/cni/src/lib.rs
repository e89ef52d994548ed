//! Attaches pods to a network by running CNI plugins, for specifications 0.1 to 1.1.
//!
//! The crate keeps no state. All that undoing an attachment takes is in its [`Attachment`], which
//! the caller stores before [`Cni::add`] and again after, and later hands to [`Cni::del`].

mod attachment;
mod bandwidth;
mod cache;
mod config;
mod del;
mod error;
mod plugin;
mod pod;
mod result;
mod version;

use std::path::PathBuf;

use serde_json::{Value, json};

pub use attachment::Attachment;
pub use config::Network;
pub use error::Error;
use plugin::{Call, Verb};
pub use pod::{Dns, Pod, PortMapping};
use result::AddResult;
use version::Version;

/// The name of the pod's interface.
const INTERFACE: &str = "eth0";

/// Hears of each plugin's run, so that it can be timed.
pub trait Observer: Sync {
    /// Called as a plugin starts on ADD or DEL.
    fn begin(&self, verb: &str, plugin: &str) -> Ending;
}

/// Called with the error, if any, when the plugin has ended. A call that is given up only drops it.
pub type Ending = Box<dyn FnOnce(Option<&Error>) + Send>;

/// A node's CNI installation: where its configuration and plugins are.
#[derive(Clone, Debug)]
pub struct Cni {
    conf_dir: PathBuf,
    bin_dirs: Vec<PathBuf>,
}

impl Cni {
    /// Plugins are searched for in `bin_dirs`, in order. No directory need exist yet.
    pub fn new(conf_dir: PathBuf, bin_dirs: Vec<PathBuf>) -> Self {
        Self { conf_dir, bin_dirs }
    }

    /// Reads the network that new pods join, as the directory describes it now.
    pub fn network(&self) -> Result<Network, Error> {
        Network::load(&self.conf_dir)
    }

    /// Checks that a pod could join now: the configuration loads, its plugins are installed and,
    /// from CNI 1.1 on, each says that it is ready.
    pub async fn status(&self) -> Result<(), Error> {
        let network = self.network()?;
        self.check_installed(&network)?;
        if network.version >= Version::V1_1_0 {
            for plugin in &network.plugins {
                Call::new(Verb::Status, &network, plugin).run(&self.bin_dirs).await?;
            }
        }
        Ok(())
    }

    /// Checks more than [`Cni::status`] has time for: that each plugin, and each that hands out
    /// addresses for it, runs and speaks the network's version. Returns their names.
    pub async fn examine(&self, network: &Network) -> Result<Vec<String>, Error> {
        let mut names = Vec::new();
        for plugin in
            network.plugins.iter().flat_map(|one| [Some(one.clone()), one.ipam()]).flatten()
        {
            let call = Call::new(Verb::Version, network, &plugin);
            let reply = call.run(&self.bin_dirs).await?;
            let reply = davit_lenient::parse(&reply).unwrap_or_default();
            let spoken = config::field(&reply, "supportedVersions").unwrap_or(Value::Null);
            let wanted = json!(network.version);
            if spoken.as_array().is_some_and(|spoken| !spoken.contains(&wanted)) {
                return Err(
                    call.error(format!("\"cniVersion\" is {wanted}, but it speaks {spoken}"))
                );
            }
            names.push(plugin.name().into());
        }
        Ok(names)
    }

    /// Connects the pod. After a failure, [`Cni::del`] releases what the plugins had taken.
    pub async fn add(&self, attachment: &mut Attachment) -> Result<(), Error> {
        self.add_observed(attachment, None).await
    }

    /// As [`Cni::add`].
    pub async fn add_observed(
        &self,
        attachment: &mut Attachment,
        observer: Option<&dyn Observer>,
    ) -> Result<(), Error> {
        let network = attachment.network.clone();
        self.check_installed(&network)?;
        attachment.result = None;
        attachment.complete = false;
        for plugin in &network.plugins {
            let call = attachment.call(Verb::Add, plugin);
            let reply = call.run_observed(&self.bin_dirs, observer).await?;
            let result = AddResult::parse(&reply, network.version);
            attachment.result = Some(result.map_err(|cause| call.error(cause))?);
        }
        if attachment.ips().is_empty() {
            return Err(Error::NoAddress { network: network.name });
        }
        attachment.complete = true;
        Ok(())
    }

    /// Lets the plugins free what they hold for any pod but those in `valid_ids`. It does nothing
    /// before CNI 1.1 or with `disableGC`. No ADD or DEL may be in flight meanwhile.
    pub async fn gc(&self, valid_ids: &[String]) -> Result<(), Error> {
        let network = self.network()?;
        if network.version < Version::V1_1_0 || network.disable_gc {
            return Ok(());
        }
        let valid: Vec<_> =
            valid_ids.iter().map(|id| json!({ "containerID": id, "ifname": INTERFACE })).collect();
        let mut failures = Vec::new();
        for plugin in &network.plugins {
            let mut call = Call::new(Verb::Gc, &network, plugin);
            // The specification has used both names, and a plugin that misses its own frees all.
            call.set("cni.dev/valid-attachments", valid.clone());
            call.set("cni.dev/attachments", valid.clone());
            failures.extend(call.run(&self.bin_dirs).await.err());
        }
        Error::gather(failures)
    }

    fn check_installed(&self, network: &Network) -> Result<(), Error> {
        network.plugins.iter().try_for_each(|plugin| plugin.locate(&self.bin_dirs).map(drop))
    }
}
