//! The files of an image archive or an OCI layout, by name.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use davit_rootdir::RootDir;
use rustix::fs::OFlags;

use crate::error::{Error, ErrorKind, Result, excerpt};
use crate::layer::stream::{self, CHUNK, Compression};
use crate::limits::{self, Budget, Limit, Limits};
use crate::memory::{Lender, Place};
use crate::store::{Janitor, Scratch};
use crate::tarball::{Kind, Reader, clean};
use crate::work::Cancel;

/// Everything here blocks.
pub(crate) enum Archive {
    Directory(RootDir),
    Tar(Arc<File>, BTreeMap<Key, Member>),
}

/// A member goes by the hash of its path, which takes less memory.
type Key = [u8; 32];

fn key(path: &Path) -> Key {
    let hash = digest(&SHA256, clean(path).as_os_str().as_bytes());
    hash.as_ref().try_into().unwrap_or_default()
}

pub(crate) enum Member {
    File {
        offset: u64,
        size: u64,
    },
    /// `docker save` links a repeated layer to its first copy.
    Link(Key),
}

/// A directory or a plain tar file, and the place of that file if it is a copy. Freeing a copy's
/// blocks takes a while, and is so left to the janitor.
pub(crate) type Opened = (File, Option<Scratch>);

/// What it takes to turn a stream into a file that [`Archive::new`] can read.
pub(crate) struct Spooler {
    pub janitor: Janitor,
    pub limits: Limits,
    pub lender: Lender,
    pub _place: Place,
}

impl Spooler {
    /// A directory or a plain tar file is read where it lies.
    pub fn open(&self, path: &Path) -> Result<Opened> {
        let mut file = File::open(path).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => Error::new(ErrorKind::NotFound, error),
            _ => Error::new(ErrorKind::Storage, error),
        })?;
        let kind = file.metadata()?.file_type();
        if kind.is_dir() {
            return Ok((file, None));
        }
        let mut head = [0; 8];
        if kind.is_file()
            && file.read_exact_at(&mut head, 0).is_ok()
            && matches!(Compression::detect(&head)?, Compression::None)
        {
            return Ok((file, None));
        }
        self.spool(&mut file)
    }

    /// Copies a stream to a file, as its manifest may come after its layers.
    pub fn spool(&self, stream: impl Read) -> Result<Opened> {
        let scratch = self.janitor.scratch()?;
        let mut file = File::create_new(scratch.path().join("archive"))?;
        let (mut stream, budget) =
            (stream::decompress(stream, &self.lender)?, Budget::new(self.limits));
        let mut buffer = vec![0; CHUNK];
        while let length @ 1.. = stream.read(&mut buffer)? {
            self.lender.cancel.check()?;
            budget.bytes.spend(length as u64)?;
            file.write_all(&buffer[..length])?;
        }
        file.rewind()?;
        Ok((file, Some(scratch)))
    }
}

impl Archive {
    /// `file` is a directory or a plain tar file.
    pub fn new(file: File, cancel: &Cancel) -> Result<Self> {
        if file.metadata()?.is_dir() {
            return Ok(Self::Directory(std::os::fd::OwnedFd::from(file).into()));
        }
        let mut tar = Reader::new(BufReader::with_capacity(CHUNK, cancel.reader(&file)));
        let mut members = BTreeMap::new();
        while let Some(entry) = tar.next_entry()? {
            let member = match entry.kind {
                Kind::File(size) => Member::File { offset: tar.position(), size },
                Kind::HardLink(target) => Member::Link(key(&target)),
                Kind::Symlink(text) => Member::Link(key(&entry.path.with_file_name("").join(text))),
                _ => continue,
            };
            members.insert(key(&entry.path), member);
            limits::ARCHIVE_MEMBERS.check(members.len())?;
        }
        drop(tar);
        Ok(Self::Tar(Arc::new(file), members))
    }

    pub fn find(&self, name: &Path) -> Result<Option<Slice>> {
        match self {
            Self::Directory(root) => {
                match root.open_with(name, OFlags::RDONLY | OFlags::NONBLOCK) {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
                    file => {
                        let file = File::from(file?);
                        let size =
                            Some(file.metadata()?).filter(|it| it.is_file()).map(|it| it.len());
                        Ok(size.map(|size| Slice { file: Arc::new(file), offset: 0, size }))
                    }
                }
            }
            Self::Tar(file, members) => {
                let mut member = members.get(&key(name));
                let mut links = 0;
                loop {
                    match member {
                        None => return Ok(None),
                        Some(&Member::File { offset, size }) => {
                            return Ok(Some(Slice { file: file.clone(), offset, size }));
                        }
                        Some(Member::Link(target)) => member = members.get(target),
                    }
                    links += 1;
                    limits::SYMLINKS.check(links)?;
                }
            }
        }
    }

    pub fn require(&self, name: &Path) -> Result<Slice> {
        let missing = || Error::corrupt(format!("the archive lacks {}", excerpt(name.display())));
        self.find(name)?.ok_or_else(missing)
    }
}

/// A range of a file, which several threads may be reading.
pub(crate) struct Slice {
    file: Arc<File>,
    offset: u64,
    /// How many bytes are left.
    pub size: u64,
}

impl Slice {
    pub fn read_all(mut self, limit: Limit) -> Result<Vec<u8>> {
        limit.check(self.size)?;
        let mut bytes = Vec::with_capacity(self.size.try_into().unwrap_or(0));
        self.read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}

impl Read for Slice {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = usize::try_from(self.size).unwrap_or(usize::MAX).min(buffer.len());
        let length = self.file.read_at(&mut buffer[..wanted], self.offset)?;
        self.offset += length as u64;
        self.size -= length as u64;
        Ok(length)
    }
}
