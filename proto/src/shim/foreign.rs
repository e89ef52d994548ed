//! The note that a bundle has for as long as another runtime's shim may know its container.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use davit_linux::error::found;
use prost::Message;

use super::ForeignNote;
use crate::task::NAMESPACE;

const FILE: &str = "foreign";

impl ForeignNote {
    /// The note in a bundle, if it has one.
    pub fn read(bundle: &Path) -> io::Result<Option<Self>> {
        let bytes = found(std::fs::read(bundle.join(FILE)))?;
        Ok(bytes.map(|bytes| Self::decode(bytes.as_slice())).transpose()?)
    }

    /// Writes it to a bundle.
    pub fn save(&self, bundle: &Path) -> io::Result<()> {
        davit_linux::file::replace(&bundle.join(FILE), &self.encode_to_vec(), 0o600)
    }

    /// Says that the shim has forgotten the container.
    pub fn remove(bundle: &Path) -> io::Result<()> {
        found(std::fs::remove_file(bundle.join(FILE))).map(drop)
    }

    /// The flags that follow the program in each of its commands. It must run in the bundle.
    ///
    /// Kata's shim insists on the last, which names a program that no present shim runs.
    pub fn flags(&self, id: &str) -> [OsString; 8] {
        let socket = &self.daemon_socket;
        ["-namespace", NAMESPACE, "-address", socket, "-id", id, "-publish-binary", "davit"]
            .map(Into::into)
    }

    /// The file at which the shim listens, if it has said and that is a file.
    pub fn socket(&self) -> Option<PathBuf> {
        Some(PathBuf::from(self.address.strip_prefix("unix://")?)).filter(|path| path.is_absolute())
    }
}
