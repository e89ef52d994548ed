//! Whether this node can dump and restore at all.

use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::Result;
use davit_linux::error::describe;
use davit_linux::spawn::find_program;
use davit_proto::shim::RESTORE;

use crate::config::HandlerKind;
use crate::fault::{fault, is_shortage, require};
use crate::request::PodRequest;
use crate::sandbox::Sandboxes;
use crate::sandbox::trial::require_of_shim;
use crate::task::{self, lock};

/// The CRIU that has passed its check, by its inode and the time of that's last change, and whether
/// that check was for labelled pods.
static FIT: Mutex<Option<(u64, i64, i64, bool)>> = Mutex::new(None);

impl Sandboxes {
    /// Where CRIU is, if it is installed.
    pub async fn find_criu(&self) -> Result<Option<PathBuf>> {
        task::blocking(|| Ok(find_program("criu"))).await
    }

    /// Refuses a CRIU that is missing, or that cannot work on this kernel or on a pod that has SELinux
    /// `labels`. Returns its path.
    pub async fn require_criu(&self, labels: bool) -> Result<PathBuf> {
        let missing = "checkpoints need CRIU, and there is no criu on the daemon's PATH";
        let criu =
            self.find_criu().await?.ok_or_else(|| fault!(FailedPrecondition, "{missing}"))?;
        task::aside(async move {
            let identity =
                criu.metadata().map(|it| (it.ino(), it.ctime(), it.ctime_nsec(), labels))?;
            if *lock(&FIT) != Some(identity) {
                check(&criu).await?;
                if labels {
                    check_selinux(&criu).await?;
                }
                *lock(&FIT) = Some(identity);
            }
            Ok(criu)
        })
        .await
    }

    /// Refuses a pod whose containers could not be started from a checkpoint.
    pub async fn admit_restore(&self, pod: &PodRequest) -> Result<()> {
        let (handler, name) = (self.handlers.get(&pod.handler)?, &pod.handler);
        require!(
            handler.own && handler.settings.kind == HandlerKind::Runc,
            Unimplemented,
            "the runtime handler {name:?} cannot restore a pod: only davit-runtime keeps a \
             checkpoint within what the request allows"
        );
        self.require_criu(self.host.selinux.labels_pods()).await?;
        // An older shim would start the program afresh.
        require_of_shim([RESTORE]).await
    }
}

async fn check(criu: &Path) -> Result<()> {
    match task::run_program(criu, &["criu", "check"].map(OsString::from), b"").await {
        Err(error) if !is_shortage(&error) => {
            let why = describe(&error).split_whitespace().collect::<Vec<_>>().join(" ");
            let criu = criu.display();
            Err(fault!(
                FailedPrecondition,
                "the CRIU at {criu} is unfit: `criu check` says: {why:.600}"
            ))
        }
        checked => checked.map(drop),
    }
}

/// One that was built without SELinux kills a confined container when it tries to dump it, and
/// `criu check` does not tell. A dump of a pid that nobody can have does, as it reads its options first.
async fn check_selinux(criu: &Path) -> Result<()> {
    let args = "criu dump --tree 2147483647 --images-dir /proc --lsm-profile selinux:any";
    let dumped =
        task::run_program(criu, &Vec::from_iter(args.split(' ').map(Into::into)), b"").await;
    match dumped {
        Err(error) if is_shortage(&error) => Err(error),
        Err(error) if describe(&error).contains("selinux not supported") => Err(fault!(
            FailedPrecondition,
            "the CRIU at {} is unfit: it was built without SELinux, and pods here have labels",
            criu.display()
        )),
        _ => Ok(()),
    }
}
