//! What the files of a checkpoint may not be, since a container would gain by them.

use crate::error::{Error, Result, excerpt};
use crate::tarball::Attributes;

/// How an archive is to be read.
#[derive(Clone, Copy)]
pub struct Rules {
    /// Whether it is of a writable layer, whose whiteouts delete.
    pub is_layer: bool,
    /// The uid and gid of a container that does not run as root. No file may make it anyone else.
    pub user: Option<(u32, u32)>,
}

impl Rules {
    pub(super) fn admit(self, is_directory: bool, attributes: &Attributes) -> Result<()> {
        for (name, _) in &attributes.xattrs {
            let is_plain = name.starts_with(b"user.") || name.starts_with(b"system.posix_acl_");
            if !(is_plain || (name == b"security.capability" && self.user.is_none())) {
                let name = excerpt(name.escape_ascii());
                return Err(Error::corrupt(format!(
                    "a checkpoint cannot grant the attribute {name}"
                )));
            }
        }
        let changes_ids = |(uid, gid)| {
            let has = |bit| !is_directory && attributes.mode & bit != 0;
            (has(0o4000) && attributes.uid != uid) || (has(0o2000) && attributes.gid != gid)
        };
        if self.user.is_some_and(changes_ids) {
            return Err(Error::corrupt("a checkpoint cannot grant a set-id file of another user"));
        }
        Ok(())
    }
}

pub(super) fn no_devices() -> Error {
    Error::corrupt("a checkpoint cannot grant a device")
}
