//! Leaving a network, whose plugins may have changed since the pod joined.

use crate::plugin::{Plugin, Verb};
use crate::{Attachment, Cni, Error, Observer};

impl Cni {
    /// Disconnects the pod, with the configuration that connected it. It may be repeated.
    ///
    /// For a complete attachment it stops at the first failure, so that an address is not freed
    /// while rules still lead to it. After a failed ADD the plugin at fault will likely fail
    /// again, so every plugin runs, and the error lists those that failed. A plugin that has been
    /// uninstalled, or finds nothing to delete, has not failed.
    pub async fn del(&self, attachment: &Attachment) -> Result<(), Error> {
        self.del_observed(attachment, None).await
    }

    /// As [`Cni::del`].
    pub async fn del_observed(
        &self,
        attachment: &Attachment,
        observer: Option<&dyn Observer>,
    ) -> Result<(), Error> {
        let mut failures = Vec::new();
        for plugin in attachment.network.plugins.iter().rev() {
            match self.del_by(plugin, attachment, observer).await {
                Ok(()) => {}
                Err(error) if attachment.complete => return Err(error),
                Err(error) => failures.push(error),
            }
        }
        Error::gather(failures)
    }

    async fn del_by(
        &self,
        plugin: &Plugin,
        attachment: &Attachment,
        observer: Option<&dyn Observer>,
    ) -> Result<(), Error> {
        let run = |plugin| attachment.del(plugin, &self.bin_dirs, observer);
        let Err(error) = run(plugin).await else { return Ok(()) };
        // Agents take their configuration away while they restart, which uninstalls nothing.
        let Ok(present) = self.network() else { return Err(error) };
        let is_same_network = present.name == attachment.network.name;
        let is_chained = attachment.network.plugins.first() != Some(plugin);
        let mut namesakes = present.plugins.iter().filter(|one| one.name() == plugin.name());
        match (namesakes.next(), namesakes.next()) {
            // Its agent's address or its token may have changed. Another pool would not have ours.
            (Some(successor), None)
                if is_same_network && successor != plugin && successor.ipam() == plugin.ipam() =>
            {
                tracing::warn!(pod = attachment.id, %error, "trying a CNI plugin's present settings");
                run(successor).await
            }
            // What hands out addresses may live on behind a newer network, as behind Multus.
            (None, _)
                if (is_same_network && is_chained)
                    || matches!(error, Error::MissingPlugin { .. }) =>
            {
                tracing::warn!(pod = attachment.id, %error, "passing over an uninstalled CNI plugin");
                Ok(())
            }
            _ => Err(error),
        }
    }
}

impl Attachment {
    async fn del(
        &self,
        plugin: &Plugin,
        bin_dirs: &[std::path::PathBuf],
        observer: Option<&dyn Observer>,
    ) -> Result<(), Error> {
        let call = self.call(Verb::Del, plugin);
        match call.run_observed(bin_dirs, observer).await {
            Err(Error::Plugin { plugin, cause, .. })
                if is_nothing_to_delete(&cause, call.subject.netns.is_some()) =>
            {
                tracing::warn!(
                    pod = self.id,
                    plugin,
                    cause,
                    "a CNI plugin found nothing to delete"
                );
                Ok(())
            }
            reply => reply.map(drop),
        }
    }
}

/// Many plugins fail a DEL whose work is already done, and containerd knows them by their words.
/// A plugin that cannot find a program or reach its agent uses the same ones, and has done nothing.
fn is_nothing_to_delete(cause: &str, has_namespace: bool) -> bool {
    let broken = ["executable file not found", "command not found", "status: 127", "dial unix"];
    (cause.contains("not found") || (!has_namespace && cause.contains("no such file or directory")))
        && !broken.iter().any(|words| cause.contains(words))
}
