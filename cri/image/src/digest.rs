//! Content addresses, and checking content against them.

use std::fmt::{self, Display};
use std::io::{self, Read};
use std::ops::Range;
use std::path::PathBuf;
use std::str::FromStr;

use aws_lc_rs::digest::{Algorithm, Context, SHA256, SHA384, SHA512};
use serde::{Deserialize, Serialize};

use crate::error::{Error, ErrorKind, Result, excerpt};

static ALGORITHMS: [(&str, &Algorithm); 3] =
    [("sha256", &SHA256), ("sha384", &SHA384), ("sha512", &SHA512)];

/// A content address such as `sha256:` and 64 lowercase hex digits.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Digest {
    /// An index into [`ALGORITHMS`].
    algorithm: usize,
    hex: String,
}

impl Digest {
    /// The SHA-256 digest of `content`.
    pub fn of(content: &[u8]) -> Self {
        Self::from_hash(0, aws_lc_rs::digest::digest(&SHA256, content))
    }

    /// The same of a stream, and its length.
    pub(crate) fn of_stream(mut source: impl Read) -> io::Result<(Self, u64)> {
        let (mut context, mut buffer, mut size) = (Context::new(&SHA256), vec![0; 64 << 10], 0);
        while let length @ 1.. = source.read(&mut buffer)? {
            context.update(&buffer[..length]);
            size += length as u64;
        }
        Ok((Self::from_hash(0, context.finish()), size))
    }

    /// The part after the colon.
    pub fn hex(&self) -> &str {
        &self.hex
    }

    /// The chain id of a layer that lies on the chain with this id.
    pub(crate) fn chained(&self, diff_id: &Self) -> Self {
        Self::of(format!("{self} {diff_id}").as_bytes())
    }

    /// The ranges in which the digests that start with these digits lie.
    pub(crate) fn ranges(prefix: &str) -> impl Iterator<Item = Range<Self>> {
        let algorithms = (0..ALGORITHMS.len()).filter(|_| !prefix.is_empty() && is_hex(prefix));
        algorithms.map(move |algorithm| {
            Self { algorithm, hex: prefix.into() }..Self { algorithm, hex: format!("{prefix}g") }
        })
    }

    fn from_hash(algorithm: usize, hash: aws_lc_rs::digest::Digest) -> Self {
        Self { algorithm, hex: hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect() }
    }

    pub(crate) fn verifier(&self) -> Verifier {
        Verifier { expected: self.clone(), context: Context::new(ALGORITHMS[self.algorithm].1) }
    }

    /// Passes `source` on, and fails at its end unless it had this digest.
    pub(crate) fn checked<R: Read>(&self, source: R) -> Checked<R> {
        Checked { source, verifier: Some(self.verifier()) }
    }

    /// Where an OCI layout keeps the content.
    pub(crate) fn place(&self) -> PathBuf {
        ["blobs", ALGORITHMS[self.algorithm].0, &self.hex].iter().collect()
    }

    pub(crate) fn verify(&self, content: &[u8]) -> Result<()> {
        let mut verifier = self.verifier();
        verifier.update(content);
        verifier.finish()
    }
}

/// Checks a stream against the digest it should have.
pub(crate) struct Verifier {
    expected: Digest,
    context: Context,
}

impl Verifier {
    pub fn update(&mut self, content: &[u8]) {
        self.context.update(content);
    }

    /// The digest that the stream has, whichever it should have.
    pub fn actual(self) -> Digest {
        Digest::from_hash(self.expected.algorithm, self.context.finish())
    }

    pub fn finish(self) -> Result<()> {
        let expected = self.expected.clone();
        match self.actual() {
            actual if actual == expected => Ok(()),
            actual => Err(Error::corrupt(format!("wrong digest: got {actual}, not {expected}"))),
        }
    }
}

impl io::Write for Verifier {
    fn write(&mut self, content: &[u8]) -> io::Result<usize> {
        self.update(content);
        Ok(content.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(crate) struct Checked<R> {
    source: R,
    verifier: Option<Verifier>,
}

impl<R: Read> Read for Checked<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.source.read(buffer)?;
        if length == 0 && !buffer.is_empty() {
            self.verifier.take().map_or(Ok(()), Verifier::finish).map_err(io::Error::other)?;
        }
        self.verifier.iter_mut().for_each(|verifier| verifier.update(&buffer[..length]));
        Ok(length)
    }
}

impl FromStr for Digest {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let invalid = |why: &str| {
            let message = format!("invalid digest {:?}: {why}", excerpt(text));
            Error::new(ErrorKind::InvalidReference, message)
        };
        let (name, hex) = text.split_once(':').unwrap_or_default();
        let algorithm = ALGORITHMS.iter().position(|(known, _)| *known == name);
        let algorithm =
            algorithm.ok_or_else(|| invalid("it must start with sha256:, sha384: or sha512:"))?;
        let digits = ALGORITHMS[algorithm].1.output_len() * 2;
        if hex.len() != digits || !is_hex(hex) {
            return Err(invalid(&format!("{name} takes {digits} lowercase hex digits")));
        }
        Ok(Self { algorithm, hex: hex.to_owned() })
    }
}

pub(crate) fn is_hex(text: &str) -> bool {
    text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

impl Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", ALGORITHMS[self.algorithm].0, self.hex)
    }
}

impl TryFrom<String> for Digest {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        digest.to_string()
    }
}
