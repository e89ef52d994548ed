//! The most that a container may write to its root and to its image's volumes.

use std::fmt;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

const UNITS: [(&str, u64); 11] = [
    ("Pi", 1 << 50),
    ("P", 10_u64.pow(15)),
    ("Ti", 1 << 40),
    ("T", 10_u64.pow(12)),
    ("Gi", 1 << 30),
    ("G", 10_u64.pow(9)),
    ("Mi", 1 << 20),
    ("M", 10_u64.pow(6)),
    ("Ki", 1 << 10),
    ("k", 1000),
    ("", 1),
];

/// A start itself writes a little, and no disk is larger.
const RANGE: std::ops::RangeInclusive<u64> = 1 << 20..=1 << 60;

/// It is written as Kubernetes writes sizes, but without fractions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct DiskLimit(u64);

impl DiskLimit {
    pub fn bytes(self) -> u64 {
        self.0
    }
}

impl TryFrom<String> for DiskLimit {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        let in_unit = |(unit, size): &(&str, u64)| {
            Some(text.trim().strip_suffix(unit)?.parse::<u64>().ok()?.saturating_mul(*size))
        };
        let bytes = UNITS.iter().find_map(in_unit);
        let bytes =
            bytes.with_context(|| format!("{text:.100?} is no size such as 500Mi or 10Gi"))?;
        ensure!(RANGE.contains(&bytes), "{text:.100?} is not between 1Mi and 1024Pi");
        Ok(Self(bytes))
    }
}

impl From<DiskLimit> for String {
    fn from(limit: DiskLimit) -> Self {
        limit.to_string()
    }
}

impl fmt::Display for DiskLimit {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fitting = UNITS.into_iter().find(|(_, size)| self.0.is_multiple_of(*size));
        let (unit, size) = fitting.unwrap_or(("", 1));
        write!(out, "{}{unit}", self.0 / size)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_is_read_as_kubernetes_would_or_refused() {
        let read = |text: &str| DiskLimit::try_from(text.to_owned()).ok();
        for (text, bytes) in [("10Gi", 10 << 30), ("2G", 2_000_000_000), ("1048577", 1_048_577)] {
            assert_eq!(read(text).map(|it| (it.0, it.to_string())), Some((bytes, text.into())));
        }
        for text in ["", "0", "1023Ki", "10m", "10GB", "1.5Gi", "-1Gi", "Gi", "99999999999999Pi"] {
            assert_eq!(read(text), None, "{text}");
        }
    }
}
