//! Whether the daemon could make checkpoints. A node does well without them.

use davit_proto::admin::{CriuRequest, CriuResponse};

use super::{Finding, warning};
use crate::cli::daemon::Daemon;
use crate::cli::output::explain;

pub async fn check(daemon: &Daemon) -> Finding {
    match daemon.admin().criu(CriuRequest {}).await.map(tonic::Response::into_inner) {
        Err(status) => Finding::Skipped(explain(status.into())),
        Ok(CriuResponse { path, .. }) if path.is_empty() => Finding::Skipped(
            "there is no criu on the daemon's PATH; only checkpoints need it".into(),
        ),
        Ok(CriuResponse { path, problem }) if problem.is_empty() => {
            Finding::Fine(format!("{path} passes `criu check`"))
        }
        Ok(CriuResponse { problem, .. }) => warning(
            problem,
            "for checkpoints, install CRIU 4.1 or newer, on a kernel with CONFIG_CHECKPOINT_RESTORE",
        ),
    }
}
