//! The files of an image archive or an OCI layout, by name.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use davit_rootdir::RootDir;
use rustix::fs::OFlags;

use crate::error::{Error, ErrorKind, Result, excerpt};
use crate::layer::Cancel;
use crate::layer::stream::{self, CHUNK, Compression};
use crate::limits::{self, Budget, Limit, Limits};
use crate::store::Janitor;
use crate::tarball::{Kind, Reader, clean};

/// Everything here blocks.
pub(crate) enum Archive {
    Directory(RootDir),
    Tar(Arc<File>, HashMap<PathBuf, Member>),
}

pub(crate) enum Member {
    File {
        offset: u64,
        size: u64,
    },
    /// `docker save` links a repeated layer to its first copy.
    Link(PathBuf),
}

/// What it takes to turn a stream into an archive.
pub(crate) struct Spooler {
    pub janitor: Janitor,
    pub limits: Limits,
    pub cancel: Cancel,
}

impl Spooler {
    /// A directory or a plain tar file is read where it lies.
    pub fn open(&self, path: &Path) -> Result<Archive> {
        let mut file = File::open(path).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => Error::new(ErrorKind::NotFound, error),
            _ => Error::new(ErrorKind::Storage, error),
        })?;
        let kind = file.metadata()?.file_type();
        if kind.is_dir() {
            return Ok(Archive::Directory(std::os::fd::OwnedFd::from(file).into()));
        }
        let mut head = [0; 8];
        if kind.is_file()
            && file.read_exact_at(&mut head, 0).is_ok()
            && matches!(Compression::detect(&head)?, Compression::None)
        {
            return self.index(file);
        }
        self.spool(&mut file)
    }

    /// Copies a stream to a file with no name, as its manifest may come after its layers.
    pub fn spool(&self, stream: impl Read) -> Result<Archive> {
        let mut file = tempfile::tempfile_in(self.janitor.scratch()?.path())?;
        let (mut stream, budget) = (stream::decompress(stream)?, Budget::new(self.limits));
        let mut buffer = vec![0; CHUNK];
        while let length @ 1.. = stream.read(&mut buffer)? {
            self.cancel.check()?;
            budget.bytes.spend(length as u64)?;
            file.write_all(&buffer[..length])?;
        }
        file.rewind()?;
        self.index(file)
    }

    fn index(&self, file: File) -> Result<Archive> {
        let mut tar = Reader::new(BufReader::with_capacity(CHUNK, &file));
        let (mut members, mut name_bytes) = (HashMap::new(), 0);
        while let Some(entry) = tar.next_entry()? {
            self.cancel.check()?;
            let member = match entry.kind {
                Kind::File(size) => Member::File { offset: tar.position(), size },
                Kind::HardLink(target) => Member::Link(target),
                Kind::Symlink(text) => {
                    Member::Link(clean(&entry.path.with_file_name("").join(text)))
                }
                _ => continue,
            };
            name_bytes += entry.path.capacity();
            if let Member::Link(target) = &member {
                name_bytes += target.capacity();
            }
            limits::ARCHIVE_NAMES.check(name_bytes)?;
            members.insert(entry.path, member);
            limits::ARCHIVE_MEMBERS.check(members.len())?;
        }
        Ok(Archive::Tar(Arc::new(file), members))
    }
}

impl Archive {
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
                let mut member = members.get(&clean(name));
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
        let mut bytes = Vec::new();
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
