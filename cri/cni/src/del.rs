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
            // Its address or its token may have changed.
            (Some(successor), None) if is_same_network && successor != plugin => {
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
    /// Many plugins fail a DEL whose work is already done. containerd knows them by these words.
    async fn del(
        &self,
        plugin: &Plugin,
        bin_dirs: &[std::path::PathBuf],
        observer: Option<&dyn Observer>,
    ) -> Result<(), Error> {
        let call = self.call(Verb::Del, plugin);
        match call.run_observed(bin_dirs, observer).await {
            Err(Error::Plugin { plugin, cause, .. })
                if cause.contains("not found")
                    || (call.subject.netns.is_none()
                        && cause.contains("no such file or directory")) =>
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
