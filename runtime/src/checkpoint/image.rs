//! The files in a checkpoint's directory. Most hold two magic numbers and then records, each a
//! length and a protobuf message.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{Read, Take};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use davit_rootdir::RootDir;
use prost::Message;

/// The most files in a checkpoint. A thread takes one, and a process about seven.
const MAX_IMAGES: usize = 1 << 18;
/// The limits of an image that the runtime reads whole: its size, and that and the number of its records.
const MAX_SIZE: u64 = 64 << 20;
const MAX_RECORD: u32 = 8 << 20;
const MAX_RECORDS: usize = 1 << 19;

/// It comes before the kind's own number, in all but the inventory.
const COMMON_MAGIC: u32 = 0x5456_4319;

/// The kinds of image that we read or write, by their magic numbers.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum Kind {
    Inventory = 0x5831_3116,
    Processes = 0x5027_3030,
    Ids = 0x5443_2030,
    Core = 0x5505_3847,
    PageMap = 0x5608_4025,
    Memory = 0x5749_2820,
    Filters = 0x6441_3049,
    Files = 0x5630_3138,
    Remaps = 0x5913_3954,
    Ghost = 0x5258_3605,
    Mounts = 0x5556_3928,
    IpcLimits = 0x5311_5007,

    PidNamespace = 0x6115_7326,
}

impl Kind {
    fn heading(self) -> Vec<u8> {
        let common = Some(COMMON_MAGIC).filter(|_| self != Self::Inventory);
        common.into_iter().chain([self as u32]).flat_map(u32::to_ne_bytes).collect()
    }

    /// A whole image, given its encoded records.
    pub fn encode(self, records: impl IntoIterator<Item = Vec<u8>>) -> Result<Vec<u8>> {
        let mut bytes = self.heading();
        for record in records {
            bytes.extend(u32::try_from(record.len())?.to_ne_bytes());
            bytes.extend(record);
        }
        Ok(bytes)
    }

    pub fn skip_heading(self, image: &mut impl Read) -> Result<()> {
        let mut heading = self.heading();
        image.read_exact(&mut heading).context("it is cut short")?;
        ensure!(heading == self.heading(), "it is not the image that its name says");
        Ok(())
    }
}

/// The next record, still encoded, unless the image ends here.
pub fn next_record(image: &mut impl Read) -> Result<Option<Vec<u8>>> {
    let mut length = [0; 4];
    if image.read(&mut length[..1])? == 0 {
        return Ok(None);
    }
    image.read_exact(&mut length[1..]).context("it is cut short")?;
    let length = u32::from_ne_bytes(length);
    ensure!(length <= MAX_RECORD, "a record is larger than the limit of {MAX_RECORD} bytes");
    let mut record = vec![0; length.try_into()?];
    image.read_exact(&mut record).context("it is cut short")?;
    Ok(Some(record))
}

pub struct Images {
    pub path: PathBuf,
    dir: RootDir,
    pub names: BTreeSet<String>,
}

impl Images {
    pub fn open(path: &Path) -> Result<Self> {
        let path = std::fs::canonicalize(path)?;
        let mut names = BTreeSet::new();
        for entry in std::fs::read_dir(&path)? {
            names.insert(entry?.file_name().to_string_lossy().into_owned());
            ensure!(names.len() <= MAX_IMAGES, "it has more than {MAX_IMAGES} files");
        }
        Ok(Self { dir: RootDir::open(&path)?, path, names })
    }

    /// An image of any size.
    pub fn file(&self, name: &str) -> Result<Take<File>> {
        self.dir.open_file(name, u64::MAX).with_context(|| format!("open {name}"))
    }

    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        self.dir.read(name, MAX_SIZE).with_context(|| format!("read {name}"))
    }

    /// An image's records, still encoded. CRIU writes no file for an image that has none.
    pub fn records(&self, name: &str, kind: Kind) -> Result<Vec<Vec<u8>>> {
        if !self.names.contains(name) {
            return Ok(Vec::new());
        }
        let bytes = self.read(name)?;
        let split = || {
            let (mut rest, mut records) = (&bytes[..], Vec::new());
            kind.skip_heading(&mut rest)?;
            while let Some(record) = next_record(&mut rest)? {
                ensure!(records.len() < MAX_RECORDS, "it has more than {MAX_RECORDS} records");
                records.push(record);
            }
            Ok(records)
        };
        split().with_context(|| format!("{name} is damaged"))
    }

    pub fn all<T: Message + Default>(&self, name: &str, kind: Kind) -> Result<Vec<T>> {
        let decode = |record: Vec<u8>| T::decode(&record[..]);
        let all: Result<_, _> = self.records(name, kind)?.into_iter().map(decode).collect();
        all.with_context(|| format!("{name} is damaged"))
    }

    /// The first record, which is all that CRIU reads of such an image.
    pub fn one<T: Message + Default>(&self, name: &str, kind: Kind) -> Result<T> {
        let first = self.records(name, kind)?.into_iter().next();
        let first = first.with_context(|| format!("{name} is missing or empty"))?;
        T::decode(&first[..]).with_context(|| format!("{name} is damaged"))
    }
}
