//! Writes a tree, or the changes that an overlay's writable layer holds, as a tar archive.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use davit_linux::spawn::path_of;
use davit_rootdir::RootDir;
use rustix::fs::{self, FileType, OFlags, SeekFrom, Stat};
use rustix::io::Errno;
use tar::{EntryType, Header};

use super::rules::{Rules, no_devices};
use super::{EMPTIES, WHITEOUT};
use crate::error::{Error, Result, excerpt};
use crate::layer::node::{self, DIRECTORY, Node};
use crate::layer::overlay::{self, OPAQUE};
use crate::limits::{self, Budget};
use crate::tarball::{Attributes, Extent};

/// With one of these, a file of a writable layer has its content in the layers beneath.
const LEANING: [&[u8]; 2] = [b"trusted.overlay.redirect", b"trusted.overlay.metacopy"];

/// So many fit into one extension header. A file with more is written with its zeros.
const MAX_EXTENTS: usize = 20_000;

/// Opens a path as the overlay shows it, with `O_PATH`. Few writable layers need that.
pub type Merged<'a> = &'a dyn Fn(&Path) -> io::Result<OwnedFd>;

struct Packer<'a, W> {
    out: W,
    merged: Option<Merged<'a>>,
    rules: Option<Rules>,
    budget: Budget,
    /// The first name of each file that has several, by its device and inode.
    firsts: HashMap<(u64, u64), PathBuf>,
    names_kept: usize,
}

/// With `merged`, the tree is a writable layer, and what that hides is written as whiteouts. Sockets
/// are left out, since only their servers can make them again. With `rules`, it fails for what could
/// not be applied under them. Blocks.
pub fn pack(
    tree: &Path,
    merged: Option<Merged<'_>>,
    rules: Option<Rules>,
    out: impl Write,
) -> Result<(), Error> {
    let (budget, firsts) = (Budget::of_snapshot(), HashMap::new());
    let mut packer = Packer { out, merged, rules, budget, firsts, names_kept: 0 };
    let top = RootDir::open(tree)?.open_with("", DIRECTORY)?;
    let (stat, path) = (fs::fstat(&top)?, Path::new(""));
    let attributes = packer.admit(Node::new(&top, ".").attributes(&stat)?, &stat)?;
    packer.header("./".as_ref(), header(EntryType::Directory, 0), &attributes, Vec::new())?;
    packer.children(&top, path)?;
    packer.out.write_all(&[0; 1024])?;
    Ok(packer.out.flush()?)
}

impl<W: Write> Packer<'_, W> {
    fn children(&mut self, dir: &OwnedFd, path: &Path) -> Result<()> {
        limits::PATH_DEPTH.check(path.iter().count())?;
        node::for_each(dir, |child, stat| {
            let path = path.join(child.name);
            let added = self.entry(child, stat, &path);
            match added.map_err(|error| error.during(excerpt(path.display())))? {
                Some(dir) => self.children(&dir, &path),
                None => Ok(()),
            }
        })
    }

    /// Returns the directory from which to take its children, if it has any.
    fn entry(&mut self, node: Node<'_>, stat: &Stat, path: &Path) -> Result<Option<OwnedFd>> {
        limits::PATH_LENGTH.check(path.as_os_str().len())?;
        if self.merged.is_some() && node.name.as_bytes().starts_with(WHITEOUT.as_bytes()) {
            return Err(Error::corrupt("an archive would take this name for a whiteout"));
        }
        if self.merged.is_some() && overlay::is_whiteout(stat) {
            let name = OsString::from_iter([WHITEOUT.as_ref(), node.name]);
            return self.mark(&path.with_file_name(name)).map(|()| None);
        }
        let attributes = node.attributes(stat)?;
        let leans = attributes.xattrs.iter().any(|(name, _)| LEANING.contains(&&name[..]));
        let attributes = self.admit(attributes, stat)?;
        let content = || match self.merged.filter(|_| leans) {
            Some(merged) => merged(path),
            None => Ok(node.open(OFlags::PATH)?),
        };
        let (mut head, mut records) = (header(EntryType::Regular, 0), Vec::new());
        match node::kind(stat) {
            FileType::Directory => {
                let dir = OwnedFd::from(reopen(&content()?, FileType::Directory)?);
                self.header(&path.join(""), header(EntryType::Directory, 0), &attributes, records)?;
                if self.merged.is_some() && (leans || OPAQUE.is_on(&dir)?) {
                    self.mark(&path.join(EMPTIES))?;
                }
                return Ok(Some(dir));
            }
            FileType::RegularFile => {
                let file = reopen(&content()?, FileType::RegularFile)?;
                let Some(first) = self.first_name(stat, path)? else {
                    return self.file(path, file, &attributes).map(|()| None);
                };
                head.set_entry_type(EntryType::Link);
                add_record(&mut records, b"linkpath", first.as_os_str().as_bytes());
            }
            FileType::Symlink => {
                head.set_entry_type(EntryType::Symlink);
                add_record(&mut records, b"linkpath", node.read_link()?.as_os_str().as_bytes());
            }
            FileType::Fifo => head.set_entry_type(EntryType::Fifo),
            FileType::CharacterDevice | FileType::BlockDevice if self.rules.is_some() => {
                return Err(no_devices());
            }
            kind @ (FileType::CharacterDevice | FileType::BlockDevice) => {
                let is_block = kind == FileType::BlockDevice;
                head.set_entry_type(if is_block { EntryType::Block } else { EntryType::Char });
                head.set_device_major(fs::major(stat.st_rdev))?;
                head.set_device_minor(fs::minor(stat.st_rdev))?;
            }
            FileType::Socket | FileType::Unknown => return Ok(None),
        }
        self.header(path, head, &attributes, records).map(|()| None)
    }

    /// Returns those that are to be saved.
    fn admit(&self, mut attributes: Attributes, stat: &Stat) -> Result<Attributes> {
        attributes.xattrs.retain(|(name, _)| !is_the_hosts(name));
        let is_directory = node::kind(stat) == FileType::Directory;
        self.rules.iter().try_for_each(|rules| rules.admit(is_directory, &attributes))?;
        Ok(attributes)
    }

    /// The name under which this file has been written already, if it has.
    fn first_name(&mut self, stat: &Stat, path: &Path) -> Result<Option<PathBuf>> {
        let key = (stat.st_dev, stat.st_ino);
        let first = self.firsts.get(&key).cloned();
        if first.is_none() && stat.st_nlink > 1 {
            self.names_kept += path.as_os_str().len() + 64;
            limits::LINKED_NAMES.check(self.names_kept)?;
            self.firsts.insert(key, path.into());
        }
        Ok(first)
    }

    fn file(&mut self, path: &Path, mut file: File, attributes: &Attributes) -> Result<()> {
        let (size, mut records) = (file.metadata()?.len(), Vec::new());
        let extents = extents(&file, size)?;
        let stored = extents.iter().map(|extent| extent.length).sum();
        self.budget.bytes.spend(size)?;
        if stored < size {
            // GNU tar takes the file's end from the last extent.
            let all = extents.iter().map(|Extent { offset, length }| format!("{offset},{length},"));
            let (map, count) = (all.collect::<String>() + &format!("{size},0"), extents.len() + 1);
            add_record(&mut records, b"GNU.sparse.size", size.to_string().as_bytes());
            add_record(&mut records, b"GNU.sparse.numblocks", count.to_string().as_bytes());
            add_record(&mut records, b"GNU.sparse.map", map.as_bytes());
        }
        self.header(path, header(EntryType::Regular, stored), attributes, records)?;
        for Extent { offset, length } in extents {
            file.seek(io::SeekFrom::Start(offset))?;
            if io::copy(&mut (&file).take(length), &mut self.out)? < length {
                return Err(Error::corrupt("it shrank while it was being read"));
            }
        }
        self.pad(stored)
    }

    /// An empty file, whose name says it all.
    fn mark(&mut self, path: &Path) -> Result<()> {
        self.header(path, header(EntryType::Regular, 0), &Attributes::default(), Vec::new())
    }

    /// Writes an extension header, with `records` and all that a plain one might not hold, and then
    /// the plain one.
    fn header(
        &mut self,
        path: &Path,
        mut head: Header,
        attributes: &Attributes,
        mut records: Vec<u8>,
    ) -> Result<()> {
        self.budget.entries.spend(1)?;
        let (path, (seconds, nanoseconds)) = (path.as_os_str().as_bytes(), attributes.mtime);
        add_record(&mut records, b"path", path);
        add_record(&mut records, b"mtime", format!("{seconds}.{nanoseconds:09}").as_bytes());
        for (name, value) in &attributes.xattrs {
            if name.contains(&b'=') {
                return Err(Error::corrupt("an archive cannot hold an attribute's name with a ="));
            }
            add_record(&mut records, &[b"SCHILY.xattr.", &name[..]].concat(), value);
        }
        limits::TAR_EXTENSION.check(records.len())?;
        let mut extension = header(EntryType::XHeader, records.len() as u64);
        extension.set_cksum();
        self.out.write_all(extension.as_bytes())?;
        self.out.write_all(&records)?;
        self.pad(records.len() as u64)?;

        head.as_old_mut().name.iter_mut().zip(path).for_each(|(place, byte)| *place = *byte);
        head.set_mode(attributes.mode);
        head.set_uid(attributes.uid.into());
        head.set_gid(attributes.gid.into());
        head.set_cksum();
        Ok(self.out.write_all(head.as_bytes())?)
    }

    fn pad(&mut self, size: u64) -> Result<()> {
        Ok(io::copy(&mut io::repeat(0).take(size.wrapping_neg() % 512), &mut self.out).map(drop)?)
    }
}

/// Whether it is an attribute that the node gave the file, and not the container.
fn is_the_hosts(name: &[u8]) -> bool {
    name.starts_with(b"trusted.overlay.") || name == davit_linux::selinux::ATTRIBUTE.as_bytes()
}

fn header(kind: EntryType, size: u64) -> Header {
    let mut header = Header::new_ustar();
    header.set_entry_type(kind);
    header.set_size(size);
    header
}

/// A record starts with its own length, whose digits count too.
fn add_record(records: &mut Vec<u8>, key: &[u8], value: &[u8]) {
    let (rest, digits) = (key.len() + value.len() + 3, |number: usize| number.to_string().len());
    let length = rest + digits(rest + digits(rest));
    records.extend([format!("{length} ").as_bytes(), key, b"=", value, b"\n"].concat());
}

/// Another container can swap a file of `/dev/shm` for a device, which must not be opened.
fn reopen(found: &OwnedFd, kind: FileType) -> Result<File> {
    if node::kind(&fs::fstat(found)?) != kind {
        return Err(Error::corrupt("it was replaced while it was being read"));
    }
    // A lease of a frozen process would otherwise be waited for.
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    Ok(fs::open(path_of(found), flags, fs::Mode::empty())?.into())
}

/// Where a file has data.
fn extents(file: &File, size: u64) -> Result<Vec<Extent>> {
    let (mut extents, mut end) = (Vec::new(), 0);
    while end < size {
        let offset = match fs::seek(file, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => break,
            found => found?.min(size),
        };
        let is_last = extents.len() == MAX_EXTENTS;
        end = if is_last { size } else { fs::seek(file, SeekFrom::Hole(offset))?.min(size) };
        extents.push(Extent { offset, length: end - offset });
    }
    Ok(extents)
}
