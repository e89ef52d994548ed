//! Whether containers could start before an image has arrived.

use davit_proto::admin::PullRequest;

use super::{Finding, warning};
use crate::cli::daemon::Daemon;
use crate::cli::output::explain;

/// Without an image, it is about the node alone.
pub async fn check(daemon: &Daemon, image: Option<PullRequest>) -> Finding {
    let (name, remedy) = match &image {
        Some(image) => {
            (&*image.image, "see the manual on lazy pulls for how to build an image with an index")
        }
        None => ("every image", "mend what this names, or set lazy_pulls = false"),
    };
    let why = match daemon.admin().judge_lazy(image.clone().unwrap_or_default()).await {
        Ok(reply) if reply.get_ref().is_accepted => {
            return Finding::Fine(reply.get_ref().reasons.join("; "));
        }
        Ok(reply) => reply.into_inner().reasons.join("; "),
        Err(status) => explain(status.into()),
    };
    warning(format!("{name} would be pulled in full: {why}"), remedy)
}

/// The kubelet remembers a pull by the id that it gave, and an image gets another when it has arrived.
pub fn credentials() -> Option<Finding> {
    super::kubelet::trusts_preloaded_images().then(|| {
        warning(
            "once a private image has arrived, the kubelet lets any pod on this node use it",
            "set the kubelet's imagePullCredentialsVerificationPolicy to AlwaysVerify, or to NeverVerify if that is meant",
        )
    })
}
