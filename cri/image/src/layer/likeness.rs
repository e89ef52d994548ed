//! Whether a tree is what containers were shown of it before it was unpacked.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader};
use std::os::fd::OwnedFd;
use std::path::Path;

use davit_rootdir::RootDir;
use rustix::fs::{FileType, OFlags, Stat};

use super::node::{self, DIRECTORY, Node};
use super::overlay::{self, OPAQUE};
use super::stream::CHUNK;
use crate::Digest;
use crate::error::{Error, Result, excerpt};
use crate::work::Cancel;

struct Comparison<'a> {
    /// The digest that a file of the metadata promises, by its path in the layer.
    promised: &'a dyn Fn(&Path) -> Result<Digest>,
    unshown: Option<&'a str>,
    cancel: &'a Cancel,
    /// For each file of the metadata that has several names, its inode in the tree.
    linked: HashMap<u64, u64>,
}

/// Fails with the first difference between `tree` and `shown`, which has no data. Only the
/// regular file `unshown` may be in the first alone.
pub(crate) fn compare(
    tree: &Path,
    shown: &Path,
    promised: &dyn Fn(&Path) -> Result<Digest>,
    unshown: Option<&str>,
    cancel: &Cancel,
) -> Result<()> {
    let open = |root| RootDir::open(root)?.open_with("", DIRECTORY);
    let mut comparison = Comparison { promised, unshown, cancel, linked: HashMap::new() };
    comparison.directory(&open(tree)?, &open(shown)?, Path::new(""))
}

fn differs(path: &Path, how: &str) -> Error {
    Error::corrupt(format!("its index and its tar disagree: /{} {how}", excerpt(path.display())))
}

impl Comparison<'_> {
    fn directory(&mut self, real: &OwnedFd, shown: &OwnedFd, path: &Path) -> Result<()> {
        node::for_each(shown, |node, _| match Node::new(real, node.name).stat()? {
            Some(_) => Ok(()),
            None => Err(differs(&path.join(node.name), "is only in the index")),
        })?;
        node::for_each(real, |node, stat| {
            self.cancel.check()?;
            let (twin, path) = (Node::new(shown, node.name), path.join(node.name));
            let Some(twins) = twin.stat()? else {
                let is_plain = stat.st_mode & !0o644 == FileType::RegularFile.as_raw_mode()
                    && stat.st_nlink == 1;
                let is_excused = is_plain && self.unshown.is_some_and(|name| path == *name);
                return if is_excused { Ok(()) } else { Err(differs(&path, "is only in the tar")) };
            };
            match self.difference((node, stat), (twin, &twins), &path)? {
                Some(what) => Err(differs(&path, &format!("differs in its {what}"))),
                None => Ok(()),
            }
        })
    }

    fn difference(
        &mut self,
        (real, stat): (Node<'_>, &Stat),
        (shown, shown_stat): (Node<'_>, &Stat),
        path: &Path,
    ) -> Result<Option<&'static str>> {
        let kind = node::kind(stat);
        if (kind, stat.st_rdev) != (node::kind(shown_stat), shown_stat.st_rdev) {
            return Ok(Some("type"));
        } else if overlay::is_whiteout(stat) {
            return Ok(None);
        }
        let facts = |node: Node<'_>, stat| {
            let mut facts = node.attributes(stat)?;
            // The others are overlayfs's, or the host's labels and lists.
            facts
                .xattrs
                .retain(|(name, _)| name.starts_with(b"user.") || name == b"security.capability");
            facts.xattrs.sort();
            Ok::<_, Error>(facts)
        };
        let (ours, theirs) = (facts(real, stat)?, facts(shown, shown_stat)?);
        let is_linked = kind != FileType::Directory && stat.st_nlink.max(shown_stat.st_nlink) > 1;
        let earlier =
            is_linked.then(|| self.linked.insert(shown_stat.st_ino, stat.st_ino)).flatten();
        let is_alike = [
            ("owner", (ours.uid, ours.gid) == (theirs.uid, theirs.gid)),
            ("mode", ours.mode == theirs.mode),
            // eStargz rounds it to seconds.
            ("time", ours.mtime.0.abs_diff(theirs.mtime.0) <= 1),
            ("extended attributes", ours.xattrs == theirs.xattrs),
            ("size", kind != FileType::RegularFile || stat.st_size == shown_stat.st_size),
            ("hard links", !is_linked || stat.st_nlink == shown_stat.st_nlink),
            ("hard links", earlier.is_none_or(|earlier| earlier == stat.st_ino)),
        ];
        if let Some((what, _)) = is_alike.into_iter().find(|(_, is_alike)| !is_alike) {
            return Ok(Some(what));
        }
        Ok(match kind {
            FileType::Directory => {
                let (real, shown) = (real.open(DIRECTORY)?, shown.open(DIRECTORY)?);
                self.directory(&real, &shown, path)?;
                (OPAQUE.is_on(&real)? != OPAQUE.is_on(&shown)?).then_some("opaque whiteout")
            }
            FileType::Symlink => (real.read_link()? != shown.read_link()?).then_some("target"),
            FileType::RegularFile if stat.st_size > 0 && earlier.is_none() => {
                let file = File::from(real.open(OFlags::RDONLY | OFlags::NOATIME)?);
                let promised = (self.promised)(path)?;
                let mut hash = promised.verifier();
                io::copy(
                    &mut BufReader::with_capacity(CHUNK, self.cancel.reader(file)),
                    &mut hash,
                )?;
                (hash.actual() != promised).then_some("content")
            }
            _ => None,
        })
    }
}
