//! Reading a pod's checkpoint, which anyone may have made and may still be changing.
//!
//! No link leads out of it, only regular files are opened, and each is read once.

use std::io::{self, BufRead, BufReader};
use std::path::Path;

use anyhow::{Context, Result};
use davit_image::snapshot::{self, Rules};
use davit_rootdir::RootDir;

use super::manifest::{self, Manifest, Summed};
use super::{BUFFER, draft};
use crate::fault::{Code, WithCode, fault, require};
use crate::request::Cancel;

const MAX_FILE: u64 = 512 << 30;

pub struct Checkpoint {
    pub manifest: Manifest,
    dir: RootDir,
    cancel: Cancel,
}

impl Checkpoint {
    pub fn open(path: &Path, cancel: Cancel) -> Result<Self> {
        let name = Path::new(manifest::TOP).join(manifest::NAME);
        let open = || {
            let dir = RootDir::open(path)?;
            let manifest = Manifest::parse(&dir.read(&name, manifest::MAX_SIZE)?)?;
            anyhow::Ok(Self { manifest, dir, cancel })
        };
        let context = || format!("read the pod's checkpoint at {:?}", path.join(&name));
        open().with_context(context).code(Code::InvalidArgument)
    }

    /// The names of the files in one of its directories, which ends with a slash.
    pub(super) fn names_in(&self, dir: &str) -> impl Iterator<Item = &str> {
        self.manifest.checksums.keys().filter_map(move |path| path.strip_prefix(dir))
    }

    pub(super) fn unpack(&self, name: &str, tree: &Path, rules: Rules) -> Result<()> {
        self.read(name, |archive| Ok(snapshot::apply(archive, tree, rules)?))
    }

    /// Copies the files of one of its directories into a new one.
    pub(super) fn copy(&self, dir: &str, to: &Path) -> Result<()> {
        draft::create_dir(to)?;
        self.names_in(dir).try_for_each(|name| {
            let is_plain = Path::new(name).file_name() == Some(name.as_ref());
            require!(is_plain, InvalidArgument, "the checkpoint lists a file named {name:?}");
            let mut copy = draft::create(&to.join(name))?;
            self.read(&format!("{dir}{name}"), |content| {
                let mut copy = io::BufWriter::with_capacity(BUFFER, &mut copy);
                io::copy(content, &mut copy)?;
                Ok(io::Write::flush(&mut copy)?)
            })
        })
    }

    /// What `take` has made of a file is to be used only if this succeeds.
    fn read(&self, name: &str, take: impl FnOnce(&mut dyn BufRead) -> Result<()>) -> Result<()> {
        let read = || {
            let listed = self.manifest.checksums.get(name);
            let listed = listed.ok_or_else(|| fault!(InvalidArgument, "it is not listed"))?;
            let file = self.dir.open_file(Path::new(manifest::TOP).join(name), MAX_FILE);
            let file = Summed::new(self.cancel.guard(file.code(Code::InvalidArgument)?));
            let mut content = BufReader::with_capacity(BUFFER, file);
            take(&mut content)?;
            io::copy(&mut content, &mut io::sink())?;
            let is_sound = content.into_inner().sum() == *listed;
            require!(is_sound, FailedPrecondition, "it is damaged: its checksum differs");
            Ok(())
        };
        read().with_context(|| format!("the checkpoint's file {name:?}"))
    }
}
