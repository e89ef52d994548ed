//! Writes tar archives header by header, including those that no careful writer would.

use tar::Header;

pub const MTIME: i64 = 1_600_000_000;

#[derive(Clone, Default)]
pub struct Tar {
    bytes: Vec<u8>,
    last_header: usize,
}

impl std::fmt::Debug for Tar {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Tar({} bytes)", self.bytes.len())
    }
}

impl Tar {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn entry(mut self, kind: u8, path: impl AsRef<[u8]>, link: &[u8], content: &[u8]) -> Self {
        let path = path.as_ref();
        let mut header = Header::new_gnu();
        let fields = header.as_old_mut();
        for (extension, text, field) in
            [(b'L', path, &mut fields.name), (b'K', link, &mut fields.linkname)]
        {
            if text.len() > 100 {
                self = self.entry(extension, "././@LongLink", b"", &[text, b"\0"].concat());
            }
            field.iter_mut().zip(text).for_each(|(to, from)| *to = *from);
        }
        fields.linkflag = [kind];
        header.set_mode(if kind == b'5' { 0o755 } else { 0o644 });
        header.set_size(content.len() as u64);
        header.set_mtime(MTIME.cast_unsigned());
        header.set_cksum();
        self.last_header = self.bytes.len();
        self.bytes.extend(header.as_bytes());
        self.bytes.extend(content);
        self.bytes.resize(self.bytes.len().next_multiple_of(512), 0);
        self
    }

    pub fn file(self, path: impl AsRef<[u8]>, content: impl AsRef<[u8]>) -> Self {
        self.entry(b'0', path, b"", content.as_ref())
    }

    pub fn dir(self, path: &str) -> Self {
        self.entry(b'5', path, b"", b"")
    }

    pub fn symlink(self, path: &str, text: &str) -> Self {
        self.entry(b'2', path, text.as_bytes(), b"")
    }

    pub fn link(self, path: &str, target: &str) -> Self {
        self.entry(b'1', path, target.as_bytes(), b"")
    }

    /// Adds PAX records, for the next entry.
    pub fn pax(self, records: &[(&str, &[u8])]) -> Self {
        let record = |(key, value): &(&str, &[u8])| {
            let rest = key.len() + value.len() + 3;
            let length =
                (rest..).find(|length| length.to_string().len() + rest == *length).unwrap();
            [format!("{length} {key}=").as_bytes(), value, b"\n"].concat()
        };
        self.entry(b'x', "pax", b"", &records.iter().flat_map(record).collect::<Vec<_>>())
    }

    /// Changes the header of the last entry.
    pub fn edit(mut self, change: impl FnOnce(&mut Header)) -> Self {
        let bytes = &mut self.bytes[self.last_header..][..512];
        let mut header = Header::from_byte_slice(bytes).clone();
        change(&mut header);
        header.set_cksum();
        bytes.copy_from_slice(header.as_bytes());
        self
    }

    /// Gives the last entry a mode, and one number as both owner and group.
    pub fn owned(self, mode: u32, id: u64) -> Self {
        self.edit(|header| {
            header.set_mode(mode);
            header.set_uid(id);
            header.set_gid(id);
        })
    }

    pub fn finish(&self) -> Vec<u8> {
        [&self.bytes[..], &[0; 1024]].concat()
    }
}
